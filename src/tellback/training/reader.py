"""One reader, held between calls, with no run folder."""

import sys
from collections.abc import Mapping, Sequence
from contextlib import closing

from more_itertools import flatten

from tellback.models.checks import check_spec, settings_for
from tellback.models.generation import Decoding
from tellback.models.prompt import Request
from tellback.models.reply import Batch
from tellback.models.spec import ModelSpec
from tellback.training.batching import Batcher
from tellback.utils.errors import InputError, RunError, TellbackError
from tellback.utils.secrets import redact
from tellback.workers.job import Job
from tellback.workers.local import LocalWorker

_SEED = 1234  # of a sampled reader, as in `tellback run`
Requests = Mapping[str, Request]  # by a key that is equal for equal prompts


class Reader:
    def __init__(self, spec: ModelSpec, decoding: Decoding) -> None:
        check_spec(spec, shows_images=False)
        self.spec, self._settings = spec, settings_for(spec, decoding, shows_images=False)
        self._worker: LocalWorker | None = None
        self._is_closed, self._weights = False, 0
        self.ask = Batcher(self._answer)

    def close(self) -> None:
        """Waits for the batch that is under way."""
        with self.ask.turn:
            self._is_closed = True
            self._release()
            self.spec = ModelSpec(self.spec.name)  # without a model that was passed in memory

    def _release(self) -> None:
        if self._worker is not None:
            self._worker.release()
            self._worker = None

    def _answer(self, calls: Sequence[Requests]) -> list[Batch]:
        if self._is_closed:
            raise InputError("This CaptionScorer has been closed. Make a new one.")
        requests, answers = dict(flatten(own.items() for own in calls)), Batch()
        is_training = self._follow_training()
        self._worker = self._worker or LocalWorker(None if self.spec.device else _own_gpu())
        try:
            with closing(
                self._worker.answer(Job(self.spec, requests, self._settings, _SEED))
            ) as batches:
                for batch in batches:
                    answers |= batch
        except TellbackError:
            raise
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"
            raise RunError(redact(f"The reader {self.spec.name} failed ({cause}).")) from error
        finally:
            if is_training:
                self._release()  # which puts it back into training mode
        return [answers] * len(calls)

    def _follow_training(self) -> bool:
        """Whether the reader is a network in training mode. One whose weights have changed is
        loaded anew, since the packed path may hold a copy of them."""
        if (network := self.spec.network) is None:
            return False
        weights = sum(own._version for own in network.parameters() if not own.is_inference())
        if weights != self._weights or network.training:
            self._release()
        self._weights = weights
        return bool(network.training)


def _own_gpu() -> str | None:
    """A trainer has chosen one for each rank."""
    torch = sys.modules.get("torch")
    return f"cuda:{torch.cuda.current_device()}" if torch and torch.cuda.is_initialized() else None
