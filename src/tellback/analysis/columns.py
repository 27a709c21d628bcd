"""Selects the scoreboard's columns for each task, and ranks the checkpoints in each column."""

import re
from collections import defaultdict
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import comb
from operator import itemgetter
from typing import Self

from more_itertools import unique_everseen

from tellback.analysis.baselines import find_submitted_system, get_ranked_scores, list_baselines
from tellback.results.observed import Observed
from tellback.tasks.benchmark import TaskRun
from tellback.tasks.metrics import SHARE, WORDS
from tellback.utils.errors import InputError, unknown_name_error
from tellback.utils.names import natural_sort_key
from tellback.utils.render.cells import Unit
from tellback.utils.stats.intervals import Difference

HEADLINE, DOMAINS = "headline", "domains"
_MAX_DOMAINS = 8


@dataclass(frozen=True)
class Ranking:
    """The order of the checkpoints in one column, with paired tests against the leader."""

    observed: Mapping[str, Observed]  # by checkpoint
    label_count: int = 1  # how many labels its group has; the tests are corrected for these too
    is_control: bool = False
    min_tests: int = 1  # a race has tested every pair in each of its rounds
    stopped: Container[str] = ()  # by a race, on fewer items than the others

    @classmethod
    def for_runs(
        cls,
        runs: Sequence[TaskRun],
        observed: Mapping[str, Observed],
        label_count: int = 1,
        *,
        is_control: bool = False,
    ) -> Self:
        """Builds the ranking of these per-item scores, allowing for any race among the runs."""
        stopped = {run.name for run in runs if run.is_out_of_the_race}
        return cls(observed, label_count, is_control, count_race_tests(runs), stopped)

    @property
    def higher_is_better(self) -> bool | None:
        return next(iter(self.observed.values())).metric.higher_is_better

    @property
    def is_share(self) -> bool:
        """Whether all the scores are proportions between 0 and 1."""
        return all(observed.limits == SHARE for observed in self.observed.values())

    @property
    def unit(self) -> Unit:
        """The unit in which tables show the scores."""
        is_amount = next(iter(self.observed.values())).metric.is_amount
        return Unit.AMOUNT if is_amount else Unit.from_is_share(self.is_share)

    @property
    def tests(self) -> int:
        """The number of tests to correct for: all pairs, since the scores pick the leader."""
        return max(self.min_tests, comb(len(self.observed), 2)) * self.label_count

    @property
    def _sign(self) -> int:
        """-1 if lower scores are better, and otherwise 1."""
        return -1 if self.higher_is_better is False else 1

    @cached_property
    def _signed_scores(self) -> dict[str, float]:
        """Each ranked checkpoint's score, negated if lower is better."""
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
        return sorted(self._signed_scores, key=lambda name: -self._signed_scores[name])

    @property
    def _is_on_the_same_items(self) -> bool:
        """Whether all the scores cover the same items, which a metric that skips items may not."""
        first, *others = (self.observed[name] for name in self.ranked)
        return first.has_varying_items or all(
            other.items.ids == first.items.ids or set(other.items.ids) == set(first.items.ids)
            for other in others
        )

    @cached_property
    def best(self) -> list[str]:
        """The checkpoints with the top score, or none if the column cannot be ranked."""
        if self.is_control or self.higher_is_better is None or len(self.ranked) < 2:
            return []
        if not self._is_on_the_same_items:
            return []
        return [
            name
            for name in self.ranked
            if self._signed_scores[name] == self._signed_scores[self.ranked[0]]
        ]

    @cached_property
    def leads(self) -> dict[str, Difference]:
        """The leader's score minus that of each other checkpoint."""
        first, *others = self.ranked or [""]
        return {
            n: self.observed[first].compute_difference(self.observed[n], self.tests) for n in others
        }

    @cached_property
    def tied(self) -> list[str]:
        """The checkpoints below the top score that are not significantly behind the leader."""
        if not self.best:
            return []
        leads, decided = self.leads.items(), {*self.best, *self.beaten}
        return [name for name, lead in leads if name not in decided and lead.p is not None]

    @cached_property
    def beaten(self) -> list[str]:
        """The checkpoints that are significantly behind the leader."""
        leads = self.leads.items()
        return [
            name
            for name, lead in leads
            if lead.is_significant and self._sign * (lead.value or 0) > 0
        ]


