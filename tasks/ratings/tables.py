"""A user's table with a row for each item, or for each item and rater."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from more_itertools import map_reduce

from tellback.tasks.ratings.options import RatingsOptions
from tellback.utils.errors import InputError, first_few
from tellback.utils.records import DataFile, Row
from tellback.utils.records.columns import ColumnOption, Columns, MissingColumnError

_NO_VALUE = {"", "na", "n/a", "nan", "null", "none", "#n/a", "<na>"}  # as R, pandas and Excel write
_COLUMN_OPTIONS = ("rater", "image", "prompt", "reference", "covariate", "split")
Scale = tuple[float, float]


@dataclass(frozen=True)
class RatingsTable:
    path: Path
    rows: list[Row]
    columns: Columns

    @classmethod
    def read(cls, path: Path, likely: Sequence[str], options: RatingsOptions) -> "RatingsTable":
        """Its header is the first line with one of the `likely` columns, or else its first."""
        if path.is_dir():
            raise InputError(f"{path}: is a folder. Name the table of ratings in it.")
        try:
            rows = list(DataFile(path, options=options).rows([tuple(likely)]))
        except MissingColumnError:
            rows = list(DataFile(path, options=options).rows([]))
        names = dict.fromkeys(name for row in rows for name in row.fields)
        named = {name: ColumnOption(name, getattr(options, name)) for name in _COLUMN_OPTIONS}
        return cls(path, rows, Columns(path, names, named))

    def require(self, option: str, columns: Sequence[str], advice: str = "") -> None:
        """Raises if one of the columns that an option lists is missing."""
        for column in columns:
            options = {column: ColumnOption(option, None)}
            Columns(self.path, self.columns.names, options).require(column, advice=advice)

    def by_item(self, key: Sequence[str]) -> dict[str, list[Row]]:
        """Without a `key`, each row is an item, whose id is its number."""
        if not key:
            return {str(number): [row] for number, row in enumerate(self.rows, 1)}
        return dict(map_reduce(self.rows, lambda row: joined(row, key)))


def joined(row: Row, columns: Sequence[str]) -> str:
    return "/".join(map(row.label, columns))


def shared_label(
    name: str, rows: Sequence[Row], columns: Sequence[str], default: str | None
) -> str:
    """What an item's rows say in these columns, which must be the same in all of them."""
    labels = {"/".join(row.label(column, default) for column in columns): row for row in rows}
    if len(labels) > 1:
        raise [*labels.values()][1].error(
            f"the item {name} has several values of {', '.join(columns)}: {first_few(labels, 3)}. "
            "If these are different items, name the columns that tell them apart, as in "
            f"--option id=COLUMN,{columns[0]}."
        )
    return next(iter(labels))


def number_in(row: Row, column: str, scale: Scale | None, option: str) -> float | None:
    """None for an empty cell. `option` is the one that gave the scale."""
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
