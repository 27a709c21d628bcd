"""Read CSV, TSV and Excel tables, and the numbers and lists that are written in their cells."""

import ast
import csv
import io
import json
import re
import warnings
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime, time
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any, Literal

from tellback.utils.errors import InputError

_ROWS_ABOVE_HEADER = 20
_LONGEST_CELL = 2**31 - 1  # a cell may hold an image

DecimalMark = Literal[".", ","]
Line = tuple[int, list[str]]  # its number in the file, and its cells
Required = Sequence[str | tuple[str, ...]]  # column names; a tuple lists alternatives

_QUOTES = "'\""
_QUOTED = r"""(?:'(?:[^'\\]++|\\.)*+'|"(?:[^"\\]++|\\.)*+")"""
_ENTRY = rf"{_QUOTED}|[+-]?\d[\d.e+-]*+"
_NUMPY_LIST = re.compile(rf"\[\s*+(?:(?:{_ENTRY})(?:,\s*+|\s++|(?=\])))*+\]", re.DOTALL)
_NUMBER = r"[+-]?(?:(?:[1-9]\d{{0,2}}(?:{group}\d{{3}})++|\d++)(?:{mark}\d*+)?|{mark}\d++)"
_EXPONENT = r"(?:[eE][+-]?\d++)?"
_SPELLINGS: dict[DecimalMark, re.Pattern[str]] = {
    ".": re.compile(_NUMBER.format(mark=r"\.", group=",") + _EXPONENT),
    ",": re.compile(_NUMBER.format(mark=",", group=r"\.") + _EXPONENT),
}