def count_race_tests(runs: Sequence[TaskRun]) -> int:
    """Returns the number of tests made by a race that ended any of these runs early, or else 1."""
    entries = [run.record.race for run in runs if run.record.race]
    return max(entry.tests for entry in entries) if any(e.is_short for e in entries) else 1


@dataclass(frozen=True)
class RankedColumn:
    """A scoreboard column with its ranking, before it is formatted."""

    name: str
    metric: str
    ranking: Ranking
    group: str | None = None
    is_headline: bool = False
    whole_scores: Mapping[str, Observed] = field(
        default_factory=dict
    )  # shown in place of those ranked


def rank_by_headline(runs: Sequence[TaskRun]) -> Ranking:
    """Ranks the runs by their headline metric, or by the system that `export` submits."""
    system = find_submitted_system(runs)
    return Ranking.for_runs(runs, {run.name: get_ranked_scores(run, system) for run in runs})


def choose_columns(
    kinds: Sequence[Sequence[TaskRun]], wanted: Sequence[str]
) -> list[list[RankedColumn]]:
    """Returns the columns that `--columns` selects for each group of runs. Raises an InputError if
    a choice other than `domains` matches no column."""
    filters = {name for runs in kinds for name in runs[0].scored.task.filters}
    selected: list[list[RankedColumn]] = [[] for _ in kinds]
    for choice in _parse_column_choices(wanted, filters):
        chosen = [_build_columns_with_whole_scores(runs, choice) for runs in kinds]
        if not any(chosen) and choice.rpartition(".")[2] != DOMAINS:
            raise _build_unknown_column_error(kinds, choice)
        for columns, new in zip(selected, chosen, strict=True):
            columns += new
    return [list(unique_everseen(columns, lambda c: (c.group, c.name))) for columns in selected]


def _build_columns_with_whole_scores(runs: Sequence[TaskRun], choice: str) -> list[RankedColumn]:
    """Builds the columns of one choice, with the scores on all their items of those runs that show
    such a score although they are ranked on fewer."""
    columns = list(_build_columns(runs, choice))
    wholes = [
        run.whole.with_headline(*run.scored.headline) for run in runs if run.shows_whole_score
    ]
    if not wholes:
        return columns
    scores = {(c.group, c.name): c.ranking.observed for c in _build_columns(wholes, choice)}
    return [replace(c, whole_scores=scores.get((c.group, c.name), {})) for c in columns]


def _parse_column_choices(wanted: Sequence[str], filters: set[str]) -> list[str]:
    """Splits `--columns` at commas, except before a filter's name and inside a label."""
    choices: list[str] = []
    for entry in wanted:
        names, equals, label = entry.partition("=")
        for part in map(str.strip, names.split(",")):
            if part in filters and choices:
                choices[-1] += f",{part}"
            elif part:
                choices.append(part)
        if equals and choices:
            choices[-1] += f"={label.strip()}"
    return choices


def _build_unknown_column_error(kinds: Sequence[Sequence[TaskRun]], choice: str) -> InputError:
    """Builds the error for an unknown `--columns` entry, which lists the valid choices."""
    firsts, (name, _, label) = [runs[0] for runs in kinds], choice.partition("=")
    group = name.rpartition(".")[2]
    docs = (doc for runs in kinds for doc in runs[0].scored.docs)
    if label and (labels := {doc["groups"][group] for doc in docs if group in doc["groups"]}):
        return unknown_name_error(group, label, labels)
    available = dict.fromkeys(
        f"{run.task if run.benchmark.choose_tasks else run.benchmark.name} has "
        + ", ".join(
            [HEADLINE, DOMAINS, *run.benchmark.list_summary_metrics(run.scored), *run.scored.groups]
        )
        for run in firsts
    )
    return InputError(f"Unknown column '{choice}'. In these runs, {'; '.join(available)}.")


