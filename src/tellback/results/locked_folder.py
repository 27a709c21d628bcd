"""A run folder that this process may write to, and the status of the stages that run in it."""

import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache
from importlib import metadata
from itertools import chain, count
from pathlib import Path

from filelock import FileLock, Timeout

from tellback.results.folder import (
    INDEX,
    STAGED_INDEX,
    STAGING,
    RunFolder,
    find_config_path,
    read_folder,
    read_index,
    serialise_index,
)
from tellback.results.record import TaskRecord
from tellback.utils.errors import InputError
from tellback.utils.files import make_folder, write_json
from tellback.utils.secrets import redact

_PACKAGES = ("tellback", "lm_eval", "transformers", "datasets", "torch", "accelerate", "vllm")


@dataclass
class LockedFolder:
    index: RunFolder  # as it is now
    previous_config: bytes | None  # the settings of the command before this one
    earlier: Path | None = None  # where the results go that this command replaces

    @property
    def path(self) -> Path:
        return self.index.path

    def assign_labels(self, record: TaskRecord) -> TaskRecord:
        """Returns the record with its key in run.json (`label`) and its parent stage's key
        (`control_of`) set to those that this folder uses."""
        record = record.replace(folder=self.path, label=self._choose_label(record.label, record))
        if record.control_of:
            return record.replace(control_of=self._choose_label(record.control_of, record))
        return record

    def _choose_label(self, label: str, record: TaskRecord) -> str:
        """Returns a stage's key in run.json: its existing key, or else `label`, followed by the
        name of its data set if another set has that key."""
        for stored in self.index.records:
            has_set = stored.label.startswith(_append_data_set(label, stored))
            if stored.is_of_result(record) and (stored.label == label or has_set):
                return stored.label
        taken = {stored.label.lower() for stored in self.index.records}
        with_set = _append_data_set(label, record)
        candidates = chain([label, with_set], (f"{with_set}-{number}" for number in count(2)))
        return next(candidate for candidate in candidates if candidate.lower() not in taken)

    def record_attempts(self, records: Sequence[TaskRecord], error: str | None = None) -> None:
        """Notes in the index that these stages are running, or that they failed with `error`.
        Saved results stay as they are."""
        attempts = dict(self.index.attempts)
        for record in map(self.assign_labels, records):
            if error is None:
                attempts[record.label] = record.replace(status="running")
            else:
                attempts[record.label] = record.replace(status="incomplete", error=error)
        order = list(dict.fromkeys([*self.index.order, *self.index.tasks, *attempts]))
        index = replace(self.index, attempts=attempts, order=order, command=records[0].command)
        if not index.tasks:
            index = replace(index, packages=find_package_versions())
        write_json(self.path / INDEX, serialise_index(index))
        self.index = index


def _append_data_set(label: str, record: TaskRecord) -> str:
    """Returns LABEL@SET, with only those characters of the set's name that suit a file name."""
    return f"{label}@" + re.sub(r"[^\w.+-]+", "_", record.data_set.name or "default")[:80]


@contextmanager
def lock_folder(path: Path) -> Iterator[LockedFolder]:
    """Locks a run folder for writing, or raises if another process has it. It first cleans up after
    any killed run, and on an exception it marks the running stages as failed."""
    lock = FileLock(make_folder(path) / ".lock")
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise InputError(
            f"{path}: another process is running in this folder. Wait for it to end, or choose "
            "another --output_path."
        ) from None
    try:
        _clean_up_after_kill(path)
        config = find_config_path(path)
        folder = LockedFolder(read_folder(path), config.read_bytes() if config.exists() else None)
        try:
            yield folder
        except BaseException as error:
            running = [r for r in folder.index.attempts.values() if r.status == "running"]
            if running:
                with suppress(OSError):  # the disk may be what failed
                    folder.record_attempts(running, redact(str(error)) or type(error).__name__)
            raise
    finally:
        lock.release()


def _clean_up_after_kill(path: Path) -> None:
    """Deletes half-written files, and finishes a commit that a killed process began."""
    for leftover in path.glob(".*.partial"):
        if leftover.is_dir():
            shutil.rmtree(leftover)
        else:
            leftover.unlink()
    if (path / STAGING).exists():
        move_staged_files(path)


def move_staged_files(path: Path) -> None:
    """Moves a committed result from the staging folder into the run folder, with the index last,
    and deletes the files that only the old index names. It can be repeated after a kill."""
    staging = path / STAGING
    if (index := staging / STAGED_INDEX).exists():
        if (path / INDEX).exists():
            old, new = read_index(path / INDEX, path), read_index(index, path)
            for name in list_file_names(old.records) - list_file_names(new.records):
                (path / name).unlink(missing_ok=True)
        for file in set(staging.iterdir()) - {index}:
            file.replace(path / file.name)
        index.replace(path / INDEX)
    shutil.rmtree(staging)


def list_file_names(records: Sequence[TaskRecord]) -> set[str]:
    """Returns the names of all the files that these stages' records list."""
    return {Path(name).name for record in records for name in record.files.values()}


@cache
def find_package_versions() -> dict[str, str]:
    """Returns the installed version of each main package that can affect a result."""
    versions = {}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions
