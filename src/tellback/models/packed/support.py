"""Where packing gives exactly the stock replies. Everything else takes the stock path."""

from typing import Any

from tellback.models.conditions import effective
from tellback.models.generation import Decoding

# Each is compared with the stock path in the tests. Their logits are the head's plain output.
TEXT_FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
TILED_FAMILIES = ("idefics3", "smolvlm")
GRID_FAMILIES = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl")

# A checkpoint's generation defaults that packing applies, or that greedy decoding ignores.
_TOKEN_IDS = {"eos_token_id", "bos_token_id", "pad_token_id"}
_HARMLESS_DEFAULTS = {
    *(*_TOKEN_IDS, "repetition_penalty", "max_length", "max_new_tokens"),
    *("do_sample", "temperature", "top_k", "top_p", "min_p", "use_cache"),
    *("output_attentions", "output_hidden_states", "transformers_version", "_from_model_config"),
}


def obstacle(lm: Any, settings: Decoding) -> str | None:
    """Why this model, with these settings, cannot be packed."""
    return _in_architecture(lm) or _in_loading(lm) or _in_decoding(lm, settings)


def _in_architecture(lm: Any) -> str | None:
    family, text = lm.config.model_type, lm.model.config.get_text_config()
    layer_types = set(getattr(text, "layer_types", None) or [])
    rope = str((getattr(text, "rope_parameters", None) or {}).get("rope_type"))
    if lm.backend != "causal":
        return "it is an encoder-decoder"
    slides = not layer_types and vars(text).get("sliding_window")
    if slides or layer_types - {"full_attention"}:
        return "it has sliding-window, recurrent or hybrid layers"
    known = family in TEXT_FAMILIES + GRID_FAMILIES
    if not (known or (family in TILED_FAMILIES and text.model_type in TEXT_FAMILIES)):
        return f"the {family} family has not been checked against the stock path"
    if not type(lm.model.get_decoder()).__module__.startswith("transformers.models."):
        return "it runs its own code"
    return (
        "its positions depend on the prompt's length" if rope in ("dynamic", "longrope") else None
    )


def _in_loading(lm: Any) -> str | None:
    places = set(map(str, (getattr(lm.model, "hf_device_map", None) or {}).values()))
    adapters = getattr(lm.model, "peft_config", {}).values()
    if "disk" in places or ("cpu" in places and len(places) > 1):
        return "some of its weights are offloaded"
    if any(a.peft_type != "LORA" or getattr(a, "alora_invocation_tokens", None) for a in adapters):
        return "its adapter is not plain LoRA"
    if lm.mixed_precision_dtype is not None:
        return "mixed_precision_dtype is set"
    return None


def _in_decoding(lm: Any, settings: Decoding) -> str | None:
    if settings.do_sample or settings.until:
        return "decoding is sampled or has stop strings"
    in_force = effective(lm.model.generation_config.to_diff_dict() | settings.extras)
    others = sorted(in_force.keys() - _HARMLESS_DEFAULTS | settings.extras.keys() & _TOKEN_IDS)
    return f"decoding sets {', '.join(others)}" if others else None