def _build_columns(runs: Sequence[TaskRun], choice: str) -> Iterator[RankedColumn]:
    """Yields the columns that one entry of `--columns` selects for one task's runs."""
    first = runs[0]
    prefixes = "|".join(map(re.escape, {first.benchmark.name, first.benchmark.family, first.task}))
    name = re.sub(rf"^(?:{prefixes})(?:\.|$)", "", choice) or HEADLINE
    group, _, label = name.partition("=")
    metric, _, filter_name = name.partition(",")
    if name == HEADLINE:
        yield from _build_headline_columns(runs)
    elif name == WORDS.name and name not in first.scored.metrics:
        yield from _build_length_column(runs)
    elif name == DOMAINS:
        domains = first.benchmark.domains
        for domain in first.scored.groups[:1] if domains is None else domains:
            columns = _build_group_columns(runs, domain)
            yield from columns if 1 < len(columns) <= _MAX_DOMAINS else []
    elif group in first.scored.groups:
        yield from (
            column for column in _build_group_columns(runs, group) if label in ("", column.name)
        )
    elif not filter_name or filter_name in first.scored.task.filters:
        yield from _build_metric_column(runs, metric, filter_name or first.scored.headline[1])


def _build_metric_column(
    runs: Sequence[TaskRun], metric: str, filter_name: str
) -> Iterator[RankedColumn]:
    """Yields the column of one metric under one filter, if any run has the metric."""
    with_metric = (run for run in runs if metric in run.scored.metrics)
    if observed := {run.name: run.scored.observed(filter_name, metric) for run in with_metric}:
        headline = runs[0].scored.headline
        name = metric if filter_name == headline[1] else f"{metric} ({filter_name})"
        is_headline = (metric, filter_name) == headline
        yield RankedColumn(
            name,
            f"{metric},{filter_name}",
            Ranking.for_runs(runs, observed),
            is_headline=is_headline,
        )


def _build_headline_columns(runs: Sequence[TaskRun]) -> Iterator[RankedColumn]:
    """Yields the headline's column, then the benchmark's extra metrics, baselines and lengths."""
    system = find_submitted_system(runs)
    for column in _build_metric_column(runs, *runs[0].scored.headline):
        yield replace(column, is_headline=system is None)
    for name in dict.fromkeys(name for run in runs for name in run.benchmark.columns(run.scored)):
        yield from _build_metric_column(runs, name, runs[0].scored.headline[1])
    metric = ",".join(runs[0].scored.headline)
    baselines: dict[tuple[bool, str], dict[str, Observed]] = defaultdict(dict)
    for run in runs:
        for baseline in list_baselines(run):
            if baseline.observed and not baseline.is_separate_task:
                baselines[not baseline.is_ranked, baseline.label][run.name] = baseline.observed
    for is_control, label in sorted(baselines, key=itemgetter(0)):  # the controls come last
        ranking = Ranking.for_runs(runs, baselines[is_control, label], is_control=is_control)
        yield RankedColumn(label, metric, ranking, is_headline=label == system)
    yield from _build_length_column(runs)


def _build_length_column(runs: Sequence[TaskRun]) -> Iterator[RankedColumn]:
    """Yields the column of mean caption lengths, if any run read captions."""
    if lengths := {run.name: run.caption_lengths for run in runs if run.caption_lengths}:
        yield RankedColumn(WORDS.name, WORDS.name, Ranking.for_runs(runs, lengths, is_control=True))


def _build_group_columns(runs: Sequence[TaskRun], group: str) -> list[RankedColumn]:
    """Returns a column of the headline metric for each label of a group, such as `category`."""
    by_label: dict[str, dict[str, Observed]] = defaultdict(dict)
    for run in runs:
        for label, observed in run.scored.observed().by_label(group).items():
            by_label[label][run.name] = observed
    metric = ",".join(runs[0].scored.headline)
    return [
        RankedColumn(label, metric, Ranking.for_runs(runs, by_label[label], len(by_label)), group)
        for label in sorted(by_label, key=natural_sort_key)
    ]
