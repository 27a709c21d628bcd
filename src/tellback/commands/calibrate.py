"""`tellback calibrate`, and the step that `tellback run --calibrate` adds."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tellback.runner.plan import Planner, Stage
from tellback.runs.folder import RunFolder
from tellback.tasks.crai.calibration import fit as calibration
from tellback.tasks.crai.calibration.calibrator import Calibrator
from tellback.tasks.crai.calibration.fit import TRAIN_SPLIT, Calibration, Judge, Split
from tellback.tasks.crai.tables import read_judgements, to_tsv
from tellback.tasks.options import user_path
from tellback.utils.errors import InputError
from tellback.utils.files import write_json, write_text
from tellback.utils.records import column_name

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
        raise InputError("A saved calibrator has its own alpha and covariate. Leave them out.")
    target = Split.load(data, split)
    notes: list[str] = []
    if calibrator is None:
        judges = [_judge(path, TRAIN_SPLIT) for path in trained]
        column = column_name(covariate or "version")
        fitted, notes = calibration.fit(Split.load(data, TRAIN_SPLIT), judges, column, alpha)
    else:
        fitted = Calibrator.load(user_path(calibrator))
    predictions, result = calibration.apply(fitted, target, [_judge(p, split) for p in applied])
    result |= {"notes": notes + result["notes"], "files": {}}
    if output_path is not None:
        paths = _output_paths(user_path(output_path), with_calibrator=calibrator is None)
        tables = user_path(data).glob("*/[cg]*.tsv")  # captions and gold
        inputs = {path.resolve() for path in [*trained, *applied, *tables]}
        if overwritten := [path for path in paths.values() if path.resolve() in inputs]:
            raise InputError(f"{overwritten[0]}: is an input. Choose another --output_path.")
        write_text(paths["predictions"], to_tsv(predictions))
        if "calibrator" in paths:
            write_json(paths["calibrator"], fitted.model_dump())
        result["files"] = {kind: str(path) for kind, path in paths.items()}
    return result


def _paths(sources: Sources | None) -> list[Path]:
    return [user_path(s) for s in ([sources] if isinstance(sources, str | Path) else sources or [])]


def _output_paths(path: Path, *, with_calibrator: bool) -> dict[str, Path]:
    if path.suffix == ".json":
        paths = {"predictions": path.with_suffix(".tsv"), "calibrator": path}
    else:
        paths = {"predictions": path, "calibrator": path.parent / f"{path.stem}.calibrator.json"}
    return paths if with_calibrator else {"predictions": paths["predictions"]}


def _judge(path: Path, split: str) -> Judge:
    if not path.is_dir():
        return Judge(str(path), read_judgements(path))
    folder = RunFolder.existing(path)
    return _judge_in(folder, folder.find("crai", split=split))


def _judge_in(folder: RunFolder, label: str) -> Judge:
    entry = folder.tasks[label]
    name = f"{entry['model']['name']} ({entry['task']})"
    return Judge(str(folder.path), read_judgements(folder.file(label, "predictions")), name)


@dataclass(frozen=True)
class CalibrationStep:
    """Fits on one stage of a run, and predicts another."""

    train: Stage
    target: Stage
    covariate: str
    alpha: float | None

    def _split(self, stage: Stage) -> Split:
        return Split.load(stage.options.get("data"), str(stage.split), stage.limit)

    def check(self) -> None:
        train, target = self._split(self.train), self._split(self.target)
        calibration.check_train(train, self.covariate, self.alpha)
        calibration.refuse_leakage(train.photos(), target)
        target.levels(self.covariate)

    def run(self, folder: RunFolder) -> Calibration:
        trained, judged = (_judge_in(folder, stage.label) for stage in (self.train, self.target))
        fitted, notes = calibration.fit(
            self._split(self.train), [trained], self.covariate, self.alpha
        )
        predictions, result = calibration.apply(fitted, self._split(self.target), [judged])
        names = ("calibrated.tsv", "calibrator.json", "calibration.json")
        paths = {Path(n).stem: folder.claim(self.target.label, Path(n).stem, n) for n in names}
        result["notes"] = notes + result["notes"]
        write_text(paths["calibrated"], to_tsv(predictions))
        write_json(paths["calibrator"], fitted.model_dump())
        write_json(paths["calibration"], result)
        return result | {"files": {kind: str(path) for kind, path in paths.items()}}


def plan_calibrations(
    planner: Planner, stages: Sequence[Stage], covariate: str | None, alpha: float | None
) -> list[CalibrationStep]:
    steps = []
    for target in (stage for stage in stages if stage.benchmark.name == "crai"):
        options = target.options | {"split": TRAIN_SPLIT}
        (train,) = planner.stages(target.benchmark, [target.task.name], options)
        steps.append(CalibrationStep(train, target, column_name(covariate or "version"), alpha))
        steps[-1].check()
    if not steps:
        raise InputError("--calibrate belongs to the benchmark crai. Leave it out.")
    return steps
