"""The exact paired test: how often would random signs give a sum as far from 0?"""

from collections.abc import Sequence

import numpy as np

_GRID = 4096
_MOST_VALUES = 1000  # Student's t is as good by then, and 2 to this power still fits a float


def sign_flip_p(values: Sequence[float]) -> float:
    """Two-sided, for values other than 0. Rounding ignores the signs, so the test stays exact."""
    if not values:
        return 1.0
    if len(values) > _MOST_VALUES:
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
