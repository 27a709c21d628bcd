"""Splits a job into shards, which several workers answer in parallel."""

import queue
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import replace

from more_itertools import chunked, distribute, iter_except
from tenacity import Retrying, retry_if_exception_type, stop_after_attempt

from tellback.models.backends.vllm_sharing import runs_on_vllm
from tellback.models.prompt import Request
from tellback.models.reply import Batch
from tellback.models.spec import ModelSpec
from tellback.utils.errors import InputError, RunError
from tellback.workers.job import Job, Worker

_MAX_IMAGES = 512  # in a shard, where they travel as pixels
_TRIES = 3
_MIN_GROUPS, _AUTO_BATCH_GROUPS, _VLLM_GROUPS = 8, 64, 256  # in one shard


class WorkerLostError(RunError):
    """A worker died and has been replaced, so its shard can be retried."""


def split_into_small_shards(job: Job, workers: int) -> Iterator[Job]:
    """Splits a job into many shards, so that a fast worker takes more of them."""
    groups, max_groups = job.group_requests(), _choose_groups_per_shard(job.spec)
    images = max(1, *(len(request.images) for request in job.requests.values()))
    size = min(max_groups, _MAX_IMAGES // images, len(groups) // (2 * workers))
    for shard in _build_shards(job, chunked(groups, max(1, size))):
        yield replace(shard, requests=_deduplicate_images(shard.requests))


def _choose_groups_per_shard(spec: ModelSpec) -> int:
    """Returns how many captions or images are worth sending to a worker at once."""
    if runs_on_vllm(spec):
        return _VLLM_GROUPS
    batch_size = str(spec.batch_size)
    return max(_MIN_GROUPS, 2 * int(batch_size)) if batch_size.isdigit() else _AUTO_BATCH_GROUPS


def split_one_shard_per_worker(job: Job, workers: int) -> Iterator[Job]:
    """Splits a job into one shard for each worker. A vLLM engine would idle between shards."""
    return _build_shards(job, distribute(workers, job.group_requests()))


def _build_shards(job: Job, parts: Iterable[Iterable[dict[str, Request]]]) -> Iterator[Job]:
    """Yields a job for each non-empty part, which is a list of request groups."""
    for part in parts:
        if requests := {key: request for group in part for key, request in group.items()}:
            seed_keys = {key: job.seed_keys[key] for key in requests.keys() & job.seed_keys.keys()}
            yield replace(job, requests=requests, seed_keys=seed_keys)


class Team:
    """Workers take shards of whole groups as they become free. Only this process caches replies."""

    def __init__(
        self,
        workers: Sequence[Worker],
        split: Callable[[Job, int], Iterator[Job]] = split_into_small_shards,
    ) -> None:
        self._workers, self._split = workers, split
        self._threads: list[threading.Thread] = []

    def release(self) -> None:
        """Frees every worker's model."""
        for worker in self._workers:
            worker.release()

    def wait(self, seconds: float | None = None) -> bool:
        """Waits for the shards that an interrupted job has left. Returns whether all have ended."""
        for thread in self._threads:
            thread.join(seconds)
        return not any(thread.is_alive() for thread in self._threads)

    def answer(self, job: Job) -> Generator[Batch, None, None]:
        """Splits a job into shards, runs them on the workers in parallel, and yields replies."""
        if job.spec.in_memory or "tp_plan" in job.spec.args:
            raise InputError(
                "Each worker loads its own copy of the model, so it cannot be a model in memory "
                "or use tp_plan. Name it with pretrained=NAME."
            )
        self.wait()
        shards = deque(self._split(job, len(self._workers)))
        results: queue.SimpleQueue[Batch | BaseException | None] = queue.SimpleQueue()

        def work(worker: Worker, shard: Job | None) -> None:
            """Answers this shard and then further ones, and queues the batches and finally None."""
            try:
                while shard is not None:
                    for batch in _answer_with_retries(worker, shard):
                        results.put(batch)
                    shard = next(iter_except(shards.popleft, IndexError), None)
                results.put(None)
            except BaseException as error:
                results.put(error)

        first = zip(self._workers, iter_except(shards.popleft, IndexError), strict=False)
        self._threads = [threading.Thread(target=work, args=pair, daemon=True) for pair in first]
        for thread in self._threads:
            thread.start()
        try:
            for _ in self._threads:
                while (batch := results.get()) is not None:
                    if isinstance(batch, BaseException):
                        raise batch
                    yield batch
        finally:
            shards.clear()


def _deduplicate_images(requests: dict[str, Request]) -> dict[str, Request]:
    """Returns the requests with one object for each image, so that its pixels are pickled once."""
    images = {image.source: image for request in requests.values() for image in request.images}
    return {k: replace(r, images=[images[i.source] for i in r.images]) for k, r in requests.items()}


def _answer_with_retries(worker: Worker, shard: Job) -> Iterator[Batch]:
    """Answers a shard, and retries if the worker dies. A Ray worker returns a shard whole or not at
    all, so a retry repeats no reply."""
    lost = retry_if_exception_type(WorkerLostError)
    for attempt in Retrying(retry=lost, stop=stop_after_attempt(_TRIES), reraise=True):
        with attempt:
            yield from worker.answer(shard)
