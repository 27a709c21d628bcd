"""A stage's items as a Parquet table, from which a run opens without its replies being read again.

A row is a document with its replies and outcomes, each as JSON. The table is believed only for the
version of the task that wrote it, and beside the samples file that it was written with.
"""

import hashlib
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from tellback.models.reply import Reply
from tellback.results.notes import Note, notes_of
from tellback.results.record import TaskRecord
from tellback.results.scored import Scored
from tellback.results.unfinished import Unfinished
from tellback.tasks.definition import TaskDefinition
from tellback.tasks.documents import question_fields
from tellback.tasks.metrics import Outcome
from tellback.utils.files import digest, replacing, to_utf8_json


def write_items(path: Path, scored: Scored, samples: Path) -> None:
    import pyarrow as pa
    from pyarrow import parquet

    columns: dict[str, Iterable[object]] = {
        "question": map(question_fields, scored.docs),
        "inputs": (doc.get("inputs") for doc in scored.docs),
        "replies": ([(r.text, r.details()) for r in row] for row in scored.replies.values()),
        "media": scored.media.values(),
        **{
            f"outcome,{name}": [outcome for _, outcome in scored.marked(name)]
            for name in scored.task.filters
        },
    }
    about = {
        "seal": _seal(scored.task, samples),
        "stamp": scored.docs[0]["tellback"],
        "items_digest": scored.items_digest,
        "unfinished": scored.unfinished.reasons,
        "typed_notes": [note.printed() for note in scored.alarms],
    }
    table = pa.table(
        {name: list(map(to_utf8_json, values)) for name, values in columns.items()},
        metadata={"tellback": to_utf8_json(about)},
    )
    with replacing(path) as stream:
        parquet.write_table(table, stream, compression="zstd", write_page_checksum=True)


def read_items(task: TaskDefinition, record: TaskRecord) -> Scored | None:
    """Returns None if the table is missing or stale. An outside task never uses one, because its
    hooks may have changed without a new version."""
    if not (task.is_built_in and (path := record.file("table"))):
        return None
    from pyarrow import parquet

    try:
        with parquet.ParquetFile(path, page_checksum_verification=True) as file:
            about = json.loads(file.schema_arrow.metadata[b"tellback"])
            if about["seal"] != _seal(task, record.samples):
                return None
            names = file.schema_arrow.names
            columns = {name: _Column.of(file.read([name], use_threads=False)[0]) for name in names}
    except (OSError, ValueError, LookupError, TypeError):
        return None
    return _Restored(task, columns, about)


def _seal(task: TaskDefinition, samples: Path) -> str:
    return digest([[file.metadata.get("version") for file in task.files], quick_digest(samples)])


def quick_digest(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, xxhash.xxh3_128).hexdigest()


class _Column(NamedTuple):
    """Each distinct value is parsed once, since a caption or a reply stands in many rows."""

    distinct: bytes  # as one JSON list
    places: list[int]

    @classmethod
    def of(cls, values: Any) -> "_Column":
        encoded = values.combine_chunks().dictionary_encode()
        listed = b"[" + b",".join(encoded.dictionary.to_pylist()) + b"]"
        return cls(listed, encoded.indices.to_numpy().tolist())

    def values(self, parse: Callable[[bytes], list[Any]] = json.loads) -> list[Any]:
        return list(map(parse(self.distinct).__getitem__, self.places))


_questions = lru_cache(maxsize=4)(json.loads)  # runs of one set share them


class _Restored(Scored):
    def __init__(
        self, task: TaskDefinition, columns: dict[str, _Column], about: Mapping[str, Any]
    ) -> None:
        self._columns, self._about, stamp = columns, about, about["stamp"]
        questions, inputs = columns.pop("question").values(_questions), columns.pop("inputs")
        docs = [
            question | ({"inputs": given, "tellback": stamp} if given else {"tellback": stamp})
            for question, given in zip(questions, inputs.values(), strict=True)
        ]
        super().__init__(task, docs, {})

    def _by_id(self, values: list[Any]) -> dict[str, Any]:
        return {doc["id"]: value for doc, value in zip(self.docs, values, strict=True)}

    def _outcomes(self, filter_name: str) -> list[Outcome]:
        return self._columns[f"outcome,{filter_name}"].values()

    @cached_property
    def replies(self) -> dict[str, list[Reply]]:
        def parse(listed: bytes) -> list[list[Reply]]:
            return [[Reply.restored(*reply) for reply in row] for row in json.loads(listed)]

        return self._by_id(self._columns["replies"].values(parse))

    @cached_property
    def media(self) -> dict[str, Sequence[str]]:
        return self._by_id(self._columns["media"].values())

    @cached_property
    def unfinished(self) -> Unfinished:
        reasons = self._about["unfinished"]
        found = {name: (why, self.replies[name][0]) for name, why in reasons.items()}
        return Unfinished(self.task, found, len(self.docs))

    @cached_property
    def alarms(self) -> list[Note]:
        return notes_of(self._about)

    @cached_property
    def items_digest(self) -> str:
        return str(self._about["items_digest"])
