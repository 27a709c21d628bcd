"""A calibrated judge beside its controls, with the uncertainty that a small split leaves."""

from collections.abc import Mapping, Sequence

import numpy as np
from more_itertools import map_reduce

from tellback.tasks.crai.calibration.calibrator import CONTROL, SYSTEM, Item
from tellback.tasks.crai.calibration.records import Agreement, ByLabel, Difference, System
from tellback.tasks.crai.scoring import DIMENSIONS, Scores, composite
from tellback.utils import resampling, stats
from tellback.utils.resampling import Floats


def as_scores(row: Floats) -> Scores:
    # Rounded so that a constant stays one, whatever noise the solver left in it.
    return dict(zip(DIMENSIONS, row.round(10).tolist(), strict=True))


def composites(predicted: Floats) -> Floats:
    return np.array([composite(as_scores(row)) for row in predicted])


def agreement(predicted: Floats, gold: Floats) -> Agreement:
    """Over the items that have a prediction."""
    pairs = [(float(p), float(g)) for p, g in zip(predicted, gold, strict=True) if not np.isnan(p)]
    return {
        "n": len(pairs),
        "spearman": stats.spearman(pairs),
        "mae": stats.mean([abs(p - g) for p, g in pairs]),
        "bias": stats.mean([p - g for p, g in pairs]),
    }


class Evaluation:
    """Every system's predictions for one split, against its human scores."""

    def __init__(
        self, items: Sequence[Item], predicted: Mapping[str, Floats], gold: Sequence[Scores]
    ) -> None:
        self.items, self.predicted, self.gold = items, predicted, gold
        self.composites = {name: composites(scores) for name, scores in predicted.items()}
        self.human = np.array([scores["composite"] for scores in gold])
        self.photos = len({item.photo for item in items})
        self._weights = resampling.cluster_weights([item.photo for item in items])

    def system(self, name: str) -> System:
        overall, resampled = agreement(self.composites[name], self.human), self._resampled(name)
        by_dimension = {
            dimension: agreement(column.round(10), np.array([g[dimension] for g in self.gold]))
            for dimension, column in zip(DIMENSIONS, self.predicted[name].T, strict=True)
        }
        return System(
            n=overall["n"],
            spearman=overall["spearman"],
            mae=overall["mae"],
            bias=overall["bias"],
            spearman_ci95=resampling.interval(resampled["spearman"], self.photos),
            mae_ci95=resampling.interval(resampled["mae"], self.photos),
            dimensions=by_dimension,
        )

    def by_label(self, labels: Sequence[str | None]) -> ByLabel:
        """For each label, each system's agreement on the items that carry it."""
        parts = map_reduce(range(len(labels)), labels.__getitem__)
        return {
            label: {
                n: agreement(x[parts[label]], self.human[parts[label]])
                for n, x in self.composites.items()
            }
            for label in sorted(filter(None, parts))
        }

    def against_control(self) -> Difference:
        """System minus control, on the same resamples. A constant ranks nothing, so counts as 0."""
        system, control = (agreement(self.composites[n], self.human) for n in (SYSTEM, CONTROL))
        first, second = self._resampled(SYSTEM), self._resampled(CONTROL)
        gaps = {key: np.nan_to_num(first[key]) - np.nan_to_num(second[key]) for key in first}
        lead = resampling.interval(gaps["spearman"], self.photos)
        return Difference(
            spearman=(system["spearman"] or 0.0) - (control["spearman"] or 0.0),
            spearman_ci95=lead,
            mae=(system["mae"] or 0.0) - (control["mae"] or 0.0),
            mae_ci95=resampling.interval(gaps["mae"], self.photos),
            better=lead is not None and lead[0] > 0,
        )

    def _resampled(self, name: str) -> dict[str, Floats]:
        present = ~np.isnan(self.composites[name])
        predicted, human = self.composites[name][present], self.human[present]
        weights = self._weights[:, present]
        return {
            "spearman": resampling.weighted_spearman(predicted, human, weights),
            "mae": resampling.weighted_mean(np.abs(predicted - human), weights),
        }


def verdict(difference: Difference, covariate: str) -> str:
    lead, bounds = difference["spearman"], difference["spearman_ci95"]
    outcome = "is better than" if difference["better"] else "is not better than"
    evidence = (
        f"95% interval {bounds[0]:+.3f} to {bounds[1]:+.3f}"
        if bounds
        else "too few reference images for an interval"
    )
    return (
        f"On this evidence the calibrated judge {outcome} the control, which knows only the "
        f"{covariate}: the difference in Spearman is {lead:+.3f} ({evidence})."
    )
