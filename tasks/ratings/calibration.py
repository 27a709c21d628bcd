"""`--calibrate` and `--calibrator` for a table of ratings. Only held-out items are scored."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from tellback.judging.agreement import Dimensions, as_rating
from tellback.judging.calibrator import Calibrator, Origin
from tellback.judging.controls import Evaluation, summary_of
from tellback.judging.records import Calibration, calibration_tables, system_labels
from tellback.judging.ridge import (
    CONTROL,
    FOLDS,
    SYSTEM,
    JudgedItems,
    Predictions,
    Ridge,
    check_alpha,
    predict_all,
)
from tellback.results import kinds
from tellback.results.notes import Note, NoteKind, notes_of, warning
from tellback.results.observed import Observed
from tellback.stage import Stage
from tellback.tasks.benchmark import CalibrationFlags, Findings, FollowUp, TaskRun
from tellback.tasks.documents import Doc
from tellback.tasks.ratings.data import Setup
from tellback.utils.errors import InputError, first_few
from tellback.utils.files import digest
from tellback.utils.files.text import read_json
from tellback.utils.records import read_rows
from tellback.utils.render.tables import from_csv_cell, to_csv
from tellback.utils.stats.correlations import Floats

_FEWEST_CLUSTERS = 4  # each fold must leave enough of them to choose a penalty on
_FITTED_ON = NoteKind(
    "fitted_on",
    "The calibrator was fitted on {count} of these {total} rated items or on their clusters, so "
    "those are predicted but not scored.",
)
Flags = NDArray[np.bool_]


class RatingsCalibrator(Calibrator):
    format_version: Literal[2] = 2
    dimensions: list[str]
    scale: tuple[float, float]  # to which its predictions are clipped
    train_clusters: list[str]  # digests
    judge_ranges: list[tuple[float, float]]  # of its scores in train, by dimension

    @property
    def dimension_names(self) -> Sequence[str]:
        return self.dimensions

    def check_scores(self, items: JudgedItems, source: str) -> list[Note]:
        """Scores on another scale would all be predicted at one end of the human scale."""
        if not items.is_parsed.any():
            return []
        medians = np.median(items.scores[items.is_parsed, 0], axis=0)
        notes = []
        for median, (lowest, highest) in zip(medians, self.judge_ranges, strict=True):
            problem = (
                f"The median score of {source} is {median:.4g}, but the calibrator was fitted to "
                f"scores from {lowest:.4g} to {highest:.4g}."
            )
            if (beyond := max(lowest - median, median - highest)) > highest - lowest:
                raise InputError(f"{problem} Give the scores on that scale, or fit it again.")
            notes += [warning(f"{problem} Check that they are on that scale.")] * int(beyond > 0)
        return notes


def follow_up(stage: Stage, flags: CalibrationFlags) -> FollowUp:
    """Checks all that needs no score, before any judge is run."""
    check_alpha(flags.alpha)
    saved = RatingsCalibrator.load(flags.calibrator) if flags.calibrator else None
    if saved or flags.covariate:
        stage = stage.with_options(
            covariate=(saved.covariate or None) if saved else flags.covariate
        )
    docs, names = stage.docs, Setup.of(stage.docs[0]).dimensions
    is_rated = any(doc["target"] is not None for doc in docs)
    if saved and (names != saved.dimensions if is_rated else len(names) != len(saved.dimensions)):
        raise InputError(
            f"{flags.calibrator}: predicts {first_few(saved.dimensions)}, and these ratings are of "
            f"{first_few(names)}. Use the same dimensions as for the fit."
        )
    if saved and "inputs" in docs[0] and not saved.is_for_rubric(0, _rubric(docs[0])):
        raise InputError(
            f"{flags.calibrator}: was fitted under another rubric or scale. Give the same options "
            "`rubric`, `scale` and `judge_scale` as for the fit."
        )
    if saved is None:
        _check_train(docs, stage.options.model_dump())
    return FollowUp([], partial(_finish, {doc["id"]: doc for doc in docs}, saved, flags.alpha))


def _is_for_the_fit(docs: Sequence[Doc], *, is_split: bool) -> Flags:
    return np.array([d["target"] is not None and ("is_train" in d or not is_split) for d in docs])


def _check_train(docs: Sequence[Doc], options: Mapping[str, object]) -> None:
    """A fit has too few parameters to learn a prompt, so the splits may share one, unless the
    user has named it as the cluster."""
    is_split = bool(options.get("split"))
    kept = _is_for_the_fit(docs, is_split=is_split)
    train = {doc["cluster"] for doc, is_kept in zip(docs, kept, strict=True) if is_kept}
    if len(train) < _FEWEST_CLUSTERS:
        raise InputError(
            f"A calibration needs human ratings for at least {_FEWEST_CLUSTERS} "
            f"{Setup.of(docs[0]).unit} to fit to, and there are {len(train)}. Add more, or apply a "
            "saved fit with --calibrator."
        )
    shared = train & {doc["cluster"] for doc in docs if "is_train" not in doc}
    if shared and is_split and options.get("cluster"):
        raise InputError(
            f"The held-out items leak into train, since {len(shared)} cluster(s) are in both: "
            f"{first_few(sorted(shared))}. Keep each cluster's items within one split."
        )


def _fingerprint(doc: Doc, options: Mapping[str, object]) -> str:
    """A digest of the cluster that the user named, or else of the item, whose id may only be its
    row's number."""
    if options.get("cluster") and doc["cluster"] != doc["id"]:
        return digest([doc["cluster"]])[:16]
    return digest([doc["id"], doc["target"], doc.get("prompt")])[:16]


