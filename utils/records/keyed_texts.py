"""Files that give a text for each id, such as captions or a model's replies."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from tellback.utils import limits
from tellback.utils.errors import InputError, first_few
from tellback.utils.records import DataFile, Row, by_id
from tellback.utils.render.tables import from_csv_cell


def read_texts(file: DataFile, column: str, *aliases: str) -> dict[str, str]:
    """Read one JSON object from id to text, or rows with `id` and `column`.

    A null text is a request that failed, so it counts as missing and never as an empty reply. So
    does a blank cell, which is how a table spells null.
    """
    rows: Iterable[Row]
    if (whole := file.mapping) and "id" not in whole:
        rows = (Row(f"{file.path}, id {key}", {"id": key, column: whole[key]}) for key in whole)
    else:
        rows = file.rows(["id", (column, *aliases)])
    texts = {}
    for name, row in by_id(rows).items():
        field = next((key for key in (column, *aliases) if key in row.fields), column)
        if row.sheet and row.has(field):
            texts[name] = within_limit(row, from_csv_cell(row.text(field)))
        elif not row.sheet and not _is_null(row.fields.get(field, "")):
            texts[name] = within_limit(row, row.text(field))
    return texts


def _is_null(value: object) -> bool:
    return value is None or value != value  # pandas writes NaN for a missing text


def within_limit(row: Row, text: str) -> str:
    if len(text) > limits.REPLY_CHARACTERS:
        raise row.error(
            f"this text has more than {limits.REPLY_CHARACTERS:,} characters. Shorten it."
        )
    return text


def check_coverage(
    needed: Sequence[str], found: Iterable[str], path: Path, *, what: str, allow_missing: bool
) -> list[str]:
    """Refuse a file that lacks ids. With `allow_missing`, return a note about it instead."""
    present = dict.fromkeys(found)
    missing = [name for name in needed if name not in present]
    if not missing:
        return []
    summary = f"no {what} for {len(missing)} of {len(needed)} ids: {first_few(missing)}"
    if len(missing) == len(needed):
        own = f" Its own ids are {first_few(present)}." if present else ""
        raise InputError(f"{path}: {summary}.{own} Check that it belongs to this data and split.")
    if not allow_missing:
        raise InputError(
            f"{path}: {summary}. Add them, or score the subset with the option allow_missing=true "
            "(--option allow_missing=true)."
        )
    return [f"This is a subset, not the whole benchmark: {summary}."]
