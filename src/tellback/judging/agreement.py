"""How far a judge's scores agree with people's, as metrics and as plain figures."""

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
    """What people rated. Without a composite, an overall figure is the mean of the dimensions'."""

    names: Sequence[str]
    scale: tuple[float, float]
    largest_error: float
    composite: Callable[[Mapping[str, float]], float] | None = None
    weights: Sequence[float] | None = None  # of each dimension in the composite

    def overall(self, scores: Floats) -> list[Rating | None]:
        """What is set against the human rating, for each row that has its scores."""
        return [None if isnan(sum(row)) else self._overall(row) for row in scores.tolist()]

    def _overall(self, row: list[float]) -> Rating:
        if self.composite:
            return self.composite(dict(zip(self.names, row, strict=True)))
        return as_rating(row)


def as_rating(row: Sequence[float]) -> Rating:
    return row if len(row) > 1 else row[0]


def errors(pair: Pair) -> tuple[float, float]:
    """The absolute error, and the judge's score minus the human one."""
    judged, human = pair
    if not (isinstance(judged, Sequence) or isinstance(human, Sequence)):
        return abs(judged - human), judged - human
    gaps = np.subtract(judged, human).tolist()
    return fsum(map(abs, gaps)) / len(gaps), fsum(gaps) / len(gaps)


def agreement_outcome(pair: Pair | None, suffix: str = "", *, with_errors: bool = True) -> Outcome:
    """Every correlation reads the pair under `spearman`."""
    outcome: Outcome = {f"spearman{suffix}": pair}
    if with_errors:
        outcome[f"mae{suffix}"], outcome[f"bias{suffix}"] = errors(pair) if pair else (None, None)
    return outcome


def agreement_metrics(
    suffix: str, correlations: Sequence[str], largest_error: float | None
) -> list[Metric]:
    """`largest_error` is None where the judge has another scale than the people."""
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


def agreement(
    judged: Sequence[Rating | None], human: Sequence[Rating], *, with_errors: bool = True
) -> HumanAgreement:
    """Over the items that have a score."""
    pairs = [(ours, theirs) for ours, theirs in zip(judged, human, strict=True) if ours is not None]
    gaps = list(map(errors, pairs)) if with_errors else []
    return HumanAgreement(
        n=len(pairs),
        spearman=stats.spearman(np.array(pairs)),
        mae=stats.mean([gap[0] for gap in gaps]),
        bias=stats.mean([gap[1] for gap in gaps]),
    )
