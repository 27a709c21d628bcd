"""Finds the options that a reply mentions and asserts. Each mention is masked (replaced by one
private-use character), so that an option such as "not visible" is not read as a negation."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from string import ascii_uppercase

from tellback.utils.answers.cleaning import BOLD, normalize_markup
from tellback.utils.answers.question import QuestionCues, has_comparative
from tellback.utils.answers.statements import regex

UNKNOWN_OPTION = "\ue000"  # a letter that names no option
MENTION = "[\ue000-\uf8ff]"
TRIMMED = " \n.,:;!\"'()[]{}*"
_LETTER = re.compile(
    r"(?:(?<![\w'°-])|(?<=\b[A-Z]-))(?<!\w\.)[A-Z](?![\w]|-\w\w|'\w|\.\w)"
    r"|(?<=[(\['\"])(?<!\w\()(?<!\w')[a-z](?=[)\]'\"])|(?<=\b[Oo]ption )[a-z]\b"
    r"|(?:^|(?<=: )|(?<=\bis )|(?<=\*\*)|(?<=, )|(?<=>)|(?<=\{)|(?<=\band )|(?<=\bor ))[a-z]"
    r"(?=[).:,*<}](?!\w\.)|$| (?:is|or|and|because|since)\b)",
    re.MULTILINE,
)
# After one of these, "A" is a label; after any other lower-case word it is the article.
_AFTER_A_LABEL = (
    r"(?:is|has|was|and|or|because|since|as|for|with|at|to|through"
    r"|would|can|could|does|but|\w{2,}[^s\W]s)\b"
)
_ARTICLE = re.compile(rf"A (?!{_AFTER_A_LABEL})[a-z0-9\"]")
_PRONOUN = re.compile(r"I (?!is\b|or\b|and\b)[a-z]")
# Where options are lettered, a capital after any other word is that word's label: "vitamin C".
_BEFORE_A_LETTER = regex(
    r"(?:^|[^\w ]|\b(?:is|be|are|was|options?|choices?|answer|letter|so|or|and|not|nor|but|think"
    r"|say"
    r"|choose|pick|select|with|therefore|thus|hence|probably|maybe|perhaps|likely|than|out|guess"
    r"|it's|definitely|clearly|either|neither|both|between|of|to|leaves|matches|only|then|for"
    r"|prefer|believe|eliminate|except|meant?|also|possibly)) ?$"
)
# "no" is an answer in "No, it is red" and not in "there is no way to tell".
_NO_AS_AN_ANSWER = (
    r"(?<!yes or no)(?= *+(?:[^\w\s]|\n|$|(?:or|and|because|since|as|it|they|the|there)\b))"
)
_LETTER_SEPARATOR = re.compile(r"(?:\*\*)?(?:\)[.:]?|[.:]| -)[* ]{0,5}")

NOUN = r"(?:(?:the|an?|option|choice|letter|bars?|circles?|marks?) ){0,2}"
_DETAIL = r"(?: ?\([^()\ue000-\uf8ff]{0,60}\))?"
WRAPPING = r"[\"'()\[\]*]{0,4}"
_JOINED = regex(
    rf"(?<={MENTION})(?:{_DETAIL}|(?: (?!or|but|not|than|is|over|then|to|vs)[a-z]{{2,9}}"
    rf"(?= and))?){WRAPPING}(?:,? and |, ?|; | ?& ?| ){NOUN}{WRAPPING}(?={MENTION})"
)
DISMISSES = regex(
    r"n't\b|\b(?:not|no|never|nothing|neither|nor|cannot|without|except|than|instead of|unlike"
    r"|compared (?:to|with)|versus|vs|followed by|rul(?:es?|ing) out|eliminat\w+|exclud\w+)\b"
)
_DISMISSED = regex(
    rf"{WRAPPING}{_DETAIL}(?: \w{{1,12}}){{0,3}}?(?:n't| not| cannot| wrong| incorrect| unlikely"
    r"| false"
    r"| fails?| ruled out| eliminated| excluded| (?:little|no) sense| a distractor| too(?= \w)"
    r"| absent)\b"
)
_BARE = regex(
    rf"\W*?(?:(?:it(?:'s| is)|I think|probably) )?{NOUN}\W*?{MENTION}++(?: \w{{1,9}})?{_DETAIL}\W*"
)
_STATES_VALUE = regex(rf"{MENTION}(?::| is| has| =)[a-z ]{{0,30}}\d")
_CORRECTION = re.compile(rf"(?:, |: |\bit(?:'s| is) ){NOUN}\W?({MENTION}+)\W*$")
_DESCRIBES = regex(
    r"\b(?:labell?ed|(?:chart|graph|plot|image|figure) (?:shows|has|contains)|options are)\b"
)


@dataclass(frozen=True)
class _Span:
    start: int
    end: int
    character: str
    is_letter: bool = False


def mask_for_option(index: int) -> str:
    """Returns the private-use character that stands for the option with this index."""
    return chr(ord(UNKNOWN_OPTION) + 1 + index)


def option_for_mask(character: str) -> int | None:
    """Returns the index of the option that a mask character stands for, or None if unknown."""
    return None if character == UNKNOWN_OPTION else ord(character) - ord(UNKNOWN_OPTION) - 1


def normalize_option(text: str) -> str:
    return " ".join(text.strip(TRIMMED).lower().split())


def _strip_article(text: str) -> str:
    return re.sub(r"^(?:an?|the) (?=\S\S)", "", text)


class OptionMatcher:
    """Finds a question's options in a text. With `lettered`, they were shown as A, B, C…."""

    def __init__(self, options: Sequence[str], question: QuestionCues, *, lettered: bool) -> None:
        """Stores the options, and maps each letter that can name one to its index."""
        self._options, self._question, self._lettered = options, question, lettered
        labels = ascii_uppercase[: len(options)] if lettered else options
        self.letters = {x.upper(): i for i, x in enumerate(labels) if len(x) == 1 and x.isalpha()}

    @cached_property
    def texts(self) -> list[str]:
        """The options' texts in lower case, without markup or surrounding punctuation."""
        return [normalize_option(normalize_markup(option)) for option in self._options]

    def match_entire_text(self, text: str) -> int | None:
        """Returns the option whose letter, text or cut-off start is the entire text, or None."""
        if (answer := normalize_option(text)).upper() in self.letters:
            return self.letters[answer.upper()]
        bare, options = _strip_article(answer), list(enumerate(self.texts))
        for matching in (
            [i for i, option in options if option == answer],
            [i for i, option in options if _strip_article(option) == bare],
            [i for i, option in options if " " in bare and option.startswith(answer + " ")],
        ):
            if answer and len({self._options[index].strip() for index in matching}) == 1:
                return matching[0]
        return None

    def mask_mentions(self, text: str) -> str:
        """Replaces each mention of an option, by text or by letter, with its mask character."""
        spans = [*self._find_text_mentions(text), *self._find_letter_mentions(text)]
        pieces, last = list[str](), _Span(0, 0, "")
        for span in sorted(spans, key=lambda span: (span.start, -span.end)):
            if span.start < last.end:  # "dark blue" hides "blue"
                continue
            gap = text[last.end : span.start]
            follows_letter = self._lettered and last.is_letter and not span.is_letter
            if not (follows_letter and _LETTER_SEPARATOR.fullmatch(gap)):
                pieces += [gap, span.character]
            elif gap == ": " and last.end == 1 and text[0] == "A":  # short for "Answer:"
                pieces = [span.character]
            else:  # as in "B. green", where the two must agree
                other = "" if self._is_same_option(last, span, text) else span.character
                pieces += [other, ")" if ")" in gap else "", BOLD if gap.count(BOLD) % 2 else ""]
            last = span
        return "".join(pieces) + text[last.end :]

    def _is_same_option(self, letter: _Span, phrase: _Span, text: str) -> bool:
        """Returns whether a letter and the phrase after it, perhaps cut off, name one option."""
        index = option_for_mask(letter.character)
        phrase_text = normalize_option(text[phrase.start : phrase.end])
        if index is not None and phrase_text in self.texts[index]:
            return True
        return letter.character == phrase.character

    def _mask_unless_ambiguous(self, index: int) -> str:
        """Returns an option's mask, or the unknown one if another option normalises the same."""
        pairs = zip(self._options, self.texts, strict=True)
        spellings = {option.strip() for option, text in pairs if text == self.texts[index]}
        return mask_for_option(index) if len(spellings) == 1 else UNKNOWN_OPTION

    def _find_text_mentions(self, text: str) -> Iterator[_Span]:
        """Yields the places that spell out an option, except where they only echo the question."""
        question = self._question.text.lower()
        in_question = [x for x in self.texts if x and _compile_option_regex(x).search(question)]
        for index, option in enumerate(self.texts):
            is_letter = len(option) == 1 and option.isalpha()
            if option and not is_letter and index == self.texts.index(option):
                for match in _compile_option_regex(option).finditer(text):
                    if in_question != [option] or not _echoes_question(match, question):
                        yield _Span(*match.span(), self._mask_unless_ambiguous(index))

    def _find_letter_mentions(self, text: str) -> Iterator[_Span]:
        for match in _LETTER.finditer(text) if self.letters else ():
            if self._is_option_letter(text, match.start()):
                index = self.letters.get(match[0].upper())
                mask = UNKNOWN_OPTION if index is None else mask_for_option(index)
                yield _Span(*match.span(), mask, is_letter=True)

    def _is_option_letter(self, text: str, position: int) -> bool:
        """Returns whether the letter at `position` is a label: no article, "I" or variable."""
        before = text[max(0, position - 14) : position]
        opens_sentence = before.rstrip(' *"')[-1:] in ("", ".", "!", "?", ":", "\n", "-")
        if (opens_sentence and _ARTICLE.match(text, position)) or _PRONOUN.match(text, position):
            return False
        is_variable = text.startswith(" =", position + 1)
        return not self._lettered or bool(_BEFORE_A_LETTER.search(before) and not is_variable)


