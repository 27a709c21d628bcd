"""Results on standard output: tables for people, or one JSON value."""

import json
import os
import shutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from more_itertools import flatten, map_reduce
from rich.console import Console
from typer import Context

from tellback.analysis.comparison import Comparison, build_main_tables
from tellback.analysis.scoreboard import Scoreboard, build_scoreboard_table
from tellback.cli.flags import read_keywords
from tellback.commands.run import RunOutput
from tellback.results.notes import Printable, PrintedNote, format_sentence, warning
from tellback.runner.result import Result, Sweep
from tellback.tasks.benchmark import Summary
from tellback.utils.errors import join_few
from tellback.utils.logs import redirect_stdout_to_stderr, replace_control_codes
from tellback.utils.render.terminal import print_table, print_text

T = TypeVar("T")
_WIDTH_IN_FILES = 120
_MACHINE_READABLE = ("samples", "results", "items", "calibration")  # kinds of files


def run_command(
    command: Callable[..., T], context: Context, show: Callable[[T], None], **overrides: Any
) -> None:
    """Calls a command's Python function with the command line's flags, and prints the result."""
    keywords = read_keywords(context) | overrides
    positional = [keywords.pop("runs")] if "runs" in keywords else []
    call = partial(command, *positional, **keywords)
    call_and_print(call, show, as_json=context.params["as_json"])


def call_and_print(call: Callable[[], T], show: Callable[[T], None], *, as_json: bool) -> None:
    """Prints a call's result as JSON or with `show`. The call's own output goes to stderr."""
    with redirect_stdout_to_stderr():
        result = call()
    if as_json:
        print(json.dumps(result, allow_nan=False, default=os.fspath))
    else:
        show(result)


def _make_console() -> Console:
    """Returns a plain Rich console, as wide as the terminal or as the variable COLUMNS says."""
    width = shutil.get_terminal_size((_WIDTH_IN_FILES, 0)).columns
    return Console(width=width, highlight=False, markup=False)


def print_line(text: str = "", style: str = "") -> None:
    print_text(_make_console(), text, style)


def show_notes(notes: Iterable[PrintedNote]) -> None:
    for note in notes:
        if note["level"] == "warning":
            print_line(format_sentence(note["level"], note["text"]), "bold red")
        else:
            print_line(f"Note: {note['text']}")


def show_files(files: Mapping[str, str]) -> None:
    """Prints "Wrote PATH" for each file."""
    for path in files.values():
        print_line(f"Wrote {path}", "dim")


def show_sections(result: Printable) -> None:
    """Prints the tables, notes, files and verdict that any command's result may have."""
    for table in result["tables"]:
        print_table(table, _make_console())
    print_line()
    show_notes(result["typed_notes"])
    show_files(result["files"])
    if verdict := result.get("verdict"):
        print_line(str(verdict), "bold")


def show_text(text: str) -> None:
    """Prints text as it is, except for terminal control codes, and adds no newline."""
    print(replace_control_codes(text.replace("\r", "")), end="")


def show_scoreboard(board: Scoreboard, *, with_notes: bool = True) -> None:
    """Prints the table of checkpoints' scores, its verdict and optionally its brief notes."""
    print_table(build_scoreboard_table(board), _make_console())
    print_line()
    print_line(board["verdict"], "bold")
    footnotes = tuple(board["footnotes"].values())  # a warning need not be printed twice
    notes = [note for note in board["typed_brief_notes"] if not note["text"].endswith(footnotes)]
    if with_notes and notes:
        print_line()
        show_notes(notes)


def show_comparison(comparison: Comparison, *, verbose: bool) -> None:
    """Prints the scoreboard and the main paired differences, or all of them if `verbose`."""
    if comparison["table"]:
        show_scoreboard(comparison["table"], with_notes=not verbose)
    if verbose:
        show_sections(comparison)
        return
    for table in build_main_tables(comparison):
        print_table(table, _make_console())
    print_line()
    if not all(pair["too_small"] for pair in comparison["pairs"]):
        print_line('"detectable" is the true difference that would be found with 80% power.', "dim")
    print_line("--verbose adds every pair, the differences by group, and each note in full.", "dim")
    show_files(comparison["files"])


def _show_sweep(sweep: Sweep, *, verbose: bool) -> None:
    """Prints the scoreboard of a run on several checkpoints, and warns of those that failed."""
    if sweep["table"] is None:  # the sweep only wrote captions
        _show_details(sweep["runs"])
        show_notes(sweep["typed_notes"])
    elif verbose:
        show_comparison(sweep, verbose=True)
        _show_details(sweep["runs"])
    else:
        show_scoreboard(sweep["table"])
        where = f"Each row has a run folder in {sweep['folder']}. " if sweep["folder"] else ""
        print_line(f"\n{where}--verbose prints all their figures.", "dim")
        show_files(sweep["files"])
    for name in sweep["failed"]:
        failure = warning(f"{name} failed, so some or all of its scores are missing.")
        show_notes([failure.serialise()])


def show_summary(summary: Summary) -> None:
    """Prints a calibration summary's title, tables and notes."""
    print_line(f"\n{summary['title']}", "bold")
    show_sections(summary)


def show_results(results: RunOutput, *, verbose: bool = False) -> None:
    """Prints what `tellback.run` or `tellback.score` returns: results, a dry run or a sweep."""
    if isinstance(results, list):
        _show_run(results, verbose=verbose)
    elif "to_send" in results:
        show_sections(results)
    elif "runs" in results:
        _show_sweep(results, verbose=verbose)
    else:
        _show_run([results], verbose=verbose)


def _show_run(results: Sequence[Result], *, verbose: bool) -> None:
    """Prints one checkpoint's scoreboard and written files, or every detail if `verbose`."""
    if board := results[0].get("table"):
        show_scoreboard(board, with_notes=not verbose)
    if verbose or not board:
        _show_details(results)
        return
    print_line()
    for folder, names in _group_main_files(results).items():
        print_line(f"Wrote {join_few(names, 6)} in {folder}", "dim")
    print_line("--verbose adds every metric, the scores by group, and each note in full.", "dim")


def _group_main_files(results: Sequence[Result]) -> dict[Path, list[str]]:
    """Returns the names of the written files that are meant for people, by their folder."""
    parts = (part for result in results for part in (result, result.get("calibration")) if part)
    files = flatten(part["files"].items() for part in parts)
    paths = dict.fromkeys(Path(path) for kind, path in files if kind not in _MACHINE_READABLE)
    return map_reduce(paths, lambda path: path.parent, lambda path: path.name)


def _show_details(results: Sequence[Result]) -> None:
    """Prints each result's heading, tables, notes and any calibration."""
    for result in results:
        heading = [result["title"], result.get("model"), f"n = {result['n']}"]
        if result.get("words") is not None:
            heading.append(f"{result['words']:.1f} words")
        print_line("\n" + " · ".join(filter(None, heading)), "bold")
        show_sections(result)
        if "calibration" in result:
            show_summary(result["calibration"])
