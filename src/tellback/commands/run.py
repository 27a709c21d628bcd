"""`tellback run`: every stage in order, each model loaded once."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

from more_itertools import always_iterable

from tellback.models.arguments import ModelArguments
from tellback.runner.checkpoints import read_checkpoints
from tellback.runner.dispatch import dispatching
from tellback.runner.plan import Plan, Planner, add_follow_ups
from tellback.runner.result import Result, Sweep, forget_files
from tellback.runner.selection import select, share_out
from tellback.tasks.benchmark import CalibrationFlags
from tellback.tasks.options import user_path
from tellback.tasks.registry import IncludePath, Registry
from tellback.utils.arguments import Arguments, parse_arguments
from tellback.utils.errors import InputError
from tellback.workers.job import Worker
from tellback.workers.ray_cluster import ray_team

PerBenchmark = str | Path | Mapping[str, str | Path] | None


def run(
    benchmark: str | Sequence[str],
    *,
    model: Any = None,
    model_args: Arguments | Sequence[Arguments] = None,
    models: str | Path | None = None,
    reader: Any = None,
    reader_args: Arguments = None,
    captions: PerBenchmark = None,
    data: PerBenchmark = None,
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
) -> Result | list[Result] | Sweep:
    """Run one or more benchmarks. Several results come as a list.

    `model` and `reader` are each a harness back end's name, a harness model, or a transformers
    model in memory, which stays usable. Without `output_path` nothing is kept. Several
    checkpoints, as lists or in the YAML file `models`, give their `runs`, those that `failed`, and
    the comparison.
    """
    if limit is not None and not limit > 0:
        raise InputError(f"--limit is {limit}. Give a count, or a share between 0 and 1.")
    if not calibrate and (alpha is not None or covariate):
        raise InputError("--alpha and --covariate belong to --calibrate. Add it.")
    registry = Registry(include_path)
    selections = select(registry, _listed(benchmark), _listed(task))
    share_out(selections, options, data=data, split=split, captions=captions)
    planner = Planner(
        limit,
        parse_arguments(gen_kwargs, "--gen_kwargs"),
        parse_arguments(reader_gen_kwargs, "--reader_gen_kwargs"),
        [name for known in registry.benchmarks for name in known.all_tasks],
    )
    steps = [step for selection in selections for step in planner.steps(selection)]
    if calibrate:
        add_follow_ups(steps, CalibrationFlags(alpha, covariate))

    shared = ModelArguments(batch_size, device, chat_template, stock)
    checkpoints = read_checkpoints(shared, model, model_args, processor_args, models)
    several = checkpoints[0].name is not None
    if several and any(step.is_reading and not step.captioner for step in steps):
        raise InputError("--captions are one model's. Leave them out, or name only one model.")

    # These import the harness, which takes a second that other commands should not pay.
    from tellback.runner.execute import Execution, write_report
    from tellback.runner.sweep import sweep

    plan = Plan(registry, steps, shared.reader(reader, reader_args), seed, report)
    plan.check_reader()
    folder = user_path(output_path) if output_path else None
    if several:
        with _team(ray_address, workers) as team:
            return sweep(plan, checkpoints, folder, team)
    plan.check_model(checkpoints[0].spec)
    with _team(ray_address, workers) as team, dispatching(folder, seed, team) as dispatcher:
        execution = Execution(plan, checkpoints[0], dispatcher)
        execution.run(reading=False)
        execution.run(reading=True)
    results = execution.results()
    page = write_report(plan, {folder: execution}, folder) if folder else {}
    for result in results:
        result["files"] |= page
        if folder is None:
            forget_files(result)
    return results[0] if len(results) == 1 else results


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
