"""The unweighted mean of several estimates or paired differences, with its error.

The parts need not be independent: two columns may be about the same images. So each part's error is
shared out among its clusters, and the shares of one cluster are added up before they are squared.
For parts with no cluster in common, this gives sqrt(Σ stderr²) / K. For means over the same items,
it gives the clustered error of the items' averages.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from more_itertools import flatten
from numpy.typing import NDArray

from tellback.utils import stats
from tellback.utils.stats import intervals
from tellback.utils.stats.intervals import ClusterTerms, Difference, Estimate, Spread


class EstimatePart(NamedTuple):
    estimate: Estimate
    clusters: Sequence[str]  # their names, which are equal across the parts for a shared cluster
    deviations: NDArray[np.float64]  # one for each cluster


def average_estimates(parts: Sequence[EstimatePart]) -> Estimate:
    """Returns the mean of the estimates. It has no error if any of them has none."""
    estimates = [part.estimate for part in parts]
    values = [estimate.value for estimate in estimates if estimate.value is not None]
    value = stats.mean(values) if len(values) == len(parts) else None
    numbers = stats.index_clusters(list(flatten(part.clusters for part in parts)))
    spreads = [_get_reported_spread(e, e.spread) for e in estimates if e.spread]
    spread = None
    if len(spreads) == len(parts):
        spread = _combine_spreads(spreads, [part.deviations for part in parts], numbers)
    lowest, highest = (sum(e.bounds[end] for e in estimates) / len(parts) for end in (0, 1))
    n, clusters = sum(estimate.n for estimate in estimates), int(numbers.max(initial=-1)) + 1
    return Estimate(value, spread, n, clusters, (lowest, highest))


def _get_reported_spread(estimate: Estimate, spread: Spread) -> Spread:
    """Returns the spread behind the error that a table shows. For a score such as 100%, that error
    comes from the interval, and is not 0."""
    if not spread.is_zero:
        return spread
    stderr = estimate.stderr or 0.0
    return Spread(stderr, spread.clusters, spread.degrees_of_freedom, stderr, spread.pooled)


def average_differences(parts: Sequence[Difference], tests: int) -> Difference:
    """Returns the mean of the paired differences, corrected for `tests` comparisons. Their
    `cluster_names` say which clusters they share. It has no test if any of them has none."""
    values = [part.value for part in parts if part.value is not None]
    value = stats.mean(values) if len(values) == len(parts) else None
    spreads, n = [part.spread for part in parts if part.spread], sum(part.n for part in parts)
    if value is None or len(spreads) < len(parts):
        size = n, sum(part.clusters for part in parts)
        return intervals.build_difference(value, None, intervals.NO_TERMS, size, math.inf, tests)
    numbers = stats.index_clusters(list(flatten(part.cluster_names for part in parts)))
    spread = _combine_spreads(spreads, [part.terms.deviations for part in parts], numbers)
    contributions = np.concatenate([part.terms.contributions for part in parts]) / len(parts)
    terms = ClusterTerms(stats.sum_by_cluster(contributions, numbers), np.zeros(0))
    metric_range = sum(part.metric_range for part in parts) / len(parts)
    size = n, spread.clusters
    return intervals.build_difference(value, spread, terms, size, metric_range, tests)


def _combine_spreads(
    spreads: Sequence[Spread], deviations: Sequence[NDArray[np.float64]], numbers: NDArray[np.intp]
) -> Spread:
    """Returns the spread of the parts' mean. `numbers` has the cluster of each deviation."""
    lengths = [float(np.linalg.norm(each)) for each in deviations]

    def combine(errors: Sequence[float]) -> float:
        """Returns the error of the mean, given one kind of error for each part."""
        shares, independent = [], 0.0
        for error, part, length in zip(errors, deviations, lengths, strict=True):
            if length > intervals.EPSILON:
                shares.append(part * error / length)
            else:  # all its clusters agree, so nothing ties its error to another part's
                shares.append(np.zeros(len(part)))
                independent += error**2
        sums = stats.sum_by_cluster(np.concatenate(shares), numbers)
        return math.sqrt(sums @ sums + independent) / len(errors)

    clusters = int(numbers.max()) + 1
    # Satterthwaite's approximation, which parts with shared clusters would overstate.
    variance = sum(spread.scale**2 for spread in spreads)
    uncertainty = sum(spread.scale**4 / spread.degrees_of_freedom for spread in spreads)
    freedom = min(clusters - 1, variance**2 / uncertainty) if uncertainty else clusters - 1
    return Spread(
        stderr=combine([spread.stderr for spread in spreads]),
        clusters=clusters,
        degrees_of_freedom=freedom,
        scale=combine([spread.scale for spread in spreads]),
        pooled=combine([spread.pooled for spread in spreads]),
    )
