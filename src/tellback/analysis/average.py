"""The column `average`: each checkpoint's unweighted mean of the other columns."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from more_itertools import flatten

from tellback.analysis.columns import (
    AVERAGE,
    DOMAINS,
    HEADLINE,
    RankedColumn,
    choose_columns,
    parse_column_choices,
)
from tellback.analysis.comparability import Alignment
from tellback.analysis.grouping import group_by_kind
from tellback.analysis.ranking import Ranking
from tellback.results.observed import Observed
from tellback.tasks.benchmark import TaskRun
from tellback.tasks.metrics import Metric
from tellback.utils import stats
from tellback.utils.errors import InputError
from tellback.utils.files import digest
from tellback.utils.render.cells import Unit
from tellback.utils.stats.averages import EstimatePart, average_differences, average_estimates
from tellback.utils.stats.intervals import Difference, Estimate

TITLE = "Average"
_DIRECTIONS = {True: "higher is better", False: "lower is better", None: "neither end is better"}


@dataclass(frozen=True)
class _Part:
    """One checkpoint's score in one of the averaged columns."""

    observed: Observed
    cluster_keys: Mapping[str, str]  # equal across benchmarks and sets for the same image

    def rename_clusters(self, names: Sequence[str]) -> list[str]:
        return [self.cluster_keys.get(name, name) for name in names]


@dataclass(frozen=True)
class AverageScore:
    """One checkpoint's mean of its scores in several columns."""

    parts: Sequence[_Part]

    @property
    def metric(self) -> Metric:
        return replace(self.parts[0].observed.metric, name=AVERAGE)

    @property
    def limits(self) -> tuple[float, float]:
        return self.estimate.bounds

    @property
    def is_untested(self) -> bool:
        return any(part.observed.is_untested for part in self.parts)

    @cached_property
    def estimate(self) -> Estimate:
        """The mean, with an error that allows for columns about the same images."""
        estimates = []
        for part in self.parts:
            observed, items = part.observed, part.observed.items
            deviations = stats.NO_DEVIATIONS
            if observed.estimate.spread:
                clusters = [doc["cluster"] for doc in items.docs]
                deviations = stats.compute_cluster_deviations(
                    observed.metric.estimator, observed.observations, clusters
                )
            names = part.rename_clusters(items.cluster_names)
            estimates.append(EstimatePart(observed.estimate, names, deviations))
        return average_estimates(estimates)

    def has_same_items(self, other: Self) -> bool:
        pairs = zip(self.parts, other.parts, strict=True)
        return all(first.observed.has_same_items(second.observed) for first, second in pairs)

    def compute_difference(self, other: Self, tests: int = 1) -> Difference:
        """Returns the mean of the columns' paired differences, corrected for `tests`."""
        differences = []
        for first, second in zip(self.parts, other.parts, strict=True):
            difference = first.observed.compute_difference(second.observed)
            names = first.rename_clusters(difference.cluster_names)
            differences.append(replace(difference, cluster_names=names))
        return average_differences(differences, tests)


@dataclass(frozen=True)
class AverageColumn:
    columns: Sequence[RankedColumn]  # those that it is the mean of
    scores: Mapping[str, AverageScore]  # of the checkpoints that have a value in every column
    whole_scores: Mapping[str, AverageScore]  # after a race, these are shown in place of those

    @property
    def runs(self) -> list[TaskRun]:
        """The runs behind its scores."""
        runs = (run for column in self.columns for run in column.runs)
        return list(dict.fromkeys(run for run in runs if run.name in self.scores))

    @cached_property
    def ranking(self) -> Ranking:
        return Ranking.for_runs(self.runs, self.scores)

    @property
    def clusters_are(self) -> str:
        """The plural noun for its clusters, such as "images"."""
        nouns = {column.runs[0].clusters_are for column in self.columns}
        return nouns.pop() if len(nouns) == 1 else "independent items"

    @property
    def description(self) -> str:
        """A sentence that lists the averaged columns, for a footnote."""
        headings: dict[str, list[str]] = {}
        for column in self.columns:
            headings.setdefault(column.runs[0].title, []).append(column.heading)
        listed = "; ".join(f"{title}: {', '.join(names)}" for title, names in headings.items())
        count = "1 column" if len(self.columns) == 1 else f"{len(self.columns)} columns"
        return f"The unweighted mean of {count} ({listed})."


@dataclass(frozen=True)
class ChosenColumns:
    blocks: list[list[RankedColumn]]  # the columns of each task that has any
    average: AverageColumn | None


