"""Validates a model's spec and inspects the model, without loading its weights."""

import math
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from more_itertools import map_reduce, unique_everseen

from tellback.models.backends.base import UnknownBackend
from tellback.models.backends.registry import backend_of
from tellback.models.backends.vllm_settings import build_sampling_arguments
from tellback.models.backends.vllm_sharing import get_engine_key
from tellback.models.defaults import read_checkpoint_defaults
from tellback.models.generation import Decoding
from tellback.models.model_class import is_multimodal
from tellback.models.record import LoadedFrom
from tellback.models.settings import RequestSettings, get_thinking_arguments
from tellback.models.spec import ModelSpec
from tellback.models.video import VideoInput, VideoMode
from tellback.utils.arguments import role_setting_name
from tellback.utils.errors import InputError, join_few
from tellback.utils.media.images import ImageFile, LazyImage

_MIN_SIDE, _MAX_ASPECT_RATIO = 32, 10
_SIZE_IN_NAME = re.compile(r"(?<![a-z0-9.])(\d+(?:\.\d+)?)([mb])(?![a-z0-9])", re.IGNORECASE)


def check_spec(spec: ModelSpec, *, shows_images: bool) -> None:
    """Raises InputError if a model's arguments are invalid, or it cannot take needed images."""
    backend = backend_of(spec)
    if spec.in_memory and isinstance(backend, UnknownBackend):
        raise InputError(
            f"The {spec.role} is a {spec.backend_name}. Give a backend's name, a harness model or "
            "a transformers model."
        )
    if shows_images and not takes_images(spec):
        raise InputError(
            f"--{spec.role} {spec.backend_name} takes no images. Use hf-multimodal, vllm-vlm or "
            "local-chat-completions."
        )
    if spec.processor_args and not spec.loads_processor:
        raise InputError(
            f"--{role_setting_name(spec.role, 'processor_args')} need --{spec.role} hf-multimodal "
            "or vllm-vlm. Leave them out."
        )
    if "max_think_toks" in spec.args:
        flag = role_setting_name(spec.role, "gen_kwargs")
        raise InputError(f"max_think_toks is a generation setting. Move it to --{flag}.")
    if not spec.in_memory:
        backend.validate(spec)
    # These are cached now, while the files are sure to be there.
    _ = spec.identity, get_engine_key(spec), get_loaded_from(spec)
    if spec.has_files and not backend.verifies_weights:
        _check_no_weights_ignored(spec)
    if spec.in_memory and spec.chat_template and (defaults := read_checkpoint_defaults(spec)):
        defaults.chat.check_template(spec.name)


def takes_images(spec: ModelSpec) -> bool:
    """Returns whether images in a request reach the model."""
    return is_multimodal(spec) and not backend_of(spec).drops_images


def get_loaded_from(spec: ModelSpec) -> LoadedFrom | None:
    """Returns where each part of the model comes from, or None unless tellback loads its files."""
    if spec.cached_loaded_from is None and spec.has_files:
        backend = backend_of(spec)
        if backend.verifies_weights:
            spec.cached_loaded_from = backend.open_checkpoint(spec).describe_sources()
    return spec.cached_loaded_from


def _check_no_weights_ignored(spec: ModelSpec) -> None:
    """Raises if the checkpoint has weights that a backend with its own loader would ignore."""
    sources = spec.sources
    # Such a backend loads the main file of an adapter that `peft` names, and no other.
    adapter = sources.adapter_files[1:] if sources.is_adapter_named else sources.adapter_files
    others = sources.unexplained if sources.weight_files else []
    if ignored := [*(f"{sources.adapter}/{name}" for name in adapter), *others]:
        raise InputError(
            f"--{spec.role} {spec.backend} would not load {join_few(ignored)}. Use the hf or "
            f"vllm backends, or name in ignore_weights=PATTERN what is no part of the model."
        )


def check_images_fit(spec: ModelSpec, images: Iterable[LazyImage]) -> None:
    """Raises if the model's processor rejects an image. Only tries images of extreme shapes."""
    if spec.loads_processor and backend_of(spec).verifies_weights:
        files = unique_everseen(i.source for i in images if isinstance(i.source, ImageFile))
        extreme = (file for file in files if _is_extreme_shape(*file.size))
        backend_of(spec).open_checkpoint(spec).check_images(
            map_reduce(extreme, lambda file: file.size, lambda file: file.name)
        )


def _is_extreme_shape(width: int, height: int) -> bool:
    """Returns whether an image has a very short side, or an extreme aspect ratio."""
    shorter, longer = sorted([width, height])
    return shorter < _MIN_SIDE or longer > _MAX_ASPECT_RATIO * shorter


def resolve_settings(
    spec: ModelSpec, requested: Decoding, *, shows_images: bool
) -> RequestSettings:
    """Resolves the settings with which a stage's requests are sent to a model. Reads only small
    files, since a stage whose replies are all cached loads no model."""
    settings = RequestSettings.resolve(
        requested,
        get_thinking_arguments(spec.backend) | dict(spec.args),
        read_checkpoint_defaults(spec),
        is_reader=spec.is_reader,
        templated=spec.chat_template,
        shows_images=shows_images,
    )
    if backend_of(spec).runtime == "vllm":
        build_sampling_arguments(settings.decoding)  # raises for a setting that vLLM lacks
    return settings


def resolve_video_mode(spec: ModelSpec, requested: VideoInput) -> VideoMode:
    """Returns how clips are sent to the model. Raises if it cannot take the requested mode."""
    if requested == "auto":
        # A server does not say whether its model takes video.
        if backend_of(spec).is_server or _explain_no_native_video(spec):
            return "timed_frames"
        return "native"
    if requested == "native" and (reason := _explain_no_native_video(spec)):
        raise InputError(
            f"{spec.name} cannot take video_input=native, because {reason}. Use "
            "video_input=timed_frames, which works on any image backend."
        )
    return requested


def _explain_no_native_video(spec: ModelSpec) -> str | None:
    """Returns why the model cannot take a clip as a video, or None if it can."""
    backend = backend_of(spec)
    is_vllm = backend.runtime == "vllm"
    is_data_parallel = is_vllm and getattr(spec.backend, "data_parallel_size", 1) != 1
    if not backend.takes_native_video or is_data_parallel:
        return "its backend takes only images"
    if (defaults := read_checkpoint_defaults(spec)) is None:
        return None
    chat = defaults.chat
    if not getattr(chat.processor, "video_processor", None):
        return "it has no video processor"
    if spec.chat_template and not chat.supports_video:
        return "its chat template has no place for a video"
    if is_vllm and type(chat.processor).__name__ == "SmolVLMProcessor":
        return "vLLM takes only images for this family"
    return None


def count_parameters(spec: ModelSpec) -> int | None:
    """Returns the number of parameters, from a name such as `…-7B-…` or from local weight files."""
    name = spec.sources.weights if spec.has_files else spec.args.get("pretrained")
    name = str(name or spec.name)
    if size_match := _SIZE_IN_NAME.search(Path(name).name):
        return round(float(size_match[1]) * (1e9 if size_match[2] in "bB" else 1e6))
    from safetensors import SafetensorError, safe_open

    total = 0
    for file in Path(name).expanduser().glob("*.safetensors"):
        with suppress(SafetensorError, OSError), safe_open(file, "numpy") as tensors:
            names = tensors.keys()
            total += sum(math.prod(tensors.get_slice(key).get_shape()) for key in names)
    return total or None
