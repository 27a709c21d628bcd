"""The worker on this machine. It keeps a model in this process, but vLLM in child processes."""

import logging
from collections.abc import Generator
from contextlib import closing
from dataclasses import replace

from tellback.models.backends.vllm_sharing import runs_on_vllm
from tellback.models.reply import Batch
from tellback.workers.engine_pool import EnginePool
from tellback.workers.in_process import InProcessWorker
from tellback.workers.job import Job, Worker

logger = logging.getLogger(__name__)


class LocalWorker:
    def __init__(self, device: str | None = None) -> None:
        """Sets up an in-process worker and a pool of vLLM engines, with no model loaded."""
        self._device = device
        self._in_process, self._engines = InProcessWorker(), EnginePool()
        self._identity: str | None = None  # of the last job's model

    def release(self) -> None:
        """Frees the model in this process, and shuts down all vLLM engines."""
        self._identity = None
        self._in_process.release()
        self._engines.release()

    def answer(self, job: Job) -> Generator[Batch, None, None]:
        """Yields a job's replies from vLLM or this process, and prepares for the next model."""
        job = replace(job, spec=job.spec.on_device(self._device))
        if self._identity != job.spec.identity:
            self._in_process.release()
            logger.info("Loading %s", job.spec.name)
            self._identity = job.spec.identity
        worker: Worker
        if runs_on_vllm(job.spec):
            worker = self._engines.load(job)
        else:
            self._engines.make_room(job)
            worker = self._in_process
        with closing(worker.answer(job)) as batches:
            yield next(batches)  # the model is ready
            if next_model := job.outlook.next_model:
                self._engines.prepare(next_model.on_device(self._device))
            yield from batches
