"""The scored runs that a command's paths name, each under a name of its own."""

from collections.abc import Sequence
from pathlib import Path

from more_itertools import always_iterable

from tellback.runs.outputs import Output, outputs_at
from tellback.tasks.options import user_path
from tellback.tasks.registry import Registry
from tellback.tasks.task_run import TaskRun
from tellback.utils.errors import InputError

Runs = str | Path | Sequence[str | Path]


def run_paths(runs: Sequence[Runs]) -> list[Path]:
    return [user_path(path) for given in runs for path in always_iterable(given)]


def task_runs(outputs: Sequence[Output], registry: Registry) -> list[TaskRun]:
    """The tasks of one run, with each reader's joined to the captioning that fed it."""
    runs = [
        TaskRun(
            output.entry.tested_model or output.samples.stem,
            registry.find(output.entry.benchmark or output.entry.task),
            output,
        )
        for output in outputs
    ]
    captioning = {run.benchmark.name: run for run in runs if run.task == run.benchmark.caption_task}
    for run in runs:
        if run.entry.captioner and not run.entry.options.get("captions"):
            run.captioning_beside = captioning.get(run.benchmark.name)
    return runs


def load_runs(
    paths: Sequence[Path], registry: Registry, fresh: Sequence[TaskRun] = ()
) -> list[list[TaskRun]]:
    """`fresh` runs are in memory already, and lend their scoring to their files."""
    runs = [run for path in paths for run in _scored_at(path, registry)]
    in_memory = {run.output.samples: run for run in fresh}
    for own in (
        own for run in runs for task in run for own in (task, task.captioning_beside) if own
    ):
        if known := in_memory.get(own.output.samples):
            own.scored, own.options = known.scored, known.options
    for _, run in _namesakes(runs):
        for task in run:
            folder, model = task.output.samples.parent.resolve(), task.entry.model
            # Below its --output_path, the harness makes a folder named after the model.
            below = model.name.replace("/", "__") if model and not task.entry.benchmark else None
            task.name = folder.parent.name if folder.name == below else folder.name
    for number, run in _namesakes(runs):
        for task in run:
            task.name += f" ({number})"
    return runs


def _scored_at(path: Path, registry: Registry) -> list[list[TaskRun]]:
    runs = []
    for outputs in outputs_at(path):
        scored = [run for run in task_runs(outputs, registry) if run.task in run.benchmark.tasks]
        runs.append([run for run in scored if not run.entry.preparatory] or scored)
    if not any(runs):
        raise InputError(
            f"{path}: holds no complete score. If its run stopped early, run that command again. "
            "Under lm_eval, add --log_samples; captions also need a reader's run."
        )
    return [run for run in runs if run]


def _namesakes(runs: Sequence[list[TaskRun]]) -> list[tuple[int, list[TaskRun]]]:
    """The numbered runs that share their name and a benchmark with another."""
    keys = [{(task.name, task.benchmark.family) for task in run} for run in runs]
    numbered = enumerate(zip(runs, keys, strict=True), 1)
    return [(n, run) for n, (run, own) in numbered if sum(bool(own & other) for other in keys) > 1]
