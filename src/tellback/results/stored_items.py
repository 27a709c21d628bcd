"""A stage's table of items, from which a run opens without its replies being read again.

The file is gzipped JSON Lines: a heading, and then two lines for each column. The table is believed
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

from more_itertools import chunked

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
    about = {
        "columns": list(columns),
        "seal": _seal(scored.task, samples),
        "stamp": scored.docs[0]["tellback"],
        "items_digest": scored.items_digest,
        "unfinished": scored.unfinished.reasons,
        "typed_notes": [note.serialise() for note in scored.alarms],
    }
    with open_atomically(path) as stream, gzip.GzipFile("", "wb", 1, stream, mtime=0) as file:
        file.write(to_utf8_json(about) + b"\n")
        for column in map(_Column.of, columns.values()):
            file.write(b"%b\n%b\n" % column)


def read_items(
    task: TaskDefinition, record: TaskRecord, questions: Sequence[Doc] | None = None
) -> Scored | None:
    """Returns None if the table is missing or stale. An outside task never uses one, because its
    hooks may have changed without a new version.

    A caller that has this run's very `questions` in memory can spare them being read.
    """
    if not (task.is_built_in and (path := record.file("table"))):
        return None
    try:
        with gzip.open(path) as file:
            about = json.loads(file.readline())
            if about["seal"] != _seal(task, record.samples):
                return None
            columns = dict(zip(about["columns"], starmap(_Column, chunked(file, 2)), strict=True))
    except (OSError, EOFError, ValueError, LookupError, TypeError, zlib.error):
        return None
    stored, questions = columns.pop("question"), None if task.has_varying_items else questions
    return _Restored(task, questions or stored.values(_questions), columns, about)


def _seal(task: TaskDefinition, samples: Path) -> str:
    return digest([[file.metadata.get("version") for file in task.files], xxhash_file(samples)])


compute_quick_digest = xxhash_file


class _Column(NamedTuple):
    """Each distinct value stands once, since a caption or a reply is in many rows."""

    distinct: bytes  # a JSON list
    places: bytes  # a JSON list, with the place of each row's value in the first

    @classmethod
    def of(cls, values: Iterable[object]) -> "_Column":
        known: dict[bytes, int] = {}
        places = [known.setdefault(to_utf8_json(value), len(known)) for value in values]
        return cls(b"[%b]" % b",".join(known), to_utf8_json(places))

    def values(self, parse: Callable[[bytes], list[Any]] = json.loads) -> list[Any]:
        return list(map(parse(self.distinct).__getitem__, json.loads(self.places)))


_questions = lru_cache(maxsize=4)(json.loads)  # runs of one set share them


class _Restored(Scored):
    def __init__(
        self,
        task: TaskDefinition,
        questions: Sequence[Doc],
        columns: dict[str, _Column],
        about: Mapping[str, Any],
    ) -> None:
        self._columns, self._about, stamp = columns, about, about["stamp"]
        docs = [
            question | ({"inputs": given, "tellback": stamp} if given else {"tellback": stamp})
            for question, given in zip(questions, columns.pop("inputs").values(), strict=True)
        ]
        super().__init__(task, docs, {})

    def _by_id(self, values: list[Any]) -> dict[str, Any]:
        return {doc["id"]: value for doc, value in zip(self.docs, values, strict=True)}

    def _outcomes(self, filter_name: str) -> list[Outcome]:
        return self._columns[f"outcome,{filter_name}"].values()

    @cached_property
    def replies(self) -> dict[str, list[Reply]]:
        def parse(listed: bytes) -> list[list[Reply]]:
            return [[Reply.from_stored(*reply) for reply in row] for row in json.loads(listed)]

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
        return parse_notes(self._about)

    @cached_property
    def items_digest(self) -> str:
        return str(self._about["items_digest"])
