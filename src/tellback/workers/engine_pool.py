"""Decides when vLLM engines are started, reused, put to sleep and shut down."""

import logging
from collections import Counter
from contextlib import suppress
from dataclasses import replace

from tellback.models.backends.vllm_sharing import EngineFeatures, get_engine_key
from tellback.models.checkpoint.sources import CheckpointChangedError
from tellback.models.spec import ModelSpec
from tellback.utils.errors import InputError, RunError, TellbackError
from tellback.utils.memory import available_memory
from tellback.workers import gpus
from tellback.workers.engine_group import EngineGroup
from tellback.workers.job import Job

logger = logging.getLogger(__name__)

_MAX_GPU_UTILIZATION = 0.95  # of all the engines that are awake on one GPU
_MEMORY_MARGIN = 2  # weights are put into main memory only if this many times their size is free


class EnginePool:
    def __init__(self) -> None:
        """Starts with no vLLM engines running."""
        self._running: dict[str, EngineGroup] = {}  # by engine key
        self._prepared: EngineGroup | None = None  # has done its imports, and waits for its turn
        self._may_keep_engines = True  # until one cannot start or wake up beside the others
        self._fallback_keys: set[str] = set()  # keys whose engines needed the fallback to start

    def load(self, job: Job) -> EngineGroup:
        """Returns engines that serve the job's checkpoint. Running ones are reused if possible."""
        spec = job.spec
        self.make_room(job)
        group = self._running.get(get_engine_key(spec))
        if group and group.is_alive and group.features.includes(job.features):
            try:
                group.switch(spec)
            except CheckpointChangedError:
                raise
            except RunError as error:
                logger.warning("Starting a new engine for %s, because %s", spec.name, error)
                if group.is_asleep:  # it could not wake up beside the other engines
                    self._may_keep_engines = False
                    self.make_room(job)
            else:
                return group
        self._shut_down(get_engine_key(spec))
        group = self._start_with_fallback(job)
        group.switch(spec)
        return group

    def make_room(self, job: Job) -> None:
        """Frees memory for the job's model by shutting down other models' vLLM engines. If they
        will be used again, only those whose memory is needed are put to sleep."""
        others = {k: group for k, group in self._running.items() if k != get_engine_key(job.spec)}
        if not (job.outlook.keeps_engines and self._may_keep_engines):
            for key in others:
                self._shut_down(key)
            return
        for key, group in others.items():
            if not group.is_asleep and self._blocks_loading(group, job.spec):
                self._suspend(key)

    def prepare(self, spec: ModelSpec) -> None:
        """Starts the processes of the next model, so that their imports overlap the present job."""
        if get_engine_key(spec) in self._running:
            return
        if self._prepared and get_engine_key(self._prepared.spec) != get_engine_key(spec):
            self._prepared.release()
            self._prepared = None
        with suppress(InputError):  # too few GPUs, which is reported when that model's turn comes
            self._prepared = self._take_processes(spec)

    def release(self) -> None:
        """Shuts down all running and prepared vLLM processes, and resets the pool."""
        for key in list(self._running):
            self._shut_down(key)
        if self._prepared is not None:
            self._prepared.release()
        self._prepared, self._may_keep_engines, self._fallback_keys = None, True, set()

    def _start_with_fallback(self, job: Job) -> EngineGroup:
        """Starts an engine with two extras: LoRA for the command's other checkpoints, and sleep
        mode in a race. If that fails, starts one without them and with the GPUs to itself, so that
        no checkpoint fails because of another."""
        spec, shared = job.spec, job.features.merge(job.outlook.features)
        needed = wanted = replace(shared, lora_rank=job.features.lora_rank)
        if get_engine_key(spec) not in self._fallback_keys:
            # Ray does not give the GPUs of a sleeping engine to another.
            on_ray = gpus.uses_ray_executor(spec)
            sleep_mode = job.outlook.keeps_engines and self._may_keep_engines and not on_ray
            wanted = replace(shared, sleep_mode=sleep_mode)
        try:
            return self._start(spec, wanted)
        except CheckpointChangedError:
            raise
        except TellbackError as error:
            if wanted == needed and not self._running:
                raise
            logger.warning("%s Trying again with an engine for %s alone.", error, spec.name)
        had_neighbours = bool(self._running)
        for key in list(self._running):
            self._shut_down(key)
        group = self._start(spec, needed)
        self._fallback_keys.add(get_engine_key(spec))
        if had_neighbours:
            self._may_keep_engines = False
        return group

    def _start(self, spec: ModelSpec, features: EngineFeatures) -> EngineGroup:
        """Starts and registers a model's vLLM engines, and shuts them down if that fails."""
        group = self._running[get_engine_key(spec)] = self._take_processes(spec)
        logger.info("Starting a vLLM engine for %s", spec.name)
        try:
            group.start(spec, features)
        except BaseException:
            self._shut_down(get_engine_key(spec))
            raise
        return group

    def _take_processes(self, spec: ModelSpec) -> EngineGroup:
        """Returns the processes that `prepare` spawned for this model, or else spawns new ones."""
        prepared = self._prepared
        if prepared and get_engine_key(prepared.spec) == get_engine_key(spec) and prepared.is_alive:
            self._prepared = None
            return prepared
        return EngineGroup(spec, gpus.assign_to_processes(spec))

    def _blocks_loading(self, group: EngineGroup, spec: ModelSpec) -> bool:
        """Returns whether the spec's model lacks memory while the engines of `group` are awake."""
        if not (wanted := gpus.estimate_memory_shares(spec)):
            is_loaded = get_engine_key(spec) in self._running
            return not is_loaded and spec.count_weight_bytes() * _MEMORY_MARGIN > available_memory()
        taken = Counter(wanted)
        for key, other in self._running.items():
            if key != get_engine_key(spec) and not other.is_asleep:
                taken.update(other.gpu_shares)
        return any(
            taken[gpu] > _MAX_GPU_UTILIZATION for gpu in wanted.keys() & group.gpu_shares.keys()
        )

    def _suspend(self, key: str) -> None:
        """Puts engines to sleep, or shuts them down without sleep mode or enough main memory."""
        group = self._running[key]
        if group.features.sleep_mode and group.weight_bytes * _MEMORY_MARGIN < available_memory():
            try:
                group.sleep()
            except TellbackError as error:
                logger.warning("Ending the engine of %s, because %s", group.spec.name, error)
            else:
                return
        self._shut_down(key)

    def _shut_down(self, key: str) -> None:
        """Ends the vLLM processes with this engine key, if any are running."""
        if group := self._running.pop(key, None):
            group.release()
