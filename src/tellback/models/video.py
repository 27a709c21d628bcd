"""How a request's images, if they are the frames of a clip, reach the model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Self

from tellback.utils.media.clips import Sampling, Times
from tellback.utils.media.frames import Frame
from tellback.utils.media.images import LazyImage

VideoMode = Literal["native", "timed_frames", "frames"]
VideoInput = Literal["auto", VideoMode]
_WORDS: dict[VideoMode, str] = {
    "native": "a video",
    "timed_frames": "images with their times",
    "frames": "images without their times",
}


@dataclass(frozen=True)
class VideoFrames:
    way: VideoMode
    times: Times

    @classmethod
    def of(cls, images: Sequence[LazyImage], way: VideoInput) -> Self | None:
        """Before a model is known, `auto` stands for the way that all of them can take."""
        if not (images and isinstance(first := images[0].source, Frame)):
            return None
        return cls("timed_frames" if way == "auto" else way, first.clip.times)

    @property
    def labels(self) -> list[str]:
        """The text before each frame."""
        if self.way != "timed_frames":
            return [""] * len(self.times.seconds)
        first, *others = (f"\nFrame at {own:.2f} seconds:" for own in self.times.seconds)
        return [f"The video lasts {self.times.duration:.2f} seconds.{first}", *others]

    @property
    def key(self) -> list[object]:
        """What it adds to the key of a reply. Bare frames add nothing, as in release 0.1.0."""
        return [] if self.way == "frames" else [self.way, self.labels]


def is_native(footage: VideoFrames | None) -> bool:
    return footage is not None and footage.way == "native"


def described(way: VideoMode, sampling: Sampling) -> str:
    rate = f", {sampling.fps:g} a second" if sampling.fps else ""
    return f"{_WORDS[way]} (video_input={way}; up to {sampling.frames} frames{rate})"
