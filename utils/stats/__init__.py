"""Estimates and their standard errors, for observations that come in clusters.

Questions about one image are not independent, so every error here takes the cluster as its unit.
A value that is undefined is None, never 0 or NaN.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from more_itertools import map_reduce
from numpy.typing import NDArray

Numbers = Sequence[float] | NDArray[np.float64]
Clusters = Sequence[str] | NDArray[np.intp]  # names, or numbers from 0 up with none left out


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


def spearman(pairs: Sequence[Sequence[float]]) -> float | None:
    """Rank correlation with average ranks for ties. Undefined when either side is constant."""
    first, second = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
    if len(set(first)) < 2 or len(set(second)) < 2:
        return None
    return round(float(np.corrcoef(_ranks(first), _ranks(second))[0, 1]), 12)


def _ranks(values: Sequence[float]) -> Any:
    """Average ranks. SciPy's function would spend most of a jackknife on checking its input."""
    _, level, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (np.cumsum(counts) - counts / 2)[level]


def without_each(
    statistic: Callable[[Sequence[Any]], float | None],
    observations: Sequence[Any],
    clusters: Sequence[str],
) -> dict[str, float] | None:
    """The statistic with each cluster left out in turn, if it is defined every time."""
    estimates = {}
    for left_out in dict.fromkeys(clusters):
        kept = [x for x, name in zip(observations, clusters, strict=True) if name != left_out]
        if not kept or (estimate := statistic(kept)) is None:
            return None
        estimates[left_out] = estimate
    return estimates or None


def jackknife_error(estimates: Sequence[float]) -> float:
    centre = math.fsum(estimates) / len(estimates)
    return math.sqrt((1 - 1 / len(estimates)) * math.fsum((x - centre) ** 2 for x in estimates))


def jackknife_stderr(
    statistic: Callable[[Sequence[Any]], float | None],
    observations: Sequence[Any],
    clusters: Sequence[str],
) -> float | None:
    """The error of any statistic, by leaving out one cluster at a time."""
    estimates = without_each(statistic, observations, clusters)
    return None if estimates is None else jackknife_error(list(estimates.values()))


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

    value: Callable[[Sequence[Any]], float | None]
    stderr: Callable[[Sequence[Any], Sequence[str]], float | None] | None = None
    bounds: tuple[float, float] = (-math.inf, math.inf)


def jackknifed(statistic: Callable[[Sequence[Any]], float | None]) -> Estimator:
    return Estimator(statistic, lambda xs, clusters: jackknife_stderr(statistic, xs, clusters))


MEAN = Estimator(mean, mean_stderr)
MACRO_MEAN = Estimator(macro_mean, macro_stderr)
RATIO = Estimator(ratio, ratio_stderr)
SPEARMAN = replace(jackknifed(spearman), bounds=(-1.0, 1.0))
COUNT = Estimator(sum)
