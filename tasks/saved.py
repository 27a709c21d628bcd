"""Replies saved earlier: a harness samples file, or rows of an id and a text."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path
from typing import Any

from tellback.tasks.documents import Doc
from tellback.utils import limits
from tellback.utils.errors import InputError, first_few
from tellback.utils.records import Row, by_id, is_json, is_parquet, json_rows, read_rows
from tellback.utils.text import json_lines, json_values, read_text


@dataclass(frozen=True)
class Saved:
    replies: dict[str, list[str]]
    docs: list[Doc] | None = None  # a samples file carries the documents that were asked
    media: dict[str, Any] = field(default_factory=dict)  # and the digests of their images

    @property
    def task_name(self) -> str | None:
        return self.docs[0]["tellback"]["task"] if self.docs else None


def is_samples_file(path: Path) -> bool:
    if _starts_as_written(path):
        return True
    if is_parquet(path) or not is_json(text := read_text(path)):
        return False
    _, first = next(json_values(text, path))
    return isinstance(first, dict) and "resps" in first and "doc" in first


def _starts_as_written(path: Path) -> bool:
    """Whether this is a samples file that no editor has saved again, so one row a line."""
    with suppress(OSError), path.open("rb") as stream:
        return stream.read(11) == b'{"doc_id": '
    return False


def read_saved(path: Path, column: str) -> Saved:
    """Read a samples file, one JSON object from id to text, or rows with `id` and `column`.

    A null text is a request that failed, so it counts as missing and never as an empty reply.
    """
    rows = iter(_rows(path, column))
    first = next(rows, None)
    if first is None:
        raise InputError(f"{path}: holds no rows. Give a file with id and {column}.")
    if "resps" in first.fields and "doc" in first.fields:
        return _samples(chain([first], rows))
    replies = {}
    for name, row in by_id(chain([first], rows)).items():
        if row.fields.get(column, "") is not None:
            replies[name] = [_within_limit(row, row.text(column))]
    return Saved(replies)


def _rows(path: Path, column: str) -> Iterator[Row]:
    if _starts_as_written(path):  # it may be hundreds of megabytes
        return json_rows(json_lines(path), path)
    if is_parquet(path) or not is_json(text := read_text(path)):
        return read_rows(path, ["id", column])
    values = json_values(text, path)
    head = list(islice(values, 2))
    whole = head[0][1]
    if len(head) == 1 and isinstance(whole, dict) and not {"id", "resps"} & whole.keys():
        return (Row(f"{path}, id {key}", {"id": key, column: whole[key]}) for key in whole)
    return json_rows(chain(head, values), path)


def _samples(rows: Iterable[Row]) -> Saved:
    docs: dict[str, Doc] = {}
    replies: dict[str, list[str]] = {}
    media: dict[str, Any] = {}
    seen: set[tuple[str, Any]] = set()
    for row in rows:
        doc, repeats = row.value("doc"), row.value("resps")
        if not isinstance(doc, dict) or "tellback" not in doc:
            raise row.error("not a sample of a tellback task. Give that task's samples file.")
        # There is a row for each filter, all with the same replies.
        if (key := (doc["id"], row.fields.get("filter"))) in seen:
            raise row.error(f"duplicate id {doc['id']}. Give the samples file of a single run.")
        seen.add(key)
        if "caption" in doc.get("inputs", {}):  # one copy for all of its questions
            doc["inputs"]["caption"] = sys.intern(doc["inputs"]["caption"])
        docs.setdefault(doc["id"], doc)
        media[doc["id"]] = row.fields.get("arguments", {}).get("gen_args_0", {}).get("arg_2")
        replies[doc["id"]] = [_within_limit(row, row.as_text("resps", r[0])) for r in repeats]
    return Saved(replies, list(docs.values()), media)


def _within_limit(row: Row, text: str) -> str:
    if len(text) > limits.REPLY_CHARACTERS:
        raise row.error(f"a text of more than {limits.REPLY_CHARACTERS:,} characters. Shorten it.")
    return text


def check_coverage(
    needed: Sequence[str], found: Iterable[str], path: Path, *, what: str, allow_missing: bool
) -> list[str]:
    """Refuse a file that lacks ids. With `allow_missing`, return a note about it instead."""
    present = set(found)
    missing = [name for name in needed if name not in present]
    if not missing:
        return []
    summary = f"no {what} for {len(missing)} of {len(needed)} ids: {first_few(missing)}"
    if len(missing) == len(needed):
        raise InputError(f"{path}: {summary}. Check that it belongs to this data and split.")
    if not allow_missing:
        raise InputError(
            f"{path}: {summary}. Add them, or score the subset with the option allow_missing=true."
        )
    return [f"This is a subset, not the whole benchmark: {summary}."]
