"""The cluster bootstrap. A resample is a row of weights: how often each item was drawn."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

RESAMPLES = 2000
FEWEST_CLUSTERS = 5  # below this there is no interval at all
TRUSTED_CLUSTERS = 20


def cluster_weights(clusters: Sequence[str], seed: int = 0) -> Floats:
    """Draw whole clusters with replacement. The draws do not depend on the items' order."""
    names, membership = np.unique(np.array(clusters), return_inverse=True)
    equal = np.full(len(names), 1 / len(names))
    draws = np.random.default_rng(seed).multinomial(len(names), equal, size=RESAMPLES)
    return draws[:, membership].astype(np.float64)


def weighted_mean(values: Floats, weights: Floats) -> Floats:
    with np.errstate(invalid="ignore"):
        return np.asarray(weights @ values / weights.sum(axis=1))


def weighted_spearman(first: Floats, second: Floats, weights: Floats) -> Floats:
    """Spearman's correlation in every resample at once; NaN where a side is constant."""
    a, b = _centred_ranks(first, weights), _centred_ranks(second, weights)
    spread = np.sqrt((weights * a * a).sum(axis=1) * (weights * b * b).sum(axis=1))
    with np.errstate(invalid="ignore"):
        return np.asarray((weights * a * b).sum(axis=1) / spread)


def _centred_ranks(values: Floats, weights: Floats) -> Floats:
    levels, level_of = np.unique(values, return_inverse=True)
    tied = np.zeros((len(weights), len(levels)))
    np.add.at(tied.T, level_of, weights.T)
    ranks = np.cumsum(tied, axis=1) - tied / 2 - weights.sum(axis=1, keepdims=True) / 2
    return np.asarray(ranks[:, level_of])


def interval(resampled: Floats, clusters: int) -> list[float] | None:
    """A 95% percentile interval, widened as Student's t is, since with few clusters the plain
    one is too narrow. None if there are too few, or if the statistic is often undefined."""
    from scipy import stats

    defined = resampled[~np.isnan(resampled)]
    if clusters < FEWEST_CLUSTERS or len(defined) < 0.9 * len(resampled):
        return None
    tail = stats.norm.cdf(stats.t.ppf(0.025, clusters - 1) * np.sqrt(clusters / (clusters - 1)))
    return [float(bound) for bound in np.quantile(defined, [tail, 1 - tail])]


def few_clusters_note(clusters: int, what: str) -> list[str]:
    if clusters >= TRUSTED_CLUSTERS:
        return []
    return [
        f"{clusters} {what} are too few for an interval to be trusted (it takes about "
        f"{TRUSTED_CLUSTERS}; below {FEWEST_CLUSTERS} none is given)."
    ]
