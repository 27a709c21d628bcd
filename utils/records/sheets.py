"""Reads CSV and TSV tables, and the numbers and lists in any table's cells."""

import ast
import csv
import json
import re
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from pathlib import Path
from typing import Any, Literal

from tellback.utils import limits
from tellback.utils.errors import InputError
from tellback.utils.files.lines import TextFile
from tellback.utils.records.columns import (
    ColumnOptions,
    Columns,
    Required,
    build_header_error,
    normalise_column,
)
from tellback.utils.records.sizes import check_counts

ROWS_ABOVE_HEADER = 20

DecimalMark = Literal[".", ","]
Line = tuple[int, list[str]]  # its number in the file, and its cells


_QUOTES = "'\""
_QUOTED = r"""(?:'(?:[^'\\]++|\\.)*+'|"(?:[^"\\]++|\\.)*+")"""
_ENTRY = rf"{_QUOTED}|[+-]?\d[\d.e+-]*+"
_NUMPY_LIST = re.compile(rf"\[\s*+(?:(?:{_ENTRY})(?:,\s*+|\s++|(?=\])))*+\]", re.DOTALL)
_NUMBER = r"[+-]?(?:(?:[1-9]\d{{0,2}}(?:{group}\d{{3}})++|\d++)(?:{mark}\d*+)?|{mark}\d++)"
_EXPONENT = r"(?:[eE][+-]?\d++)?"
_NUMBER_FORMATS: dict[DecimalMark, re.Pattern[str]] = {
    ".": re.compile(_NUMBER.format(mark=r"\.", group=",") + _EXPONENT),
    ",": re.compile(_NUMBER.format(mark=",", group=r"\.") + _EXPONENT),
}


@dataclass
class Sheet:
    header: list[str]
    lines: Callable[[], Iterable[Line]]  # those below the header
    delimiter: str = ""
    _marks: dict[str, DecimalMark | None] = field(default_factory=dict)

    def infer_decimal_mark(self, name: str) -> DecimalMark | None:
        """Returns the decimal mark that a column's unambiguous cells agree on, if there is one."""
        if name not in self._marks:
            index = self.header.index(name)
            column = (cell for _, cells in self.lines() for cell in cells[index : index + 1])
            readings = map(parse_number_candidates, column)
            marks = {mark for possible in readings if len(possible) == 1 for mark in possible}
            self._marks[name] = marks.pop() if len(marks) == 1 else None
        return self._marks[name]


def parse_header(path: Path, cells: Iterable[str], options: ColumnOptions) -> Columns:
    """Returns a table line's cells as normalised column names."""
    return Columns(path, [normalise_column(cell[:200].strip(' "')) for cell in cells], options)


def read_delimited(file: TextFile, required: Required, options: ColumnOptions) -> Sheet:
    """Opens a CSV or TSV table, whose header is the first line with the required columns."""
    candidates = []
    for index, line in enumerate(islice(file.read_lines(), ROWS_ABOVE_HEADER)):
        for delimiter in sorted("\t,;|", key=line.count, reverse=True):
            candidates.append(parse_header(file.path, line[:10_000].split(delimiter), options))
            if not candidates[-1].list_missing(required):
                spaced = line.count(delimiter) == line.count(f"{delimiter} ")  # as in "a, b, c"
                return _DelimitedFile(file, index, delimiter, spaced).open_sheet()
    if file.path.suffix in (".json", ".jsonl"):
        raise InputError(
            f"{file.path}, line 1: not valid JSON. Remove what stands before the data."
        )
    raise build_header_error(candidates, required)


class _BadQuoteError(InputError):
    pass


@dataclass(frozen=True)
class _DelimitedFile:
    """A table in a text file. Its rows are read from the file each time, and never held."""

    file: TextFile
    lines_above: int
    delimiter: str
    is_spaced: bool
    is_quoted: bool = True

    def open_sheet(self) -> Sheet:
        """Validates the whole file, so that no row of a bad file is used, and returns its sheet."""
        rows = cells = 0
        try:
            for _, values in self.read_lines():
                filled = len(values) - values.count("")
                rows, cells = rows + bool(filled), cells + filled
                check_counts(self.file.path, rows=rows - 1, cells=cells)
        except _BadQuoteError:
            if self.delimiter != "\t":
                raise
            # Tab-separated files are often written with no quoting, so a quote is just a character.
            return replace(self, is_quoted=False).open_sheet()
        header = list(map(normalise_column, next(self.read_lines())[1]))
        return Sheet(header, lambda: islice(self.read_lines(), 1, None), self.delimiter)

    def read_lines(self) -> Iterator[Line]:
        """Yields the line number and the cells of the header and of each row below it."""
        path, number = self.file.path, self.lines_above
        lines = islice(self.file.read_lines(), self.lines_above, None)
        csv.field_size_limit(limits.CELL_CHARACTERS)
        for line in lines:
            if len(line) > limits.CELLS:
                check_counts(path, cells=line.count(self.delimiter))
            # Splitting is many times as fast as the csv module, which matters for images.
            if not self.is_quoted or not ('"' in line or self.is_spaced):
                number, cells = number + 1, line.split(self.delimiter)
            else:
                number, cells = self._read_quoted_row(chain([line], lines), number)
            if len(line) > limits.CELL_CHARACTERS < max(map(len, cells), default=0):
                raise InputError(
                    f"{path}, line {number}: a cell has more than {limits.CELL_CHARACTERS:,} "
                    "characters. Shorten it, or name an image by its path."
                )
            yield number, cells

    def _read_quoted_row(self, lines: Iterator[str], lines_above: int) -> Line:
        """Parses one row, which takes as many lines as its quoted cells need."""
        ended = (f"{line}\n" for line in lines)
        reader = csv.reader(
            ended, delimiter=self.delimiter, strict=True, skipinitialspace=self.is_spaced
        )
        try:
            cells = next(reader)
        except csv.Error as error:
            raise _BadQuoteError(
                f"{self.file.path}, line {lines_above + reader.line_num}: {error}. Close each "
                "quoted cell, and write a quote inside a cell twice."
            ) from None
        return lines_above + reader.line_num, cells


def parse_number_candidates(cell: str) -> dict[DecimalMark, float]:
    """Returns the number under each decimal mark that fits. `1,250` has two candidates."""
    text = cell.strip().replace("−", "-")
    return {
        mark: float(text.replace("," if mark == "." else ".", "").replace(",", "."))
        for mark, pattern in _NUMBER_FORMATS.items()
        if pattern.fullmatch(text)
    }


def parse_list_cell(cell: str) -> list[Any] | None:
    """Parses a JSON, Python or NumPy list. Python alone would join NumPy's `['A' 'B']`."""
    with suppress(ValueError, RecursionError):
        return list(json.loads(cell))
    if _NUMPY_LIST.fullmatch(cell):
        entries = re.findall(_ENTRY, cell, re.DOTALL)
        cell = f"[{','.join(entry if entry[0] in _QUOTES else repr(entry) for entry in entries)}]"
    with (
        suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError),
        warnings.catch_warnings(action="ignore"),  # about escapes such as C:\images
    ):
        value = ast.literal_eval(cell)
        return value if isinstance(value, list) and ... not in value else None
    return None
