"""Reads a file of captions, in tellback's layouts or in those that other tools write."""

from collections.abc import Container, Mapping, Sequence
from pathlib import Path

from tellback.utils.errors import InputError
from tellback.utils.identity import Content
from tellback.utils.media_names import MediaNames
from tellback.utils.records import DataFile, Row
from tellback.utils.records.columns import ColumnOption, normalise_column
from tellback.utils.records.keyed_texts import (
    FILE_COLUMNS,
    MEDIA_COLUMNS,
    join_texts,
    read_keyed_rows,
)

_CONVERSATIONS = ("conversations", "messages")
_TEXT_COLUMNS = ("caption", "prediction", "text", *_CONVERSATIONS)
_ID_COLUMNS = ("id", "index", "image_id", "video_id", *MEDIA_COLUMNS, *FILE_COLUMNS)
_ASSISTANTS = ("gpt", "assistant")
_FAILED_REQUEST = "Failed to obtain answer via API"  # VLMEvalKit writes this in place of a reply


def read_captions(
    path: Path, contents: Mapping[str, Content], options: object = None
) -> dict[str, str]:
    """Returns a file's captions by the ids of the set, which `contents` lists. Of a task's
    `options`, `caption_column` and `caption_id_column` name the file's columns."""
    columns = {
        "caption": _get_column_option(options, "caption_column"),
        "id": _get_column_option(options, "caption_id_column"),
    }
    file = DataFile(path, options=columns)
    wrapped = (file.mapping or {}).get("captions")  # CAPEval's submissions may have this key
    if isinstance(wrapped, list | dict):
        file = file.with_content(wrapped)
    rows = read_keyed_rows(file, _TEXT_COLUMNS, contents.keys())
    column = _choose_text_column(rows[0])
    if not columns["id"].column:
        _drop_question_numbers(rows, contents, path)
    for row in rows:
        if column in _CONVERSATIONS:
            row.fields[column] = _extract_assistant_turn(row, column)
        elif column == "prediction" and _FAILED_REQUEST in str(row.fields.get(column)):
            row.fields[column] = None
    return join_texts(rows, [column], contents, file.path, MediaNames(contents))


def _get_column_option(options: object, name: str) -> ColumnOption:
    column = getattr(options, name, None)
    return ColumnOption(name, normalise_column(column) if column else None)


def _drop_question_numbers(rows: Sequence[Row], ids: Container[str], path: Path) -> None:
    """Removes a numeric `question_id` that is not the set's id, so that question 7 is never taken
    for the image 7.jpg. Raises if no other column identifies the captions."""
    if not all(row.has("question_id") for row in rows):
        return
    labels = [str(row.fields["question_id"]) for row in rows]
    if not all(label.isdecimal() and label not in ids for label in labels):
        return
    if not any(name in rows[0].fields for name in _ID_COLUMNS):
        raise InputError(
            f"{path}: the numbers under 'question_id' are not ids of the set. If they are the "
            "question_id of the rows in --data, add --option id_column=question_id. If they are "
            "the images' file names, add --option caption_id_column=question_id."
        )
    for row in rows:
        del row.fields["question_id"]


def _choose_text_column(row: Row) -> str:
    """Returns the column of captions. Raises if there is none, or if it could be either of two."""
    columns = row.columns
    if row.options["caption"].column:
        return columns.require("caption")
    names = row.sheet.header if row.sheet else row.fields
    if "caption" in names and "prediction" in names:  # VLMEvalKit copies a set's own columns
        raise columns.build_error("caption", problem="has both 'caption' and 'prediction'")
    # Beside a `prompt`, `text` is a reply as LLaVA writes it. Alone, it is usually a question.
    known = [name for name in _TEXT_COLUMNS if name != "text" or "prompt" in names]
    if column := next((name for name in known if name in names), None):
        return column
    raise columns.build_error("caption")


def _extract_assistant_turn(row: Row, column: str) -> object:
    """Returns the model's one reply in a conversation in ShareGPT's or OpenAI's layout."""
    turns = [Row(row.where, turn).fields for turn in row.entries(column)]
    replies: Sequence[object] = [
        turn.get("value", turn.get("content"))
        for turn in turns
        if turn.get("from", turn.get("role")) in _ASSISTANTS
    ]
    if len(replies) > 1:
        raise row.error(
            f"this conversation has {len(replies)} replies, so it is unclear which is the caption. "
            "Keep one."
        )
    return replies[0] if replies else None
