"""A user's table with a row for each item, or for each item and rater."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from more_itertools import map_reduce

from tellback.tasks.options import user_path
from tellback.tasks.ratings.options import RatingsOptions
from tellback.utils.errors import InputError, join_few
from tellback.utils.files.given import find_media_folder
from tellback.utils.records import DataFile, Row
from tellback.utils.records.columns import ColumnOption, Columns, MissingColumnError

_NO_VALUE = {"", "na", "n/a", "nan", "null", "none", "#n/a", "<na>"}  # as R, pandas and Excel write
_COLUMN_OPTIONS = ("rater", "image", "prompt", "reference", "covariate", "split")
_SUMMARY_LABEL = re.compile(
    r"((grand )?totals?|sum|overall|average|avg|mean|median|sd|std|stdev|min|max|count)[.:]?",
    re.IGNORECASE,
)
Scale = tuple[float, float]


@dataclass(frozen=True)
class RatingsTable:
    path: Path
    rows: list[Row]
    columns: Columns

    @classmethod
    def read(cls, path: Path, likely: Sequence[str], options: RatingsOptions) -> "RatingsTable":
        """Reads a table, whose header is the first line with a `likely` column, or else line 1."""
        if path.is_dir():
            raise InputError(f"{path}: is a folder. Name the table of ratings in it.")
        try:
            rows = list(DataFile(path, options=options).rows([tuple(likely)]))
        except MissingColumnError:
            rows = list(DataFile(path, options=options).rows([]))
        _refuse_summary_row(rows)
        names = dict.fromkeys(name for row in rows for name in row.fields)
        named = {name: ColumnOption(name, getattr(options, name)) for name in _COLUMN_OPTIONS}
        return cls(path, rows, Columns(path, names, named))

    def require(self, option: str, columns: Sequence[str], advice: str = "") -> None:
        """Raises if one of the columns that an option lists is missing."""
        for column in columns:
            options = {column: ColumnOption(option, None)}
            Columns(self.path, self.columns.names, options).require(column, advice=advice)

    def find_image_folder(self, options: RatingsOptions) -> Path:
        return user_path(options.images) if options.images else find_media_folder(self.path)

    def group_by_item(self, key: Sequence[str]) -> dict[str, list[Row]]:
        """Groups the rows by the `key` columns. Without any, each row is an item with its
        number."""
        if not key:
            return {str(number): [row] for number, row in enumerate(self.rows, 1)}
        return dict(map_reduce(self.rows, lambda row: join_labels(row, key)))


def _refuse_summary_row(rows: Sequence[Row]) -> None:
    """Raises if a spreadsheet ends in a row of totals or means, which would count as an item."""
    if not rows or not (last := rows[-1]).sheet:
        return
    column = next(filter(last.has, last.fields), "")
    label = str(last.fields.get(column, "")).strip()
    if not _SUMMARY_LABEL.fullmatch(label):
        return
    # A label that other rows share is a category, such as the quality "average".
    if all(row.fields.get(column) != last.fields[column] for row in rows[:-1]):
        raise last.error(
            f"the row '{label}' looks like a summary of the other rows. Delete it. If it is an "
            "item, move it so that it is not the last row."
        )


def join_labels(row: Row, columns: Sequence[str]) -> str:
    """Returns a row's values in these columns joined by "/", as an item's id."""
    return "/".join(map(row.label, columns))


def read_shared_label(
    item_id: str, rows: Sequence[Row], columns: Sequence[str], default: str | None
) -> str:
    """Returns the label that an item's rows have in these columns, and raises if they differ."""
    labels = {"/".join(row.label(column, default) for column in columns): row for row in rows}
    if len(labels) > 1:
        raise [*labels.values()][1].error(
            f"the item {item_id} has several values of {', '.join(columns)}: "
            f"{join_few(labels, 3)}. If these are different items, name the columns that tell "
            f"them apart, as in --option id=COLUMN,{columns[0]}."
        )
    return next(iter(labels))


def read_rating_cell(row: Row, column: str, scale: Scale | None, option: str) -> float | None:
    """Returns a cell's number, or None if it is empty. Raises if it is off the `option`'s scale."""
    value = row.fields.get(column)
    if value is None or value != value or str(value).strip().lower() in _NO_VALUE:
        return None
    number = float(value) if isinstance(value, bool) else row.number(column)
    if scale and not scale[0] <= number <= scale[1]:
        raise row.error(
            f"'{column}' is {number:g}, outside the scale of {scale[0]:g} to {scale[1]:g}. Correct "
            f"it, or the option `{option}`."
        )
    return number
