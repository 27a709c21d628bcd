"""Find the options that a reply names, and which of those it asserts.

Each mention is replaced by one character, so that an option's own words, such as "not visible,
because it is dark", are never taken for the reply's.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from string import ascii_uppercase

from tellback.utils.answers.cleaning import BOLD, respelt
from tellback.utils.answers.question import QuestionCues, has_a_direction
from tellback.utils.answers.statements import words

FOREIGN = "\ue000"  # a letter that names no option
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
_BEFORE_A_LETTER = words(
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
_GLOSS = re.compile(r"(?:\*\*)?(?:\)[.:]?|[.:]| -)[* ]{0,5}")

NOUN = r"(?:(?:the|an?|option|choice|letter|bars?|circles?|marks?) ){0,2}"
_DETAIL = r"(?: ?\([^()\ue000-\uf8ff]{0,60}\))?"
WRAPPING = r"[\"'()\[\]*]{0,4}"
_JOINED = words(
    rf"(?<={MENTION})(?:{_DETAIL}|(?: (?!or|but|not|than|is|over|then|to|vs)[a-z]{{2,9}}"
    rf"(?= and))?){WRAPPING}(?:,? and |, ?|; | ?& ?| ){NOUN}{WRAPPING}(?={MENTION})"
)
DISMISSES = words(
    r"n't\b|\b(?:not|no|never|nothing|neither|nor|cannot|without|except|than|instead of|unlike"
    r"|compared (?:to|with)|versus|vs|followed by|rul(?:es?|ing) out|eliminat\w+|exclud\w+)\b"
)
_DISMISSED = words(
    rf"{WRAPPING}{_DETAIL}(?: \w{{1,12}}){{0,3}}?(?:n't| not| cannot| wrong| incorrect| unlikely"
    r"| false"
    r"| fails?| ruled out| eliminated| excluded| (?:little|no) sense| a distractor| too(?= \w)"
    r"| absent)\b"
)
_BARE = words(
    rf"\W*?(?:(?:it(?:'s| is)|I think|probably) )?{NOUN}\W*?{MENTION}++(?: \w{{1,9}})?{_DETAIL}\W*"
)
_READS_OFF = words(rf"{MENTION}(?::| is| has| =)[a-z ]{{0,30}}\d")
_DESCRIBES = words(
    r"\b(?:labell?ed|(?:chart|graph|plot|image|figure) (?:shows|has|contains)|options are)\b"
)


@dataclass(frozen=True)
class _Span:
    start: int
    end: int
    character: str
    is_letter: bool = False


def mention(index: int) -> str:
    return chr(ord(FOREIGN) + 1 + index)


def option_of(character: str) -> int | None:
    return None if character == FOREIGN else ord(character) - ord(FOREIGN) - 1


def normal(text: str) -> str:
    return " ".join(text.strip(TRIMMED).lower().split())


def _without_article(text: str) -> str:
    return re.sub(r"^(?:an?|the) (?=\S\S)", "", text)


class Offer:
    """The options that were offered. With `lettered`, they were shown as A, B, C…."""

    def __init__(self, options: Sequence[str], question: QuestionCues, *, lettered: bool) -> None:
        self._options, self._question, self._lettered = options, question, lettered
        single_letters = {
            text.upper(): i for i, text in enumerate(options) if len(text) == 1 and text.isalpha()
        }
        self.letters = (
            dict(zip(ascii_uppercase, range(len(options)), strict=False))
            if lettered
            else single_letters
        )

    @cached_property
    def texts(self) -> list[str]:
        return [normal(respelt(option)) for option in self._options]

    def whole(self, text: str) -> int | None:
        """The option that the whole text is: its letter, its words, or their cut-off start."""
        if (said := normal(text)).upper() in self.letters:
            return self.letters[said.upper()]
        bare = _without_article(said)
        for matching in (
            [i for i, option in enumerate(self.texts) if option == said],
            [i for i, option in enumerate(self.texts) if _without_article(option) == bare],
            [
                i
                for i, option in enumerate(self.texts)
                if " " in bare and option.startswith(said + " ")
            ],
        ):
            if said and len({self._options[index].strip() for index in matching}) == 1:
                return matching[0]
        return None

    def masked(self, text: str) -> str:
        spans = [_Span(*found.span(), self._text(index)) for index, found in self._by_text(text)]
        spans += [
            _Span(*f.span(), self._letter(f[0]), is_letter=True) for f in self._by_letter(text)
        ]
        pieces, last = list[str](), _Span(0, 0, "")
        for span in sorted(spans, key=lambda span: (span.start, -span.end)):
            if span.start < last.end:  # "dark blue" hides "blue"
                continue
            gap = text[last.end : span.start]
            if not (
                self._lettered and last.is_letter and not span.is_letter and _GLOSS.fullmatch(gap)
            ):
                pieces += [gap, span.character]
            elif gap == ": " and last.end == 1 and text[0] == "A":  # short for "Answer:"
                pieces = [span.character]
            else:  # as in "B. green", where the two must agree
                other = "" if self._is_its_gloss(last, span, text) else span.character
                pieces += [other, ")" * (")" in gap), BOLD * (gap.count(BOLD) % 2)]
            last = span
        return "".join(pieces) + text[last.end :]

    def _is_its_gloss(self, letter: "_Span", words: "_Span", text: str) -> bool:
        """The words may be only the start of the letter's option, if the reply was cut off."""
        index = option_of(letter.character)
        return (
            index is not None and normal(text[words.start : words.end]) in self.texts[index]
        ) or letter.character == words.character

    def _text(self, index: int) -> str:
        """Options that differ only in case or punctuation cannot be told apart by their words."""
        alike = zip(self._options, self.texts, strict=True)
        spellings = {option.strip() for option, text in alike if text == self.texts[index]}
        return mention(index) if len(spellings) == 1 else FOREIGN

    def _letter(self, letter: str) -> str:
        index = self.letters.get(letter.upper())
        return FOREIGN if index is None else mention(index)

    def _by_text(self, text: str) -> list[tuple[int, re.Match[str]]]:
        asked = self._question.text.lower()
        named = [option for option in self.texts if option and _pattern(option).search(asked)]
        return [
            (index, found)
            for index, option in enumerate(self.texts)
            if option
            and not (len(option) == 1 and option.isalpha())
            and index == self.texts.index(option)
            for found in _pattern(option).finditer(text)
            if named != [option] or not _repeats(found, asked)
        ]

    def _by_letter(self, text: str) -> list[re.Match[str]]:
        return [
            found
            for found in (_LETTER.finditer(text) if self.letters else ())
            if self._is_an_option(text, found.start())
        ]

    def _is_an_option(self, text: str, position: int) -> bool:
        before = text[max(0, position - 14) : position]
        opens_sentence = before.rstrip(' *"')[-1:] in ("", ".", "!", "?", ":", "\n", "-")
        if (opens_sentence and _ARTICLE.match(text, position)) or _PRONOUN.match(text, position):
            return False
        is_variable = text.startswith(" =", position + 1)
        return not self._lettered or bool(_BEFORE_A_LETTER.search(before) and not is_variable)


