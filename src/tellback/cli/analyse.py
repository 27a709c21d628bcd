"""The commands that work on finished runs."""

from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option

import tellback
from tellback.analysis.comparison import Comparison
from tellback.cli import flags
from tellback.cli.output import emit, show_sections, show_summary
from tellback.commands.compare import formatted
from tellback.commands.export import Exported
from tellback.utils.logs import printable

_Runs = Annotated[
    list[Path], Argument(metavar="RUN...", help="Run folders, or outputs of lm_eval --log_samples.")
]


def calibrate(
    context: Context,
    data: Annotated[Path, Option("--data", help="The folder of splits, with human scores.")],
    apply: Annotated[
        list[Path],
        Option(
            "--apply",
            help="A judge's TSV or run folder for the split; repeat this flag once for each judge.",
        ),
    ],
    train: Annotated[
        list[Path] | None, Option("--train", help="The same for train, in the same order.")
    ] = None,
    calibrator: Annotated[
        Path | None, Option("--calibrator", help="A saved fit, in place of --train.")
    ] = None,
    split: Annotated[str, Option("--split", help="The split to predict.")] = "dev",
    alpha: flags.Alpha = None,
    covariate: flags.Covariate = None,
    output_path: Annotated[
        Path | None,
        Option("--output_path", help="The predictions' .tsv or the fit's .json; both are written."),
    ] = None,
    as_json: flags.Json = False,
) -> None:
    """Fit a CRAI judge to human scores, and show it beside its controls."""
    emit(partial(tellback.calibrate, **flags.keywords(context)), show_summary, as_json=as_json)


def export(
    context: Context,
    source: Annotated[Path, Argument(metavar="RUN", help="A run folder, or a CRAI .tsv or .zip.")],
    output_path: flags.OptionalFolder = None,
    data: flags.Data = None,
    split: flags.Split = None,
    task: flags.Task = None,
    snap_cs: Annotated[bool, Option("--snap_cs", help="Move CRAI's CS to its five tiers.")] = False,
    raw: Annotated[bool, Option("--raw", help="A CRAI run's scores before calibration.")] = False,
    include_path: flags.IncludePath = None,
    as_json: flags.Json = False,
) -> None:
    """Write checked submission files. Without --output_path, only check."""

    def show(exported: Exported | list[Exported]) -> None:
        for one in exported if isinstance(exported, list) else [exported]:
            show_sections(one)

    emit(partial(tellback.export, **flags.keywords(context)), show, as_json=as_json)


def compare(
    runs: _Runs,
    allow_different: Annotated[
        bool, Option("--allow_different", help="Compare though data, reader or prompts differ.")
    ] = False,
    text_format: Annotated[
        str | None, Option("--format", help="table, markdown, csv, latex or json.")
    ] = None,
    output_path: Annotated[
        Path | None, Option("--output_path", help="A .md, .csv, .tex or .json file to write.")
    ] = None,
    include_path: flags.IncludePath = None,
    as_json: flags.Json = False,
) -> None:
    """Paired differences between checkpoints, with intervals that respect clusters."""

    def show(compared: Comparison) -> None:
        if text_format in (None, "table") or output_path:
            show_sections(compared)
        else:
            print(printable(formatted(compared, str(text_format)).replace("\r", "")), end="")

    work = partial(tellback.compare, runs, allow_different=allow_different, format=text_format)
    emit(partial(work, output_path=output_path, include_path=include_path), show, as_json=as_json)


def report(
    runs: _Runs,
    output_path: Annotated[Path, Option("--output_path", help="The HTML file to write.")],
    private: Annotated[
        bool,
        Option(
            "--include_private_data",
            "--include_crai_data",
            help="Embed the images, texts and labels of private data, such as CRAI's.",
        ),
    ] = False,
    include_path: flags.IncludePath = None,
    as_json: flags.Json = False,
) -> None:
    """Write one HTML page, which works offline, for one run or several."""

    def work() -> str:
        return str(
            tellback.report(
                runs,
                output_path=output_path,
                include_private_data=private,
                include_path=include_path,
            )
        )

    emit(work, print, as_json=as_json)
