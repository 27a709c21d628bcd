"""The scoreboard's columns: which ones a task gets, and who leads in each."""

import re
from collections import defaultdict
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import comb
from operator import itemgetter
from typing import Self

from more_itertools import unique_everseen

from tellback.analysis.baselines import find_submitted_system, get_ranked_scores, list_baselines
from tellback.results.observed import Observed
from tellback.results.task_run import TaskRun
from tellback.tasks.metrics import SHARE, WORDS
from tellback.utils.errors import InputError, unknown
from tellback.utils.names import natural
from tellback.utils.render.cells import Unit
from tellback.utils.stats.intervals import Difference

HEADLINE, DOMAINS = "headline", "domains"
_MOST_DOMAINS = 8


@dataclass(frozen=True)
class Ranking:
    """Who leads in one column, and whom it is clearly ahead of."""

    observed: Mapping[str, Observed]  # by checkpoint
    siblings: int = 1  # how many labels its group has; the tests are corrected for these too
    is_control: bool = False
    least_tests: int = 1  # a race has looked at every pair in each of its rounds
    stopped: Container[str] = ()  # by a race, on fewer items than the others

    @classmethod
    def of(
        cls,
        runs: Sequence[TaskRun],
        observed: Mapping[str, Observed],
        siblings: int = 1,
        *,
        is_control: bool = False,
    ) -> Self:
        stopped = {run.name for run in runs if run.is_out_of_the_race}
        return cls(observed, siblings, is_control, race_tests(runs), stopped)

    @property
    def higher_is_better(self) -> bool | None:
        return next(iter(self.observed.values())).metric.higher_is_better

    @property
    def is_share(self) -> bool:
        return all(observed.limits == SHARE for observed in self.observed.values())

    @property
    def unit(self) -> Unit:
        is_amount = next(iter(self.observed.values())).metric.is_amount
        return Unit.AMOUNT if is_amount else Unit.of(self.is_share)

    @property
    def tests(self) -> int:
        """The leader is picked after seeing the scores, so the correction counts every pair."""
        return max(self.least_tests, comb(len(self.observed), 2)) * self.siblings

    @property
    def _sign(self) -> int:
        return -1 if self.higher_is_better is False else 1

    @cached_property
    def _merit(self) -> dict[str, float]:
        values = {
            name: observed.estimate.value
            for name, observed in self.observed.items()
            if name not in self.stopped
        }
        return {
            n: round(self._sign * value, 12) for n, value in values.items() if value is not None
        }

    @cached_property
    def ranked(self) -> list[str]:
        """The checkpoints that have a value, the best first."""
        return sorted(self._merit, key=lambda name: -self._merit[name])

    @property
    def _is_on_the_same_items(self) -> bool:
        """A metric such as the error of the parsed numbers has other items in each run."""
        first, *others = (self.observed[name] for name in self.ranked)
        return first.has_varying_items or all(
            other.items.ids == first.items.ids or set(other.items.ids) == set(first.items.ids)
            for other in others
        )

    @cached_property
    def best(self) -> list[str]:
        if self.is_control or self.higher_is_better is None or len(self.ranked) < 2:
            return []
        if not self._is_on_the_same_items:
            return []
        return [name for name in self.ranked if self._merit[name] == self._merit[self.ranked[0]]]

    @cached_property
    def leads(self) -> dict[str, Difference]:
        """The leader's score minus that of each other checkpoint."""
        first, *others = self.ranked or [""]
        return {n: self.observed[first].minus(self.observed[n], self.tests) for n in others}

    @cached_property
    def tied(self) -> list[str]:
        if not self.best:
            return []
        leads, apart = self.leads.items(), {*self.best, *self.beaten}
        return [name for name, lead in leads if name not in apart and lead.p is not None]

    @cached_property
    def beaten(self) -> list[str]:
        """Those that are clearly behind the leader."""
        leads = self.leads.items()
        return [
            name for name, lead in leads if lead.is_clear and self._sign * (lead.value or 0) > 0
        ]


def race_tests(runs: Sequence[TaskRun]) -> int:
    """Where a race chose how many items a run stands on, the tests allow for all its looks."""
    entries = [run.record.race for run in runs if run.record.race]
    return max(entry.tests for entry in entries) if any(e.is_short for e in entries) else 1


@dataclass(frozen=True)
class RankedColumn:
    """One column before it is laid out."""

    name: str
    metric: str
    ranking: Ranking
    group: str | None = None
    is_headline: bool = False


def headline_ranking(runs: Sequence[TaskRun]) -> Ranking:
    system = find_submitted_system(runs)
    return Ranking.of(runs, {run.name: get_ranked_scores(run, system) for run in runs})


