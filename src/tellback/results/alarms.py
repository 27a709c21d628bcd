"""Alarms: notes on likely faults in a stage's replies, such as unparsed or cut-off ones."""

from collections.abc import Iterable, Mapping, Sequence

from more_itertools import map_reduce

from tellback.models.reply import Reply
from tellback.results import kinds
from tellback.results.notes import Note
from tellback.results.unfinished import Unfinished
from tellback.tasks.metrics import Outcome
from tellback.utils.errors import excerpt

Outcomes = Mapping[str, Outcome]  # by document id
Replies = Mapping[str, Sequence[Reply]]
_MAX_UNPARSED, _MAX_DISAGREEING = 0.1, 0.05


def warn_of_parsing(
    by_filter: Mapping[str, Outcomes], headline: str, replies: Replies
) -> list[Note]:
    """Returns notes on each filter's unparsed replies, and on filters that disagree."""
    alarms = [
        _warn_of_unparsed(name if len(by_filter) > 1 else None, outcomes, name == headline, replies)
        for name, outcomes in by_filter.items()
    ]
    if {"official", "flexible"} <= by_filter.keys():
        alarms.append(_warn_of_disagreement(by_filter["official"], by_filter["flexible"], replies))
    return [alarm for alarm in alarms if alarm]


def _warn_of_unparsed(
    filter_name: str | None, outcomes: Outcomes, is_headline: bool, replies: Replies
) -> Note | None:
    """Returns a note if many replies are unparsed or empty, or any is unparsed in the headline."""
    state = "unparsed" if any("unparsed" in outcome for outcome in outcomes.values()) else "empty"
    ids = [name for name, outcome in outcomes.items() if outcome.get(state)]
    is_many = len(ids) > _MAX_UNPARSED * len(replies)
    if not (is_many or (ids and is_headline and state == "unparsed")):
        return None
    is_most = is_headline and 2 * len(ids) > len(replies)
    return (kinds.MOSTLY_UNREAD if is_most else kinds.UNREAD)(
        ids,
        total=len(replies),
        examples=[f"{name}: {excerpt(replies[name][0], 60)}" for name in ids[:3] if is_many],
        is_warning=is_many,
        state=state.upper() if is_most else state,
        filter=filter_name,
    )


def _warn_of_disagreement(official: Outcomes, flexible: Outcomes, replies: Replies) -> Note | None:
    """Returns a note if the official and flexible parsers often extract different answers."""
    picks = {n: (_format_pick(official[n]), _format_pick(flexible[n])) for n in official}
    ids = [name for name, (first, second) in picks.items() if first.lower() != second.lower()]
    if len(ids) <= _MAX_DISAGREEING * len(replies):
        return None
    examples = (f"{n}: {excerpt(replies[n][0], 60)} is {' or '.join(picks[n])}" for n in ids[:3])
    return kinds.FILTERS_DISAGREE(ids, total=len(replies), examples=examples)


def _format_pick(outcome: Outcome) -> str:
    """Returns the answer that a filter parsed, as text to quote in a note."""
    picked = outcome.get("picked")
    if outcome.get("unparsed"):
        return "unparsed"
    return excerpt(sorted(set(picked)) if isinstance(picked, list) else picked, 200)


def warn_of_withheld(metrics: Iterable[str], reasons: Mapping[str, str]) -> list[Note]:
    """Returns a note for each reason why some of these metrics are not reported."""
    by_reason = map_reduce((name for name in metrics if name in reasons), reasons.__getitem__)
    return [kinds.WITHHELD(metrics=", ".join(names), why=why) for why, names in by_reason.items()]


def warn_of_left_out(
    ids: Sequence[str], by_metric: Mapping[str, list[str]], headline: str, total: int, scored: int
) -> list[Note]:
    """Returns notes on the unparsed items that the headline omits, or only other metrics omit."""
    omitted = dict.fromkeys(by_metric[headline])
    alarms = [kinds.LEFT_OUT(omitted, total=total, scored=scored)] if omitted else []
    if partly_parsed := [name for name in ids if name not in omitted]:
        others = ", ".join(name for name in by_metric if partly_parsed[0] in by_metric[name])
        alarms.append(kinds.PARTLY_READ(partly_parsed, total=total, kept=headline, others=others))
    return alarms


def warn_of_cut_off(replies: Replies, unfinished: Unfinished, limit: int) -> list[Note]:
    """Returns a note on the replies that the token limit cut off, but that are still scored."""
    ids = [
        name
        for name in replies
        if name not in unfinished.by_id
        and any(reply and reply.cut_off and not reply.filled_context for reply in replies[name])
    ]
    note = kinds.CUT_OFF(ids, total=unfinished.total, stage=unfinished.task.name, tokens=limit)
    return [note] if ids else []