def _finish(
    by_id: dict[str, Doc],
    saved: RatingsCalibrator | None,
    alpha: float | None,
    run: TaskRun,
    _: Sequence[TaskRun],
) -> tuple[Calibration, dict[str, str]]:
    docs, setup = [by_id[doc["id"]] for doc in run.scored.docs], Setup.of(run.scored.docs[0])
    blank = [np.nan] * len(setup.dimensions)
    human = np.array([blank if d["target"] is None else setup.row(d["target"]) for d in docs])
    is_rated, is_split = ~np.isnan(human[:, 0]), bool(run.record.options.get("split"))
    held = is_rated & np.array(["is_train" not in doc for doc in docs])
    origin, notes = _origin(run), list[Note]()
    fingerprints = np.array([_fingerprint(doc, run.record.options) for doc in docs])
    if saved:
        fitted, items = saved, _items(run, docs, saved.dimensions, saved.scale)
        notes += saved.check_judge(0, origin, run.name) + saved.check_scores(items, run.name)
        is_new = ~np.isin(fingerprints, saved.train_clusters)
        if count := int((held & ~is_new).sum()):
            notes.append(_FITTED_ON(count=count, total=int(held.sum())))
        predicted, held, how = predict_all(saved.systems, items), held & is_new, "with a saved fit"
    else:
        _check_train(docs, run.record.options)
        train, ridge = (
            _is_for_the_fit(docs, is_split=is_split),
            Ridge.with_alpha(alpha, standardises=True),
        )
        scale = setup.scale or (human[train].min(), human[train].max())
        items = _items(run, docs, setup.dimensions, scale)
        if len(set(items.clusters[train & items.is_parsed])) < _FEWEST_CLUSTERS:
            raise InputError(f"{run.name} has scored too few items to fit to. Score more of them.")
        fitted = RatingsCalibrator(
            covariate=next(iter(docs[0]["groups"]), ""),
            levels=items[train].known_levels,
            judges=[origin.name],
            setups=[dict(origin.setup)],
            systems=ridge.fit(items[train], human[train]),
            dimensions=list(setup.dimensions),
            scale=scale,
            judge_ranges=[(x.min(), x.max()) for x in items.scores[train & items.is_parsed, 0].T],
            train_clusters=sorted(set(fingerprints[train].tolist())),
        )
        predicted, how = predict_all(fitted.systems, items), "fitted on train"
        if not is_split:
            _cross_validate(ridge, items, human, train, predicted)
            how = f"cross-validated in {min(FOLDS, len(set(items.clusters[train])))} folds"
    held &= items.is_parsed  # as in the table; an item without a score says nothing of the judge
    result = summary_of(fitted, items, run.benchmark.name, how, notes)
    result["verdict"] = "No item here is both rated and held out, so there are only predictions."
    if held.any():
        evaluation = Evaluation(
            items[held],
            {name: scores[held] for name, scores in predicted.items()},
            human[held],
            list(map(as_rating, human[held].tolist())),
            setup.unit,
            raw_is_on_the_scale=setup.largest_error is not None,
            is_cross_validated=not (saved or is_split),
        )
        evaluation.add_to(result, [run.name])
        result["tables"] = calibration_tables(result, f"On {held.sum():,} held-out items", str)
    table = _as_csv(items, predicted, held)
    return result, {"calibrated.csv": table, "calibrator.json": fitted.text}


