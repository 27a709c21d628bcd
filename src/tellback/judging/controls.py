"""A calibrated judge beside its controls, with the uncertainty that a small split leaves."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from more_itertools import map_reduce

from tellback.judging.agreement import HumanAgreement, Pair, Rating, agreement, errors
from tellback.judging.calibrator import Calibrator
from tellback.judging.records import (
    ByLabel,
    Calibration,
    LeadOverControl,
    System,
)
from tellback.judging.ridge import CONTROL, RAW, SYSTEM, JudgedItems, Predictions
from tellback.results.notes import Note, NoteKind, add_notes
from tellback.utils import stats
from tellback.utils.stats import intervals
from tellback.utils.stats.correlations import Floats

_FROM_COVARIATE = NoteKind(
    "from_covariate_alone",
    "{count} item(s) had an unparsed reply, are predicted from their {covariate} alone, and are "
    "left out of raw[: {every}].",
)
_FROM_THE_MEAN = NoteKind(
    "from_the_mean",
    "{count} item(s) have no score, get the mean human rating, and are left out of raw[: {ids}].",
)
_UNSEEN_LEVELS = NoteKind(
    "unseen_levels", "Train lacks the {covariate} {ids}, which therefore has no effect."
)
# Cross-validated fits turn a chance correlation of either sign into a lead, which makes two tests.
# In simulations, it takes three to keep such leads below 2.5%.
_CROSS_VALIDATED_TESTS = 3
_RANKING = stats.Estimator(replace(stats.spearman, if_constant=0.0))


@dataclass(frozen=True)
class Evaluation:
    """Every system's predictions for some held-out items, against their human scores."""

    items: JudgedItems
    predicted: Predictions
    by_dimension: Floats  # the human scores
    human: Sequence[Rating]  # overall; a file may state a composite that its formula would not give
    clusters_are: str
    raw_is_on_the_scale: bool = True
    is_cross_validated: bool = False

    @cached_property
    def overall(self) -> dict[str, list[Rating | None]]:
        return {name: self.items.dimensions.overall(x) for name, x in self.predicted.items()}

    def pairs(self, name: str) -> list[Pair | None]:
        both = zip(self.overall[name], self.human, strict=True)
        return [None if ours is None else (ours, theirs) for ours, theirs in both]

    def _scored(self, name: str) -> tuple[list[Pair], list[str]]:
        """The pairs of the items that have a prediction, and their clusters."""
        both = [(p, c) for p, c in zip(self.pairs(name), self.items.clusters, strict=True) if p]
        return [pair for pair, _ in both], [cluster for _, cluster in both]

    def _agreement(
        self, name: str, judged: Sequence[Rating | None], human: Sequence[Rating]
    ) -> HumanAgreement:
        return agreement(judged, human, with_errors=name != RAW or self.raw_is_on_the_scale)

    def system(self, name: str) -> System:
        overall, dimensions = (
            self._agreement(name, self.overall[name], self.human),
            self.items.dimensions,
        )
        (pairs, clusters), bounds = self._scored(name), (0, dimensions.largest_error)
        columns = zip(dimensions.names, self.predicted[name].T, self.by_dimension.T, strict=True)
        return System(
            n=overall["n"],
            spearman=overall["spearman"],
            mae=overall["mae"],
            bias=overall["bias"],
            spearman_ci95=intervals.estimate(stats.SPEARMAN, pairs, clusters, (-1, 1)).ci95,
            mae_ci95=None
            if overall["mae"] is None
            else intervals.estimate(stats.MEAN, _errors(pairs), clusters, bounds).ci95,
            dimensions={
                dimension: self._agreement(
                    name, [x if x == x else None for x in ours.tolist()], theirs.tolist()
                )
                for dimension, ours, theirs in columns
            },
        )

    def by_label(self, labels: Sequence[str | None]) -> ByLabel:
        """For each label, each system's agreement on the items that carry it."""
        parts = map_reduce(range(len(labels)), labels.__getitem__)
        return {
            label: {
                name: self._agreement(
                    name,
                    [judged[at] for at in parts[label]],
                    [self.human[at] for at in parts[label]],
                )
                for name, judged in self.overall.items()
            }
            for label in sorted(filter(None, parts))
        }

    def against_control(self) -> LeadOverControl:
        """System minus control. Both predict every item, and a constant's Spearman counts as 0."""
        (control, clusters), (system, _) = self._scored(CONTROL), self._scored(SYSTEM)
        both = list(zip(_errors(control), _errors(system), strict=True))
        mae = intervals.difference(stats.MEAN, both, clusters, self.items.dimensions.largest_error)
        tests = _CROSS_VALIDATED_TESTS if self.is_cross_validated else 1
        pairs = list(zip(control, system, strict=True))
        lead = intervals.difference(_RANKING, pairs, clusters, 2, tests)
        # By chance a control can rank worse than a constant, and beating that shows nothing.
        is_better = lead.is_clear and (lead.value or 0) > 0
        if is_better and (stats.spearman(control) or 0) < 0:
            is_better = (self.system(SYSTEM)["spearman_ci95"] or [0])[0] > 0
        return LeadOverControl(
            spearman=lead.value,
            spearman_ci95=lead.ci95,
            mae=mae.value,
            mae_ci95=mae.ci95,
            p=lead.p,
            better=is_better,
        )

    def verdict(self, difference: LeadOverControl, covariate: str, judges: Sequence[str]) -> str:
        lead, bounds = difference["spearman"], difference["spearman_ci95"]
        outcome = "is better than" if difference["better"] else "is not better than"
        evidence = (
            f"95% interval {bounds[0]:+.3f} to {bounds[1]:+.3f}"
            if bounds
            else f"too few {self.clusters_are} for an interval"
        )
        is_open = not difference["better"] and (lead or 0) > 0
        doubt = f" With more {self.clusters_are}, that lead might prove real." * is_open
        return (
            f"On this evidence the calibrated judge {' with '.join(judges)} {outcome} the control, "
            f"which knows only the {covariate or 'mean rating'}: the difference in Spearman is "
            f"{lead:+.3f} ({evidence}).{doubt}"
        )

    def add_to(self, result: Calibration, judges: Sequence[str]) -> None:
        for name, figures in result["systems"].items():
            figures.update(self.system(name))
        result["difference"] = self.against_control()
        result["verdict"] = self.verdict(result["difference"], result["covariate"], judges)
        result["within"] = self.by_label(self.items.levels.tolist())


