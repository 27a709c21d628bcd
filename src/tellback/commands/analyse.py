"""`tellback table`, `tellback compare` and `tellback report`."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self

from more_itertools import always_iterable, flatten

from tellback.analysis import comparison
from tellback.analysis.comparability import align_runs
from tellback.analysis.comparison import Comparison
from tellback.analysis.grouping import group_for_pairing, sort_by_checkpoint
from tellback.analysis.loading import Runs, find_incomplete_runs, flatten_paths, load_runs
from tellback.analysis.media import MovedData, parse_moved_data
from tellback.analysis.report.page import ReportSettings, render_report
from tellback.analysis.scoreboard import Scoreboard, build_scoreboard_table, tabulate
from tellback.analysis.verdicts import format_sentences
from tellback.results.folder import find_report_path
from tellback.tasks.options import user_path
from tellback.tasks.registry import IncludePath, Registry
from tellback.utils.errors import InputError, unknown_name_error
from tellback.utils.files import to_json, write_text
from tellback.utils.garbage import reduce_garbage_collection
from tellback.utils.render import latex
from tellback.utils.render.tables import table_to_csv, to_csv, to_markdown

logger = logging.getLogger(__name__)

TERMINAL = "table"
_SUFFIXES = {".md": "markdown", ".tex": "latex", ".csv": "csv", ".json": "json"}
_NOT_TEXT = (".pdf", ".xlsx", ".xls", ".docx", ".png", ".svg", ".html", ".parquet")
_CSV_COLUMNS = (
    *("kind", "benchmark", "task", "metric", "run", "a", "b", "group", "label", "n", "value"),
    *("diff", "low", "high", "p", "detectable", "footnotes", "needed"),
)


@dataclass(frozen=True)
class TextOutput:
    """The `--format` and `--output_path` of `table` and `compare`."""

    format: str
    path: Path | None

    @classmethod
    def from_flags(cls, name: str | None, output_path: str | Path | None) -> Self:
        """Validates `--format` and `--output_path`. Without a format, the path's suffix decides."""
        path = None if output_path is None else user_path(output_path)
        if path and path.suffix.lower() in _NOT_TEXT:
            raise InputError(
                f"{path}: a table cannot be written as {path.suffix}. End --output_path in one of "
                f"{', '.join(_SUFFIXES)}."
            )
        name = name or (_SUFFIXES.get(path.suffix.lower(), "markdown") if path else TERMINAL)
        if name not in (known := [*_SUFFIXES.values(), TERMINAL]):
            raise unknown_name_error("--format", name, known)
        return cls("markdown" if path and name == TERMINAL else name, path)

    def write(
        self, kind: str, render_text: Callable[[str], str], notes: Sequence[str]
    ) -> dict[str, str]:
        """Writes the file if one was asked for, and returns the result's `files`."""
        if self.format == "csv":  # CSV has room only for the footnotes
            for note in notes:
                logger.warning("%s", note)
        if self.path is None:
            return {}
        write_text(self.path, render_text(self.format))
        return {kind: str(self.path)}


@reduce_garbage_collection()
def table(
    *runs: Runs,
    columns: str | Sequence[str] | None = None,
    rename: Mapping[str, str] | None = None,
    vary: str | None = None,
    allow_different: bool = False,
    format: str | None = None,
    output_path: str | Path | None = None,
    include_path: IncludePath = None,
) -> Scoreboard:
    """Builds one table of run folders and harness logs, with a row for each checkpoint."""
    output = TextOutput.from_flags(format, output_path)
    paths = flatten_paths(runs)
    loaded = load_runs(paths, Registry(include_path), vary=vary, rename=rename)
    alignment = align_runs(loaded, allow_different=allow_different, vary=vary)
    incomplete = list(find_incomplete_runs(paths))
    board = tabulate(alignment, list(always_iterable(columns)), extra_notes=incomplete)
    board["files"] = output.write("table", partial(format_scoreboard, board), board["notes"])
    return board


