"""Frames of a clip, sampled evenly in time and handed over as images."""

import math
import threading
from array import array
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from PIL import Image

from tellback.utils import limits
from tellback.utils.errors import InputError
from tellback.utils.files import digest, file_digest
from tellback.utils.media import LazyImage, Stamp, file_stamp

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
# FFmpeg would also follow a playlist to other files, or render a text file as a video.
_CONTAINERS = "mov,mp4,matroska,webm,avi,mpeg,mpegts,ogg,flv,asf,gif"
_last_clip = threading.local()


@dataclass(frozen=True)
class Sampling:
    frames: int  # the count, or with a rate, the cap
    fps: float | None = None

    def count(self, seconds: float) -> int:
        return (
            self.frames if self.fps is None else min(self.frames, max(1, round(seconds * self.fps)))
        )


@dataclass(frozen=True)
class Clip:
    path: Path
    stamp: Stamp
    positions: tuple[int, ...]  # of the chosen frames, in the order shown
    # Their timestamps, each with that of the keyframe before it; None where the file has none.
    timestamps: tuple[tuple[int, int], ...] | None


@dataclass(frozen=True)
class Frame:
    clip: Clip
    index: int

    def decode(self) -> Image.Image:
        # A clip's frames are asked for one after another, and one pass decodes them all.
        if getattr(_last_clip, "clip", None) != self.clip:
            _last_clip.clip = _last_clip.frames = None
            _last_clip.frames, _last_clip.clip = _decode(self.clip), self.clip
        frame: Image.Image = _last_clip.frames[self.index]
        return frame

    def digest(self) -> str:
        with _checking:
            return digest([_checked_digest(self.clip), self.clip.positions[self.index]])


_checking = threading.Lock()  # the decoder has threads of its own


def sample_frames(path: str | Path, sampling: Sampling) -> list[LazyImage]:
    """The frame on screen in the middle of each equal part of the clip; none is repeated."""
    clip = _choose(Path(path), file_stamp(Path(path)), sampling)
    return [LazyImage(Frame(clip, index)) for index in range(len(clip.positions))]


@cache
def _checked_digest(clip: Clip) -> str:
    _decode(clip)
    return file_digest(clip.path)


@contextmanager
def _opened(path: Path) -> Iterator[tuple[Any, Any]]:
    import av

    options = {"format_whitelist": _CONTAINERS, "protocol_whitelist": "file"}
    try:
        with av.open(f"file:{path}", container_options=options) as container:
            stream: Any = container.streams.best("video")
            if stream is None or stream.codec_context is None:
                raise InputError(f"{path}: holds no video frames. Replace the file.")
            if stream.width * stream.height > limits.IMAGE_PIXELS:
                raise InputError(
                    f"{path}: more than {limits.IMAGE_PIXELS:,} pixels. Scale it down."
                )
            stream.thread_type = "AUTO"
            yield container, stream
    except av.FFmpegError as error:
        raise InputError(f"{path}: not a readable video ({error.strerror}). Replace it.") from None


@cache
def _choose(path: Path, stamp: Stamp, sampling: Sampling) -> Clip:
    """Read the packets' times without decoding, since many files misreport their frame count."""
    stamps, keyframes, timed, end, last_second = array("q"), [], True, 0, 0.0
    with _opened(path) as (container, stream):
        for packet in container.demux():
            time = packet.dts if packet.pts is None else packet.pts
            if not packet.size or packet.is_discard:
                continue
            if time is not None:
                last_second = max(
                    last_second, float((time + (packet.duration or 0)) * packet.time_base)
                )
            if packet.stream.index == stream.index:
                timed &= packet.pts is not None and container.format.name != "avi"
                stamps.append(time if time is not None else end)
                end = max(end, stamps[-1] + (packet.duration or 1))
                keyframes += [stamps[-1]] if packet.is_keyframe else []
        tick, promised = float(stream.time_base), (container.duration or 0) / 1e6
    if not stamps:
        raise InputError(f"{path}: holds no video frames. Replace the file.")
    if last_second < 0.9 * promised - 0.5:
        raise InputError(f"{path}: ends at {last_second:.1f} s of {promised:.1f} s. Copy it again.")
    shown = sorted(stamps)
    span = end - shown[0]
    count = sampling.count(span * tick)
    middles = (math.floor(shown[0] + (part + 0.5) * span / count) for part in range(count))
    chosen = (
        range(len(shown)) if len(shown) <= count else {bisect_right(shown, t) - 1 for t in middles}
    )
    positions, starts = tuple(sorted(chosen)), [shown[0], *sorted(keyframes)]
    pairs = tuple((shown[p], starts[bisect_right(starts, shown[p]) - 1]) for p in positions)
    return Clip(path, stamp, positions, pairs if timed else None)


def _decode(clip: Clip) -> list[Image.Image]:
    frames = _by_seeking(clip) or _in_one_pass(clip)
    if len(frames) < len(clip.positions):
        raise InputError(f"{clip.path}: some of its frames cannot be decoded. Replace the file.")
    return frames


def _by_seeking(clip: Clip) -> list[Image.Image] | None:
    """None if the container cannot seek to exactly these frames."""
    if clip.timestamps is None:
        return None
    images: list[Image.Image] = []
    with _opened(clip.path) as (container, stream):
        decoded, reached = container.decode(stream), clip.timestamps[0][1] - 1
        for wanted, keyframe in clip.timestamps:
            if keyframe > reached:
                container.seek(keyframe, stream=stream)
                decoded = container.decode(stream)
            frame = next((f for f in decoded if f.pts is None or f.pts >= wanted), None)
            if frame is None or frame.pts != wanted:
                return None
            images.append(_upright(frame, stream))
            reached = wanted
    return images


def _in_one_pass(clip: Clip) -> list[Image.Image]:
    wanted = set(clip.positions)
    with _opened(clip.path) as (container, stream):
        numbered = zip(range(max(wanted) + 1), container.decode(stream), strict=False)
        return [_upright(frame, stream) for position, frame in numbered if position in wanted]


def _upright(frame: Any, stream: Any) -> Image.Image:
    width = round(frame.width * min(4, stream.sample_aspect_ratio or 1))
    image: Image.Image = frame.to_image(width=max(1, width), height=frame.height)
    return image.rotate(frame.rotation, expand=True) if frame.rotation else image