def choose_columns(
    kinds: Sequence[Sequence[TaskRun]], wanted: Sequence[str]
) -> list[list[RankedColumn]]:
    """Returns the columns of each kind of run. Raises if a choice other than `domains` gives no
    column at all."""
    filters = {name for runs in kinds for name in runs[0].scored.task.filters}
    found: list[list[RankedColumn]] = [[] for _ in kinds]
    for choice in _choices(wanted, filters):
        chosen = [list(_chosen(runs, choice)) for runs in kinds]
        if not any(chosen) and choice.rpartition(".")[2] != DOMAINS:
            raise _no_such_column(kinds, choice)
        for columns, new in zip(found, chosen, strict=True):
            columns += new
    return [list(unique_everseen(columns, lambda c: (c.group, c.name))) for columns in found]


def _choices(wanted: Sequence[str], filters: set[str]) -> list[str]:
    """Splits `--columns` at commas, except before a filter's name and inside a label."""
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


def _no_such_column(kinds: Sequence[Sequence[TaskRun]], choice: str) -> InputError:
    firsts, (name, _, label) = [runs[0] for runs in kinds], choice.partition("=")
    group = name.rpartition(".")[2]
    docs = (doc for runs in kinds for doc in runs[0].scored.docs)
    if label and (labels := {doc["groups"][group] for doc in docs if group in doc["groups"]}):
        return unknown(group, label, labels)
    offers = dict.fromkeys(
        f"{run.task if run.benchmark.choose_tasks else run.benchmark.name} has "
        + ", ".join([HEADLINE, DOMAINS, *run.benchmark.summary_of(run.scored), *run.scored.groups])
        for run in firsts
    )
    return InputError(f"Unknown column '{choice}'. In these runs, {'; '.join(offers)}.")


def _chosen(runs: Sequence[TaskRun], choice: str) -> Iterator[RankedColumn]:
    first = runs[0]
    prefixes = "|".join(map(re.escape, {first.benchmark.name, first.benchmark.family, first.task}))
    name = re.sub(rf"^(?:{prefixes})(?:\.|$)", "", choice) or HEADLINE
    group, _, label = name.partition("=")
    metric, _, filter_name = name.partition(",")
    if name == HEADLINE:
        yield from _headline(runs)
    elif name == WORDS.name and name not in first.scored.metrics:
        yield from _lengths(runs)
    elif name == DOMAINS:
        listed = first.benchmark.domains
        for domain in first.scored.groups[:1] if listed is None else listed:
            columns = _by_label(runs, domain)
            yield from columns if 1 < len(columns) <= _MOST_DOMAINS else []
    elif group in first.scored.groups:
        yield from (column for column in _by_label(runs, group) if label in ("", column.name))
    elif not filter_name or filter_name in first.scored.task.filters:
        yield from _metric(runs, metric, filter_name or first.scored.headline[1])


def _metric(runs: Sequence[TaskRun], metric: str, filter_name: str) -> Iterator[RankedColumn]:
    having = (run for run in runs if metric in run.scored.metrics)
    if observed := {run.name: run.scored.observed(filter_name, metric) for run in having}:
        headline = runs[0].scored.headline
        name = metric if filter_name == headline[1] else f"{metric} ({filter_name})"
        is_headline = (metric, filter_name) == headline
        yield RankedColumn(
            name, f"{metric},{filter_name}", Ranking.of(runs, observed), is_headline=is_headline
        )


def _headline(runs: Sequence[TaskRun]) -> Iterator[RankedColumn]:
    system = find_submitted_system(runs)
    for column in _metric(runs, *runs[0].scored.headline):
        yield replace(column, is_headline=system is None)
    for name in dict.fromkeys(name for run in runs for name in run.benchmark.columns(run.scored)):
        yield from _metric(runs, name, runs[0].scored.headline[1])
    metric = ",".join(runs[0].scored.headline)
    baselines: dict[tuple[bool, str], dict[str, Observed]] = defaultdict(dict)
    for run in runs:
        for baseline in list_baselines(run):
            if baseline.observed and not baseline.is_separate_task:
                baselines[not baseline.is_ranked, baseline.label][run.name] = baseline.observed
    for is_control, label in sorted(baselines, key=itemgetter(0)):  # the controls come last
        ranking = Ranking.of(runs, baselines[is_control, label], is_control=is_control)
        yield RankedColumn(label, metric, ranking, is_headline=label == system)
    yield from _lengths(runs)


def _lengths(runs: Sequence[TaskRun]) -> Iterator[RankedColumn]:
    if lengths := {run.name: run.caption_lengths for run in runs if run.caption_lengths}:
        yield RankedColumn(WORDS.name, WORDS.name, Ranking.of(runs, lengths, is_control=True))


def _by_label(runs: Sequence[TaskRun], group: str) -> list[RankedColumn]:
    parts = _transposed({run.name: run.scored.observed().by_label(group) for run in runs})
    metric = ",".join(runs[0].scored.headline)
    return [
        RankedColumn(label, metric, Ranking.of(runs, parts[label], len(parts)), group)
        for label in sorted(parts, key=natural)
    ]


def _transposed(by_run: Mapping[str, Mapping[str, Observed]]) -> dict[str, dict[str, Observed]]:
    labels = dict.fromkeys(label for parts in by_run.values() for label in parts)
    return {
        label: {name: parts[label] for name, parts in by_run.items() if label in parts}
        for label in labels
    }
