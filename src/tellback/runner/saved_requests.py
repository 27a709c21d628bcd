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
from tellback.tasks.registry import Registry
from tellback.utils.errors import InputError
from tellback.utils.files import digest

_SAMPLED_DOCUMENTS = 64
_MAX_RESULTS = 4  # opened for each task, however many checkpoints a sweep has


@dataclass(frozen=True)
class StoredRequests:
    """Requests of one stage with their cached replies, both by cache key."""

    settings: RequestSettings
    seed: int
    requests: Mapping[str, Request]
    replies: Mapping[str, Reply]


@dataclass(frozen=True)
class SavedTask:
    """A task that one model answered with the same settings in one or more run folders."""

    name: str
    samples: list[StoredRequests]  # from a few of those folders
    files: set[Path]  # the task's cache files in all of those folders


@dataclass(frozen=True)
class SavedResults:
    root: Path  # a run's folder or a sweep's
    registry: Registry

    @property
    def is_sweep(self) -> bool:
        """Whether the folder holds checkpoints' run folders."""
        return bool(read_sweep_members(self.root))

    def sample_tasks(self, spec: ModelSpec) -> Iterator[SavedTask]:
        """Yields each task that the model has answered, if the task's requests can be rebuilt."""
        shared_fields = {"task", "seed", "asked_generation_kwargs"}
        groups = map_reduce(
            self._find_records(spec), lambda each: digest(each.model_dump(include=shared_fields))
        )
        for records in groups.values():
            samples, stages = [], set()
            for record in _pick_evenly_spaced(records):
                # A result that cannot be opened, or whose media have moved, gives no evidence.
                with suppress(InputError, OSError):
                    for stage, sample in self._rebuild_requests(record, spec):
                        samples.append(sample)
                        stages.add(stage)
            if samples:
                files = {get_cache_path(each.folder, stage) for each in records for stage in stages}
                yield SavedTask(records[0].task, samples, files)

    def _find_records(self, spec: ModelSpec) -> Iterator[TaskRecord]:
        """Yields the model's saved records that have a samples file."""
        for folder in [self.root, *(self.root / name for name in read_sweep_members(self.root))]:
            for record in read_folder(folder).tasks.values():
                is_same_model = record.model and record.model.identity == spec.identity
                if is_same_model and "samples" in record.files:
                    yield record

    def _rebuild_requests(
        self, record: TaskRecord, spec: ModelSpec
    ) -> Iterator[tuple[str, StoredRequests]]:
        """Yields a sample of a record's requests, by the name of each cache file that has some."""
        asked = record.asked_generation_kwargs
        if asked is None or record.seed is None:
            return
        run = TaskRun(record, self.registry.find(record.benchmark or record.task))
        task = run.definition
        decoding = task.parse_decoding(asked.as_kwargs())
        decoding = decoding.with_changes(max_think_toks=asked.max_think_toks)
        settings = resolve_settings(spec, decoding, shows_images=task.shows_images)
        step = max(1, len(run.scored.docs) // _SAMPLED_DOCUMENTS)
        requests = list(flatten(map(task.build_requests, run.scored.docs[::step])))
        # A key matches only if the request has been rebuilt exactly.
        keys = build_reply_keys(spec, settings, record.seed, requests)
        by_key = dict(zip(keys, requests, strict=True))
        for path in sorted(record.folder.glob("replies/*.jsonl")):
            if cached := find_replies(path, by_key.keys()):
                replies = {key: cached[key] for key in by_key if key in cached}
                yield path.stem, StoredRequests(settings, record.seed, by_key, replies)


def _pick_evenly_spaced(records: Sequence[TaskRecord]) -> list[TaskRecord]:
    """Returns the first record, the last, and a few between them."""
    steps = _MAX_RESULTS - 1
    indices = {round(step * (len(records) - 1) / steps) for step in range(_MAX_RESULTS)}
    return [records[index] for index in sorted(indices)]
