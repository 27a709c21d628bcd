"""A clip as a video processor takes it: the frames that we chose, with their true times."""

from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, TypedDict

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from tellback.utils.media.clips import Times

_FINE_RATE = 1000.0


class Metadata(TypedDict):
    """The fields of transformers' `VideoMetadata`."""

    total_num_frames: int
    fps: float
    duration: float
    frames_indices: list[int]
    width: int
    height: int


@dataclass(frozen=True)
class Video:
    frames: NDArray[np.uint8]  # frames × height × width × 3
    metadata: Metadata


def video_of(images: Sequence[Image.Image], times: Times, processor: Any) -> Video:
    rate, total, indices = _numbering(times)
    # A processor that merges frames fills its last set by repeating, but some refuse a lone frame.
    if len(images) == 1:
        repeats = getattr(processor.video_processor, "temporal_patch_size", 1)
        images, indices = [images[0]] * repeats, indices * repeats
    width, height = size = images[0].size  # joined files may change it
    metadata = Metadata(
        total_num_frames=total,
        fps=rate,
        duration=times.duration,
        frames_indices=indices,
        width=width,
        height=height,
    )
    return Video(np.stack([np.asarray(image.resize(size)) for image in images]), metadata)


def _numbering(times: Times) -> tuple[float, int, list[int]]:
    """A processor takes a frame's time from its number and the rate. Where the rate varies, that
    would be wrong, so the frames are numbered by their milliseconds."""
    rate = float(Fraction(times.total_frames / times.duration).limit_denominator(1001))
    pairs = zip(times.positions, times.seconds, strict=True)
    if rate and all(abs(position / rate - seconds) < 1 / _FINE_RATE for position, seconds in pairs):
        return rate, times.total_frames, list(times.positions)
    indices = [round(seconds * _FINE_RATE) for seconds in times.seconds]
    return _FINE_RATE, round(times.duration * _FINE_RATE), indices
