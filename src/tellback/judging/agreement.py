"""Agreement between a judge's scores and human scores, as metrics and as plain figures."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from math import fsum, isnan
from typing import TypedDict

import numpy as np

from tellback.tasks.metrics import Metric, Outcome
from tellback.utils import stats
from tellback.utils.stats.correlations import Floats

Rating = float | Sequence[float]  # an item's one score, or its score in each dimension
Pair = tuple[Rating, Rating]  # the judge's, and the people's
CORRELATIONS = {"spearman": stats.SPEARMAN, "kendall": stats.KENDALL, "pearson": stats.PEARSON}


@dataclass(frozen=True)
class Dimensions:
    """The rated dimensions. Without a composite, an overall figure is the mean over them."""

    names: Sequence[str]
    scale: tuple[float, float]
    largest_error: float
    composite: Callable[[Mapping[str, float]], float] | None = None
    weights: Sequence[float] | None = None  # of each dimension in the composite

    def combine(self, scores: Floats) -> list[Rating | None]:
        """Returns each row's overall rating, or None for a row with a missing score."""
        ratings: list[Rating | None] = []
        for row in scores.tolist():
            if isnan(sum(row)):
                ratings.append(None)
            elif self.composite:
                ratings.append(self.composite(dict(zip(self.names, row, strict=True))))
            else:
                ratings.append(to_rating(row))
        return ratings


def to_rating(row: Sequence[float]) -> Rating:
    """Returns the score itself if there is one dimension, and otherwise the whole row."""
    return row if len(row) > 1 else row[0]


def compute_errors(pair: Pair) -> tuple[float, float]:
    """Returns the absolute error and the bias (judge minus human), averaged over dimensions."""
    judged, human = pair
    if not (isinstance(judged, Sequence) or isinstance(human, Sequence)):
        return abs(judged - human), judged - human
    gaps = np.subtract(judged, human).tolist()
    return fsum(map(abs, gaps)) / len(gaps), fsum(gaps) / len(gaps)


def build_agreement_outcome(
    pair: Pair | None, suffix: str = "", *, with_errors: bool = True
) -> Outcome:
    """Builds an item's metric values. Its (judge, human) pair is under the key `spearman`."""
    outcome: Outcome = {f"spearman{suffix}": pair}
    if with_errors:
        mae, bias = compute_errors(pair) if pair else (None, None)
        outcome |= {f"mae{suffix}": mae, f"bias{suffix}": bias}
    return outcome


def build_agreement_metrics(
    suffix: str, correlations: Sequence[str], largest_error: float | None
) -> list[Metric]:
    """Builds the correlations, and also MAE and bias unless `largest_error` is None."""
    metrics = [
        Metric(n + suffix, CORRELATIONS[n], source=f"spearman{suffix}") for n in correlations
    ]
    if largest_error is None:
        return metrics
    return [
        *metrics,
        Metric(f"mae{suffix}", higher_is_better=False, bounds=(0, largest_error)),
        Metric(f"bias{suffix}", higher_is_better=None, bounds=(-largest_error, largest_error)),
    ]


class HumanAgreement(TypedDict):
    n: int
    spearman: float | None
    mae: float | None
    bias: float | None


def measure_agreement(
    judged: Sequence[Rating | None], human: Sequence[Rating], *, with_errors: bool = True
) -> HumanAgreement:
    """Returns Spearman, MAE and bias over the items that the judge has scored."""
    both = zip(judged, human, strict=True)
    pairs = [(score, rating) for score, rating in both if score is not None]
    gaps = list(map(compute_errors, pairs)) if with_errors else []
    return HumanAgreement(
        n=len(pairs),
        spearman=stats.spearman(np.array(pairs)),
        mae=stats.mean([gap[0] for gap in gaps]),
        bias=stats.mean([gap[1] for gap in gaps]),
    )
