"""Which frames of a clip are taken, and when each is shown."""

import math
from bisect import bisect_right
from dataclasses import dataclass
from pathlib import Path

from tellback.utils.media import Stamp
from tellback.utils.timeline import read_timeline


@dataclass(frozen=True)
class Sampling:
    frames: int  # the count, or with a rate, the cap
    fps: float | None = None
    pixels: int | None = None  # of a frame, at most

    def count(self, seconds: float) -> int:
        return (
            self.frames if self.fps is None else min(self.frames, max(1, round(seconds * self.fps)))
        )


@dataclass(frozen=True)
class Times:
    """Of the chosen frames, in the order shown."""

    positions: tuple[int, ...]
    seconds: tuple[float, ...]
    total_frames: int  # of the whole clip
    duration: float


@dataclass(frozen=True)
class Clip:
    path: Path
    stamp: Stamp
    times: Times
    # Each chosen frame's timestamp, with that of the keyframe before it; None if the file has none.
    timestamps: tuple[tuple[int, int], ...] | None
    is_irregular: bool  # it starts between keyframes, or its timestamps restart
    pixels: int | None


def choose(path: Path, stamp: Stamp, sampling: Sampling) -> Clip:
    """The frame on screen in the middle of each equal part of the clip; none is repeated."""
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
    times = Times(positions, seconds, len(shown), span * tick)
    timestamps = pairs if timeline.can_seek else None
    return Clip(path, stamp, times, timestamps, is_irregular, sampling.pixels)
