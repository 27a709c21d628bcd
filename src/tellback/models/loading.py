"""Load a model through the harness, choose its engine, and hold one model at a time."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from tellback.models.backends.registry import backend_of
from tellback.models.engine import Engine, free_device_memory
from tellback.models.spec import ModelSpec
from tellback.utils.errors import InputError, RunError, TellbackError
from tellback.utils.secrets import redact

# What the harness says of every vision model, and of every model in memory.
_FALSE_ALARMS = (
    "HF model type is neither marked as CausalLM",
    "`pretrained` model kwarg is not of type",
    "Passed an already-initialized model",
)


class ModelSlot:
    """Loads a model when it is first needed, after releasing the one before it."""

    def __init__(self) -> None:
        self._engine: Engine | None = None
        self._held: str | None = None
        self._while_held = ExitStack()

    def engine(self, spec: ModelSpec) -> Engine:
        if self._engine is None or self._held != spec.identity:
            self.release()
            if spec.network is not None:
                self._while_held.enter_context(_restore_training_modes(spec.network))
            with checked_loading(spec):
                backend = backend_of(spec)
                is_loaded = spec.in_memory and spec.network is None
                lm = spec.backend if is_loaded else backend.load(spec)
            self._engine, self._held = backend.create_engine(spec, lm), spec.identity
        return self._engine

    def release(self) -> None:
        self._while_held.close()
        if self._engine is not None:
            self._engine.release()
            self._engine = self._held = None
            free_device_memory()


@contextmanager
def _restore_training_modes(network: Any) -> Iterator[None]:
    """Puts each module back in its training or evaluation mode on exit. The harness switches a
    caller's model to evaluation mode, which would turn dropout off for the rest of its training."""
    modes = [(module, module.training) for module in network.modules()]
    try:
        yield
    finally:
        for module, training in modes:
            module.training = training


@contextmanager
def checked_loading(spec: ModelSpec) -> Iterator[None]:
    """Explains any failure to load the model, and refuses files that change while they load."""

    def is_worth_saying(record: logging.LogRecord) -> bool:
        return not record.getMessage().startswith(_FALSE_ALARMS)

    harness_logger = logging.getLogger("lm_eval.models.huggingface")
    harness_logger.addFilter(is_worth_saying)
    try:
        _check_files_unchanged(spec)
        yield
        _check_files_unchanged(spec)
    except TellbackError:
        raise
    except Exception as error:
        mistaken = isinstance(
            error, TypeError | ValueError | ImportError | OSError | AssertionError
        )
        words = redact(str(error)).strip()[:400]
        raise (InputError if mistaken else RunError)(
            f"Could not load {spec.name} ({type(error).__name__}: {words}). "
            f"Check --{spec.role} and {spec.flag}."
        ) from error
    finally:
        harness_logger.removeFilter(is_worth_saying)


def _check_files_unchanged(spec: ModelSpec) -> None:
    if spec.has_files:
        backend_of(spec).open_checkpoint(spec).check_unchanged()
