"""Reads the chat format and the generation defaults of a local model."""

from typing import TYPE_CHECKING, Any

from tellback.models.backends.registry import backend_of, backend_of_model
from tellback.models.checkpoint.chat_format import ChatFormat, CheckpointDefaults

if TYPE_CHECKING:
    from tellback.models.spec import ModelSpec


def read_checkpoint_defaults(spec: "ModelSpec") -> CheckpointDefaults | None:
    """Returns a model's defaults without loading its weights, or None if it is not local."""
    backend = backend_of(spec)
    if not backend.is_local:
        return None
    if spec.in_memory and spec.network is None:
        return read_loaded_defaults(spec.backend)
    return backend.open_checkpoint(spec).read_defaults()


def read_loaded_defaults(lm: Any) -> CheckpointDefaults | None:
    """Returns the defaults of a loaded harness model, or None if it is not local."""
    runtime = backend_of_model(lm).runtime
    if runtime == "transformers":
        config = getattr(lm.model, "generation_config", None)
        generation = config.to_diff_dict() if config else {}
    elif runtime == "vllm":
        generation = lm.model.model_config.try_get_generation_config()
    else:
        return None
    return CheckpointDefaults(ChatFormat.from_model(lm), generation)
