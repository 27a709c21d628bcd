"""`tellback calibrate`, what `run --calibrate` adds, and what a calibrated run shows."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from more_itertools import always_iterable

from tellback.results import kinds, migration
from tellback.results.encodings import noting_encodings
from tellback.results.notes import Note, add_notes, notes_of, warning
from tellback.results.observed import Observed
from tellback.results.task_run import TaskRun
from tellback.stage import Stage
from tellback.tasks.benchmark import CalibrationFlags, Findings, FollowUp
from tellback.tasks.crai.calibration import controls
from tellback.tasks.crai.calibration import fit as calibration
from tellback.tasks.crai.calibration.calibrator import CONTROL, SYSTEM, Calibrator, JudgedItem
from tellback.tasks.crai.calibration.fit import TRAIN_SPLIT, Split
from tellback.tasks.crai.calibration.judges import judge_at, judge_of
from tellback.tasks.crai.calibration.records import Calibration, system_labels
from tellback.tasks.crai.scoring import DIMENSIONS
from tellback.tasks.crai.tables import read_judgements, to_tsv
from tellback.tasks.options import user_path
from tellback.utils.errors import InputError
from tellback.utils.files import to_json, write_json, write_text
from tellback.utils.files.text import read_json
from tellback.utils.records.sheets import column_name

Sources = str | Path | Sequence[str | Path]
_MISSING = (
    "The version-only control is missing from {}, so its score does not show that the judge "
    "knows more than the caption's version."
)


@noting_encodings
def calibrate(
    *,
    data: str | Path,
    apply: Sources,
    train: Sources | None = None,
    calibrator: str | Path | None = None,
    split: str = "dev",
    alpha: float | None = None,
    covariate: str | None = None,
    output_path: str | Path | None = None,
) -> Calibration:
    """Fit judges' scores on train to the human ones, or load such a fit, and predict a split.

    `train` and `apply` each name a TSV or a run folder for every judge, in the same order.
    """
    trained, applied = _paths(train), _paths(apply)
    if bool(trained) == (calibrator is not None):
        raise InputError("Give either --train to fit a calibrator, or --calibrator to reuse one.")
    if calibrator is not None and (alpha is not None or covariate):
        raise InputError(
            "A saved calibrator has its own alpha and covariate. Leave out --alpha and --covariate."
        )
    target = Split.load(data, split)
    notes: list[Note] = []
    if calibrator is None:
        judges = [judge_at(path, TRAIN_SPLIT) for path in trained]
        column = column_name(covariate or "version")
        fitted, notes = calibration.fit(Split.load(data, TRAIN_SPLIT), judges, column, alpha)
    else:
        fitted = Calibrator.load(user_path(calibrator))
    predictions, result = calibration.apply(fitted, target, [judge_at(p, split) for p in applied])
    add_notes(result, notes, first=True)
    if output_path is not None:
        paths = _output_paths(user_path(output_path), with_calibrator=calibrator is None)
        tables = user_path(data).glob("*/[cg]*.tsv")  # captions and gold
        inputs = {path.resolve() for path in [*trained, *applied, *tables]}
        if overwritten := [path for path in paths.values() if path.resolve() in inputs]:
            raise InputError(
                f"{overwritten[0]}: is one of this command's inputs, and would be overwritten. "
                "Choose another --output_path."
            )
        write_text(paths["predictions"], to_tsv(predictions))
        if "calibrator" in paths:
            write_json(paths["calibrator"], fitted.model_dump())
        result["files"] = {kind: str(path) for kind, path in paths.items()}
    return result


def _paths(sources: Sources | None) -> list[Path]:
    return list(map(user_path, always_iterable(sources)))


def _output_paths(path: Path, *, with_calibrator: bool) -> dict[str, Path]:
    if path.suffix == ".json":
        paths = {"predictions": path.with_suffix(".tsv"), "calibrator": path}
    else:
        paths = {"predictions": path, "calibrator": path.parent / f"{path.stem}.calibrator.json"}
    return paths if with_calibrator else {"predictions": paths["predictions"]}


def after_run(stage: Stage, flags: CalibrationFlags) -> FollowUp:
    """Judge train as well, fit to it, and predict the stage's split."""
    on_train, covariate = (
        stage.with_options(split=TRAIN_SPLIT),
        column_name(flags.covariate or "version"),
    )
    train, target = (
        Split.load(s.options.data, s.docs[0]["split"]).only({doc["id"] for doc in s.docs})
        for s in (on_train, stage)
    )
    calibration.check_train(train, covariate, flags.alpha)
    calibration.refuse_leakage(train.photos(), target)
    target.levels(covariate)

    def finish(run: TaskRun, trained: Sequence[TaskRun]) -> tuple[Calibration, dict[str, str]]:
        fitted, notes = calibration.fit(train, [judge_of(trained[0])], covariate, flags.alpha)
        predictions, result = calibration.apply(fitted, target, [judge_of(run)])
        add_notes(result, notes, first=True)
        saved = to_json(fitted.model_dump(), indent=1) + "\n"
        return result, {"calibrated.tsv": to_tsv(predictions), "calibrator.json": saved}

    return FollowUp([on_train], finish)


