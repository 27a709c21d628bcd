"""`tellback calibrate`, what `run --calibrate` adds, and what a calibrated run shows."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from more_itertools import always_iterable

from tellback.judging.calibration import build_findings
from tellback.judging.controls import Evaluation
from tellback.judging.records import Calibration
from tellback.judging.ridge import CONTROL, SYSTEM, JudgedItems
from tellback.results import kinds, migration
from tellback.results.encodings import add_encoding_notes
from tellback.results.notes import Note, add_notes, warning
from tellback.results.observed import Observed
from tellback.stage import Stage
from tellback.tasks.benchmark import CalibrationFlags, Findings, FollowUp, TaskRun
from tellback.tasks.crai.calibration import fit
from tellback.tasks.crai.calibration.fit import RUBRIC, TRAIN_SPLIT, CraiCalibrator, Split
from tellback.tasks.crai.calibration.judges import build_judge_from_run, load_judge
from tellback.tasks.crai.tables import read_judgements, to_tsv
from tellback.tasks.options import user_path
from tellback.utils.errors import InputError
from tellback.utils.files import write_text
from tellback.utils.files.text import read_json
from tellback.utils.records.columns import normalise_column

Sources = str | Path | Sequence[str | Path]
_NO_CONTROL = (
    "The version-only control is missing from {}, so its score does not show that the judge "
    "knows more than the caption's version."
)


@add_encoding_notes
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
    """Fits judges' scores on train to the human ones, or loads such a fit, and predicts a split.

    `train` and `apply` each name a TSV or a run folder for every judge, in the same order.
    """
    train_paths = list(map(user_path, always_iterable(train)))
    apply_paths = list(map(user_path, always_iterable(apply)))
    if bool(train_paths) == (calibrator is not None):
        raise InputError("Give either --train to fit a calibrator, or --calibrator to reuse one.")
    CalibrationFlags.parse(True, alpha, covariate, calibrator)
    if user_path(data).is_file():
        raise InputError(
            f"{data}: is a file, and this command takes the folder of CRAI's splits. For a table "
            "of ratings, use `tellback score ratings` with --calibrate or --calibrator."
        )
    target = Split.load(data, split)
    notes: list[Note] = []
    if calibrator is None:
        judges = [load_judge(path, TRAIN_SPLIT) for path in train_paths]
        column = normalise_column(covariate or "version")
        fitted, notes = fit.fit(Split.load(data, TRAIN_SPLIT), judges, column, alpha)
    else:
        fitted = CraiCalibrator.load(user_path(calibrator))
    judges = [load_judge(path, split) for path in apply_paths]
    predictions, result = fit.predict_split(fitted, target, judges)
    add_notes(result, notes, first=True)
    if output_path is not None:
        paths = _choose_output_paths(user_path(output_path), with_calibrator=calibrator is None)
        tables = user_path(data).glob("*/[cg]*.tsv")  # captions and gold
        inputs = {path.resolve() for path in [*train_paths, *apply_paths, *tables]}
        if overwritten := [path for path in paths.values() if path.resolve() in inputs]:
            raise InputError(
                f"{overwritten[0]}: is one of this command's inputs, and would be overwritten. "
                "Choose another --output_path."
            )
        write_text(paths["predictions"], to_tsv(predictions))
        if "calibrator" in paths:
            write_text(paths["calibrator"], fitted.to_json())
        result["files"] = {kind: str(path) for kind, path in paths.items()}
    return result


def _choose_output_paths(path: Path, *, with_calibrator: bool) -> dict[str, Path]:
    """Returns the paths of the predictions and of the calibrator. `path` is one of the two."""
    if path.suffix == ".json":
        paths = {"predictions": path.with_suffix(".tsv"), "calibrator": path}
    else:
        paths = {"predictions": path, "calibrator": path.parent / f"{path.stem}.calibrator.json"}
    return paths if with_calibrator else {"predictions": paths["predictions"]}


def plan_calibration(stage: Stage, flags: CalibrationFlags) -> FollowUp:
    """Plans to judge train and fit to it, unless a fit is given, and then to predict the split."""
    target, covariate = _load_split(stage), normalise_column(flags.covariate or "version")
    saved = CraiCalibrator.load(flags.calibrator) if flags.calibrator else None
    stages = []
    if saved is None:
        stages.append(stage.with_options(split=TRAIN_SPLIT))
        train = _load_split(stages[0])
        fit.check_train(train, covariate, flags.alpha)
    fit.check_leakage(saved.train_photos if saved else train.digest_photos(), target)
    target.read_levels(saved.covariate if saved else covariate)

    def finish(run: TaskRun, train_runs: Sequence[TaskRun]) -> tuple[Calibration, dict[str, str]]:
        """Fits and applies the calibrator, and returns the summary and the files to save."""
        fitted, notes = saved, list[Note]()
        if fitted is None:
            judges = [build_judge_from_run(train_runs[0])]
            fitted, notes = fit.fit(train, judges, covariate, flags.alpha)
        predictions, result = fit.predict_split(fitted, target, [build_judge_from_run(run)])
        add_notes(result, notes, first=True)
        return result, {"calibrated.tsv": to_tsv(predictions), "calibrator.json": fitted.to_json()}

    return FollowUp(stages, finish)


def _load_split(stage: Stage) -> Split:
    """Loads the stage's CRAI split, with only the items that the stage has."""
    split = Split.load(stage.options.data, stage.docs[0]["split"], stage.options)
    return split.select({doc["id"] for doc in stage.docs})


