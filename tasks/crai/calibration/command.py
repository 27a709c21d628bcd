"""`tellback calibrate`, what `run --calibrate` adds, and what a calibrated run shows."""

from collections.abc import Sequence
from pathlib import Path

from more_itertools import always_iterable

from tellback.judging.records import Calibration, system_labels
from tellback.judging.ridge import CONTROL, SYSTEM, JudgedItems
from tellback.results import kinds, migration
from tellback.results.encodings import noting_encodings
from tellback.results.notes import Note, add_notes, notes_of, warning
from tellback.results.observed import Observed
from tellback.stage import Stage
from tellback.tasks.benchmark import CalibrationFlags, Findings, FollowUp, TaskRun
from tellback.tasks.crai.calibration import fit as calibration
from tellback.tasks.crai.calibration.fit import RUBRIC, TRAIN_SPLIT, CraiCalibrator, Split
from tellback.tasks.crai.calibration.judges import judge_at, judge_of
from tellback.tasks.crai.tables import read_judgements, to_tsv
from tellback.tasks.options import user_path
from tellback.utils.errors import InputError
from tellback.utils.files import write_text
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
    CalibrationFlags.of(True, alpha, covariate, calibrator)
    if user_path(data).is_file():
        raise InputError(
            f"{data}: is a file, and this command takes the folder of CRAI's splits. For a table "
            "of ratings, use `tellback score ratings` with --calibrate or --calibrator."
        )
    target = Split.load(data, split)
    notes: list[Note] = []
    if calibrator is None:
        judges = [judge_at(path, TRAIN_SPLIT) for path in trained]
        column = column_name(covariate or "version")
        fitted, notes = calibration.fit(Split.load(data, TRAIN_SPLIT), judges, column, alpha)
    else:
        fitted = CraiCalibrator.load(user_path(calibrator))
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
            write_text(paths["calibrator"], fitted.text)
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
    """Judge train as well and fit to it, unless a fit is given. Then predict the stage's split."""
    target, covariate = _split_of(stage), column_name(flags.covariate or "version")
    saved, further = CraiCalibrator.load(flags.calibrator) if flags.calibrator else None, []
    if saved is None:
        further = [stage.with_options(split=TRAIN_SPLIT)]
        calibration.check_train(train := _split_of(further[0]), covariate, flags.alpha)
    calibration.refuse_leakage(saved.train_photos if saved else train.photos(), target)
    target.levels(saved.covariate if saved else covariate)

    def finish(run: TaskRun, trained: Sequence[TaskRun]) -> tuple[Calibration, dict[str, str]]:
        fitted, notes = (
            (saved, [])
            if saved
            else calibration.fit(train, [judge_of(trained[0])], covariate, flags.alpha)
        )
        predictions, result = calibration.apply(fitted, target, [judge_of(run)])
        add_notes(result, notes, first=True)
        return result, {"calibrated.tsv": to_tsv(predictions), "calibrator.json": fitted.text}

    return FollowUp(further, finish)


def _split_of(stage: Stage) -> Split:
    split = Split.load(stage.options.data, stage.docs[0]["split"])
    return split.only({doc["id"] for doc in stage.docs})


def findings(run: TaskRun) -> Findings:
    if run.scored.docs[0]["target"] is None:
        return Findings()
    files = [run.record.file(kind) for kind in ("calibrator", "calibrated", "calibration")]
    calibrator, calibrated, summary = files
    missing = _MISSING.format(run.name)
    if not (calibrator and calibrated and summary):
        return Findings(verdict=f"{missing} Run it with --calibrate.")
    try:
        return _calibrated(run, CraiCalibrator.load(calibrator), calibrated, summary)
    except InputError as error:
        return Findings(verdict=missing, notes=[warning(f"The calibration is left out. {error}")])


def _calibrated(run: TaskRun, fitted: CraiCalibrator, table: Path, summary: Path) -> Findings:
    docs, scores = run.scored.docs, read_judgements(table)
    rows = [row for doc in docs if (row := scores.get(doc["id"]))]
    if len(rows) < len(docs):
        raise InputError(f"{table}: lacks some of the run's items. Run its command again.")
    levels = _levels(run, fitted.covariate)
    named = [(doc["id"], doc["cluster"], levels[doc["id"]]) for doc in docs]
    items = JudgedItems.of(RUBRIC, named, [[None] * len(docs)])
    predicted = {SYSTEM: calibration.as_rows(rows), CONTROL: fitted.systems[CONTROL].predict(items)}
    evaluation = calibration.evaluation(items, predicted, [doc["target"] for doc in docs])

    def observed(name: str) -> Observed:
        return Observed.of(run.scored.metric, zip(docs, evaluation.pairs(name), strict=True))

    labels = system_labels(fitted.covariate)
    stored = migration.calibration(read_json(summary))
    edited = [kinds.EDITED_SCORES(file=str(table))] if run.record.is_edited("calibrated") else []
    return Findings(
        systems={labels[SYSTEM]: observed(SYSTEM)},
        controls={labels[CONTROL]: observed(CONTROL)},
        submitted=labels[SYSTEM],
        verdict=evaluation.verdict(evaluation.against_control(), fitted.covariate, [run.name]),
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
