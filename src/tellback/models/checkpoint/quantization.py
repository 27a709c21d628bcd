"""Checks, before any model loads, that a quantised checkpoint has the packages that it needs."""

from collections.abc import Mapping
from copy import deepcopy
from importlib.util import find_spec
from typing import Any

from tellback.models.checkpoint.processors import first_line
from tellback.models.checkpoint.weights import quietly
from tellback.utils.errors import InputError

QUANTIZING = ("load_in_4bit", "load_in_8bit")  # the harness's arguments for bitsandbytes
# vLLM has kernels of its own for the other methods.
_VLLM_PACKAGES = {"bitsandbytes": "bitsandbytes", "torchao": "torchao"}


def check_for_transformers(name: str, config: Any, args: Mapping[str, Any], flag: str) -> None:
    """Runs the check of the environment that transformers would run while it loads the model."""
    for argument in QUANTIZING:
        if args.get(argument) and not find_spec("bitsandbytes"):
            raise InputError(
                f"{argument} in {flag} needs the package bitsandbytes. Install it, or leave out "
                f"{argument}."
            )
    settings = _stored_settings(config) or args.get("quantization_config")
    if not settings:
        return
    from transformers.quantizers import AutoHfQuantizer

    try:
        with quietly():
            if isinstance(settings, dict) and not AutoHfQuantizer.supports_quant_method(settings):
                raise ValueError(f"it does not know the method {settings.get('quant_method')}")
            quantizer = AutoHfQuantizer.from_config(deepcopy(settings), pre_quantized=True)
            quantizer.validate_environment(device_map=None, weights_only=True)
    except (ImportError, ValueError) as error:
        raise InputError(
            f"{name} in {flag} is quantised, and transformers cannot load it here: "
            f"{first_line(error).rstrip('.')}."
        ) from None


def check_for_vllm(name: str, config: Any, args: Mapping[str, Any], flag: str) -> None:
    method = args.get("quantization") or (_stored_settings(config) or {}).get("quant_method")
    package = _VLLM_PACKAGES.get(str(method))
    if package and not find_spec(package):
        raise InputError(
            f"{name} in {flag} is quantised with {method}, for which vLLM needs the package "
            f"{package}. Install it."
        )


def _stored_settings(config: Any) -> Any:
    """Returns `quantization_config` from config.json, or None if the weights are not quantised."""
    own = getattr(config, "quantization_config", None)
    return own or getattr(config.get_text_config(), "quantization_config", None)
