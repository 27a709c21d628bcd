"""Tables as Markdown, CSV and LaTeX, in which data and replies stay text."""

import csv
import io
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypedDict

from tabulate import tabulate

_PLAIN_NUMBER = re.compile(r"[+-]?[0-9.]+(?:[eE][+-]?[0-9]+)?[. ]*")
_LATEX = {symbol: f"\\{symbol}" for symbol in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # after a row's end it would be read as an argument
    "*": "{*}",
    "−": "$-$",
    "×": r"$\times$",
}


class Table(TypedDict):
    title: str
    columns: list[str]
    rows: list[list[Any]]


class Printable(TypedDict):
    """What every command's result has."""

    tables: list[Table]
    notes: list[str]
    files: dict[str, str]


def cell(value: object) -> str:
    if value is None:
        return "undefined"
    return f"{value:.4f}" if isinstance(value, float) else str(value)


def bracketed(bounds: Sequence[float] | None) -> str | None:
    return None if bounds is None else f"[{bounds[0]:.3f}, {bounds[1]:.3f}]"


def _one_line(value: object) -> str:
    return re.sub(r"[\s\x00-\x1f]+", " ", cell(value))


def _markdown(value: object) -> str:
    return re.sub(r"[\\`*_\[\]<>|&!~$#]|:(?=//)", r"\\\g<0>", _one_line(value))


def _laid_out(table: Table, escape: Callable[[object], str], layout: str) -> str:
    header, *body = ([*map(escape, row)] for row in [table["columns"], *table["rows"]])
    sides = ["left"] + ["right"] * (len(header) - 1)
    return tabulate(body, header, layout, disable_numparse=True, colalign=sides if body else None)


def to_markdown(tables: Sequence[Table], notes: Sequence[str] = ()) -> str:
    parts = [f"**{_markdown(t['title'])}**\n\n{_laid_out(t, _markdown, 'pipe')}" for t in tables]
    return "\n\n".join([*parts, *map(_markdown, notes)]) + "\n"


def _latex(value: object) -> str:
    return "".join(_LATEX.get(character, character) for character in _one_line(value))


def to_latex(tables: Sequence[Table], notes: Sequence[str] = ()) -> str:
    lines = [f"% {_one_line(note)}" for note in notes]
    for table in tables:
        lines += [r"\begin{table}", rf"\caption{{{_latex(table['title'])}}}"]
        lines += [_laid_out(table, _latex, "latex_raw"), r"\end{table}", ""]
    return "\n".join(lines)


def _is_formula(text: str) -> bool:
    return text.lstrip().startswith(("=", "+", "-", "@")) and not _PLAIN_NUMBER.fullmatch(
        text.strip()
    )


def from_csv_cell(text: str) -> str:
    """Without the apostrophe that `to_csv` may have added."""
    return text[1:] if text.startswith("'") and _is_formula(text[1:]) else text


def to_csv(rows: Iterable[Sequence[object]]) -> str:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""

    def inert(value: object) -> object:
        return f"'{value}" if isinstance(value, str) and _is_formula(value) else value

    text = io.StringIO()
    csv.writer(text).writerows([inert(value) for value in row] for row in rows)
    return text.getvalue()


TEXT_FORMATS: dict[str, Callable[[Sequence[Table], Sequence[str]], str]] = {
    "markdown": to_markdown,
    "latex": to_latex,
}
