"""What the transformers and vLLM backends share: both load a checkpoint on this machine."""

from abc import ABC, abstractmethod
from typing import Any

from tellback.models.backends.base import Backend, build_model_arguments
from tellback.models.settings import THINKING_ARGUMENTS
from tellback.models.spec import ModelSpec
from tellback.utils.errors import InputError, unknown_name_error

DTYPES = ["auto", "float32", "bfloat16", "float16"]
# tellback acts on these itself, in the same way for every local backend.
_HANDLED_ARGUMENTS = (
    *THINKING_ARGUMENTS,
    *("processor", "tokenizer", "peft", "lora_local_path", "subfolder"),
)


class LocalBackend(Backend, ABC):
    """Loads the checkpoint that the argument `pretrained` names."""

    takes_template_arguments = True  # tellback applies the template itself

    def validate(self, spec: ModelSpec) -> None:
        """Raises InputError for an invalid argument, dtype, checkpoint or set of weights."""
        super().validate(spec)
        if not spec.args.get("pretrained"):
            message = f"{spec.flag} names no checkpoint. Add pretrained=NAME_OR_FOLDER."
            if "base_url" in spec.args:
                message += f" For a server, add --{spec.role} local-chat-completions."
            raise InputError(message)
        dtype = str(spec.args.get("dtype", "auto"))
        if not self._supports_dtype(dtype):
            raise unknown_name_error("dtype", dtype, DTYPES)
        checkpoint = self.open_checkpoint(spec)
        checkpoint.validate()
        if self.verifies_weights:
            checkpoint.check_quantization(on_vllm=self.runtime == "vllm")
            checkpoint.check_weights(on_vllm=self.runtime == "vllm")

    @abstractmethod
    def _supports_dtype(self, name: str) -> bool: ...


def build_local_arguments(spec: ModelSpec) -> dict[str, Any]:
    """Returns the constructor arguments of a local model, without those that tellback handles."""
    arguments = build_model_arguments(spec)
    return {name: value for name, value in arguments.items() if name not in _HANDLED_ARGUMENTS}
