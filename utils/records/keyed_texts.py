"""Files that give a text for each id, such as captions or a model's replies."""

from collections.abc import Iterable

from tellback.utils import limits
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
