"""Results on standard output: tables for people, or one JSON value."""

import json
import re
import sys
from collections.abc import Callable, Mapping
from contextlib import redirect_stdout
from typing import Any, TypeVar

from rich import box
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from tellback.tasks.scored import Table
from tellback.utils.tables import cell

T = TypeVar("T")
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def emit(work: Callable[[], T], show: Callable[[T], None], *, as_json: bool) -> T:
    with redirect_stdout(sys.stderr):  # libraries print as they load
        result = work()
    if as_json:
        print(json.dumps(result, allow_nan=False))
    else:
        show(result)
    return result


def printable(text: str) -> str:
    """Data and replies must not steer the terminal."""
    return _CONTROL.sub("\ufffd", text)


def console() -> Console:
    return Console(width=None if sys.stdout.isatty() else 200, highlight=False, markup=False)


def say(text: str, style: str = "") -> None:
    console().print(Text(printable(text), style=style), soft_wrap=True)


def show_table(table: Table) -> None:
    shown = RichTable(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True, show_edge=False)
    for index, name in enumerate(table["columns"]):
        numeric = any(isinstance(row[index], int | float) for row in table["rows"])
        heading = Text(printable(name.replace("color_", "color ")))
        shown.add_column(heading, justify="right" if numeric else "left", overflow="fold")
    for row in table["rows"]:
        shown.add_row(*(Text(printable(cell(value))) for value in row))
    say(f"\n{table['title']}", "italic")
    console().print(shown)


def show_sections(result: Mapping[str, Any]) -> None:
    """The tables, verdict, notes and files that any command's result may have."""
    for table in result["tables"]:
        show_table(table)
    say("")
    for note in result["notes"]:
        loud = note.startswith("WARNING")
        say(note if loud else f"Note: {note}", "bold red" if loud else "")
    for path in result["files"].values():
        say(f"Wrote {path}", "dim")
    if "verdict" in result:
        say(result["verdict"], "bold")


def show_calibration(result: Mapping[str, Any]) -> None:
    say(f"\ncrai calibration · {result['split']} · n = {result['n']}", "bold")
    show_sections(result)


def show_results(results: Any) -> None:
    """One result, a list of them, or several checkpoints' with their comparison."""
    if "runs" in results:
        show_results(results["runs"])
        show_sections({"tables": [], "notes": []} | results)
        return
    for result in results if isinstance(results, list) else [results]:
        model = f" · {result['model']}" if "model" in result else ""
        headline = f"{result['headline']} = {cell(result['metrics'][result['headline']])}"
        say(f"\n{result['title']}{model} · n = {result['n']} · {headline}", "bold")
        show_sections(result)
        if "calibration" in result:
            show_calibration(result["calibration"])
