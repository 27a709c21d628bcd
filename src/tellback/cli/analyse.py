"""The commands that work on finished runs."""

from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option

import tellback
from tellback.analysis.comparison import Comparison
from tellback.analysis.scoreboard import Scoreboard
from tellback.cli import flags
from tellback.cli.output import (
    emit,
    say,
    show_comparison,
    show_files,
    show_scoreboard,
    show_sections,
    show_summary,
    show_text,
)
from tellback.commands.analyse import TERMINAL, format_comparison, format_scoreboard
from tellback.commands.export import Exported
from tellback.commands.items import ItemRow, format_items_csv
from tellback.runner.flag_kinds import per_benchmark

_Runs = Annotated[
    list[Path], Argument(metavar="RUN...", help="Run folders, or outputs of lm_eval --log_samples.")
]
_AllowDifferent = Annotated[
    bool,
    Option(
        "--allow_different",
        help="Compare the runs even if their data, readers, prompts or video input differ.",
    ),
]
_Format = Annotated[str | None, Option("--format", help="table, markdown, csv, latex or json.")]
_TextFile = Annotated[
    Path | None, Option("--output_path", help="A .md, .csv, .tex or .json file to write.")
]
_Vary = Annotated[
    str | None,
    Option(
        "--vary",
        metavar="FACTOR",
        help="The factor that differs on purpose: reader or prompt. Each reader or prompt then "
        "gets its own column.",
    ),
]
_Columns = Annotated[
    list[str] | None,
    Option(
        "--columns",
        metavar="[BENCHMARK.]NAME",
        help="A column of the table: headline, domains, a metric or a group; may be repeated. "
        "[default: headline,domains; with --vary, headline]",
    ),
]
_PrivateData = Annotated[
    bool,
    Option(
        "--include_private_data",
        help="Include the images, texts and labels of private data, such as CRAI's.",
    ),
]
_MovedData = Annotated[
    list[str] | None,
    Option(
        "--data",
        metavar="[BENCHMARK=]PATH",
        help="Where a benchmark's data is, if it has moved since the run; may be repeated.",
    ),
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
        list[Path] | None,
        Option(
            "--train",
            help="The same judges' scores on the train split, in the same order as --apply.",
        ),
    ] = None,
    calibrator: flags.Calibrator = None,
    split: Annotated[str, Option("--split", help="The split to predict.")] = "dev",
    alpha: flags.Alpha = None,
    covariate: flags.Covariate = None,
    output_path: Annotated[
        Path | None,
        Option(
            "--output_path",
            help="A .tsv file for the predictions, or a .json file for the fit. The other is "
            "written beside it.",
        ),
    ] = None,
    as_json: flags.Json = False,
) -> None:
    """Fit a CRAI judge to human scores, and compare it with its controls."""
    emit(partial(tellback.calibrate, **flags.keywords(context)), show_summary, as_json=as_json)


def export(
    context: Context,
    source: Annotated[
        Path,
        Argument(
            metavar="RUN",
            help="A run folder, a sweep, an output of lm_eval, or a CRAI .tsv or .zip.",
        ),
    ],
    output_path: flags.OptionalFolder = None,
    checkpoint: Annotated[
        str | None,
        Option(
            "--checkpoint",
            metavar="NAME",
            help="The checkpoint of a sweep to export. [default: each benchmark's leader]",
        ),
    ] = None,
    data: _MovedData = None,
    split: flags.Split = None,
    task: flags.Task = None,
    snap_cs: Annotated[
        bool,
        Option(
            "--snap_cs", help="Round CRAI's cultural specificity to the nearest of its five tiers."
        ),
    ] = False,
    raw: Annotated[
        bool, Option("--raw", help="Export a CRAI run's scores from before calibration.")
    ] = False,
    include_path: flags.IncludePath = None,
    as_json: flags.Json = False,
) -> None:
    """Validate a run and write its submission files. Without --output_path, only validate."""

    def show(exported: Exported | list[Exported]) -> None:
        for result in exported if isinstance(exported, list) else [exported]:
            show_sections(result)

    keywords = flags.keywords(context)
    keywords["data"] = per_benchmark(data, "--data")
    emit(partial(tellback.export, **keywords), show, as_json=as_json)


def table(
    context: Context,
    runs: _Runs,
    columns: _Columns = None,
    vary: _Vary = None,
    allow_different: _AllowDifferent = False,
    format: _Format = None,
    output_path: _TextFile = None,
    include_path: flags.IncludePath = None,
    as_json: flags.Json = False,
) -> None:
    """Make one table, with a row for each checkpoint and columns for each benchmark."""
    keywords = flags.keywords(context)

    def show(board: Scoreboard) -> None:
        if format in (None, TERMINAL) or output_path:
            show_scoreboard(board)
            show_files(board)
        else:
            show_text(format_scoreboard(board, str(format)))

    emit(partial(tellback.table, keywords.pop("runs"), **keywords), show, as_json=as_json)


def compare(
    context: Context,
    runs: _Runs,
    metric: Annotated[
        str | None,
        Option(
            "--metric",
            metavar="NAME[,FILTER]",
            help="Compare by this metric, such as acc or cannot,flexible. [default: the headline]",
        ),
    ] = None,
    allow_different: _AllowDifferent = False,
    vary: _Vary = None,
    format: _Format = None,
    output_path: _TextFile = None,
    verbose: flags.Verbose = False,
    include_path: flags.IncludePath = None,
    as_json: flags.Json = False,
) -> None:
    """Test the differences between checkpoints, and show why one loses to another."""
    keywords = flags.keywords(context)

    def show(comparison: Comparison) -> None:
        if format in (None, TERMINAL) or output_path:
            show_comparison(comparison, verbose=verbose)
        else:
            show_text(format_comparison(comparison, str(format)))

    emit(partial(tellback.compare, keywords.pop("runs"), **keywords), show, as_json=as_json)


def report(
    context: Context,
    runs: _Runs,
    output_path: Annotated[Path, Option("--output_path", help="The HTML file to write.")],
    include_private_data: _PrivateData = False,
    data: _MovedData = None,
    columns: _Columns = None,
    vary: _Vary = None,
    include_path: flags.IncludePath = None,
    as_json: flags.Json = False,
) -> None:
    """Write one HTML page, which works offline, for one run or several."""
    keywords = flags.keywords(context)
    keywords["data"] = per_benchmark(data, "--data")
    emit(lambda: str(tellback.report(keywords.pop("runs"), **keywords)), print, as_json=as_json)


def items(
    context: Context,
    runs: _Runs,
    output_path: Annotated[
        Path | None,
        Option(
            "--output_path",
            help="A .csv, .parquet or .jsonl file to write. [default: CSV on standard output]",
        ),
    ] = None,
    include_private_data: _PrivateData = False,
    include_path: flags.IncludePath = None,
    as_json: flags.Json = False,
) -> None:
    """Write one table with a row for each checkpoint and item, for your own analysis."""
    keywords = flags.keywords(context)

    def show(rows: list[ItemRow]) -> None:
        if output_path:
            say(f"Wrote {len(rows):,} rows to {output_path}")
        else:
            show_text(format_items_csv(rows))

    emit(partial(tellback.items, keywords.pop("runs"), **keywords), show, as_json=as_json)
