"""Computes every confidence interval and p-value, by one method.

Each starts from the clustered standard error that a run reports, with Student's t. A difference
must also pass the exact test that flips the sign of each cluster's contribution.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tellback.utils import stats

SIGNIFICANCE_LEVEL = 0.05
MIN_TRUSTED_CLUSTERS = 20
_POWER, EPSILON = 0.8, 1e-12
_UNBOUNDED = (-math.inf, math.inf)
_NORMAL_MARGIN = 1.96  # standard errors on each side of a 95% interval
_GRID = 4096
_MAX_EXACT_VALUES = 1000  # Student's t is as good by then, and 2 to this power still fits a float


@dataclass(frozen=True)
class Spread:
    """A standard error, with its degrees of freedom and corrections for unequal clusters."""

    stderr: float
    clusters: int
    degrees_of_freedom: float
    scale: float  # the standard error without its bias
    pooled: float  # a floor under it, since a few large clusters can agree by chance

    @classmethod
    def from_stderr(
        cls,
        stderr: float,
        clusters: stats.Clusters,
        averaged: stats.Numbers = (),
        denominators: stats.Numbers | None = None,
    ) -> "Spread":
        """Builds a spread, correcting a standard error for clusters of unequal size.

        A large cluster pulls the mean towards itself, which hides its deviation. The bias and
        Satterthwaite's degrees of freedom assume that a cluster's items all move together. With
        clusters of one size they are 1 and G − 1. `averaged` holds the values, if this is a mean.
        In a ratio, a cluster's size is the sum of its `denominators`.
        """
        numbers = stats.index_clusters(clusters)
        sizes = np.bincount(numbers, denominators)
        if np.count_nonzero(sizes) < 2:  # the formulas need two clusters that have a weight
            sizes = np.bincount(numbers)
        weights = sizes / sizes.sum()
        squares, count = weights**2, len(weights)
        pull = squares.sum() / 2 - weights
        trace = squares @ (1 + 2 * pull)
        diagonal = squares**2 @ (1 + 4 * pull)
        rest = 2 * squares.sum() * (squares @ pull**2) + 2 * (squares @ pull) ** 2
        bias = count / (count - 1) * trace / squares.sum()
        freedom = float(trace**2 / (diagonal + rest))
        pooled = stats.pooled_stderr(averaged, numbers) if len(averaged) else 0.0
        return cls(stderr, count, freedom, stderr / math.sqrt(bias), pooled)

    @property
    def is_zero(self) -> bool:
        """Whether the standard error is zero, as when all clusters agree."""
        return self.stderr < EPSILON

    @property
    def _scales(self) -> list[tuple[float, float]]:
        """The standard error and degrees of freedom of each of its two estimates that is not 0."""
        estimates = [(self.scale, self.degrees_of_freedom), (self.pooled, self.clusters - 1)]
        return [pair for pair in estimates if pair[0] >= EPSILON]

    def margin(self, level: float) -> float:
        """Returns half the width of the t interval at this significance level."""
        from scipy.special import stdtrit

        margins = (-stdtrit(freedom, level / 2) * scale for scale, freedom in self._scales)
        return float(max(margins, default=0))

    def p_value(self, value: float) -> float:
        """Returns the two-sided t-test p-value of `value` against 0, by the more cautious error."""
        from scipy.special import stdtr

        tails = (stdtr(freedom, -abs(value) / scale) for scale, freedom in self._scales)
        return 0.0 if self.is_zero else 2 * float(max(tails))

    def max_unseen_share(self, level: float) -> float:
        """Returns the largest share of differing clusters that the sample might have missed."""
        return float(1 - (level / 2) ** (1 / self.clusters))


@dataclass(frozen=True)
class Estimate:
    value: float | None
    spread: Spread | None
    n: int
    clusters: int
    bounds: tuple[float, float]

    @property
    def stderr(self) -> float | None:
        return _choose_reported_stderr(self.value, self.spread, self.ci95)

    @property
    def ci95(self) -> list[float] | None:
        """The 95% t interval within the metric's bounds, widened if all clusters agree."""
        if self.value is None or self.spread is None:
            return None
        if self.spread.is_zero:
            return _move_towards_ends(
                self.value, self.bounds, self.spread.max_unseen_share(SIGNIFICANCE_LEVEL)
            )
        (lowest, highest), margin = self.bounds, self.spread.margin(SIGNIFICANCE_LEVEL)
        low, high = self.value - margin, self.value + margin
        if self.bounds == (0, 1):  # in a share, one right answer leaves more room than none
            room = self.spread.max_unseen_share(SIGNIFICANCE_LEVEL)
            low, high = min(low, 1 - room), max(high, room)
        return [max(lowest, low), min(highest, high)]


