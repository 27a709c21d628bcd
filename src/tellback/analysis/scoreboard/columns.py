"""Which columns a task gets: by default, and as `--columns` chooses them."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from more_itertools import unique_everseen

from tellback.analysis.scoreboard.ranking import Ranking
from tellback.results.observed import Observed
from tellback.results.task_run import TaskRun
from tellback.utils.errors import InputError, unknown
from tellback.utils.names import natural

HEADLINE, DOMAINS = "headline", "domains"
_MOST_DOMAINS = 8
Field = Sequence[TaskRun]  # the runs of one kind


@dataclass(frozen=True)
class Measure:
    """One column before it is laid out."""

    name: str
    metric: str
    ranking: Ranking
    group: str | None = None
    is_headline: bool = False


def headline_of(runs: Field) -> Ranking:
    return Ranking({run.name: run.scored.observed() for run in runs})


def measures(fields: Sequence[Field], wanted: Sequence[str]) -> list[list[Measure]]:
    """For each field. A choice must give a column somewhere, unless it is `domains`."""
    filters = {name for runs in fields for name in runs[0].scored.task.filters}
    found: list[list[Measure]] = [[] for _ in fields]
    for choice in _choices(wanted, filters):
        chosen = [list(_chosen(runs, choice)) for runs in fields]
        if not any(chosen) and choice.rpartition(".")[2] != DOMAINS:
            raise _no_such_column(fields, choice)
        for own, new in zip(found, chosen, strict=True):
            own += new
    return [list(unique_everseen(own, lambda m: (m.group, m.name))) for own in found]


def _choices(wanted: Sequence[str], filters: set[str]) -> list[str]:
    """Commas separate them, except before a filter's name and inside a label."""
    choices: list[str] = []
    for entry in wanted:
        listed, equals, label = entry.partition("=")
        for part in map(str.strip, listed.split(",")):
            if part in filters and choices:
                choices[-1] += f",{part}"
            elif part:
                choices.append(part)
        if equals and choices:
            choices[-1] += f"={label.strip()}"
    return choices


def _no_such_column(fields: Sequence[Field], choice: str) -> InputError:
    firsts, (name, _, label) = [runs[0] for runs in fields], choice.partition("=")
    group = name.rpartition(".")[2]
    docs = (doc for runs in fields for doc in runs[0].scored.docs)
    if label and (labels := {doc["groups"][group] for doc in docs if group in doc["groups"]}):
        return unknown(group, label, labels)
    offers = dict.fromkeys(
        f"{run.benchmark.name} has "
        + ", ".join([HEADLINE, DOMAINS, *run.benchmark.summary_of(run.scored), *run.scored.groups])
        for run in firsts
    )
    return InputError(f"Unknown column '{choice}'. In these runs, {'; '.join(offers)}.")


def _chosen(runs: Field, choice: str) -> Iterator[Measure]:
    first = runs[0]
    own_names = "|".join(map(re.escape, {first.benchmark.name, first.benchmark.family, first.task}))
    name = re.sub(rf"^(?:{own_names})(?:\.|$)", "", choice) or HEADLINE
    group, _, label = name.partition("=")
    metric, _, filter_name = name.partition(",")
    if name == HEADLINE:
        yield from _headline(runs)
    elif name == DOMAINS:
        listed = first.benchmark.domains
        for own in first.scored.groups[:1] if listed is None else listed:
            columns = _by_label(runs, own)
            yield from columns if 1 < len(columns) <= _MOST_DOMAINS else []
    elif group in first.scored.groups:
        yield from (own for own in _by_label(runs, group) if label in ("", own.name))
    elif not filter_name or filter_name in first.scored.task.filters:
        yield from _metric(runs, metric, filter_name or first.scored.headline[1])


def _metric(runs: Field, metric: str, filter_name: str) -> Iterator[Measure]:
    having = (run for run in runs if metric in run.scored.metrics)
    if observed := {run.name: run.scored.observed(filter_name, metric) for run in having}:
        headline = runs[0].scored.headline
        name = metric if filter_name == headline[1] else f"{metric} ({filter_name})"
        is_headline = (metric, filter_name) == headline
        yield Measure(name, f"{metric},{filter_name}", Ranking(observed), is_headline=is_headline)


def _headline(runs: Field) -> Iterator[Measure]:
    yield from _metric(runs, *runs[0].scored.headline)
    metric = ",".join(runs[0].scored.headline)
    for is_ranked in (True, False):
        beside = {
            run.name: {
                other.label: other.observed
                for other in run.beside
                if other.is_ranked is is_ranked and not other.has_columns
            }
            for run in runs
        }
        for label, observed in _transposed(beside).items():
            yield Measure(label, metric, Ranking(observed, is_control=not is_ranked))


def _by_label(runs: Field, group: str) -> list[Measure]:
    parts = _transposed({run.name: run.scored.observed().by_label(group) for run in runs})
    metric = ",".join(runs[0].scored.headline)
    return [
        Measure(label, metric, Ranking(parts[label], len(parts)), group)
        for label in sorted(parts, key=natural)
    ]


def _transposed(by_run: Mapping[str, Mapping[str, Observed]]) -> dict[str, dict[str, Observed]]:
    labels = dict.fromkeys(label for own in by_run.values() for label in own)
    return {
        label: {name: own[label] for name, own in by_run.items() if label in own}
        for label in labels
    }
