"""Which of the things that a reply says is its answer. The order is the same for every kind:

1. Reasoning, invented further questions, and whatever the model took back are set aside.
2. An answer that is marked as one counts: in a box, after "Answer:", or after "the answer is".
3. Otherwise the one thing that the reply asserts counts. Of several, it is the one that stands
   alone, concludes the reply, is in bold, restates the question, or sums up at the end.
4. Otherwise the reply is unparsed. So is one that hedges or contradicts itself at any step.
"""

import re
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Generic, Literal, Protocol, TypeAlias, TypeVar

from more_itertools import map_reduce

from tellback.utils.answers.question import QuestionCues
from tellback.utils.answers.statements import Mood, Statement, statements, words

T = TypeVar("T", bound=Hashable)

_MARKS_TRIED = 6
_WRAPPED = words(r"\\(?:boxed|fbox)\{([^{}]{1,400})\}|<answer>([^<]{1,2000})(?:</answer>|\Z)")
_LABEL = words(
    r"(?:(?<!\bto )(?<!to the )\b(?:answers?|ans)"
    r"|\bfinal (?:\w{1,10} )?(?:value|result|count|choice|number|option|rating|score)"
    r"|(?:^|(?<=[\n\"*]))rating)"
    r"(?: is)?(?:\*\*|[\"'])? ?(?:[:=]|(?=\n))(?:\*\*(?=\s))?"
)
_EXPLANATION = words(
    r"\b(?:rationale|explanation|reasoning|reason|justification|confidence)(?:\*\*)? ?:"
    r"|,\s{0,9}\"\w{1,30}\" ?:"  # the next key of a JSON object
)
_DECLARES = words(
    r"\b(?:(?<!\bto )(?<!this )(?<!that )answers?(?! (?:is )?(?:choices|options))|final (?:value"
    r"|result)|(?:correct|best|right|closest|likely) (?:option|choice"
    r"|letter|match|response))\b(?:[^.:;]{0,200}?\b(?:is|are|be)\b|:)"
    r"|\bI(?: would|'d| will|'ll)? (?:choose|pick|select|go with|say|answer|rate|give)\b"
    r"|(?=\b(?:is|are) (?:the )?(?:most )?(?:correct|best|answer|right (?:answer|option|choice))\b)"
)
_RETRACTS = words(
    r"(?:^|(?<=[.!?,-] )|(?<=\n))(?:(?:but|oh|no|hmm),? )?(?:wait|actually|correction|oops"
    r"|on second thoughts?|scratch that|let me redo|(?:sorry, )?I meant?(?= ))\b[,.:!]?"
)
_ADMITS = words(r"\b(?:misread|miscounted|mistake|error|wrong|incorrect|not right)\b")

_RESTATES, _TOUCHES, _CLEARLY_MORE = 0.5, 0.25, 0.15  # shares of the question's words
_LONG_REPLY = 3  # sentences
_SUMS_UP = words(
    r"\b(?:total|average|mean|sum|result|value|count|number|difference|estimate|altogether|option"
    r"|rating|score|leaves|gives)\b"
)
_REFERS_BACK = words(r"(?:it|its|this|that|they|these)\b")
_GOES_ON = words(r"\b(?:but|however|estimate|guess)\b")
_COURTESY = words(r"let me know|please")


class Doubt(Enum):
    UNCLEAR = auto()  # several answers, or one that was not offered


UNCLEAR: Literal[Doubt.UNCLEAR] = Doubt.UNCLEAR
Claim: TypeAlias = T | Literal[Doubt.UNCLEAR] | None  # None where nothing is said


class Kind(Protocol[T]):
    """A number, an option or a set of options."""

    @property
    def question(self) -> QuestionCues: ...

    def claim(self, clause: str) -> Claim[T]:
        """What one clause gives as an answer."""

    def is_bare(self, text: str) -> bool:
        """Whether a text is an answer and nothing else."""

    def suits(self, clause: str, value: T, *, is_alone: bool) -> bool:
        """Whether the value can answer the question. A lone sentence gets more trust."""


def read_answer(kind: Kind[T], text: str) -> T | None:
    *taken_back, rest = _RETRACTS.split(text)
    if (found := _marked(kind, rest)) is None:
        found = _asserted(kind, statements(rest))
        if "".join(taken_back).strip() and not _ADMITS.search(rest[:80]):
            found = _unless_contradicted(_marked(kind, text), found)
    return None if found is UNCLEAR else found


def _marked(kind: Kind[T], text: str) -> Claim[T]:
    """The last box or label, or else the last sentence that declares an answer."""
    marks = sorted([*_WRAPPED.finditer(text), *_LABEL.finditer(text)], key=re.Match.start)
    for mark in reversed(marks[-_MARKS_TRIED:]):
        rest = text[mark.end() :]
        passage = mark[mark.lastindex] if mark.lastindex else _EXPLANATION.split(rest)[0]
        if passage.strip(" \n*"):
            found = _unless_contradicted(_passage(kind, passage), _declared(kind, rest))
            found = _unless_contradicted(found, _concluded(kind, statements(rest)[1:]))
            return UNCLEAR if found is None else found  # never fall back on the working
    return _declared(kind, text)


