"""Remove the raters' differences in harshness before they are held against each other.

Where a harsh rater's rating is low, the mean of the others is high. Pooled over all raters, that
would pass for disagreement, although each of them may rank the items alike.
"""

from collections.abc import Mapping

import numpy as np

from tellback.utils import stats

Ratings = dict[str, list[float]]  # of one item: by rater, a rating in each dimension
_LEAST_ITEMS, _LEAST_ERRORS = 10, 3  # an offset must stand on so many items and standard errors
_ROUNDS = 20  # where raters share only some items, their offsets depend on each other


def remove_harshness(ratings: Mapping[str, Ratings]) -> Mapping[str, Ratings]:
    """Subtracts the offset of each rater who clearly rates above or below the others."""
    cells = [(item, rater) for item, own in ratings.items() if len(own) > 1 for rater in own]
    if not cells:
        return ratings
    items, raters = (stats.numbered(names) for names in zip(*cells, strict=True))
    values = np.array([ratings[item][rater] for item, rater in cells])
    counts, sizes = np.bincount(raters), np.bincount(items)
    for column in values.T:
        offsets = np.zeros(len(counts))
        for _ in range(_ROUNDS):
            gaps = column - (np.bincount(items, column - offsets[raters]) / sizes)[items]
            means = np.bincount(raters, gaps) / counts
            errors = np.sqrt(np.bincount(raters, (gaps - means[raters]) ** 2)) / counts
            is_clear = (counts >= _LEAST_ITEMS) & (np.abs(means) > _LEAST_ERRORS * errors)
            offsets = np.where(is_clear, means, 0).round(6)
        column -= offsets[raters]
    levelled = {item: dict(own) for item, own in ratings.items()}
    for (item, rater), row in zip(cells, values.tolist(), strict=True):
        levelled[item][rater] = row
    return levelled