def load_findings(run: TaskRun) -> Findings:
    """Returns a run's calibrated score, control and verdict, or says that they are missing."""
    if run.scored.docs[0]["target"] is None:
        return Findings()
    files = [run.record.file(kind) for kind in ("calibrator", "calibrated", "calibration")]
    calibrator, calibrated, summary = files
    verdict = _NO_CONTROL.format(run.name)
    if not (calibrator and calibrated and summary):
        return Findings(verdict=f"{verdict} Run it with --calibrate.")
    try:
        return _evaluate_saved_scores(run, CraiCalibrator.load(calibrator), calibrated, summary)
    except InputError as error:
        return Findings(verdict=verdict, notes=[warning(f"The calibration is left out. {error}")])


def _evaluate_saved_scores(
    run: TaskRun, fitted: CraiCalibrator, table: Path, summary: Path
) -> Findings:
    """Compares the calibrated scores in `table`, which are the submission, with the control."""
    docs, scores = run.scored.docs, read_judgements(table)
    rows = [row for doc in docs if (row := scores.get(doc["id"]))]
    if len(rows) < len(docs):
        raise InputError(f"{table}: lacks some of the run's items. Run its command again.")
    levels = _read_levels(run, fitted.covariate)
    labels = [(doc["id"], doc["cluster"], levels[doc["id"]]) for doc in docs]
    items = JudgedItems.from_scores(RUBRIC, labels, [[None] * len(docs)])
    predicted = {SYSTEM: fit.to_score_matrix(rows), CONTROL: fitted.systems[CONTROL].predict(items)}
    judged = fit.attach_human_scores(items, [doc["target"] for doc in docs])
    evaluation, observed = Evaluation(judged, predicted), {}
    for system in predicted:
        pairs = zip(docs, evaluation.pair_with_human(system), strict=True)
        observed[system] = Observed.of(run.scored.metric, pairs)
    difference = evaluation.compare_with_control()
    verdict = evaluation.write_verdict(difference, fitted.covariate, [run.name])
    stored = migration.upgrade_calibration(read_json(summary))
    findings = build_findings(stored, fitted.covariate, observed, verdict)
    edited = [kinds.EDITED_SCORES(file=str(table))] if run.record.is_edited("calibrated") else []
    return replace(
        findings, submitted=next(iter(findings.systems)), notes=[*findings.notes, *edited]
    )


def _read_levels(run: TaskRun, covariate: str) -> dict[str, str]:
    """Returns each item's value of the covariate, from the run if it has it, else from the data."""
    docs = run.scored.docs
    if all(covariate in doc["groups"] for doc in docs):
        return {doc["id"]: doc["groups"][covariate] for doc in docs}
    split = Split.load(run.options.data, docs[0]["split"], run.options)
    levels = split.read_levels(covariate)
    if any(doc["id"] not in levels for doc in docs):
        raise InputError(f"{split.folder}: no longer has all of the run's items.")
    return levels
