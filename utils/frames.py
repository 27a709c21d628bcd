"""Decode a clip's chosen frames: upright, and each scaled down before the next is decoded."""

import math
from array import array
from itertools import dropwhile
from typing import Any

from PIL import Image

from tellback.utils.clip import Clip
from tellback.utils.errors import InputError
from tellback.utils.media import CORRECTED
from tellback.utils.timeline import opened

SCALED = "scaled by tellback"


def decode(clip: Clip) -> list[Image.Image]:
    frames = _by_seeking(clip) or _in_one_pass(clip)
    if len(frames) < len(clip.times.positions):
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
            images.append(_picture(frame, stream, clip.pixels))
            reached = wanted
    return images


def _in_one_pass(clip: Clip) -> list[Image.Image]:
    wanted = set(clip.times.positions)
    with opened(clip.path) as (container, stream):
        packets = dropwhile(lambda packet: not packet.is_keyframe, container.demux(stream))
        frames = (frame for packet in packets for frame in packet.decode())
        numbered = zip(range(max(wanted) + 1), frames, strict=False)
        return [_picture(frame, stream, clip.pixels) for at, frame in numbered if at in wanted]


def _picture(frame: Any, stream: Any, most_pixels: int | None) -> Image.Image:
    image = _upright(frame, stream)
    if most_pixels is None or image.width * image.height <= most_pixels:
        return image
    scale = math.sqrt(most_pixels / (image.width * image.height))
    size = max(1, int(image.width * scale + 1e-6)), max(1, int(image.height * scale + 1e-6))
    image = image.resize(size, Image.Resampling.BICUBIC)
    image.info[SCALED] = True
    return image


def _upright(frame: Any, stream: Any) -> Image.Image:
    from av.video.reformatter import VideoReformatter

    width = round(frame.width * min(4, stream.sample_aspect_ratio or 1))
    # PyAV would keep a scaler for this thread. Its own threads do not survive a fork, so freeing it
    # would hang any forked child, such as a trainer's data loader.
    rgb: Any = VideoReformatter().reformat(frame, max(1, width), frame.height, "rgb24")
    image: Image.Image = rgb.to_image()
    matrix = frame.side_data.get("DISPLAYMATRIX")
    a, b, _, c, d, *_ = array("i", bytes(matrix)) if matrix is not None else (1, 0, 0, 0, 1)
    if a * d >= b * c:
        return image.rotate(frame.rotation, expand=True) if frame.rotation else image
    # A mirror image. Without the mirror, what is left is a rotation.
    image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    image = image.rotate(round(math.degrees(math.atan2(b, -a))), expand=True)
    image.info[CORRECTED] = True
    return image