class ClusterTerms(NamedTuple):
    """Each cluster's part in a paired difference, in the order of the clusters' numbers."""

    contributions: NDArray[np.float64]  # to the difference itself
    deviations: NDArray[np.float64]  # proportional to its influence on the standard error


NO_TERMS = ClusterTerms(np.zeros(0), np.zeros(0))


@dataclass(frozen=True)
class Difference:
    """A paired difference, tested with Bonferroni's correction for `tests` comparisons."""

    value: float | None
    spread: Spread | None
    n: int
    clusters: int
    metric_range: float  # the metric's range
    contributions: Sequence[float]  # of the clusters that differ
    tests: int
    p_uncorrected: float | None
    # An average of differences needs these two, since its parts may share clusters.
    terms: ClusterTerms = field(default=NO_TERMS, compare=False)
    cluster_names: Sequence[str] = field(default=(), compare=False)

    @property
    def p(self) -> float | None:
        """The Bonferroni-corrected p-value."""
        return None if self.p_uncorrected is None else min(1.0, self.p_uncorrected * self.tests)

    @property
    def stderr(self) -> float | None:
        return _choose_reported_stderr(self.value, self.spread, self.ci95)

    @property
    def is_significant(self) -> bool:
        return self.p is not None and self.p < SIGNIFICANCE_LEVEL

    @property
    def ci95(self) -> list[float] | None:
        """Returns the 95% interval, which excludes 0 exactly when the difference is significant."""
        if self.value is None or self.spread is None or self.p_uncorrected is None:
            return None
        level, size = SIGNIFICANCE_LEVEL / self.tests, abs(self.value)
        if self.spread.is_zero:
            # The unseen clusters go as far the other way, which agrees with the exact test.
            ends = (-size if size > EPSILON else -self.metric_range, self.metric_range)
            low, high = _move_towards_ends(size, ends, self.spread.max_unseen_share(level))
            return [low, high] if self.value >= 0 else [-high, -low]
        margin = self.spread.margin(level)
        if not self.is_significant:  # widen it by as much as the exact test asks for
            margin += max(0.0, size - self.spread.margin(self.p_uncorrected))
            margin = max(margin, size)
        low, high = self.value - margin, self.value + margin
        return [max(-self.metric_range, low), min(self.metric_range, high)]

    @property
    def _min_wins(self) -> int:
        """Returns the fewest clusters whose all favouring one side would be significant."""
        return math.floor(math.log2(2 * self.tests / SIGNIFICANCE_LEVEL)) + 1

    @property
    def _detectable(self) -> float | None:
        """Returns the true difference detectable with 80% power, even beyond the metric's range."""
        from scipy.special import gammaincinv

        if self.spread is None or self.spread.is_zero or not self.contributions:
            return None
        by_error = self.spread.margin(SIGNIFICANCE_LEVEL / self.tests) + self.spread.margin(
            2 * (1 - _POWER)
        )
        # Where clusters seldom differ, enough of them must turn up: a Poisson count.
        wins = min(float(gammaincinv(self._min_wins, _POWER)), self.clusters)
        return max(by_error, wins * float(np.abs(self.contributions).mean()))

    @property
    def has_too_few_clusters(self) -> bool:
        """Returns whether the sample is too small to detect any possible difference."""
        return self.clusters < self._min_wins or (self._detectable or 0) > self.metric_range

    @property
    def detectable_difference(self) -> float | None:
        """Returns the true difference that is detectable with 80% power, or None if none is."""
        return None if self.has_too_few_clusters else self._detectable

    @property
    def clusters_needed(self) -> int | None:
        """Estimates how many clusters would detect a true difference of this size with 80% power.
        Returns None if the difference is already significant."""
        from scipy.special import gammaincinv, ndtri

        if self.is_significant or not (self.value and self.spread and self.contributions):
            return None
        scores = ndtri(1 - SIGNIFICANCE_LEVEL / self.tests / 2) + ndtri(_POWER)
        by_error = (scores * max(self.spread.scale, self.spread.pooled) / self.value) ** 2
        wins = self._min_wins if self.spread.is_zero else gammaincinv(self._min_wins, _POWER)
        by_wins = wins * np.abs(self.contributions).mean() / abs(self.value)
        count = max(self.clusters + 1, math.ceil(self.clusters * max(by_error, by_wins)))
        step: int = 10 ** max(0, len(str(count)) - 2)  # two digits are all that it can claim
        return math.ceil(count / step) * step


