"""Frames of a clip, sampled evenly in time and handed over as images."""

import math
import threading
from array import array
from bisect import bisect_right
from dataclasses import dataclass
from functools import cache
from itertools import dropwhile
from pathlib import Path
from typing import Any

from PIL import Image

from tellback.utils.errors import InputError
from tellback.utils.files import digest
from tellback.utils.media import CORRECTED, LazyImage, Stamp, content_digest, file_stamp
from tellback.utils.timeline import opened, read_timeline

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
    is_irregular: bool  # it starts between keyframes, or its timestamps restart
    seconds: tuple[float, ...]  # when each chosen frame is shown


@dataclass(frozen=True)
class Frame:
    clip: Clip
    index: int

    @property
    def seconds(self) -> float:
        return self.clip.seconds[self.index]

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
    whole = content_digest(clip.path, _decode(clip))
    return digest([whole, CORRECTED]) if clip.is_irregular else whole


@cache
def _choose(path: Path, stamp: Stamp, sampling: Sampling) -> Clip:
    timeline, tick = read_timeline(path)
    shown = sorted(timeline.stamps)
    span = timeline.end - shown[0]
    count = sampling.count(span * tick)
    middles = (math.floor(shown[0] + (part + 0.5) * span / count) for part in range(count))
    chosen = (
        range(len(shown)) if len(shown) <= count else {bisect_right(shown, t) - 1 for t in middles}
    )
    positions, starts = tuple(sorted(chosen)), [shown[0], *sorted(timeline.keyframes)]
    pairs = tuple((shown[p], starts[bisect_right(starts, shown[p]) - 1]) for p in positions)
    is_irregular = timeline.starts_late or bool(timeline.shift)
    seconds = tuple((shown[position] - shown[0]) * tick for position in positions)
    return Clip(path, stamp, positions, pairs if timeline.can_seek else None, is_irregular, seconds)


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
    with opened(clip.path) as (container, stream):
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
    with opened(clip.path) as (container, stream):
        packets = dropwhile(lambda packet: not packet.is_keyframe, container.demux(stream))
        frames = (frame for packet in packets for frame in packet.decode())
        numbered = zip(range(max(wanted) + 1), frames, strict=False)
        return [_upright(frame, stream) for position, frame in numbered if position in wanted]


def _upright(frame: Any, stream: Any) -> Image.Image:
    width = round(frame.width * min(4, stream.sample_aspect_ratio or 1))
    image: Image.Image = frame.to_image(width=max(1, width), height=frame.height)
    matrix = frame.side_data.get("DISPLAYMATRIX")
    a, b, _, c, d, *_ = array("i", bytes(matrix)) if matrix is not None else (1, 0, 0, 0, 1)
    if a * d >= b * c:
        return image.rotate(frame.rotation, expand=True) if frame.rotation else image
    # A mirror image. Without the mirror, what is left is a rotation.
    image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    image = image.rotate(round(math.degrees(math.atan2(b, -a))), expand=True)
    image.info[CORRECTED] = True
    return image
