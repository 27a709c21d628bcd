"""The calibration workflow: fit a calibrator, apply it, and compare the result with the controls.

A benchmark supplies a `JudgedSet`, a subclass of `Calibrator` and the labels for its output.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from tellback.judging.agreement import measure_agreement
from tellback.judging.calibrator import Calibrator, Judge
from tellback.judging.controls import Evaluation, JudgedSet
from tellback.judging.records import Calibration, System, build_tables, get_system_labels
from tellback.judging.ridge import CONTROL, RAW, SYSTEM, Mask, Predictions, Ridge, predict_all
from tellback.results.notes import Note, NoteKind, add_notes, parse_notes
from tellback.results.observed import Observed
from tellback.tasks.benchmark import Findings
from tellback.utils.errors import InputError

C = TypeVar("C", bound=Calibrator)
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


@dataclass(frozen=True, kw_only=True)
class Labels:
    """The benchmark's own words in a calibration's summary."""

    benchmark: str
    split: str
    judges: Sequence[str]
    unscored_verdict: str  # the verdict if no item is held out
    table_title: str | None  # None leaves out the tables
    format_dimension: Callable[[str], str] = str


def fit_calibrator(
    kind: type[C],
    train: JudgedSet,
    judges: Sequence[Judge],
    covariate: str,
    alpha: float | None,
    **format_fields: object,
) -> C:
    """Fits ridge regressions from judge scores to human ratings, and baselines, as a `kind`."""
    items = train.items
    if (count := len(set(items.clusters[items.is_parsed]))) < kind.min_clusters:
        raise InputError(
            f"{judges[0].source}: has parsed scores for {count} {train.cluster_unit}, and a fit "
            f"needs {kind.min_clusters}. {kind.advice_if_unparsed}"
        )
    systems = Ridge.with_alpha(alpha, standardises=kind.standardises).fit(items, train.human)
    cross_validation = {}
    if kind.stores_cross_validation:
        ridge = Ridge({name: system.alpha for name, system in systems.items()}, kind.standardises)
        for name, scores in (ridge.predict_out_of_fold(items, train.human) or {}).items():
            figures = measure_agreement(items.dimensions.combine(scores), train.human_overall)
            cross_validation[name] = {"spearman": figures["spearman"], "mae": figures["mae"]}
    return kind(
        covariate=covariate,
        levels=items.known_levels,
        judges=[judge.name for judge in judges],
        setups=[dict(judge.setup) for judge in judges],
        systems=systems,
        cross_validation=cross_validation,
        **format_fields,  # type: ignore[arg-type]
    )


def apply_calibrator(
    calibrator: Calibrator,
    data: JudgedSet,
    held_out: Mask,
    labels: Labels,
    notes: Sequence[Note],
    *,
    cross_validate: bool = False,
    alpha: float | None = None,
) -> tuple[Predictions, Calibration]:
    """Returns each system's predictions for every item, and a summary that scores `held_out`.

    With `cross_validate`, each rated item is predicted by a new fit, with the penalty `alpha`,
    that saw nothing of the item's cluster.
    """
    predicted = predict_all(calibrator.systems, data.items)
    if cross_validate:
        rated = data[data.is_rated]
        ridge = Ridge.with_alpha(alpha, standardises=calibrator.standardises)
        if (out_of_fold := ridge.predict_out_of_fold(rated.items, rated.human)) is None:
            raise InputError("Too few items have a score to cross-validate. Score more of them.")
        for name, scores in out_of_fold.items():
            predicted[name][data.is_rated] = scores
    summary = _start_summary(calibrator, data, labels, notes)
    if held_out.any():
        held_out_scores = {name: scores[held_out] for name, scores in predicted.items()}
        evaluation = Evaluation(data[held_out], held_out_scores, cross_validate)
        evaluation.add_to_summary(summary, labels.judges)
    if labels.table_title:
        summary["tables"] = build_tables(summary, labels.table_title, labels.format_dimension)
    return predicted, summary


def _start_summary(
    calibrator: Calibrator, data: JudgedSet, labels: Labels, notes: Sequence[Note]
) -> Calibration:
    """Builds the part of a calibration's summary that needs no human scores."""
    items, covariate = data.items, calibrator.covariate
    unparsed = items.ids[~items.is_parsed].tolist()
    summary = Calibration(
        title=f"{labels.benchmark} calibration · {labels.split} · n = {len(items)}",
        split=labels.split,
        n=len(items),
        covariate=covariate,
        systems={
            name: System(
                spearman=None,
                mae=None,
                alpha=calibrator.systems[name].alpha if name != RAW else None,
                cv=calibrator.cross_validation.get(name, {}),
            )
            for name in [RAW, *calibrator.systems]
        },
        verdict=labels.unscored_verdict,
        from_covariate_alone=unparsed,
        unseen_levels=sorted(set(items.known_levels) - set(calibrator.levels)),
        tables=[],
        notes=[],
        typed_notes=[],
        files={},
    )
    add_notes(summary, notes)
    if unparsed:
        kind = _FROM_COVARIATE if covariate else _FROM_THE_MEAN
        add_notes(summary, [kind(unparsed, covariate=covariate, every=", ".join(unparsed))])
    if unseen := summary["unseen_levels"]:
        add_notes(summary, [_UNSEEN_LEVELS(unseen, covariate=covariate)])
    return summary


def build_findings(
    summary: Mapping[str, Any], covariate: str, observed: Mapping[str, Observed], verdict: str
) -> Findings:
    """Builds the calibrated score, baseline, notes and tables that a run's report shows."""
    labels = get_system_labels(covariate)
    return Findings(
        systems={labels[SYSTEM]: observed[SYSTEM]} if observed else {},
        controls={labels[CONTROL]: observed[CONTROL]} if observed and covariate else {},
        verdict=verdict,
        notes=parse_notes(summary),
        tables=summary["tables"],
    )
