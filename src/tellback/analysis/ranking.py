"""Ranks the checkpoints in one column, with paired tests against the leader."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import comb
from typing import Any, Protocol, Self

from tellback.analysis.baselines import find_submitted_system, get_ranked_scores
from tellback.tasks.benchmark import TaskRun
from tellback.tasks.metrics import SHARE, Metric
from tellback.utils.render.cells import Unit
from tellback.utils.stats.intervals import Difference, Estimate


class Rankable(Protocol):
    """One checkpoint's score in a column: a metric's per-item values, or an average of several."""

    @property
    def metric(self) -> Metric: ...

    @property
    def limits(self) -> tuple[float, float]: ...

    @property
    def estimate(self) -> Estimate: ...

    @property
    def is_untested(self) -> bool: ...

    def has_same_items(self, other: Any) -> bool: ...

    def compute_difference(self, other: Any, tests: int = 1) -> Difference: ...


@dataclass(frozen=True)
class Ranking:
    """The order of the checkpoints in one column, with paired tests against the leader."""

    observed: Mapping[str, Rankable]  # by checkpoint
    label_count: int = 1  # how many labels its group has; the tests are corrected for these too
    is_control: bool = False
    min_tests: int = 1  # a race has tested every pair in each of its rounds
    stopped: Container[str] = ()  # by a race, on fewer items than the others

    @classmethod
    def for_runs(
        cls,
        runs: Sequence[TaskRun],
        observed: Mapping[str, Rankable],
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
        return all(map(first.has_same_items, others))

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


def rank_by_headline(runs: Sequence[TaskRun]) -> Ranking:
    """Ranks the runs by their headline metric, or by the system that `export` submits."""
    system = find_submitted_system(runs)
    return Ranking.for_runs(runs, {run.name: get_ranked_scores(run, system) for run in runs})
