"""Notes on likely faults: replies that could not be read, filters that disagree, and labels that
are spelt in two ways."""

from collections.abc import Mapping, Sequence
from operator import itemgetter
from unicodedata import normalize

from more_itertools import map_reduce

from tellback.results import kinds
from tellback.results.notes import Note
from tellback.tasks.documents import Doc
from tellback.tasks.metrics import Outcome
from tellback.utils.errors import excerpt

Outcomes = Mapping[str, Outcome]  # by document id
_MOST_UNPARSED, _MOST_DISAGREEING = 0.1, 0.05


def reading_alarms(
    by_filter: Mapping[str, Outcomes], headline: str, replies: Mapping[str, Sequence[str]]
) -> list[Note]:
    alarms = [
        _unread(name if len(by_filter) > 1 else None, outcomes, name == headline, replies)
        for name, outcomes in by_filter.items()
    ]
    if {"official", "flexible"} <= by_filter.keys():
        alarms.append(_disagreeing(by_filter["official"], by_filter["flexible"], replies))
    return [alarm for alarm in alarms if alarm]


def _unread(
    name: str | None, outcomes: Outcomes, is_headline: bool, replies: Mapping[str, Sequence[str]]
) -> Note | None:
    kind = "unparsed" if any("unparsed" in outcome for outcome in outcomes.values()) else "empty"
    unread = [doc for doc, outcome in outcomes.items() if outcome.get(kind)]
    is_many = len(unread) > _MOST_UNPARSED * len(replies)
    if not (is_many or (unread and is_headline and kind == "unparsed")):
        return None
    is_most = is_headline and 2 * len(unread) > len(replies)
    return (kinds.MOSTLY_UNREAD if is_most else kinds.UNREAD)(
        unread,
        total=len(replies),
        examples=(f"{doc}: {excerpt(replies[doc][0], 60)}" for doc in unread[: 3 * is_many]),
        is_warning=is_many,
        state=kind.upper() if is_most else kind,
        filter=name,
    )


def _disagreeing(
    official: Outcomes, flexible: Outcomes, replies: Mapping[str, Sequence[str]]
) -> Note | None:
    readings = {doc: (_reading(official[doc]), _reading(flexible[doc])) for doc in official}
    differing = [
        doc for doc, (first, second) in readings.items() if first.lower() != second.lower()
    ]
    if len(differing) <= _MOST_DISAGREEING * len(replies):
        return None
    examples = (
        f"{doc}: {excerpt(replies[doc][0], 60)} is {' or '.join(readings[doc])}"
        for doc in differing[:3]
    )
    return kinds.FILTERS_DISAGREE(differing, total=len(replies), examples=examples)


def _reading(outcome: Outcome) -> str:
    picked = outcome.get("picked")
    if outcome.get("unparsed"):
        return "unparsed"
    return excerpt(sorted(set(picked)) if isinstance(picked, list) else picked, 200)


def alike_labels(docs: Sequence[Doc]) -> list[Note]:
    """They are not merged, since the benchmarks' own scorers keep them apart too."""
    labels = sorted({pair for doc in docs for pair in doc["groups"].items()})
    spellings = map_reduce(
        labels,
        lambda pair: (pair[0], *normalize("NFKC", pair[1]).casefold().split()),
        lambda pair: excerpt(pair[1]),
    )
    alike = [(key[0], " and ".join(spelt)) for key, spelt in spellings.items() if spelt[1:]]
    return [
        kinds.ALIKE_LABELS(group=group, examples=examples[:3])
        for group, examples in map_reduce(alike, itemgetter(0), itemgetter(1)).items()
    ]
