"""Estimates and their standard errors, for observations that come in clusters.

Questions about one image are not independent, so every error here takes the cluster as its unit.
A value that is undefined is None, never 0 or NaN.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import compress
from typing import Any

import numpy as np
from more_itertools import map_reduce
from numpy.typing import NDArray

from tellback.utils.stats.correlations import Correlation
from tellback.utils.stats.correlations import kendall as kendall
from tellback.utils.stats.correlations import pearson as pearson
from tellback.utils.stats.correlations import spearman as spearman

Statistic = Callable[[Sequence[Any]], float | None]
Numbers = Sequence[float] | NDArray[np.float64]
Clusters = Sequence[str] | NDArray[np.intp]  # names, or numbers from 0 up with none left out
_UNBOUNDED = (-math.inf, math.inf)
NO_DEVIATIONS = np.zeros(0)
_MIN_CLUSTERS_TO_APPROXIMATE = 50
_MOST_EXACT_WORK = 1_000_000  # clusters × observations


def index_clusters(clusters: Clusters) -> NDArray[np.intp]:
    """Returns each observation's cluster as an integer, numbered in order of first appearance."""
    if isinstance(clusters, np.ndarray):
        return clusters
    numbers = {name: number for number, name in enumerate(dict.fromkeys(clusters))}
    return np.fromiter(map(numbers.__getitem__, clusters), np.intp, len(clusters))


def mean(values: Numbers) -> float | None:
    numbers = values.tolist() if isinstance(values, np.ndarray) else values
    return math.fsum(numbers) / len(numbers) if numbers else None


def mean_stderr(values: Numbers, clusters: Clusters) -> float | None:
    """Returns the mean's cluster-robust error: sqrt(G/(G − 1) · Σ_g (Σ_i (x_gi − mean))²) / n."""
    if not len(array := np.asarray(values, dtype=float)):
        return None
    return _stderr_from_influences((array - (mean(array) or 0.0)) / len(array), clusters)


def pooled_stderr(values: Numbers, clusters: Clusters) -> float:
    """Returns the mean's standard error if all clusters' true means have one variance, so that
    small clusters inform about large ones. With equal cluster sizes this is `mean_stderr`."""
    sizes = np.bincount(numbers := index_clusters(clusters))
    means, count = sum_by_cluster(values, numbers) / sizes, len(values)
    within = (np.square(values).sum() - sizes @ means**2) / max(1, count - len(sizes))
    between = means.var(ddof=1) - within * (1 / sizes).mean()
    return math.sqrt(max(0.0, between * np.square(sizes / count).sum() + within / count))


def macro_mean(pairs: Sequence[tuple[float, str]]) -> float | None:
    """Returns the mean of the strata's means, from (value, stratum) pairs."""
    return mean([math.fsum(values) / len(values) for values in _group_by_stratum(pairs).values()])


def macro_stderr(pairs: Sequence[tuple[float, str]], clusters: Sequence[str]) -> float | None:
    """Returns the cluster-robust error of `macro_mean`, or None if a stratum has one cluster."""
    strata = _group_by_stratum(pairs)
    seen = {(stratum, cluster) for (_, stratum), cluster in zip(pairs, clusters, strict=True)}
    sizes = Counter(stratum for stratum, _ in seen)
    if not strata or min(sizes.values()) < 2:
        return None
    centres = {name: math.fsum(values) / len(values) for name, values in strata.items()}
    influences = [
        (x - centres[name])
        / (len(strata) * len(strata[name]))
        * math.sqrt(sizes[name] / (sizes[name] - 1))
        for x, name in pairs
    ]
    return math.sqrt(math.fsum(total**2 for total in sum_by_cluster(influences, clusters)))


def ratio(pairs: Sequence[Sequence[float]]) -> float | None:
    """Returns the sum of the numerators over the sum of the denominators."""
    denominator = math.fsum(pair[1] for pair in pairs)
    return math.fsum(pair[0] for pair in pairs) / denominator if denominator else None


def ratio_stderr(pairs: Sequence[Sequence[float]], clusters: Sequence[str]) -> float | None:
    """Returns the cluster-robust standard error of `ratio`, by linearisation."""
    if (centre := ratio(pairs)) is None:
        return None
    denominator = math.fsum(pair[1] for pair in pairs)
    influences = [(pair[0] - centre * pair[1]) / denominator for pair in pairs]
    return _stderr_from_influences(influences, clusters)


def leave_each_cluster_out(
    statistic: Statistic, observations: Sequence[Any], clusters: Sequence[str]
) -> NDArray[np.float64] | None:
    """Returns the statistic with each cluster left out in turn, or None if any is undefined.

    For a correlation on a large set that would take hours, so the values are approximated from its
    derivative: no single cluster moves the correlation much.
    """
    numbers = index_clusters(clusters)
    if (count := int(numbers.max(initial=0)) + 1) < 2:
        return None
    if statistic is ratio:  # subtracting a cluster's totals is much quicker than adding up the rest
        numerators, denominators = (
            sum_by_cluster(side, numbers) for side in zip(*observations, strict=True)
        )
        if np.count_nonzero(denominators) < 2:
            return None
        return np.asarray((numerators.sum() - numerators) / (denominators.sum() - denominators))
    if not isinstance(statistic, Correlation):
        subsets: Any = (list(compress(observations, numbers != i)) for i in range(count))
    elif count < _MIN_CLUSTERS_TO_APPROXIMATE or count * len(numbers) <= _MOST_EXACT_WORK:
        array = np.asarray(observations, dtype=float)
        subsets = (array[numbers != cluster] for cluster in range(count))
    elif (full_value := statistic(observations)) is None:
        return None
    else:
        influences = sum_by_cluster(statistic.influences(observations), numbers)
        return full_value - count / (count - 1) * influences
    estimates = list(map(statistic, subsets))
    return None if None in estimates else np.array(estimates)


def stderr_from_leave_one_out(estimates: Sequence[float]) -> float:
    """Returns the jackknife standard error, given the leave-one-out estimates."""
    centre = math.fsum(estimates) / len(estimates)
    return math.sqrt((1 - 1 / len(estimates)) * math.fsum((x - centre) ** 2 for x in estimates))


def jackknife_stderr(
    statistic: Statistic, observations: Sequence[Any], clusters: Sequence[str]
) -> float | None:
    """Returns the standard error of any statistic, by leaving out one cluster at a time."""
    estimates = leave_each_cluster_out(statistic, observations, clusters)
    return None if estimates is None else stderr_from_leave_one_out(estimates.tolist())


def _group_by_stratum(pairs: Sequence[tuple[float, str]]) -> dict[str, list[float]]:
    return map_reduce(pairs, lambda pair: pair[1], lambda pair: pair[0])


def sum_by_cluster(values: Numbers, clusters: Clusters) -> NDArray[np.float64]:
    return np.bincount(index_clusters(clusters), values).astype(float)


def _stderr_from_influences(influences: Numbers, clusters: Clusters) -> float | None:
    """Returns a cluster-robust standard error from each observation's influence on the estimate."""
    sums = sum_by_cluster(influences, clusters)
    if len(sums) < 2:
        return None
    return math.sqrt(len(sums) / (len(sums) - 1) * math.fsum((sums**2).tolist()))


@dataclass(frozen=True)
class Estimator:
    """How per-document observations become one number, and that number's error."""

    value: Statistic
    stderr: Callable[[Sequence[Any], Sequence[str]], float | None] | None = None
    bounds: tuple[float, float] = _UNBOUNDED


def jackknifed(statistic: Statistic, bounds: tuple[float, float] = _UNBOUNDED) -> Estimator:
    """Returns an estimator of the statistic, with a leave-one-cluster-out standard error."""
    return Estimator(statistic, partial(jackknife_stderr, statistic), bounds)


MEAN = Estimator(mean, mean_stderr)
MACRO_MEAN = Estimator(macro_mean, macro_stderr)
RATIO = Estimator(ratio, ratio_stderr)
SPEARMAN, KENDALL, PEARSON = (
    jackknifed(each, (-1.0, 1.0)) for each in (spearman, kendall, pearson)
)
COUNT = Estimator(sum)


def compute_cluster_deviations(
    estimator: Estimator, observations: Sequence[Any], clusters: Sequence[str]
) -> NDArray[np.float64]:
    """Returns a number for each cluster that is proportional to how far it pulls the estimate."""
    if estimator is MEAN:
        values = np.array(observations, dtype=float)
        return sum_by_cluster(values - values.mean(), clusters)
    estimates = leave_each_cluster_out(estimator.value, observations, clusters)
    return np.zeros(len(set(clusters))) if estimates is None else estimates.mean() - estimates
