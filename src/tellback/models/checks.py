"""Mistakes in a model's settings that can be found without loading it."""

import inspect
from difflib import get_close_matches
from typing import Any
from urllib.parse import urlsplit

from tellback.models.backends import TAKE_PROCESSOR_ARGS, Abilities, abilities
from tellback.models.spec import ModelSpec
from tellback.utils.errors import InputError, unknown

_OWN_ARGUMENTS = {"api_key", "token", "attn_implementation", "device_map", "cache_dir"}


def model_class(spec: ModelSpec) -> Any:
    import lm_eval.models  # noqa: F401  (registers the built-in back ends)
    from lm_eval.api.registry import get_model, model_registry

    if spec.backend not in model_registry:
        raise unknown(f"--{spec.role}", spec.backend, model_registry)
    try:
        return get_model(spec.backend)
    except ImportError as error:
        raise InputError(
            f"--{spec.role} {spec.backend} needs a package that is missing ({error}). Install it."
        ) from None


def has_vision(network: Any) -> bool:
    return hasattr(getattr(network, "config", None), "vision_config")


def check_spec(spec: ModelSpec, *, shows_images: bool) -> None:
    kind = type(spec.backend) if spec.in_memory else model_class(spec)
    can = abilities(kind)
    if spec.in_memory and not (can.is_network or can.is_harness_model):
        raise InputError(
            f"The {spec.role} is a {kind.__name__}. Give a back end's name, a harness model or a "
            "transformers model."
        )
    model = spec.backend if spec.in_memory else kind
    sees = has_vision(model) if can.is_network else getattr(model, "MULTIMODAL", False)
    if shows_images and not sees:
        raise InputError(
            f"--{spec.role} {spec.backend if not spec.in_memory else kind.__name__} takes no "
            "images. Use hf-multimodal, vllm-vlm or local-chat-completions."
        )
    if spec.processor_args and not (can.is_network or spec.backend in TAKE_PROCESSOR_ARGS):
        raise InputError("--processor_args need --model hf-multimodal or vllm-vlm. Leave them out.")
    if not spec.in_memory:
        _check_names(spec, kind)
        if can.is_served:
            _check_server(spec, can)
        elif can.loads_weights:
            _check_checkpoint(spec, can)
    _ = spec.identity  # finds the checkpoint, or says why not


def _check_names(spec: ModelSpec, kind: Any) -> None:
    """Back ends pass unknown arguments on or drop them, so only near misses can be refused."""
    known = set(_OWN_ARGUMENTS)
    for parent in kind.__mro__:
        known |= set(inspect.signature(parent.__init__).parameters) - {"self", "args", "kwargs"}
    for name in spec.args.keys() - known:
        if nearest := get_close_matches(name, known, n=1, cutoff=0.86):
            raise InputError(f"Unknown name '{name}' in --{spec.role}_args. Use '{nearest[0]}'.")


def _check_server(spec: ModelSpec, can: Abilities) -> None:
    url = urlsplit(str(spec.args.get("base_url", "")))
    if spec.backend.startswith("local-") and not (url.scheme in ("http", "https") and url.netloc):
        raise InputError(
            f"--{spec.role}_args needs the server's address, as in "
            "base_url=http://localhost:8000/v1/chat/completions,model=NAME."
        )
    if can.needs_messages and not spec.chat_template:
        raise InputError(f"{spec.backend} takes chat messages. Leave out --no_chat_template.")
    elsewhere = url.hostname not in (None, "api.openai.com")
    if spec.backend == "openai-chat-completions" and elsewhere and "5" in spec.name:
        raise InputError(
            "openai-chat-completions samples at temperature 1 from any model with a 5 in its name. "
            f"Use --{spec.role} local-chat-completions."
        )


def _check_checkpoint(spec: ModelSpec, can: Abilities) -> None:
    if not spec.args.get("pretrained"):
        raise InputError(f"--{spec.role}_args names no checkpoint. Add pretrained=NAME_OR_FOLDER.")
    if not can.uses_transformers:
        return
    import torch
    from transformers import AutoConfig

    from tellback.models.huggingface import check_processor_args

    dtype = str(spec.args.get("dtype", "auto"))
    if dtype != "auto" and not isinstance(getattr(torch, dtype, None), torch.dtype):
        raise unknown("dtype", dtype, ["auto", "float32", "bfloat16", "float16"])
    # The harness would take an unknown device for "any", and run somewhere else.
    device_type, _, index = str(spec.device or "cpu").partition(":")
    module = getattr(torch, device_type, None)
    if not hasattr(module, "device_count") or not (index or "0").isdigit():
        raise unknown("device", spec.device, ["cpu", "cuda", "cuda:0", "mps"])
    if int(index or 0) >= module.device_count():  # type: ignore[union-attr]
        raise InputError(f"There is no device {spec.device} here. Choose another with --device.")
    _ = spec.revisions
    name = str(spec.args["pretrained"])
    passed_on = ("revision", "trust_remote_code", "subfolder", "gguf_file", "token", "cache_dir")
    settings = {"trust_remote_code": False} | {k: spec.args[k] for k in passed_on if k in spec.args}
    try:
        AutoConfig.from_pretrained(name, **settings)
    except (OSError, ValueError) as error:
        cause = str(error).strip().split("\n")[0]
        raise InputError(f"pretrained={name} in --{spec.role}_args is no model: {cause}") from None
    if spec.processor_args:
        check_processor_args(name, spec.processor_args, spec.args)
