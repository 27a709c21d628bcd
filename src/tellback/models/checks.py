"""Mistakes in a model's settings that can be found without loading it."""

import inspect
from dataclasses import replace
from difflib import get_close_matches
from typing import Any
from urllib.parse import urlsplit

from tellback.models.backends import TAKE_PROCESSOR_ARGS, Abilities, abilities
from tellback.models.conditions import (
    THINKING_ARGUMENTS,
    CheckpointDefaults,
    RequestSettings,
    arguments_of,
    conditions,
    template_arguments,
)
from tellback.models.generation import Decoding
from tellback.models.spec import ModelSpec
from tellback.utils.errors import InputError, unknown

_HF_ARGUMENTS = {"token", "attn_implementation", "device_map", "cache_dir"}
_OWN_ARGUMENTS = {
    *(*_HF_ARGUMENTS, *THINKING_ARGUMENTS, "processor", "peft"),
    *("api_key", "max_wait", "image_max_side", "max_image_bytes"),
}


def kind_of(spec: ModelSpec) -> Any:
    """The model's class."""
    if spec.in_memory:
        return type(spec.backend)
    import lm_eval.models  # noqa: F401  (registers the built-in back ends)
    from lm_eval.api.registry import get_model, model_registry

    if spec.backend not in model_registry:
        if "/" in spec.backend:
            raise InputError(
                f"--{spec.role} names a back end, such as hf or vllm. To name a checkpoint, write "
                f"--{spec.role}_args pretrained={spec.backend}."
            )
        raise unknown(f"--{spec.role}", spec.backend, model_registry)
    try:
        return get_model(spec.backend)
    except ImportError as error:
        extra = ' In the clone, run: pip install ".[vllm]"' if spec.runs_on_vllm else " Install it."
        raise InputError(
            f"--{spec.role} {spec.backend} needs a package that is missing ({error}).{extra}"
        ) from None


def sees_images(spec: ModelSpec) -> bool:
    model = spec.backend if spec.in_memory else kind_of(spec)
    if abilities(model).is_network:
        return hasattr(getattr(model, "config", None), "vision_config")
    return getattr(model, "MULTIMODAL", False) and not abilities(model).drops_images


def check_spec(spec: ModelSpec, *, shows_images: bool) -> None:
    can = abilities(kind := kind_of(spec))
    if spec.in_memory and not (can.is_network or can.is_harness_model):
        raise InputError(
            f"The {spec.role} is a {kind.__name__}. Give a back end's name, a harness model or a "
            "transformers model."
        )
    if shows_images and not sees_images(spec):
        raise InputError(
            f"--{spec.role} {spec.backend if not spec.in_memory else kind.__name__} takes no "
            "images. Use hf-multimodal, vllm-vlm or local-chat-completions."
        )
    if spec.processor_args and not (can.is_network or spec.backend in TAKE_PROCESSOR_ARGS):
        raise InputError("--processor_args need --model hf-multimodal or vllm-vlm. Leave them out.")
    if "max_think_toks" in spec.args:
        flag = "--reader_gen_kwargs" if spec.is_reader else "--gen_kwargs"
        raise InputError(f"max_think_toks is a generation setting. Move it to {flag}.")
    if not spec.in_memory:
        _check_names(spec, kind, can)
        if can.is_served:
            _check_server(spec, can)
        elif can.loads_weights:
            _check_checkpoint(spec, can)
    _ = spec.identity  # finds the checkpoint, or says why not


def traits_of(spec: ModelSpec) -> CheckpointDefaults | None:
    """Of a local model."""
    can = abilities(kind_of(spec))
    if not (can.loads_weights or can.is_network):
        return None
    if spec.in_memory and can.is_harness_model:
        return CheckpointDefaults.of(spec.backend)
    from tellback.models.pretrained import read_traits

    return read_traits(spec, sees_images(spec))


