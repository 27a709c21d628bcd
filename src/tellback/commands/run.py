"""`tellback run`: every stage in order, each model loaded once."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from inspect import signature
from typing import Any, ParamSpec, cast

from tellback.results.encodings import build_encoding_notes
from tellback.results.notes import add_notes
from tellback.runner.config import merge_with_config
from tellback.runner.dry_run import DryRun, estimate_run
from tellback.runner.given_captions import save_captions_as_files
from tellback.runner.planner import plan_command
from tellback.runner.race import validate_race
from tellback.runner.result import Result, Sweep
from tellback.runner.selection import save_rows_as_files
from tellback.runner.settings import DEFAULTS, RunSettings, split_names
from tellback.runner.sweep import run_checkpoint, run_sweep
from tellback.runner.wandb_log import WandbLog
from tellback.tasks.options import user_path
from tellback.tasks.registry import Registry
from tellback.utils.arguments import parse_arguments
from tellback.utils.files.guesses import collect_encoding_guesses
from tellback.utils.garbage import reduce_garbage_collection
from tellback.workers.job import Worker
from tellback.workers.ray_cluster import start_ray_team

RunOutput = Result | list[Result] | Sweep | DryRun
P = ParamSpec("P")


def _take_parameters_of(
    source: Callable[P, object],
) -> Callable[[Callable[..., RunOutput]], Callable[P, RunOutput]]:
    """Returns a decorator that shows the parameters of `source` to `help` and to type checkers."""

    def decorate(function: Callable[..., RunOutput]) -> Callable[P, RunOutput]:
        parameters = [
            parameter.replace(annotation=parameter.empty)
            for parameter in signature(source).parameters.values()
        ]
        cast(Any, function).__signature__ = signature(function).replace(parameters=parameters)
        return function

    return decorate


@_take_parameters_of(RunSettings)
def run(*args: Any, **kwargs: Any) -> RunOutput:
    """Runs one or more benchmarks. Several results come as a list.

    `model`, `reader` and `checker` are each a harness backend's name, a harness model, or a
    transformers model in memory, which stays usable. `data` may be a list of rows or of several
    sets' paths, and `captions` a mapping from ids to captions. Without `output_path` nothing is
    kept. Several checkpoints, as lists, in the YAML file `models` or as several `captions`, give
    their `runs`, those that `failed`, and the comparison. So does one checkpoint added to a sweep's
    folder. `config` is a YAML file of settings, which any keyword not at its default overrides.
    """
    keywords = signature(run).bind(*args, **kwargs).arguments
    if config := keywords.pop("config", None):
        changed = {k: v for k, v in keywords.items() if not _is_default(v, DEFAULTS[k])}
        keywords = merge_with_config(config, changed)
    return run_keywords(keywords)


def _is_default(value: object, default: object) -> bool:
    return isinstance(value, type(default)) and value == default


@reduce_garbage_collection()
def run_keywords(keywords: Mapping[str, Any]) -> RunOutput:
    """Runs the command that these keywords of `run` describe. Other keys are ignored."""
    given = {name: value for name, value in keywords.items() if name in DEFAULTS}
    registry = Registry(given.get("include_path"))
    benchmarks = [benchmark.name for benchmark in registry.benchmarks]
    names = [*benchmarks, *registry.task_names, *split_names(given.get("benchmark"))]
    given["captions"] = save_captions_as_files(given.get("captions"), names)
    given["data"] = save_rows_as_files(given.get("data"))
    settings = RunSettings(**given)
    with collect_encoding_guesses() as guesses:
        command = plan_command(settings, registry)
    if settings.race:
        validate_race(command)
    if settings.dry_run:
        return estimate_run(command)
    wandb_args = parse_arguments(settings.wandb_args, "--wandb_args")
    log = WandbLog(wandb_args, settings.log_samples) if wandb_args else None
    with _start_workers(settings) as worker:
        if not command.is_sweep:
            return run_checkpoint(command, worker, log)
        sweep = run_sweep(command, worker, log)
    # The note on any other file's encoding belongs to the stage that read that file.
    models_file = user_path(str(settings.models))
    add_notes(sweep, build_encoding_notes(guess for guess in guesses if guess.path == models_file))
    return sweep


def _start_workers(settings: RunSettings) -> AbstractContextManager[Worker | None]:
    """Returns a context with a team of Ray workers, or with whatever worker the settings have."""
    if isinstance(settings.workers, int):
        return start_ray_team(settings.ray_address or "local", settings.workers)
    return nullcontext(settings.workers)
