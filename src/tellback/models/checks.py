"""What can be found out about a model without loading it, including mistakes in its settings."""

import math
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from more_itertools import map_reduce, unique_everseen

from tellback.models.generation import Decoding
from tellback.models.settings import RequestSettings, arguments_of
from tellback.models.spec import ModelSpec
from tellback.models.video import VideoInput, VideoMode
from tellback.utils.arguments import setting_of
from tellback.utils.errors import InputError, first_few
from tellback.utils.media.images import ImageFile, LazyImage

_USUAL_SIDE, _USUAL_RATIO = 32, 10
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
        raise InputError(
            f"--{setting_of(spec.role, 'processor_args')} need --{spec.role} hf-multimodal or "
            "vllm-vlm. Leave them out."
        )
    if "max_think_toks" in spec.args:
        flag = setting_of(spec.role, "gen_kwargs")
        raise InputError(f"max_think_toks is a generation setting. Move it to --{flag}.")
    if not spec.in_memory:
        backend.check_arguments(spec)
    _ = spec.identity, spec.engine_key, spec.loaded_from  # while the files are sure to be there
    if spec.has_files and not backend.accounts_for_weights():
        _check_nothing_is_left_out(spec)
    if spec.in_memory and spec.chat_template and (defaults := backend.checkpoint_defaults(spec)):
        defaults.chat.check_template(spec.name)


def _check_nothing_is_left_out(spec: ModelSpec) -> None:
    """A back end that loads in its own way looks only for the usual files."""
    sources = spec.sources
    adapter = sources.adapter_files[bool(sources.is_adapter_named) :]
    others = sources.unexplained if sources.weight_files else []
    if left_out := [*(f"{sources.adapter}/{name}" for name in adapter), *others]:
        raise InputError(
            f"--{spec.role} {spec.backend} would not load {first_few(left_out)}. Use the hf or "
            f"vllm back ends, or name in ignore_weights=PATTERN what is no part of the model."
        )


def check_images_fit(spec: ModelSpec, images: Iterable[LazyImage]) -> None:
    """Tries the processor on the images of odd shapes, which are those that it may reject."""
    if spec.loads_processor and spec.backend_kind.accounts_for_weights():
        files = unique_everseen(i.source for i in images if isinstance(i.source, ImageFile))
        odd = (file for file in files if _is_odd(*file.size))
        spec.checkpoint.check_images(
            map_reduce(odd, lambda file: file.size, lambda file: file.name)
        )


def _is_odd(width: int, height: int) -> bool:
    shorter, longer = sorted([width, height])
    return shorter < _USUAL_SIDE or longer > _USUAL_RATIO * shorter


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
    name = spec.sources.weights if spec.has_files else spec.args.get("pretrained")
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
