"""Reads an Excel workbook's cells as a spreadsheet shows them."""

import warnings
from collections.abc import Iterator
from contextlib import closing
from datetime import datetime, time
from pathlib import Path
from typing import Any
from zipfile import ZipFile

from tellback.utils.errors import InputError
from tellback.utils.records.columns import (
    ColumnOptions,
    Required,
    build_header_error,
    normalise_column,
)
from tellback.utils.records.sheets import ROWS_ABOVE_HEADER, Line, Sheet, parse_header
from tellback.utils.records.sizes import build_unpack_error, check_counts, get_unpacked_limit


def read_workbook(path: Path, required: Required, options: ColumnOptions) -> Sheet:
    """Returns the one visible sheet that has the required columns."""
    tables, candidates = {}, []
    for title, lines in _read_visible_sheets(path).items():
        for index, (_, cells) in enumerate(lines[:ROWS_ABOVE_HEADER]):
            candidates.append(parse_header(path, cells, options))
            if not candidates[-1].list_missing(required):
                tables[title] = lines[index:]
                break
    if len(tables) > 1:
        raise InputError(
            f"{path}: the sheets {', '.join(tables)} each hold such a table. Keep one."
        )
    if not candidates:
        raise InputError(f"{path}: holds no rows. Give a workbook with a table on a visible sheet.")
    if not tables:
        raise build_header_error(candidates, required)
    (_, header), *body = tables.popitem()[1]
    check_counts(path, cells=len(header) * len(body))
    # A row ends at its last filled cell.
    lines = [(number, cells + [""] * (len(header) - len(cells))) for number, cells in body]
    return Sheet(list(map(normalise_column, header)), lambda: lines)


def _read_visible_sheets(path: Path) -> dict[str, list[Line]]:
    from openpyxl import load_workbook

    try:
        with ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > get_unpacked_limit(path):
                raise build_unpack_error(path)
        with (
            warnings.catch_warnings(action="ignore"),  # about skipped styles and extensions
            path.open("rb") as stream,
            closing(load_workbook(stream, read_only=True, data_only=True)) as values,
            closing(load_workbook(stream, read_only=True)) as formulas,
        ):
            return {
                sheet.title: list(_read_filled_lines(path, sheet, formulas[sheet.title]))
                for sheet in values.worksheets
                if sheet.sheet_state == "visible"
            }
    except InputError:
        raise
    except Exception as error:  # zipfile, XML and openpyxl errors share no base class
        raise InputError(
            f"{path}: is an archive or a workbook that cannot be read ({error}). Save the table "
            "as .xlsx or CSV."
        ) from None


def _read_filled_lines(path: Path, values: Any, formulas: Any) -> Iterator[Line]:
    """Yields a sheet's non-empty rows. `formulas` is the same sheet with formulas for values."""
    # A sheet's declared size reaches to its last formatted cell, however far off that is.
    values.reset_dimensions()
    formulas.reset_dimensions()
    count, bytes_left = 0, get_unpacked_limit(path)
    rows = zip(values.iter_rows(), formulas.iter_rows(values_only=True), strict=True)
    for number, (row, raws) in enumerate(rows, 1):
        check_counts(path, rows=number, cells=(count := count + len(row)))
        if raws.count(None) == len(raws):
            continue
        filled = {at: _format_cell(row[at], raw) for at, raw in enumerate(raws) if raw is not None}
        bytes_left -= sum(map(len, filled.values()))  # cells can share one long text
        if bytes_left < 0:
            raise build_unpack_error(path)
        yield number, [filled.get(at, "") for at in range(max(filled) + 1)]


def _format_cell(cell: Any, formula: object) -> str:
    """Returns a cell's text as a spreadsheet shows it, but with every digit."""
    if (value := cell.value) is None:  # pandas saves text that starts with "=" as a bare formula
        return formula if isinstance(formula, str) and cell.data_type != "str" else ""
    if isinstance(value, datetime) and value.time() == time():
        return value.date().isoformat()
    if isinstance(value, bool) or not isinstance(value, int | float):
        return str(value)
    if cell.number_format.endswith("%"):
        return f"{value * 100:.12g}%"
    is_padded = set(cell.number_format) == {"0"} and isinstance(value, int)
    return str(value).zfill(len(cell.number_format)) if is_padded else str(value).removesuffix(".0")
