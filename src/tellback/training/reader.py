"""Keeps one reader model loaded between calls, and batches the calls of several threads."""

import sys
import threading
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import nullcontext
from dataclasses import replace
from typing import NamedTuple

from more_itertools import flatten, iter_except, map_reduce

from tellback.models.backends.registry import backend_of
from tellback.models.checkpoint.trainer_isolation import hide_deepspeed
from tellback.models.checks import check_spec
from tellback.models.reply import Failure
from tellback.models.spec import ModelSpec
from tellback.results.scored import Scored
from tellback.runner.ask import FailedRequestsError, ask
from tellback.runner.cache import ReplyCache
from tellback.runner.handle import ModelHandle
from tellback.stage import Stage
from tellback.tasks.documents import Doc, Documents
from tellback.utils.errors import InputError, RunError
from tellback.workers.local import LocalWorker


class _Call(NamedTuple):
    stage: Stage
    docs: list[Doc]
    result: "Future[Scored]"


class Reader:
    """A thread-safe reader model. The caller that finds it idle sends the requests of all waiting
    callers, so it needs no background thread, and a lone caller is never delayed."""

    def __init__(self, spec: ModelSpec, stage: Stage, filter_name: str | None) -> None:
        """Validates the judge model and its settings. The model is loaded at the first call."""
        check_spec(spec, shows_images=False)
        self._model = ModelHandle(spec, LocalWorker(), progress=None)
        self._model.get_settings(stage)  # raises now for an invalid setting
        # A model in memory may be one that the trainer has sharded, and then needs its setting.
        is_loaded_here = not (spec.in_memory or backend_of(spec).is_server)
        self._isolate_from_trainer = hide_deepspeed if is_loaded_here else nullcontext
        self._filter = filter_name
        self._lock, self._waiting = threading.Lock(), deque[_Call]()
        self._is_closed, self._has_device, self._weights_version = False, False, 0

    def close(self) -> None:
        """Waits for the batch in progress, and then frees the model."""
        with self._lock:
            self._is_closed = True
            self._model.worker.release()
            self._model.spec = ModelSpec(self._model.spec.name)  # without a model in memory

    def ask(self, stage: Stage, docs: list[Doc]) -> Scored:
        """Has the judge model answer these documents, and returns the scored replies. The result
        may hold other callers' documents too, so ids must be unique across calls."""
        self._waiting.append(_Call(stage, docs, result := Future[Scored]()))
        with self._lock:
            if not result.done():
                calls = list(iter_except(self._waiting.popleft, IndexError))
                try:
                    for same_stage in map_reduce(calls, lambda call: call.stage).values():
                        self._resolve_calls(same_stage, ReplyCache(None))
                finally:  # after Ctrl-C, the others must not wait for ever
                    for other in (call.result for call in calls if not call.result.done()):
                        other.set_exception(RunError("Scoring was interrupted in another thread."))
        return result.result()

    def _resolve_calls(self, calls: Sequence[_Call], cache: ReplyCache) -> None:
        """Runs the calls as one batch, and sets each call's result or exception. One call's fault,
        such as a caption that is too long, does not fail the others."""
        try:
            scored = self._run_batch(
                calls[0].stage, list(flatten(call.docs for call in calls)), cache
            )
        except FailedRequestsError as error:
            for _, docs, result in calls:
                if doc := next((doc for doc in docs if doc["id"] in error.failures), None):
                    result.set_exception(_build_failure_error(doc, error.failures[doc["id"]]))
            if others := [call for call in calls if not call.result.done()]:
                self._resolve_calls(others, cache)
        except Exception as error:
            for call in calls:
                if isinstance(error, InputError) and len(calls) > 1:
                    self._resolve_calls([call], cache)
                else:
                    call.result.set_exception(error)
        else:
            for call in calls:
                call.result.set_result(scored)

    def _run_batch(self, stage: Stage, docs: list[Doc], cache: ReplyCache) -> Scored:
        """Generates and scores the replies for one batch, on the trainer's GPU by default."""
        if self._is_closed:
            raise InputError("This CaptionScorer has been closed. Make a new one.")
        if not self._has_device:
            device = None if self._model.spec.device else _find_trainer_gpu()
            self._model.worker, self._has_device = LocalWorker(device), True
        is_training = self._sync_with_training()
        try:
            with self._isolate_from_trainer():
                scored = ask(replace(stage, documents=Documents(docs)), self._model, cache)
        finally:
            if is_training:
                self._model.worker.release()  # which puts it back into training mode
        scored.marked(self._filter)  # once, and not in each caller's thread
        return scored

    def _sync_with_training(self) -> bool:
        """Releases an in-memory reader whose weights have changed, since the packed path may hold a
        copy of them. Returns whether the reader is in training mode."""
        if (network := self._model.spec.network) is None:
            return False
        version = sum(p._version for p in network.parameters() if not p.is_inference())
        if version != self._weights_version or network.training:
            self._model.worker.release()
        self._weights_version = version
        return bool(network.training)


def _find_trainer_gpu() -> str | None:
    """Returns the GPU that the trainer chose for this rank, if there is one."""
    torch = sys.modules.get("torch")
    return f"cuda:{torch.cuda.current_device()}" if torch and torch.cuda.is_initialized() else None


def _build_failure_error(doc: Doc, failure: Failure) -> RunError:
    """Returns the error for a caption on which a request to the judge model failed."""
    advice = f" {failure.advice}" if failure.status else ""
    return RunError(
        f"The reader failed on captions[{doc['cluster']}] ({failure.reason}), so this call has no "
        f"scores.{advice}"
    )
