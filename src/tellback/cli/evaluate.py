"""The commands that produce scores."""

from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option

import tellback
from tellback.cli import flags
from tellback.cli.output import emit, say, show_paths, show_results
from tellback.commands.run import run_with
from tellback.runner.config import with_config
from tellback.runner.result import Result
from tellback.runner.settings import by_benchmark, per_benchmark
from tellback.runner.sweep import reports_put_off
from tellback.tasks.registry import BUILT_IN
from tellback.utils.errors import InputError, RunError
from tellback.utils.logs import keep_plain_if_redirected
from tellback.workers import torchrun

_BENCHMARKS = f"{', '.join(BUILT_IN)}, or one from --include_path or an installed package."
_EACH = " With several benchmarks, write BENCHMARK=VALUE once for each."


def path(as_json: flags.Json = False) -> None:
    """Print the folder for lm_eval's --include_path."""
    emit(lambda: str(tellback.path()), print, as_json=as_json)


def run(
    context: Context,
    benchmark: Annotated[
        list[str] | None, Argument(metavar="BENCHMARK...", help=_BENCHMARKS)
    ] = None,
    output_path: Annotated[
        Path | None,
        Option("--output_path", metavar="DIR", help="The run folder to write to, or to resume."),
    ] = None,
    config: Annotated[
        Path | None,
        Option(
            "--config",
            metavar="FILE",
            help="A YAML file with `benchmarks` and any of these flags' names as keys. Flags "
            "override it.",
        ),
    ] = None,
    model: Annotated[
        list[str] | None,
        Option(
            "--model",
            help="The harness's back end for the model under test, such as vllm-vlm. "
            "[default: hf-multimodal]",
        ),
    ] = None,
    model_args: Annotated[
        list[str] | None,
        Option(
            "--model_args",
            help="The model's arguments, as for lm_eval: pretrained=NAME. Repeat this flag, "
            "or quote a pattern such as 'pretrained=out/checkpoint-*', to compare "
            "checkpoints.",
        ),
    ] = None,
    models: Annotated[
        Path | None, Option("--models", help="A YAML list of checkpoints to compare.")
    ] = None,
    reader: flags.Reader = None,
    reader_args: flags.ReaderArgs = None,
    checker: Annotated[
        str | None,
        Option("--checker", help="The back end of the checker. [default: hf-multimodal]"),
    ] = None,
    checker_args: Annotated[
        str | None,
        Option(
            "--checker_args",
            help="A second vision model, the checker, which tests a caption's own claims against "
            "the image or clip instead of a reference: pretrained=NAME.",
        ),
    ] = None,
    captions: Annotated[
        list[str] | None,
        Option(
            "--captions",
            help="Read the captions in this file or run folder instead of captioning. Repeat "
            "it, or quote a pattern, to compare several sets of captions." + _EACH,
        ),
    ] = None,
    data: Annotated[
        list[str] | None,
        Option(
            "--data",
            help="The data, as a file, a folder or a name on the hub. It can also be a public "
            "set: tempcompass, nextqa or videomme for video, capeval or dream1k for claims, and "
            "vdc for answers." + _EACH,
        ),
    ] = None,
    split: Annotated[
        list[str] | None, Option("--split", help="A split or a domain of the data." + _EACH)
    ] = None,
    task: Annotated[
        list[str] | None,
        Option(
            "--task",
            help="A task other than the benchmark's default, such as encqa_cot. Repeat it "
            "for several.",
        ),
    ] = None,
    option: flags.TaskOptions = None,
    metadata: flags.Metadata = None,
    processor_args: flags.ProcessorArgs = None,
    gen_kwargs: flags.GenKwargs = None,
    reader_gen_kwargs: flags.ReaderGenKwargs = None,
    checker_processor_args: Annotated[
        str | None,
        Option("--checker_processor_args", help="Settings for the checker's processor."),
    ] = None,
    checker_gen_kwargs: Annotated[
        list[str] | None, Option("--checker_gen_kwargs", help="The checker's generation settings.")
    ] = None,
    batch_size: flags.BatchSize = None,
    device: flags.Device = None,
    limit: flags.Limit = None,
    race: Annotated[
        bool,
        Option(
            "--race/--no_race",
            help="Find the best of several checkpoints on growing samples, and stop each one as "
            "soon as it is clearly behind.",
        ),
    ] = False,
    dry_run: Annotated[
        bool,
        Option(
            "--dry_run",
            help="Only count the requests, and estimate tokens and time. No model is loaded.",
        ),
    ] = False,
    seed: flags.Seed = 1234,
    chat_template: Annotated[
        bool,
        Option(
            "--apply_chat_template/--no_chat_template",
            help="Use each model's chat template if it has one.",
        ),
    ] = True,
    calibrate: flags.Calibrate = False,
    alpha: flags.Alpha = None,
    covariate: flags.Covariate = None,
    calibrator: flags.Calibrator = None,
    stock: Annotated[
        bool,
        Option(
            "--stock",
            help="Use the harness's own, slower generation, which reads a caption again for "
            "each question.",
        ),
    ] = False,
    report: Annotated[bool, Option("--report/--no_report", help="Write report.html.")] = True,
    ray_address: Annotated[
        str | None,
        Option(
            "--ray_address",
            help="The address of a Ray cluster for --workers. [default: start one on this machine]",
        ),
    ] = None,
    workers: Annotated[
        int | None,
        Option(
            "--workers", help="Run on this many Ray workers, each with its own copy of the model."
        ),
    ] = None,
    wandb_args: Annotated[
        list[str] | None,
        Option("--wandb_args", help="Log to Weights & Biases, as lm_eval does: project=NAME,…"),
    ] = None,
    log_samples: Annotated[
        bool, Option("--log_samples", help="With --wandb_args, upload the samples too.")
    ] = False,
    verbose: flags.Verbose = False,
    include_path: flags.IncludePath = None,
    as_json: flags.Json = False,
) -> None:
    """Run all stages of one or more benchmarks. Run it again to resume."""
    given = flags.keywords(context)
    given |= {name: per_benchmark(given[name], f"--{name}") for name in ("data", "split")}
    given["captions"] = by_benchmark(captions, "--captions")
    if given.pop("config"):
        typed = {name for name in context.params if flags.is_typed(context, name)}
        typed |= {"options"} if option or metadata else set()
        given = with_config(str(config), {name: given[name] for name in given if name in typed})
        verbose, as_json = (
            verbose or given.get("verbose", False),
            as_json or given.get("as_json", False),
        )
    if not (given.get("output_path") or given.get("dry_run")):
        raise InputError("A run needs a folder for its replies and results. Add --output_path DIR.")
    keep_plain_if_redirected()
    launched, workers = torchrun.is_launched(), given.get("workers")
    if workers is not None and launched:
        raise InputError("--workers starts Ray workers. Leave it out under torchrun.")
    with torchrun.launched_team() if launched else nullcontext(workers) as team:
        if team is None and launched:
            return  # rank 0 prints the results
        given["workers"] = team
        work = partial(run_with, given)
        with reports_put_off(is_wanted=not as_json) as reports:  # JSON names the report
            results = emit(work, partial(show_results, verbose=verbose), as_json=as_json)
    for write in reports:
        emit(write, show_paths, as_json=False)
    if not isinstance(results, list) and "refused" in results and (refused := results["refused"]):
        raise InputError(" ".join(f"{name} would fail: {why}" for name, why in refused.items()))
    if not isinstance(results, list) and "failed" in results and (failed := results["failed"]):
        raise RunError(" ".join(f"{name} failed: {why}" for name, why in failed.items()))