def findings(run: TaskRun) -> Findings:
    if run.scored.docs[0]["target"] is None:
        return Findings()
    files = [run.record.file(kind) for kind in ("calibrator", "calibrated", "calibration")]
    calibrator, calibrated, summary = files
    missing = _MISSING.format(run.name)
    if not (calibrator and calibrated and summary):
        return Findings(verdict=f"{missing} Run it with --calibrate.")
    try:
        return _calibrated(run, Calibrator.load(calibrator), calibrated, summary)
    except InputError as error:
        return Findings(verdict=missing, notes=[warning(f"The calibration is left out. {error}")])


def _calibrated(run: TaskRun, fitted: Calibrator, table: Path, summary: Path) -> Findings:
    docs, scores = run.scored.docs, read_judgements(table)
    rows = [[row[name] for name in DIMENSIONS] for doc in docs if (row := scores.get(doc["id"]))]
    if len(rows) < len(docs):
        raise InputError(f"{table}: lacks some of the run's items. Run its command again.")
    levels = _levels(run, fitted.covariate)
    items = [JudgedItem(doc["id"], doc["cluster"], levels[doc["id"]], (None,)) for doc in docs]
    predicted = {SYSTEM: np.array(rows), CONTROL: fitted.systems[CONTROL].predict(items)}
    evaluation = controls.Evaluation(items, predicted, [doc["target"] for doc in docs])

    def observed(name: str) -> Observed:
        pairs = zip(evaluation.composites[name].tolist(), evaluation.human.tolist(), strict=True)
        return Observed.of(run.scored.metric, zip(docs, pairs, strict=True))

    labels = system_labels(fitted.covariate)
    stored = migration.calibration(read_json(summary))
    edited = [kinds.EDITED_SCORES(file=str(table))] if run.record.is_edited("calibrated") else []
    return Findings(
        systems={labels[SYSTEM]: observed(SYSTEM)},
        controls={labels[CONTROL]: observed(CONTROL)},
        submitted=labels[SYSTEM],
        verdict=controls.verdict(evaluation.against_control(), fitted.covariate, [run.name]),
        notes=[*notes_of(stored), *edited],
        tables=stored["tables"],
    )


def _levels(run: TaskRun, covariate: str) -> dict[str, str]:
    """A run keeps each item's version and category. Another covariate is only in the data."""
    docs = run.scored.docs
    if all(covariate in doc["groups"] for doc in docs):
        return {doc["id"]: doc["groups"][covariate] for doc in docs}
    split = Split.load(run.options.data, docs[0]["split"])
    levels = dict(
        zip((triple.id for triple in split.triples), split.levels(covariate), strict=True)
    )
    if any(doc["id"] not in levels for doc in docs):
        raise InputError(f"{split.folder}: no longer has all of the run's items.")
    return levels
