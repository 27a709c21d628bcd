"""What each kind of back end can do. No other module asks a model for its class."""

from dataclasses import dataclass, replace
from functools import cache

# Back ends by their names on the command line.
TAKE_PROCESSOR_ARGS = ("hf-multimodal", "vllm-vlm")
RUN_ON_VLLM = ("vllm", "vllm-vlm")
LOAD_FROM_THE_HUB = ("hf", "huggingface", "vllm", "sglang")  # the starts of their names


@dataclass(frozen=True)
class Abilities:
    is_harness_model: bool = False
    is_network: bool = False  # a bare torch model, which tellback wraps in a harness model
    caches_replies: bool = False  # the harness's wrapper for --use_cache
    is_served: bool = False  # gets images beside the text, and gives "" for a failed request
    needs_messages: bool = False
    speaks_openai_chat: bool = False  # so tellback's own client can send its requests
    drops_images: bool = False  # although the harness marks it as multimodal
    templates_by_tokenizer: bool = False  # it renders prompts here, and sends them as text
    samples_if_named_5: bool = False
    loads_weights: bool = False  # has `pretrained` and a tokenizer, and cuts off long prompts
    uses_transformers: bool = False
    is_plain_hf: bool = False  # not a subclass with its own way to generate
    can_pack: bool = False
    uses_vllm: bool = False


_HARNESS = Abilities(is_harness_model=True)
_SERVED = replace(_HARNESS, is_served=True)
_CHAT = replace(_SERVED, needs_messages=True, speaks_openai_chat=True)
_TRANSFORMERS = replace(_HARNESS, loads_weights=True, uses_transformers=True)
# By class name, since importing a back end's class costs seconds.
_BY_CLASS = {
    "LM": _HARNESS,
    "Module": Abilities(is_network=True),
    "CachingLM": Abilities(caches_replies=True),
    "TemplateAPI": _SERVED,
    "LocalCompletionsAPI": replace(_SERVED, drops_images=True, templates_by_tokenizer=True),
    "AnthropicChat": replace(_SERVED, needs_messages=True, drops_images=True),
    "LocalChatCompletion": _CHAT,
    "OpenAIChatCompletion": replace(_CHAT, samples_if_named_5=True),
    "LiteLLMChatCompletion": replace(_CHAT, speaks_openai_chat=False),
    "HFLM": _TRANSFORMERS,
    "RepairedHFLM": replace(_TRANSFORMERS, can_pack=True),
    "VLLM": replace(_HARNESS, loads_weights=True, uses_vllm=True),
}
_PLAIN_HF = ("HFLM", "HFMultimodalLM", "RepairedHFLM", "RepairedMultimodalLM")


def abilities(model: object) -> Abilities:
    """Of a model or of its class."""
    return _of_class(model if isinstance(model, type) else type(model))


@cache
def _of_class(kind: type) -> Abilities:
    names = [parent.__name__ for parent in kind.__mro__]
    found = next((_BY_CLASS[name] for name in names if name in _BY_CLASS), Abilities())
    return replace(found, is_plain_hf=names[0] in _PLAIN_HF)
