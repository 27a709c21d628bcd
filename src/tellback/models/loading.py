"""Load a model through the harness, choose its engine, and hold one model at a time."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from tellback.models.backends import backend_of
from tellback.models.backends.local import HfBackend, TransformersBackend, VllmBackend
from tellback.models.backends.server import ChatServerBackend, ServerArguments, ServerBackend
from tellback.models.engine import BatchedEngine, Engine, free_device_memory
from tellback.models.settings import THINKING_ARGUMENTS
from tellback.models.spec import ModelSpec
from tellback.utils.errors import InputError, RunError, TellbackError
from tellback.utils.secrets import redact, revealed

# tellback acts on these itself, in the same way for every local back end.
_HANDLED = (
    *THINKING_ARGUMENTS,
    *("processor", "tokenizer", "peft", "lora_local_path", "ignore_weights", "subfolder"),
)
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
                lm = _harness_model(spec)
            self._engine, self._held = _engine(spec, lm), spec.identity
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
        with _unchanged(spec):
            yield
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


@contextmanager
def _unchanged(spec: ModelSpec) -> Iterator[None]:
    if spec.has_files:
        spec.checkpoint.check_unchanged()
    yield
    if spec.has_files:
        spec.checkpoint.check_unchanged()


def constructor_arguments(spec: ModelSpec) -> dict[str, Any]:
    """Returns the user's arguments for a local back end, without those that tellback acts on."""
    return {name: value for name, value in _arguments(spec).items() if name not in _HANDLED}


def _arguments(spec: ModelSpec) -> dict[str, Any]:
    return {k: v for k, v in revealed(spec.args).items() if k not in ("batch_size", "device")}


def _harness_model(spec: ModelSpec) -> Any:
    if spec.in_memory and spec.network is None:
        return spec.backend
    if isinstance(spec.backend_kind, HfBackend):
        from tellback.models.backends.hf_loading import load_hugging_face

        return load_hugging_face(spec, constructor_arguments(spec))
    args = _arguments(spec)
    args.pop("ignore_weights", None)
    return spec.backend_kind.create(spec, args)


def _engine(spec: ModelSpec, lm: Any) -> Engine:
    """Imports only the engine that is needed, since some take seconds to import."""
    match backend_of(lm):
        case ChatServerBackend() as backend:
            from tellback.models.backends.server_engine import ServedEngine
            from tellback.models.backends.server_requests import Server

            spec.server.dialect = backend.with_known_limits(spec.server.dialect, str(lm.model))
            return ServedEngine(lm, Server(lm, ServerArguments.of(spec), spec.server))
        case ServerBackend():
            from tellback.models.backends.harness_client_engine import HarnessClientEngine

            return HarnessClientEngine(
                lm, _batch_size(spec, lm), ServerArguments.of(spec), spec.server
            )
        case VllmBackend() if lm.data_parallel_size == 1:
            from tellback.models.backends.vllm_engine import VllmEngine

            return VllmEngine(lm)
        case HfBackend():
            return _hf_engine(spec, lm)
        case TransformersBackend():
            from tellback.models.backends.hf_engine import TransformersEngine

            return TransformersEngine(lm, _batch_size(spec, lm))
        case _:
            return BatchedEngine(lm, _batch_size(spec, lm))


def _hf_engine(spec: ModelSpec, lm: Any) -> Engine:
    from tellback.models.backends.hf_engine import UnpackedEngine
    from tellback.models.backends.hf_loading import RepairedHFLM
    from tellback.models.packed.engine import AutoBatch, PackedEngine

    if spec.stock or not isinstance(lm, RepairedHFLM):  # only what tellback loaded is packed
        return UnpackedEngine(lm, _batch_size(spec, lm))
    auto = None if str(spec.batch_size).isdigit() else AutoBatch(spec.args.get("max_batch_size"))
    return PackedEngine(lm, _batch_size(spec, lm), auto)


def _batch_size(spec: ModelSpec, lm: Any) -> int:
    size = str(spec.batch_size or getattr(lm, "batch_size", 1))
    if size.isdigit():
        return int(size)
    return lm.batch_size if isinstance(getattr(lm, "batch_size", None), int) else 32
