"""Workers on a Ray cluster. Images travel as pixels, so only checkpoints need a shared disk."""

import logging
import os
import pickle
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from tellback.models.reply import Batch
from tellback.utils.errors import InputError, RunError, TellbackError
from tellback.workers import gpus
from tellback.workers.job import Job, Worker
from tellback.workers.local import LocalWorker
from tellback.workers.remote import to_portable_error
from tellback.workers.team import Team, WorkerLostError

logger = logging.getLogger(__name__)

_SECONDS_TO_START, _SECONDS_TO_RELEASE = 300, 30


class _Actor:
    def __init__(self) -> None:
        """Creates the Ray actor's local worker, on a GPU if the actor was given one."""
        # Its GPUs are numbered from 0, whatever --device says.
        self._worker = LocalWorker("cuda" if os.environ.get(gpus.VISIBLE_DEVICES) else None)
        self._batches: Iterator[Batch] = iter(())

    def load(self, job: bytes) -> list[Batch] | TellbackError:
        """Starts a pickled job, and returns an empty batch once the model is loaded, or an
        error."""
        try:
            self._batches = self._worker.answer(pickle.loads(job))
            return [next(self._batches)]
        except Exception as error:
            return to_portable_error(error, "A worker")

    def answer(self) -> list[Batch] | TellbackError:
        """Finishes the job that `load` started, and returns its replies or its error."""
        try:
            return list(self._batches)
        except Exception as error:
            return to_portable_error(error, "A worker")

    def release(self) -> None:
        """Frees the actor's loaded model."""
        self._worker.release()

    def is_ready(self) -> bool:
        """Returns True, so that a caller can wait until Ray has started the actor."""
        return True


class _RayWorker:
    def __init__(self, ray: Any, actors: int) -> None:
        """Takes the `ray` module and the team's size. The actor starts with the first job."""
        self._ray, self._actors = ray, actors
        self._resources: dict[str, float] = {}
        self._actor: Any = None

    def answer(self, job: Job) -> Generator[Batch, None, None]:
        """Runs a job on a Ray actor with enough GPUs, and yields its batches of replies."""
        nodes = [node["Resources"] for node in self._ray.nodes() if node["Alive"]]
        wanted, current = (
            gpus.count_for_actor(job.spec, nodes, self._actors),
            self._resources.get("num_gpus", 0),
        )
        # An actor keeps its GPUs for life. In a race, a model that needs fewer can use it too.
        if wanted > current or (wanted < current and not job.outlook.keeps_engines):
            self.release()
        try:
            if self._actor is None:
                self._start_actor(nodes, wanted)
            yield from self._fetch_result(self._actor.load.remote(pickle.dumps(job)))
            yield from self._fetch_result(self._actor.answer.remote())
        except self._ray.exceptions.GetTimeoutError:
            self._ray.kill(self._actor)  # or the next job would wait for it for ever
            self._actor = None
            raise RunError(
                f"The cluster has no room for {self._resources}. Lower --workers."
            ) from None
        except self._ray.exceptions.RayError as error:
            self.release()
            logger.warning("A worker died; its shard is being done again.")
            raise WorkerLostError(
                f"Workers keep dying ({type(error).__name__}). The replies so far are kept."
            ) from None

    def _fetch_result(self, call: object) -> list[Batch]:
        """Waits for a call to the actor, and returns its batches or raises its error."""
        result: list[Batch] | TellbackError = self._ray.get(call)
        if isinstance(result, TellbackError):
            raise result
        return result

    def _start_actor(self, nodes: Sequence[Mapping[str, float]], gpu_count: int) -> None:
        cpu_count = min(8, sum(node.get("CPU", 0) for node in nodes) // self._actors)
        self._resources = {"num_cpus": cpu_count, "num_gpus": gpu_count}
        self._actor = self._ray.remote(_Actor).options(**self._resources).remote()
        self._ray.get(self._actor.is_ready.remote(), timeout=_SECONDS_TO_START)

    def release(self) -> None:
        """Frees the actor's model, and kills the actor."""
        if self._actor is not None:
            with suppress(self._ray.exceptions.RayError):  # so that its own children end first
                self._ray.get(self._actor.release.remote(), timeout=_SECONDS_TO_RELEASE)
            self._ray.kill(self._actor)
            self._actor = None


@contextmanager
def start_ray_team(address: str, workers: int) -> Iterator[Worker]:
    """Yields a worker that spreads each job over Ray actors. With the address `local`, a cluster is
    started on this machine for the length of the run."""
    if workers < 1:
        raise InputError(f"--workers is {workers}. Give 1 or more.")
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    try:
        import ray
    except ImportError:
        raise InputError(
            '--ray_address needs Ray. Install the extra: pip install ".[ray]".'
        ) from None
    owns_connection = not ray.is_initialized()
    try:
        if owns_connection:
            options = {"include_dashboard": False} if address == "local" else {}
            ray.init(address=address, log_to_driver=False, logging_level=logging.WARNING, **options)
    except (ConnectionError, ValueError) as error:
        raise RunError(f"No Ray cluster at {address} ({error}). Check --ray_address.") from None
    try:
        yield Team([_RayWorker(ray, workers) for _ in range(workers)])
    finally:
        if owns_connection:
            ray.shutdown()
