"""`tellback compare` and `tellback report`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tellback.analysis import comparison
from tellback.analysis.finished import load_runs
from tellback.analysis.report.page import render
from tellback.tasks.options import user_path
from tellback.utils.errors import InputError, unknown
from tellback.utils.files import to_json, write_text
from tellback.utils.tables import TEXT_FORMATS, to_csv

Runs = str | Path | Sequence[str | Path]
_SUFFIXES = {".md": "markdown", ".tex": "latex", ".csv": "csv", ".json": "json"}
_CSV_COLUMNS = (
    "benchmark",
    "task",
    "metric",
    "run",
    "a",
    "b",
    "group",
    "label",
    "n",
    "value",
    "diff",
)


def _paths(runs: Sequence[Runs]) -> list[Path]:
    return [
        user_path(p)
        for given in runs
        for p in ([given] if isinstance(given, str | Path) else given)
    ]


def compare(
    *runs: Runs,
    allow_different: bool = False,
    format: str | None = None,
    output_path: str | Path | None = None,
) -> dict[str, Any]:
    """Scores with intervals, and paired differences, of run folders or stock `lm_eval` outputs."""
    output = None if output_path is None else user_path(output_path)
    name = format or (_SUFFIXES.get(output.suffix, "markdown") if output else "table")
    if name not in (*_SUFFIXES.values(), "table"):
        raise unknown("--format", name, [*_SUFFIXES.values(), "table"])
    compared = comparison.compare(load_runs(_paths(runs)), allow_different=allow_different)
    if output is not None:
        write_text(output, formatted(compared, "markdown" if name == "table" else name))
        compared["files"] = {"comparison": str(output)}
    return compared


def formatted(compared: Mapping[str, Any], name: str) -> str:
    if name == "json":
        return to_json(compared) + "\n"
    if name != "csv":
        return TEXT_FORMATS[name](
            compared["tables"], compared["verdict"].split("\n") + compared["notes"]
        )
    rows = [
        [
            kind,
            *map(record.get, _CSV_COLUMNS),
            *(record["ci95"] or [None, None]),
            record.get("p"),
            record.get("detectable"),
        ]
        for kind in ("scores", "pairs", "groups")
        for record in compared[kind]
    ]
    return to_csv([["kind", *_CSV_COLUMNS, "low", "high", "p", "detectable"], *rows])


def report(*runs: Runs, output_path: str | Path, include_crai_data: bool = False) -> Path:
    """Write one HTML page that works offline, and return its path."""
    path = user_path(output_path)
    path = path / "report.html" if path.is_dir() else path
    if path.suffix not in (".html", ".htm"):
        raise InputError(f"{path}: a report is an HTML file. End --output_path in .html.")
    write_text(path, render(load_runs(_paths(runs)), with_gold=include_crai_data))
    return path