def _echoes_question(match: re.Match[str], question: str) -> bool:
    """Returns whether a mention and the word before it, like "the right", are in the question."""
    before = match.string[max(0, match.start() - 20) : match.start()].split()[-1:]
    return bool(before) and f"{before[0]} {match[0]}".lower() in question


@lru_cache(maxsize=1024)
def _compile_option_regex(option: str) -> re.Pattern[str]:
    """Compiles a regex for an option's text in a reply, with an optional article or plural."""
    body = r"\s+".join(map(re.escape, _strip_article(option).split()))
    body = {"yes": "(?:yes|yep|yeah)", "no": "(?:nope|no)"}.get(option, body)
    ending = {
        "yes": r"\b(?! or no\b)",
        "no": _NO_AS_AN_ANSWER,
        "right": r"\b(?! (?:answer|option|choice))",
    }.get(option, r"(?:e?s)?(?![\w√^]|[.,/]\d| ?[+×÷] ?\d)")
    return regex(
        rf"(?:\b(?:an?|the) )?(?<![\w√^])(?<![+×÷] )(?<!\d[.,/])(?<![^\w]-(?=\d)){body}{ending}"
    )


def join_listed_mentions(masked: str) -> str:
    """Joins mentions that only commas or "and" separate, so that they stay in one clause."""
    return _JOINED.sub("", masked)


def is_bare_mention(text: str) -> bool:
    """Returns whether a masked text mentions options and says almost nothing else."""
    return len(text) < 200 and bool(_BARE.fullmatch(text))


def compares_if_asked(question: QuestionCues, clause: str) -> bool:
    """Returns False if the question asks for a comparison and the clause only states a value."""
    only_states_value = has_comparative(question.text) and _STATES_VALUE.search(clause)
    return not only_states_value or has_comparative(clause)


def find_asserted_mentions(clause: str) -> list[str]:
    """Returns the runs of masked options that a clause neither denies nor only compares with."""
    if _DESCRIBES.search(clause) and re.search(f"{MENTION}{{3}}", clause):
        return []
    denial = DISMISSES.search(clause)
    runs = re.finditer(f"{MENTION}+", clause[: denial.start() if denial else None])
    asserted = [run[0] for run in runs if not _DISMISSED.match(clause, run.end())]
    if denial and (correction := _CORRECTION.search(clause[denial.end() :][-60:])):
        asserted.append(correction[1])
    return asserted
