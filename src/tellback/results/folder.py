"""A run folder with its index, `run.json`, and a sweep's folder of run folders."""

import logging
import shutil
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from importlib import metadata
from itertools import chain, count
from pathlib import Path
from typing import Self

from filelock import FileLock, Timeout
from pydantic import ValidationError

from tellback.models.record import IN_MEMORY
from tellback.results import migration
from tellback.results.record import TaskRecord
from tellback.utils.errors import InputError, first_few
from tellback.utils.files import (
    file_digest,
    free_name,
    make_folder,
    new_earlier_folder,
    write_json,
    write_text,
)
from tellback.utils.files.text import read_json
from tellback.utils.names import natural, step_in

logger = logging.getLogger(__name__)

FORMAT_VERSION = 3
INDEX, REPORT, CONFIG = "run.json", "report.html", "config.yaml"
CONFIG_HEADING = (
    "# tellback wrote these settings. Repeat the run with: tellback run --config THIS_FILE"
)
_PACKAGES = ("tellback", "lm_eval", "transformers", "datasets", "torch", "accelerate", "vllm")


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.tasks = _read_index(path / INDEX) if (path / INDEX).exists() else {}
        self._latest = next(reversed(self.tasks), None)
        self._packages = package_versions()
        self._packages_then = read_json(path / INDEX).get("packages", {}) if self.tasks else {}
        self._earlier: RunFolder | None = None  # what this command has displaced

    @property
    def command(self) -> str | None:
        """The command that ran last. Each record also keeps the command that made it."""
        return self.tasks[self._latest].command if self._latest else None

    @classmethod
    def existing(cls, path: Path) -> Self:
        if not (path / INDEX).is_file():
            if runs := sorted(index.parent for index in path.glob(f"*/{INDEX}")):
                raise InputError(f"{path}: holds several runs. Give one of {first_few(runs)}.")
            raise InputError(f"{path}: holds no {INDEX}. Give the --output_path of a tellback run.")
        return cls(path)

    @classmethod
    @contextmanager
    def locked(cls, path: Path) -> Iterator[Self]:
        """Open a folder for writing. The lock goes with the process, however that ends."""
        lock = FileLock(make_folder(path) / ".lock")
        try:
            lock.acquire(blocking=False)
        except Timeout:
            raise InputError(
                f"{path}: another process is running in this folder. Wait for it to end, or "
                "choose another --output_path."
            ) from None
        try:
            for leftover in path.glob(".*.partial"):
                leftover.unlink()
            yield (folder := cls(path))
            folder._drop_repeats()
        finally:
            lock.release()

    def holds_a_result(self, labels: Iterable[str]) -> bool:
        return any(label in self.tasks and _is_a_result(self.tasks[label]) for label in labels)

    def begin(self, records: Mapping[str, TaskRecord], kept: Collection[str] = ()) -> None:
        """Record the tasks that are about to be saved, in place of any with their labels.

        A result's controls go with it, but for those that are `kept`. An audit's control has no
        options, and stays for any run of its questions.
        """
        controls = [
            label
            for label, record in self.tasks.items()
            if record.control_of in records and record.options and label not in kept
        ]
        old = [self.tasks[label] for label in [*records, *controls] if label in self.tasks]
        self._set_aside([record for record in old if _is_a_result(record)])
        for label in controls:
            self.tasks.pop(label, None)
        for label, record in records.items():
            record.label, record.folder = label, self.path
            self.tasks[label] = record
        self._latest = next(iter(records), None)
        withdraw_report(self.path)
        self.save()
        in_use = {name for record in self.tasks.values() for name in record.files.values()}
        for name in (name for record in old for name in record.files.values()):
            if name not in in_use:
                (self.path / Path(name).name).unlink(missing_ok=True)

    def _set_aside(self, displaced: Sequence[TaskRecord]) -> None:
        """Copies results to a run folder below earlier/, with the stages that make them whole."""
        if not displaced:
            return
        whole = _with_their_stages(displaced, self.tasks.values())
        if self._earlier is None:
            first = next((record for record in whole if not record.preparatory), displaced[0])
            name = first.tested_model or first.task
            self._earlier = RunFolder(new_earlier_folder(self.path, name))
            self._earlier._packages = self._packages_then
            for name, path in {
                REPORT: report_path(self.path),
                CONFIG: config_path(self.path),
            }.items():
                if path.exists():
                    shutil.copy2(path, self._earlier.path / name)
        earlier = self._earlier
        for record in whole:
            if record.label not in earlier.tasks:
                for path in filter(None, map(record.file, record.files)):
                    with suppress(FileNotFoundError):
                        shutil.copy2(path, earlier.path / path.name)
                earlier.tasks[record.label] = record.model_copy(update={"folder": earlier.path})
                earlier._latest = record.label
        earlier.save()

    def _drop_repeats(self) -> None:
        """A command that only made the same results again has displaced nothing."""
        if self._earlier is None:
            return
        pairs = ((old, self.tasks.get(label)) for label, old in self._earlier.tasks.items())
        if all(new and old.is_same_result(new) for old, new in pairs):
            shutil.rmtree(self._earlier.path)
            with suppress(OSError):
                self._earlier.path.parent.rmdir()
        else:
            logger.info("The results that this replaces are now in %s.", self._earlier.path)

    def pending_mark(self, benchmark: str | None) -> Path:
        """A file that exists while a result waits to be replaced, and so outlasts a kill."""
        return self.path / "replies" / f"{benchmark}.pending"

    def reuse(self, label: str) -> None:
        """Record that a task was asked for again, and that its results stand."""
        if usage := self.tasks[label].replies:
            usage.sent, usage.seconds = 0, 0.0
        self._latest = label
        self.save()

    def claim(self, label: str, kind: str, name: str) -> Path:
        """The path for one of a task's files. A name that is taken gets the task's label added."""
        record = self.tasks[label]
        if kind not in record.files:
            wanted = self.path / name
            free = free_name(wanted, f"_{label}") if wanted.exists() else wanted
            record.files = record.files | {kind: free.name}
            self.save()  # first, so that no crash leaves a file that the index does not know
        return self.path / Path(record.files[kind]).name

    def keep(self, label: str, name: str, text: str) -> Path:
        """Write one of a task's files, and remember it well enough to notice an edit."""
        record, kind = self.tasks[label], Path(name).stem
        existing, content = self.path / name, text.encode(errors="replace")
        is_known = any(name in other.files.values() for other in self.tasks.values())
        if not is_known and existing.is_file() and existing.read_bytes() == content:
            existing.unlink()  # it is this very file, from before the index was lost
        write_text(path := self.claim(label, kind, name), text)
        record.file_digests = record.file_digests | {kind: file_digest(path)}
        return path

    def mark_incomplete(self, reason: str) -> None:
        for record in self.tasks.values():
            if record.status == "running":
                record.status, record.error = "incomplete", reason
        with suppress(OSError):  # the disk may be what failed
            self.save()

    def labels(
        self, benchmark: str | None = None, task: str | None = None, split: str | None = None
    ) -> list[str]:
        """Returns the labels of the matching results. Preparatory stages, such as captioning and
        the train split, count only if they are named or nothing else matches."""
        matching = {
            label: record
            for label, record in self.tasks.items()
            if benchmark in (None, record.benchmark)
            and task in (None, record.task, label)
            and split in (None, record.options.get("split"))
        }
        final = [label for label, record in matching.items() if not record.preparatory]
        if not matching:
            wanted = " ".join(filter(None, [task or benchmark, split and f"on {split}"]))
            raise InputError(f"{self.path}: has no run of {wanted}, only {first_few(self.tasks)}.")
        return [task] if task in matching else final or list(matching)

    def find(self, benchmark: str | None, task: str | None = None, split: str | None = None) -> str:
        labels = self.labels(benchmark, task, split)
        if len(labels) > 1:
            raise InputError(
                f"{self.path}: holds several results ({first_few(labels)}). Choose one with "
                "--task or --split."
            )
        return labels[0]

    def complete(self, label: str) -> TaskRecord:
        if self.tasks[label].status != "complete":
            raise InputError(
                f"{self.path}: {label} is incomplete. Run its command again to finish."
            )
        return self.tasks[label]

    def save(self) -> None:
        statuses = {record.status for record in self.tasks.values()}
        index = {
            "format_version": FORMAT_VERSION,
            "status": next((s for s in ("running", "incomplete") if s in statuses), "complete"),
            "command": self.command,
            "packages": self._packages,
            "tasks": {k: record.model_dump(exclude_unset=True) for k, record in self.tasks.items()},
        }
        write_json(self.path / INDEX, index)