def _rubric(doc: Doc) -> list[object]:
    return [doc.get("inputs", {}).get(name) for name in ("rubrics", "scale")]


def _origin(run: TaskRun) -> Origin:
    if run.record.model is None:
        return Origin(name=",".join(run.record.options["judge"]) or None)
    return Origin.of(run.record, _rubric(run.scored.docs[0]))


def _items(
    run: TaskRun, docs: Sequence[Doc], names: Sequence[str], scale: tuple[float, float]
) -> JudgedItems:
    setup, picked = Setup.of(run.scored.docs[0]), (o["picked"] for _, o in run.scored.marked())
    return JudgedItems.of(
        Dimensions(names, scale, scale[1] - scale[0]),
        [(doc["id"], doc["cluster"], next(iter(doc["groups"].values()), "")) for doc in docs],
        [[None if scores is None else setup.row(scores) for scores in picked]],
    )


def _cross_validate(
    ridge: Ridge, items: JudgedItems, human: Floats, rated: Flags, predicted: Predictions
) -> None:
    """Replaces the rated items' predictions."""
    if (held_out := ridge.out_of_fold(items[rated], human[rated])) is None:
        raise InputError("Too few items have a score to cross-validate. Score more of them.")
    for name in held_out:
        predicted[name][rated] = held_out[name]


def _columns(names: Sequence[str]) -> dict[str, list[str]]:
    return {SYSTEM: [f"calibrated_{n}" for n in names], CONTROL: [f"control_{n}" for n in names]}


def _as_csv(items: JudgedItems, predicted: Predictions, held: Flags) -> str:
    columns = _columns(items.dimensions.names)
    scores = np.hstack([predicted[name] for name in columns]).tolist()
    rows = (
        [name, *row, int(is_held)]
        for name, row, is_held in zip(items.ids, scores, held, strict=True)
    )
    return to_csv([["id", *columns[SYSTEM], *columns[CONTROL], "scored"], *rows])


def findings(run: TaskRun) -> Findings:
    table, summary = run.record.file("calibrated"), run.record.file("calibration")
    if not (table and summary):
        return Findings()
    if run.record.is_edited("calibrated"):
        return Findings(notes=[kinds.CONTROL_LOST(control="calibrated")])
    try:
        stored, observed = read_json(summary), _held_out(run, table)
    except InputError:
        return Findings(notes=[kinds.CONTROL_LOST(control="calibrated")])
    labels = system_labels(stored["covariate"])
    return Findings(
        systems={labels[SYSTEM]: observed[SYSTEM]} if observed else {},
        controls={labels[CONTROL]: observed[CONTROL]} if observed and stored["covariate"] else {},
        verdict=stored["verdict"],
        notes=notes_of(stored),
        tables=stored["tables"],
    )


def _held_out(run: TaskRun, table: Path) -> dict[str, Observed]:
    """The system and the control on the headline's items, if all of those were held out."""
    marked, rows = run.scored.observed(), read_rows(table, ["id"])
    held = {from_csv_cell(row.text("id")): row for row in rows if row.text("scored") == "1"}
    if not (marked.items.ids and held.keys() >= set(marked.items.ids)):
        return {}
    both = list(zip(marked.items.docs, marked.observations, strict=True))
    names = [name for name in next(iter(held.values())).fields if name not in ("id", "scored")]
    halves = {SYSTEM: names[: len(names) // 2], CONTROL: names[len(names) // 2 :]}
    return {
        system: Observed.of(
            marked.metric,
            (
                (doc, (as_rating([float(held[doc["id"]].text(n)) for n in columns]), human))
                for doc, (_, human) in both
            ),
        )
        for system, columns in halves.items()
    }
