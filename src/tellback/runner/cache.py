"""The reply cache: for each stage, a JSON Lines file to which replies are appended."""

import json
import os
import re
import time
from collections.abc import Iterable, Mapping, Set
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from pydantic import BaseModel, TypeAdapter, ValidationError

from tellback.models.prompt import Request
from tellback.models.reply import Batch, Reply
from tellback.utils.files import make_folder, open_atomically

_SECONDS_BETWEEN_SYNCS = 1.0
_PACE_FILE = "replies/pace.json"
_KEY = re.compile(rb'"key":"([^"]+)"')


def get_cache_path(folder: Path, stage: str) -> Path:
    """Returns the file in a run folder that caches a stage's replies."""
    return folder / "replies" / f"{stage}.jsonl"


class Pace(BaseModel):
    """The time and tokens that a stage's requests have taken so far, for use in estimates."""

    model: str = ""
    identity: str = ""
    requests: int = 0
    seconds: float = 0.0
    prompt_tokens: int = 0
    reply_tokens: int = 0
    load_seconds: float = 0.0  # to load a model, with the start of its engine
    reload_seconds: float = 0.0  # to load another checkpoint into that engine, or to wake it

    def add_batch(self, batch: Batch, seconds: float) -> None:
        """Adds a batch's replies, tokens and time to the totals."""
        tokens = [reply.tokens or (0, 0) for reply in batch.values() if isinstance(reply, Reply)]
        self.prompt_tokens += sum(in_prompt for in_prompt, _ in tokens)
        self.reply_tokens += sum(in_reply for _, in_reply in tokens)
        self.requests += len(tokens)
        self.seconds += seconds


_PACES = TypeAdapter(dict[str, Pace])


def merge_paces(all_paces: Iterable[Mapping[str, Pace]]) -> dict[str, Pace]:
    """Returns each stage's latest throughput, with its longest loading times. In a sweep, only
    the first checkpoint starts an engine, and only the others reload its weights."""
    merged: dict[str, Pace] = {}
    for paces in all_paces:
        for stage, pace in paces.items():
            earlier = merged.get(stage, pace)
            merged[stage] = pace.model_copy()
            merged[stage].load_seconds = max(pace.load_seconds, earlier.load_seconds)
            merged[stage].reload_seconds = max(pace.reload_seconds, earlier.reload_seconds)
    return merged


@dataclass(frozen=True)
class ReplyCache:
    """A run folder's replies, with a file for each stage. With no folder, they stay in memory."""

    folder: Path | None
    sweep: Path | None = None  # the folder of all the checkpoints, which share some replies
    # Maps the digests of an image or clip to its ids in the data sets that have it captioned.
    ids_by_media: Mapping[tuple[str, ...], Set[str]] = field(default_factory=dict)
    _in_memory: dict[str, Reply] = field(default_factory=dict)

    def open(self, stage: str) -> "AbstractContextManager[ReplyFile | _MemoryFile]":
        """Opens a stage's cached replies for reading and appending."""
        if self.folder is None:
            return nullcontext(_MemoryFile(self._in_memory))
        return ReplyFile(get_cache_path(self.folder, stage))

    def read_replies(self, stage: str) -> dict[str, Reply]:
        """Reads a stage's cached replies by key, without creating or changing any file."""
        if self.folder is None or not (path := get_cache_path(self.folder, stage)).is_file():
            return {}
        with path.open("rb") as lines:
            return {key: reply for line in lines for key, reply in _parse_line(line).items()}

    def read_paces(self) -> dict[str, Pace]:
        """Reads each stage's measured throughput, for estimates. An unreadable file is ignored."""
        if self.folder:
            with suppress(OSError, ValidationError):
                return _PACES.validate_json((self.folder / _PACE_FILE).read_bytes())
        return {}

    def save_pace(self, stage: str, pace: Pace) -> None:
        """Saves a stage's measured throughput for later time estimates, ignoring write errors."""
        if self.folder and pace.requests:
            path = self.folder / _PACE_FILE
            with suppress(OSError), open_atomically(path, durable=False) as stream:
                stream.write(_PACES.dump_json(self.read_paces() | {stage: pace}, indent=1))

    def find_in_sweep(self, stage: str, keys: Set[str]) -> dict[str, Reply]:
        """Returns the replies with these keys that the sweep's other checkpoints have cached."""
        replies: dict[str, Reply] = {}
        for path in sorted(self.sweep.glob(f"*/replies/{stage}.jsonl")) if self.sweep else []:
            if len(replies) < len(keys) and path.parents[1] != self.folder:
                replies |= find_replies(path, keys - replies.keys())
        return replies


def find_replies(path: Path, keys: Set[str]) -> dict[str, Reply]:
    """Returns a cache file's replies with these keys, parsing only the lines that hold one."""
    encoded_keys = {key.encode() for key in keys}
    with path.open("rb") as lines:
        batches = (_parse_line(line) for line in lines if encoded_keys & set(_KEY.findall(line)))
        return {key: reply for batch in batches for key, reply in batch.items() if key in keys}


@dataclass(frozen=True)
class _MemoryFile:
    replies: dict[str, Reply]

    def add(self, replies: Mapping[str, Reply], _: Mapping[str, Request]) -> None:
        """Adds replies, by cache key, to the in-memory cache."""
        self.replies.update(replies)


class ReplyFile:
    """An open cache file. Each line is one batch, so a torn write loses only that batch."""

    def __init__(self, path: Path) -> None:
        """Opens or creates a cache file for appending, and loads the replies that it has."""
        self.replies: dict[str, Reply] = {}
        make_folder(path.parent)
        self._stream = path.open("a+b", buffering=0)
        self._last_sync = time.monotonic()
        self._ends_with_newline = True
        with path.open("rb") as lines:
            for line in lines:
                self._ends_with_newline = line.endswith(b"\n")
                self.replies.update(_parse_line(line))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        """Closes the file, after syncing it to disk unless an error was raised."""
        with self._stream:
            if error_type is None:
                os.fsync(self._stream.fileno())

    def add(self, replies: Mapping[str, Reply], requests: Mapping[str, Request]) -> None:
        """Appends a batch of replies to the file. Both mappings are by cache key."""
        if not replies:
            return
        rows, previous_settings = [], None
        for key, reply in replies.items():
            row: dict[str, object] = {"key": key, "id": requests[key].id, "text": reply}
            row |= {"path": reply.path, **reply.to_details()}
            if reply.settings != previous_settings:
                row["settings"] = previous_settings = reply.settings
            if reply.prompt:
                row["prompt"] = reply.prompt
            rows.append(row)
        line = json.dumps(rows, separators=(",", ":")) + "\n"
        unwritten = (line if self._ends_with_newline else "\n" + line).encode()
        while unwritten:
            unwritten = unwritten[self._stream.write(unwritten) :]
        self._ends_with_newline = True
        # An unbuffered write survives a killed process. The sync guards against a power cut.
        if time.monotonic() - self._last_sync > _SECONDS_BETWEEN_SYNCS:
            os.fsync(self._stream.fileno())
            self._last_sync = time.monotonic()
        self.replies.update(replies)


def _parse_line(line: bytes) -> dict[str, Reply]:
    """Returns the replies on one line of a cache file by key, or none if the line is damaged."""
    replies, settings = {}, dict[str, object]()
    try:
        for row in json.loads(line):
            settings = row.get("settings", settings)  # they are written only when they change
            replies[row["key"]] = Reply.from_stored(row["text"], row | {"settings": settings})
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
        return {}  # torn by a crash or a full disk, so its requests are sent again
    return replies
