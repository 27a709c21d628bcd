"""`tellback compare`."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tellback.analysis import comparison
from tellback.analysis.comparison import Comparison
from tellback.analysis.loading import Runs, load_runs, run_paths
from tellback.tasks.options import user_path
from tellback.tasks.registry import IncludePath, Registry
from tellback.utils.errors import unknown
from tellback.utils.files import to_json, write_text
from tellback.utils.tables import TEXT_FORMATS, to_csv

logger = logging.getLogger(__name__)

_SUFFIXES = {".md": "markdown", ".tex": "latex", ".csv": "csv", ".json": "json"}
_CSV_COLUMNS = (
    *("kind", "benchmark", "task", "metric", "run", "a", "b", "group", "label", "n", "value"),
    *("diff", "low", "high", "p", "detectable"),
)


def compare(
    *runs: Runs,
    allow_different: bool = False,
    format: str | None = None,
    output_path: str | Path | None = None,
    include_path: IncludePath = None,
) -> Comparison:
    """Scores with intervals, and paired differences, of run folders or stock `lm_eval` outputs."""
    output = None if output_path is None else user_path(output_path)
    name = format or (_SUFFIXES.get(output.suffix, "markdown") if output else "table")
    if name not in (*_SUFFIXES.values(), "table"):
        raise unknown("--format", name, [*_SUFFIXES.values(), "table"])
    loaded = load_runs(run_paths(runs), Registry(include_path))
    compared = comparison.compare(loaded, allow_different=allow_different)
    for note in compared["notes"] if name == "csv" else []:  # which has no room for them
        logger.warning("%s", note)
    if output is not None:
        write_text(output, formatted(compared, "markdown" if name == "table" else name))
        compared["files"] = {"comparison": str(output)}
    return compared


def formatted(compared: Comparison, name: str) -> str:
    if name == "json":
        return to_json(compared) + "\n"
    if name != "csv":
        return TEXT_FORMATS[name](
            compared["tables"], compared["verdict"].split("\n") + compared["notes"]
        )
    kinds: dict[str, Sequence[Mapping[str, Any]]] = {
        "scores": compared["scores"],
        "pairs": compared["pairs"],
        "groups": compared["groups"],
    }
    rows = [
        {**record, "kind": kind} | dict(zip(("low", "high"), record["ci95"] or (), strict=False))
        for kind, records in kinds.items()
        for record in records
    ]
    return to_csv([_CSV_COLUMNS, *([*map(row.get, _CSV_COLUMNS)] for row in rows)])
