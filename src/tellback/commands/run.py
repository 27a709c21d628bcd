"""`tellback run`: every stage in order, each model loaded once."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import fields
from functools import partial
from inspect import signature
from pathlib import Path
from typing import Any

from more_itertools import unique_everseen

from tellback.results.encodings import encoding_notes
from tellback.results.folder import is_sweep_folder
from tellback.results.notes import add_notes
from tellback.runner.checkpoints import Checkpoint, Models, in_folders, read_checkpoints
from tellback.runner.config import with_config
from tellback.runner.dry_run import DryRun
from tellback.runner.dry_run import dry_run as plan_only
from tellback.runner.plan import Plan, plan
from tellback.runner.race import check_race
from tellback.runner.result import Result, Sweep
from tellback.runner.selection import (
    Captions,
    Data,
    caption_files,
    captioners,
    captions_as_files,
    data_as_files,
    select,
    share_out,
)
from tellback.runner.settings import PerBenchmark, RunSettings, names_in
from tellback.runner.sweep import run_one, sweep
from tellback.runner.wandb_log import WandbLog
from tellback.tasks.options import user_path
from tellback.tasks.registry import IncludePath, Registry
from tellback.utils.arguments import Arguments, parse_arguments
from tellback.utils.errors import InputError
from tellback.utils.files import digest
from tellback.utils.files.guesses import collected_guesses
from tellback.utils.garbage import seldom_collected
from tellback.workers.job import Worker
from tellback.workers.ray_cluster import ray_team

Outcome = Result | list[Result] | Sweep | DryRun


def run(
    benchmark: str | Sequence[str] = (),
    *,
    model: Any = None,
    model_args: Arguments | Sequence[Arguments] = None,
    models: Models = None,
    reader: Any = None,
    reader_args: Arguments = None,
    checker: Any = None,
    checker_args: Arguments = None,
    checker_processor_args: Arguments = None,
    checker_gen_kwargs: Arguments = None,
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
    calibrator: str | Path | None = None,
    stock: bool = False,
    report: bool = True,
    ray_address: str | None = None,
    workers: int | Worker | None = None,
    output_path: str | Path | None = None,
    include_path: IncludePath = None,
    wandb_args: Arguments = None,
    log_samples: bool = False,
    race: bool = False,
    dry_run: bool = False,
    config: str | Path | None = None,
) -> Outcome:
    """Run one or more benchmarks. Several results come as a list.

    `model`, `reader` and `checker` are each a harness back end's name, a harness model, or a
    transformers model in memory, which stays usable. `data` may be a list of rows, and `captions` a
    mapping from ids to captions. Without `output_path` nothing is kept. Several
    checkpoints, as lists, in the YAML file `models` or as several `captions`, give their `runs`,
    those that `failed`, and the comparison. So does one checkpoint added to a sweep's folder.
    `config` is a YAML file of settings, which any keyword that is not at its default overrides.
    """
    given = dict(locals())
    if given.pop("config"):
        defaults = signature(run).parameters
        given = {k: v for k, v in given.items() if not _is_default(v, defaults[k].default)}
        given = with_config(str(config), given)
    return run_with(given)


def _is_default(value: object, default: object) -> bool:
    return isinstance(value, type(default)) and value == default


@seldom_collected()
def run_with(given: Mapping[str, Any]) -> Outcome:
    registry, keys = Registry(given.get("include_path")), {f.name for f in fields(RunSettings)}
    names = [name for known in registry.benchmarks for name in (known.name, *known.all_tasks)]
    files = {
        "captions": captions_as_files(
            given.get("captions"), [*names, *names_in(given.get("benchmark"))]
        ),
        "data": data_as_files(given.get("data")),
    }
    settings = RunSettings(**{name: given[name] for name in keys & given.keys()} | files)
    with collected_guesses() as guesses:
        plans = _plans(settings, registry)
    checkpoint, first = plans[0]
    first.check_readers()
    if checkpoint.name is None:
        first.check_model(checkpoint.spec)
    if settings.race:
        check_race([planned for _, planned in plans])
    if settings.dry_run:
        return plan_only(plans)
    logged = parse_arguments(settings.wandb_args, "--wandb_args")
    log = WandbLog(logged, settings.log_samples) if logged else None
    with _team(settings) as team:
        if not checkpoint.name:
            return run_one(checkpoint, first, team, log)
        swept = sweep(plans, team, log)
    # Every other file's note stands with the stage that read it.
    models = user_path(str(settings.models))
    add_notes(swept, encoding_notes(guess for guess in guesses if guess.path == models))
    return swept


def _plans(settings: RunSettings, registry: Registry) -> list[tuple[Checkpoint, Plan]]:
    """In a sweep, each checkpoint has the name of its folder."""
    readers, folder = settings.readers, settings.folder
    selected = partial(select, registry, names_in(settings.benchmark), names_in(settings.task))
    files = caption_files(settings.captions, selected())

    def plan_with(captions: Mapping[str, Path], gen_kwargs: Mapping[str, Any]) -> Plan:
        selections, lacking = selected(), files.keys() - captions.keys()
        flags = {"data": settings.data, "split": settings.split, "captions": captions}
        share_out(selections, settings.options, **flags)
        having = [selection for selection in selections if selection.benchmark.name not in lacking]
        return plan(settings, registry, having, readers, gen_kwargs)

    checkpoints, is_sweep = read_checkpoints(
        settings.shared,
        settings.model,
        settings.model_args,
        settings.processor_args,
        settings.models,
    )
    has_several_files = any(len(paths) > 1 for paths in files.values())
    has_a_model, joins = checkpoints[0].spec is not None, bool(folder and is_sweep_folder(folder))
    if has_several_files and has_a_model:
        raise InputError(
            "With several --captions, each file stands for a model, and no model is run. Leave "
            "out --model_args."
        )
    if has_several_files or (files and joins and not has_a_model):
        plans = [
            (one, plan_with(one.captions, {})) for one in in_folders(captioners(files), folder)
        ]
        for _, planned in plans:
            planned.check_model(None)
        return plans
    captions, by_decoding = {name: paths[0] for name, paths in files.items()}, dict[str, Plan]()
    for own in unique_everseen((checkpoint.gen_kwargs for checkpoint in checkpoints), digest):
        by_decoding[digest(own)] = shared = plan_with(captions, own)
    if is_sweep and any(stage.task.reads and not stage.reads for stage in shared.stages):
        raise InputError(
            "--captions cannot stand for several models at once. Leave out --captions, or name "
            "only one model."
        )
    named = in_folders(checkpoints, folder) if is_sweep or (joins and has_a_model) else checkpoints
    return [(checkpoint, by_decoding[digest(checkpoint.gen_kwargs)]) for checkpoint in named]


def _team(settings: RunSettings) -> AbstractContextManager[Worker | None]:
    if isinstance(settings.workers, int):
        return ray_team(settings.ray_address or "local", settings.workers)
    return nullcontext(settings.workers)
