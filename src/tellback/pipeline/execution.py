"""Carry out a run's stages in its folder."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from tellback.harness.asking import Asker, Spending, asking_in
from tellback.harness.evaluation import evaluate_task
from tellback.harness.workers import Worker
from tellback.models.spec import ModelSpec
from tellback.pipeline.calibrating import CalibrationStep
from tellback.pipeline.planning import Stage
from tellback.pipeline.result import Result, result_of
from tellback.runs.folder import RunFolder
from tellback.tasks.scored import Scored
from tellback.utils.errors import first_few
from tellback.utils.files import write_json, write_text
from tellback.utils.secrets import redact


def execute(
    stages: list[Stage],
    calibrations: list[CalibrationStep],
    model: ModelSpec | None,
    reader: ModelSpec | None,
    path: Path | None,
    seed: int,
    worker: Worker | None,
) -> list[Result]:
    """All the model's stages, then all the reader's. Results come in the order of `stages`."""
    specs = {s.label: spec for s in stages if (spec := reader if s.is_reading else model)}
    results: dict[str, Result] = {}
    with asking_in(path, seed, worker) as asker:
        if reader is not None and any(stage.captioner for stage in stages):
            asker.probe_before_spending(reader)
        try:
            asker.folder.begin({stage.label: _entry(stage, specs, seed) for stage in stages})
            for stage in sorted(stages, key=lambda stage: stage.is_reading):
                results[stage.label] = _run_stage(stage, specs[stage.label], asker, results)
            for step in calibrations:
                results[step.target.label]["calibration"] = step.run(asker.folder)
        except BaseException as error:
            asker.folder.mark_incomplete(redact(str(error)) or type(error).__name__)
            raise
    feeding = {stage.captioner.label for stage in stages if stage.captioner}
    feeding |= {step.train.label for step in calibrations}
    return [results[stage.label] for stage in stages if stage.label not in feeding]


def _entry(stage: Stage, specs: dict[str, ModelSpec], seed: int) -> dict[str, Any]:
    entry = stage.describe() | {"model": specs[stage.label].describe(), "seed": seed}
    if stage.captioner:
        entry["captioner"] = specs[stage.captioner.label].describe()
    return entry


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
    result = result_of(stage.benchmark, scored, list(dict.fromkeys(notes)))
    result["model"] = captioning["model"] if captioning else spec.name
    _write_outputs(stage, scored, folder)
    cost = asdict(spent) | {"cut_off": len(spent.cut_off)}
    summary = {"n": result["n"], "metrics": result["metrics"], "notes": result["notes"]}
    folder.update(stage.label, status="complete", replies=cost, **summary)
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
