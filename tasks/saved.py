"""Replies saved earlier: a harness samples file, or rows of an id and a text."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any

from tellback.tasks.documents import Doc
from tellback.utils import limits
from tellback.utils.errors import InputError, first_few
from tellback.utils.records import DataFile, Row, by_id


@dataclass(frozen=True)
class Saved:
    replies: dict[str, list[str]]
    docs: list[Doc] | None = None  # a samples file carries the documents that were asked
    media: dict[str, Any] = field(default_factory=dict)  # and the digests of their images

    @property
    def task_name(self) -> str | None:
        return self.docs[0]["tellback"]["task"] if self.docs else None


def is_samples_file(path: Path) -> bool:
    file = DataFile(path)
    return file.format in ("log", "json") and {"resps", "doc"} <= next(file.rows([])).fields.keys()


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
    file = DataFile(path)
    if (whole := file.mapping) is not None and not {"id", "resps"} & whole.keys():
        return (Row(f"{path}, id {key}", {"id": key, column: whole[key]}) for key in whole)
    return file.rows(["id", column])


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
