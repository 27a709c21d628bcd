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
from tellback.utils.errors import InputError, excerpt, join_few
from tellback.utils.files.formats import describe_foreign_format
from tellback.utils.files.lines import TextFile
from tellback.utils.files.text import parse_json_values, read_json_lines, replace_lone_surrogates
from tellback.utils.records.columns import (
    ColumnOptions,
    Columns,
    Required,
    collect_column_options,
    format_required,
    normalise_column,
)
from tellback.utils.records.parquet import read_parquet_records
from tellback.utils.records.sheets import (
    Sheet,
    parse_list_cell,
    parse_number_candidates,
    read_delimited,
)
from tellback.utils.records.sizes import check_counts
from tellback.utils.records.workbooks import read_workbook


class Row:
    """One record of a file, with its location for error messages."""

    def __init__(
        self,
        where: str,
        fields: object,
        sheet: Sheet | None = None,
        options: ColumnOptions | None = None,
    ) -> None:
        """Validates a record, normalises its field names, and applies the column options."""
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
            chosen = self.options.items()
            self.fields |= {name: self.fields.get(column) for name, (_, column) in chosen if column}

    @property
    def columns(self) -> Columns:
        """The row's field names, as an object that finds columns and reports missing ones."""
        return Columns(self.where, self.fields, self.options)

    def find_filled(self, *usual: str) -> str:
        """Returns the first column, by option or by usual name, that has a value, or else ""."""
        candidates = self.columns.list_candidates(*usual) if self.options else usual
        return next(filter(self.has, candidates), "")

    def check_options(self) -> None:
        """Raises if an option names a column that this row's file lacks."""
        names = list(self.sheet.header if self.sheet else self.fields)
        for value in self.fields.values():  # such as a list of questions, with their own fields
            if isinstance(value, list) and value and isinstance(value[0], Mapping):
                names += (normalise_column(str(name)) for name in value[0])
        for name in self.options:
            Columns(self.where, names, self.options).find(name)

    def error(self, problem: str) -> InputError:
        """Builds an error that starts with the row's file and line."""
        return InputError(f"{self.where}: {problem}")

    def has(self, name: str) -> bool:
        """Returns whether a field exists and is not null, empty text or an empty list."""
        return self.fields.get(name) not in (None, "", [])

    def value(self, name: str) -> Any:
        """Returns a field as it is stored, and raises if it is missing or null."""
        if self.fields.get(name) is None:
            raise self.columns.build_error(name, problem=f"no value for '{name}'")
        return self.fields[name]

    def text(self, name: str, default: str | None = None) -> str:
        """Returns a field as untrimmed text. Without a default, it must exist but may be empty."""
        if default is not None and not self.has(name):
            return default
        return self.as_text(name, self.value(name))

    def require_text(self, name: str) -> str:
        """Returns a field as untrimmed text, and raises if it is blank."""
        self.label(name)
        return self.text(name)

    def as_text(self, name: str, value: object) -> str:
        """Converts a value of the field `name` to text. Raises unless it is a string or a
        number."""
        if isinstance(value, str):
            return replace_lone_surrogates(value)
        if isinstance(value, int | float) and not isinstance(value, bool) and value == value:
            return str(value)
        raise self.error(f"'{name}' must be text, not {excerpt(value)}. Write it as a string.")

    def label(self, name: str, default: str | None = None) -> str:
        """Returns an id or a category, trimmed and not empty. Both 7 and 7.0 give `7`."""
        value = self.fields.get(name)
        if isinstance(value, float) and value.is_integer():
            return str(int(value))
        if label := self.text(name, default).strip():
            return label
        if default is None:
            raise self.error(f"'{name}' is empty. Fill it in.")
        return default

    def number(self, name: str) -> float:
        """Returns a finite number. The rest of its column says if `1,250` has a decimal comma."""
        text = self.text(name)
        readings = parse_number_candidates(text)
        if len(set(readings.values())) > 1:
            column = self.columns.list_candidates(name)[0]
            mark = self.sheet.infer_decimal_mark(column) if self.sheet else None
            if mark is None and "," in text:
                raise self.error(
                    f"'{name}' is {excerpt(text)}, which could be {readings['.']:g} or "
                    f"{readings[',']:g}. Write it without the comma."
                )
            readings = {".": readings[mark or "."]}
        if readings and math.isfinite(number := readings.popitem()[1]):
            return number
        raise self.error(f"'{name}' is {excerpt(text.strip())}. Write a plain number.")

    def texts(self, name: str) -> list[str]:
        """Returns a field as a list of strings."""
        return [self.as_text(name, entry) for entry in self.entries(name)]

    def entries(self, name: str) -> list[Any]:
        """Returns a field as a list. A cell holds one entry, or a JSON, Python or NumPy list."""
        if not self.has(name):
            return []
        value = self.fields[name]
        if isinstance(value, str) and value.lstrip().startswith("[") and value.rstrip()[-1] == "]":
            value = parse_list_cell(value.strip())
            if value is None:
                raise self.error(f'\'{name}\' is not a list. Write it as ["a", "b"].')
        return list(value) if isinstance(value, list | tuple) else [value]


