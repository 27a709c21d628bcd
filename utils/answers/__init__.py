"""Parses the option, or the options, that a reply picks. When in doubt the result is None."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from tellback.utils.answers.cleaning import clean_reply
from tellback.utils.answers.options import (
    DISMISSES,
    MENTION,
    NOUN,
    TRIMMED,
    UNKNOWN_OPTION,
    WRAPPING,
    OptionMatcher,
    compares_if_asked,
    find_asserted_mentions,
    is_bare_mention,
    join_listed_mentions,
    mask_for_option,
    normalize_option,
    option_for_mask,
)
from tellback.utils.answers.other_scripts import parse_non_latin_choice
from tellback.utils.answers.precedence import UNCLEAR, Claim, select_answer
from tellback.utils.answers.question import QuestionCues, has_comparative, stem_content_words
from tellback.utils.answers.statements import Mood, regex, split_statements

_NEGATION = regex(r"n't\b|\b(?:not|no|never|un(?=correlated|related))")

_NOTHING = regex(
    r"\W*+(?:none(?: of (?:them|the \w+))?|no \w+|nothing|empty(?: set)?)\W*+|\[ ?\]|none of\b.*"
)
_EVERYTHING = regex(r"(?:^|: |\b(?:is|are) )\W{0,3}(?:all|every\w*)\b")
_EXCEPT = regex(r"\b(?:except|but|apart from|other than|besides|excluding)\b")
_AND = regex(r",? (?:as well as|along with|together with|and also|plus) ")
_VALUE = re.compile(r"\D{1,30}\d[\d.]{0,9}\D{0,16}")
_ADDS = regex(r"\b(?:also|as well|in addition|too\W*$)")
_HEDGED = regex(rf"{MENTION}\W{{0,3}}(?:and/)?or\b")
_RANGE = re.compile(rf"({MENTION})(?: (?:to|through) |-)({MENTION})")
_ITEM = regex(rf"(?:- |\d{{1,2}}[.)] )?{NOUN}{WRAPPING}({MENTION}++)([^\ue000-\uf8ff]*+)")


def read_choice(
    reply: str, options: Sequence[str], *, lettered: bool = True, question: str = ""
) -> int | None:
    """Returns the index of the one option that a reply picks, or None.

    With `lettered`, options were shown as A, B, C…. Otherwise a letter only names an option whose
    own text is that letter.
    """
    cues, text = QuestionCues(question), clean_reply(reply)
    matcher = OptionMatcher(options, cues, lettered=lettered)
    if (index := matcher.match_entire_text(text)) is not None:
        return index
    if (letter := parse_non_latin_choice(text, matcher, question)) is not None:
        return None if letter is UNCLEAR else letter
    masked = join_listed_mentions(matcher.mask_mentions(text))
    return select_answer(ChoiceParser(matcher, cues), masked)


def read_set(reply: str, options: Sequence[str], question: str = "") -> list[str] | None:
    """Returns the options that a reply lists, lower-cased and sorted. Unknown entries are kept."""
    cues, text = QuestionCues(question), clean_reply(reply)
    matcher = OptionMatcher(options, cues, lettered=False)
    if text.endswith((" and", " or")):  # it was cut off
        return None
    if (listed := _parse_plain_list(text, matcher)) is not None:
        return listed
    parser = SetParser(matcher, cues)
    picked = select_answer(parser, masked := parser.mask_and_join_lists(text))
    if picked is None or not parser.find_afterthoughts(masked) <= picked:
        return None
    return sorted({options[i].strip().lower() for i in picked})


@dataclass(frozen=True)
class ChoiceParser:
    """The `AnswerParser` for a single option. Its texts have their options masked."""

    matcher: OptionMatcher
    question: QuestionCues

    def is_bare(self, text: str) -> bool:
        """Returns whether the text names options and says almost nothing else."""
        return is_bare_mention(text)

    def is_plausible(self, clause: str, value: int, *, is_alone: bool) -> bool:
        """Returns False if the question asks for a comparison and the clause only gives a value."""
        return compares_if_asked(self.question, clause)

    def parse_clause(self, clause: str) -> Claim[int]:
        """Returns the index of the option that a clause asserts, UNCLEAR if several, or None."""
        runs = find_asserted_mentions(clause)
        if polar := self._find_yes_or_no(clause):
            runs = [polar]
        if not (named := set("".join(runs))):
            return None
        option = option_for_mask(named.pop())
        return UNCLEAR if named or option is None else option

    def _find_yes_or_no(self, clause: str) -> str:
        """Returns the mask of the "yes" or "no" that a clause states or implies, if any."""
        if not {"yes", "no"} <= set(self.matcher.texts):
            return ""
        yes, no = (mask_for_option(self.matcher.texts.index(word)) for word in ("yes", "no"))
        if opening := re.match(rf"[(\"']?([{yes}{no}])(?:[,.:!)]|$)", clause):
            return opening[1]
        if re.search(MENTION, clause) or _NEGATION.search(self.question.text):
            return ""
        stems, asked = stem_content_words(clause.replace("uncorr", "corr")), self.question.words
        # Word order matters only in a comparison.
        is_shortened = bool(asked) and asked[-1] in stems and set(stems) <= set(asked)
        is_shortened &= _is_subsequence(stems, asked) or not has_comparative(self.question.text)
        if not (is_shortened or (len(asked) > 1 and _is_subsequence(asked, stems))):
            return ""
        return no if _NEGATION.search(clause) else yes


def _is_subsequence(part: Sequence[str], whole: Sequence[str]) -> bool:
    remaining = iter(whole)
    return all(word in remaining for word in part)


@dataclass(frozen=True)
class SetParser:
    """The `AnswerParser` for a set of options."""

    matcher: OptionMatcher
    question: QuestionCues

    def is_plausible(self, clause: str, value: frozenset[int], *, is_alone: bool) -> bool:
        """Returns False if the question asks for a comparison and the clause only gives a value."""
        return compares_if_asked(self.question, clause)

    def mask_and_join_lists(self, text: str) -> str:
        """Masks the options, expands ranges like "A to C", and joins a bulleted list's lines."""
        masked = self.matcher.mask_mentions(_AND.sub(" and ", text))
        if self.matcher.letters:
            masked = _RANGE.sub(self._expand_range, masked)
        masked = re.sub(r"(?i)\b(all(?: \w{1,20}){0,3}),? but\b", r"\1 except", masked)
        lines, heading = [""], ""
        for line in filter(None, map(str.strip, join_listed_mentions(masked).split("\n"))):
            if (item := _ITEM.fullmatch(line)) and self._is_chosen_entry(item[2], heading):
                lines[-1] += item[1] if re.search(f"{MENTION}$", lines[-1][-1:]) else f" {item[1]}"
            else:
                lines.append(heading := line)
        return "\n".join(lines).strip()

    def _is_chosen_entry(self, remark: str, heading: str) -> bool:
        """Returns whether a list entry is chosen. One with a remark needs an answer heading."""
        if not remark.strip(TRIMMED):
            return True
        end = heading[-200:].rstrip("*")
        announces = end.endswith(":") and (has_comparative(end) or "answer" in end.lower())
        is_judgement = has_comparative(remark) or DISMISSES.search(remark)
        is_value = bool(_VALUE.fullmatch(remark)) and not is_judgement
        return announces and is_value and split_statements(end)[-1].mood is Mood.ASSERTS

    def _expand_range(self, match: re.Match[str]) -> str:
        """Returns the masks of all options in a range of letters, such as "A to C"."""
        letters = {mask_for_option(index): letter for letter, index in self.matcher.letters.items()}
        first, last = (letters.get(end, "") for end in match.groups())
        if not first or first >= last:
            return UNKNOWN_OPTION
        return "".join(mask for mask, letter in letters.items() if first <= letter <= last)

    def find_afterthoughts(self, masked: str) -> frozenset[int]:
        """Returns the options that the reply adds in passing, as in "Oh, and C too"."""
        clauses = (statement.text for statement in split_statements(masked))
        added = filter(_ADDS.search, clauses)
        claims = (
            self.parse_clause(text) for text in added if not self.question.is_off_target(text)
        )
        return frozenset().union(*(claim for claim in claims if isinstance(claim, frozenset)))

    def is_bare(self, text: str) -> bool:
        """Returns whether the text only names options, or only says "none"."""
        return is_bare_mention(text) or bool(_NOTHING.fullmatch(text))

    def parse_clause(self, clause: str) -> Claim[frozenset[int]]:
        """Returns the indices of the options that a clause asserts, UNCLEAR if hedged, or None."""
        everything = frozenset(range(len(self.matcher.texts)))
        head, *tail = _EXCEPT.split(clause, maxsplit=1)
        if (
            _EVERYTHING.search(head)
            and not re.search(MENTION, head)
            and not DISMISSES.search(head.replace("than", ""))
        ):
            left_out = re.findall(MENTION, "".join(tail))
            if bool(tail) != bool(left_out) or UNKNOWN_OPTION in left_out:
                return UNCLEAR
            return everything.difference(map(option_for_mask, left_out))
        if _HEDGED.search(clause):
            return UNCLEAR
        if not (runs := find_asserted_mentions(re.sub(r"(?i)\bthan(?= \W?\d)", "", clause))):
            return frozenset() if _NOTHING.fullmatch(clause) else None
        if len({frozenset(run) for run in runs}) > 1 or UNKNOWN_OPTION in runs[0]:
            return UNCLEAR
        return frozenset(i for i in map(option_for_mask, runs[0]) if i is not None)


def _parse_plain_list(text: str, matcher: OptionMatcher) -> list[str] | None:
    """Returns the entries of a reply that is only a list of single words, or else None."""
    entries = [normalize_option(entry.strip(" -")) for entry in re.split(r"[,;&\n]|\band\b", text)]
    known = {option + plural: option for plural in ("es", "s", "") for option in matcher.texts}
    named = [known.get(entry) for entry in entries if entry]
    unknown = [entry for entry in entries if entry and entry not in known]
    label_like = all(len(entry) == 1 if matcher.letters else entry.isalpha() for entry in unknown)
    has_filler = {"yes", "no", "sure", "answer", "so"}.intersection(unknown)
    if not any(named) or not label_like or has_filler:
        return None
    return sorted({option for option in named if option} | set(unknown))
