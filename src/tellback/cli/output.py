"""Results on standard output: tables for people, or one JSON value."""

import json
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

from more_itertools import map_reduce
from rich.console import Console
from rich.text import Text

from tellback.analysis.comparison import Comparison, build_main_tables
from tellback.analysis.scoreboard import Scoreboard, build_scoreboard_table
from tellback.commands.run import RunOutput
from tellback.results.notes import Printable, PrintedNote, format_sentence, warning
from tellback.runner.result import Result, Sweep
from tellback.tasks.benchmark import Summary
from tellback.utils.errors import join_few
from tellback.utils.logs import redirect_stdout_to_stderr, replace_control_codes
from tellback.utils.render.terminal import print_table

T = TypeVar("T")
_LOGS = ("samples", "results", "items", "calibration")  # kinds of files that programs read


def emit(work: Callable[[], T], show: Callable[[T], None], *, as_json: bool) -> T:
    with redirect_stdout_to_stderr():
        result = work()
    if as_json:
        print(json.dumps(result, allow_nan=False))
    else:
        show(result)
    return result


def console() -> Console:
    return Console(width=None if sys.stdout.isatty() else 200, highlight=False, markup=False)


def say(text: str, style: str = "") -> None:
    console().print(Text(replace_control_codes(text), style=style), soft_wrap=True)


def show_notes(notes: Iterable[PrintedNote]) -> None:
    for note in notes:
        if note["level"] == "warning":
            say(format_sentence(note["level"], note["text"]), "bold red")
        else:
            say(f"Note: {note['text']}")


def show_files(result: Printable) -> None:
    show_paths(result["files"])


def show_paths(files: Mapping[str, str]) -> None:
    for path in files.values():
        say(f"Wrote {path}", "dim")


def show_sections(result: Printable) -> None:
    """Prints the tables, notes, files and verdict that any command's result may have."""
    for table in result["tables"]:
        print_table(table, console())
    say("")
    show_notes(result["typed_notes"])
    show_files(result)
    if verdict := result.get("verdict"):
        say(str(verdict), "bold")


def show_text(text: str) -> None:
    print(replace_control_codes(text.replace("\r", "")), end="")


def show_scoreboard(board: Scoreboard, *, with_notes: bool = True) -> None:
    print_table(build_scoreboard_table(board), console())
    say("")
    say(board["verdict"], "bold")
    if with_notes and board["brief_notes"]:
        say("")
        show_notes(board["typed_brief_notes"])


def show_comparison(compared: Comparison, *, verbose: bool) -> None:
    if compared["table"]:
        show_scoreboard(compared["table"], with_notes=not verbose)
    if verbose:
        show_sections(compared)
        return
    for table in build_main_tables(compared):
        print_table(table, console())
    say("")
    if not all(pair["too_small"] for pair in compared["pairs"]):
        say('A true difference as large as "detectable" would be found four times in five.', "dim")
    say("--verbose adds every pair, the differences by group, and each note in full.", "dim")
    show_files(compared)


def _show_sweep(sweep: Sweep, *, verbose: bool) -> None:
    if sweep["table"] is None:  # the sweep only wrote captions
        _show_details(sweep["runs"])
        show_notes(sweep["typed_notes"])
    elif verbose:
        show_comparison(sweep, verbose=True)
        _show_details(sweep["runs"])
    else:
        show_scoreboard(sweep["table"])
        kept = f"Each row has a run folder in {sweep['folder']}. " * bool(sweep["folder"])
        say(f"\n{kept}--verbose prints all their figures.", "dim")
        show_files(sweep)
    failed = (
        warning(f"{name} failed, so some or all of its scores are missing.")
        for name in sweep["failed"]
    )
    show_notes(note.serialise() for note in failed)


def show_summary(summary: Summary) -> None:
    say(f"\n{summary['title']}", "bold")
    show_sections(summary)


def show_results(results: RunOutput, *, verbose: bool = False) -> None:
    if isinstance(results, list):
        _show_run(results, verbose=verbose)
    elif "to_send" in results:
        show_sections(results)
    elif "runs" in results:
        _show_sweep(results, verbose=verbose)
    else:
        _show_run([results], verbose=verbose)


def _show_run(results: Sequence[Result], *, verbose: bool) -> None:
    if board := results[0].get("table"):
        show_scoreboard(board, with_notes=not verbose)
    if verbose or not board:
        _show_details(results)
        return
    say("")
    for folder, names in _main_files(results).items():
        say(f"Wrote {join_few(names, 6)} in {folder}", "dim")
    say("--verbose adds every metric, the scores by group, and each note in full.", "dim")


def _main_files(results: Sequence[Result]) -> dict[Path, list[str]]:
    """The names of the files that people open, by their folder."""
    parts = (part for result in results for part in (result, result.get("calibration")) if part)
    paths = (Path(p) for part in parts for kind, p in part["files"].items() if kind not in _LOGS)
    return map_reduce(dict.fromkeys(paths), lambda path: path.parent, lambda path: path.name)


def _show_details(results: Sequence[Result]) -> None:
    for result in results:
        words = [f"{result['words']:.1f} words"] if result.get("words") is not None else []
        parts = [result["title"], result.get("model"), f"n = {result['n']}", *words]
        say("\n" + " · ".join(filter(None, parts)), "bold")
        show_sections(result)
        if "calibration" in result:
            show_summary(result["calibration"])
