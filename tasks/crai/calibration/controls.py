"""A calibrated judge beside its controls, with the uncertainty that a small split leaves."""

from collections.abc import Mapping, Sequence

import numpy as np
from more_itertools import map_reduce

from tellback.tasks.crai.calibration.calibrator import CONTROL, SYSTEM, Floats, JudgedItem
from tellback.tasks.crai.calibration.records import ByLabel, HumanAgreement, LeadOverControl, System
from tellback.tasks.crai.scoring import DIMENSIONS, LARGEST_ERROR, Scores, composite
from tellback.utils import stats
from tellback.utils.stats import intervals

Pair = tuple[float, float]  # a predicted composite, and the human one


def as_scores(row: Floats) -> Scores:
    # Rounded so that a constant stays one, whatever noise the solver left in it.
    return dict(zip(DIMENSIONS, row.round(10).tolist(), strict=True))


def composites(predicted: Floats) -> Floats:
    return np.array([composite(as_scores(row)) for row in predicted])


def agreement(predicted: Floats, gold: Floats) -> HumanAgreement:
    """Measures agreement with the human scores, over the items that have a prediction."""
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
        self, items: Sequence[JudgedItem], predicted: Mapping[str, Floats], gold: Sequence[Scores]
    ) -> None:
        self.items, self.predicted, self.gold = items, predicted, gold
        self.composites = {name: composites(scores) for name, scores in predicted.items()}
        self.human = np.array([scores["composite"] for scores in gold])
        self.photos = len({item.photo for item in items})

    def system(self, name: str) -> System:
        overall, (pairs, photos) = agreement(self.composites[name], self.human), self._pairs(name)
        by_dimension = {
            dimension: agreement(column.round(10), np.array([g[dimension] for g in self.gold]))
            for dimension, column in zip(DIMENSIONS, self.predicted[name].T, strict=True)
        }
        return System(
            n=overall["n"],
            spearman=overall["spearman"],
            mae=overall["mae"],
            bias=overall["bias"],
            spearman_ci95=intervals.estimate(stats.SPEARMAN, pairs, photos, (-1, 1)).ci95,
            mae_ci95=intervals.estimate(
                stats.MEAN, _errors(pairs), photos, (0, LARGEST_ERROR)
            ).ci95,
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

    def against_control(self) -> LeadOverControl:
        """System minus control. Both predict every item."""
        (control, photos), (system, _) = self._pairs(CONTROL), self._pairs(SYSTEM)
        errors = list(zip(_errors(control), _errors(system), strict=True))
        mae = intervals.difference(stats.MEAN, errors, photos, LARGEST_ERROR)
        lead = lead_over_control(control, system, photos)
        return LeadOverControl(
            spearman=lead.value,
            spearman_ci95=lead.ci95,
            mae=mae.value,
            mae_ci95=mae.ci95,
            p=lead.p,
            better=is_better(lead),
        )

    def _pairs(self, name: str) -> tuple[list[Pair], list[str]]:
        """Each prediction with its human score, and their reference images."""
        present = np.flatnonzero(~np.isnan(self.composites[name])).tolist()
        pairs = [(float(self.composites[name][i]), float(self.human[i])) for i in present]
        return pairs, [self.items[i].photo for i in present]


def _errors(pairs: Sequence[Pair]) -> list[float]:
    return [abs(predicted - human) for predicted, human in pairs]


def lead_over_control(
    control: Sequence[Pair], system: Sequence[Pair], photos: Sequence[str]
) -> intervals.Difference:
    """Returns the lead in Spearman correlation. A constant prediction counts as 0."""
    ranking = stats.Estimator(lambda pairs: stats.spearman(pairs) or 0.0)
    return intervals.difference(ranking, list(zip(control, system, strict=True)), photos, 2)


def is_better(lead: intervals.Difference) -> bool:
    return lead.is_clear and (lead.value or 0) > 0


def verdict(difference: LeadOverControl, covariate: str, judges: Sequence[str]) -> str:
    lead, bounds = difference["spearman"], difference["spearman_ci95"]
    outcome = "is better than" if difference["better"] else "is not better than"
    evidence = (
        f"95% interval {bounds[0]:+.3f} to {bounds[1]:+.3f}"
        if bounds
        else "too few reference images for an interval"
    )
    named = " with ".join(judges)
    return (
        f"On this evidence the calibrated judge {named} {outcome} the control, which knows only "
        f"the {covariate}: the difference in Spearman is {lead:+.3f} ({evidence})."
    )
