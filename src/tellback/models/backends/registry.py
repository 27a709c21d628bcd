"""Maps each of the harness's model classes to a backend.

To add a backend, write a subclass of `base.Backend` in this package and add a line to `_BACKENDS`.
"""

from functools import cache
from pkgutil import resolve_name
from typing import TYPE_CHECKING

from tellback.models.model_class import find_model_class

if TYPE_CHECKING:
    from tellback.models.backends.base import Backend
    from tellback.models.spec import ModelSpec

# The keys name a model's class or its nearest ancestor. Both sides are names, because importing a
# model class takes seconds, and because tasks use the registry and must not import torch.
_BACKENDS = {
    "LM": "base:Backend",
    "Module": "hf:HfBackend",  # a bare torch model, which is wrapped in an HFLM
    "HFLM": "hf:TransformersBackend",
    "VLLM": "vllm:VllmBackend",
    "TemplateAPI": "server:ServerBackend",
    "LocalCompletionsAPI": "server:CompletionsBackend",
    "LiteLLMChatCompletion": "server:LiteLLMBackend",
    "AnthropicChat": "server:AnthropicBackend",
    "LocalChatCompletion": "server:ChatServerBackend",
    "OpenAIChatCompletion": "server:OpenAIBackend",
    "AzureOpenaiChatCompletionsLM": "server:AzureBackend",
}
# Only these exact classes get HfBackend. Their subclasses may generate in another way.
_PLAIN_HF_CLASSES = ("HFLM", "HFMultimodalLM", "RepairedHFLM", "RepairedMultimodalLM")


def backend_of(spec: "ModelSpec") -> "Backend":
    """Returns the backend for a spec, without loading the model."""
    return _find_backend(find_model_class(spec))


def backend_of_model(lm: object) -> "Backend":
    """Returns the backend for a loaded harness model."""
    model_class: type = type(lm)
    return _find_backend(model_class)


@cache
def _find_backend(model_class: type) -> "Backend":
    """Returns the backend that is registered for a class or for its nearest ancestor."""
    if model_class.__name__ in _PLAIN_HF_CLASSES:
        name = "hf:HfBackend"
    else:
        ancestors = [parent.__name__ for parent in model_class.__mro__]
        name = next((_BACKENDS[a] for a in ancestors if a in _BACKENDS), "base:UnknownBackend")
    backend: Backend = resolve_name(f"{__package__}.{name}")()
    return backend
