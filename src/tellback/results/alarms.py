"""Warnings that a score may measure how replies were read, rather than the model."""

from collections.abc import Mapping, Sequence

from tellback.tasks.metrics import Outcome
from tellback.utils.errors import excerpt

EXAMPLES = " For example "  # what follows it quotes replies, which may be private
_MOST_UNPARSED, _MOST_DISAGREEING = 0.1, 0.05
Outcomes = Mapping[str, Outcome]  # by document id
Replies = Mapping[str, Sequence[str]]


def reading_alarms(by_filter: Mapping[str, Outcomes], headline: str, replies: Replies) -> list[str]:
    alarms = [_unread(name, own, name == headline, replies) for name, own in by_filter.items()]
    if {"official", "flexible"} <= by_filter.keys():
        alarms.append(_disagreeing(by_filter["official"], by_filter["flexible"], replies))
    return [alarm for alarm in alarms if alarm]


def _unread(name: str, outcomes: Outcomes, is_headline: bool, replies: Replies) -> str | None:
    kind = "unparsed" if any("unparsed" in own for own in outcomes.values()) else "empty"
    unread = [doc for doc, outcome in outcomes.items() if outcome.get(kind)]
    if len(unread) <= _MOST_UNPARSED * len(replies):
        return None
    shown = EXAMPLES + "; ".join(f"{doc}: {excerpt(replies[doc][0], 60)}" for doc in unread[:3])
    count = f"{len(unread)} of {len(replies)}"
    if is_headline and 2 * len(unread) > len(replies):
        return (
            f"WARNING: MOST REPLIES ARE {kind.upper()} ({count} under the {name} filter), so this "
            f"result says little about the model. Look at any other filter's score, and check "
            f"the model's chat template, weights and max_gen_toks.{shown}"
        )
    return f"WARNING: {count} replies are {kind} under the {name} filter.{shown}"


def _disagreeing(official: Outcomes, flexible: Outcomes, replies: Replies) -> str | None:
    readings = {doc: (_reading(official[doc]), _reading(flexible[doc])) for doc in official}
    differing = [
        doc for doc, (first, second) in readings.items() if first.lower() != second.lower()
    ]
    if len(differing) <= _MOST_DISAGREEING * len(replies):
        return None
    shown = "; ".join(
        f"{doc}: {excerpt(replies[doc][0], 60)} is {' or '.join(readings[doc])}"
        for doc in differing[:3]
    )
    return (
        f"WARNING: The official and flexible filters read {len(differing)} of {len(replies)} "
        f"replies differently, so look at both scores.{EXAMPLES}{shown}"
    )


def _reading(outcome: Outcome) -> str:
    picked = outcome.get("picked")
    if outcome.get("unparsed"):
        return "unparsed"
    return excerpt(sorted(set(picked)) if isinstance(picked, list) else picked, 200)
