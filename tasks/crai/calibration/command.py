"""`tellback calibrate`, and the step that `tellback run --calibrate` adds."""

from collections.abc import Sequence
from pathlib import Path

from more_itertools import always_iterable

from tellback.results.notes import Note, add_notes
from tellback.results.task_run import TaskRun
from tellback.stage import Stage
from tellback.tasks.benchmark import CalibrationFlags, FollowUp
from tellback.tasks.crai.calibration import fit as calibration
from tellback.tasks.crai.calibration.calibrator import Calibrator
from tellback.tasks.crai.calibration.fit import TRAIN_SPLIT, Split
from tellback.tasks.crai.calibration.judges import judge_at, judge_of
from tellback.tasks.crai.calibration.records import Calibration
from tellback.tasks.crai.tables import to_tsv
from tellback.tasks.options import user_path
from tellback.utils.errors import InputError
from tellback.utils.files import to_json, write_json, write_text
from tellback.utils.records.sheets import column_name

Sources = str | Path | Sequence[str | Path]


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
        Split.load(own.options.data, own.docs[0]["split"], own.count) for own in (on_train, stage)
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
