"""One reader, held between calls. Calls from several threads are asked together."""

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
from tellback.models.checkpoint.trainer_isolation import deepspeed_hidden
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
    """The caller that finds the reader idle sends the requests of all waiting callers. So it needs
    no background thread, and a lone caller is never delayed."""

    def __init__(self, spec: ModelSpec, stage: Stage, filter_name: str | None) -> None:
        check_spec(spec, shows_images=False)
        self._model = ModelHandle(spec, LocalWorker(), progress=None)
        self._model.settings(stage)  # which refuses a faulty setting now
        # A model in memory may be one that the trainer has sharded, and then needs its setting.
        is_loaded_here = not (spec.in_memory or backend_of(spec).is_server)
        self._isolated = deepspeed_hidden if is_loaded_here else nullcontext
        self._filter = filter_name
        self._turn, self._waiting = threading.Lock(), deque[_Call]()
        self._is_closed, self._is_placed, self._weights = False, False, 0

    def close(self) -> None:
        """Waits for the batch that is under way."""
        with self._turn:
            self._is_closed = True
            self._model.worker.release()
            self._model.spec = ModelSpec(self._model.spec.name)  # without a model in memory

    def ask(self, stage: Stage, docs: list[Doc]) -> Scored:
        """The result may hold other callers' documents too, so ids must differ between calls."""
        self._waiting.append(_Call(stage, docs, result := Future[Scored]()))
        with self._turn:
            if not result.done():
                calls = list(iter_except(self._waiting.popleft, IndexError))
                try:
                    for alike in map_reduce(calls, lambda call: call.stage).values():
                        self._settle(alike, ReplyCache(None))
                finally:  # after Ctrl-C, the others must not wait for ever
                    for other in (call.result for call in calls if not call.result.done()):
                        other.set_exception(RunError("Scoring was interrupted in another thread."))
        return result.result()

    def _settle(self, calls: Sequence[_Call], cache: ReplyCache) -> None:
        """One caller's fault, such as a caption that is too long, must not fail the others."""
        try:
            scored = self._ask(calls[0].stage, list(flatten(call.docs for call in calls)), cache)
        except FailedRequestsError as error:
            for _, docs, result in calls:
                if doc := next((doc for doc in docs if doc["id"] in error.failures), None):
                    result.set_exception(_failure(doc, error.failures[doc["id"]]))
            if others := [call for call in calls if not call.result.done()]:
                self._settle(others, cache)
        except Exception as error:
            for call in calls:
                if isinstance(error, InputError) and len(calls) > 1:
                    self._settle([call], cache)
                else:
                    call.result.set_exception(error)
        else:
            for call in calls:
                call.result.set_result(scored)

    def _ask(self, stage: Stage, docs: list[Doc], cache: ReplyCache) -> Scored:
        if self._is_closed:
            raise InputError("This CaptionScorer has been closed. Make a new one.")
        if not self._is_placed:
            device = None if self._model.spec.device else _trainers_gpu()
            self._model.worker, self._is_placed = LocalWorker(device), True
        is_training = self._follow_training()
        try:
            with self._isolated():
                scored = ask(replace(stage, documents=Documents(docs)), self._model, cache)
        finally:
            if is_training:
                self._model.worker.release()  # which puts it back into training mode
        scored.marked(self._filter)  # once, and not in each caller's thread
        return scored

    def _follow_training(self) -> bool:
        """Whether the reader is a network in training mode. One whose weights have changed is
        loaded anew, since the packed path may hold a copy of them."""
        if (network := self._model.spec.network) is None:
            return False
        weights = sum(p._version for p in network.parameters() if not p.is_inference())
        if weights != self._weights or network.training:
            self._model.worker.release()
        self._weights = weights
        return bool(network.training)


def _trainers_gpu() -> str | None:
    """Returns the GPU that the trainer chose for this rank, if there is one."""
    torch = sys.modules.get("torch")
    return f"cuda:{torch.cuda.current_device()}" if torch and torch.cuda.is_initialized() else None


def _failure(doc: Doc, failure: Failure) -> RunError:
    advice = f" {failure.advice}" if failure.status else ""
    return RunError(
        f"The reader failed on captions[{doc['cluster']}] ({failure.reason}), so this call has no "
        f"scores.{advice}"
    )
