"""Carry out a run's stages in its folder."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from tellback.commands.calibrate import CalibrationStep
from tellback.commands.compare import report
from tellback.models.checks import check_spec
from tellback.models.size import parameter_count
from tellback.models.spec import ModelSpec
from tellback.runner.bridge import evaluate_task
from tellback.runner.checkpoints import Checkpoint
from tellback.runner.dispatch import Asker, Spending, asking_in
from tellback.runner.plan import Stage
from tellback.runner.result import Result, result_of
from tellback.runs.folder import RunFolder
from tellback.tasks.scored import Scored
from tellback.utils.errors import InputError, TellbackError, first_few
from tellback.utils.files import write_json, write_text
from tellback.utils.secrets import redact
from tellback.workers.local import Worker

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Plan:
    """All of a run but the model under test."""

    stages: list[Stage]
    calibrations: list[CalibrationStep]
    reader: ModelSpec | None
    seed: int
    report: bool

    @property
    def is_scored(self) -> bool:
        return any(stage.task.name in stage.benchmark.tasks for stage in self.stages)

    def check_reader(self) -> None:
        if first := next((stage for stage in self.stages if stage.is_reading), None):
            if self.reader is None:
                raise InputError(
                    f"{first.task.name} needs a text-only reader. Add --reader hf --reader_args "
                    f"pretrained=NAME, or only caption with --task {first.benchmark.caption_task}."
                )
            check_spec(self.reader, shows_images=False)

    def check_model(self, model: ModelSpec | None) -> None:
        if looking := [stage for stage in self.stages if not stage.is_reading]:
            if model is None:
                raise InputError(
                    f"{looking[0].task.name} needs a model. Add --model hf-multimodal "
                    "--model_args pretrained=NAME."
                )
            check_spec(model, shows_images=any(stage.task.shows_images for stage in looking))


class Execution:
    """One checkpoint's stages, in its folder."""

    def __init__(self, plan: Plan, checkpoint: Checkpoint, asker: Asker) -> None:
        self._plan, self._name, self._asker = plan, checkpoint.name, asker
        wanted = {s.label: plan.reader if s.is_reading else checkpoint.spec for s in plan.stages}
        self._specs = {label: spec for label, spec in wanted.items() if spec is not None}
        self._results: dict[str, Result] = {}
        if plan.reader is not None and any(stage.captioner for stage in plan.stages):
            asker.probe_before_spending(plan.reader)
        asker.folder.begin({stage.label: self._entry(stage) for stage in plan.stages})

    def _entry(self, stage: Stage) -> dict[str, Any]:
        entry = stage.describe() | {"name": self._name, "seed": self._plan.seed}
        entry["model"] = self._specs[stage.label].describe()
        if stage.captioner:
            entry["captioner"] = self._specs[stage.captioner.label].describe()
        return entry

    def run(self, *, reading: bool) -> None:
        """The model's stages, or the reader's."""
        try:
            for stage in (stage for stage in self._plan.stages if stage.is_reading == reading):
                result = _run_stage(stage, self._specs[stage.label], self._asker, self._results)
                result["model"] = self._name or result["model"]
                self._results[stage.label] = result
            for step in [] if reading else self._plan.calibrations:
                self._results[step.target.label]["calibration"] = step.run(self._asker.folder)
        except BaseException as error:
            self._asker.folder.mark_incomplete(redact(str(error)) or type(error).__name__)
            raise

    def results(self) -> list[Result]:
        """Those asked for, without the captioning and the train split that fed them."""
        feeding = {stage.captioner.label for stage in self._plan.stages if stage.captioner}
        feeding |= {step.train.label for step in self._plan.calibrations}
        return [self._results[s.label] for s in self._plan.stages if s.label not in feeding]


@contextmanager
def executing(
    plan: Plan, checkpoint: Checkpoint, path: Path | None, worker: Worker | None
) -> Iterator[Execution]:
    with asking_in(path, plan.seed, worker) as asker:
        yield Execution(plan, checkpoint, asker)


def write_report(plan: Plan, folders: list[Path], path: Path) -> dict[str, str]:
    """The scores are saved by now, so a report that cannot be made only draws a warning."""
    if not (plan.report and plan.is_scored):
        return {}
    try:
        return {"report": str(report(folders, output_path=path))}
    except (TellbackError, OSError, ValueError) as error:
        logger.warning("No report was written: %s", error)
        return {}


def _run_stage(stage: Stage, spec: ModelSpec, asker: Asker, earlier: dict[str, Result]) -> Result:
    folder, options = asker.folder, dict(stage.options)
    captioning = earlier[stage.captioner.label] if stage.captioner else None
    if stage.captioner:
        options["captions"] = str(folder.file(stage.captioner.label, "captions"))
        options["allow_missing"] = stage.captioner.limit is not None
    scored, notes = evaluate_task(
        asker, stage.task.name, spec, options, stage.gen_kwargs, stage.limit, stage.label
    )
    spent = asker.spent[stage.task.name]
    notes = [
        *notes,
        *_stage_notes(stage, spec, spent),
        *(captioning["notes"] if captioning else []),
    ]
    result = result_of(stage.benchmark, scored, notes)
    result["model"] = captioning["model"] if captioning else spec.name
    _write_outputs(stage, scored, folder)
    cost = asdict(spent) | {"cut_off": len(spent.cut_off)}
    model = spec.describe() | {"parameters": parameter_count(spec)}
    summary = {"n": result["n"], "metrics": result["metrics"], "notes": result["notes"]}
    folder.update(stage.label, status="complete", replies=cost, model=model, **summary)
    own_files = {k: str(folder.file(stage.label, k)) for k in folder.tasks[stage.label]["files"]}
    result["files"] = (captioning["files"] if captioning else {}) | own_files
    return result


def _write_outputs(stage: Stage, scored: Scored, folder: RunFolder) -> None:
    if stage.task.name == stage.benchmark.caption_task:
        captions = {doc["id"]: outcome["picked"] for doc, outcome in scored.marked()}
        write_json(folder.claim(stage.label, "captions", "captions.json"), captions)
        return
    for name, text in stage.benchmark.outputs(scored).items():
        write_text(folder.claim(stage.label, Path(name).stem, name), text)


def _stage_notes(stage: Stage, spec: ModelSpec, spent: Spending) -> list[str]:
    notes = []
    if stage.limit is not None:
        notes.append(
            f"--limit was set: {stage.task.name} covers its first {len(stage.docs)} items."
        )
    if spent.cut_off and not stage.is_reading:  # a reader is meant to be cut off after its letter
        notes.append(
            f"{stage.task.name}: the limit of {stage.gen_kwargs['max_gen_toks']} tokens cut off "
            f"replies for {len(spent.cut_off)} of {len(stage.docs)} items: "
            f"{first_few(spent.cut_off)}."
        )
    official = stage.benchmark.official_reader
    if stage.is_reading and official not in (None, spec.name):
        notes.append(f"The reader is {spec.name}; only scores read by {official} are official.")
    return notes
