"""The commands that work on finished runs."""

from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option

import tellback
from tellback.cli import flags
from tellback.cli.output import emit, show_calibration, show_sections


def calibrate(
    context: Context,
    data: Annotated[Path, Option("--data", help="The folder of splits, with human scores.")],
    apply: Annotated[
        list[Path],
        Option("--apply", help="A judge's TSV or run folder for the split; one a judge."),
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
    emit(partial(tellback.calibrate, **flags.keywords(context)), show_calibration, as_json=as_json)


def export(
    context: Context,
    source: Annotated[Path, Argument(metavar="RUN", help="A run folder, or a CRAI .tsv or .zip.")],
    output_path: flags.OptionalFolder = None,
    data: flags.Data = None,
    split: flags.Split = None,
    task: flags.Task = None,
    snap_cs: Annotated[bool, Option("--snap_cs", help="Move CRAI's CS to its five tiers.")] = False,
    raw: Annotated[bool, Option("--raw", help="A CRAI run's scores before calibration.")] = False,
    as_json: flags.Json = False,
) -> None:
    """Write checked submission files. Without --output_path, only check."""
    emit(partial(tellback.export, **flags.keywords(context)), show_sections, as_json=as_json)
