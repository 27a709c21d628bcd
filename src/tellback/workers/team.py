"""Several workers that share out one job."""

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

_MOST_IMAGES = 512  # in a share, where they travel as pixels
_TRIES = 3
_MIN_GROUPS, _AUTO_BATCH_GROUPS, _VLLM_GROUPS = 8, 64, 256  # in one shard


class WorkerLostError(RunError):
    """A worker died and has been replaced, so its share can be tried again."""


def small_shares(job: Job, workers: int) -> Iterator[Job]:
    """Makes many shares, so that a fast worker takes more of them and little waits in memory."""
    groups, worthwhile = job.groups(), _choose_groups_per_shard(job.spec)
    images = max(1, *(len(request.images) for request in job.requests.values()))
    size = min(worthwhile, _MOST_IMAGES // images, len(groups) // (2 * workers))
    for share in _jobs(job, chunked(groups, max(1, size))):
        yield replace(share, requests=_with_shared_images(share.requests))


def _choose_groups_per_shard(spec: ModelSpec) -> int:
    """Returns how many captions or images are worth sending to a worker at once."""
    if runs_on_vllm(spec):
        return _VLLM_GROUPS
    batch_size = str(spec.batch_size)
    return max(_MIN_GROUPS, 2 * int(batch_size)) if batch_size.isdigit() else _AUTO_BATCH_GROUPS


def one_share_each(job: Job, workers: int) -> Iterator[Job]:
    """An engine that schedules its own work would run dry between two shares."""
    return _jobs(job, distribute(workers, job.groups()))


def _jobs(job: Job, parts: Iterable[Iterable[dict[str, Request]]]) -> Iterator[Job]:
    for part in parts:
        if requests := {key: request for group in part for key, request in group.items()}:
            seed_keys = {key: job.seed_keys[key] for key in requests.keys() & job.seed_keys.keys()}
            yield replace(job, requests=requests, seed_keys=seed_keys)


class Team:
    """Workers take shares of whole groups as they come free. Only this process stores replies."""

    def __init__(
        self, workers: Sequence[Worker], divide: Callable[[Job, int], Iterator[Job]] = small_shares
    ) -> None:
        self._workers, self._divide = workers, divide
        self._threads: list[threading.Thread] = []

    def release(self) -> None:
        for worker in self._workers:
            worker.release()

    def wait(self, seconds: float | None = None) -> bool:
        """Waits for the shares that an interrupted job has left. Returns whether all have ended."""
        for thread in self._threads:
            thread.join(seconds)
        return not any(thread.is_alive() for thread in self._threads)

    def answer(self, job: Job) -> Generator[Batch, None, None]:
        if job.spec.in_memory or "tp_plan" in job.spec.args:
            raise InputError(
                "Each worker loads its own copy of the model, so it cannot be a model in memory "
                "or use tp_plan. Name it with pretrained=NAME."
            )
        self.wait()
        shares = deque(self._divide(job, len(self._workers)))
        arrived: queue.SimpleQueue[Batch | BaseException | None] = queue.SimpleQueue()

        def work(worker: Worker, share: Job | None) -> None:
            try:
                while share is not None:
                    for batch in _persistently(worker, share):
                        arrived.put(batch)
                    share = next(iter_except(shares.popleft, IndexError), None)
                arrived.put(None)
            except BaseException as error:
                arrived.put(error)

        first = zip(self._workers, iter_except(shares.popleft, IndexError), strict=False)
        self._threads = [threading.Thread(target=work, args=pair, daemon=True) for pair in first]
        for thread in self._threads:
            thread.start()
        try:
            for _ in self._threads:
                while (batch := arrived.get()) is not None:
                    if isinstance(batch, BaseException):
                        raise batch
                    yield batch
        finally:
            shares.clear()


def _with_shared_images(requests: dict[str, Request]) -> dict[str, Request]:
    """Uses one object for each image, so that its pixels travel once."""
    images = {image.source: image for request in requests.values() for image in request.images}
    return {k: replace(r, images=[images[i.source] for i in r.images]) for k, r in requests.items()}


def _persistently(worker: Worker, share: Job) -> Iterator[Batch]:
    """A Ray worker answers a share whole or not at all, so another try repeats no reply."""
    lost = retry_if_exception_type(WorkerLostError)
    for attempt in Retrying(retry=lost, stop=stop_after_attempt(_TRIES), reraise=True):
        with attempt:
            yield from worker.answer(share)
