"""Frames of a clip, sampled evenly in time and handed over as images."""

import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from PIL import Image
from pydantic import TypeAdapter

from tellback.utils.clip import Clip, choose
from tellback.utils.clip import Sampling as Sampling
from tellback.utils.files import cache_folder, digest, file_digest, replacing
from tellback.utils.frames import SCALED, decode
from tellback.utils.media import CORRECTED, LazyImage, Stamp, content_digest, file_stamp

VIDEO_SUFFIXES = (
    ".mp4",
    ".m4v",
    ".mov",
    ".webm",
    ".mkv",
    ".avi",
    ".mpg",
    ".mpeg",
    ".ts",
    ".ogv",
    ".flv",
    ".wmv",
)
_LONGEST_CHECKED_WHOLE = 60  # seconds
_SOURCES = ("video.py", "clip.py", "frames.py", "timeline.py", "media.py")
_CODE = [file_digest(Path(__file__).with_name(name)) for name in _SOURCES]
_CLIP, _TEXT = TypeAdapter(Clip), TypeAdapter(str)
_last_clip = threading.local()
_checking = threading.Lock()  # the decoder has threads of its own
T = TypeVar("T")


@dataclass(frozen=True)
class Frame:
    clip: Clip
    index: int

    @property
    def seconds(self) -> float:
        return self.clip.times.seconds[self.index]

    def decode(self) -> Image.Image:
        # A clip's frames are asked for one after another, and one pass decodes them all.
        if getattr(_last_clip, "clip", None) != self.clip:
            _last_clip.clip = _last_clip.frames = None
            _last_clip.frames, _last_clip.clip = decode(self.clip), self.clip
        frame: Image.Image = _last_clip.frames[self.index]
        return frame

    def digest(self) -> str:
        with _checking:
            return digest([_digest(self.clip), self.clip.times.positions[self.index]])


def sample_frames(path: str | Path, sampling: Sampling) -> list[LazyImage]:
    clip = _chosen(Path(path).absolute(), file_stamp(Path(path)), sampling)
    return [LazyImage(Frame(clip, index)) for index in range(len(clip.times.positions))]


@cache
def _chosen(path: Path, stamp: Stamp, sampling: Sampling) -> Clip:
    return _remembered(_CLIP, choose, path, stamp, sampling)


@cache
def _digest(clip: Clip) -> str:
    return _remembered(_TEXT, _checked_digest, clip)


def _checked_digest(clip: Clip) -> str:
    """Of a long clip only the ends are tried, and the rest is decoded while the model works."""
    tried = clip
    if clip.timestamps and clip.times.duration > _LONGEST_CHECKED_WHOLE and clip.timestamps[2:]:
        step = len(clip.timestamps) - 1
        times = replace(clip.times, positions=clip.times.positions[::step])
        tried = replace(clip, times=times, timestamps=clip.timestamps[::step])
    whole = content_digest(clip.path, frames := decode(tried))
    if clip.pixels and (tried is not clip or any(SCALED in frame.info for frame in frames)):
        whole = digest([whole, clip.pixels])
    return digest([whole, CORRECTED]) if clip.is_irregular else whole


def _remembered(kind: TypeAdapter[T], work: Callable[..., T], *given: Any) -> T:
    """Reading through a set of long clips takes many minutes, so that is done only once."""
    name = digest([_CODE, given])
    path = cache_folder() / "clips" / name[:2] / name
    with suppress(OSError, ValueError):
        return kind.validate_json(path.read_bytes())
    result = work(*given)
    with suppress(OSError, ValueError), replacing(path, durable=False) as stream:
        stream.write(kind.dump_json(result))
    return result
