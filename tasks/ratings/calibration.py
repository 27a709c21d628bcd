"""`--calibrate` and `--calibrator` for a table of ratings. Only held-out items are scored."""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import compress
from pathlib import Path
from typing import Literal

import numpy as np

from tellback.judging.agreement import Dimensions, to_rating
from tellback.judging.calibration import Labels, apply_calibrator, build_findings, fit_calibrator
from tellback.judging.calibrator import Calibrator, Judge
from tellback.judging.controls import JudgedSet
from tellback.judging.records import Calibration
from tellback.judging.ridge import (
    CONTROL,
    FOLDS,
    SYSTEM,
    JudgedItems,
    Mask,
    Predictions,
    check_alpha,
)
from tellback.results import kinds
from tellback.results.notes import Note, NoteKind, warning
from tellback.results.observed import Observed
from tellback.stage import Stage
from tellback.tasks.benchmark import CalibrationFlags, Findings, FollowUp, TaskRun
from tellback.tasks.documents import Doc
from tellback.tasks.ratings.data import RatingSetup
from tellback.utils.errors import InputError, join_few
from tellback.utils.files import digest
from tellback.utils.files.text import read_json
from tellback.utils.records import read_rows
from tellback.utils.render.tables import to_csv, unescape_csv_cell

_MIN_CLUSTERS = 4  # each fold must leave enough of them to choose a penalty on
_FITTED_ON = NoteKind(
    "fitted_on",
    "The calibrator was fitted on {count} of these {total} rated items or on their clusters, so "
    "those are predicted but not scored.",
)


class RatingsCalibrator(Calibrator):
    min_clusters = _MIN_CLUSTERS
    standardises = True

    format_version: Literal[2] = 2
    dimensions: list[str]
    scale: tuple[float, float]  # to which its predictions are clipped
    train_clusters: list[str]  # digests
    judge_ranges: list[tuple[float, float]]  # of its scores in train, by dimension

    @property
    def dimension_names(self) -> Sequence[str]:
        return self.dimensions

    def check_score_range(self, items: JudgedItems, source: str) -> list[Note]:
        """Warns if the median score is outside the range of train, and raises if it is far outside.
        Such scores would all be predicted at one end of the human scale."""
        if not items.is_parsed.any():
            return []
        medians = np.median(items.scores[items.is_parsed, 0], axis=0)
        notes = []
        for median, (lowest, highest) in zip(medians, self.judge_ranges, strict=True):
            problem = (
                f"The median score of {source} is {median:.4g}, but the calibrator was fitted to "
                f"scores from {lowest:.4g} to {highest:.4g}."
            )
            if (excess := max(lowest - median, median - highest)) > highest - lowest:
                raise InputError(f"{problem} Give the scores on that scale, or fit it again.")
            if excess > 0:
                notes.append(warning(f"{problem} Check that they are on that scale."))
        return notes


def plan_calibration(stage: Stage, flags: CalibrationFlags) -> FollowUp:
    """Validates the calibration's inputs before judging, and returns the step that runs it."""
    check_alpha(flags.alpha)
    saved = RatingsCalibrator.load(flags.calibrator) if flags.calibrator else None
    if saved or flags.covariate:
        covariate = saved.covariate if saved else flags.covariate
        stage = stage.with_options(covariate=covariate or None)
    docs, names = stage.docs, RatingSetup.from_doc(stage.docs[0]).dimensions
    is_rated = any(doc["target"] is not None for doc in docs)
    if saved and (names != saved.dimensions if is_rated else len(names) != len(saved.dimensions)):
        raise InputError(
            f"{flags.calibrator}: predicts {join_few(saved.dimensions)}, and these ratings are of "
            f"{join_few(names)}. Use the same dimensions as for the fit."
        )
    if saved and "inputs" in docs[0] and not saved.matches_rubric(_get_rubrics_and_scale(docs[0])):
        raise InputError(
            f"{flags.calibrator}: was fitted under another rubric or scale. Give the same options "
            "`rubric`, `scale` and `judge_scale` as for the fit."
        )
    if saved is None:
        _check_train(docs, stage.options.model_dump())
    docs_by_id = {doc["id"]: doc for doc in docs}
    return FollowUp([], partial(_calibrate_run, docs_by_id, saved, flags.alpha))


