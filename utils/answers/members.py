"""A set of options as a kind of answer."""

import re
from dataclasses import dataclass

from tellback.utils.answers.claims import UNCLEAR, Claim
from tellback.utils.answers.mentions import (
    DISMISSES,
    NOUN,
    WRAPPING,
    asserted_runs,
    compares_if_asked,
    in_runs,
    is_bare_mention,
)
from tellback.utils.answers.options import (
    FOREIGN,
    MENTION,
    TRIMMED,
    Offer,
    mention,
    normal,
    option_of,
)
from tellback.utils.answers.question import QuestionCues, has_a_direction
from tellback.utils.answers.statements import Mood, statements, words

_NOTHING = words(
    r"\W*+(?:none(?: of (?:them|the \w+))?|no \w+|nothing|empty(?: set)?)\W*+|\[ ?\]|none of\b.*"
)
_EVERYTHING = words(r"(?:^|: |\b(?:is|are) )\W{0,3}(?:all|every\w*)\b")
_EXCEPT = words(r"\b(?:except|but|apart from|other than|besides|excluding)\b")
_AND = words(r",? (?:as well as|along with|together with|and also|plus) ")
_VALUE = re.compile(r"\D{1,30}\d[\d.]{0,9}\D{0,16}")
_ADDS = words(r"\b(?:also|as well|in addition|too\W*$)")
_HEDGED = words(rf"{MENTION}\W{{0,3}}(?:and/)?or\b")
_RANGE = re.compile(rf"({MENTION})(?: (?:to|through) |-)({MENTION})")
_ITEM = words(rf"(?:- |\d{{1,2}}[.)] )?{NOUN}{WRAPPING}({MENTION}++)([^\ue000-\uf8ff]*+)")


@dataclass(frozen=True)
class Members:
    offer: Offer
    question: QuestionCues

    def suits(self, clause: str, value: frozenset[int], *, is_alone: bool) -> bool:
        return compares_if_asked(self.question, clause)

    def gathered(self, text: str) -> str:
        """With ranges spelt out, and a list of one option a line put into one line."""
        masked = self.offer.masked(_AND.sub(" and ", text))
        if self.offer.letters:
            masked = _RANGE.sub(self._spelt_out, masked)
        masked = re.sub(r"(?i)\b(all(?: \w{1,20}){0,3}),? but\b", r"\1 except", masked)
        lines, heading = [""], ""
        for line in filter(None, map(str.strip, in_runs(masked).split("\n"))):
            if (item := _ITEM.fullmatch(line)) and self._is_a_member(item[2], heading):
                lines[-1] += item[1] if re.search(f"{MENTION}$", lines[-1][-1:]) else f" {item[1]}"
            else:
                lines.append(heading := line)
        return "\n".join(lines).strip()

    def _is_a_member(self, remark: str, heading: str) -> bool:
        """A list with a remark on each entry may be working, unless its heading is the answer's."""
        if not remark.strip(TRIMMED):
            return True
        end = heading[-200:].rstrip("*")
        announces = end.endswith(":") and (has_a_direction(end) or "answer" in end.lower())
        is_a_value = bool(_VALUE.fullmatch(remark)) and not (
            has_a_direction(remark) or DISMISSES.search(remark)
        )
        return announces and is_a_value and statements(end)[-1].mood is Mood.ASSERTS

    def _spelt_out(self, found: re.Match[str]) -> str:
        letters = {mention(index): letter for letter, index in self.offer.letters.items()}
        first, last = (letters.get(end, "") for end in found.groups())
        return (
            "".join(m for m, letter in letters.items() if first <= letter <= last)
            if first and first < last
            else FOREIGN
        )

    def afterthoughts(self, gathered: str) -> frozenset[int]:
        """The options that the reply adds in passing, as in "Oh, and C too"."""
        adding = [statement for statement in statements(gathered) if _ADDS.search(statement.text)]
        claims = (
            self.claim(statement.text)
            for statement in adding
            if not self.question.is_about_another(statement.text)
        )
        return frozenset().union(*(claim for claim in claims if isinstance(claim, frozenset)))

    def is_bare(self, text: str) -> bool:
        return is_bare_mention(text) or bool(_NOTHING.fullmatch(text))

    def claim(self, clause: str) -> Claim[frozenset[int]]:
        everything = frozenset(range(len(self.offer.texts)))
        head, *tail = _EXCEPT.split(clause, maxsplit=1)
        if (
            _EVERYTHING.search(head)
            and not re.search(MENTION, head)
            and not DISMISSES.search(head.replace("than", ""))
        ):
            left_out = re.findall(MENTION, "".join(tail))
            if bool(tail) != bool(left_out) or FOREIGN in left_out:
                return UNCLEAR
            return everything.difference(map(option_of, left_out))
        if _HEDGED.search(clause):
            return UNCLEAR
        if not (runs := asserted_runs(re.sub(r"(?i)\bthan(?= \W?\d)", "", clause))):
            return frozenset() if _NOTHING.fullmatch(clause) else None
        if len({frozenset(run) for run in runs}) > 1 or FOREIGN in runs[0]:
            return UNCLEAR
        return frozenset(i for i in map(option_of, runs[0]) if i is not None)


def bare_list(text: str, offer: Offer) -> list[str] | None:
    """The entries of a reply that is nothing but a list of single words."""
    entries = [normal(entry.strip(" -")) for entry in re.split(r"[,;&\n]|\band\b", text)]
    known = {option + plural: option for plural in ("es", "s", "") for option in offer.texts}
    named = [known.get(entry) for entry in entries if entry]
    foreign = [entry for entry in entries if entry and entry not in known]
    label_like = all(len(entry) == 1 if offer.letters else entry.isalpha() for entry in foreign)
    if (
        not any(named)
        or not label_like
        or {"yes", "no", "sure", "answer", "so"}.intersection(foreign)
    ):
        return None
    return sorted({option for option in named if option} | set(foreign))
