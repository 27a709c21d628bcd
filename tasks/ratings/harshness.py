"""Removes each rater's constant bias before the raters are compared with each other.

Where a harsh rater's rating is low, the mean of the others is high. Pooled over all raters, that
would pass for disagreement, although each of them may rank the items alike.
"""

from collections.abc import Mapping

import numpy as np

from tellback.utils import stats

Ratings = dict[str, list[float]]  # of one item: by rater, a rating in each dimension
_MIN_ITEMS, _MIN_STANDARD_ERRORS = 10, 3  # for an offset to be removed
_ROUNDS = 20  # where raters share only some items, their offsets depend on each other


def remove_harshness(ratings: Mapping[str, Ratings]) -> Mapping[str, Ratings]:
    """Subtracts the offset of each rater who clearly rates above or below the others."""
    cells = [(item, rater) for item in ratings if len(ratings[item]) > 1 for rater in ratings[item]]
    if not cells:
        return ratings
    items, raters = (stats.index_clusters(names) for names in zip(*cells, strict=True))
    values = np.array([ratings[item][rater] for item, rater in cells])
    counts, sizes = np.bincount(raters), np.bincount(items)
    for column in values.T:
        offsets = np.zeros(len(counts))
        for _ in range(_ROUNDS):
            gaps = column - (np.bincount(items, column - offsets[raters]) / sizes)[items]
            means = np.bincount(raters, gaps) / counts
            errors = np.sqrt(np.bincount(raters, (gaps - means[raters]) ** 2)) / counts
            is_clear = (counts >= _MIN_ITEMS) & (np.abs(means) > _MIN_STANDARD_ERRORS * errors)
            offsets = np.where(is_clear, means, 0).round(6)
        column -= offsets[raters]
    debiased = {item: dict(by_rater) for item, by_rater in ratings.items()}
    for (item, rater), row in zip(cells, values.tolist(), strict=True):
        debiased[item][rater] = row
    return debiased
