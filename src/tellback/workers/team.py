"""Several workers that share out one job."""

import queue
import threading
from collections.abc import Iterator, Sequence
from dataclasses import replace

from more_itertools import chunked
from tenacity import Retrying, retry_if_exception_type, stop_after_attempt

from tellback.models.prompt import Request
from tellback.models.reply import Batch
from tellback.utils.errors import InputError, RunError
from tellback.workers.job import Job, Worker

_LEAST_SHARE = 8
_TRIES = 3


class WorkerLostError(RunError):
    """A worker died and has been replaced, so its share can be tried again."""


class Team:
    """Workers take shares of whole groups as they come free. Only this process stores replies."""

    def __init__(self, workers: Sequence[Worker]) -> None:
        self._workers = workers

    def release(self) -> None:
        for worker in self._workers:
            worker.release()

    def answer(self, job: Job) -> Iterator[Batch]:
        if job.spec.in_memory or "tp_plan" in job.spec.args:
            raise InputError("Each worker loads its own model. Name one, and leave out tp_plan.")
        shares: queue.SimpleQueue[Job] = queue.SimpleQueue()
        for share in self._shares(job):
            shares.put(share)
        arrived: queue.SimpleQueue[Batch | BaseException | None] = queue.SimpleQueue()
        stop = threading.Event()

        def work(worker: Worker) -> None:
            try:
                while not stop.is_set():
                    for batch in _persistently(worker, shares.get_nowait()):
                        arrived.put(batch)
            except queue.Empty:
                arrived.put(None)
            except BaseException as error:
                arrived.put(error)

        for worker in self._workers:
            threading.Thread(target=work, args=[worker], daemon=True).start()
        try:
            for _ in self._workers:
                while (batch := arrived.get()) is not None:
                    if isinstance(batch, BaseException):
                        raise batch
                    yield batch
        finally:
            stop.set()

    def _shares(self, job: Job) -> Iterator[Job]:
        groups, named = job.groups(), str(job.spec.batch_size or 1)
        worthwhile = max(_LEAST_SHARE, 2 * int(named) if named.isdigit() else 64)
        size = max(1, min(worthwhile, len(groups) // (2 * len(self._workers))))
        for part in chunked(groups, size):
            requests = {key: request for group in part for key, request in group.items()}
            yield replace(job, requests=_with_shared_images(requests))


def _with_shared_images(requests: dict[str, Request]) -> dict[str, Request]:
    """One object for each image, so that its pixels travel once."""
    images = {image.source: image for request in requests.values() for image in request.images}
    return {k: replace(r, images=[images[i.source] for i in r.images]) for k, r in requests.items()}


def _persistently(worker: Worker, share: Job) -> Iterator[Batch]:
    """A remote worker batch a share whole or not at all, so another try repeats no reply."""
    lost = retry_if_exception_type(WorkerLostError)
    for attempt in Retrying(retry=lost, stop=stop_after_attempt(_TRIES), reraise=True):
        with attempt:
            yield from worker.answer(share)