def _choose_reported_stderr(
    value: float | None, spread: Spread | None, interval: Sequence[float] | None
) -> float | None:
    """Returns the standard error to report. If all clusters agree, the formula gives a misleading
    0, so the error is derived from the interval's width instead."""
    if spread is None:
        return None
    if not spread.is_zero or value is None or interval is None:
        return spread.stderr
    low, high = interval
    # At an end of the scale, such as 100%, the whole interval lies on one side.
    sides = 2 if low + EPSILON < value < high - EPSILON else 1
    return (high - low) / (sides * _NORMAL_MARGIN)


def _move_towards_ends(value: float, ends: tuple[float, float], share: float) -> list[float]:
    """Returns the value moved `share` of the way towards each finite end."""
    return [value + share * (end - value) if math.isfinite(end) else value for end in ends]


def _compute_spread(
    estimator: stats.Estimator, observed: Sequence[Any], clusters: Sequence[str]
) -> Spread | None:
    """Returns an estimator's corrected standard error on the observations, or None if undefined."""
    if estimator is stats.MEAN:
        values, numbers = np.array(observed, dtype=float), stats.index_clusters(clusters)
        stderr = stats.mean_stderr(values, numbers)
        return None if stderr is None else Spread.from_stderr(stderr, numbers, values)
    error = estimator.stderr or stats.jackknifed(estimator.value).stderr
    stderr = error(observed, clusters) if error and len(set(clusters)) > 1 else None
    if stderr is None:
        return None
    denominators = [abs(pair[1]) for pair in observed] if estimator is stats.RATIO else None
    return Spread.from_stderr(stderr, clusters, denominators=denominators)


def estimate_with_interval(
    estimator: stats.Estimator,
    observed: Sequence[Any],
    clusters: Sequence[str],
    bounds: tuple[float, float] = _UNBOUNDED,
) -> Estimate:
    """Computes a statistic with its cluster-robust standard error and 95% interval."""
    spread = _compute_spread(estimator, observed, clusters)
    return Estimate(estimator.value(observed), spread, len(observed), len(set(clusters)), bounds)


def compute_paired_difference(
    estimator: stats.Estimator,
    pairs: Sequence[tuple[Any, Any]],
    clusters: Sequence[str],
    metric_range: float = math.inf,
    tests: int = 1,
) -> Difference:
    """Estimates and tests the second run's statistic minus the first's, on the same items."""
    if estimator is stats.MEAN:
        gaps = np.array([second - first for first, second in pairs], dtype=float)
        return compute_mean_difference(gaps, stats.index_clusters(clusters), metric_range, tests)
    value, stderr, terms = _jackknife_difference(estimator, pairs, clusters)
    numbers = stats.index_clusters(clusters)
    spread = None if stderr is None else Spread.from_stderr(stderr, numbers)
    return build_difference(value, spread, terms, _count_sample(numbers), metric_range, tests)


def subtract_without_test(first: Estimate, second: Estimate, tests: int) -> Difference:
    """Returns the first estimate minus the second, with no error, interval or p-value."""
    value = None if first.value is None or second.value is None else first.value - second.value
    return build_difference(value, None, NO_TERMS, (first.n, first.clusters), math.inf, tests)


