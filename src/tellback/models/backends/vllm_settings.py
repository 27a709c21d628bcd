"""Translates generation settings and limits between tellback and vLLM."""

import inspect
from typing import Any

from more_itertools import always_iterable

from tellback.models.generation import Decoding
from tellback.models.settings import drop_neutral_settings
from tellback.utils.errors import InputError

_VLLM_NAMES = {"min_new_tokens": "min_tokens"}
_DISABLING_VALUES = {"no_repeat_ngram_size": 0, "num_beams": 1}


def build_sampling_arguments(decoding: Decoding) -> dict[str, Any]:
    """Returns the arguments of vLLM's SamplingParams. Raises if vLLM lacks one of the settings."""
    from vllm import SamplingParams

    extras = {
        _VLLM_NAMES.get(name, name): v for name, v in drop_neutral_settings(decoding.extras).items()
    }
    if unsupported := extras.keys() - inspect.signature(SamplingParams).parameters.keys():
        name, remedy = min(unsupported), "Use the hf backends"
        if name in _DISABLING_VALUES:
            remedy += f", or set {name}={_DISABLING_VALUES[name]} in the generation settings"
        raise InputError(
            f"vLLM has no generation setting '{name}', which this checkpoint or command sets. "
            f"{remedy}."
        )
    stop = list(always_iterable(decoding.until))
    limits = {"max_tokens": decoding.max_gen_toks, "stop": stop, "detokenize": bool(stop)}
    return {"temperature": decoding.temperature} | limits | extras


def read_vllm_context_length(lm: Any) -> int:
    """Returns the most tokens that a prompt and its reply may have together."""
    # With -1, vLLM chooses a length that fits. The harness would keep the -1 as its limit.
    if lm.max_length == -1:
        lm._max_length = None  # so that the harness asks the engine
    return int(lm.max_length)
