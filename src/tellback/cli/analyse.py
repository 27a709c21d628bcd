"""The commands that work on finished runs."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option

import tellback
from tellback.analysis.comparison import Comparison
from tellback.analysis.scoreboard import Scoreboard
from tellback.cli import flags
from tellback.cli.output import (
    print_line,
    run_command,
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
from tellback.utils.errors import InputError

_Runs = Annotated[
    list[Path],
    Argument(metavar="RUN", help="Run folders, or what lm_eval or lmms_eval --log_samples wrote."),
]
_AllowDifferent = Annotated[
    bool,
    Option(
        "--allow_different",
        help="Compare the runs even if their data, readers, prompts or video input differ.",
    ),
]
_Format = Annotated[str | None, Option(help="One of table, markdown, csv, latex or json.")]
_TextFile = Annotated[
    Path | None, Option("--output_path", help="A .md, .csv, .tex or .json file to write.")
]
_Vary = Annotated[
    str | None,
    Option(
        metavar="FACTOR",
        help="The factor that differs on purpose: reader or prompt. Each reader or prompt then "
        "gets its own column.",
    ),
]
_Columns = Annotated[
    list[str] | None,
    Option(
        metavar="[BENCHMARK.]NAME",
        help="A column of the table: headline, domains, a metric, a group, METRIC.GROUP, or "
        "average for the mean of the others. May be repeated. "
        "[default: headline,domains; with --vary, headline]",
    ),
]
_Rename = Annotated[
    list[str] | None,
    Option(
        metavar="OLD=NEW",
        help="Give a row, or the runs in a folder, a new name. Runs with the same name share a "
        "row. May be repeated.",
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
        metavar="[BENCHMARK=]PATH",
        help="Where a benchmark's data is, if it has moved since the run. May be repeated.",
    ),
]


def _parse_renames(pairs: list[str] | None) -> dict[str, str]:
    """Parses each OLD=NEW of --rename. A path or a model's name may itself contain "="."""
    names = {}
    for pair in pairs or []:
        old, _, new = pair.rpartition("=")
        if not old:
            raise InputError(f"--rename is '{pair}'. Write it as OLD=NEW.")
        names[old] = new
    return names


def calibrate(
    context: Context,
    data: Annotated[Path, Option(help="The folder of splits, with human scores.")],
    apply: Annotated[
        list[Path],
        Option(metavar="PATH", help="A judge's TSV or run folder. Repeat for each judge."),
    ],
    train: Annotated[
        list[Path] | None,
        Option(metavar="PATH", help="Each judge's train scores, in the order of --apply."),
    ] = None,
    calibrator: flags.Calibrator = None,
    split: Annotated[str, Option(help="The split to predict.")] = "dev",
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
    """Fit a CRAI judge to human scores, and test it against controls."""
    run_command(tellback.calibrate, context, show_summary)


def export(
    context: Context,
    source: Annotated[
        Path,
        Argument(
            metavar="RUN", help="A run or sweep folder, lm_eval's output, or a CRAI .tsv or .zip."
        ),
    ],
    output_path: flags.OutputFolder = None,
    checkpoint: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="The checkpoint of a sweep to export. [default: the best on each benchmark]",
        ),
    ] = None,
    data: _MovedData = None,
    split: flags.Split = None,
    task: flags.Task = None,
    snap_cs: Annotated[
        bool, Option("--snap_cs", help="Round CRAI's cultural specificity to its five tiers.")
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

    run_command(tellback.export, context, show, data=per_benchmark(data, "--data"))


def table(
    context: Context,
    runs: _Runs,
    columns: _Columns = None,
    rename: _Rename = None,
    vary: _Vary = None,
    allow_different: _AllowDifferent = False,
    format: _Format = None,
    output_path: _TextFile = None,
    include_path: flags.IncludePath = None,
    as_json: flags.Json = False,
) -> None:
    """Make one table of every checkpoint's benchmark scores."""

    def show(board: Scoreboard) -> None:
        if format in (None, TERMINAL) or output_path:
            show_scoreboard(board)
            show_files(board["files"])
        else:
            show_text(format_scoreboard(board, str(format)))

    run_command(tellback.table, context, show, rename=_parse_renames(rename))


def compare(
    context: Context,
    runs: _Runs,
    metric: Annotated[
        str | None,
        Option(
            metavar="NAME[,FILTER]",
            help="Compare by this metric, such as acc or cannot,flexible, or by the average of "
            "the columns. [default: the headline]",
        ),
    ] = None,
    columns: _Columns = None,
    rename: _Rename = None,
    allow_different: _AllowDifferent = False,
    vary: _Vary = None,
    format: _Format = None,
    output_path: _TextFile = None,
    verbose: flags.Verbose = False,
    include_path: flags.IncludePath = None,
    as_json: flags.Json = False,
) -> None:
    """Test the differences between checkpoints, and break them down."""

    def show(comparison: Comparison) -> None:
        if format in (None, TERMINAL) or output_path:
            show_comparison(comparison, verbose=verbose)
        else:
            show_text(format_comparison(comparison, str(format)))

    run_command(tellback.compare, context, show, rename=_parse_renames(rename))


def report(
    context: Context,
    runs: _Runs,
    output_path: Annotated[Path, Option("--output_path", help="The HTML file to write.")],
    include_private_data: _PrivateData = False,
    data: _MovedData = None,
    columns: _Columns = None,
    rename: _Rename = None,
    vary: _Vary = None,
    include_path: flags.IncludePath = None,
    as_json: flags.Json = False,
) -> None:
    """Write an offline HTML report on one or more runs."""
    moved = per_benchmark(data, "--data")
    run_command(tellback.report, context, print, data=moved, rename=_parse_renames(rename))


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
    rename: _Rename = None,
    include_private_data: _PrivateData = False,
    include_path: flags.IncludePath = None,
    as_json: flags.Json = False,
) -> None:
    """Write a table with a row for each checkpoint and item."""

    def show(rows: list[ItemRow]) -> None:
        if output_path:
            print_line(f"Wrote {len(rows):,} rows to {output_path}")
        else:
            show_text(format_items_csv(rows))

    run_command(tellback.items, context, show, rename=_parse_renames(rename))