def choose_board_columns(alignment: Alignment, wanted: Sequence[str]) -> ChosenColumns:
    """Returns the scoreboard's columns, which by default are the headlines and domains."""
    default = [HEADLINE] if alignment.vary else [HEADLINE, DOMAINS]
    return choose_table_columns(alignment.runs, wanted or default)


def choose_table_columns(runs: Sequence[TaskRun], wanted: Sequence[str]) -> ChosenColumns:
    """Returns the columns that `--columns` names. `average` alone stands for the headlines too."""
    choices = parse_column_choices(wanted, runs)
    others = [choice for choice in choices if choice != AVERAGE] or [HEADLINE]
    blocks = list(filter(None, choose_columns(group_by_kind(runs), others)))
    average = _build_average(list(flatten(blocks))) if AVERAGE in choices else None
    return ChosenColumns(blocks, average)


def _build_average(chosen: Sequence[RankedColumn]) -> AverageColumn:
    """Averages the chosen columns, without the controls and lengths that accompany a headline.
    Raises an InputError if they differ in unit or direction."""
    scored = [column for column in chosen if not column.is_extra]
    columns = [part for part in scored if not any(_is_part_of(part, whole) for whole in scored)]
    _check_columns(columns)
    runs = {run for column in columns for run in column.runs}
    cluster_keys = {run: _identify_clusters(run.whole) for run in runs}
    scores, whole_scores = {}, {}
    for name in columns[0].observed:
        if not all(_has_value(column, name) for column in columns):
            continue
        ranked, shown = [], []
        for column in columns:
            keys = cluster_keys[next(run for run in column.runs if run.name == name)]
            ranked.append(_Part(column.observed[name], keys))
            shown.append(_Part(column.whole_scores.get(name, column.observed[name]), keys))
        scores[name] = AverageScore(ranked)
        if any(name in column.whole_scores for column in columns):
            whole_scores[name] = AverageScore(shown)
    return AverageColumn(columns, scores, whole_scores)


def _is_part_of(part: RankedColumn, whole: RankedColumn) -> bool:
    """Returns whether `part` is the score in `whole` on one label or split of the same data set.
    Averaging both would count those items twice."""
    first, second = part.runs[0], whole.runs[0]
    is_same_set = (first.task, first.set_name) == (second.task, second.set_name)
    if part is whole or whole.group or not is_same_set or part.metric != whole.metric:
        return False
    if first is second:
        return part.group is not None
    return second.split in (None, "all") and first.split not in (None, "all")


def _has_value(column: RankedColumn, name: str) -> bool:
    return name in column.observed and column.observed[name].estimate.value is not None


def _check_columns(columns: Sequence[RankedColumn]) -> None:
    """Raises unless there are columns, and all have one unit and one direction."""
    if not columns:
        raise InputError("There is no score to average. Name some columns in --columns.")
    if any(run.level for column in columns for run in column.runs):
        raise InputError(
            "An average would mix the readers or prompts of --vary. Make a table for each."
        )
    first = columns[0]
    for other in columns[1:]:
        for describe in (_describe_unit, _describe_direction):
            if describe(first) != describe(other):
                a, b = (f"{c.runs[0].title} {c.heading} ({describe(c)})" for c in (first, other))
                raise InputError(
                    f"{a} and {b} cannot be averaged. In --columns, name only columns with the "
                    "same unit and direction, each as BENCHMARK or BENCHMARK.METRIC."
                )


def _describe_unit(column: RankedColumn) -> str:
    """Returns words that are equal for columns in the same unit. A metric with no known range has
    the same unit only as a metric of the same name."""
    if column.ranking.unit is Unit.SHARE:
        return "a percentage"
    observed = next(iter(column.observed.values()))
    lowest, highest = observed.limits
    if math.isfinite(highest - lowest):
        return f"from {lowest:g} to {highest:g}"
    return f"in units of {observed.metric.name}"


def _describe_direction(column: RankedColumn) -> str:
    return _DIRECTIONS[column.ranking.higher_is_better]


def _identify_clusters(run: TaskRun) -> dict[str, str]:
    """Returns a key for each of a run's clusters: its image's digest, or else its name. Unrelated
    clusters may have one name, but joining those does not bias the error."""
    keys: dict[str, str] = {}
    for doc in run.scored.docs:
        name = doc["cluster"]
        if name in keys:
            continue
        if media := run.scored.media[doc["id"]]:
            # A task that reads captions already has one digest of all that the captioner saw.
            keys[name] = media[0] if run.definition.reads else digest(media)
        else:
            keys[name] = name
    return keys