def _passage(kind: Kind[T], passage: str) -> Claim[T]:
    every = statements(passage)
    if every and kind.is_bare(every[0].text):
        is_firm = not every[0].is_working
        return kind.claim(every[0].text) if is_firm else UNCLEAR
    declared = _declared(kind, passage)
    return _asserted(kind, every) if declared is None else declared


def _declared(kind: Kind[T], text: str) -> Claim[T]:
    """The last sentence that declares an answer. Only a conclusion overrules an earlier one."""
    found: Claim[T] = None
    every, place = statements(text), 0
    for statement in every:
        if statement.is_working or statement.mood is Mood.TENTATIVE:
            continue
        if verb := _DECLARES.search(statement.text):
            claim = kind.claim(statement.text[verb.end() :])
            claim = kind.claim(statement.text) if claim is None else claim
            if statement.mood is Mood.DECLINES:
                found = None
            elif claim is not None:
                overrules = statement.concludes or "final" in statement.text.lower()
                found, place = (
                    claim if overrules else _unless_contradicted(found, claim),
                    statement.number,
                )
    return (
        None if found is None else _unless_contradicted(found, _concluded(kind, every[place + 1 :]))
    )


def _unless_contradicted(first: Claim[T], later: Claim[T]) -> Claim[T]:
    if first is None or later is None:
        return later if first is None else first
    return first if first == later else UNCLEAR


@dataclass(frozen=True)
class _Said(Generic[T]):
    value: T | Literal[Doubt.UNCLEAR]
    statement: Statement
    is_main: bool  # not an aside
    relevance: float
    is_bare: bool


def _asserted(kind: Kind[T], every: Sequence[Statement]) -> Claim[T]:
    """The one thing that a reply asserts, where it marks no answer."""
    said = _said(kind, every)
    main = [claim for claim in said if claim.is_main]
    if declining := [
        index for index, statement in enumerate(every) if statement.mood is Mood.DECLINES
    ]:
        main = [claim for claim in main if _outlasts_a_refusal(claim, every, declining[-1])]
    if not main:
        return None
    for picked in _Rules(kind, main, every, has_rivals=len({claim.value for claim in said}) > 1):
        if values := {claim.value for claim in picked}:
            return values.pop() if len(values) == 1 else UNCLEAR
    return UNCLEAR


def _said(kind: Kind[T], every: Sequence[Statement]) -> list[_Said[T]]:
    claims = [
        (value, statement)
        for statement in every
        if not statement.is_working
        and statement.mood is not Mood.DECLINES
        and (value := kind.claim(statement.text)) is not None
    ]
    by_place = map_reduce(claims, lambda claim: claim[1].place)
    sentences = {statement.place: statement.sentence for statement in every}
    said = []
    for value, statement in claims:
        beside = by_place[statement.place]
        is_first = beside[0][1] is statement
        # As in "the square of 3, which is 9".
        renames = statement.mood is Mood.DETAIL and kind.is_bare(
            statement.text.removeprefix("which is ")
        )
        context = statement.sentence if renames or len(beside) == 1 else statement.text
        if _REFERS_BACK.match(statement.sentence) and statement.place - 1 not in by_place:
            context += " " + sentences.get(statement.place - 1, "")
        is_main = statement.mood is Mood.ASSERTS or (
            statement.mood is Mood.DETAIL and (is_first or renames)
        )
        is_main = is_main or (statement.mood is Mood.TENTATIVE and len(claims) == 1)
        relevance = kind.question.overlap(context)
        said.append(_Said(value, statement, is_main, relevance, kind.is_bare(statement.text)))
    return said


def _outlasts_a_refusal(claim: _Said[T], every: Sequence[Statement], refusal: int) -> bool:
    """Whether a claim stands despite a refusal, as in "I cannot be exact, but it is 45"."""
    statement, declined = claim.statement, every[refusal]
    if statement.number > declined.number:
        return claim.is_bare or statement.concludes or bool(_GOES_ON.search(statement.sentence))
    return statement is every[0] and (claim.is_bare or claim.relevance >= _RESTATES)


