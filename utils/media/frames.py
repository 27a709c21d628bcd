"""Samples a clip's frames evenly in time, and decodes them as images."""

import math
import threading
from array import array
from dataclasses import dataclass, replace
from functools import cache
from itertools import dropwhile
from pathlib import Path
from typing import Any

from PIL import Image
from pydantic import TypeAdapter

from tellback.utils.errors import InputError
from tellback.utils.files import digest, file_digest
from tellback.utils.files.remembered import load_or_compute
from tellback.utils.media.clips import Clip, Sampling, choose_frames, open_video
from tellback.utils.media.colours import convert_frame_to_rgb, needs_mapping
from tellback.utils.media.images import FileStamp, LazyImage, read_file_stamp

VIDEO_SUFFIXES = (
    *(".mp4", ".m4v", ".mov", ".webm", ".mkv", ".avi"),
    *(".mpg", ".mpeg", ".ts", ".ogv", ".flv", ".wmv"),
)
_MAX_FULLY_CHECKED_DURATION = 60  # seconds
_SCALED = "scaled by tellback"  # a key in the `info` of a frame that was scaled down
_MAPPED = "colours mapped by tellback"  # and of one that was HDR or had a wide gamut
# What is cached on disk is valid only for this code.
_SOURCES = ("clips.py", "colours.py", "frames.py", "images.py")
_SOURCE_DIGESTS = [file_digest(Path(__file__).with_name(name)) for name in _SOURCES]
_CLIP, _TEXT = TypeAdapter(Clip), TypeAdapter(str)
_last_clip = threading.local()
_digest_lock = threading.Lock()  # the decoder has threads of its own


@dataclass(frozen=True)
class Frame:
    clip: Clip
    index: int

    @property
    def seconds(self) -> float:
        """The frame's time from the start of its clip."""
        return self.clip.times.seconds[self.index]

    def decode(self) -> Image.Image:
        """Returns the frame's image. One pass decodes and caches all of the clip's frames."""
        if getattr(_last_clip, "clip", None) != self.clip:
            _last_clip.clip = _last_clip.frames = None
            _last_clip.frames, _last_clip.clip = decode(self.clip), self.clip
        frame: Image.Image = _last_clip.frames[self.index]
        return frame

    def digest(self) -> str:
        """Returns a hash of the clip's content and the frame's position."""
        with _digest_lock:
            return digest([clip_digest(self.clip), self.clip.times.positions[self.index]])


def sample_frames(path: str | Path, sampling: Sampling) -> list[LazyImage]:
    """Returns evenly spaced frames of a video, as images that are decoded on first use."""
    clip = _choose_frames_cached(Path(path).absolute(), read_file_stamp(Path(path)), sampling)
    return [LazyImage(Frame(clip, index)) for index in range(len(clip.times.positions))]


@cache
def _choose_frames_cached(path: Path, stamp: FileStamp, sampling: Sampling) -> Clip:
    key = [_SOURCE_DIGESTS, path, stamp, sampling]
    return load_or_compute("clips", key, _CLIP, lambda: choose_frames(path, stamp, sampling))


@cache
def clip_digest(clip: Clip) -> str:
    """Returns a hash of the clip's file, and of any pixel limit or colour mapping that applies."""
    key = [_SOURCE_DIGESTS, clip]
    return load_or_compute("clips", key, _TEXT, lambda: _validate_and_hash(clip))


def _validate_and_hash(clip: Clip) -> str:
    """Returns a clip's digest after checking that its frames decode (only the ends, if long)."""
    checked = clip
    is_long = clip.times.duration > _MAX_FULLY_CHECKED_DURATION
    if is_long and clip.timestamps and len(clip.timestamps) > 2:
        step = len(clip.timestamps) - 1
        times = replace(clip.times, positions=clip.times.positions[::step])
        checked = replace(clip, times=times, timestamps=clip.timestamps[::step])
    frames, content = decode(checked), file_digest(clip.path)
    if any(_MAPPED in frame.info for frame in frames):
        content = digest([content, _MAPPED])
    if clip.pixels and (checked is not clip or any(_SCALED in frame.info for frame in frames)):
        return digest([content, clip.pixels])
    return content


def decode(clip: Clip) -> list[Image.Image]:
    """Decodes a clip's sampled frames to RGB images, and raises if any is missing."""
    frames = _decode_by_seeking(clip) or _decode_sequentially(clip)
    if len(frames) < len(clip.times.positions):
        raise InputError(f"{clip.path}: some of its frames cannot be decoded. Replace the file.")
    return frames


def _decode_by_seeking(clip: Clip) -> list[Image.Image] | None:
    """Decodes the sampled frames by seeking, or returns None if seeking is not exact."""
    if clip.timestamps is None:
        return None
    images: list[Image.Image] = []
    with open_video(clip.path) as (container, stream):
        decoded, reached = container.decode(stream), clip.timestamps[0][1] - 1
        for wanted, keyframe in clip.timestamps:
            if keyframe > reached:
                container.seek(keyframe, stream=stream)
                decoded = container.decode(stream)
            frame = next((f for f in decoded if f.pts is None or f.pts >= wanted), None)
            if frame is None or frame.pts != wanted:
                return None
            images.append(_convert_frame(frame, stream, clip.pixels))
            reached = wanted
    return images


def _decode_sequentially(clip: Clip) -> list[Image.Image]:
    wanted = set(clip.times.positions)
    with open_video(clip.path) as (container, stream):
        packets = dropwhile(lambda packet: not packet.is_keyframe, container.demux(stream))
        frames = (frame for packet in packets for frame in packet.decode())
        numbered = zip(range(max(wanted) + 1), frames, strict=False)
        return [_convert_frame(frame, stream, clip.pixels) for i, frame in numbered if i in wanted]


def _convert_frame(frame: Any, stream: Any, max_pixels: int | None) -> Image.Image:
    """Returns a PyAV frame as an upright RGB image, scaled down to at most `max_pixels`."""
    image = _orient_frame(frame, stream)
    if needs_mapping(frame):
        image.info[_MAPPED] = True
    if max_pixels is None or image.width * image.height <= max_pixels:
        return image
    scale = math.sqrt(max_pixels / (image.width * image.height))
    size = max(1, int(image.width * scale + 1e-6)), max(1, int(image.height * scale + 1e-6))
    image = image.resize(size, Image.Resampling.BICUBIC)
    image.info[_SCALED] = True
    return image


def _orient_frame(frame: Any, stream: Any) -> Image.Image:
    """Returns a frame as an RGB image with its pixel aspect ratio, rotation and mirror applied."""
    width = round(frame.width * min(4, stream.sample_aspect_ratio or 1))
    image = convert_frame_to_rgb(frame, max(1, width))
    matrix = frame.side_data.get("DISPLAYMATRIX")
    a, b, _, c, d, *_ = array("i", bytes(matrix)) if matrix is not None else (1, 0, 0, 0, 1)
    if a * d >= b * c:
        return image.rotate(frame.rotation, expand=True) if frame.rotation else image
    # A mirror image. Without the mirror, what is left is a rotation.
    image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    return image.rotate(round(math.degrees(math.atan2(b, -a))), expand=True)
