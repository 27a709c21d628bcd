"""Files that give a text for each id, such as captions or a model's replies."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress

from tellback.utils import limits
from tellback.utils.errors import InputError
from tellback.utils.identity import Content, check_join
from tellback.utils.records import DataFile, Row, by_id
from tellback.utils.records.columns import MissingColumnError
from tellback.utils.render.tables import from_csv_cell

MEDIA_COLUMNS = ("images", "image", "image_path", "video")
# Other tools' names for the column of an image or a clip.
FILE_COLUMNS = (
    *("filename", "file_name", "file", "filepath", "file_path", "path", "img", "img_path"),
    *("image_name", "image_file", "video_name", "video_path"),
)
_LONGEST_NAME = 1000


def read_texts(
    file: DataFile, column: str, *aliases: str, contents: Mapping[str, Content]
) -> dict[str, str]:
    """Read one JSON object from id to text, or rows with `column` and a column of ids. `contents`
    says what each id stands for in the set, and rows that say otherwise are refused.

    A null text is a request that failed, so it counts as missing and never as an empty reply. So
    does a blank cell, which is how a table spells null.
    """
    rows: Iterable[Row]
    known, names = set(contents), (column, *aliases)
    whole = file.mapping or {}
    is_one_row = "id" in whole or (column in whole and known and known.isdisjoint(whole))
    if whole and not is_one_row:
        rows = (Row(f"{file.path}, id {key}", {"id": key, column: whole[key]}) for key in whole)
    else:
        rows = _rows(file, names)
        if (key := _id_column(rows, names, known)) != "id":
            rows = [Row(row.where, row.fields | {"id": row.label(key)}, row.sheet) for row in rows]
    texts, named_rows = {}, by_id(rows)
    check_join({name: read_content(row) for name, row in named_rows.items()}, contents, file.path)
    for name, row in named_rows.items():
        field = row.columns.find(*names) or column
        if row.sheet and row.has(field):
            texts[name] = within_limit(row, from_csv_cell(row.text(field)))
        elif not row.sheet and not _is_null(row.fields.get(field, "")):
            texts[name] = within_limit(row, row.text(field))
    return texts


def read_content(
    row: Row,
    media: Sequence[str] = (*MEDIA_COLUMNS, *FILE_COLUMNS),
    texts: Sequence[str] = ("question", "claim"),
) -> Content:
    """Reads what a row says that it is about, from the first of these columns that it has."""
    entries = row.entries(row.find_filled(*media))
    names = [_label(Row(row.where, {"name": entry}), "name") for entry in entries]
    is_named = all(0 < len(name) <= _LONGEST_NAME for name in names)  # and not held in the cell
    text = _label(row, row.find_filled(*texts))
    return Content(tuple(names) if is_named else (), text)


def _rows(file: DataFile, names: tuple[str, ...]) -> list[Row]:
    try:
        return list(file.rows(["id", names]))
    except MissingColumnError:
        with suppress(MissingColumnError):
            return list(file.rows([names]))
        raise


def _id_column(rows: Sequence[Row], texts: Collection[str], known: set[str]) -> str:
    """The column `id`, unless it is missing or holds none of the ids, and another holds them."""
    columns = {name: [_label(row, name) for row in rows] for name in rows[0].fields}
    if not known.isdisjoint(columns.get("id", ())):
        return "id"
    others = [n for n in columns if n not in texts and not _counts_rows(n, columns[n])]
    holding = [name for name in others if _holds_ids(columns[name], known)]
    likely = [name for name in others if name.endswith("id")] or others
    if not holding and "id" not in columns and len(likely) == 1:
        return likely[0]  # the caller then says that these ids are not the set's
    for other in (name for name in holding if columns[name] != columns[holding[0]]):
        raise InputError(
            f"{rows[0].where}: the columns '{holding[0]}' and '{other}' both hold ids of the set. "
            "Name the right one 'id'."
        )
    return holding[0] if holding else "id"


def _holds_ids(labels: Sequence[str], known: set[str]) -> bool:
    """The file may cover only a part of the set, or more than the set."""
    return 2 * len(known.intersection(labels)) > min(len(known), len(labels))


def _counts_rows(name: str, labels: Sequence[str]) -> bool:
    """Row numbers match a set whose ids are numbers, in whatever order the rows are."""
    if name == "doc_id":  # the harness's place of a document
        return all(map(str.isdecimal, labels))
    counts = (list(map(str, range(start, start + len(labels)))) for start in (0, 1))
    return not name.endswith("id") and list(labels) in counts


def _label(row: Row, name: str) -> str:
    with suppress(InputError):
        return row.label(name, "")
    return ""


def _is_null(value: object) -> bool:
    return value is None or value != value  # pandas writes NaN for a missing text


def within_limit(row: Row, text: str) -> str:
    if len(text) > limits.REPLY_CHARACTERS:
        raise row.error(
            f"this text has more than {limits.REPLY_CHARACTERS:,} characters. Shorten it."
        )
    return text