def _is_a_result(record: TaskRecord) -> bool:
    """A stage that has been saved counts even while its follow-up has not finished."""
    return record.status == "complete" or bool(record.metrics)


def _with_their_stages(
    displaced: Sequence[TaskRecord], records: Iterable[TaskRecord]
) -> list[TaskRecord]:
    """Adds the stages that they read or that read them, any train split, and their controls."""
    tasks, benchmarks = ({getattr(r, key) for r in displaced} for key in ("task", "benchmark"))
    near = [r for r in records if r.benchmark in benchmarks and _is_a_result(r)]
    scored = [
        record
        for record in near
        if any(record is other for other in displaced)
        or tasks & {stage.task for stage in record.earlier_stages}
        or record.caption_task in tasks
        or any(other.control_of == record.label for other in displaced)
    ]
    labels = {record.label for record in scored}
    return [
        r for r in near if r.label in labels or (r.preparatory and r.control_of in (None, *labels))
    ]


def _our_path(path: Path, mark: str) -> Path:
    """A file of the user's own keeps its name, and ours then gets a number."""

    def is_free(candidate: Path) -> bool:
        with suppress(OSError), candidate.open("rb") as file:
            return mark.encode() in file.read(1000)
        return not candidate.exists()

    numbered = (path.with_stem(f"{path.stem}_{number}") for number in count(2))
    return next(filter(is_free, chain([path], numbered)))


