"""Intervals and tests from the jackknife over clusters, with Student's t.

One method serves means and rank correlations, and it stays honest when clusters differ in size.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tellback.utils import stats

_POWER, _NO_SPREAD = 0.8, 1e-12


@dataclass(frozen=True)
class Estimate:
    value: float | None
    stderr: float | None
    clusters: int

    def _critical(self, tests: int) -> float:
        from scipy.stats import t

        return float(t.ppf(1 - 0.025 / tests, self.clusters - 1))

    def interval(
        self, tests: int = 1, bounds: tuple[float, float] = (-math.inf, math.inf)
    ) -> list[float] | None:
        """95% for all of `tests` intervals together (Bonferroni), within the possible `bounds`."""
        if self.value is None or self.stderr is None:
            return None
        if self.stderr < _NO_SPREAD:
            # That all these clusters agree still leaves room for a share that would not.
            share = 1 - (0.025 / tests) ** (1 / self.clusters)
            ends = [bound if math.isfinite(bound) else self.value for bound in bounds]
            return [self.value + share * (end - self.value) for end in ends]
        margin = self._critical(tests) * self.stderr
        return [max(bounds[0], self.value - margin), min(bounds[1], self.value + margin)]

    def p_value(self, tests: int = 1) -> float | None:
        from scipy.stats import t

        if self.value is None or self.stderr is None:
            return None
        if self.stderr < _NO_SPREAD:  # as likely as that many coins agreeing
            p = 1.0 if abs(self.value) < _NO_SPREAD else 2.0 ** (1 - min(self.clusters, 1000))
        else:
            p = 2 * float(t.sf(abs(self.value) / self.stderr, self.clusters - 1))
        return min(1.0, p * tests)

    def detectable(self, tests: int = 1) -> float | None:
        """The true difference that would be found significant four times in five."""
        from scipy.stats import t

        if self.stderr is None or self.stderr < _NO_SPREAD:
            return None
        return (self._critical(tests) + float(t.ppf(_POWER, self.clusters - 1))) * self.stderr


def estimate(
    estimator: stats.Estimator, observed: Sequence[Any], clusters: Sequence[str]
) -> Estimate:
    count = len(set(clusters))
    if estimator is not stats.MEAN:
        stderr = stats.jackknife_stderr(estimator.value, observed, clusters)
        return Estimate(estimator.value(observed), stderr, count)
    if count < 2:
        return Estimate(stats.mean(observed), None, count)
    membership = np.unique(np.array(clusters), return_inverse=True)[1]
    totals, sizes = (
        np.bincount(membership, np.array(observed, dtype=float)),
        np.bincount(membership),
    )
    without_each = (totals.sum() - totals) / (sizes.sum() - sizes)
    return Estimate(stats.mean(observed), float(np.sqrt((count - 1) * without_each.var())), count)


def difference(
    estimator: stats.Estimator, pairs: Sequence[tuple[Any, Any]], clusters: Sequence[str]
) -> Estimate:
    """The second minus the first, on the same items."""
    if estimator is stats.MEAN:
        return estimate(estimator, [second - first for first, second in pairs], clusters)

    def gap(some: Sequence[tuple[Any, Any]]) -> float | None:
        first, second = (estimator.value([pair[side] for pair in some]) for side in (0, 1))
        return None if first is None or second is None else second - first

    return estimate(stats.Estimator(gap), pairs, clusters)