class DataFile:
    """A file of rows. Its content decides how it is read, whatever its suffix."""

    def __init__(
        self, path: Path, renamed: Mapping[str, str] | None = None, options: object = None
    ) -> None:
        """Takes new names for Parquet or JSON fields that would collide, and a task's options.
        Each option that is called `NAME_column` says which column holds NAME."""
        self.path, self._renamed, self._text = path, renamed or {}, TextFile(path)
        self._options = collect_column_options(options)

    @cached_property
    def format(self) -> Literal["parquet", "workbook", "log", "json", "table"]:
        """The format that the file's first bytes show. "log" is lm-eval's file of samples."""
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
        return "json" if re.match(r'\s*(?:\{|\[\s*[\[\]{"])', self._head) else "table"

    @cached_property
    def _head(self) -> str:
        """The ends of the first two lines, which are enough to tell JSON from a table."""
        filled = filter(None, map(str.strip, self._text.read_lines()))
        return "\n".join(line[:100] + line[100:][-100:] for line in islice(filled, 2))

    @cached_property
    def mapping(self) -> dict[str, Any] | None:
        """The file's content, if that is one JSON object."""
        values = list(islice(self.read_json_values(), 2)) if self.format == "json" else []
        return values[0][1] if len(values) == 1 and isinstance(values[0][1], dict) else None

    def rows(self, required: Required, skip: Sequence[str] = ()) -> Iterator[Row]:
        """Returns the rows, and raises if there are none. A table's header is the first line with
        the `required` columns. Parquet columns in `skip` are not read."""
        if self.format == "parquet":
            rows = self._build_rows(read_parquet_records(self.path, skip))
        elif self.format == "table":
            sheet = Sheet([], list)
            if self._head:
                sheet = read_delimited(self._text, required, self._options)
            rows = _read_sheet_rows(sheet, self.path, self._options)
        elif self.format == "workbook":
            sheet = read_workbook(self.path, required, self._options)
            rows = _read_sheet_rows(sheet, self.path, self._options)
        elif self.format == "log":
            rows = self._build_rows(_flatten_json(read_json_lines(self.path), self.path))
        else:
            rows = self._build_rows(_flatten_json(self.read_json_values(), self.path))
        if (first := next(rows, None)) is None:
            raise InputError(
                f"{self.path}: holds no rows. Give a file with {format_required(required)}."
            )
        first.check_options()
        return chain([first], rows)

    def read_json_values(self) -> Iterator[tuple[int, Any]]:
        """Yields each top-level JSON value with its line number. A large JSON Lines file is read
        line by line, since its rows may hold images."""
        if self._text.is_large and re.fullmatch(r"\{.*\}\n\{.*\}", self._head):
            check_counts(self.path, rows=sum(map(bool, self._text.read_lines())))
            pieces: Iterable[str] = self._text.read_lines()
        else:
            pieces = [self._text.full_text]
        for number, piece in enumerate(pieces, 1):
            if len(piece) > limits.CELLS:  # each comma may begin a value that takes memory
                check_counts(self.path, cells=piece.count(",") + 2 * piece.count("{"))
            for line, value in parse_json_values(piece, self.path, number):
                check_counts(self.path, rows=len(value) if isinstance(value, list | dict) else 1)
                yield line, value

    def with_content(self, value: object) -> "DataFile":
        """Returns the file as if this JSON value, which is a part of it, were all that it held."""
        return _JsonPart(self, value)

    def build_row(self, where: str, fields: object) -> Row:
        """Builds a row with this file's column options."""
        return Row(where, fields, options=self._options)

    def _build_rows(self, records: Iterable[tuple[str, Any]]) -> Iterator[Row]:
        """Yields a `Row` for each (location, fields) record, with any fields renamed."""
        for where, fields in records:
            if self._renamed and isinstance(fields, Mapping):
                fields = {self._renamed.get(name, name): value for name, value in fields.items()}
            yield self.build_row(where, fields)


class _JsonPart(DataFile):
    def __init__(self, file: DataFile, value: object) -> None:
        super().__init__(file.path, file._renamed, file._options)
        self._value = value

    def read_json_values(self) -> Iterator[tuple[int, Any]]:
        yield 1, self._value


def read_rows(
    path: Path, required: Required, skip: Sequence[str] = (), options: object = None
) -> Iterator[Row]:
    """Returns a file's rows. Of a task's `options`, `NAME_column` says which column holds NAME."""
    return DataFile(path, options=options).rows(required, skip)


def index_by_id(rows: Iterable[Row]) -> dict[str, Row]:
    """Returns the rows by their `id`, and raises if an id is repeated."""
    groups = map_reduce(rows, lambda row: row.label("id"))
    if repeated := [name for name, group in groups.items() if len(group) > 1]:
        raise groups[repeated[0]][1].error(
            f"{len(repeated)} duplicate id(s): {join_few(repeated)}. Keep one row for each."
        )
    return {name: group[0] for name, group in groups.items()}


def _flatten_json(values: Iterable[tuple[int, Any]], path: Path) -> Iterator[tuple[str, Any]]:
    """Yields each record with its location. A top-level list holds several records."""
    for line, value in values:
        if isinstance(value, list):
            for number, entry in enumerate(value, 1):
                yield f"{path}, row {number}", entry
        else:
            yield f"{path}, line {line}", _drop_sample_metrics(value)


def _drop_sample_metrics(value: Any) -> Any:
    """Removes a logged sample's metrics, whose names may differ only in case."""
    if not (
        isinstance(value, dict) and "resps" in value and isinstance(value.get("metrics"), list)
    ):
        return value
    metrics = set(map(str, value["metrics"]))
    return {name: field for name, field in value.items() if name not in metrics}


def _read_sheet_rows(sheet: Sheet, path: Path, options: ColumnOptions) -> Iterator[Row]:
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
