"""A stage's table of items, from which a run opens without parsing its replies again.

The file is gzipped JSON Lines: a header, and then two lines for each column. The table is valid
only for the version of the task that wrote it, and beside the samples file of that run.
"""

import gzip
import json
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property, lru_cache
from itertools import starmap
from pathlib import Path
from typing import Any, NamedTuple

from more_itertools import chunked, intersperse

from tellback.models.reply import Reply
from tellback.results.notes import Note, parse_notes
from tellback.results.record import TaskRecord
from tellback.results.scored import Scored
from tellback.results.unfinished import Unfinished
from tellback.tasks.definition import TaskDefinition
from tellback.tasks.documents import Doc, get_question_fields
from tellback.tasks.metrics import Outcome
from tellback.utils.files import digest, open_atomically, to_utf8_json, xxhash_file


def write_items(path: Path, scored: Scored, samples: Path) -> None:
    """Saves a stage's questions, replies and scores as gzipped columns, for fast reloading."""
    columns: dict[str, Iterable[object]] = {
        "question": map(get_question_fields, scored.docs),
        "inputs": (doc.get("inputs") for doc in scored.docs),
        "replies": ([(r.text, r.to_details()) for r in row] for row in scored.replies.values()),
        "media": scored.media.values(),
        **{
            f"outcome,{name}": [outcome for _, outcome in scored.marked(name)]
            for name in scored.task.filters
        },
    }
    header = {
        "columns": list(columns),
        "seal": _compute_seal(scored.task, samples),
        "stamp": scored.docs[0]["tellback"],
        "items_digest": scored.items_digest,
        "unfinished": scored.unfinished.reasons,
        "typed_notes": [note.serialise() for note in scored.alarms],
    }
    with open_atomically(path) as stream, gzip.GzipFile("", "wb", 1, stream, mtime=0) as file:
        file.write(to_utf8_json(header) + b"\n")
        for values in columns.values():
            _write_column(file, values)


def _write_column(file: gzip.GzipFile, values: Iterable[object]) -> None:
    """Writes two JSON lines: the distinct values, and each row's index among them."""
    known: dict[bytes, int] = {}
    indices = [known.setdefault(to_utf8_json(value), len(known)) for value in values]
    file.write(b"[")
    for part in chunked(intersperse(b",", known), 1000):  # a line can be hundreds of megabytes
        file.write(b"".join(part))
    file.write(b"]\n%b\n" % to_utf8_json(indices))


def read_items(
    task: TaskDefinition, record: TaskRecord, questions: Sequence[Doc] | None = None
) -> Scored | None:
    """Restores a scored stage from its table, or returns None if that is missing or stale. An
    outside task never uses one, because its hooks may have changed without a new version.
    Passing the run's `questions` saves parsing them."""
    if not (task.is_built_in and (path := record.file("table"))):
        return None
    try:
        with gzip.open(path) as file:
            header = json.loads(file.readline())
            if header["seal"] != _compute_seal(task, record.samples):
                return None
            columns = dict(zip(header["columns"], starmap(_Column, chunked(file, 2)), strict=True))
    except (OSError, EOFError, ValueError, LookupError, TypeError, zlib.error):
        return None
    stored, questions = columns.pop("question"), None if task.has_varying_items else questions
    return _StoredScored(task, questions or stored.decode(_parse_questions), columns, header)


def _compute_seal(task: TaskDefinition, samples: Path) -> str:
    """Returns a digest of the task's versions and the samples file, to detect a stale table."""
    return digest([[file.metadata.get("version") for file in task.files], xxhash_file(samples)])


class _Column(NamedTuple):
    """A dictionary-encoded column, since a caption or a reply is in many rows."""

    distinct: bytes  # a JSON list
    indices: bytes  # a JSON list, with the index of each row's value in `distinct`

    def decode(self, parse: Callable[[bytes], list[Any]] = json.loads) -> list[Any]:
        """Expands the dictionary-encoded column to a value for each row."""
        return list(map(parse(self.distinct).__getitem__, json.loads(self.indices)))


_parse_questions = lru_cache(maxsize=4)(json.loads)  # runs of one set share them


class _StoredScored(Scored):
    def __init__(
        self,
        task: TaskDefinition,
        questions: Sequence[Doc],
        columns: dict[str, _Column],
        header: Mapping[str, Any],
    ) -> None:
        """Rebuilds the documents from a saved table. Its other columns are decoded on first use."""
        self._columns, self._header, stamp = columns, header, header["stamp"]
        docs = [
            question | ({"inputs": inputs, "tellback": stamp} if inputs else {"tellback": stamp})
            for question, inputs in zip(questions, columns.pop("inputs").decode(), strict=True)
        ]
        super().__init__(task, docs, {})

    def _by_id(self, values: list[Any]) -> dict[str, Any]:
        """Maps each document's id to its value in a column."""
        return {doc["id"]: value for doc, value in zip(self.docs, values, strict=True)}

    def _compute_outcomes(self, filter_name: str) -> list[Outcome]:
        """Returns the saved per-item scores under a filter, without scoring again."""
        return self._columns[f"outcome,{filter_name}"].decode()

    @cached_property
    def replies(self) -> dict[str, list[Reply]]:
        def parse(text: bytes) -> list[list[Reply]]:
            """Parses the JSON of the saved column of replies."""
            return [[Reply.from_stored(*reply) for reply in row] for row in json.loads(text)]

        return self._by_id(self._columns["replies"].decode(parse))

    @cached_property
    def media(self) -> dict[str, Sequence[str]]:
        """The saved digests of each document's images, by its id."""
        return self._by_id(self._columns["media"].decode())

    @cached_property
    def unfinished(self) -> Unfinished:
        """The replies that were cut off or refused, with their saved reasons."""
        reasons = self._header["unfinished"]
        found = {name: (why, self.replies[name][0]) for name, why in reasons.items()}
        return Unfinished(self.task, found, len(self.docs))

    @cached_property
    def alarms(self) -> list[Note]:
        """The saved warnings about unfinished or unparsed replies."""
        return parse_notes(self._header)

    @cached_property
    def items_digest(self) -> str:
        return str(self._header["items_digest"])
