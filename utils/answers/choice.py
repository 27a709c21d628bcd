"""One option as a kind of answer."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from tellback.utils.answers.claims import UNCLEAR, Claim
from tellback.utils.answers.mentions import (
    asserted_runs,
    compares_if_asked,
    is_bare_mention,
)
from tellback.utils.answers.options import (
    MENTION,
    Offer,
    mention,
    option_of,
)
from tellback.utils.answers.question import QuestionCues, content_words, has_a_direction
from tellback.utils.answers.statements import words

_NEGATION = words(r"n't\b|\b(?:not|no|never|un(?=correlated|related))")


@dataclass(frozen=True)
class Choice:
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