def conditions_for(spec: ModelSpec, asked: Decoding, *, shows_images: bool) -> RequestSettings:
    """Worked out from small files, since a stage whose replies are stored loads no model."""
    can, args, traits = abilities(kind_of(spec)), dict(spec.args), traits_of(spec)
    if spec.in_memory and can.is_harness_model:
        args = arguments_of(spec.backend) | args
    manner = {"is_reader": spec.is_reader, "templated": spec.chat_template}
    found = conditions(can, traits, args, asked, shows_images=shows_images, **manner)
    if can.uses_vllm:
        from tellback.models.vllm_engine import sampling_arguments

        sampling_arguments(found.decoding)
    if can.samples_if_named_5 and asked.temperature != 1:
        from tellback.models.served.server import is_sampled_by_mistake

        if is_sampled_by_mistake(spec.name):
            return replace(found, departures={**found.departures, "temperature": asked.temperature})
    return found


def _parameters(kind: Any) -> set[str]:
    names = (inspect.signature(parent.__init__).parameters for parent in kind.__mro__)
    return set().union(*names) - {"self", "args", "kwargs"}


def _check_names(spec: ModelSpec, kind: Any, can: Abilities) -> None:
    """Most back ends pass unknown arguments on or drop them, so only near misses can be refused."""
    known, flag = _OWN_ARGUMENTS | _parameters(kind), f"--{spec.role}_args"
    if can.uses_vllm:
        import vllm

        known = known - _HF_ARGUMENTS | _parameters(vllm.LLM) | _parameters(vllm.EngineArgs)
        for name in spec.args.keys() - known - {"device", "swap_space"}:
            nearest = "".join(f" Did you mean '{n}'?" for n in get_close_matches(name, known, n=1))
            raise InputError(f"vLLM takes no '{name}' in {flag}.{nearest}")
    for name in spec.args.keys() - known:
        if nearest := "".join(get_close_matches(name, known, n=1, cutoff=0.86)):
            raise InputError(f"Unknown name '{name}' in {flag}. Use '{nearest}'.")
    has_switch = can.loads_weights or can.speaks_openai_chat or can.templates_by_tokenizer
    if template_arguments(spec.args) and not (has_switch or "enable_thinking" in _parameters(kind)):
        raise InputError(
            f"--{spec.role} {spec.backend} cannot pass enable_thinking or chat_template_args to a "
            "chat template. Use hf, vllm or local-chat-completions, or leave them out."
        )


def _check_server(spec: ModelSpec, can: Abilities) -> None:
    url = urlsplit(str(spec.args.get("base_url", "")))
    if spec.backend.startswith("local-") and not (url.scheme in ("http", "https") and url.netloc):
        raise InputError(
            f"--{spec.role}_args needs the server's address, as in "
            "base_url=http://localhost:8000/v1/chat/completions,model=NAME."
        )
    if can.needs_messages and not spec.chat_template:
        raise InputError(f"{spec.backend} takes chat messages. Leave out --no_chat_template.")
    if can.speaks_openai_chat:
        from tellback.models.served.server import ServerArguments

        ServerArguments.parse(spec.args)


def _check_checkpoint(spec: ModelSpec, can: Abilities) -> None:
    if not spec.args.get("pretrained"):
        raise InputError(f"--{spec.role}_args names no checkpoint. Add pretrained=NAME_OR_FOLDER.")
    import torch

    from tellback.models import adapters, pretrained

    dtype, spellings = (
        str(spec.args.get("dtype", "auto")),
        ["auto", "float32", "bfloat16", "float16"],
    )
    if can.uses_vllm:
        is_known = dtype in (*spellings, "half", "float")
    else:
        is_known = dtype == "auto" or isinstance(getattr(torch, dtype, None), torch.dtype)
    if not is_known:
        raise unknown("dtype", dtype, spellings)
    # The harness would take an unknown device for "any", and run somewhere else.
    device_type, _, index = str(spec.device or "cpu").partition(":")
    module = getattr(torch, device_type, None)
    if not hasattr(module, "device_count") or not (index or "0").isdigit():
        raise unknown("device", spec.device, ["cpu", "cuda", "cuda:0", "mps"])
    if int(index or 0) >= module.device_count():  # type: ignore[union-attr]
        raise InputError(f"There is no device {spec.device} here. Choose another with --device.")
    pretrained.load_config(spec)
    holder = pretrained.read_traits(spec, sees_images(spec)).chat.holder
    pretrained.check_processor_args(holder, spec.processor_args)
    if can.uses_vllm and (adapter := adapters.adapter_folder(spec)):
        adapters.vllm_arguments(adapter, dict(spec.args))