def report_path(folder: Path) -> Path:
    return _our_path(folder / REPORT, "<title>tellback: ")


def config_path(folder: Path) -> Path:
    return _our_path(folder / CONFIG, CONFIG_HEADING)


def withdraw_report(folder: Path) -> None:
    report_path(folder).unlink(missing_ok=True)


def _read_index(path: Path) -> dict[str, TaskRecord]:
    recovery = (
        "If this is a run folder, delete that file and run the same command again; the replies "
        "in the folder replies/ will be reused."
    )
    try:
        index = read_json(path)
    except InputError:
        raise InputError(f"{path}: is damaged, and is not valid JSON. {recovery}") from None
    version = index.get("format_version") if isinstance(index, dict) else None
    if not isinstance(version, int) or not isinstance(index.get("tasks"), dict):
        raise InputError(f"{path}: is damaged, or was not written by tellback. {recovery}")
    if version > FORMAT_VERSION:
        raise InputError(f"{path}: has format {version}, from a later release. Upgrade tellback.")
    try:
        stored = index["tasks"].items()
        return {
            label: migration.task_record(fields, label, path.parent) for label, fields in stored
        }
    except ValidationError as error:
        raise InputError(f"{path}: is damaged ({error.errors()[0]['msg']}). {recovery}") from None


@cache
def package_versions() -> dict[str, str]:
    versions = {}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions


def _subfolders(path: Path) -> list[Path]:
    """Those without a step, such as a base model's, come first."""
    folders = (index.parent for index in path.glob(f"*/{INDEX}"))
    return sorted(
        folders, key=lambda folder: (step_in(folder.name) is not None, natural(folder.name))
    )


def _records_in(folder: Path) -> list[TaskRecord]:
    with suppress(InputError):  # whatever opens the folder will say what is wrong with it
        return [record for record in RunFolder(folder).tasks.values() if not record.control_of]
    return []


def sweep_members(path: Path) -> dict[str, list[TaskRecord]]:
    """The checkpoints that a sweep, or a training run, has put in this folder."""

    def belongs(record: TaskRecord, name: str) -> bool:
        is_live = record.model is not None and record.model.backend == IN_MEMORY
        return (
            bool(record.name or (is_live and record.tested_model == name))
            and not record.scored_from
        )

    found = {folder.name: _records_in(folder) for folder in _subfolders(path)}
    return {
        n: records for n, records in found.items() if any(belongs(record, n) for record in records)
    }


def _holds_a_run(path: Path) -> bool:
    """An audit may leave an index that has only a control."""
    with suppress(InputError):
        if records := RunFolder(path).tasks.values():
            return not all(record.control_of for record in records)
    return (path / INDEX).exists()


def is_sweep_folder(path: Path) -> bool:
    return not _holds_a_run(path) and bool(sweep_members(path))


def run_folders(path: Path) -> list[Path]:
    """A run folder stands for itself, and also for a sweep that was added to it later."""
    if not _holds_a_run(path):
        return _subfolders(path)
    added = sweep_members(path)
    repeated = _results(record for records in added.values() for record in records)
    is_repeated = bool(added) and _results(_records_in(path)) <= repeated
    return [path] * (not is_repeated) + [path / name for name in added]


def _results(records: Iterable[TaskRecord]) -> set[tuple[str, str | None, str | None]]:
    complete = (record for record in records if record.status == "complete")
    return {(r.task, r.model.identity if r.model else None, r.provenance.replies) for r in complete}
