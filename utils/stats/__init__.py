"""Estimates and their standard errors, for observations that come in clusters.

Questions about one image are not independent, so every error here takes the cluster as its unit.
A value that is undefined is None, never 0 or NaN.
"""

import math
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
_FEWEST_TO_APPROXIMATE, _MOST_EXACT_WORK = 50, 1_000_000  # clusters, and clusters × observations


def numbered(clusters: Clusters) -> NDArray[np.intp]:
    if isinstance(clusters, np.ndarray):
        return clusters
    numbers = {name: number for number, name in enumerate(dict.fromkeys(clusters))}
    return np.fromiter(map(numbers.__getitem__, clusters), np.intp, len(clusters))


def mean(values: Numbers) -> float | None:
    listed = values.tolist() if isinstance(values, np.ndarray) else values
    return math.fsum(listed) / len(listed) if listed else None


def mean_stderr(values: Numbers, clusters: Clusters) -> float | None:
    """The cluster-robust error: sqrt(G / (G − 1) · Σ_g (Σ_{i in g} (x_i − mean))²) / n."""
    if not len(array := np.asarray(values, dtype=float)):
        return None
    return _error_from_influences((array - (mean(array) or 0.0)) / len(array), clusters)


def pooled_stderr(values: Numbers, clusters: Clusters) -> float:
    """The mean's error if every cluster's true mean varies alike, so that the small clusters tell
    how far the large ones may be off. With clusters of one size it is `mean_stderr`."""
    sizes = np.bincount(numbers := numbered(clusters))
    means, count = totals(values, numbers) / sizes, len(values)
    within = (np.square(values).sum() - sizes @ means**2) / max(1, count - len(sizes))
    between = means.var(ddof=1) - within * (1 / sizes).mean()
    return math.sqrt(max(0.0, between * np.square(sizes / count).sum() + within / count))


def macro_mean(pairs: Sequence[tuple[float, str]]) -> float | None:
    """The mean of the strata's means, from (value, stratum) pairs."""
    return mean([math.fsum(values) / len(values) for values in _strata(pairs).values()])


def macro_stderr(pairs: Sequence[tuple[float, str]], clusters: Sequence[str]) -> float | None:
    """As `mean_stderr`, within fixed strata. Undefined if a stratum has only one cluster."""
    strata = _strata(pairs)
    seen = {(stratum, cluster) for (_, stratum), cluster in zip(pairs, clusters, strict=True)}
    sizes = {name: len(ones) for name, ones in _strata([(1, name) for name, _ in seen]).items()}
    if not strata or min(sizes.values()) < 2:
        return None
    centres = {name: math.fsum(values) / len(values) for name, values in strata.items()}
    influences = [
        (x - centres[name])
        / (len(strata) * len(strata[name]))
        * math.sqrt(sizes[name] / (sizes[name] - 1))
        for x, name in pairs
    ]
    return math.sqrt(math.fsum(total**2 for total in totals(influences, clusters)))


def ratio(pairs: Sequence[Sequence[float]]) -> float | None:
    """The sum of the numerators over the sum of the denominators."""
    below = math.fsum(pair[1] for pair in pairs)
    return math.fsum(pair[0] for pair in pairs) / below if below else None


def ratio_stderr(pairs: Sequence[Sequence[float]], clusters: Sequence[str]) -> float | None:
    if (centre := ratio(pairs)) is None:
        return None
    below = math.fsum(pair[1] for pair in pairs)
    return _error_from_influences(
        [(pair[0] - centre * pair[1]) / below for pair in pairs], clusters
    )


def without_each(
    statistic: Statistic, observations: Sequence[Any], clusters: Sequence[str]
) -> NDArray[np.float64] | None:
    """The statistic with each cluster left out in turn, if it is defined every time.

    On a large set that would take hours. No one cluster then moves a correlation much, so its
    derivative gives nearly the same values.
    """
    numbers = numbered(clusters)
    if (count := int(numbers.max(initial=0)) + 1) < 2:
        return None
    if statistic is ratio:  # subtracting a cluster's totals is much quicker than adding up the rest
        above, below = (totals(side, numbers) for side in zip(*observations, strict=True))
        if np.count_nonzero(below) < 2:
            return None
        return np.asarray((above.sum() - above) / (below.sum() - below))
    if not isinstance(statistic, Correlation):
        parts: Any = (list(compress(observations, numbers != at)) for at in range(count))
    elif count < _FEWEST_TO_APPROXIMATE or count * len(numbers) <= _MOST_EXACT_WORK:
        array = np.asarray(observations, dtype=float)
        parts = (array[numbers != at] for at in range(count))
    elif (whole := statistic(observations)) is None:
        return None
    else:
        return whole - count / (count - 1) * totals(statistic.influences(observations), numbers)
    estimates = list(map(statistic, parts))
    return None if None in estimates else np.array(estimates)


def jackknife_error(estimates: Sequence[float]) -> float:
    centre = math.fsum(estimates) / len(estimates)
    return math.sqrt((1 - 1 / len(estimates)) * math.fsum((x - centre) ** 2 for x in estimates))


def jackknife_stderr(
    statistic: Statistic, observations: Sequence[Any], clusters: Sequence[str]
) -> float | None:
    """The error of any statistic, by leaving out one cluster at a time."""
    estimates = without_each(statistic, observations, clusters)
    return None if estimates is None else jackknife_error(estimates.tolist())


def _strata(pairs: Sequence[tuple[float, str]]) -> dict[str, list[float]]:
    return map_reduce(pairs, lambda pair: pair[1], lambda pair: pair[0])


def totals(values: Numbers, clusters: Clusters) -> NDArray[np.float64]:
    return np.bincount(numbered(clusters), values).astype(float)


def _error_from_influences(influences: Numbers, clusters: Clusters) -> float | None:
    sums = totals(influences, clusters)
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
    return Estimator(statistic, partial(jackknife_stderr, statistic), bounds)


MEAN = Estimator(mean, mean_stderr)
MACRO_MEAN = Estimator(macro_mean, macro_stderr)
RATIO = Estimator(ratio, ratio_stderr)
SPEARMAN, KENDALL, PEARSON = (
    jackknifed(each, (-1.0, 1.0)) for each in (spearman, kendall, pearson)
)
COUNT = Estimator(sum)
