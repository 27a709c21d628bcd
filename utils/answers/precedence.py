"""Decides which of a reply's statements is its answer, in one order for every type of answer:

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
from tellback.utils.answers.statements import Mood, Statement, regex, split_statements

T = TypeVar("T", bound=Hashable)

_MAX_MARKERS = 6
_WRAPPED = regex(r"\\(?:boxed|fbox)\{([^{}]{1,400})\}|<answer>([^<]{1,2000})(?:</answer>|\Z)")
_LABEL = regex(
    r"(?:(?<!\bto )(?<!to the )\b(?:answers?|ans)"
    r"|\bfinal (?:\w{1,10} )?(?:value|result|count|choice|number|option|rating|score)"
    r"|(?:^|(?<=[\n\"*]))rating)"
    r"(?: is)?(?:\*\*|[\"'])? ?(?:[:=]|(?=\n))(?:\*\*(?=\s))?"
)
_EXPLANATION = regex(
    r"\b(?:rationale|explanation|reasoning|reason|justification|confidence)(?:\*\*)? ?:"
    r"|,\s{0,9}\"\w{1,30}\" ?:"  # the next key of a JSON object
)
_DECLARES = regex(
    r"\b(?:(?<!\bto )(?<!this )(?<!that )answers?(?! (?:is )?(?:choices|options))|final (?:value"
    r"|result)|(?:correct|best|right|closest|likely) (?:option|choice"
    r"|letter|match|response))\b(?:[^.:;]{0,200}?\b(?:is|are|be)\b|:)"
    r"|\bI(?: would|'d| will|'ll)? (?:choose|pick|select|go with|say|answer|rate|give)\b"
    r"|(?=\b(?:is|are) (?:the )?(?:most )?(?:correct|best|answer|right (?:answer|option|choice))\b)"
)
_RETRACTS = regex(
    r"(?:^|(?<=[.!?,-] )|(?<=\n))(?:(?:but|oh|no|hmm),? )?(?:wait|actually|correction|oops"
    r"|on second thoughts?|scratch that|let me redo|(?:sorry, )?I meant?(?= ))\b[,.:!]?"
)
_ADMITS = regex(r"\b(?:misread|miscounted|mistake|error|wrong|incorrect|not right)\b")

_RESTATES, _TOUCHES, _CLEARLY_MORE = 0.5, 0.25, 0.15  # shares of the question's words
_LONG_REPLY = 3  # sentences
_SUMS_UP = regex(
    r"\b(?:total|average|mean|sum|result|value|count|number|difference|estimate|altogether|option"
    r"|rating|score|leaves|gives)\b"
)
_REFERS_BACK = regex(r"(?:it|its|this|that|they|these)\b")
_CONTINUES = regex(r"\b(?:but|however|estimate|guess)\b")
_COURTESY = regex(r"let me know|please")


class Doubt(Enum):
    UNCLEAR = auto()  # several answers, or one that was not offered


UNCLEAR: Literal[Doubt.UNCLEAR] = Doubt.UNCLEAR
Claim: TypeAlias = T | Literal[Doubt.UNCLEAR] | None  # None where nothing is said


class AnswerParser(Protocol[T]):
    """Parses one type of answer from a clause: a number, an option or a set of options."""

    @property
    def question(self) -> QuestionCues: ...

    def parse_clause(self, clause: str) -> Claim[T]:
        """Returns the answer that one clause gives, UNCLEAR if it gives several, or None."""

    def is_bare(self, text: str) -> bool:
        """Returns whether a text is an answer and nothing else."""

    def is_plausible(self, clause: str, value: T, *, is_alone: bool) -> bool:
        """Returns whether the value can answer the question. A lone sentence gets more trust."""


def select_answer(parser: AnswerParser[T], text: str) -> T | None:
    """Returns a cleaned reply's answer by this module's order of precedence, or None."""
    *retracted, rest = _RETRACTS.split(text)
    if (answer := _find_marked_answer(parser, rest)) is None:
        answer = _find_asserted_answer(parser, split_statements(rest))
        if "".join(retracted).strip() and not _ADMITS.search(rest[:80]):
            answer = _merge_claims(_find_marked_answer(parser, text), answer)
    return None if answer is UNCLEAR else answer


def _find_marked_answer(parser: AnswerParser[T], text: str) -> Claim[T]:
    """Returns the answer in the last box or after the last "Answer:", or else a declared one."""
    marks = sorted([*_WRAPPED.finditer(text), *_LABEL.finditer(text)], key=re.Match.start)
    for mark in reversed(marks[-_MAX_MARKERS:]):
        rest = text[mark.end() :]
        passage = mark[mark.lastindex] if mark.lastindex else _EXPLANATION.split(rest)[0]
        if passage.strip(" \n*"):
            marked = _parse_marked_passage(parser, passage)
            answer = _merge_claims(marked, _find_declared_answer(parser, rest))
            answer = _merge_claims(answer, _find_conclusion(parser, split_statements(rest)[1:]))
            return UNCLEAR if answer is None else answer  # never fall back on the working
    return _find_declared_answer(parser, text)


def _parse_marked_passage(parser: AnswerParser[T], passage: str) -> Claim[T]:
    """Returns the answer in the passage that a box holds or an "Answer:" label introduces."""
    clauses = split_statements(passage)
    if clauses and parser.is_bare(clauses[0].text):
        return UNCLEAR if clauses[0].is_plan_or_guess else parser.parse_clause(clauses[0].text)
    declared = _find_declared_answer(parser, passage)
    return _find_asserted_answer(parser, clauses) if declared is None else declared


def _find_declared_answer(parser: AnswerParser[T], text: str) -> Claim[T]:
    """Returns the answer in statements like "the answer is B". Only a conclusion may revise it."""
    answer: Claim[T] = None
    clauses, index = split_statements(text), 0
    for statement in clauses:
        if statement.is_plan_or_guess or statement.mood is Mood.TENTATIVE:
            continue
        if verb := _DECLARES.search(statement.text):
            claim = parser.parse_clause(statement.text[verb.end() :])
            claim = parser.parse_clause(statement.text) if claim is None else claim
            if statement.mood is Mood.DECLINES:
                answer = None
            elif claim is not None:
                overrules = statement.concludes or "final" in statement.text.lower()
                answer = claim if overrules else _merge_claims(answer, claim)
                index = statement.number
    if answer is None:
        return None
    return _merge_claims(answer, _find_conclusion(parser, clauses[index + 1 :]))


def _merge_claims(first: Claim[T], later: Claim[T]) -> Claim[T]:
    """Returns the value that two claims agree on, ignoring None, or UNCLEAR if they differ."""
    if first is None or later is None:
        return later if first is None else first
    return first if first == later else UNCLEAR


@dataclass(frozen=True)
class _Candidate(Generic[T]):
    value: T | Literal[Doubt.UNCLEAR]
    statement: Statement
    is_main: bool  # not an aside
    relevance: float
    is_bare: bool


def _find_asserted_answer(parser: AnswerParser[T], clauses: Sequence[Statement]) -> Claim[T]:
    """Returns the one answer that the statements assert, for a reply that marks no answer."""
    candidates = _list_candidates(parser, clauses)
    main = [claim for claim in candidates if claim.is_main]
    if refusals := [i for i, statement in enumerate(clauses) if statement.mood is Mood.DECLINES]:
        main = [claim for claim in main if _survives_refusal(claim, clauses, refusals[-1])]
    if not main:
        return None
    has_rivals = len({claim.value for claim in candidates}) > 1
    for picked in _SelectionRules(parser, main, clauses, has_rivals=has_rivals):
        if values := {claim.value for claim in picked}:
            return values.pop() if len(values) == 1 else UNCLEAR
    return UNCLEAR


def _list_candidates(parser: AnswerParser[T], clauses: Sequence[Statement]) -> list[_Candidate[T]]:
    """Returns each statement that gives a value, with its relevance to the question."""
    claims = [
        (value, statement)
        for statement in clauses
        if not statement.is_plan_or_guess
        and statement.mood is not Mood.DECLINES
        and (value := parser.parse_clause(statement.text)) is not None
    ]
    by_sentence = map_reduce(claims, lambda claim: claim[1].sentence_index)
    sentences = {statement.sentence_index: statement.sentence for statement in clauses}
    candidates = []
    for value, statement in claims:
        in_sentence = by_sentence[statement.sentence_index]
        is_first = in_sentence[0][1] is statement
        # As in "the square of 3, which is 9".
        detail = statement.text.removeprefix("which is ")
        renames = statement.mood is Mood.DETAIL and parser.is_bare(detail)
        context = statement.sentence if renames or len(in_sentence) == 1 else statement.text
        previous = statement.sentence_index - 1
        if _REFERS_BACK.match(statement.sentence) and previous not in by_sentence:
            context += " " + sentences.get(previous, "")
        is_main = statement.mood is Mood.ASSERTS or (
            statement.mood is Mood.DETAIL and (is_first or renames)
        )
        is_main = is_main or (statement.mood is Mood.TENTATIVE and len(claims) == 1)
        relevance = parser.question.measure_overlap(context)
        is_bare = parser.is_bare(statement.text)
        candidates.append(_Candidate(value, statement, is_main, relevance, is_bare))
    return candidates


def _survives_refusal(claim: _Candidate[T], clauses: Sequence[Statement], refusal: int) -> bool:
    """Returns whether a claim stands despite a refusal, as in "I cannot be exact, but it is 45"."""
    statement, declined = claim.statement, clauses[refusal]
    if statement.number > declined.number:
        return claim.is_bare or statement.concludes or bool(_CONTINUES.search(statement.sentence))
    return statement is clauses[0] and (claim.is_bare or claim.relevance >= _RESTATES)


class _SelectionRules(Generic[T]):
    """Each rule picks statements. The first rule that picks any decides, and they must agree."""

    def __init__(
        self,
        parser: AnswerParser[T],
        main: list[_Candidate[T]],
        clauses: Sequence[Statement],
        *,
        has_rivals: bool,
    ) -> None:
        """Sorts a reply's candidate answers into the subsets from which the rules pick."""
        self._parser, self._main, self._first, self._last = parser, main, clauses[0], clauses[-1]
        self._on_topic = list(filter(self._is_on_topic, main))
        # Where values compete, a term of a sum must not pass for the sum.
        self._eligible = eligible = [
            claim
            for claim in self._on_topic
            if not has_rivals
            or claim.is_bare
            or parser.question.is_computed_in(claim.statement.text)
        ]
        self._prose = [claim for claim in eligible if not claim.statement.is_listed]
        best = max((claim.relevance for claim in self._prose or eligible), default=0.0)
        self._nearly_best = best - _CLEARLY_MORE
        threshold = max(_RESTATES, self._nearly_best)
        self._restating = [c for c in self._prose or eligible if c.relevance >= threshold]
        last = self._last
        self._is_unfinished = last.mood is Mood.PLANS and not _COURTESY.search(last.sentence)
        # Each of these holds the reply's last claim if that claim qualifies, and is else empty.
        self._final = [] if self._is_unfinished else [c for c in eligible if c is main[-1]]
        self._ending = [c for c in self._final if c.statement.sentence_index == last.sentence_index]
        self._concluding = [claim for claim in self._final if claim.statement.concludes]
        self._closing = [claim for claim in self._concluding if claim.statement.opens_sentence]

    def __iter__(self) -> Iterator[list[_Candidate[T]]]:
        """Yields the candidates that each rule picks, in order of precedence."""
        yield self._pick_bare_answer()
        yield self._pick_conclusion()
        yield self._pick_bold()
        yield self._pick_restatement()
        yield self._pick_only_value()
        yield self._pick_summary()

    def _is_on_topic(self, claim: _Candidate[T]) -> bool:
        """Returns whether a candidate answer is about what the question asks, and plausible."""
        text = claim.statement.text
        if self._parser.question.is_off_target(text):
            return False
        if claim.is_bare or claim.value is UNCLEAR:
            return True
        return self._parser.is_plausible(text, claim.value, is_alone=self._last.sentence_index == 0)

    def _pick_bare_answer(self) -> list[_Candidate[T]]:
        """Picks a bare answer at the reply's start or end, with any conclusion that must agree."""
        alone = [claim for claim in self._prose if claim.is_bare]
        at_an_end = [
            claim for claim in alone if claim.statement is self._first or claim in self._final
        ]
        if not at_an_end or len({claim.value for claim in alone}) > 1:
            return []
        return at_an_end + [claim for claim in self._closing if claim.relevance >= _RESTATES]

    def _pick_conclusion(self) -> list[_Candidate[T]]:
        """Picks a final "so" or "therefore" claim. One in mid-sentence must also be relevant."""
        closing = [claim for claim in self._closing if claim.relevance or not self._restating]
        threshold = max(_TOUCHES, self._nearly_best)
        return closing or [claim for claim in self._concluding if claim.relevance >= threshold]

    def _pick_bold(self) -> list[_Candidate[T]]:
        """Picks the candidates whose value is in bold, if they all agree."""
        bold = [
            claim
            for claim in self._eligible
            for text in claim.statement.emphasised
            if self._parser.is_bare(text) and self._parser.parse_clause(text) == claim.value
        ]
        return bold if len({claim.value for claim in bold}) == 1 else []

    def _pick_restatement(self) -> list[_Candidate[T]]:
        """Picks the candidates that restate the question, with later ones that must agree."""
        restating, first, ending = self._restating, self._first, self._ending
        if not restating or (self._is_unfinished and "=" in first.text):
            return []
        if self._is_unfinished:
            return [claim for claim in restating if claim.statement is first]
        others = max((c.relevance for c in self._eligible if c not in ending), default=0.0)
        if best := [claim for claim in ending if claim in restating and claim.relevance > others]:
            return best
        # What restates the question in the middle of the working may yet be revised.
        sentences = {claim.statement.sentence_index for claim in restating}
        later = [] if 0 in sentences else [claim for claim in ending if claim in self._prose]
        later += [c for c in self._concluding if c.statement.sentence_index in sentences]
        return restating + self._closing + later

    def _pick_only_value(self) -> list[_Candidate[T]]:
        """Picks the reply's only value. In a long reply it must be relevant or come first."""
        if self._is_unfinished or len({claim.value for claim in self._on_topic}) > 1:
            return []
        if self._last.sentence_index < _LONG_REPLY or not self._parser.question.words:
            return self._eligible
        return [c for c in self._eligible if c.relevance >= _TOUCHES or c.statement is self._first]

    def _pick_summary(self) -> list[_Candidate[T]]:
        """Picks the last candidate if it sums up the reply, rather than continues a series."""
        nouns = [_SUMS_UP.findall(claim.statement.text.lower()) for claim in self._main]
        has_a_new_noun = self._last.sentence_index and nouns[-1] and nouns.count(nouns[-1]) == 1
        follows_a_list = len(self._main) > 2 and self._prose == self._ending
        *earlier, last = self._main
        repeats_one = ": " in last.statement.text and any(c.value == last.value for c in earlier)
        signs = [self._concluding, has_a_new_noun, follows_a_list, repeats_one]
        return self._ending if any(signs) else []


def _find_conclusion(parser: AnswerParser[T], clauses: Sequence[Statement]) -> Claim[T]:
    """Returns what the last sentence concludes, if it is plainly about the question."""
    candidates = _list_candidates(
        parser,
        [
            statement
            for statement in clauses
            if statement.sentence_index == clauses[-1].sentence_index
        ],
    )
    ending = [c for c in candidates if c.statement.concludes and c.relevance >= _RESTATES]
    return next((claim.value for claim in ending if claim.value is not UNCLEAR), None)
