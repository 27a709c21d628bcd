"""Load a model through the harness, and hold one at a time."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from tellback.models.backends import abilities
from tellback.models.batched import BatchedEngine, free_device_memory
from tellback.models.checks import has_vision, model_class
from tellback.models.engine import Engine
from tellback.models.prompt import ChatTemplate
from tellback.models.spec import ModelSpec
from tellback.utils.errors import InputError, RunError, TellbackError

logger = logging.getLogger(__name__)

_ANY_NUMBER_OF_IMAGES = 999
_SERVED_DEFAULTS = {"num_concurrent": 8, "max_retries": 4, "max_images": _ANY_NUMBER_OF_IMAGES}
_VLLM_BATCH = 512  # it schedules these itself; the number only bounds what a crash can lose


class ModelSlot:
    """Loads a model when it is first needed, after releasing the one before it."""

    def __init__(self) -> None:
        self._engine: Engine | None = None
        self._held: str | None = None
        self._borrowed = ExitStack()

    def engine(self, spec: ModelSpec) -> Engine:
        if self._engine is None or self._held != spec.identity:
            self.release()
            logger.info("Loading %s", spec.name)
            if abilities(spec.backend).is_network:
                self._borrowed.enter_context(_modes_restored(spec.backend))
            self._engine, self._held = load(spec), spec.identity
        return self._engine

    def release(self) -> None:
        self._borrowed.close()
        if self._engine is not None:
            self._engine.lm = None  # even if a traceback still holds the engine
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


def load(spec: ModelSpec) -> Engine:
    try:
        lm = _harness_model(spec)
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
    if abilities(lm).speaks_openai_chat:
        from tellback.models.served import ServedEngine

        return ServedEngine(
            lm, trust_timeout="timeout" in spec.args, image_max_side=spec.args.get("image_max_side")
        )
    if abilities(lm).can_pack and not spec.stock:
        from tellback.models.packed.engine import PackedEngine

        return PackedEngine(lm, _batch_size(spec, lm))
    return BatchedEngine(lm, _batch_size(spec, lm))


def check_server(spec: ModelSpec) -> None:
    """Send one tiny request, if this is a model on a chat server."""
    if abilities(spec.backend if spec.in_memory else model_class(spec)).speaks_openai_chat:
        from tellback.models.served import ServedEngine

        ServedEngine(_harness_model(spec)).check_reachable()


def chat_template_of(spec: ModelSpec, lm: Any) -> ChatTemplate | None:
    """The model's chat template, unless it has none or the user turned it off."""
    from lm_eval.api.model import LM

    holders = [getattr(lm, name, None) for name in ("processor", "tokenizer")]
    if known := [holder for holder in holders if hasattr(holder, "chat_template")]:
        has_template = any(holder.chat_template for holder in known)  # type: ignore[union-attr]
    else:
        has_template = type(lm).apply_chat_template is not LM.apply_chat_template
    return lm.apply_chat_template if has_template and spec.chat_template else None


def _harness_model(spec: ModelSpec) -> Any:
    if abilities(spec.backend).is_harness_model:
        return spec.backend
    args = {k: v for k, v in spec.args.items() if k not in ("batch_size", "device")}
    kind = None if spec.in_memory else model_class(spec)
    if kind is None or abilities(kind).has_repaired_version:
        sees = getattr(kind, "MULTIMODAL", False) if kind else has_vision(spec.backend)
        return _hugging_face_model(spec, args, vision=sees)
    if abilities(kind).is_served:
        if key := args.pop("api_key", None) or args.get("auth_token"):
            args.setdefault("header", {"Authorization": f"Bearer {key}"})
        return kind.create_from_arg_obj(_SERVED_DEFAULTS | args)
    if spec.processor_args:
        args["mm_processor_kwargs"] = dict(spec.processor_args)
    batch_size = spec.batch_size or ("auto" if abilities(kind).schedules_itself else 1)
    return kind.create_from_arg_obj(args, {"batch_size": batch_size, "device": spec.device})


def _hugging_face_model(spec: ModelSpec, args: dict[str, Any], *, vision: bool) -> Any:
    import torch

    from tellback.models.huggingface import RepairedHFLM, RepairedMultimodalLM

    device = spec.device or ("cuda" if torch.cuda.is_available() else "cpu")
    if spec.in_memory:
        args["pretrained"], device = spec.backend, str(spec.backend.device)
    # "auto" starts high and halves until a batch fits.
    largest = args.pop("max_batch_size", 8 if device == "cpu" else 64)
    size = largest if str(spec.batch_size).startswith("auto") else int(spec.batch_size or 1)
    if vision:
        return RepairedMultimodalLM(
            **args, processor_args=spec.processor_args, batch_size=size, device=device
        )
    return RepairedHFLM(**args, batch_size=size, device=device)


def _batch_size(spec: ModelSpec, lm: Any) -> int:
    size = str(spec.batch_size or getattr(lm, "batch_size", 1))
    if size.isdigit():
        return int(size)
    if abilities(lm).schedules_itself:
        return _VLLM_BATCH
    return lm.batch_size if isinstance(getattr(lm, "batch_size", None), int) else 32
