"""Looks up and inspects the harness's class for a model."""

import inspect
from typing import TYPE_CHECKING, Any

from tellback.utils.errors import InputError, unknown_name_error

if TYPE_CHECKING:
    from tellback.models.spec import ModelSpec


def find_model_class(spec: "ModelSpec") -> Any:
    """Returns the class of a model in memory, or the harness's class of the spec's name."""
    if spec.in_memory:
        return type(spec.backend)
    import lm_eval.models  # which registers the built-in backends
    from lm_eval.api.registry import get_model, model_registry

    name, role = spec.backend, spec.role
    if name.startswith("azure"):  # the harness lists it only once this module is imported
        import lm_eval.models.openai_completions  # noqa: F401
    if name not in model_registry:
        if "/" in name:
            raise InputError(
                f"--{role} names a backend, such as hf or vllm. To name a checkpoint, write "
                f"--{role}_args pretrained={name}."
            )
        raise unknown_name_error(f"--{role}", name, model_registry)
    try:
        return get_model(name)
    except ImportError as error:
        is_vllm = name.startswith("vllm")
        remedy = 'In the clone, run: pip install ".[vllm]"' if is_vllm else "Install it."
        raise InputError(
            f"--{role} {name} needs a package that is missing ({error}). {remedy}"
        ) from None


def is_multimodal(spec: "ModelSpec") -> bool:
    """Returns whether the model, or its harness class, declares that it takes images."""
    if spec.network is not None:
        return hasattr(getattr(spec.network, "config", None), "vision_config")
    model = spec.backend if spec.in_memory else find_model_class(spec)
    return bool(getattr(model, "MULTIMODAL", False))


def list_constructor_parameters(model_class: Any) -> set[str]:
    """Returns the parameter names of the constructors of a class and of all its ancestors."""
    names = (inspect.signature(parent.__init__).parameters for parent in model_class.__mro__)
    return set().union(*names) - {"self", "args", "kwargs"}
