"""Which way of giving a clip a model takes."""

import re
from importlib import metadata

from tellback.models.backends import abilities
from tellback.models.checks import kind_of, traits_of
from tellback.models.spec import ModelSpec
from tellback.models.video import VideoInput, VideoMode
from tellback.utils.errors import InputError


def video_mode_for(spec: ModelSpec, asked: VideoInput) -> VideoMode:
    if asked == "auto":
        # Nothing tells whether the model behind a server takes video.
        is_local = not abilities(kind_of(spec)).is_served
        return "native" if is_local and not _bar_to_native(spec) else "timed_frames"
    if asked == "native" and (reason := _bar_to_native(spec)):
        raise InputError(
            f"{spec.name} cannot take video_input=native, because {reason}. Use "
            "video_input=timed_frames, which works on any image back end."
        )
    return asked


def _bar_to_native(spec: ModelSpec) -> str | None:
    can = abilities(kind_of(spec))
    if can.speaks_openai_chat:
        return None
    is_one_engine = can.uses_vllm and getattr(spec.backend, "data_parallel_size", 1) == 1
    traits = traits_of(spec) if can.is_plain_hf or can.is_network or is_one_engine else None
    if traits is None:
        return "its back end takes only images"
    if not getattr(traits.chat.holder, "video_processor", None):
        return "it has no video processor"
    if spec.chat_template and not traits.chat.has_a_place_for_video:
        return "its chat template has no place for a video"
    return _bar_in_vllm(type(traits.chat.holder).__name__) if can.uses_vllm else None


def _bar_in_vllm(processor: str) -> str | None:
    if processor == "SmolVLMProcessor":
        return "vLLM takes only images for this family"
    release = tuple(map(int, re.findall(r"\d+", metadata.version("vllm"))[:2]))
    if processor == "Qwen2_5_VLProcessor" and release < (0, 35):
        return "vLLM before 0.35 may drop the frames' times for this family"
    return None
