"""What was worked out for a finished task, kept so that it need not be worked out again.

A memo is believed only while tellback's code, the task's entry and its files are exactly those
from which it was made. It holds nothing of its own, so it may be deleted.
"""

import hashlib
import json
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any, Self

import xxhash

from tellback.results.folder import package_versions
from tellback.results.record import TaskRecord
from tellback.utils.files import digest, to_json, write_text

_SOURCES = (".py", ".yaml", ".yml", ".html", ".js", ".css")


@dataclass(frozen=True)
class Memo:
    asked: str  # a digest of all that the run was given
    result: Any
    marks: Any  # the replies and their outcomes, where they have a short form

    def save(self, folder: Path, label: str, entry: TaskRecord) -> None:
        content = to_json(vars(self))
        write_text(_path(folder, label), f"{_seal(folder, entry, content)}\n{content}")

    @classmethod
    def find(cls, folder: Path, label: str, entry: TaskRecord) -> Self | None:
        try:
            seal, _, content = _path(folder, label).read_text(encoding="utf-8").partition("\n")
            return cls(**json.loads(content)) if seal == _seal(folder, entry, content) else None
        except (OSError, ValueError):
            return None


def _path(folder: Path, label: str) -> Path:
    return folder / ".memos" / Path(label).name


def _seal(folder: Path, entry: TaskRecord, content: str) -> str:
    names = [Path(name).name for name in entry.files.values()]
    paths = [folder / name for name in [*names, f"replies/{entry.task}.jsonl"]]
    recorded = entry.model_dump(exclude_unset=True, exclude={"replies": {"sent", "seconds"}})
    return digest([_CODE, recorded, list(map(_quick_digest, paths)), content])


def _code_digest() -> str:
    folders = [Path(str(files(f"tellback{part}"))) for part in ("", ".tasks", ".utils")]
    paths = [path for own in folders for path in sorted(own.rglob("*")) if path.suffix in _SOURCES]
    return digest([package_versions(), list(map(_quick_digest, paths))])


def _quick_digest(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, xxhash.xxh3_128).hexdigest()


_CODE = _code_digest()  # now, since the files may be upgraded while a long run goes on