@reduce_garbage_collection()
def compare(
    *runs: Runs,
    metric: str | None = None,
    columns: str | Sequence[str] | None = None,
    rename: Mapping[str, str] | None = None,
    allow_different: bool = False,
    vary: str | None = None,
    format: str | None = None,
    output_path: str | Path | None = None,
    include_path: IncludePath = None,
) -> Comparison:
    """Tests the paired differences between the checkpoints in run folders and harness logs."""
    output, paths = TextOutput.from_flags(format, output_path), flatten_paths(runs)
    loaded = load_runs(paths, Registry(include_path), vary=vary, rename=rename)
    models = len({run.name for run in loaded})
    if not vary and len(paths) == models == 1:
        raise InputError(
            f"{paths[0]}: holds the results of only one model. Add a run to compare them with."
        )
    if not (vary or group_for_pairing(loaded)):
        raise InputError(
            "No two of these runs share a benchmark. Give at least two runs of the same benchmark."
        )
    is_one_pair = len(paths) == models == 2  # then a and b keep the order given
    ordered = loaded if is_one_pair else sort_by_checkpoint(loaded)
    result = comparison.compare(
        ordered,
        allow_different=allow_different,
        vary=vary,
        metric=metric,
        columns=list(always_iterable(columns)),
        extra_notes=list(find_incomplete_runs(paths)),
    )
    result["files"] = output.write(
        "comparison", partial(format_comparison, result), result["notes"]
    )
    return result


@reduce_garbage_collection()
def report(
    *runs: Runs,
    output_path: str | Path,
    include_private_data: bool = False,
    include_path: IncludePath = None,
    data: MovedData = None,
    columns: str | Sequence[str] | None = None,
    rename: Mapping[str, str] | None = None,
    vary: str | None = None,
) -> Path:
    """Writes one HTML page that works offline, and returns its path."""
    path = user_path(output_path)
    path = find_report_path(path) if path.is_dir() else path
    if path.suffix not in (".html", ".htm"):
        raise InputError(f"{path}: a report is an HTML file. End --output_path in .html.")
    loaded = load_runs(flatten_paths(runs), Registry(include_path), vary=vary, rename=rename)
    settings = ReportSettings(
        with_private_data=include_private_data,
        data=parse_moved_data(data, loaded),
        columns=list(always_iterable(columns)),
        vary=vary,
    )
    write_text(path, render_report(loaded, settings))
    return path


def format_scoreboard(board: Scoreboard, format_name: str) -> str:
    """Renders the scoreboard as json, markdown, latex or csv."""
    grid, verdict = build_scoreboard_table(board), format_sentences(board["typed_verdict"])
    if format_name == "json":
        return to_json(board) + "\n"
    if format_name == "markdown":
        return to_markdown([grid], verdict + board["brief_notes"])
    if format_name == "latex":
        return latex.build_document(latex.render_floats(grid), verdict + board["notes"])
    return table_to_csv(grid)


def format_comparison(result: Comparison, format_name: str) -> str:
    """Renders the comparison as json, markdown, latex or csv."""
    board, below = (result["table"], format_sentences(result["typed_verdict"]) + result["notes"])
    assert board is not None
    if format_name == "json":
        return to_json(result) + "\n"
    if format_name == "markdown":
        opening = to_markdown(
            [build_scoreboard_table(board)], format_sentences(board["typed_verdict"])
        )
        return f"{opening}\n{to_markdown(result['tables'], below)}"
    if format_name == "latex":
        tables = [build_scoreboard_table(board), *result["tables"]]
        return latex.build_document(list(flatten(map(latex.render_floats, tables))), below)
    kinds: dict[str, Sequence[Mapping[str, Any]]] = {
        "scores": result["scores"],
        "pairs": result["pairs"],
        "groups": result["groups"],
    }
    rows = [
        {**record, "kind": kind} | dict(zip(("low", "high"), record["ci95"] or (), strict=False))
        for kind, records in kinds.items()
        for record in records
    ]
    footnotes = {(s["title"], s["run"]): s["footnotes"] for s in result["scores"]}
    for row in rows:
        runs = filter(None, map(row.get, ("run", "a", "b")))
        texts = (text for run in runs for text in footnotes.get((row["title"], run), []))
        row["footnotes"] = " ".join(dict.fromkeys(texts))
    return to_csv([_CSV_COLUMNS, *([*map(row.get, _CSV_COLUMNS)] for row in rows)])
