"""The one thing that a reply asserts, where it marks no answer."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, Literal

from more_itertools import map_reduce

from tellback.utils.reading.claims import UNCLEAR, Claim, Doubt, Kind, T
from tellback.utils.reading.statements import Mood, Statement, words

_RESTATES, _TOUCHES, _CLEARLY_MORE = 0.5, 0.25, 0.15  # shares of the question's words
_SUMS_UP = words(
    r"\b(?:total|average|mean|sum|result|value|count|number|difference|estimate|altogether|option"
    r"|rating|score|leaves|gives)\b"
)
_REFERS_BACK = words(r"(?:it|its|this|that|they|these)\b")
_GOES_ON = words(r"\b(?:but|however|estimate|guess)\b")
_COURTESY = words(r"let me know|please")


@dataclass(frozen=True)
class _Said(Generic[T]):
    value: T | Literal[Doubt.UNCLEAR]
    statement: Statement
    is_main: bool  # and no aside
    relevance: float
    is_bare: bool


def asserted(kind: Kind[T], every: Sequence[Statement]) -> Claim[T]:
    said = _said(kind, every)
    main = [own for own in said if own.is_main]
    if declining := [index for index, own in enumerate(every) if own.mood is Mood.DECLINES]:
        main = [own for own in main if _outlasts_a_refusal(own, every, declining[-1])]
    if not main:
        return None
    for picked in _by_precedence(kind, main, said, every):
        if values := {own.value for own in picked}:
            return values.pop() if len(values) == 1 else UNCLEAR
    return UNCLEAR


def _said(kind: Kind[T], every: Sequence[Statement]) -> list[_Said[T]]:
    claims = [
        (value, own)
        for own in every
        if not own.is_working
        and own.mood is not Mood.DECLINES
        and (value := kind.claim(own.text)) is not None
    ]
    by_place = map_reduce(claims, lambda claim: claim[1].place)
    sentences = {own.place: own.sentence for own in every}
    said = []
    for value, own in claims:
        beside = by_place[own.place]
        is_first = beside[0][1] is own
        # As in "the square of 3, which is 9".
        renames = own.mood is Mood.DETAIL and kind.is_bare(own.text.removeprefix("which is "))
        context = own.sentence if renames or len(beside) == 1 else own.text
        if _REFERS_BACK.match(own.sentence) and own.place - 1 not in by_place:
            context += " " + sentences.get(own.place - 1, "")
        is_main = own.mood is Mood.ASSERTS or (own.mood is Mood.DETAIL and (is_first or renames))
        is_main = is_main or (own.mood is Mood.TENTATIVE and len(claims) == 1)
        relevance = kind.question.overlap(context)
        said.append(_Said(value, own, is_main, relevance, kind.is_bare(own.text)))
    return said


def _outlasts_a_refusal(own: _Said[T], every: Sequence[Statement], refusal: int) -> bool:
    """As "I cannot be exact, but it is about 45" does, and "45. I cannot be sure."""
    statement, declined = own.statement, every[refusal]
    if statement.number > declined.number:
        return own.is_bare or statement.concludes or bool(_GOES_ON.search(statement.sentence))
    return statement is every[0] and (own.is_bare or own.relevance >= _RESTATES)


def _by_precedence(
    kind: Kind[T], main: list[_Said[T]], said: list[_Said[T]], every: Sequence[Statement]
) -> Iterator[list[_Said[T]]]:
    """The statements that each rule picks. The first rule that picks any decides."""
    question, first, last = kind.question, every[0], every[-1]
    has_rivals = len({own.value for own in said}) > 1
    apt = [
        own
        for own in main
        if not question.is_about_another(own.statement.text)
        and (
            own.is_bare
            or own.value is UNCLEAR
            or kind.suits(own.statement.text, own.value, is_alone=not last.place)
        )
    ]
    on_topic = apt
    if has_rivals:  # the parts of a sum are not the sum
        apt = [own for own in apt if own.is_bare or question.is_worked_out_in(own.statement.text)]
    prose = [own for own in apt if not own.statement.is_listed]
    final = [own for own in apt[-1:] if own is main[-1]]
    best = max((own.relevance for own in prose or apt), default=0.0)
    restating = [
        own for own in prose or apt if own.relevance >= max(_RESTATES, best - _CLEARLY_MORE)
    ]
    is_unfinished = last.mood is Mood.PLANS and not _COURTESY.search(last.sentence)
    concluding = [] if is_unfinished else [own for own in final if own.statement.concludes]
    closing = [own for own in concluding if own.statement.opens_sentence]

    alone = [own for own in prose if own.is_bare]
    if len({own.value for own in alone}) == 1:
        at_an_end = [
            own for own in alone if own.statement is first or (own in final and not is_unfinished)
        ]
        yield at_an_end and at_an_end + [own for own in closing if own.relevance >= _RESTATES]
    yield [own for own in closing if own.relevance or not restating]
    yield [own for own in concluding if own.relevance >= max(_TOUCHES, best - _CLEARLY_MORE)]
    bold = [own for own in apt if _is_in_bold(kind, own)]
    yield bold if len({own.value for own in bold}) == 1 else []
    if is_unfinished:
        yield [own for own in restating if own.statement is first and "=" not in first.text]
        return
    at_the_end = [own for own in final if own.statement.place == last.place]
    rivals = [own.relevance for own in apt if own not in at_the_end]
    yield [own for own in at_the_end if own in restating and own.relevance > max(rivals, default=0)]
    # What restates the question in the middle of the working may yet be revised.
    is_opening = any(own.statement.place == 0 for own in restating)
    yield restating and restating + closing + [
        o for o in at_the_end if o in prose and not is_opening
    ]
    if len({own.value for own in on_topic}) == 1:
        is_brief = last.place < 3 or not question.words
        yield [
            own for own in apt if is_brief or own.relevance >= _TOUCHES or own.statement is first
        ]
    follows_a_list = len(main) > 2 and prose == at_the_end
    yield [o for o in at_the_end if o.statement.concludes or follows_a_list or _sums_up(o, main)]


def concluded(kind: Kind[T], every: Sequence[Statement]) -> Claim[T]:
    """What the last sentence concludes, if it is plainly about the question."""
    said = _said(kind, [own for own in every if own.place == every[-1].place])
    ending = [own for own in said if own.statement.concludes and own.relevance >= _RESTATES]
    return next((own.value for own in ending if own.value is not UNCLEAR), None)


def _is_in_bold(kind: Kind[T], own: _Said[T]) -> bool:
    parts = own.statement.emphasised
    return any(kind.is_bare(part) and kind.claim(part) == own.value for part in parts)


def _sums_up(own: _Said[T], main: Sequence[_Said[T]]) -> bool:
    """ "The value of C is 3" sums nothing up after "The value of B is 20"."""
    nouns = [_SUMS_UP.findall(other.statement.text.lower()) for other in main]
    return own.statement.place > 0 and bool(nouns[-1]) and nouns.count(nouns[-1]) == 1