@lru_cache(maxsize=4096)
def column_name(header: str) -> str:
    """`Image ID`, `image-id` and `imageId` all name the column `image_id`."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", header.strip(" \t\xa0\ufeff"))
    return re.sub(r"[\s_-]+", "_", words).lower()


@dataclass
class Sheet:
    header: list[str]
    lines: list[Line]
    delimiter: str = ""
    _marks: dict[str, DecimalMark | None] = field(default_factory=dict)

    def decimal_mark(self, name: str) -> DecimalMark | None:
        if name not in self._marks:
            index = self.header.index(name)
            column = (cell for _, cells in self.lines for cell in cells[index : index + 1])
            self._marks[name] = decimal_mark(column)
        return self._marks[name]


def names_of(required: Required) -> str:
    return ", ".join(column if isinstance(column, str) else column[0] for column in required)


def _lacking(cells: Iterable[str], required: Required) -> Required:
    names = {column_name(cell[:200].strip(' "')) for cell in cells}
    return [
        column
        for column in required
        if names.isdisjoint([column] if isinstance(column, str) else column)
    ]


def _no_header(path: Path, lacking: Iterable[Required], required: Required) -> InputError:
    missing = names_of(min(lacking, key=len, default=required))
    return InputError(
        f"{path}: no header with the column(s) {missing}. Start the table with a row that names "
        f"{names_of(required)}."
    )


def read_delimited(text: str, path: Path, required: Required) -> Sheet:
    lines, lacking = text.split("\n"), []
    for index, line in enumerate(islice(lines, _ROWS_ABOVE_HEADER)):
        for delimiter in sorted("\t,;|", key=line.count, reverse=True):
            lacking.append(_lacking(line[:10_000].split(delimiter), required))
            if not lacking[-1]:
                (_, header), *body = _cells(lines[index:], delimiter, path, index)
                return Sheet(list(map(column_name, header)), body, delimiter)
    if path.suffix in (".json", ".jsonl"):
        raise InputError(f"{path}, line 1: not valid JSON. Remove what stands before the data.")
    raise _no_header(path, lacking, required)


def _cells(lines: list[str], delimiter: str, path: Path, offset: int) -> list[Line]:
    csv.field_size_limit(_LONGEST_CELL)
    spaced = lines[0].count(delimiter) == lines[0].count(f"{delimiter} ")  # typed as "a, b, c"
    reader = csv.reader(
        io.StringIO("\n".join(lines)), delimiter=delimiter, strict=True, skipinitialspace=spaced
    )
    try:
        return [(reader.line_num + offset, cells) for cells in reader]
    except csv.Error as error:
        if delimiter != "\t":
            raise InputError(
                f"{path}, line {reader.line_num + offset}: {error}. Close each quoted cell, and "
                "write a quote inside a cell twice."
            ) from None
    # Tab-separated files are often written with no quoting, so a quote is just a character.
    return [(number, line.split("\t")) for number, line in enumerate(lines, offset + 1)]


def read_workbook(path: Path, required: Required) -> Sheet:
    """The one visible sheet that has the required columns."""
    found, lacking = {}, []
    for title, lines in _workbook_lines(path).items():
        heads = [_lacking(cells, required) for _, cells in lines[:_ROWS_ABOVE_HEADER]]
        lacking += heads
        if [] in heads:
            (_, header), *body = lines[heads.index([]) :]
            found[title] = Sheet(list(map(column_name, header)), body)
    if len(found) > 1:
        raise InputError(f"{path}: the sheets {', '.join(found)} each hold such a table. Keep one.")
    if not found:
        raise _no_header(path, lacking, required)
    return found.popitem()[1]


def _workbook_lines(path: Path) -> dict[str, list[Line]]:
    from openpyxl import load_workbook

    try:
        with warnings.catch_warnings(action="ignore"):  # about skipped styles and extensions
            values, typed = (
                load_workbook(io.BytesIO(path.read_bytes()), data_only=computed)
                for computed in (True, False)
            )
    except Exception as error:  # zipfile, XML and openpyxl errors share no base class
        raise InputError(
            f"{path}: is an archive or a workbook that cannot be read ({error}). Save the table "
            "as .xlsx or CSV."
        ) from None
    return {
        sheet.title: [
            (number, [_shown(cell, typed[sheet.title][cell.coordinate].value) for cell in row])
            for number, row in enumerate(sheet.iter_rows(), 1)
        ]
        for sheet in values.worksheets
        if sheet.sheet_state == "visible"
    }


def _shown(cell: Any, typed: object) -> str:
    """A cell's text as a spreadsheet shows it, but with every digit."""
    if (value := cell.value) is None:  # pandas saves text that starts with "=" as a bare formula
        return typed if isinstance(typed, str) and cell.data_type != "str" else ""
    if isinstance(value, datetime) and value.time() == time():
        return value.date().isoformat()
    if isinstance(value, bool) or not isinstance(value, int | float):
        return str(value)
    if cell.number_format.endswith("%"):
        return f"{value * 100:.12g}%"
    is_padded = set(cell.number_format) == {"0"} and isinstance(value, int)
    return str(value).zfill(len(cell.number_format)) if is_padded else str(value).removesuffix(".0")


def number_readings(written: str) -> dict[DecimalMark, float]:
    """The number under each decimal mark with which it can be read. `1,250` has two readings."""
    text = written.strip().replace("−", "-")
    return {
        mark: float(text.replace("," if mark == "." else ".", "").replace(",", "."))
        for mark, spelling in _SPELLINGS.items()
        if spelling.fullmatch(text)
    }


def decimal_mark(column: Iterable[str]) -> DecimalMark | None:
    """The decimal mark that the column's unambiguous cells agree on, if there is one."""
    marks = {
        mark for cell in column if len(possible := number_readings(cell)) == 1 for mark in possible
    }
    return marks.pop() if len(marks) == 1 else None


def cell_as_list(written: str) -> list[Any] | None:
    """A list as JSON, Python or NumPy prints it. Python would join NumPy's `['A' 'B']` into one."""
    with suppress(ValueError, RecursionError):
        return list(json.loads(written))
    if _NUMPY_LIST.fullmatch(written):
        entries = re.findall(_ENTRY, written, re.DOTALL)
        written = (
            f"[{','.join(entry if entry[0] in _QUOTES else repr(entry) for entry in entries)}]"
        )
    with (
        suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError),
        warnings.catch_warnings(action="ignore"),  # about escapes such as C:\images
    ):
        value = ast.literal_eval(written)
        return value if isinstance(value, list) and ... not in value else None
    return None
