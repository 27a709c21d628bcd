"""Files that give a text for each id, such as captions or a model's replies."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress

from tellback.utils import limits
from tellback.utils.errors import InputError
from tellback.utils.identity import Content, check_join
from tellback.utils.records import DataFile, Row, index_by_id
from tellback.utils.records.columns import MissingColumnError
from tellback.utils.render.tables import unescape_csv_cell

MEDIA_COLUMNS = ("images", "image", "image_path", "video")
# Other tools' names for the column of an image or a clip.
FILE_COLUMNS = (
    *("filename", "file_name", "file", "filepath", "file_path", "path", "img", "img_path"),
    *("image_name", "image_file", "video_name", "video_path"),
)
_MAX_NAME_LENGTH = 1000


def read_texts(
    file: DataFile, column: str, *aliases: str, contents: Mapping[str, Content]
) -> dict[str, str]:
    """Reads a JSON object from id to text, or rows with `column` and a column of ids. `contents`
    says what each id stands for in the set, and rows that say otherwise are refused.

    A null text is a request that failed, so it counts as missing and never as an empty reply. So
    does a blank cell, which is how a table spells null.
    """
    rows: Iterable[Row]
    ids, names = set(contents), (column, *aliases)
    mapping = file.mapping or {}
    is_one_row = "id" in mapping or (column in mapping and ids and ids.isdisjoint(mapping))
    if mapping and not is_one_row:
        rows = (Row(f"{file.path}, id {key}", {"id": key, column: mapping[key]}) for key in mapping)
    else:
        rows = _read_rows(file, names)
        if (key := _choose_id_column(rows, names, ids)) != "id":
            rows = [Row(row.where, row.fields | {"id": row.label(key)}, row.sheet) for row in rows]
    texts, rows_by_id = {}, index_by_id(rows)
    check_join({name: read_content(row) for name, row in rows_by_id.items()}, contents, file.path)
    for name, row in rows_by_id.items():
        field = row.columns.find(*names) or column
        if row.sheet and row.has(field):
            texts[name] = check_text_length(row, unescape_csv_cell(row.text(field)))
        elif not row.sheet and not _is_null(row.fields.get(field, "")):
            texts[name] = check_text_length(row, row.text(field))
    return texts


def read_content(
    row: Row,
    media: Sequence[str] = (*MEDIA_COLUMNS, *FILE_COLUMNS),
    texts: Sequence[str] = ("question", "claim"),
) -> Content:
    """Returns the media names and the question or claim that a row is about."""
    entries = row.entries(row.find_filled(*media))
    names = [_read_label_or_empty(Row(row.where, {"name": entry}), "name") for entry in entries]
    is_named = all(0 < len(name) <= _MAX_NAME_LENGTH for name in names)  # and not held in the cell
    text = _read_label_or_empty(row, row.find_filled(*texts))
    return Content(tuple(names) if is_named else (), text)


def _read_rows(file: DataFile, names: tuple[str, ...]) -> list[Row]:
    """Reads the rows under a header with `id` and a text column, or else with only the latter."""
    try:
        return list(file.rows(["id", names]))
    except MissingColumnError:
        with suppress(MissingColumnError):
            return list(file.rows([names]))
        raise


def _choose_id_column(
    rows: Sequence[Row], text_columns: Collection[str], known_ids: set[str]
) -> str:
    """Returns `id`, unless that column has none of the known ids and another column has them."""
    columns = {name: [_read_label_or_empty(row, name) for row in rows] for name in rows[0].fields}
    if not known_ids.isdisjoint(columns.get("id", ())):
        return "id"
    others = [n for n in columns if n not in text_columns and not _is_row_counter(n, columns[n])]
    matching = [name for name in others if _matches_most_ids(columns[name], known_ids)]
    likely = [name for name in others if name.endswith("id")] or others
    if not matching and "id" not in columns and len(likely) == 1:
        return likely[0]  # the caller then says that these ids are not the set's
    if rivals := [name for name in matching if columns[name] != columns[matching[0]]]:
        raise InputError(
            f"{rows[0].where}: the columns '{matching[0]}' and '{rivals[0]}' both hold ids of the "
            "set. Name the right one 'id'."
        )
    return matching[0] if matching else "id"


def _matches_most_ids(labels: Sequence[str], known_ids: set[str]) -> bool:
    """Returns whether most of the smaller of the two collections is in the other."""
    return 2 * len(known_ids.intersection(labels)) > min(len(known_ids), len(labels))


def _is_row_counter(name: str, labels: Sequence[str]) -> bool:
    """Returns whether a column only numbers the rows, which would match any numeric ids."""
    if name == "doc_id":  # the harness's place of a document
        return all(map(str.isdecimal, labels))
    counts = (list(map(str, range(start, start + len(labels)))) for start in (0, 1))
    return not name.endswith("id") and list(labels) in counts


def _read_label_or_empty(row: Row, name: str) -> str:
    with suppress(InputError):
        return row.label(name, "")
    return ""


def _is_null(value: object) -> bool:
    return value is None or value != value  # pandas writes NaN for a missing text


def check_text_length(row: Row, text: str) -> str:
    """Returns the text, and raises if it is longer than a reply may be."""
    if len(text) > limits.REPLY_CHARACTERS:
        raise row.error(
            f"this text has more than {limits.REPLY_CHARACTERS:,} characters. Shorten it."
        )
    return text
