"""`tellback table`, `tellback compare` and `tellback report`."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self

from more_itertools import always_iterable, flatten

from tellback.analysis import comparison
from tellback.analysis.comparison import Comparison
from tellback.analysis.grouping import group_for_pairing, in_order
from tellback.analysis.loading import Runs, find_incomplete_runs, flatten_paths, load_runs
from tellback.analysis.media import MovedData, parse_moved_data
from tellback.analysis.report.page import ReportSettings, render
from tellback.analysis.scoreboard import Scoreboard, scoreboard, scoreboard_table
from tellback.analysis.verdicts import format_sentences
from tellback.results.folder import report_path
from tellback.tasks.options import user_path
from tellback.tasks.registry import IncludePath, Registry
from tellback.utils.errors import InputError, unknown
from tellback.utils.files import to_json, write_text
from tellback.utils.garbage import seldom_collected
from tellback.utils.render import latex
from tellback.utils.render.tables import table_csv, to_csv, to_markdown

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
    def of(cls, name: str | None, output_path: str | Path | None) -> Self:
        path = None if output_path is None else user_path(output_path)
        if path and path.suffix.lower() in _NOT_TEXT:
            raise InputError(
                f"{path}: a table cannot be written as {path.suffix}. End --output_path in one of "
                f"{', '.join(_SUFFIXES)}."
            )
        name = name or (_SUFFIXES.get(path.suffix.lower(), "markdown") if path else TERMINAL)
        if name not in (known := [*_SUFFIXES.values(), TERMINAL]):
            raise unknown("--format", name, known)
        return cls("markdown" if path and name == TERMINAL else name, path)

    def write(
        self, kind: str, text_in: Callable[[str], str], notes: Sequence[str]
    ) -> dict[str, str]:
        """Writes the file if one was asked for, and returns the result's `files`."""
        for note in notes if self.format == "csv" else []:  # it holds only the footnotes
            logger.warning("%s", note)
        if self.path is None:
            return {}
        write_text(self.path, text_in(self.format))
        return {kind: str(self.path)}


@seldom_collected()
def table(
    *runs: Runs,
    columns: str | Sequence[str] | None = None,
    vary: str | None = None,
    allow_different: bool = False,
    format: str | None = None,
    output_path: str | Path | None = None,
    include_path: IncludePath = None,
) -> Scoreboard:
    """One table of run folders or stock `lm_eval` outputs, with a row for each checkpoint."""
    output = TextOutput.of(format, output_path)
    loaded = load_runs(paths := flatten_paths(runs), Registry(include_path), vary=vary)
    chosen, further = list(always_iterable(columns)), list(find_incomplete_runs(paths))
    board = scoreboard(
        loaded, chosen, allow_different=allow_different, vary=vary, extra_notes=further
    )
    board["files"] = output.write("table", partial(format_scoreboard, board), board["notes"])
    return board


@seldom_collected()
def compare(
    *runs: Runs,
    metric: str | None = None,
    allow_different: bool = False,
    vary: str | None = None,
    format: str | None = None,
    output_path: str | Path | None = None,
    include_path: IncludePath = None,
) -> Comparison:
    """Scores with intervals, and paired differences, of run folders or stock `lm_eval` outputs."""
    output, paths = TextOutput.of(format, output_path), flatten_paths(runs)
    loaded = load_runs(paths, Registry(include_path), vary=vary)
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
    ordered = loaded if is_one_pair else in_order(loaded)
    compared = comparison.compare(
        ordered,
        allow_different=allow_different,
        vary=vary,
        metric=metric,
        extra_notes=list(find_incomplete_runs(paths)),
    )
    compared["files"] = output.write(
        "comparison", partial(format_comparison, compared), compared["notes"]
    )
    return compared


@seldom_collected()
def report(
    *runs: Runs,
    output_path: str | Path,
    include_private_data: bool = False,
    include_path: IncludePath = None,
    data: MovedData = None,
    columns: str | Sequence[str] | None = None,
    vary: str | None = None,
) -> Path:
    """Write one HTML page that works offline, and return its path."""
    path = user_path(output_path)
    path = report_path(path) if path.is_dir() else path
    if path.suffix not in (".html", ".htm"):
        raise InputError(f"{path}: a report is an HTML file. End --output_path in .html.")
    loaded = load_runs(flatten_paths(runs), Registry(include_path), vary=vary)
    settings = ReportSettings(
        with_private_data=include_private_data,
        data=parse_moved_data(data, loaded),
        columns=list(always_iterable(columns)),
        vary=vary,
    )
    write_text(path, render(loaded, settings))
    return path


def format_scoreboard(board: Scoreboard, name: str) -> str:
    drawn, verdict = scoreboard_table(board), format_sentences(board["typed_verdict"])
    if name == "json":
        return to_json(board) + "\n"
    if name == "markdown":
        return to_markdown([drawn], verdict + board["brief_notes"])
    if name == "latex":
        return latex.document(latex.floats(drawn), verdict + board["notes"])
    return table_csv(drawn)


def format_comparison(compared: Comparison, name: str) -> str:
    board, below = (
        compared["table"],
        format_sentences(compared["typed_verdict"]) + compared["notes"],
    )
    assert board is not None
    if name == "json":
        return to_json(compared) + "\n"
    if name == "markdown":
        opening = to_markdown([scoreboard_table(board)], format_sentences(board["typed_verdict"]))
        return f"{opening}\n{to_markdown(compared['tables'], below)}"
    if name == "latex":
        tables = [scoreboard_table(board), *compared["tables"]]
        return latex.document(list(flatten(map(latex.floats, tables))), below)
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
    footnotes = {(s["title"], s["run"]): s["footnotes"] for s in compared["scores"]}
    for row in rows:
        runs = filter(None, map(row.get, ("run", "a", "b")))
        texts = (text for run in runs for text in footnotes.get((row["title"], run), []))
        row["footnotes"] = " ".join(dict.fromkeys(texts))
    return to_csv([_CSV_COLUMNS, *([*map(row.get, _CSV_COLUMNS)] for row in rows)])
