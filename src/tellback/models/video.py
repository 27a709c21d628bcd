"""The ways in which the frames of a clip are sent to a model."""

from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import TYPE_CHECKING, Any, Literal, Self, TypedDict

from PIL import Image

from tellback.utils.media.clips import FrameTimes, Sampling
from tellback.utils.media.frames import Frame
from tellback.utils.media.images import LazyImage

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

VideoMode = Literal["native", "timed_frames", "frames"]
VideoInput = Literal["auto", VideoMode]
_MODE_DESCRIPTIONS: dict[VideoMode, str] = {
    "native": "a video",
    "timed_frames": "images with their times",
    "frames": "images without their times",
}
_FINE_RATE = 1000.0  # frames a second, at which a frame's number is its time in milliseconds


@dataclass(frozen=True)
class VideoFrames:
    mode: VideoMode
    times: FrameTimes

    @classmethod
    def from_images(cls, images: Sequence[LazyImage], mode: VideoInput) -> Self | None:
        """Returns the mode and the times of images that are a clip's frames, or None for other
        images. `auto` becomes `timed_frames`, which every model can take."""
        if not (images and isinstance(first := images[0].source, Frame)):
            return None
        return cls("timed_frames" if mode == "auto" else mode, first.clip.times)

    @property
    def labels(self) -> list[str]:
        """The text before each frame."""
        if self.mode != "timed_frames":
            return [""] * len(self.times.seconds)
        first, *others = (f"\nFrame at {seconds:.2f} seconds:" for seconds in self.times.seconds)
        return [f"The video lasts {self.times.duration:.2f} seconds.{first}", *others]


def is_native(video: VideoFrames | None) -> bool:
    """Returns whether a clip is sent as a video, and not as separate images."""
    return video is not None and video.mode == "native"


def describe_video_input(mode: VideoMode, sampling: Sampling) -> str:
    """Describes for the user how clips are sampled and sent to the model."""
    rate = f", {sampling.fps:g} a second" if sampling.fps else ""
    return f"{_MODE_DESCRIPTIONS[mode]} (video_input={mode}; up to {sampling.frames} frames{rate})"


class VideoMetadata(TypedDict):
    """The fields of transformers' class of this name."""

    total_num_frames: int
    fps: float
    duration: float
    frames_indices: list[int]
    width: int
    height: int


@dataclass(frozen=True)
class NativeVideo:
    """A clip as a video processor takes it: the chosen frames, with their true times."""

    frames: "NDArray[np.uint8]"  # frames × height × width × 3
    metadata: VideoMetadata


def build_native_video(
    images: Sequence[Image.Image], times: FrameTimes, processor: Any
) -> NativeVideo:
    """Stacks a clip's frames into the array and the metadata that a video processor takes."""
    import numpy as np

    rate, total, indices = _number_frames(times)
    # A processor that merges frames fills its last set by repeating, but some refuse a lone frame.
    if len(images) == 1:
        repeats = getattr(processor.video_processor, "temporal_patch_size", 1)
        images, indices = [images[0]] * repeats, indices * repeats
    width, height = size = images[0].size  # joined files may change it
    metadata = VideoMetadata(
        total_num_frames=total,
        fps=rate,
        duration=times.duration,
        frames_indices=indices,
        width=width,
        height=height,
    )
    return NativeVideo(np.stack([np.asarray(image.resize(size)) for image in images]), metadata)


def _number_frames(times: FrameTimes) -> tuple[float, int, list[int]]:
    """Returns the frame rate, the frame count and the indices from which a processor derives times.
    At a variable rate those times would be wrong, so frames are then numbered by milliseconds."""
    rate = float(Fraction(times.total_frames / times.duration).limit_denominator(1001))
    pairs = zip(times.positions, times.seconds, strict=True)
    if rate and all(abs(position / rate - seconds) < 1 / _FINE_RATE for position, seconds in pairs):
        return rate, times.total_frames, list(times.positions)
    indices = [round(seconds * _FINE_RATE) for seconds in times.seconds]
    return _FINE_RATE, round(times.duration * _FINE_RATE), indices