def compute_mean_difference(
    gaps: NDArray[np.float64], clusters: NDArray[np.intp], metric_range: float, tests: int
) -> Difference:
    """Estimates and tests a mean difference, given each item's difference and cluster index."""
    value, stderr = stats.mean(gaps), stats.mean_stderr(gaps, clusters)
    terms = ClusterTerms(
        contributions=stats.sum_by_cluster(gaps, clusters) / max(1, len(gaps)),
        deviations=stats.sum_by_cluster(gaps - (value or 0.0), clusters),
    )
    spread = None if stderr is None else Spread.from_stderr(stderr, clusters, gaps)
    return build_difference(value, spread, terms, _count_sample(clusters), metric_range, tests)


def _count_sample(clusters: NDArray[np.intp]) -> tuple[int, int]:
    """Returns the number of items and the number of clusters."""
    return len(clusters), int(clusters.max(initial=-1)) + 1


def build_difference(
    value: float | None,
    spread: Spread | None,
    terms: ClusterTerms,
    sample_size: tuple[int, int],
    metric_range: float,
    tests: int,
) -> Difference:
    """Builds a `Difference` with the larger of the t-test's and the sign-flip test's p-values.
    `sample_size` has the numbers of items and of clusters."""
    differing = terms.contributions[np.abs(terms.contributions) > EPSILON].tolist()
    p = None
    if value is not None and spread is not None:
        value = value if abs(value) > EPSILON else 0.0
        p = max(spread.p_value(value), sign_flip_p(differing)) if value else 1.0
    return Difference(value, spread, *sample_size, metric_range, differing, tests, p, terms)


def _jackknife_difference(
    estimator: stats.Estimator, pairs: Sequence[tuple[Any, Any]], clusters: Sequence[str]
) -> tuple[float | None, float | None, ClusterTerms]:
    """Returns the difference in a statistic, its jackknife error, and the clusters' terms. A
    differing cluster contributes its jackknife pseudo-value, divided by the number of clusters."""
    sides = [[pair[side] for pair in pairs] for side in (0, 1)]
    first, second = map(estimator.value, sides)
    if first is None or second is None:
        return None, None, NO_TERMS
    before, after = (
        stats.leave_each_cluster_out(estimator.value, side, clusters) for side in sides
    )
    if before is None or after is None:
        return second - first, None, NO_TERMS
    leave_one_out = after - before
    differs = stats.sum_by_cluster([a != b for a, b in pairs], clusters) > 0
    parts = second - first - (1 - 1 / len(leave_one_out)) * leave_one_out
    terms = ClusterTerms(np.where(differs, parts, 0.0), leave_one_out.mean() - leave_one_out)
    return second - first, stats.stderr_from_leave_one_out(leave_one_out.tolist()), terms


def sign_flip_p(values: Sequence[float]) -> float:
    """Returns the two-sided p-value of a sign-flip permutation test on nonzero differences.

    It counts the assignments of signs whose sum is at least as extreme as the observed one. The
    sizes are rounded to a grid first, which keeps the test exact since it ignores their signs.
    With too many values it returns 0, which leaves the decision to the caller's t-test.
    """
    if not values:
        return 1.0
    if len(values) > _MAX_EXACT_VALUES:
        return 0.0
    sizes, finest = np.abs(values), float(np.abs(values).sum()) / _GRID
    # A step that divides the smallest size keeps one win and one more equal to a double win.
    step = sizes.min() / (sizes.min() // finest) if sizes.min() >= finest else finest
    units = np.maximum(1, np.rint(sizes / step)).astype(int)
    positive = int(units[np.greater(values, 0)].sum())
    ways = np.zeros(min(positive, int(units.sum()) - positive) + 1)  # to reach each smaller sum
    ways[0] = 1
    for unit in units[units < len(ways)]:
        ways[unit:] += ways[:-unit]
    return min(1.0, float(ways.sum()) * 2.0 ** (1 - len(values)))
