"""The commands that produce scores."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from inspect import Parameter, signature
from pathlib import Path
from typing import Annotated, Any, cast

from typer import Argument, Context, Option

import tellback
from tellback.cli import flags
from tellback.cli.output import call_and_print, print_line, run_command, show_files, show_results
from tellback.commands.run import RunOutput, run_keywords
from tellback.runner.config import merge_with_config
from tellback.runner.flag_kinds import parse_value
from tellback.runner.result import Result
from tellback.runner.settings import DEFAULTS, FLAGS
from tellback.runner.sweep import PartlyFailedError, defer_reports
from tellback.tasks.registry import BUILT_IN
from tellback.utils.errors import InputError, RunError, TellbackError
from tellback.utils.logs import use_plain_logs_if_redirected
from tellback.workers import torchrun

_BENCHMARKS = f"{', '.join(BUILT_IN)}, or one from --include_path or an installed package."


def path(as_json: flags.Json = False) -> None:
    """Print the folder for lm_eval's --include_path."""
    call_and_print(tellback.path, print, as_json=as_json)


def _add_run_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Gives a typer command a flag for each run setting, in place of its `**` parameter."""
    context, benchmark, *others, _ = signature(command).parameters.values()
    settings = [
        Parameter(
            name,
            Parameter.KEYWORD_ONLY,
            default=DEFAULTS[name],
            annotation=Annotated[flag.kind.flag_type | None, flags.declare_option(name)],
        )
        for name, flag in FLAGS.items()
    ]
    parameters = [context, benchmark, *settings, *others]
    cast(Any, command).__signature__ = signature(command).replace(parameters=parameters)
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return command


@_add_run_flags
def run(
    context: Context,
    benchmark: Annotated[list[str] | None, Argument(help=_BENCHMARKS)] = None,
    *,
    option: flags.TaskOptions = None,
    metadata: flags.Metadata = None,
    verbose: flags.Verbose = False,
    as_json: flags.Json = False,
    **_: Any,
) -> None:
    """Run all stages of one or more benchmarks. Run it again to resume."""
    keywords = _read_run_keywords(context)
    verbose = verbose or keywords.get("verbose", False)
    as_json = as_json or keywords.get("as_json", False)
    if not (keywords.get("output_path") or keywords.get("dry_run")):
        raise InputError("A run needs a folder for its replies and results. Add --output_path DIR.")
    use_plain_logs_if_redirected()
    is_launched, workers = torchrun.is_launched(), keywords.get("workers")
    if workers is not None and is_launched:
        raise InputError("--workers starts Ray workers. Leave it out under torchrun.")
    errors: list[TellbackError] = []

    def run_and_collect_errors() -> RunOutput:
        try:
            output = run_keywords(keywords | {"workers": team})
        except PartlyFailedError as error:
            errors.append(error)
            return error.results
        errors.extend(_list_checkpoint_errors(output))
        return output

    with torchrun.join_launched_team() if is_launched else nullcontext(workers) as team:
        if team is None and is_launched:
            return  # rank 0 prints the results
        with defer_reports(is_wanted=not as_json) as reports:  # JSON names the report
            show = partial(show_results, verbose=verbose)
            call_and_print(run_and_collect_errors, show, as_json=as_json)
    for write_report in reports:
        call_and_print(write_report, show_files, as_json=False)
    if errors:
        raise errors[0]


def _read_run_keywords(context: Context) -> dict[str, Any]:
    """Returns the keywords of `tellback.run` that the flags and any --config file give."""
    keywords = flags.read_keywords(context)
    for name, flag in FLAGS.items():
        if flag.kind.is_per_benchmark:
            keywords[name] = parse_value(flag.kind, keywords[name], f"--{name}")
    if not (config := keywords.pop("config")):
        return keywords
    explicit = {k: v for k, v in keywords.items() if flags.is_on_command_line(context, k)}
    if keywords["options"]:
        explicit["options"] = keywords["options"]
    return merge_with_config(config, explicit)


def _list_checkpoint_errors(output: RunOutput) -> list[TellbackError]:
    """Returns an error that names the checkpoints which failed or would fail, if there are any."""
    if isinstance(output, list):
        return []
    if "refused" in output and (refused := output["refused"]):
        return [InputError(" ".join(f"{name} would fail: {why}" for name, why in refused.items()))]
    if "failed" in output and (failed := output["failed"]):
        return [RunError(" ".join(f"{name} failed: {why}" for name, why in failed.items()))]
    return []


def score(
    context: Context,
    benchmark: Annotated[str, Argument(help=_BENCHMARKS)],
    predictions: Annotated[
        Path, Option(help="Saved replies, a judge's scores, a samples file or a run folder.")
    ],
    data: flags.Data = None,
    split: flags.Split = None,
    task: flags.Task = None,
    option: flags.TaskOptions = None,
    metadata: flags.Metadata = None,
    calibrate: flags.Calibrate = False,
    alpha: flags.Alpha = None,
    covariate: flags.Covariate = None,
    calibrator: flags.Calibrator = None,
    output_path: flags.OutputFolder = None,
    verbose: flags.Verbose = False,
    include_path: flags.IncludePath = None,
    as_json: flags.Json = False,
) -> None:
    """Score saved replies or a judge's scores, with no model."""
    run_command(tellback.score, context, partial(show_results, verbose=verbose))


def demo(
    output_path: Annotated[
        Path, Option("--output_path", metavar="DIR", help="The folder to write to.")
    ] = Path("tellback-demo"),
    device: flags.Device = None,
    verbose: flags.Verbose = False,
    as_json: flags.Json = False,
) -> None:
    """Run small models on built-in data. Needs no account or API key."""
    from tellback.demo import DISCLAIMER, run_demo

    def show(results: list[Result]) -> None:
        show_results(results, verbose=verbose)
        print_line(f"\n{DISCLAIMER}", "bold")

    use_plain_logs_if_redirected()
    call_and_print(partial(run_demo, output_path, device), show, as_json=as_json)
