"""Results on standard output: tables for people, or one JSON value."""

import json
import sys
from collections.abc import Callable
from typing import TypeVar

from rich import box
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from tellback.runner.result import Result, Sweep
from tellback.tasks.benchmark import Summary
from tellback.utils.logs import output_diverted, printable
from tellback.utils.tables import Printable, Table, cell

T = TypeVar("T")


def emit(work: Callable[[], T], show: Callable[[T], None], *, as_json: bool) -> T:
    with output_diverted():
        result = work()
    if as_json:
        print(json.dumps(result, allow_nan=False))
    else:
        show(result)
    return result


def console() -> Console:
    return Console(width=None if sys.stdout.isatty() else 200, highlight=False, markup=False)


def say(text: str, style: str = "") -> None:
    console().print(Text(printable(text), style=style), soft_wrap=True)


def show_table(table: Table) -> None:
    shown = RichTable(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True, show_edge=False)
    for index, name in enumerate(table["columns"]):
        numeric = any(isinstance(row[index], int | float) for row in table["rows"])
        heading = Text(printable(name))
        shown.add_column(heading, justify="right" if numeric else "left", overflow="fold")
    for row in table["rows"]:
        shown.add_row(*(Text(printable(cell(value))) for value in row))
    say(f"\n{table['title']}", "italic")
    console().print(shown)


def show_sections(result: Printable) -> None:
    """The tables, verdict, notes and files that any command's result may have."""
    for table in result["tables"]:
        show_table(table)
    say("")
    for note in result["notes"]:
        loud = note.startswith("WARNING")
        say(note if loud else f"Note: {note}", "bold red" if loud else "")
    for path in result["files"].values():
        say(f"Wrote {path}", "dim")
    if verdict := result.get("verdict"):
        say(str(verdict), "bold")


def show_summary(summary: Summary) -> None:
    say(f"\n{summary['title']}", "bold")
    show_sections(summary)


def show_results(results: Result | list[Result] | Sweep) -> None:
    if isinstance(results, list):
        for result in results:
            show_results(result)
    elif "runs" in results:
        show_results(results["runs"])
        show_sections(results)
    else:
        model = f" · {results['model']}" if "model" in results else ""
        headline = f"{results['headline']} = {cell(results['metrics'][results['headline']])}"
        say(f"\n{results['title']}{model} · n = {results['n']} · {headline}", "bold")
        show_sections(results)
        if "calibration" in results:
            show_summary(results["calibration"])
