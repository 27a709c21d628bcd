"""Workers on a Ray cluster. Images travel as pixels, so no shared disk is needed."""

import logging
import os
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tellback.models.reply import Batch
from tellback.utils.errors import InputError, RunError, TellbackError
from tellback.workers.job import Job, Worker
from tellback.workers.local import LocalWorker
from tellback.workers.team import Team, WorkerLostError
from tellback.workers.torchrun import portable

logger = logging.getLogger(__name__)

_SECONDS_TO_START = 300


class _Actor:
    def __init__(self) -> None:
        self._worker = LocalWorker()

    def answer(self, job: bytes) -> list[Batch] | TellbackError:
        try:
            return list(self._worker.answer(pickle.loads(job)))
        except Exception as error:
            return portable(error, "A worker")

    def is_ready(self) -> bool:
        return True


class _RayWorker:
    def __init__(self, ray: Any, resources: dict[str, float]) -> None:
        self._ray, self._resources = ray, resources
        self._actor: Any = None
        self._identity = ""

    def answer(self, job: Job) -> Iterator[Batch]:
        if job.spec.identity != self._identity:
            self.release()  # ending the process is the surest way to free a GPU
        try:
            if self._actor is None:
                self._start(job)
            answered = self._ray.get(self._actor.answer.remote(pickle.dumps(job)))
        except self._ray.exceptions.GetTimeoutError:
            raise RunError(
                f"The cluster has no room for {self._resources}. Lower --workers."
            ) from None
        except self._ray.exceptions.RayError as error:
            self.release()
            logger.warning("A worker died; its share is being done again.")
            raise WorkerLostError(
                f"Workers keep dying ({type(error).__name__}). The replies so far are kept."
            ) from None
        if isinstance(answered, Exception):
            raise answered
        yield from answered

    def _start(self, job: Job) -> None:
        gpus = self._resources["num_gpus"] * job.spec.args.get("tensor_parallel_size", 1)
        needs = self._resources | {"num_gpus": 0 if job.spec.device == "cpu" else gpus}
        self._actor = self._ray.remote(_Actor).options(**needs).remote()
        self._identity = job.spec.identity
        self._ray.get(self._actor.is_ready.remote(), timeout=_SECONDS_TO_START)

    def release(self) -> None:
        if self._actor is not None:
            self._ray.kill(self._actor)
            self._actor = None


@contextmanager
def ray_team(address: str, workers: int) -> Iterator[Worker]:
    """`local` starts a cluster on this machine for the length of the run."""
    if workers < 1:
        raise InputError(f"--workers is {workers}. Give 1 or more.")
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    try:
        import ray
    except ImportError:
        raise InputError(
            '--ray_address needs Ray. Install the extra: pip install ".[ray]".'
        ) from None
    is_ours = not ray.is_initialized()
    try:
        if is_ours:
            own = {"include_dashboard": False} if address == "local" else {}
            ray.init(address=address, log_to_driver=False, logging_level=logging.WARNING, **own)
    except (ConnectionError, ValueError) as error:
        raise RunError(f"No Ray cluster at {address} ({error}). Check --ray_address.") from None
    try:
        totals = ray.cluster_resources()
        cpus = min(8, totals.get("CPU", 0) // workers)
        resources = {"num_cpus": cpus, "num_gpus": int(totals.get("GPU", 0) > 0)}
        yield Team([_RayWorker(ray, resources) for _ in range(workers)])
    finally:
        if is_ours:
            ray.shutdown()
