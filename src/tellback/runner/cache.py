"""Replies, appended to a JSON Lines file as they arrive."""

import json
import os
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from types import TracebackType
from typing import Self

from tellback.utils.files import make_folder

_SECONDS_BETWEEN_SYNCS = 1.0


@dataclass(frozen=True)
class StoredReply:
    key: str  # a digest of the model, the prompt, the images and the decoding settings
    id: str
    text: str
    cut_off: bool = False
    tokens: Sequence[int] | None = None
    path: str = ""  # how it was computed


class ReplyStore:
    """A line is one batch, so a torn write loses that batch whole and nothing else."""

    def __init__(self, path: Path) -> None:
        self._replies: dict[str, StoredReply] = {}
        make_folder(path.parent)
        self._stream = path.open("a+b", buffering=0)
        self._synced = time.monotonic()
        self._ends_cleanly = True
        with path.open("rb") as lines:
            for line in lines:
                self._ends_cleanly = line.endswith(b"\n")
                self._replies.update((reply.key, reply) for reply in _batch(line))

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, _: BaseException | None, __: TracebackType | None
    ) -> None:
        with self._stream:
            if kind is None:
                os.fsync(self._stream.fileno())

    def __contains__(self, key: str) -> bool:
        return key in self._replies

    def __getitem__(self, key: str) -> StoredReply:
        return self._replies[key]

    def add(self, replies: Sequence[StoredReply]) -> None:
        if not replies:
            return
        line = json.dumps([asdict(reply) for reply in replies]) + "\n"
        unwritten = (line if self._ends_cleanly else "\n" + line).encode()
        while unwritten:
            unwritten = unwritten[self._stream.write(unwritten) :]
        self._ends_cleanly = True
        # A write outlives a killed process at once; the sync is for a machine that loses power.
        if time.monotonic() - self._synced > _SECONDS_BETWEEN_SYNCS:
            os.fsync(self._stream.fileno())
            self._synced = time.monotonic()
        self._replies.update((reply.key, reply) for reply in replies)


def _batch(line: bytes) -> list[StoredReply]:
    try:
        return [StoredReply(**fields) for fields in json.loads(line)]
    except (ValueError, TypeError, RecursionError):
        return []  # torn by a crash or a full disk; its requests are sent again
