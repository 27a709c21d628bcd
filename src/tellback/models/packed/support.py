"""Decides whether packing gives exactly the stock replies. If not, the stock path is taken."""

from typing import Any

from tellback.models.generation import Decoding
from tellback.models.packed.twin import can_build_twin
from tellback.models.settings import drop_neutral_settings

# Each is compared with the stock path in the tests.
TEXT_FAMILIES = (
    *("llama", "mistral", "mixtral", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "qwen3_next"),
    *("qwen3_5_text", "qwen3_5_moe_text", "gemma", "gemma2", "gemma3_text", "gemma4_text"),
    *("phi", "phi3", "olmo", "olmo2", "olmo3", "olmoe", "smollm3", "cohere", "cohere2"),
    *("glm", "glm4", "glm4_moe", "deepseek_v2", "deepseek_v3", "gpt_oss", "gpt2", "gpt_neox"),
    *("granite", "granitemoe", "granitemoehybrid", "lfm2", "lfm2_moe", "falcon_h1", "mamba2"),
    *("ministral", "exaone4", "seed_oss", "ernie4_5", "ernie4_5_moe", "apertus"),
)
# Each family, and the form in which its vision tower takes pictures.
VISION_FAMILIES = {
    **dict.fromkeys(("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe"), "grid"),
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe"), "grid"),
    **dict.fromkeys(("idefics3", "smolvlm"), "masked tiles"),
    **dict.fromkeys(("gemma3", "internvl"), "tiles"),
    "llava_onevision": "any resolution",
}
_ON_ANY_TEXT_FAMILY = ("idefics3", "smolvlm", "internvl", "llava_onevision")
_BEYOND_PLAIN_LORA = ("alora_invocation_tokens", "trainable_token_indices")

# A checkpoint's generation defaults that packing applies, or that greedy decoding ignores.
_TOKEN_IDS = {"eos_token_id", "bos_token_id", "pad_token_id"}
_HARMLESS_DEFAULTS = {
    *(*_TOKEN_IDS, "repetition_penalty", "max_length", "max_new_tokens"),
    *("do_sample", "temperature", "top_k", "top_p", "min_p", "use_cache"),
    *("compile_config", "disable_compile"),
    *("output_attentions", "output_hidden_states", "transformers_version", "_from_model_config"),
}


def find_obstacle(lm: Any, settings: Decoding, *, has_video: bool = False) -> str | None:
    """Returns why this model or these settings rule out prefix-sharing generation, or None."""
    if has_video and VISION_FAMILIES.get(lm.model.config.model_type) == "any resolution":
        return "its family pools a video's frames in its own way"
    model_obstacle = _find_architecture_obstacle(lm) or _find_loading_obstacle(lm)
    return model_obstacle or _find_decoding_obstacle(lm, settings)


def _find_architecture_obstacle(lm: Any) -> str | None:
    """Returns why the model's architecture rules out prefix-sharing generation, or None."""
    family, text = lm.model.config.model_type, lm.model.config.get_text_config()
    if lm.backend != "causal":
        return "it is an encoder-decoder"
    if family in _ON_ANY_TEXT_FAMILY:
        family = text.model_type
    if family not in (*TEXT_FAMILIES, *VISION_FAMILIES):
        return f"the {family} family has not been checked against the stock path"
    is_stock = type(lm.model.get_decoder()).__module__.startswith("transformers.models.")
    if not (is_stock and can_build_twin(lm.model)):
        return "it runs its own code"
    if getattr(text, "use_bidirectional_attention", False) or not getattr(text, "is_causal", True):
        return "its attention is not causal"
    if getattr(text, "sliding_window", None) and not hasattr(type(text), "sliding_window"):
        return "it sets a sliding window, which its family does not have"
    if any(kind in str(getattr(text, "rope_parameters", "")) for kind in ("dynamic", "longrope")):
        return "its positions depend on the prompt's length"
    return None


def _find_loading_obstacle(lm: Any) -> str | None:
    """Returns why offloading, an adapter or mixed precision rules out packing, or None."""
    places = set(map(str, (getattr(lm.model, "hf_device_map", None) or {}).values()))
    adapters = getattr(lm.model, "peft_config", {}).values()
    if "disk" in places or ("cpu" in places and len(places) > 1):
        return "some of its weights are offloaded"
    extras = (getattr(a, name, None) for a in adapters for name in _BEYOND_PLAIN_LORA)
    if any(a.peft_type != "LORA" for a in adapters) or any(extras):
        return "its adapter is not plain LoRA"
    if lm.mixed_precision_dtype is not None:
        return "mixed_precision_dtype is set"
    return None


def _find_decoding_obstacle(lm: Any, settings: Decoding) -> str | None:
    """Returns why the generation settings rule out prefix-sharing generation, or None."""
    if settings.do_sample and settings.expected_over:
        return "decoding is sampled"
    if settings.until:
        return "decoding has stop strings"
    in_force = drop_neutral_settings(lm.model.generation_config.to_diff_dict() | settings.extras)
    if in_force.get("cache_implementation") != "quantized":  # every other kind is exact
        in_force.pop("cache_implementation", None)
    others = sorted(in_force.keys() - _HARMLESS_DEFAULTS | settings.extras.keys() & _TOKEN_IDS)
    return f"decoding sets {', '.join(others)}" if others else None
