"""The models of a command, from its arguments."""

from dataclasses import dataclass
from typing import Any

from tellback.models.spec import ModelSpec
from tellback.utils.arguments import Arguments, parse_arguments


@dataclass(frozen=True)
class ModelArguments:
    """Holds what a command's models share. Each method gives None if that model was not named."""

    batch_size: int | str | None = None
    device: str | None = None
    chat_template: bool = True
    stock: bool = False

    def model(self, backend: Any, args: Arguments, processor_args: Arguments) -> ModelSpec | None:
        if backend is None and not args:
            return None
        return ModelSpec(
            "hf-multimodal" if backend is None else backend,
            parse_arguments(args, "--model_args"),
            processor_args=parse_arguments(processor_args, "--processor_args"),
            **vars(self),
        )

    def reader(self, backend: Any, args: Arguments, role: str = "reader") -> ModelSpec | None:
        if backend is None and not args:
            return None
        parsed = parse_arguments(args, f"--{role}_args")
        return ModelSpec("hf" if backend is None else backend, parsed, role, **vars(self))
