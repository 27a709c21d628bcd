"""Read the option, or the options, that a reply picks. When in doubt the result is None."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from tellback.utils.reading.claims import UNCLEAR, Claim
from tellback.utils.reading.cleaning import cleaned
from tellback.utils.reading.cleaning import plain as plain
from tellback.utils.reading.options import (
    FOREIGN,
    MENTION,
    TRIMMED,
    Offer,
    mention,
    normal,
    option_of,
)
from tellback.utils.reading.precedence import read_answer
from tellback.utils.reading.question import Question, content_words, has_a_direction
from tellback.utils.reading.statements import Mood, statements, words

_NOUN = r"(?:(?:the|an?|option|choice|letter|bars?|circles?|marks?) ){0,2}"
_DETAIL = r"(?: ?\([^()\ue000-\uf8ff]{0,60}\))?"
_WRAPPING = r"[\"'()\[\]*]{0,4}"
_JOINED = words(
    rf"(?<={MENTION})(?:{_DETAIL}|(?: (?!or|but|not|than|is|over|then|to|vs)[a-z]{{2,9}}"
    rf"(?= and))?){_WRAPPING}(?:,? and |, ?|; | ?& ?| ){_NOUN}{_WRAPPING}(?={MENTION})"
)
_DISMISSES = words(
    r"n't\b|\b(?:not|no|never|nothing|neither|nor|cannot|without|except|than|instead of|unlike"
    r"|compared (?:to|with)|versus|vs|followed by|rul(?:es?|ing) out|eliminat\w+|exclud\w+)\b"
)
_DISMISSED = words(
    rf"{_WRAPPING}{_DETAIL}(?: \w{{1,12}}){{0,3}}?(?:n't| not| cannot| wrong| incorrect| unlikely"
    r"| false"
    r"| fails?| ruled out| eliminated| excluded| (?:little|no) sense| a distractor| too| absent)\b"
)
_BARE = words(
    rf"\W*?(?:(?:it(?:'s| is)|I think|probably) )?{_NOUN}\W*?{MENTION}++(?: \w{{1,9}})?{_DETAIL}\W*"
)
_NEGATION = words(r"n't\b|\b(?:not|no|never|un(?=correlated|related))")
_NOTHING = words(
    r"\W*+(?:none(?: of (?:them|the \w+))?|no \w+|nothing|empty(?: set)?)\W*+|\[ ?\]|none of\b.*"
)
_EVERYTHING = words(r"(?:^|: |\b(?:is|are) )\W{0,3}(?:all|every\w*)\b")
_EXCEPT = words(r"\b(?:except|but|apart from|other than|besides|excluding)\b")
_READS_OFF = words(rf"{MENTION}(?::| is| has| =)[a-z ]{{0,30}}\d")
_DESCRIBES = words(
    r"\b(?:labell?ed|(?:chart|graph|plot|image|figure) (?:shows|has|contains)|options are)\b"
)
_AND = words(r",? (?:as well as|along with|together with|and also|plus) ")
_VALUE = re.compile(r"\D{1,30}\d[\d.]{0,9}\D{0,16}")
_HEDGED = words(rf"{MENTION}\W{{0,3}}(?:and/)?or\b")
_RANGE = re.compile(rf"({MENTION})(?: (?:to|through) |-)({MENTION})")
_ITEM = words(rf"(?:- |\d{{1,2}}[.)] )?{_NOUN}{_WRAPPING}({MENTION}++)([^\ue000-\uf8ff]*+)")


def read_choice(
    reply: str, options: Sequence[str], *, lettered: bool = True, question: str = ""
) -> int | None:
    """The index of the one option that a reply picks.

    With `lettered`, options were shown as A, B, C…. Otherwise a letter only names an option
    whose own text is that letter.
    """
    asked, text = Question(question), cleaned(reply)
    offer = Offer(options, asked, lettered=lettered)
    if (whole := offer.whole(text)) is not None:
        return whole
    return read_answer(_Choice(offer, asked), _in_runs(offer.masked(text)))


def read_set(reply: str, options: Sequence[str], question: str = "") -> list[str] | None:
    """The options that a reply lists, lower-cased and sorted. Foreign entries are kept."""
    asked, text = Question(question), cleaned(reply)
    offer = Offer(options, asked, lettered=False)
    if text.endswith((" and", " or")):  # it was cut off
        return None
    if (listed := _bare_list(text, offer)) is not None:
        return listed
    members = _Members(offer, asked)
    picked = read_answer(members, members.gathered(text))
    return None if picked is None else sorted({options[i].strip().lower() for i in picked})


def _in_runs(masked: str) -> str:
    """Mentions that only commas and "and" separate are put side by side, to stay in one clause."""
    return _JOINED.sub("", masked)


def _is_bare(text: str) -> bool:
    return len(text) < 200 and bool(_BARE.fullmatch(text))


def _compares_if_asked(question: Question, clause: str) -> bool:
    """ "A is 10" does not say which bar is the longest."""
    return not (has_a_direction(question.text) and _READS_OFF.search(clause)) or has_a_direction(
        clause
    )


def _asserted_runs(clause: str) -> list[str]:
    """The mentions that a clause neither denies nor only compares with."""
    if _DESCRIBES.search(clause) and re.search(f"{MENTION}{{3}}", clause):
        return []
    denial = _DISMISSES.search(clause)
    runs = re.finditer(f"{MENTION}+", clause[: denial.start() if denial else None])
    kept = [run[0] for run in runs if not _DISMISSED.match(clause, run.end())]
    if denial and (
        after := re.search(
            rf"(?:, |: |\bit(?:'s| is) ){_NOUN}\W?({MENTION}+)\W*$", clause[denial.end() :][-60:]
        )
    ):
        kept.append(after[1])
    return kept


@dataclass(frozen=True)
class _Choice:
    offer: Offer
    question: Question

    def is_bare(self, text: str) -> bool:
        return _is_bare(text)

    def suits(self, clause: str, value: int, *, is_alone: bool) -> bool:
        return _compares_if_asked(self.question, clause)

    def claim(self, clause: str) -> Claim[int]:
        runs = _asserted_runs(clause)
        if polar := self._yes_or_no(clause):
            runs = [polar]
        if not (named := set("".join(runs))):
            return None
        option = option_of(named.pop())
        return UNCLEAR if named or option is None else option

    def _yes_or_no(self, clause: str) -> str:
        """ "They are not correlated" says no by repeating the question."""
        if not {"yes", "no"} <= set(self.offer.texts):
            return ""
        yes, no = (mention(self.offer.texts.index(word)) for word in ("yes", "no"))
        if opening := re.match(rf"[(\"']?([{yes}{no}])(?:[,.:!)]|$)", clause):
            return opening[1]
        if re.search(MENTION, clause) or _NEGATION.search(self.question.text):
            return ""
        said, asked = content_words(clause.replace("uncorr", "corr")), self.question.words
        # Word order matters only in a comparison.
        is_shortened = bool(asked) and asked[-1] in said and set(said) <= set(asked)
        is_shortened &= _is_within(said, asked) or not has_a_direction(self.question.text)
        if not (is_shortened or (len(asked) > 1 and _is_within(asked, said))):
            return ""
        return no if _NEGATION.search(clause) else yes


def _is_within(part: Sequence[str], whole: Sequence[str]) -> bool:
    remaining = iter(whole)
    return all(word in remaining for word in part)


@dataclass(frozen=True)
class _Members:
    offer: Offer
    question: Question

    def suits(self, clause: str, value: frozenset[int], *, is_alone: bool) -> bool:
        return _compares_if_asked(self.question, clause)

    def gathered(self, text: str) -> str:
        """With ranges spelt out, and a list of one option a line put into one line."""
        masked = self.offer.masked(_AND.sub(" and ", text))
        if self.offer.letters:
            masked = _RANGE.sub(self._spelt_out, masked)
        masked = re.sub(r"(?i)\b(all(?: \w{1,20}){0,3}),? but\b", r"\1 except", masked)
        lines, heading = [""], ""
        for line in filter(None, map(str.strip, _in_runs(masked).split("\n"))):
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
            has_a_direction(remark) or _DISMISSES.search(remark)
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

    def is_bare(self, text: str) -> bool:
        return _is_bare(text) or bool(_NOTHING.fullmatch(text))

    def claim(self, clause: str) -> Claim[frozenset[int]]:
        everything = frozenset(range(len(self.offer.texts)))
        head, *tail = _EXCEPT.split(clause, maxsplit=1)
        if (
            _EVERYTHING.search(head)
            and not re.search(MENTION, head)
            and not _DISMISSES.search(head.replace("than", ""))
        ):
            left_out = re.findall(MENTION, "".join(tail))
            if bool(tail) != bool(left_out) or FOREIGN in left_out:
                return UNCLEAR
            return everything.difference(map(option_of, left_out))
        if _HEDGED.search(clause):
            return UNCLEAR
        if not (runs := _asserted_runs(re.sub(r"(?i)\bthan(?= \W?\d)", "", clause))):
            return frozenset() if _NOTHING.fullmatch(clause) else None
        if len({frozenset(run) for run in runs}) > 1 or FOREIGN in runs[0]:
            return UNCLEAR
        return frozenset(i for i in map(option_of, runs[0]) if i is not None)


def _bare_list(text: str, offer: Offer) -> list[str] | None:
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
