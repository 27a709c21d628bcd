"""`tellback run`: every stage in order, each model loaded once."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

from tellback.commands.calibrate import plan_calibrations
from tellback.runner.checkpoints import read_checkpoints
from tellback.runner.plan import Planner, options_by_benchmark
from tellback.runner.result import Result
from tellback.runner.specs import Specs
from tellback.tasks.benchmark import load_benchmark
from tellback.tasks.options import user_path
from tellback.utils.arguments import Arguments, parse_arguments
from tellback.utils.errors import InputError, unknown
from tellback.workers.local import Worker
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
) -> Result | list[Result] | dict[str, Any]:
    """Run one or more benchmarks. Several results come as a list.

    `model` and `reader` are each a harness back end's name, a harness model, or a transformers
    model in memory, which stays usable. Without `output_path` nothing is kept. Several
    checkpoints, as lists or in the YAML file `models`, give their `runs`, those that `failed`, and
    the comparison.
    """
    if limit is not None and not limit > 0:
        raise InputError(f"--limit is {limit}. Give a count, or a share between 0 and 1.")
    benchmarks = [load_benchmark(name) for name in dict.fromkeys(_listed(benchmark))]
    known_tasks = [name for chosen in benchmarks for name in chosen.all_tasks]
    task_names = list(dict.fromkeys(_listed(task)))
    for name in set(task_names).difference(known_tasks):
        raise unknown("task", name, known_tasks)
    flags = {"data": data, "split": split, "captions": captions}
    shares = options_by_benchmark(benchmarks, options or {}, flags)
    planner = Planner(
        limit,
        parse_arguments(gen_kwargs, "--gen_kwargs"),
        parse_arguments(reader_gen_kwargs, "--reader_gen_kwargs"),
    )
    stages = [s for b in benchmarks for s in planner.stages(b, task_names, shares[b.name])]
    if not calibrate and (alpha is not None or covariate):
        raise InputError("--alpha and --covariate belong to --calibrate. Add it.")
    calibrations = plan_calibrations(planner, stages, covariate, alpha) if calibrate else []
    stages += [step.train for step in calibrations]

    specs = Specs(batch_size, device, chat_template, stock)
    checkpoints = read_checkpoints(specs, model, model_args, processor_args, models)
    several = checkpoints[0].name is not None
    if several and any(stage.is_reading and not stage.captioner for stage in stages):
        raise InputError("--captions are one model's. Leave them out, or name only one model.")

    # These import the harness, which takes a second that other commands should not pay.
    from tellback.runner.execute import Plan, executing, write_report
    from tellback.runner.sweep import sweep

    plan = Plan(stages, calibrations, specs.reader(reader, reader_args), seed, report)
    plan.check_reader()
    folder = user_path(output_path) if output_path else None
    if several:
        with _team(ray_address, workers) as team:
            return sweep(plan, checkpoints, folder, team)
    plan.check_model(checkpoints[0].spec)
    with _team(ray_address, workers) as team, executing(plan, checkpoints[0], folder, team) as own:
        own.run(reading=False)
        own.run(reading=True)
    results = own.results()
    page = write_report(plan, [folder], folder / "report.html") if folder else {}
    for result in results:
        result["files"] = result["files"] | page if folder else {}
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
    given = [names] if isinstance(names, str) else names or []
    return [name.strip() for entry in given for name in entry.split(",")]
