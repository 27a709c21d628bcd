"""A checkpoint's processor and generation defaults, read without its weights."""

from collections.abc import Mapping
from typing import Any

import transformers
from cachetools import LRUCache, cached

from tellback.models.chat_format import ChatFormat
from tellback.models.conditions import CheckpointDefaults
from tellback.models.spec import ModelSpec
from tellback.utils.errors import InputError, TellbackError, first_few, unknown
from tellback.utils.secrets import revealed

_CHOOSE_FRAMES = {"fps", "num_frames", "min_frames", "max_frames", "do_sample_frames"}


def hub_settings(spec: ModelSpec, *, of_weights: bool = True) -> dict[str, Any]:
    """What `from_pretrained` needs to find a file of this checkpoint."""
    names = ["trust_remote_code", "token", "cache_dir", *(["subfolder", "gguf_file"] * of_weights)]
    settings = {"trust_remote_code": False} | {k: spec.args[k] for k in names if k in spec.args}
    revision = spec.sources.revision if of_weights and not spec.in_memory else None
    return dict(revealed(settings)) | ({"revision": revision} if revision else {})


def load_holder(spec: ModelSpec, *, sees: bool, settings: Mapping[str, Any]) -> Any:
    """The processor of a model that sees, or else its tokenizer."""
    if spec.in_memory:
        name = spec.args.get("processor") or spec.args.get("tokenizer") or spec.backend.name_or_path
        if not isinstance(name, str):
            if settings:
                raise InputError(
                    f"A processor in memory is used as it is, so {first_few(settings)} would have "
                    "no effect. Set that on the processor itself."
                )
            return name
        own = hub_settings(spec, of_weights=False)
    else:
        name = spec.sources.processor or spec.sources.weights
        own = hub_settings(spec, of_weights=spec.sources.processor is None)
    kind = transformers.AutoProcessor if sees else transformers.AutoTokenizer
    try:
        holder = kind.from_pretrained(name, **own, **settings)
        if sees and not ChatFormat(holder).sees:
            raise ValueError("it has only a tokenizer")
    except Exception as error:
        raise InputError(
            f"Could not load a {'processor' if sees else 'tokenizer'} from {name} "
            f"({_first_line(error)}). Name one with processor=NAME in --{spec.role}_args."
        ) from None
    return holder


@cached(LRUCache(2), key=lambda spec, sees: (spec.identity, sees))
def read_traits(spec: ModelSpec, sees: bool) -> CheckpointDefaults:
    chat = ChatFormat(load_holder(spec, sees=sees, settings={}))
    if spec.in_memory:
        config = getattr(spec.backend, "generation_config", None)
        return CheckpointDefaults(chat, config.to_diff_dict() if config else {})
    try:
        settings = {k: v for k, v in hub_settings(spec).items() if k != "gguf_file"}
        config = transformers.GenerationConfig.from_pretrained(spec.sources.weights, **settings)
    except OSError:  # it has no such file
        config = transformers.GenerationConfig.from_model_config(load_config(spec))
    return CheckpointDefaults(chat, config.to_diff_dict())


def load_config(spec: ModelSpec) -> Any:
    try:
        return transformers.AutoConfig.from_pretrained(spec.sources.weights, **hub_settings(spec))
    except TellbackError:
        raise
    except Exception as error:
        raise InputError(
            f"pretrained={spec.sources.weights} in --{spec.role}_args is not a model: "
            f"{_first_line(error)}"
        ) from None


def check_processor_args(processor: Any, settings: Mapping[str, Any]) -> None:
    """A processor accepts any argument and ignores those that it does not know."""
    known = set()
    for name in settings.keys() & _CHOOSE_FRAMES:
        raise InputError(
            f"tellback chooses a clip's frames itself, so {name} in --processor_args would have no "
            "effect. Use the options frames and fps, as in --option frames=32."
        )
    parts = (getattr(processor, f"{kind}_processor", None) for kind in ("image", "video"))
    for part in (processor, *parts):
        known |= {key for key in getattr(part, "__dict__", {}) if not key.startswith("_")}
        known |= set(getattr(getattr(part, "valid_kwargs", None), "__annotations__", {}))
    for key in settings.keys() - known:
        raise unknown("name in --processor_args:", key, known)


def _first_line(error: Exception) -> str:
    return str(error).strip().split("\n")[0]
