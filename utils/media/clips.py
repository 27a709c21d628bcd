"""Chooses which frames of a video clip to sample, and finds their timestamps."""

import math
from array import array
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tellback.utils import limits
from tellback.utils.errors import InputError, RunError
from tellback.utils.media.images import FileStamp

# FFmpeg would also follow a playlist to other files, or render a text file as a video.
_CONTAINERS = "mov,mp4,matroska,webm,avi,mpeg,mpegts,ogg,flv,asf,gif"


@dataclass(frozen=True)
class Sampling:
    frames: int  # how many to take; with `fps`, the most to take
    fps: float | None = None
    pixels: int | None = None  # the most that a frame may have

    def count_frames(self, seconds: float) -> int:
        """Returns how many frames to sample from a clip of this duration."""
        if self.fps is None:
            return self.frames
        return min(self.frames, max(1, round(seconds * self.fps)))


@dataclass(frozen=True)
class FrameTimes:
    """The positions and times of the chosen frames, in playing order."""

    positions: tuple[int, ...]
    seconds: tuple[float, ...]
    total_frames: int  # of the whole clip
    duration: float


@dataclass(frozen=True)
class Clip:
    path: Path
    stamp: FileStamp
    times: FrameTimes
    # Each chosen frame's timestamp, with that of the keyframe before it; None if the file has none.
    timestamps: tuple[tuple[int, int], ...] | None
    pixels: int | None


def choose_frames(path: Path, stamp: FileStamp, sampling: Sampling) -> Clip:
    """Chooses the frame in the middle of each equal part of the clip, without repeats."""
    timeline, tick = read_timeline(path)
    frame_times = sorted(timeline.stamps)
    span = timeline.end - frame_times[0]
    count = sampling.count_frames(span * tick)
    middles = (math.floor(frame_times[0] + (part + 0.5) * span / count) for part in range(count))
    if len(frame_times) <= count:
        chosen = set(range(len(frame_times)))
    else:
        chosen = {bisect_right(frame_times, middle) - 1 for middle in middles}
    positions, starts = tuple(sorted(chosen)), [frame_times[0], *sorted(timeline.keyframes)]
    chosen_times = [frame_times[position] for position in positions]
    pairs = tuple((time, starts[bisect_right(starts, time) - 1]) for time in chosen_times)
    seconds = tuple((time - frame_times[0]) * tick for time in chosen_times)
    times = FrameTimes(positions, seconds, len(frame_times), span * tick)
    timestamps = pairs if timeline.can_seek else None
    return Clip(path, stamp, times, timestamps, sampling.pixels)


@contextmanager
def open_video(path: Path) -> Iterator[tuple[Any, Any]]:
    """Yields a video's PyAV container and stream, and turns PyAV's errors into tellback's."""
    import av

    options = {"format_whitelist": _CONTAINERS, "protocol_whitelist": "file"}
    # PyAV 18 fails on a title that is not UTF-8. PyAV 19 does not, and lacks this argument.
    extra_options: Any = {"metadata_errors": "ignore"} if av.__version__.startswith("18.") else {}
    try:
        with av.open(f"file:{path}", container_options=options, **extra_options) as container:
            stream: Any = container.streams.best("video")
            if stream is None or stream.codec_context is None:
                raise InputError(f"{path}: holds no video frames. Replace the file.")
            if stream.codec_context.width * stream.codec_context.height > limits.IMAGE_PIXELS:
                raise InputError(
                    f"{path}: has more than {limits.IMAGE_PIXELS:,} pixels. Scale it down."
                )
            stream.codec_context.thread_type = "AUTO"
            yield container, stream
    except InputError:
        raise
    except av.FFmpegError as error:
        raise InputError(f"{path}: not a readable video ({error.strerror}). Replace it.") from None
    except Exception as error:
        raise RunError(
            f"PyAV {av.__version__} failed while it read {path} ({type(error).__name__}: {error}). "
            "The decoder reported no fault in the file, so try another version of the package av."
        ) from error


@dataclass
class Timeline:
    """When each of a stream's frames is shown, in the stream's own ticks."""

    stamps: "array[int]" = field(default_factory=lambda: array("q"))
    keyframes: list[int] = field(default_factory=list)
    end: int = 0
    can_seek: bool = True
    has_begun: bool = False
    starts_late: bool = False  # frames before its first keyframe cannot be decoded
    shift: int = 0  # for files that were joined, and whose times start again
    _last_decoded: int | None = None

    def add_packet(self, packet: Any) -> None:
        """Records the time of a video packet's frame, unless the frame cannot be decoded."""
        self.has_begun |= packet.is_keyframe
        if not self.has_begun:
            self.starts_late = True
            return
        time = packet.dts if packet.pts is None else packet.pts
        if packet.dts is not None:
            time_restarts = self._last_decoded is not None and packet.dts < self._last_decoded
            if time_restarts and packet.is_keyframe:
                self.shift = self.end - time
            self._last_decoded = packet.dts
        self.can_seek &= packet.pts is not None and not self.shift
        stamp = self.end if time is None else time + self.shift
        if self.starts_late and self.stamps and stamp < self.stamps[0]:
            return  # it depends on a frame from before the start
        self.stamps.append(stamp)
        self.end = max(self.end, stamp + (packet.duration or 1))
        if packet.is_keyframe:
            self.keyframes.append(stamp)


def read_timeline(path: Path) -> tuple[Timeline, float]:
    """Returns a video's timeline and its tick in seconds, from packets, as headers can be wrong."""
    timeline, last_second = Timeline(), 0.0
    with open_video(path) as (container, stream):
        timeline.can_seek = container.format.name != "avi"
        for packet in container.demux():
            is_video_packet = packet.size and packet.stream.index == stream.index
            if is_video_packet and packet.is_discard:  # hidden by an edit list, maybe the keyframe
                timeline.has_begun |= packet.is_keyframe
            if not packet.size or packet.is_discard:
                continue
            if (time := packet.dts if packet.pts is None else packet.pts) is not None:
                ending = (time + (packet.duration or 0)) * packet.time_base
                last_second = max(last_second, float(ending))
            if is_video_packet:
                timeline.add_packet(packet)
        tick, declared = float(stream.time_base), (container.duration or 0) / 1e6
    if not timeline.stamps:
        raise InputError(f"{path}: holds no video frames. Replace the file.")
    if last_second < 0.9 * declared - 0.5 and not timeline.shift:
        raise InputError(
            f"{path}: ends at {last_second:.1f} s of {declared:.1f} s, so it was probably cut "
            "short. Copy it again."
        )
    return timeline, tick
