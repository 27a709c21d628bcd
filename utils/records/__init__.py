"""One reader for every file of rows: JSON, JSON Lines, CSV, TSV, Excel and Parquet."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import Any, Literal

from more_itertools import duplicates_everseen, map_reduce

from tellback.utils import limits
from tellback.utils.errors import InputError, excerpt, first_few
from tellback.utils.files.formats import describe_foreign_format
from tellback.utils.files.lines import TextFile
from tellback.utils.files.text import json_lines, json_values, well_formed
from tellback.utils.records.columns import (
    ColumnOptions,
    Columns,
    Required,
    collect_column_options,
    format_required,
    normalise_column,
)
from tellback.utils.records.parquet import parquet_rows
from tellback.utils.records.sheets import Sheet, cell_as_list, number_readings, read_delimited
from tellback.utils.records.sizes import check_counts
from tellback.utils.records.workbooks import read_workbook


class Row:
    """One record, which knows where it came from so that errors can say so."""

    def __init__(
        self,
        where: str,
        fields: object,
        sheet: Sheet | None = None,
        options: ColumnOptions | None = None,
    ) -> None:
        self.where, self.sheet, self.options = where, sheet, options or {}
        if not isinstance(fields, Mapping):
            raise self.error(f"expected an object with named fields, not {excerpt(fields)}.")
        self.fields: dict[str, Any] = {normalise_column(str(k)): v for k, v in fields.items()}
        if len(self.fields) < len(fields):
            name = next(duplicates_everseen(normalise_column(str(key)) for key in fields))
            raise self.error(
                f"two fields are both '{name}' apart from case or spacing. Remove one."
            )
        if self.options:  # a column that an option names can be read under its usual name too
            chosen = {name: column for name, (_, column) in self.options.items() if column}
            self.fields |= {name: self.fields.get(column) for name, column in chosen.items()}

    @property
    def columns(self) -> Columns:
        return Columns(self.where, self.fields, self.options)

    def find_filled(self, *usual: str) -> str:
        """Returns the first column, by option or by usual name, that has a value, or else ""."""
        candidates = self.columns.list_candidates(*usual) if self.options else usual
        return next(filter(self.has, candidates), "")

    def check_options(self) -> None:
        """Raises if an option names a column that this row's file lacks."""
        columns = Columns(
            self.where, self.sheet.header if self.sheet else self.fields, self.options
        )
        for name in self.options:
            columns.find(name)

    def error(self, problem: str) -> InputError:
        return InputError(f"{self.where}: {problem}")

    def has(self, name: str) -> bool:
        return self.fields.get(name) not in (None, "", [])

    def value(self, name: str) -> Any:
        if self.fields.get(name) is None:
            raise self.columns.build_error(name, problem=f"no value for '{name}'")
        return self.fields[name]

    def text(self, name: str, default: str | None = None) -> str:
        """A field as text, untrimmed. Without a default it must be there, but may be empty."""
        if default is not None and not self.has(name):
            return default
        return self.as_text(name, self.value(name))

    def filled_text(self, name: str) -> str:
        """Text that is not blank, untrimmed."""
        self.label(name)
        return self.text(name)

    def as_text(self, name: str, value: object) -> str:
        if isinstance(value, str):
            return well_formed(value)
        if isinstance(value, int | float) and not isinstance(value, bool) and value == value:
            return str(value)
        raise self.error(f"'{name}' must be text, not {excerpt(value)}. Write it as a string.")

    def label(self, name: str, default: str | None = None) -> str:
        """An id or a category: trimmed and not empty, with 7 and 7.0 both giving `7`."""
        value = self.fields.get(name)
        if isinstance(value, float) and value.is_integer():
            return str(int(value))
        if label := self.text(name, default).strip():
            return label
        if default is None:
            raise self.error(f"'{name}' is empty. Fill it in.")
        return default

    def number(self, name: str) -> float:
        """A finite number. The rest of its column says whether `1,250` has a decimal comma."""
        written = self.text(name)
        found = number_readings(written)
        if len(set(found.values())) > 1:
            column = self.columns.list_candidates(name)[0]
            mark = self.sheet.decimal_mark(column) if self.sheet else None
            if mark is None and "," in written:
                raise self.error(
                    f"'{name}' is {excerpt(written)}, which could be {found['.']:g} or "
                    f"{found[',']:g}. Write it without the comma."
                )
            found = {".": found[mark or "."]}
        if found and math.isfinite(number := found.popitem()[1]):
            return number
        raise self.error(f"'{name}' is {excerpt(written.strip())}. Write a plain number.")

    def texts(self, name: str) -> list[str]:
        """A list of strings. A cell spells it as JSON, Python or NumPy does, or holds just one."""
        return [self.as_text(name, entry) for entry in self.entries(name)]

    def entries(self, name: str) -> list[Any]:
        if not self.has(name):
            return []
        value = self.fields[name]
        if isinstance(value, str) and value.strip()[:1] + value.strip()[-1:] == "[]":
            value = cell_as_list(value.strip())
            if value is None:
                raise self.error(f'\'{name}\' is not a list. Write it as ["a", "b"].')
        return list(value) if isinstance(value, list | tuple) else [value]


