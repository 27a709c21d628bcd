"""Replies, appended to a JSON Lines file as they arrive."""

import json
import os
import re
import time
from collections.abc import Iterable, Mapping, Set
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path
from types import TracebackType
from typing import Self

from pydantic import BaseModel, TypeAdapter, ValidationError

from tellback.models.prompt import Request
from tellback.models.reply import Batch, Reply
from tellback.utils.files import make_folder, open_atomically

_SECONDS_BETWEEN_SYNCS = 1.0
_PACE_FILE = "replies/pace.json"
_KEY = re.compile(rb'"key":"([^"]+)"')


def get_cache_path(folder: Path, stage: str) -> Path:
    return folder / "replies" / f"{stage}.jsonl"


class Pace(BaseModel):
    """What a stage's requests have taken so far, from which further ones are estimated."""

    model: str = ""
    identity: str = ""
    requests: int = 0
    seconds: float = 0.0
    prompt_tokens: int = 0
    reply_tokens: int = 0
    load_seconds: float = 0.0  # to load a model, with the start of its engine
    reload_seconds: float = 0.0  # to load another checkpoint into that engine, or to wake it

    def count(self, batch: Batch, seconds: float) -> None:
        tokens = [reply.tokens for reply in batch.values() if isinstance(reply, Reply)]
        self.prompt_tokens += sum(pair[0] for pair in tokens if pair)
        self.reply_tokens += sum(pair[1] for pair in tokens if pair)
        self.requests, self.seconds = self.requests + len(tokens), self.seconds + seconds


_PACES = TypeAdapter(dict[str, Pace])


def merge_paces(all_paces: Iterable[Mapping[str, Pace]]) -> dict[str, Pace]:
    """Returns the last pace of each stage, with the longest loading times of them all. In a sweep,
    only the first checkpoint starts an engine, and only the others reload its weights."""
    merged: dict[str, Pace] = {}
    for paces in all_paces:
        for stage, pace in paces.items():
            earlier, merged[stage] = merged.get(stage, pace), pace.model_copy()
            merged[stage].load_seconds = max(pace.load_seconds, earlier.load_seconds)
            merged[stage].reload_seconds = max(pace.reload_seconds, earlier.reload_seconds)
    return merged


@dataclass(frozen=True)
class ReplyCache:
    """A run folder's replies, with a file for each stage. Without a folder, nothing is kept."""

    folder: Path | None
    sweep: Path | None = None  # the folder of all the checkpoints, which share some replies
    # The ids under which several data sets have one image or clip captioned, by its digests.
    ids_by_media: Mapping[tuple[str, ...], Set[str]] = field(default_factory=dict)
    _in_memory: dict[str, Reply] = field(default_factory=dict)

    def open(self, stage: str) -> "AbstractContextManager[ReplyFile | _Unsaved]":
        if self.folder is None:
            return nullcontext(_Unsaved(self._in_memory))
        return ReplyFile(get_cache_path(self.folder, stage))

    def stored(self, stage: str) -> dict[str, Reply]:
        """Reads a stage's replies without making or changing any file."""
        if self.folder is None or not (path := get_cache_path(self.folder, stage)).is_file():
            return {}
        with path.open("rb") as lines:
            return {key: reply for line in lines for key, reply in _batch(line).items()}

    def paces(self) -> dict[str, Pace]:
        """By stage. They only serve estimates, so a file that cannot be read counts as none."""
        with suppress(OSError, ValidationError):
            return (
                _PACES.validate_json((self.folder / _PACE_FILE).read_bytes()) if self.folder else {}
            )
        return {}

    def keep_pace(self, stage: str, pace: Pace) -> None:
        if self.folder and pace.requests:
            with (
                suppress(OSError),
                open_atomically(self.folder / _PACE_FILE, durable=False) as stream,
            ):
                stream.write(_PACES.dump_json(self.paces() | {stage: pace}, indent=1))

    def of_other_checkpoints(self, stage: str, keys: Set[str]) -> dict[str, Reply]:
        found: dict[str, Reply] = {}
        for path in sorted(self.sweep.glob(f"*/replies/{stage}.jsonl")) if self.sweep else []:
            if len(found) < len(keys) and path.parents[1] != self.folder:
                found |= find_replies(path, keys - found.keys())
        return found


def find_replies(path: Path, keys: Set[str]) -> dict[str, Reply]:
    """Only the lines that hold one of these keys are parsed, since most hold none."""
    wanted, found = {key.encode() for key in keys}, dict[str, Reply]()
    with path.open("rb") as lines:
        for line in lines:
            if wanted.intersection(_KEY.findall(line)):
                found |= {key: reply for key, reply in _batch(line).items() if key in keys}
    return found


@dataclass(frozen=True)
class _Unsaved:
    replies: dict[str, Reply]

    def add(self, replies: Mapping[str, Reply], _: Mapping[str, Request]) -> None:
        self.replies.update(replies)


class ReplyFile:
    """A line is one batch, so a torn write loses that batch whole and nothing else."""

    def __init__(self, path: Path) -> None:
        self.replies: dict[str, Reply] = {}
        make_folder(path.parent)
        self._stream = path.open("a+b", buffering=0)
        self._synced = time.monotonic()
        self._ends_cleanly = True
        with path.open("rb") as lines:
            for line in lines:
                self._ends_cleanly = line.endswith(b"\n")
                self.replies.update(_batch(line))

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, _: BaseException | None, __: TracebackType | None
    ) -> None:
        with self._stream:
            if kind is None:
                os.fsync(self._stream.fileno())

    def add(self, replies: Mapping[str, Reply], requests: Mapping[str, Request]) -> None:
        """Both mappings are by key, which is a digest of the model and of what was sent to it."""
        if not replies:
            return
        rows, settings = [], None
        for key, reply in replies.items():
            row = {"key": key, "id": requests[key].id, "text": reply, "path": reply.path}
            changed = {"settings": reply.settings} if reply.settings != settings else {}
            shown = {"prompt": reply.prompt} if reply.prompt else {}
            rows.append({**row, **reply.to_details(), **changed, **shown})
            settings = reply.settings
        line = json.dumps(rows, separators=(",", ":")) + "\n"
        unwritten = (line if self._ends_cleanly else "\n" + line).encode()
        while unwritten:
            unwritten = unwritten[self._stream.write(unwritten) :]
        self._ends_cleanly = True
        # A write outlives a killed process at once; the sync is for a machine that loses power.
        if time.monotonic() - self._synced > _SECONDS_BETWEEN_SYNCS:
            os.fsync(self._stream.fileno())
            self._synced = time.monotonic()
        self.replies.update(replies)


def _batch(line: bytes) -> dict[str, Reply]:
    replies, settings = {}, dict[str, object]()
    try:
        for row in json.loads(line):
            settings = row.get("settings", settings)  # a row without any has those before it
            replies[row["key"]] = Reply.from_stored(row["text"], row | {"settings": settings})
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
        return {}  # torn by a crash or a full disk; its requests are sent again
    return replies
