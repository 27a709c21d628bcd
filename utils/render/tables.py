"""Tables as Markdown, CSV and LaTeX, in which data and replies stay text."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from typing import Any, TypedDict

from tabulate import tabulate

from tellback.utils.render import latex

_PLAIN_NUMBER = re.compile(r"[+-]?[0-9.]+(?:[eE][+-]?[0-9]+)?[. ]*")


class Table(TypedDict):
    title: str
    columns: list[str]
    rows: list[list[Any]]


def cell(value: object) -> str:
    if value is None:
        return "undefined"
    return f"{value:.4f}" if isinstance(value, float) else str(value)


def bracketed(bounds: Sequence[float] | None) -> str | None:
    return None if bounds is None else f"[{bounds[0]:.3f}, {bounds[1]:.3f}]"


def as_markdown(value: object) -> str:
    return re.sub(r"[\\`*_\[\]<>|&!~$#]|:(?=//)", r"\\\g<0>", latex.one_line(cell(value)))


def to_markdown(tables: Sequence[Table], notes: Sequence[str] = ()) -> str:
    def laid_out(table: Table) -> str:
        header, *body = ([*map(as_markdown, row)] for row in [table["columns"], *table["rows"]])
        sides = ["left"] + ["right"] * (len(header) - 1) if body else None
        return tabulate(body, header, "pipe", disable_numparse=True, colalign=sides)

    parts = [f"**{as_markdown(table['title'])}**\n\n{laid_out(table)}" for table in tables]
    return "\n\n".join([*parts, *map(as_markdown, notes)]) + "\n"


def latex_float(table: Table) -> str:
    rows = [table["columns"], *table["rows"]]
    header, *body = ([latex.escaped(cell(value)) for value in row] for row in rows)
    return latex.float_of(latex.escaped(table["title"]), [latex.tabular([latex.row(header)], body)])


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
