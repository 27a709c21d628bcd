"""What can be found out about a model without loading it, including mistakes in its settings."""

import math
import re
from contextlib import suppress
from pathlib import Path

from tellback.models.generation import Decoding
from tellback.models.settings import RequestSettings, arguments_of
from tellback.models.spec import ModelSpec
from tellback.models.video import VideoInput, VideoMode
from tellback.utils.errors import InputError

_SIZE_IN_NAME = re.compile(r"(?<![a-z0-9.])(\d+(?:\.\d+)?)([mb])(?![a-z0-9])", re.IGNORECASE)


def check_spec(spec: ModelSpec, *, shows_images: bool) -> None:
    backend = spec.backend_kind
    backend.check_model(spec)
    if shows_images and not backend.takes_images(spec):
        raise InputError(
            f"--{spec.role} {spec.backend_name} takes no images. Use hf-multimodal, vllm-vlm or "
            "local-chat-completions."
        )
    if spec.processor_args and not spec.loads_processor:
        raise InputError("--processor_args need --model hf-multimodal or vllm-vlm. Leave them out.")
    if "max_think_toks" in spec.args:
        flag = "--reader_gen_kwargs" if spec.is_reader else "--gen_kwargs"
        raise InputError(f"max_think_toks is a generation setting. Move it to {flag}.")
    if not spec.in_memory:
        backend.check_arguments(spec)
    _ = spec.identity  # finds the checkpoint, or says why not


def settings_for(spec: ModelSpec, asked: Decoding, *, shows_images: bool) -> RequestSettings:
    """Reads only small files, since a stage whose replies are stored loads no model."""
    backend = spec.backend_kind
    settings = RequestSettings.resolve(
        asked,
        arguments_of(spec.backend) | dict(spec.args),
        backend.checkpoint_defaults(spec),
        is_reader=spec.is_reader,
        templated=spec.chat_template,
        shows_images=shows_images,
    )
    backend.check_decoding(settings.decoding)
    return settings


def video_mode_for(spec: ModelSpec, asked: VideoInput) -> VideoMode:
    if asked == "auto":
        return spec.backend_kind.default_video_mode(spec)
    if asked == "native" and (reason := spec.backend_kind.why_no_native_video(spec)):
        raise InputError(
            f"{spec.name} cannot take video_input=native, because {reason}. Use "
            "video_input=timed_frames, which works on any image back end."
        )
    return asked


def parameter_count(spec: ModelSpec) -> int | None:
    """Read from a name such as `…-7B-…`, or else from a local checkpoint's headers."""
    name = spec.sources.weights if "base" in spec.revisions else spec.args.get("pretrained")
    name = str(name or spec.name)
    if stated := _SIZE_IN_NAME.search(Path(name).name):
        return round(float(stated[1]) * (1e9 if stated[2] in "bB" else 1e6))
    from safetensors import SafetensorError, safe_open

    total = 0
    for file in Path(name).expanduser().glob("*.safetensors"):
        with suppress(SafetensorError, OSError), safe_open(file, "numpy") as tensors:
            names = tensors.keys()
            total += sum(math.prod(tensors.get_slice(key).get_shape()) for key in names)
    return total or None
