"""The `Table` type, and its rendering as Markdown and CSV, escaping all data and replies."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NotRequired, TypedDict

from more_itertools import flatten, map_reduce, padded
from tabulate import tabulate

from tellback.utils.render.cells import (
    ABSENT,
    BEST,
    TIED,
    Heading,
    Interval,
    Number,
    RunName,
    Score,
    Unit,
    collapse_whitespace,
    format_cell,
    format_marks,
    format_with_stderr,
)

_PLAIN_NUMBER = re.compile(r"[+-]?[0-9.]+(?:[eE][+-]?[0-9]+)?[. ]*")


class Table(TypedDict):
    """A cell is a string, a number, None, or a typed cell from `cells.py`. The first cell of a
    row is its label."""

    title: str
    columns: list[str]
    rows: list[list[Any]]
    footnotes: NotRequired[dict[str, str]]  # by their marks; in a table without scores, all hold


@dataclass(frozen=True)
class Block:
    """Neighbouring columns under one title."""

    title: str
    marks: Sequence[str]
    columns: list[int]


def list_headings(table: Table) -> list[Heading]:
    """Returns a heading for every cell of the longest row, since a hook's rows may be uneven."""
    names = padded(table["columns"], "", max(map(len, table["rows"]), default=0) or None)
    return [name if isinstance(name, Heading) else Heading(str(name)) for name in names]


def get_column_cells(table: Table, index: int) -> list[Any]:
    return [row[index] if index < len(row) else "" for row in table["rows"]]


def has_blocks(table: Table) -> bool:
    """Returns whether any of the table's columns are grouped under a block title."""
    return any(heading.block for heading in list_headings(table))


def group_into_blocks(table: Table) -> list[Block]:
    """Groups neighbouring columns by their block title, leaving out the column of labels."""
    keys = [(heading.block, tuple(heading.marks)) for heading in list_headings(table)]
    grouped = groupby(range(1, len(keys)), keys.__getitem__)
    return [Block(title, marks, list(columns)) for (title, marks), columns in grouped]


def select_columns(table: Table, columns: Iterable[int]) -> Table:
    """Returns a copy of the table with only the column of labels and these columns."""
    indices, narrowed = [0, *columns], table.copy()
    narrowed["columns"] = [table["columns"][index] for index in indices]
    narrowed["rows"] = [[row[index] for index in indices] for row in table["rows"]]
    return narrowed


def flatten_headings(table: Table) -> list[str]:
    """Returns one row of headings, with each block's title joined to its first column's name."""
    names = list(map(str, list_headings(table)))
    for block in group_into_blocks(table):
        if block.title:
            first = block.columns[0]
            names[first] = f"{block.title}{format_marks(block.marks)}: {names[first]}"
    return names


def build_legend(table: Table, *, has_bold: bool = True) -> str:
    """Returns the sentences that explain the table's scores and symbols, or "" without scores."""
    scores = [cell for row in table["rows"] for cell in row if isinstance(cell, Score)]
    if not scores:
        return ""
    shares = [score.unit is Unit.SHARE for score in scores]
    subject = "Values are" if all(shares) else "Shares are"
    text = f"{subject} percentages, with" if any(shares) else "Values have"
    text += " ± one standard error."
    if any(score.best for score in scores):
        best = "The best is bold" if has_bold else f"{BEST} marks the best"
        text += f" {best}, and {TIED} marks those that a paired test cannot tell apart from it."
    if any(score.best and score.stderr is None for score in scores):
        text += " Values without an error could not be tested."
    if any(heading.lower_is_better for heading in list_headings(table)):
        text += " ↓ means that lower is better."
    by_filter = map_reduce(
        (h for h in list_headings(table) if h.filter), lambda h: h.filter, lambda h: h.block
    )
    for name, titles in by_filter.items():
        covers_all_blocks = set(titles) == {block.title for block in group_into_blocks(table)}
        scope = "" if covers_all_blocks else f" of {' and '.join(dict.fromkeys(titles))}"
        text += f" The {name} filter read the replies{scope}."
    return text


def list_footnotes(table: Table) -> list[tuple[str, str]]:
    """Returns (mark, text) for each footnote whose mark is in the table. In a table without
    blocks, all the footnotes hold and their marks are empty."""
    footnotes = table.get("footnotes", {})
    if not has_blocks(table):
        return [("", text) for text in footnotes.values()]
    cells = [*list_headings(table), *flatten(table["rows"])]
    used = {mark for cell in cells if isinstance(cell, Heading | Score) for mark in cell.marks}
    return [(mark, text) for mark, text in footnotes.items() if mark in used]


def list_legend_and_footnotes(table: Table, *, has_bold: bool = True) -> list[str]:
    """Returns the lines to print below a table: the legend, and then the footnotes."""
    footnotes = (f"[{mark}] {text}" if mark else text for mark, text in list_footnotes(table))
    return list(filter(None, [build_legend(table, has_bold=has_bold), *footnotes]))


