"""Pearson, Spearman and Kendall correlations, and each observation's influence on them.

An observation is a pair of numbers. It may also be a pair of lists with a number for each of
several dimensions, and then the result is the mean of the dimensions' correlations.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.float64]
Ints = NDArray[np.intp]


@dataclass(frozen=True)
class Correlation:
    of_columns: Callable[[Floats, Floats], float]
    influences_of_columns: Callable[[Floats, Floats], Floats]
    if_constant: float | None = None  # its value when either side is constant

    def __call__(self, pairs: ArrayLike) -> float | None:
        """Returns the pairs' correlation, averaged over dimensions, or None if undefined."""
        values = [
            self.of_columns(*both) if _is_neither_constant(both) else self.if_constant
            for both in _split_into_columns(pairs)
        ]
        return None if None in values else round(float(np.mean(np.array(values))), 12)

    def influences(self, pairs: ArrayLike) -> Floats:
        """Returns the correlation's derivative with respect to each observation's weight."""
        each = [
            self.influences_of_columns(*both)
            if _is_neither_constant(both)
            else np.zeros_like(both[0])
            for both in _split_into_columns(pairs)
        ]
        return np.asarray(np.mean(each, axis=0))


def _split_into_columns(pairs: ArrayLike) -> Floats:
    """Reshapes pairs to dimensions × the two sides × observations."""
    array = np.asarray(pairs, dtype=float)
    return np.ascontiguousarray(array.reshape(len(array), 2, -1 if array.size else 1).T)


def _is_neither_constant(sides: Floats) -> bool:
    """Returns whether both variables vary, so that their correlation is defined."""
    return bool(sides.size and np.ptp(sides, axis=1).all())


def _pearson(x: Floats, y: Floats) -> float:
    return float(np.corrcoef(x, y)[0, 1])


def _pearson_influences(x: Floats, y: Floats) -> Floats:
    """Returns the derivative of Pearson's r with respect to each observation's weight."""
    x, y = ((side - side.mean()) / side.std() for side in (x, y))
    return np.asarray((x * y - (x * y).mean() * (x**2 + y**2) / 2) / len(x))


def _dense_ranks(values: Floats) -> Ints:
    """Returns each value's index among the sorted distinct values."""
    return np.unique(values, return_inverse=True)[1]


def _weight_below_minus_above(levels: Ints, weights: Floats | None = None) -> Floats:
    """Returns, for each observation, the weight of the lower ones minus that of the higher ones.

    Without weights this is twice the centred rank, with average ranks for ties.
    """
    totals = np.bincount(levels, weights).astype(float)
    return np.asarray((2 * np.cumsum(totals) - totals - totals.sum())[levels])


def _spearman(x: Floats, y: Floats) -> float:
    return _pearson(
        _weight_below_minus_above(_dense_ranks(x)), _weight_below_minus_above(_dense_ranks(y))
    )


def _spearman_influences(x: Floats, y: Floats) -> Floats:
    """Returns each observation's influence on Spearman's rho, also through the others' ranks."""
    x_levels, y_levels = _dense_ranks(x), _dense_ranks(y)
    x, y = _weight_below_minus_above(x_levels), _weight_below_minus_above(y_levels)
    both = x * y - _weight_below_minus_above(x_levels, y) - _weight_below_minus_above(y_levels, x)
    spreads = sum(
        (ranks**2 - 2 * _weight_below_minus_above(levels, ranks)) / (ranks @ ranks)
        for levels, ranks in ((x_levels, x), (y_levels, y))
    )
    return np.asarray((both - (x @ y) * spreads / 2) / np.sqrt((x @ x) * (y @ y)))


def _kendall(x: Floats, y: Floats) -> float:
    from scipy.stats import kendalltau

    return float(kendalltau(x, y, variant="b", method="asymptotic" if len(x) > 2 else "auto")[0])


def _kendall_influences(x: Floats, y: Floats) -> Floats:
    """Returns the derivative of Kendall's tau-b with respect to each observation's weight."""
    levels = sorted((_dense_ranks(x), _dense_ranks(y)), key=np.max)
    net = _concordant_minus_discordant(*levels)
    first, second = ((len(x) - np.bincount(side)[side]).astype(float) for side in levels)  # untied
    spreads = first / first.sum() + second / second.sum()
    return np.asarray((2 * net - net.sum() * spreads) / np.sqrt(first.sum() * second.sum()))


def _concordant_minus_discordant(x: Ints, y: Ints) -> Floats:
    """Returns each observation's number of concordant pairs minus its discordant pairs."""
    net, width = np.zeros(len(x)), int(y.max()) + 1
    for bit in range(int(x.max()).bit_length()):  # a pair counts at the highest bit where x differs
        halves = x >> bit
        keys, other = np.sort(halves * width + y), (halves ^ 1) * width
        start, lower, upper, end = (
            np.searchsorted(keys, other + offset) for offset in (0, y, y + 1, width)
        )
        net += np.where(halves & 1, 1, -1) * ((lower - start) - (end - upper))
    return net


spearman = Correlation(_spearman, _spearman_influences)
kendall = Correlation(_kendall, _kendall_influences)
pearson = Correlation(_pearson, _pearson_influences)
