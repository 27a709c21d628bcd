"""A class for each kind of back end. No other package asks a model for its class.

`base`, `local` and `server` hold those classes. Tasks use them too, so they import neither torch
nor any engine. The modules named `*_engine` do, and `models.loading` chooses among them.
"""

from functools import cache

from tellback.models.backends import base, local, server

# By the name of a class or of its nearest ancestor, since importing the class costs seconds.
_BY_ANCESTOR: dict[str, type[base.Backend]] = {
    "LM": base.Backend,
    "Module": local.NetworkBackend,
    "HFLM": local.TransformersBackend,
    "VLLM": local.VllmBackend,
    "TemplateAPI": server.ServerBackend,
    "LocalCompletionsAPI": server.CompletionsBackend,
    "LiteLLMChatCompletion": server.LiteLLMBackend,
    "AnthropicChat": server.AnthropicBackend,
    "LocalChatCompletion": server.ChatServerBackend,
    "OpenAIChatCompletion": server.OpenAIBackend,
    "AzureOpenaiChatCompletionsLM": server.AzureBackend,
}
# Not their subclasses, which may generate in another way.
_PLAIN_HF = ("HFLM", "HFMultimodalLM", "RepairedHFLM", "RepairedMultimodalLM")


def backend_of(model: object) -> base.Backend:
    """The kind of back end that a model, or its class, is."""
    return _of_class(model if isinstance(model, type) else type(model))


@cache
def _of_class(model_class: type) -> base.Backend:
    if model_class.__name__ in _PLAIN_HF:
        return local.HfBackend()
    known = (_BY_ANCESTOR.get(parent.__name__) for parent in model_class.__mro__)
    return next(filter(None, known), base.UnknownBackend)()