def score(
    context: Context,
    benchmark: Annotated[str, Argument(help=_BENCHMARKS)],
    predictions: Annotated[
        Path,
        Option(
            "--predictions",
            help="Saved replies, a table of a judge's scores, a samples file or a run folder.",
        ),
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
    output_path: Annotated[
        Path | None, Option("--output_path", metavar="DIR", help="A run folder to write.")
    ] = None,
    verbose: flags.Verbose = False,
    include_path: flags.IncludePath = None,
    as_json: flags.Json = False,
) -> None:
    """Score saved replies or a judge's scores, with no model."""
    show = partial(show_results, verbose=verbose)
    emit(partial(tellback.score, **flags.keywords(context)), show, as_json=as_json)


def demo(
    output_path: flags.OutputFolder = Path("tellback-demo"),
    device: flags.Device = None,
    verbose: flags.Verbose = False,
    as_json: flags.Json = False,
) -> None:
    """Run real small models on small built-in sets, with no account or key."""
    from tellback.demo import DISCLAIMER, run_demo

    def show(results: list[Result]) -> None:
        show_results(results, verbose=verbose)
        say(f"\n{DISCLAIMER}", "bold")

    keep_plain_if_redirected()
    emit(partial(run_demo, output_path, device), show, as_json=as_json)
