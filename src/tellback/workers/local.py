"""The worker on this machine. It keeps a model in this process, but vLLM in child processes."""

import logging
from collections.abc import Generator
from dataclasses import replace

from tellback.models.backends import abilities
from tellback.models.checks import kind_of
from tellback.models.reply import Batch
from tellback.workers.gpus import for_engines
from tellback.workers.in_process import InProcessWorker
from tellback.workers.job import Job, Worker
from tellback.workers.subprocess_worker import SubprocessWorker
from tellback.workers.team import Team, one_share_each

logger = logging.getLogger(__name__)


class LocalWorker:
    def __init__(self, device: str | None = None) -> None:
        self._device = device
        self._worker: Worker = InProcessWorker()
        self._held: str | None = None

    def release(self) -> None:
        self._held = None
        self._worker.release()

    def answer(self, job: Job) -> Generator[Batch, None, None]:
        spec = job.spec.on_device(self._device)
        if self._held != spec.identity:
            self.release()
            logger.info("Loading %s", spec.name)
            self._worker = InProcessWorker()
            if abilities(kind_of(spec)).uses_vllm and not spec.in_memory:
                self._worker = Team(list(map(SubprocessWorker, for_engines(spec))), one_share_each)
            self._held = spec.identity
        try:
            yield from self._worker.answer(replace(job, spec=spec))
        except BaseException:
            if isinstance(self._worker, Team):  # or its engines would go on with the whole stage
                self.release()
            raise
