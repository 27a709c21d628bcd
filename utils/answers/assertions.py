"""The one thing that a reply asserts, where it marks no answer."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, Literal

from more_itertools import map_reduce

from tellback.utils.answers.claims import UNCLEAR, Claim, Doubt, Kind, T
from tellback.utils.answers.statements import Mood, Statement, words

_RESTATES, _TOUCHES, _CLEARLY_MORE = 0.5, 0.25, 0.15  # shares of the question's words
_LONG_REPLY = 3  # sentences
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
    for picked in _Rules(kind, main, every, has_rivals=len({own.value for own in said}) > 1):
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


class _Rules(Generic[T]):
    """Each rule picks statements. The first rule that picks any decides, and they must agree."""

    def __init__(
        self, kind: Kind[T], main: list[_Said[T]], every: Sequence[Statement], *, has_rivals: bool
    ) -> None:
        self._kind, self._main, self._first, self._last = kind, main, every[0], every[-1]
        self._on_topic = list(filter(self._is_on_topic, main))
        # Among rivals, the parts of a sum are not the sum.
        self._apt = apt = [
            own
            for own in self._on_topic
            if not has_rivals or own.is_bare or kind.question.is_worked_out_in(own.statement.text)
        ]
        self._prose = [own for own in apt if not own.statement.is_listed]
        best = max((own.relevance for own in self._prose or apt), default=0.0)
        self._nearly_best = best - _CLEARLY_MORE
        least = max(_RESTATES, self._nearly_best)
        self._restating = [own for own in self._prose or apt if own.relevance >= least]
        last = self._last
        self._is_unfinished = last.mood is Mood.PLANS and not _COURTESY.search(last.sentence)
        # The reply's last claim, as a list that is empty unless that claim is of the kind named.
        self._final = [] if self._is_unfinished else [own for own in apt if own is main[-1]]
        self._ending = [own for own in self._final if own.statement.place == last.place]
        self._concluding = [own for own in self._final if own.statement.concludes]
        self._closing = [own for own in self._concluding if own.statement.opens_sentence]

    def __iter__(self) -> Iterator[list[_Said[T]]]:
        yield self._stands_alone()
        yield self._concludes()
        yield self._is_in_bold()
        yield self._restates_the_question()
        yield self._is_the_only_one()
        yield self._sums_up()

    def _is_on_topic(self, own: _Said[T]) -> bool:
        text, kind = own.statement.text, self._kind
        if kind.question.is_about_another(text):
            return False
        if own.is_bare or own.value is UNCLEAR:
            return True
        return kind.suits(text, own.value, is_alone=not self._last.place)

    def _stands_alone(self) -> list[_Said[T]]:
        """At the start or the end, and with no conclusion against it."""
        alone = [own for own in self._prose if own.is_bare]
        at_an_end = [own for own in alone if own.statement is self._first or own in self._final]
        if not at_an_end or len({own.value for own in alone}) > 1:
            return []
        return at_an_end + [own for own in self._closing if own.relevance >= _RESTATES]

    def _concludes(self) -> list[_Said[T]]:
        """A "so" in the middle of a sentence often leads only to a remark."""
        closing = [own for own in self._closing if own.relevance or not self._restating]
        least = max(_TOUCHES, self._nearly_best)
        return closing or [own for own in self._concluding if own.relevance >= least]

    def _is_in_bold(self) -> list[_Said[T]]:
        kind = self._kind
        bold = [
            own
            for own in self._apt
            if any(kind.is_bare(x) and kind.claim(x) == own.value for x in own.statement.emphasised)
        ]
        return bold if len({own.value for own in bold}) == 1 else []

    def _restates_the_question(self) -> list[_Said[T]]:
        restating, first = self._restating, self._first
        if self._is_unfinished:
            return [own for own in restating if own.statement is first and "=" not in first.text]
        others = max((own.relevance for own in self._apt if own not in self._ending), default=0.0)
        if best := [own for own in self._ending if own in restating and own.relevance > others]:
            return best
        # What restates the question in the middle of the working may yet be revised.
        opens = any(own.statement.place == 0 for own in restating)
        later = [] if opens else [own for own in self._ending if own in self._prose]
        places = {own.statement.place for own in restating}
        later += [own for own in self._concluding if own.statement.place in places]
        return restating and restating + self._closing + later

    def _is_the_only_one(self) -> list[_Said[T]]:
        """In a long reply it must also bear on the question, or open the reply."""
        if self._is_unfinished or len({own.value for own in self._on_topic}) > 1:
            return []
        if self._last.place < _LONG_REPLY or not self._kind.question.words:
            return self._apt
        return [o for o in self._apt if o.relevance >= _TOUCHES or o.statement is self._first]

    def _sums_up(self) -> list[_Said[T]]:
        """ "The value of C is 3" sums nothing up after "The value of B is 20"."""
        nouns = [_SUMS_UP.findall(own.statement.text.lower()) for own in self._main]
        has_a_new_noun = self._last.place and nouns[-1] and nouns.count(nouns[-1]) == 1
        follows_a_list = len(self._main) > 2 and self._prose == self._ending
        *earlier, last = self._main
        repeats_one = ": " in last.statement.text and last.value in [own.value for own in earlier]
        signs = [self._concluding, has_a_new_noun, follows_a_list, repeats_one]
        return self._ending if any(signs) else []


def concluded(kind: Kind[T], every: Sequence[Statement]) -> Claim[T]:
    """What the last sentence concludes, if it is plainly about the question."""
    said = _said(kind, [own for own in every if own.place == every[-1].place])
    ending = [own for own in said if own.statement.concludes and own.relevance >= _RESTATES]
    return next((own.value for own in ending if own.value is not UNCLEAR), None)
