"""A table, and its Markdown and CSV, in which data and replies stay text."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NotRequired, TypedDict

from more_itertools import map_reduce, padded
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
    cell_text,
    mark_text,
    one_line,
    with_error,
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


def headings(table: Table) -> list[Heading]:
    """Has one for every cell of the longest row, since a hook's rows may be uneven."""
    names = padded(table["columns"], "", max(map(len, table["rows"]), default=0) or None)
    return [name if isinstance(name, Heading) else Heading(str(name)) for name in names]


def column_cells(table: Table, index: int) -> list[Any]:
    return [row[index] if index < len(row) else "" for row in table["rows"]]


def has_blocks(table: Table) -> bool:
    return any(heading.block for heading in headings(table))


def blocks(table: Table) -> list[Block]:
    """Covers every column but the first."""
    keys = [(heading.block, tuple(heading.marks)) for heading in headings(table)]
    grouped = groupby(range(1, len(keys)), keys.__getitem__)
    return [Block(title, marks, list(columns)) for (title, marks), columns in grouped]


def with_columns(table: Table, columns: Iterable[int]) -> Table:
    """Keeps the rows' labels and these columns."""
    kept, narrowed = [0, *columns], table.copy()
    narrowed["columns"] = [table["columns"][index] for index in kept]
    narrowed["rows"] = [[row[index] for index in kept] for row in table["rows"]]
    return narrowed


def flat_headings(table: Table) -> list[str]:
    """For formats with one row of headings. A block's title joins its first column's name."""
    names = list(map(str, headings(table)))
    for block in blocks(table):
        if block.title:
            first = block.columns[0]
            names[first] = f"{block.title}{mark_text(block.marks)}: {names[first]}"
    return names


def legend(table: Table, *, has_bold: bool = True) -> str:
    """Explains the table's scores. It is empty if there are none."""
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
    if any(heading.lower_is_better for heading in headings(table)):
        text += " ↓ means that lower is better."
    by_filter = map_reduce(
        (h for h in headings(table) if h.filter), lambda h: h.filter, lambda h: h.block
    )
    for name, titles in by_filter.items():
        is_of_all = set(titles) == {block.title for block in blocks(table)}
        whose = "" if is_of_all else f" of {' and '.join(dict.fromkeys(titles))}"
        text += f" The {name} filter read the replies{whose}."
    return text


def marked_footnotes(table: Table) -> list[tuple[str, str]]:
    """Only a table with blocks carries marks. In any other, a mark would point at nothing."""
    return [(mark * has_blocks(table), text) for mark, text in table.get("footnotes", {}).items()]


def lines_below(table: Table, *, has_bold: bool = True) -> list[str]:
    """The legend and the footnotes."""
    footnotes = (f"[{mark}] {text}" if mark else text for mark, text in marked_footnotes(table))
    return list(filter(None, [legend(table, has_bold=has_bold), *footnotes]))


def to_markdown(tables: Sequence[Table], notes: Sequence[str] = ()) -> str:
    paragraphs = []
    for table in tables:
        header = list(map(_markdown_text, flat_headings(table)))
        body = [list(map(_markdown_cell, row)) for row in table["rows"]]
        sides = ["left"] + ["right"] * (len(header) - 1) if body else None
        if table["title"]:
            paragraphs.append(f"**{_markdown_text(table['title'])}**")
        paragraphs.append(tabulate(body, header, "pipe", disable_numparse=True, colalign=sides))
        paragraphs += map(_markdown_text, lines_below(table))
    return "\n\n".join([*paragraphs, *map(_markdown_text, notes)]) + "\n"


def _markdown_text(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&!~$#]|:(?=//)", r"\\\g<0>", one_line(text))


def _markdown_cell(cell: object) -> str:
    if not isinstance(cell, Score):
        return _markdown_text(cell_text(cell))
    text = with_error(cell.value, cell.stderr, cell.unit)
    return (f"**{text}**" if cell.best else text) + TIED * cell.tied + mark_text(cell.marks)


def table_csv(table: Table) -> str:
    """Numbers stay numbers, in the table's unit. A score takes three columns, an interval two."""
    columns: list[list[object]] = []
    for index, heading in enumerate(headings(table)):
        cells = column_cells(table, index)
        if any(isinstance(cell, Score) for cell in cells):
            names = [heading.key + suffix for suffix in ("", " stderr", " rank")]
            columns += map(list, zip(names, *map(_score_fields, cells), strict=True))
        elif any(isinstance(cell, Interval) for cell in cells):
            names = [f"{table['columns'][index - 1]} {end}" for end in ("low", "high")]
            columns += map(list, zip(names, *map(_interval_fields, cells), strict=True))
        else:
            columns.append([heading.key if heading.block else heading, *map(_field, cells)])
        if any(isinstance(cell, RunName) for cell in cells):
            columns.append(["step", *(c.step if isinstance(c, RunName) else None for c in cells)])
    if table["title"]:
        columns.append(["table", *[table["title"]] * len(table["rows"])])
    if "footnotes" in table:
        columns.append(["footnotes", *(_footnotes_of(table, row) for row in table["rows"])])
    return to_csv(zip(*columns, strict=True))


def _scaled(value: float | None, unit: Unit) -> float | None:
    return None if value is None else round(unit.scale * value, 6)


def _field(cell: object) -> object:
    if isinstance(cell, Number):
        return _scaled(cell, cell.unit) if cell.unit.scale > 1 else float(cell)
    return None if cell == ABSENT else cell


def _interval_fields(cell: object) -> list[object]:
    if not (isinstance(cell, Interval) and cell.bounds):
        return [None, None]
    return [_scaled(end, cell.unit) for end in cell.bounds]


def _score_fields(cell: object) -> list[object]:
    if not isinstance(cell, Score):
        return [_field(cell), None, None]
    numbers = (_scaled(value, cell.unit) for value in (cell.value, cell.stderr))
    return [*numbers, "best" if cell.best else "tied" if cell.tied else None]


def _footnotes_of(table: Table, row: Sequence[object]) -> str:
    if not has_blocks(table):
        return " ".join(table["footnotes"].values())
    texts = (
        f"{heading.block or heading}: {table['footnotes'][mark]}"
        for heading, cell in zip(headings(table), row, strict=True)
        if isinstance(cell, Score)
        for mark in [*heading.marks, *cell.marks]
    )
    return " ".join(dict.fromkeys(texts))


def to_csv(rows: Iterable[Sequence[object]]) -> str:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""

    def inert(value: object) -> object:
        return f"'{value}" if isinstance(value, str) and _is_formula(value) else value

    text = io.StringIO()
    csv.writer(text).writerows([inert(value) for value in row] for row in rows)
    return text.getvalue()


def from_csv_cell(text: str) -> str:
    """Removes the apostrophe that `to_csv` may have added."""
    return text[1:] if text.startswith("'") and _is_formula(text[1:]) else text


def _is_formula(text: str) -> bool:
    starts_like_one = text.lstrip().startswith(("=", "+", "-", "@"))
    return starts_like_one and not _PLAIN_NUMBER.fullmatch(text.strip())
