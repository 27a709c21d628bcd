"""Rebuilds some of the requests behind a folder's saved results, so that they can be sent again."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from more_itertools import flatten, map_reduce

from tellback.models.checks import resolve_settings
from tellback.models.keys import build_reply_keys
from tellback.models.prompt import Request
from tellback.models.reply import Reply
from tellback.models.settings import RequestSettings
from tellback.models.spec import ModelSpec
from tellback.results.folder import read_folder, read_sweep_members
from tellback.results.record import TaskRecord
from tellback.runner.cache import find_replies, get_cache_path
from tellback.tasks.benchmark import TaskRun
from tellback.tasks.documents import Doc
from tellback.tasks.registry import Registry
from tellback.utils.errors import InputError
from tellback.utils.files import digest

_DOCUMENTS_TO_CHOOSE_FROM = 64
_MOST_RESULTS = 4  # of one task that are opened, however many checkpoints a sweep has


@dataclass(frozen=True)
class StoredRequests:
    """Requests of one stage with their stored replies, both by key."""

    settings: RequestSettings
    seed: int
    requests: Mapping[str, Request]
    replies: Mapping[str, Reply]


@dataclass(frozen=True)
class SavedTask:
    """One task, as a model answered it with the same settings in one or more run folders."""

    name: str
    samples: list[StoredRequests]  # from a few of those folders
    files: set[Path]  # its files of replies in all of them


@dataclass(frozen=True)
class SavedResults:
    root: Path  # a run's folder or a sweep's
    registry: Registry

    @property
    def is_sweep(self) -> bool:
        return bool(read_sweep_members(self.root))

    def sample_tasks(self, spec: ModelSpec) -> Iterator[SavedTask]:
        """Yields each task that this model has answered, if its requests can still be made."""
        alike = map_reduce(
            self._find_records(spec),
            lambda record: digest(
                record.model_dump(include={"task", "seed", "asked_generation_kwargs"})
            ),
        )
        for records in alike.values():
            samples, names = [], set()
            for record in _spread(records):
                # A result that cannot be opened, or whose media have moved, gives no evidence.
                with suppress(InputError, OSError):
                    for name, sample in self._sample_result(record, spec):
                        samples.append(sample)
                        names.add(name)
            if samples:
                files = {
                    get_cache_path(record.folder, name) for record in records for name in names
                }
                yield SavedTask(records[0].task, samples, files)

    def _find_records(self, spec: ModelSpec) -> Iterator[TaskRecord]:
        for folder in [self.root, *(self.root / name for name in read_sweep_members(self.root))]:
            for record in read_folder(folder).tasks.values():
                is_its_own = record.model and record.model.identity == spec.identity
                if is_its_own and "samples" in record.files:
                    yield record

    def _sample_result(
        self, record: TaskRecord, spec: ModelSpec
    ) -> Iterator[tuple[str, StoredRequests]]:
        """Yields the name of each file of replies that has some of the result's requests."""
        if record.asked_generation_kwargs is None or record.seed is None:
            return
        run = TaskRun(record, self.registry.find(record.benchmark or record.task))
        task = run.definition
        decoding = task.decoding_of(record.asked_generation_kwargs.as_kwargs())
        decoding = decoding.with_changes(
            max_think_toks=record.asked_generation_kwargs.max_think_toks
        )
        settings = resolve_settings(spec, decoding, shows_images=task.shows_images)
        requests = list(flatten(map(task.requests, _sample_documents(run.scored.docs))))
        # A key matches only if the request has been rebuilt exactly.
        by_key = dict(
            zip(build_reply_keys(spec, settings, record.seed, requests), requests, strict=True)
        )
        for path in sorted(record.folder.glob("replies/*.jsonl")):
            if found := find_replies(path, by_key.keys()):
                replies = {key: found[key] for key in by_key if key in found}
                yield path.stem, StoredRequests(settings, record.seed, by_key, replies)


def _sample_documents(docs: Sequence[Doc]) -> Sequence[Doc]:
    return docs[:: max(1, len(docs) // _DOCUMENTS_TO_CHOOSE_FROM)]


def _spread(records: Sequence[TaskRecord]) -> list[TaskRecord]:
    """Returns the first, the last and a few between them."""
    steps = _MOST_RESULTS - 1
    indices = {round(step * (len(records) - 1) / steps) for step in range(_MOST_RESULTS)}
    return [records[index] for index in sorted(indices)]