def _select_train(docs: Sequence[Doc], *, is_split: bool) -> Mask:
    """Returns which documents to fit to: the rated ones, and with a split only those of train."""
    is_rated = np.array([doc["target"] is not None for doc in docs])
    return is_rated & np.array(["is_train" in doc for doc in docs]) if is_split else is_rated


def _check_train(docs: Sequence[Doc], options: Mapping[str, object]) -> None:
    """Raises if there are too few clusters to fit to, or if a cluster that the user named is in
    both splits. Other prompts may be shared, since a fit has too few parameters to learn one."""
    is_split = bool(options.get("split"))
    is_train = _select_train(docs, is_split=is_split)
    train = {doc["cluster"] for doc, is_selected in zip(docs, is_train, strict=True) if is_selected}
    if len(train) < _MIN_CLUSTERS:
        unit = RatingSetup.from_doc(docs[0]).unit
        raise InputError(
            f"A calibration needs human ratings for at least {_MIN_CLUSTERS} {unit} to fit to, and "
            f"there are {len(train)}. Add more, or apply a saved fit with --calibrator."
        )
    shared = train & {doc["cluster"] for doc in docs if "is_train" not in doc}
    if shared and is_split and options.get("cluster"):
        raise InputError(
            f"The held-out items leak into train, since {len(shared)} cluster(s) are in both: "
            f"{join_few(sorted(shared))}. Keep each cluster's items within one split."
        )


def _fingerprint_cluster(doc: Doc, options: Mapping[str, object]) -> str:
    """Returns a digest of the cluster that the user named, or else of the item's content, since its
    id may only be its row's number."""
    if options.get("cluster") and doc["cluster"] != doc["id"]:
        return digest([doc["cluster"]])[:16]
    return digest([doc["id"], doc["target"], doc.get("prompt")])[:16]


def _calibrate_run(
    docs_by_id: dict[str, Doc],
    saved: RatingsCalibrator | None,
    alpha: float | None,
    run: TaskRun,
    _: Sequence[TaskRun],
) -> tuple[Calibration, dict[str, str]]:
    """Applies the saved calibrator or a new fit, and returns the summary and the files to save."""
    docs = [docs_by_id[doc["id"]] for doc in run.scored.docs]
    is_split, judge = bool(run.record.options.get("split")), _identify_judge(run)
    fingerprints = np.array([_fingerprint_cluster(doc, run.record.options) for doc in docs])
    held_out = np.array([doc["target"] is not None and "is_train" not in doc for doc in docs])
    notes: list[Note] = []
    if saved:
        fitted, split = saved, "with a saved fit"
        judged = _build_judged_set(run, docs, saved.dimensions, saved.scale)
        notes += saved.check_judges([judge]) + saved.check_score_range(judged.items, run.name)
        is_seen = np.isin(fingerprints, saved.train_clusters)
        if count := int((held_out & is_seen).sum()):
            notes.append(_FITTED_ON(count=count, total=int(held_out.sum())))
        held_out &= ~is_seen
    else:
        _check_train(docs, run.record.options)
        setup, is_train = (
            RatingSetup.from_doc(run.scored.docs[0]),
            _select_train(docs, is_split=is_split),
        )
        ratings = np.array([setup.scores_to_row(doc["target"]) for doc in compress(docs, is_train)])
        scale = setup.scale or (ratings.min(), ratings.max())
        judged = _build_judged_set(run, docs, setup.dimensions, scale)
        train = judged[is_train]
        scores = train.items.scores[train.items.is_parsed, 0]
        fitted = fit_calibrator(
            RatingsCalibrator,
            train,
            [judge],
            next(iter(docs[0]["groups"]), ""),
            alpha,
            dimensions=list(setup.dimensions),
            scale=scale,
            judge_ranges=[(column.min(), column.max()) for column in scores.T if column.size],
            train_clusters=sorted(set(fingerprints[is_train].tolist())),
        )
        folds = min(FOLDS, len(set(train.items.clusters)))
        split = "fitted on train" if is_split else f"cross-validated in {folds} folds"
    held_out &= judged.items.is_parsed  # an item without a score says nothing of the judge
    labels = Labels(
        benchmark=run.benchmark.name,
        split=split,
        judges=[run.name],
        unscored_verdict="No item here is both rated and held out, so there are only predictions.",
        table_title=f"On {held_out.sum():,} held-out items" if held_out.any() else None,
    )
    predicted, summary = apply_calibrator(
        fitted, judged, held_out, labels, notes, cross_validate=not (saved or is_split), alpha=alpha
    )
    table = _format_predictions(judged.items, predicted, held_out)
    return summary, {"calibrated.csv": table, "calibrator.json": fitted.to_json()}


