"""Loads a model through its backend, and holds one model in memory at a time."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from tellback.models.backends.registry import backend_of
from tellback.models.engine import Engine, free_device_memory
from tellback.models.spec import ModelSpec
from tellback.utils.errors import InputError, RunError, TellbackError
from tellback.utils.secrets import redact

# The harness logs these for every vision model, and for every model in memory.
_SPURIOUS_WARNINGS = (
    "HF model type is neither marked as CausalLM",
    "`pretrained` model kwarg is not of type",
    "Passed an already-initialized model",
)


class ModelSlot:
    """Loads a model when it is first needed, after releasing the previous model."""

    def __init__(self) -> None:
        self._engine: Engine | None = None
        self._loaded_identity: str | None = None
        self._cleanup, self._holds_weights = ExitStack(), False

    def engine(self, spec: ModelSpec) -> Engine:
        """Returns the engine for a spec, and loads the model unless it is already loaded."""
        if self._engine is None or self._loaded_identity != spec.identity:
            self.release()
            if spec.network is not None:
                self._cleanup.enter_context(_restore_training_modes(spec.network))
            with guard_loading(spec):
                backend = backend_of(spec)
                is_loaded = spec.in_memory and spec.network is None
                lm = spec.backend if is_loaded else backend.load(spec)
            self._engine, self._loaded_identity = backend.create_engine(spec, lm), spec.identity
            self._holds_weights = backend.is_local or not (is_loaded or backend.is_server)
        return self._engine

    def release(self) -> None:
        """Frees the loaded model, and restores the training mode of a caller's model."""
        self._cleanup.close()
        if self._engine is not None:
            self._engine.release()
            self._engine = self._loaded_identity = None
            if self._holds_weights:  # collecting garbage is slow beside a large set
                free_device_memory()


@contextmanager
def _restore_training_modes(network: Any) -> Iterator[None]:
    """Restores each module's training or evaluation mode on exit. The harness switches a caller's
    model to evaluation mode, which would disable dropout for the rest of its training."""
    modes = [(module, module.training) for module in network.modules()]
    try:
        yield
    finally:
        for module, training in modes:
            module.training = training


@contextmanager
def guard_loading(spec: ModelSpec) -> Iterator[None]:
    """Wraps the loading of a model: converts failures to errors for the user, and raises if the
    checkpoint's files change meanwhile."""

    def is_real_warning(record: logging.LogRecord) -> bool:
        """Returns False for the harness's known spurious warnings, to filter them from the log."""
        return not record.getMessage().startswith(_SPURIOUS_WARNINGS)

    harness_logger = logging.getLogger("lm_eval.models.huggingface")
    harness_logger.addFilter(is_real_warning)
    try:
        _check_files_unchanged(spec)
        yield
        _check_files_unchanged(spec)
    except TellbackError:
        raise
    except Exception as error:
        is_input_error = isinstance(
            error, TypeError | ValueError | ImportError | OSError | AssertionError
        )
        message = redact(str(error)).strip()[:400]
        raise (InputError if is_input_error else RunError)(
            f"Could not load {spec.name} ({type(error).__name__}: {message}). "
            f"Check --{spec.role} and {spec.flag}."
        ) from error
    finally:
        harness_logger.removeFilter(is_real_warning)


def _check_files_unchanged(spec: ModelSpec) -> None:
    """Raises if the checkpoint's files have changed since the run began."""
    if spec.has_files:
        backend_of(spec).open_checkpoint(spec).check_unchanged()