class DataFile:
    """A file of rows. Its content decides how it is read, whatever its suffix."""

    def __init__(
        self, path: Path, renamed: Mapping[str, str] | None = None, options: object = None
    ) -> None:
        """`renamed` keeps apart fields of Parquet or JSON rows that differ only in spelling.
        Each of a task's `options` that is called `NAME_column` says which column holds NAME."""
        self.path, self._renamed, self._text = path, renamed or {}, TextFile(path)
        self._options = collect_column_options(options)

    @cached_property
    def format(self) -> Literal["parquet", "workbook", "log", "json", "table"]:
        start = b""
        with suppress(OSError), self.path.open("rb") as stream:
            start = stream.read(16)
        if start.startswith(b"\xd0\xcf\x11\xe0"):
            raise InputError(f"{self.path}: is an old or locked workbook. Save it as .xlsx or CSV.")
        if problem := describe_foreign_format(self.path):
            raise InputError(f"{self.path}: {problem}")
        if start.startswith(b"PK\x03\x04"):
            return "workbook"
        if start.startswith(b"PAR1"):
            return "parquet"
        if start.startswith(b'{"doc_id":'):  # a samples file, perhaps of hundreds of megabytes
            return "log"
        return "json" if re.match(r'\s*(?:\{|\[\s*[\[\]{"])', self._start) else "table"

    @cached_property
    def _start(self) -> str:
        """Enough of its first lines to tell JSON from a table."""
        filled = filter(None, map(str.strip, self._text.lines()))
        return "\n".join(line[:100] + line[100:][-100:] for line in islice(filled, 2))

    @cached_property
    def mapping(self) -> dict[str, Any] | None:
        """The file's content, if that is one JSON object."""
        values = list(islice(self.json_values(), 2)) if self.format == "json" else []
        return values[0][1] if len(values) == 1 and isinstance(values[0][1], dict) else None

    def rows(self, required: Required, skip: Sequence[str] = ()) -> Iterator[Row]:
        """A table's header is the first line that holds the `required` columns. Parquet columns
        in `skip` are not read."""
        if self.format == "parquet":
            rows = self._named(parquet_rows(self.path, skip))
        elif self.format == "table":
            sheet = Sheet([], list)
            if self._start:
                sheet = read_delimited(self._text, required, self._options)
            rows = _sheet_rows(sheet, self.path, self._options)
        elif self.format == "workbook":
            sheet = read_workbook(self.path, required, self._options)
            rows = _sheet_rows(sheet, self.path, self._options)
        elif self.format == "log":
            rows = self._named(_json_rows(json_lines(self.path), self.path))
        else:
            rows = self._named(_json_rows(self.json_values(), self.path))
        if (first := next(rows, None)) is None:
            raise InputError(
                f"{self.path}: holds no rows. Give a file with {format_required(required)}."
            )
        first.check_options()
        return chain([first], rows)

    def json_values(self) -> Iterator[tuple[int, Any]]:
        """A large file of JSON Lines is read line by line, since its rows may hold images."""
        if self._text.is_large and re.fullmatch(r"\{.*\}\n\{.*\}", self._start):
            check_counts(self.path, rows=sum(map(bool, self._text.lines())))
            pieces: Iterable[str] = self._text.lines()
        else:
            pieces = [self._text.whole]
        for number, piece in enumerate(pieces, 1):
            if len(piece) > limits.CELLS:  # each comma may begin a value that takes memory
                check_counts(self.path, cells=piece.count(",") + 2 * piece.count("{"))
            for line, value in json_values(piece, self.path, number):
                check_counts(self.path, rows=len(value) if isinstance(value, list | dict) else 1)
                yield line, value

    def _named(self, records: Iterable[tuple[str, Any]]) -> Iterator[Row]:
        for where, fields in records:
            if self._renamed and isinstance(fields, Mapping):
                fields = {self._renamed.get(name, name): value for name, value in fields.items()}
            yield Row(where, fields, options=self._options)


def read_rows(
    path: Path, required: Required, skip: Sequence[str] = (), options: object = None
) -> Iterator[Row]:
    """Returns a file's rows. Of a task's `options`, `NAME_column` says which column holds NAME."""
    return DataFile(path, options=options).rows(required, skip)


def by_id(rows: Iterable[Row]) -> dict[str, Row]:
    """Index rows by their `id`, refusing duplicates."""
    named = map_reduce(rows, lambda row: row.label("id"))
    if repeated := [name for name, same in named.items() if len(same) > 1]:
        raise named[repeated[0]][1].error(
            f"{len(repeated)} duplicate id(s): {first_few(repeated)}. Keep one row for each."
        )
    return {name: same[0] for name, same in named.items()}


def _json_rows(values: Iterable[tuple[int, Any]], path: Path) -> Iterator[tuple[str, Any]]:
    for line, value in values:
        if isinstance(value, list):
            for number, entry in enumerate(value, 1):
                yield f"{path}, row {number}", entry
        else:
            yield f"{path}, line {line}", _without_metrics(value)


def _without_metrics(value: Any) -> Any:
    """Drop a sample's metrics. They are named after labels, which may differ only in case."""
    if not (
        isinstance(value, dict) and "resps" in value and isinstance(value.get("metrics"), list)
    ):
        return value
    metrics = set(map(str, value["metrics"]))
    return {name: field for name, field in value.items() if name not in metrics}


def _sheet_rows(sheet: Sheet, path: Path, options: ColumnOptions) -> Iterator[Row]:
    header = sheet.header
    if repeated := list(duplicates_everseen(filter(None, header))):
        raise InputError(f"{path}: the column '{repeated[0]}' appears twice. Remove one.")
    for line, values in sheet.lines():
        if [value for value in map(str.strip, values) if value] in ([], ["```"]):
            continue
        if any(value.strip() for value in values[len(header) :]):
            raise InputError(
                f"{path}, line {line}: {len(values)} cells under {len(header)} columns. "
                f"Put quotes around values that hold {sheet.delimiter!r}."
            )
        fields = {name: value for name, value in zip(header, values, strict=False) if name}
        yield Row(f"{path}, {'line' if sheet.delimiter else 'row'} {line}", fields, sheet, options)
