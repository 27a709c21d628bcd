"""`tellback run`: every stage in order, each model loaded once."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from more_itertools import always_iterable

from tellback.analysis.loading import load_runs
from tellback.models.spec import ModelArguments
from tellback.results.folder import report_path
from tellback.results.notes import add_notes
from tellback.results.sweep_folder import is_sweep_folder
from tellback.runner.captioners import (
    Captions,
    Data,
    caption_files,
    captioners,
    captions_as_files,
    data_as_files,
)
from tellback.runner.checkpoints import Checkpoint, in_folders, read_checkpoints
from tellback.runner.command_line import command_line
from tellback.runner.dispatch import dispatching
from tellback.runner.execute import Execution, write_report
from tellback.runner.plan import Plan, Planner, add_follow_ups
from tellback.runner.result import Result, Sweep, forget_files
from tellback.runner.selection import select, share_out
from tellback.runner.sweep import sweep
from tellback.runner.wandb_log import WandbLog
from tellback.tasks.benchmark import CalibrationFlags
from tellback.tasks.options import user_path
from tellback.tasks.registry import IncludePath, Registry
from tellback.utils.arguments import Arguments, parse_arguments
from tellback.utils.errors import InputError
from tellback.utils.garbage import seldom_collected
from tellback.workers.job import Worker
from tellback.workers.ray_cluster import ray_team

PerBenchmark = str | Path | Mapping[str, str | Path] | None


@seldom_collected()
def run(
    benchmark: str | Sequence[str],
    *,
    model: Any = None,
    model_args: Arguments | Sequence[Arguments] = None,
    models: str | Path | None = None,
    reader: Any = None,
    reader_args: Arguments = None,
    captions: Captions = None,
    data: Data = None,
    split: PerBenchmark = None,
    task: str | Sequence[str] | None = None,
    options: Mapping[str, Any] | None = None,
    processor_args: Arguments = None,
    gen_kwargs: Arguments = None,
    reader_gen_kwargs: Arguments = None,
    batch_size: int | str | None = None,
    device: str | None = None,
    limit: float | None = None,
    seed: int = 1234,
    chat_template: bool = True,
    calibrate: bool = False,
    alpha: float | None = None,
    covariate: str | None = None,
    stock: bool = False,
    report: bool = True,
    ray_address: str | None = None,
    workers: int | Worker | None = None,
    output_path: str | Path | None = None,
    include_path: IncludePath = None,
    wandb_args: Arguments = None,
    log_samples: bool = False,
) -> Result | list[Result] | Sweep:
    """Run one or more benchmarks. Several results come as a list.

    `model` and `reader` are each a harness back end's name, a harness model, or a transformers
    model in memory, which stays usable. `data` may be a list of rows, and `captions` a mapping from
    ids to captions. Without `output_path` nothing is kept. Several
    checkpoints, as lists, in the YAML file `models` or as several `captions`, give their `runs`,
    those that `failed`, and the comparison. So does one checkpoint added to a sweep's folder.
    """
    keywords, registry = dict(locals()), Registry(include_path)
    names = [name for known in registry.benchmarks for name in (known.name, *known.all_tasks)]
    keywords["data"] = data_files = data_as_files(data)
    keywords["captions"] = given = captions_as_files(captions, [*names, *_listed(benchmark)])
    command = command_line(keywords)
    if limit is not None and not limit > 0:
        raise InputError(f"--limit is {limit}. Give a count, or a share between 0 and 1.")
    if not calibrate and (alpha is not None or covariate):
        raise InputError(
            "--alpha and --covariate only apply to a calibration. Add --calibrate, or leave them "
            "out."
        )
    folder = user_path(output_path) if output_path else None
    planner = Planner(
        limit,
        parse_arguments(gen_kwargs, "--gen_kwargs"),
        parse_arguments(reader_gen_kwargs, "--reader_gen_kwargs"),
        [name for known in registry.benchmarks for name in known.all_tasks],
    )
    shared = ModelArguments(batch_size, device, chat_template, stock)
    reading = shared.reader(reader, reader_args)
    files = caption_files(given, select(registry, _listed(benchmark), _listed(task)))

    def plan_with(own_captions: Mapping[str, Path]) -> Plan:
        selections = select(registry, _listed(benchmark), _listed(task))
        share_out(selections, options, data=data_files, split=split, captions=own_captions)
        lacking = files.keys() - own_captions.keys()
        steps = [
            step for s in selections if s.benchmark.name not in lacking for step in planner.steps(s)
        ]
        if calibrate:
            add_follow_ups(steps, CalibrationFlags(alpha, covariate))
        return Plan(registry, steps, reading, seed, report, command)

    checkpoints, is_sweep = read_checkpoints(shared, model, model_args, processor_args, models)
    plans = _plans(checkpoints, is_sweep, files, plan_with, folder)

    checkpoint, plan = plans[0]
    plan.check_reader()
    log = WandbLog(parse_arguments(wandb_args, "--wandb_args"), log_samples) if wandb_args else None
    if checkpoint.name is not None:
        with _team(ray_address, workers) as team:
            return sweep(plans, folder, team, log)
    plan.check_model(checkpoint.spec)
    with _team(ray_address, workers) as team, dispatching(folder, seed, team) as dispatcher:
        execution = Execution(plan, checkpoint, dispatcher)
        execution.run(reading=False)
        execution.run(reading=True)
        finished = list(execution.finished.values())
        notes = log.send([finished]) if log else []
    results, page = execution.results(), {}
    if folder and report and plan.is_scored:
        page = {"report": str(report_path(folder))}
        if not (execution.is_unchanged and report_path(folder).exists()):
            page = write_report(partial(load_runs, [folder], registry, finished), folder)
    for result in results:
        result["files"] |= page
        add_notes(result, notes)
        if folder is None:
            forget_files(result)
    return results[0] if len(results) == 1 else results


def _plans(
    checkpoints: Sequence[Checkpoint],
    is_sweep: bool,
    files: Mapping[str, Sequence[Path]],
    plan_with: Callable[[Mapping[str, Path]], Plan],
    folder: Path | None,
) -> list[tuple[Checkpoint, Plan]]:
    """In a sweep, each checkpoint has the name of its folder."""
    has_several_files = any(len(own) > 1 for own in files.values())
    has_a_model, joins = checkpoints[0].spec is not None, bool(folder and is_sweep_folder(folder))
    if has_several_files and has_a_model:
        raise InputError(
            "With several --captions, each file stands for a model, and no model is run. Leave "
            "out --model_args."
        )
    if has_several_files or (files and joins and not has_a_model):
        plans = [(own, plan_with(own.captions)) for own in in_folders(captioners(files), folder)]
        for _, plan in plans:
            plan.check_model(None)
        return plans
    plan = plan_with({name: own[0] for name, own in files.items()})
    if is_sweep and any(step.is_reading and not step.captioner for step in plan.steps):
        raise InputError(
            "--captions cannot stand for several models at once. Leave out --captions, or name "
            "only one model."
        )
    named = in_folders(checkpoints, folder) if is_sweep or (joins and has_a_model) else checkpoints
    return [(checkpoint, plan) for checkpoint in named]


def _team(
    address: str | None, workers: int | Worker | None
) -> AbstractContextManager[Worker | None]:
    if isinstance(workers, int):
        return ray_team(address or "local", workers)
    if address is not None:
        raise InputError("--ray_address needs --workers N, and does not go with torchrun.")
    return nullcontext(workers)


def _listed(names: str | Sequence[str] | None) -> list[str]:
    return [name.strip() for entry in always_iterable(names) for name in entry.split(",")]
