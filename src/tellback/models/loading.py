"""Load a model through the harness, and hold one at a time."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from tellback.models.backends import abilities
from tellback.models.batched import BatchedEngine, free_device_memory
from tellback.models.checks import kind_of, sees_images
from tellback.models.conditions import THINKING_ARGUMENTS
from tellback.models.engine import Engine
from tellback.models.spec import ModelSpec
from tellback.utils.errors import InputError, RunError, TellbackError
from tellback.utils.secrets import revealed

_ANY_NUMBER_OF_IMAGES = 999
_SERVED_DEFAULTS = {"num_concurrent": 8, "max_retries": 4, "max_images": _ANY_NUMBER_OF_IMAGES}
# tellback acts on these itself, in the same way for every local back end.
_HANDLED = (*THINKING_ARGUMENTS, "processor", "tokenizer", "peft", "lora_local_path")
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
            if abilities(spec.backend).is_network:
                self._while_held.enter_context(_modes_restored(spec.backend))
            scratch = Path(self._while_held.enter_context(TemporaryDirectory()))
            self._engine, self._held = _engine(spec, _loaded(spec, scratch)), spec.identity
        return self._engine

    def release(self) -> None:
        self._while_held.close()
        if self._engine is not None:
            self._engine.release()
            self._engine = self._held = None
            free_device_memory()


@contextmanager
def _modes_restored(network: Any) -> Iterator[None]:
    """The harness switches a caller's model to evaluation mode, which would end its dropout."""
    modes = [(module, module.training) for module in network.modules()]
    try:
        yield
    finally:
        for module, training in modes:
            module.training = training


def _engine(spec: ModelSpec, lm: Any) -> Engine:
    can = abilities(lm)
    if can.speaks_openai_chat:
        from tellback.models.served.engine import ServedEngine
        from tellback.models.served.server import Server, ServerArguments

        return ServedEngine(lm, Server(lm, ServerArguments.parse(spec.args), spec.server))
    if can.uses_vllm and lm.data_parallel_size == 1:
        from tellback.models.vllm_engine import VllmEngine

        return VllmEngine(lm)
    if can.is_plain_hf:
        from tellback.models.packed.engine import AutoBatch, PackedEngine
        from tellback.models.unpacked import UnpackedEngine

        if spec.stock or not can.can_pack:
            return UnpackedEngine(lm, _batch_size(spec, lm))
        auto = (
            None if str(spec.batch_size).isdigit() else AutoBatch(spec.args.get("max_batch_size"))
        )
        return PackedEngine(lm, _batch_size(spec, lm), auto)
    return BatchedEngine(lm, _batch_size(spec, lm))


def _loaded(spec: ModelSpec, scratch: Path) -> Any:
    def is_worth_saying(record: logging.LogRecord) -> bool:
        return not record.getMessage().startswith(_FALSE_ALARMS)

    harness_logger = logging.getLogger("lm_eval.models.huggingface")
    harness_logger.addFilter(is_worth_saying)
    try:
        return _harness_model(spec, scratch)
    except TellbackError:
        raise
    except Exception as error:
        mistaken = isinstance(
            error, TypeError | ValueError | ImportError | OSError | AssertionError
        )
        raise (InputError if mistaken else RunError)(
            f"Could not load {spec.name} ({type(error).__name__}: {str(error).strip()[:400]}). "
            f"Check --{spec.role} and --{spec.role}_args."
        ) from error
    finally:
        harness_logger.removeFilter(is_worth_saying)


def _harness_model(spec: ModelSpec, scratch: Path) -> Any:
    if abilities(spec.backend).is_harness_model:
        return spec.backend
    can = abilities(kind := kind_of(spec))
    args = {k: v for k, v in revealed(spec.args).items() if k not in ("batch_size", "device")}
    unhandled = {name: value for name, value in args.items() if name not in _HANDLED}
    if can.is_network or can.is_plain_hf:
        from tellback.models.huggingface import load_hugging_face

        return load_hugging_face(spec, unhandled, sees=sees_images(spec))
    if can.uses_vllm:
        from tellback.models.vllm_engine import load_vllm

        return load_vllm(kind, spec, unhandled, scratch)
    if can.is_served:
        if key := args.pop("api_key", None) or args.get("auth_token"):
            args.setdefault("header", {"Authorization": f"Bearer {key}"})
        return kind.create_from_arg_obj(_SERVED_DEFAULTS | args)
    # Not every other back end understands "auto".
    return kind.create_from_arg_obj(
        args, {"batch_size": spec.batch_size or 1, "device": spec.device}
    )


def _batch_size(spec: ModelSpec, lm: Any) -> int:
    size = str(spec.batch_size or getattr(lm, "batch_size", 1))
    if size.isdigit():
        return int(size)
    return lm.batch_size if isinstance(getattr(lm, "batch_size", None), int) else 32
