"""Read the option, or the options, that a reply picks. When in doubt the result is None."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from tellback.utils.answers.cleaning import cleaned
from tellback.utils.answers.options import (
    DISMISSES,
    FOREIGN,
    MENTION,
    NOUN,
    TRIMMED,
    WRAPPING,
    Offer,
    asserted_runs,
    compares_if_asked,
    in_runs,
    is_bare_mention,
    mention,
    normal,
    option_of,
)
from tellback.utils.answers.other_scripts import letter_in_another_script
from tellback.utils.answers.precedence import UNCLEAR, Claim, read_answer
from tellback.utils.answers.question import QuestionCues, content_words, has_a_direction
from tellback.utils.answers.statements import Mood, statements, words

_NEGATION = words(r"n't\b|\b(?:not|no|never|un(?=correlated|related))")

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


def read_choice(
    reply: str, options: Sequence[str], *, lettered: bool = True, question: str = ""
) -> int | None:
    """The index of the one option that a reply picks.

    With `lettered`, options were shown as A, B, C…. Otherwise a letter only names an option
    whose own text is that letter.
    """
    asked, text = QuestionCues(question), cleaned(reply)
    offer = Offer(options, asked, lettered=lettered)
    if (whole := offer.whole(text)) is not None:
        return whole
    if (letter := letter_in_another_script(text, offer, question)) is not None:
        return None if letter is UNCLEAR else letter
    return read_answer(Choice(offer, asked), in_runs(offer.masked(text)))


def read_set(reply: str, options: Sequence[str], question: str = "") -> list[str] | None:
    """The options that a reply lists, lower-cased and sorted. Unknown entries are kept."""
    asked, text = QuestionCues(question), cleaned(reply)
    offer = Offer(options, asked, lettered=False)
    if text.endswith((" and", " or")):  # it was cut off
        return None
    if (listed := _bare_list(text, offer)) is not None:
        return listed
    members = Members(offer, asked)
    picked = read_answer(members, gathered := members.gathered(text))
    if picked is None or not members.afterthoughts(gathered) <= picked:
        return None
    return sorted({options[i].strip().lower() for i in picked})


@dataclass(frozen=True)
class Choice:
    """The kind of answer that is one option."""

    offer: Offer
    question: QuestionCues

    def is_bare(self, text: str) -> bool:
        return is_bare_mention(text)

    def suits(self, clause: str, value: int, *, is_alone: bool) -> bool:
        return compares_if_asked(self.question, clause)

    def claim(self, clause: str) -> Claim[int]:
        runs = asserted_runs(clause)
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
class Members:
    """The kind of answer that is a set of options."""

    offer: Offer
    question: QuestionCues

    def suits(self, clause: str, value: frozenset[int], *, is_alone: bool) -> bool:
        return compares_if_asked(self.question, clause)

    def gathered(self, text: str) -> str:
        """Mask the options, spell out ranges, and join a bulleted list into one line."""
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
        """An entry with a remark counts only under a heading that announces the answer."""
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
