"""Files that give a text for each id, such as captions or a model's replies."""

from collections.abc import Callable, Collection, Container, Mapping, Sequence, Set
from contextlib import suppress
from functools import partial

from more_itertools import unique_everseen

from tellback.utils import limits
from tellback.utils.errors import InputError
from tellback.utils.identity import Content, check_join
from tellback.utils.media_names import MediaNames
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
    says what each id stands for in the set, and rows that say otherwise are refused."""
    names = (column, *aliases)
    return join_texts(read_keyed_rows(file, names, contents.keys()), names, contents, file.path)


def read_keyed_rows(file: DataFile, names: tuple[str, ...], known_ids: Set[str]) -> list[Row]:
    """Reads the rows of a file that has one of the text columns `names`. A JSON object from id to
    text, or from id to an object of fields, gives a row for each id."""
    mapping = file.mapping or {}
    has_text_column = not mapping.keys().isdisjoint(names)
    if not mapping or "id" in mapping or (has_text_column and known_ids.isdisjoint(mapping)):
        return _read_rows(file, names)
    rows = []
    for key, value in mapping.items():
        fields = value if isinstance(value, dict) else {names[0]: value}
        rows.append(file.build_row(f"{file.path}, id {key}", {**fields, "id": key}))
    return rows


def join_texts(
    rows: Sequence[Row],
    names: Sequence[str],
    contents: Mapping[str, Content],
    source: object,
    media_names: MediaNames | None = None,
) -> dict[str, str]:
    """Returns the text of each row, by the set's id for it, or else by the row's own. With
    `media_names`, a row may give the name of an item's file in place of its id.

    A null text is a request that failed, so it counts as missing and never as an empty reply. So
    does a blank cell, which is how a table spells null.
    """
    find_ids = media_names.find_ids if media_names else partial(_find_exact_id, contents)
    key = _choose_id_column(rows, names, find_ids, len(contents))
    labelled = [Row(row.where, row.fields | {"id": _read_id(row, key)}, row.sheet) for row in rows]
    if media_names and key != "id":  # a file with a row for each question repeats its captions
        labelled = list(unique_everseen(labelled, lambda r: (r.label("id"), _read_text(r, names))))
    rows_by_id = index_by_id(labelled)
    if media_names:
        are_row_numbers = _counts_rows(list(rows_by_id))
        labels = media_names.match(rows_by_id, source, are_row_numbers=are_row_numbers)
        used = set(labels.values())
        unmatched = {label: row for label, row in rows_by_id.items() if label not in used}
        rows_by_id = unmatched | {name: rows_by_id[label] for name, label in labels.items()}
    check_join({name: read_content(row) for name, row in rows_by_id.items()}, contents, source)
    texts = {name: _read_text(row, names) for name, row in rows_by_id.items()}
    return {name: text for name, text in texts.items() if text is not None}


def _read_text(row: Row, names: Sequence[str]) -> str | None:
    """Returns a row's text, or None if its request failed."""
    field = row.columns.find(*names) or names[0]
    if row.sheet:
        text = unescape_csv_cell(row.text(field)) if row.has(field) else None
    else:
        text = None if _is_null(row.fields.get(field, "")) else row.text(field)
    return text and check_text_length(row, text)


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


def _find_exact_id(known: Container[str], label: str, *, is_row_number: bool) -> list[str]:
    return [label] if label in known else []


def _choose_id_column(
    rows: Sequence[Row],
    text_columns: Collection[str],
    find_ids: Callable[..., list[str]],
    id_count: int,
) -> str:
    """Returns the column that an option names, or `id` if that has any of the set's ids, or else
    the column that has them."""
    first = rows[0]
    if first.columns.list_candidates("id") != ("id",):
        return first.columns.require("id")
    names = [name for name in first.fields if name not in text_columns]
    labels = {name: [_read_id_or_empty(row, name) for row in rows] for name in names}
    ids = {}
    for name, column in labels.items():
        is_row_number = _counts_rows(column)
        ids[name] = [find_ids(label, is_row_number=is_row_number) for label in column]
    if any(
        label in found for label, found in zip(labels.get("id", ()), ids.get("id", ()), strict=True)
    ):
        return "id"
    is_vlmevalkit = "prediction" in text_columns  # whose `index` is an id, even if it counts rows
    others = [
        name
        for name in names
        if not _is_row_counter(name, labels[name]) or (is_vlmevalkit and name == "index")
    ]
    counts = {name: len({found[0] for found in ids[name] if found}) for name in others}
    matching = [name for name in others if 2 * counts[name] > min(id_count, len(set(labels[name])))]
    # A file may cover only a few of the set's items.
    usual = [n for n in others if n.endswith("id") or n in (*MEDIA_COLUMNS, *FILE_COLUMNS)]
    matching = matching or [name for name in usual if counts[name]]
    if "id" in matching and len(matching) > 1 and _counts_rows(labels["id"]):
        matching.remove("id")  # it only resembles the names of the files
    if rivals := [name for name in matching if _disagree(ids[name], ids[matching[0]])]:
        problem = f"the columns '{matching[0]}' and '{rivals[0]}' both hold ids of the set"
        raise first.columns.build_error("id", problem=problem, advice="Name the right one 'id'.")
    likely = [name for name in others if name.endswith("id")] or others
    if not matching and "id" not in labels and len(likely) != 1:
        problem = "has no 'id', and no other column holds the ids of the set"
        raise first.columns.build_error("id", problem=problem)
    if matching:
        return matching[0]
    return "id" if "id" in labels else likely[0]  # the caller says that these are not the set's


def _disagree(first: Sequence[list[str]], second: Sequence[list[str]]) -> bool:
    """Returns whether two columns give different ids of the set in any row."""
    return any(a != b and set(a).isdisjoint(b) for a, b in zip(first, second, strict=True))


def _is_row_counter(name: str, labels: Sequence[str]) -> bool:
    """Returns whether a column only numbers the rows, which would match any numeric ids."""
    if name == "doc_id":  # the harness's place of a document
        return all(map(str.isdecimal, labels))
    return not name.endswith("id") and _counts_rows(labels)


def _counts_rows(labels: Sequence[str]) -> bool:
    """Returns whether the labels are 0, 1, 2 and so on, or 1, 2, 3."""
    return any(all(label == str(n) for n, label in enumerate(labels, start)) for start in (0, 1))


def _read_id(row: Row, name: str) -> str:
    """Returns a cell as an id. A list of images gives their names joined by "+", as in a set."""
    if name in MEDIA_COLUMNS and isinstance(row.fields.get(name), list):
        return "+".join(row.texts(name))
    return row.label(name)


def _read_id_or_empty(row: Row, name: str) -> str:
    with suppress(InputError):
        return _read_id(row, name)
    return ""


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