def _get_rubrics_and_scale(doc: Doc) -> list[object]:
    return [doc.get("inputs", {}).get(name) for name in ("rubrics", "scale")]


def _identify_judge(run: TaskRun) -> Judge:
    """Returns the name and setup of a run's judge, which is a model or a column of scores."""
    if run.record.model is None:
        return Judge(source=run.name, name=",".join(run.record.options["judge"]) or None)
    return Judge.from_record(run.name, run.record, _get_rubrics_and_scale(run.scored.docs[0]))


def _build_judged_set(
    run: TaskRun, docs: Sequence[Doc], dimensions: Sequence[str], scale: tuple[float, float]
) -> JudgedSet:
    """Joins the run's parsed scores with the documents' clusters, covariates and human ratings."""
    setup = RatingSetup.from_doc(run.scored.docs[0])
    picked = (outcome["picked"] for _, outcome in run.scored.marked())
    items = JudgedItems.from_scores(
        Dimensions(dimensions, scale, scale[1] - scale[0]),
        [(doc["id"], doc["cluster"], next(iter(doc["groups"].values()), "")) for doc in docs],
        [[None if scores is None else setup.scores_to_row(scores) for scores in picked]],
    )
    unrated = [np.nan] * len(setup.dimensions)
    targets = (doc["target"] for doc in docs)
    human = np.array([unrated if t is None else setup.scores_to_row(t) for t in targets])
    overall = list(map(to_rating, human.tolist()))
    return JudgedSet(items, human, overall, setup.unit, setup.largest_error is not None)


def _format_predictions(items: JudgedItems, predicted: Predictions, held_out: Mask) -> str:
    """Returns calibrated.csv: the system's and the control's scores, and which items count."""
    names = items.dimensions.names
    header = [f"{system}_{name}" for system in ("calibrated", "control") for name in names]
    scores = np.hstack([predicted[SYSTEM], predicted[CONTROL]]).tolist()
    rows = zip(items.ids, scores, map(int, held_out), strict=True)
    return to_csv([["id", *header, "scored"], *([item, *row, flag] for item, row, flag in rows)])


def load_findings(run: TaskRun) -> Findings:
    """Returns a run's calibrated score, control and verdict from its saved files."""
    table, summary = run.record.file("calibrated"), run.record.file("calibration")
    if not (table and summary):
        return Findings()
    if run.record.is_edited("calibrated"):
        return Findings(notes=[kinds.CONTROL_LOST(control="calibrated")])
    try:
        stored, observed = read_json(summary), _read_held_out_scores(run, table)
    except InputError:
        return Findings(notes=[kinds.CONTROL_LOST(control="calibrated")])
    return build_findings(stored, stored["covariate"], observed, stored["verdict"])


def _read_held_out_scores(run: TaskRun, table: Path) -> dict[str, Observed]:
    """Reads the system's and the control's scores for the items of the headline metric. Returns
    nothing unless all of those items were held out."""
    headline, rows = run.scored.observed(), read_rows(table, ["id"])
    held_out = {unescape_csv_cell(row.text("id")): row for row in rows if row.text("scored") == "1"}
    if not (headline.items.ids and held_out.keys() >= set(headline.items.ids)):
        return {}
    names = [name for name in next(iter(held_out.values())).fields if name not in ("id", "scored")]
    halves = {SYSTEM: names[: len(names) // 2], CONTROL: names[len(names) // 2 :]}
    observed = {}
    for system, columns in halves.items():
        pairs = []
        for doc, (_, human) in zip(headline.items.docs, headline.observations, strict=True):
            scores = [float(held_out[doc["id"]].text(column)) for column in columns]
            pairs.append((doc, (to_rating(scores), human)))
        observed[system] = Observed.of(headline.metric, pairs)
    return observed