def _errors(pairs: Sequence[Pair]) -> list[float]:
    return [errors(pair)[0] for pair in pairs]


def summary_of(
    fitted: Calibrator, items: JudgedItems, benchmark: str, split: str, notes: Sequence[Note]
) -> Calibration:
    """What can be said of these items' predictions without their human scores."""
    alone, covariate = items.ids[~items.is_parsed].tolist(), fitted.covariate
    result = Calibration(
        title=f"{benchmark} calibration · {split} · n = {len(items)}",
        split=split,
        n=len(items),
        covariate=covariate,
        systems={
            name: System(
                spearman=None,
                mae=None,
                alpha=fitted.systems[name].alpha if name != RAW else None,
                cv=fitted.cross_validation.get(name, {}),
            )
            for name in [RAW, *fitted.systems]
        },
        verdict="This split has no gold, so it cannot tell whether the judge beats the control.",
        from_covariate_alone=alone,
        unseen_levels=sorted(set(items.known_levels) - set(fitted.levels)),
        tables=[],
        notes=[],
        typed_notes=[],
        files={},
    )
    add_notes(result, notes)
    if alone:
        kind = _FROM_COVARIATE if covariate else _FROM_THE_MEAN
        add_notes(result, [kind(alone, covariate=covariate, every=", ".join(alone))])
    if unseen := result["unseen_levels"]:
        add_notes(result, [_UNSEEN_LEVELS(unseen, covariate=covariate)])
    return result
