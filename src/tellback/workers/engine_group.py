"""The vLLM engines that serve one model together: one, or `data_parallel_size` of them."""

from collections.abc import Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from tellback.models.backends.vllm_sharing import EngineFeatures
from tellback.models.checkpoint.sources import CheckpointChangedError
from tellback.models.reply import Batch
from tellback.models.spec import ModelSpec
from tellback.utils.errors import InputError
from tellback.workers import gpus
from tellback.workers.job import Job
from tellback.workers.team import Team, split_one_shard_per_worker
from tellback.workers.vllm_process import VllmProcess

_SECONDS_TO_CANCEL = 30


class EngineGroup:
    """The constructor spawns the processes, and `start` builds an engine in each."""

    def __init__(self, spec: ModelSpec, assigned_gpus: Sequence[Sequence[str] | None]) -> None:
        """Spawns one vLLM process for each set of GPUs, without loading the model yet."""
        self._processes = [VllmProcess(assigned) for assigned in assigned_gpus]
        self._team = Team(self._processes, split_one_shard_per_worker)
        self._identity: str | None = None  # of the checkpoint that is being served
        self.spec = spec  # of the first checkpoint, whose engine arguments all the others have
        self.gpu_shares = gpus.estimate_memory_shares(spec)
        self.features = EngineFeatures()
        self.weight_bytes = 0  # of all its engines
        self.is_asleep = False

    @property
    def is_alive(self) -> bool:
        return all(process.is_alive for process in self._processes)

    def start(self, spec: ModelSpec, features: EngineFeatures) -> None:
        """Starts a vLLM engine on the checkpoint in every process."""
        self.features = self._call_all("start", spec, features)
        self.weight_bytes = len(self._processes) * spec.count_weight_bytes()

    def switch(self, spec: ModelSpec) -> None:
        """Makes every engine serve this checkpoint, after waking the engines if they are asleep."""
        if self.is_asleep:
            self._call_all("wake_up")
            self.is_asleep = False
        if self._identity != spec.identity:
            self._identity = None
            self._call_all("switch", spec)
            self._identity = spec.identity

    def sleep(self) -> None:
        """Puts every vLLM engine to sleep, which moves its weights to main memory."""
        self._call_all("sleep")
        self.is_asleep = True

    def answer(self, job: Job) -> Generator[Batch, None, None]:
        """Yields replies from all engines. Shuts them down on any error but an InputError."""
        try:
            yield from self._team.answer(job)
        except (GeneratorExit, InputError):
            self._cancel()
            raise
        except BaseException:
            self.release()
            raise

    def release(self) -> None:
        """Ends all the vLLM processes, in parallel."""
        with ThreadPoolExecutor(len(self._processes)) as pool:
            list(pool.map(VllmProcess.release, self._processes))

    def _cancel(self) -> None:
        """Cancels the running job, and keeps the engines for the next checkpoint."""
        self._identity = None  # so that the next job resets the caches
        for process in self._processes:
            process.cancel()
        if not self._team.wait(_SECONDS_TO_CANCEL):
            self.release()

    def _call_all(self, method: str, *arguments: object) -> Any:
        """Calls a method of every engine's VllmSlot in parallel, and returns the first result. If a
        call fails, the engines are shut down, unless the checkpoint was at fault."""
        with ThreadPoolExecutor(len(self._processes)) as pool:
            calls = [pool.submit(process.call, method, *arguments) for process in self._processes]
            try:
                return [call.result() for call in calls][0]  # noqa: RUF015 (any of them may raise)
            except (InputError, CheckpointChangedError):
                raise
            except BaseException:
                self.release()
                raise