def to_markdown(tables: Sequence[Table], notes: Sequence[str] = ()) -> str:
    paragraphs = []
    for table in tables:
        header = list(map(_escape_markdown, flatten_headings(table)))
        body = [list(map(_render_markdown_cell, row)) for row in table["rows"]]
        sides = ["left"] + ["right"] * (len(header) - 1) if body else None
        if table["title"]:
            paragraphs.append(f"**{_escape_markdown(table['title'])}**")
        paragraphs.append(tabulate(body, header, "pipe", disable_numparse=True, colalign=sides))
        paragraphs += map(_escape_markdown, list_legend_and_footnotes(table))
    return "\n\n".join([*paragraphs, *map(_escape_markdown, notes)]) + "\n"


def _escape_markdown(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&!~$#]|:(?=//)", r"\\\g<0>", collapse_whitespace(text))


def _render_markdown_cell(cell: object) -> str:
    if not isinstance(cell, Score):
        return _escape_markdown(format_cell(cell))
    text = format_with_stderr(cell.value, cell.stderr, cell.unit)
    text = f"**{text}**" if cell.best else text
    return text + (TIED if cell.tied else "") + format_marks(cell.marks)


def table_to_csv(table: Table) -> str:
    """Renders a table as CSV, in its own units. A score takes three columns, an interval two."""
    columns: list[list[object]] = []
    for index, heading in enumerate(list_headings(table)):
        cells = get_column_cells(table, index)
        if any(isinstance(cell, Score) for cell in cells):
            names = [heading.key + suffix for suffix in ("", " stderr", " rank")]
            columns += map(list, zip(names, *map(_score_to_csv_fields, cells), strict=True))
        elif any(isinstance(cell, Interval) for cell in cells):
            names = [f"{table['columns'][index - 1]} {end}" for end in ("low", "high")]
            columns += map(list, zip(names, *map(_interval_to_csv_fields, cells), strict=True))
        else:
            columns.append([heading.key if heading.block else heading, *map(_to_csv_field, cells)])
        if any(isinstance(cell, RunName) for cell in cells):
            columns.append(["step", *(c.step if isinstance(c, RunName) else None for c in cells)])
    if table["title"]:
        columns.append(["table", *[table["title"]] * len(table["rows"])])
    if "footnotes" in table:
        columns.append(["footnotes", *(_join_row_footnotes(table, row) for row in table["rows"])])
    return to_csv(zip(*columns, strict=True))


def _scale_to_unit(value: float | None, unit: Unit) -> float | None:
    """Returns a value in its display unit, so that a share becomes a percentage."""
    return None if value is None else round(unit.scale * value, 6)


def _to_csv_field(cell: object) -> object:
    if isinstance(cell, Number):
        return _scale_to_unit(cell, cell.unit) if cell.unit.scale > 1 else float(cell)
    return None if cell == ABSENT else cell


def _interval_to_csv_fields(cell: object) -> list[object]:
    if not (isinstance(cell, Interval) and cell.bounds):
        return [None, None]
    return [_scale_to_unit(end, cell.unit) for end in cell.bounds]


def _score_to_csv_fields(cell: object) -> list[object]:
    """Returns a score's value, standard error and rank ("best", "tied" or None)."""
    if not isinstance(cell, Score):
        return [_to_csv_field(cell), None, None]
    numbers = (_scale_to_unit(value, cell.unit) for value in (cell.value, cell.stderr))
    if cell.best:
        return [*numbers, "best"]
    return [*numbers, "tied" if cell.tied else None]


def _join_row_footnotes(table: Table, row: Sequence[object]) -> str:
    """Returns the texts of the footnotes that apply to a row, as one string."""
    if not has_blocks(table):
        return " ".join(table["footnotes"].values())
    texts = (
        f"{heading.block or heading}: {table['footnotes'][mark]}"
        for heading, cell in zip(list_headings(table), row, strict=True)
        if isinstance(cell, Score)
        for mark in [*heading.marks, *cell.marks]
    )
    return " ".join(dict.fromkeys(texts))


def to_csv(rows: Iterable[Sequence[object]]) -> str:
    """Renders rows as CSV, with an apostrophe before text that a spreadsheet would run."""

    def escape_formula(value: object) -> object:
        return f"'{value}" if isinstance(value, str) and _is_spreadsheet_formula(value) else value

    text = io.StringIO()
    csv.writer(text).writerows([escape_formula(value) for value in row] for row in rows)
    return text.getvalue()


def unescape_csv_cell(text: str) -> str:
    """Removes the apostrophe that `to_csv` may have added."""
    return text[1:] if text.startswith("'") and _is_spreadsheet_formula(text[1:]) else text


def _is_spreadsheet_formula(text: str) -> bool:
    starts_like_one = text.lstrip().startswith(("=", "+", "-", "@"))
    return starts_like_one and not _PLAIN_NUMBER.fullmatch(text.strip())