def _repeats(found: re.Match[str], question: str) -> bool:
    """Whether a mention only repeats the question's words, such as "to the right"."""
    before = found.string[max(0, found.start() - 20) : found.start()].split()[-1:]
    return bool(before) and f"{before[0]} {found[0]}".lower() in question


@lru_cache(maxsize=1024)
def _pattern(option: str) -> re.Pattern[str]:
    spelt = r"\s+".join(map(re.escape, _without_article(option).split()))
    spelt = {"yes": "(?:yes|yep|yeah)", "no": "(?:nope|no)"}.get(option, spelt)
    ending = {
        "yes": r"\b(?! or no\b)",
        "no": _NO_AS_AN_ANSWER,
        "right": r"\b(?! (?:answer|option|choice))",
    }.get(option, r"(?:e?s)?(?![\w√^]|[.,/]\d| ?[+×÷] ?\d)")
    return words(
        rf"(?:\b(?:an?|the) )?(?<![\w√^])(?<![+×÷] )(?<!\d[.,/])(?<![^\w]-(?=\d)){spelt}{ending}"
    )


def in_runs(masked: str) -> str:
    """Join mentions that only commas or "and" separate, so that they stay in one clause."""
    return _JOINED.sub("", masked)


def is_bare_mention(text: str) -> bool:
    return len(text) < 200 and bool(_BARE.fullmatch(text))


def compares_if_asked(question: QuestionCues, clause: str) -> bool:
    """ "A is 10" does not say which bar is the longest."""
    return not (has_a_direction(question.text) and _READS_OFF.search(clause)) or has_a_direction(
        clause
    )


def asserted_runs(clause: str) -> list[str]:
    """The mentions that a clause neither denies nor only compares with."""
    if _DESCRIBES.search(clause) and re.search(f"{MENTION}{{3}}", clause):
        return []
    denial = DISMISSES.search(clause)
    runs = re.finditer(f"{MENTION}+", clause[: denial.start() if denial else None])
    kept = [run[0] for run in runs if not _DISMISSED.match(clause, run.end())]
    if denial and (
        after := re.search(
            rf"(?:, |: |\bit(?:'s| is) ){NOUN}\W?({MENTION}+)\W*$", clause[denial.end() :][-60:]
        )
    ):
        kept.append(after[1])
    return kept
