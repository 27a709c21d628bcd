"""Compares a calibrated judge with its controls on held-out items, with confidence intervals."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress
from math import isnan
from typing import Self

import numpy as np
from more_itertools import map_reduce

from tellback.judging.agreement import (
    HumanAgreement,
    Pair,
    Rating,
    compute_errors,
    measure_agreement,
)
from tellback.judging.records import ByLabel, Calibration, LeadOverControl, System
from tellback.judging.ridge import CONTROL, RAW, SYSTEM, JudgedItems, Mask, Predictions
from tellback.utils import stats
from tellback.utils.stats import intervals
from tellback.utils.stats.correlations import Floats

# Cross-validated fits turn a chance correlation of either sign into a lead, which makes two tests.
# In simulations, it takes three to keep such leads below 2.5%.
_CROSS_VALIDATED_TESTS = 3
_SPEARMAN_OR_ZERO = stats.Estimator(replace(stats.spearman, if_constant=0.0))


@dataclass(frozen=True)
class JudgedSet:
    """Judged items with their human scores."""

    items: JudgedItems
    human: Floats  # items × dimensions, with NaN for an unrated item
    human_overall: Sequence[Rating]  # a file may state a composite that its formula would not give
    cluster_unit: str  # what a cluster is, in the plural
    shares_scale: bool = True  # whether the raw scores are on the human scale
    categories: Sequence[str | None] | None = None

    def __getitem__(self, rows: Mask) -> Self:
        return replace(
            self,
            items=self.items[rows],
            human=self.human[rows],
            human_overall=list(compress(self.human_overall, rows)),
            categories=list(compress(self.categories, rows)) if self.categories else None,
        )

    @property
    def is_rated(self) -> Mask:
        """A mask of the items that have human scores."""
        return ~np.isnan(self.human[:, 0])


@dataclass(frozen=True)
class Evaluation:
    """Every system's predictions for held-out items, against the human scores."""

    data: JudgedSet
    predicted: Predictions
    is_cross_validated: bool = False

    @cached_property
    def overall_scores(self) -> dict[str, list[Rating | None]]:
        """Each system's predicted rating of every item, with the dimensions combined."""
        combine = self.data.items.dimensions.combine
        return {system: combine(scores) for system, scores in self.predicted.items()}

    def pair_with_human(self, system: str) -> list[Pair | None]:
        """Returns each item's predicted and human overall score, or None without a prediction."""
        pairs = zip(self.overall_scores[system], self.data.human_overall, strict=True)
        return [None if judged is None else (judged, human) for judged, human in pairs]

    def _list_pairs_and_clusters(self, system: str) -> tuple[list[Pair], list[str]]:
        """Returns the score pairs and the clusters of the items that a system has predicted."""
        pairs = self.pair_with_human(system)
        return list(filter(None, pairs)), list(compress(self.data.items.clusters, pairs))

    def _measure_agreement(
        self, system: str, judged: Sequence[Rating | None], human: Sequence[Rating]
    ) -> HumanAgreement:
        """Returns Spearman, MAE and bias, but only Spearman for raw scores on another scale."""
        return measure_agreement(judged, human, with_errors=system != RAW or self.data.shares_scale)

    def measure_system(self, system: str) -> System:
        """Returns a system's agreement with the human scores, overall and by dimension."""
        data, dimensions = self.data, self.data.items.dimensions
        overall = self._measure_agreement(system, self.overall_scores[system], data.human_overall)
        pairs, clusters = self._list_pairs_and_clusters(system)
        mae_ci95 = None
        if overall["mae"] is not None:
            errors, bounds = _list_absolute_errors(pairs), (0, dimensions.largest_error)
            mae_ci95 = intervals.estimate_with_interval(stats.MEAN, errors, clusters, bounds).ci95
        by_dimension = {}
        for at, name in enumerate(dimensions.names):
            judged = [None if isnan(x) else x for x in self.predicted[system][:, at].tolist()]
            by_dimension[name] = self._measure_agreement(system, judged, data.human[:, at].tolist())
        return System(
            n=overall["n"],
            spearman=overall["spearman"],
            mae=overall["mae"],
            bias=overall["bias"],
            spearman_ci95=intervals.estimate_with_interval(
                stats.SPEARMAN, pairs, clusters, (-1, 1)
            ).ci95,
            mae_ci95=mae_ci95,
            dimensions=by_dimension,
        )

    def measure_by_label(self, labels: Sequence[str | None]) -> ByLabel:
        """Returns each system's agreement on the items of each label, given one label per item."""
        rows = map_reduce(range(len(labels)), labels.__getitem__)
        by_label: ByLabel = {}
        for label in sorted(filter(None, rows)):
            human = [self.data.human_overall[row] for row in rows[label]]
            by_label[label] = {
                system: self._measure_agreement(system, [judged[row] for row in rows[label]], human)
                for system, judged in self.overall_scores.items()
            }
        return by_label

    def compare_with_control(self) -> LeadOverControl:
        """Returns the calibrated system minus the control. A constant's Spearman counts as 0."""
        control, clusters = self._list_pairs_and_clusters(CONTROL)
        system, _ = self._list_pairs_and_clusters(SYSTEM)
        errors = zip(_list_absolute_errors(control), _list_absolute_errors(system), strict=True)
        largest_error = self.data.items.dimensions.largest_error
        mae = intervals.compute_paired_difference(stats.MEAN, list(errors), clusters, largest_error)
        tests = _CROSS_VALIDATED_TESTS if self.is_cross_validated else 1
        pairs = list(zip(control, system, strict=True))
        lead = intervals.compute_paired_difference(_SPEARMAN_OR_ZERO, pairs, clusters, 2, tests)
        # By chance a control can rank worse than a constant, and beating that shows nothing.
        is_better = lead.is_significant and (lead.value or 0) > 0
        if is_better and (stats.spearman(control) or 0) < 0:
            is_better = (self.measure_system(SYSTEM)["spearman_ci95"] or [0])[0] > 0
        return LeadOverControl(
            spearman=lead.value,
            spearman_ci95=lead.ci95,
            mae=mae.value,
            mae_ci95=mae.ci95,
            p=lead.p,
            better=is_better,
        )

    def write_verdict(
        self, difference: LeadOverControl, covariate: str, judges: Sequence[str]
    ) -> str:
        """Returns the sentence that says whether the calibrated judge beats the control."""
        lead, bounds = difference["spearman"], difference["spearman_ci95"]
        outcome = "is better than" if difference["better"] else "is not clearly better than"
        evidence = f"too few {self.data.cluster_unit} for an interval"
        if bounds:
            evidence = f"95% interval {bounds[0]:+.3f} to {bounds[1]:+.3f}"
        return (
            f"The calibrated judge {' with '.join(judges)} {outcome} the control (Spearman "
            f"{lead:+.3f} against the {covariate or 'mean rating'} alone, {evidence})."
        )

    def add_to_summary(self, summary: Calibration, judges: Sequence[str]) -> None:
        """Adds every figure that needs the human scores, and the verdict."""
        for system, figures in summary["systems"].items():
            figures.update(self.measure_system(system))
        summary["difference"] = self.compare_with_control()
        summary["verdict"] = self.write_verdict(summary["difference"], summary["covariate"], judges)
        summary["within"] = self.measure_by_label(self.data.items.levels.tolist())
        if self.data.categories:
            summary["categories"] = self.measure_by_label(self.data.categories)


def _list_absolute_errors(pairs: Sequence[Pair]) -> list[float]:
    return [compute_errors(pair)[0] for pair in pairs]