class _Rules(Generic[T]):
    """Each rule picks statements. The first rule that picks any decides, and they must agree."""

    def __init__(
        self, kind: Kind[T], main: list[_Said[T]], every: Sequence[Statement], *, has_rivals: bool
    ) -> None:
        self._kind, self._main, self._first, self._last = kind, main, every[0], every[-1]
        self._on_topic = list(filter(self._is_on_topic, main))
        # Where values compete, a term of a sum must not pass for the sum.
        self._apt = apt = [
            claim
            for claim in self._on_topic
            if not has_rivals
            or claim.is_bare
            or kind.question.is_worked_out_in(claim.statement.text)
        ]
        self._prose = [claim for claim in apt if not claim.statement.is_listed]
        best = max((claim.relevance for claim in self._prose or apt), default=0.0)
        self._nearly_best = best - _CLEARLY_MORE
        least = max(_RESTATES, self._nearly_best)
        self._restating = [claim for claim in self._prose or apt if claim.relevance >= least]
        last = self._last
        self._is_unfinished = last.mood is Mood.PLANS and not _COURTESY.search(last.sentence)
        # Each of these holds the reply's last claim if that claim qualifies, and is else empty.
        self._final = [] if self._is_unfinished else [claim for claim in apt if claim is main[-1]]
        self._ending = [claim for claim in self._final if claim.statement.place == last.place]
        self._concluding = [claim for claim in self._final if claim.statement.concludes]
        self._closing = [claim for claim in self._concluding if claim.statement.opens_sentence]

    def __iter__(self) -> Iterator[list[_Said[T]]]:
        yield self._stands_alone()
        yield self._concludes()
        yield self._is_in_bold()
        yield self._restates_the_question()
        yield self._is_the_only_one()
        yield self._sums_up()

    def _is_on_topic(self, claim: _Said[T]) -> bool:
        text, kind = claim.statement.text, self._kind
        if kind.question.is_about_another(text):
            return False
        if claim.is_bare or claim.value is UNCLEAR:
            return True
        return kind.suits(text, claim.value, is_alone=not self._last.place)

    def _stands_alone(self) -> list[_Said[T]]:
        """A bare answer at the start or the end counts, unless a conclusion contradicts it."""
        alone = [claim for claim in self._prose if claim.is_bare]
        at_an_end = [
            claim for claim in alone if claim.statement is self._first or claim in self._final
        ]
        if not at_an_end or len({claim.value for claim in alone}) > 1:
            return []
        return at_an_end + [claim for claim in self._closing if claim.relevance >= _RESTATES]

    def _concludes(self) -> list[_Said[T]]:
        """A "so" in the middle of a sentence often leads only to a remark."""
        closing = [claim for claim in self._closing if claim.relevance or not self._restating]
        least = max(_TOUCHES, self._nearly_best)
        return closing or [claim for claim in self._concluding if claim.relevance >= least]

    def _is_in_bold(self) -> list[_Said[T]]:
        kind = self._kind
        bold = [
            claim
            for claim in self._apt
            if any(
                kind.is_bare(x) and kind.claim(x) == claim.value for x in claim.statement.emphasised
            )
        ]
        return bold if len({claim.value for claim in bold}) == 1 else []

    def _restates_the_question(self) -> list[_Said[T]]:
        restating, first = self._restating, self._first
        if self._is_unfinished:
            return [
                claim for claim in restating if claim.statement is first and "=" not in first.text
            ]
        others = max(
            (claim.relevance for claim in self._apt if claim not in self._ending), default=0.0
        )
        if best := [
            claim for claim in self._ending if claim in restating and claim.relevance > others
        ]:
            return best
        # What restates the question in the middle of the working may yet be revised.
        opens = any(claim.statement.place == 0 for claim in restating)
        later = [] if opens else [claim for claim in self._ending if claim in self._prose]
        places = {claim.statement.place for claim in restating}
        later += [claim for claim in self._concluding if claim.statement.place in places]
        return restating and restating + self._closing + later

    def _is_the_only_one(self) -> list[_Said[T]]:
        """In a long reply it must also bear on the question, or open the reply."""
        if self._is_unfinished or len({claim.value for claim in self._on_topic}) > 1:
            return []
        if self._last.place < _LONG_REPLY or not self._kind.question.words:
            return self._apt
        return [o for o in self._apt if o.relevance >= _TOUCHES or o.statement is self._first]

    def _sums_up(self) -> list[_Said[T]]:
        """ "The value of C is 3" sums nothing up after "The value of B is 20"."""
        nouns = [_SUMS_UP.findall(claim.statement.text.lower()) for claim in self._main]
        has_a_new_noun = self._last.place and nouns[-1] and nouns.count(nouns[-1]) == 1
        follows_a_list = len(self._main) > 2 and self._prose == self._ending
        *earlier, last = self._main
        repeats_one = ": " in last.statement.text and last.value in [
            claim.value for claim in earlier
        ]
        signs = [self._concluding, has_a_new_noun, follows_a_list, repeats_one]
        return self._ending if any(signs) else []


def _concluded(kind: Kind[T], every: Sequence[Statement]) -> Claim[T]:
    """What the last sentence concludes, if it is plainly about the question."""
    said = _said(kind, [statement for statement in every if statement.place == every[-1].place])
    ending = [claim for claim in said if claim.statement.concludes and claim.relevance >= _RESTATES]
    return next((claim.value for claim in ending if claim.value is not UNCLEAR), None)
