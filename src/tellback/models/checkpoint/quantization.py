"""Checks, before any model loads, that a quantised checkpoint can be loaded here."""

import re
from collections.abc import Collection, Mapping
from copy import deepcopy
from importlib.util import find_spec
from typing import Any

from torch import nn
from transformers.quantizers.quantizers_utils import should_convert_module

from tellback.models.checkpoint.places import CONFIG, Place
from tellback.models.checkpoint.processors import get_first_line
from tellback.models.checkpoint.sources import Sources
from tellback.models.checkpoint.tensors import NameResolver, read_tensors
from tellback.models.checkpoint.weights import silence_transformers
from tellback.utils.errors import InputError, join_few

BITSANDBYTES_FLAGS = ("load_in_4bit", "load_in_8bit")  # the harness's arguments for bitsandbytes
# vLLM has kernels of its own for the other methods.
_VLLM_PACKAGES = {"bitsandbytes": "bitsandbytes", "torchao": "torchao"}
# Each method's name for its skip list, which holds the layers that were left unquantised.
_SKIP_LISTS = ("modules_to_not_convert", "llm_int8_skip_modules", "ignore")
# transformers renames the weights of these methods as it loads them, but not their skip lists.
_KEEP_OLD_NAMES = ("awq", "bitsandbytes")
_QUANTISED_PART = re.compile(r"\.(?:qweight|qzeros|scales|weight_packed|weight_scale\w*)$")


def check_for_transformers(name: str, config: Any, args: Mapping[str, Any], flag: str) -> None:
    """Raises if transformers cannot load the quantised model here, as when a package is missing."""
    for argument in BITSANDBYTES_FLAGS:
        if args.get(argument) and not find_spec("bitsandbytes"):
            raise InputError(
                f"{argument} in {flag} needs the package bitsandbytes. Install it, or leave out "
                f"{argument}."
            )
    settings = _get_quantization_config(config) or args.get("quantization_config")
    if not settings:
        return
    from transformers.quantizers import AutoHfQuantizer

    try:
        with silence_transformers():
            if isinstance(settings, dict) and not AutoHfQuantizer.supports_quant_method(settings):
                raise ValueError(f"it does not know the method {settings.get('quant_method')}")
            quantizer = AutoHfQuantizer.from_config(deepcopy(settings), pre_quantized=True)
            quantizer.validate_environment(device_map=None, weights_only=True)
    except (ImportError, ValueError) as error:
        raise InputError(
            f"{name} in {flag} is quantised, and transformers cannot load it here: "
            f"{get_first_line(error).rstrip('.')}."
        ) from None


def check_for_vllm(name: str, config: Any, args: Mapping[str, Any], flag: str) -> None:
    """Raises if vLLM needs a package for the model's quantisation method that is missing."""
    stored = _get_quantization_config(config) or {}
    method = args.get("quantization") or stored.get("quant_method")
    package = _VLLM_PACKAGES.get(str(method))
    if package and not find_spec(package):
        raise InputError(
            f"{name} in {flag} is quantised with {method}, for which vLLM needs the package "
            f"{package}. Install it."
        )


def check_skip_list(sources: Sources, config: Any, skeleton: Any) -> None:
    """Raises if a layer that is stored unquantised would be loaded as a quantised one."""
    settings, key = _get_quantization_config(config), _find_skip_list(config)
    if key is None or settings.get("quant_method") not in _KEEP_OLD_NAMES:
        return
    layers = NameResolver(
        name for name, part in skeleton.named_modules() if isinstance(part, nn.Linear)
    )
    stored = read_tensors(sources.weights.get_files(sources.weight_files), "meta")
    renamed = {}
    for name, tensor in stored.items():
        old = name.removesuffix(".weight")
        if (
            old == name
            or not tensor.is_floating_point()
            or should_convert_module(old, settings[key])
        ):
            continue
        new = layers.find(old)
        is_head = new and skeleton.get_submodule(new) is skeleton.get_output_embeddings()
        if new and not is_head and should_convert_module(new, settings[key]):
            renamed[old] = new
    if renamed:
        old, new = next(iter(renamed.items()))
        problem = f"{len(renamed)} layer(s) have other names now, such as {new} for {old}"
        raise _skip_list_error(sources.weights, key, problem)


def check_missing_scales(weights: Place, config: Any, missing: Collection[str]) -> None:
    """Raises if missing quantisation tensors show that the skip list has outdated layer names."""
    parts = sorted(filter(_QUANTISED_PART.search, missing))
    if parts and (key := _find_skip_list(config)):
        raise _skip_list_error(weights, key, f"the files lack {join_few(parts, 2)}")


def _find_skip_list(config: Any) -> str | None:
    """Returns the key under which `quantization_config` lists the unquantised layers, if any."""
    settings = _get_quantization_config(config)
    if not isinstance(settings, dict):
        return None
    return next((key for key in _SKIP_LISTS if settings.get(key)), None)


def _skip_list_error(weights: Place, key: str, problem: str) -> InputError:
    """Returns the error for a quantisation config that fails to list unquantised layers."""
    return InputError(
        f"{weights} is quantised, and its skip list misses layers that were left unquantised: "
        f"{problem}. Add their present names to quantization_config.{key} in its {CONFIG}, or "
        "run it on vLLM."
    )


def _get_quantization_config(config: Any) -> Any:
    """Returns `quantization_config` from config.json, or None if the weights are not quantised."""
    top_level = getattr(config, "quantization_config", None)
    return top_level or getattr(config.get_text_config(), "quantization_config", None)
