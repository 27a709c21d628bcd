"""Images and clips as parts of a chat message, within the sizes that providers accept."""

import base64
import io
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from itertools import pairwise, zip_longest
from typing import Any

from lm_eval.models.utils import resize_image
from PIL import Image

from tellback.models.backends.server_arguments import IMAGE_BYTES
from tellback.utils.media.clips import FrameTimes

IMAGES_AT_FULL_SIZE = 4  # so that a request stays under 20 MB in base64
_JPEG_QUALITIES = (95, 85)
_RATE_FACTORS = (10, 18, 26, 34)  # x264's constant rate factors, from the best
VLLM_SETTINGS = ("media_io_kwargs", "mm_processor_kwargs")
_TICK = Fraction(1, 1000)


@dataclass(frozen=True)
class EncodedImage:
    content: bytes
    format: str
    is_scaled: bool = False

    def to_message_part(self) -> dict[str, Any]:
        """Returns the image as an OpenAI `image_url` content part with a base64 data URL."""
        url = f"data:image/{self.format};base64,{base64.b64encode(self.content).decode()}"
        return {"type": "image_url", "image_url": {"url": url, "detail": "auto"}}


def encode_images(
    images: Sequence[Any], max_side: int | None, max_bytes: int
) -> list[EncodedImage]:
    """Encodes each image within `max_bytes`, or within less if a request has many images."""
    bytes_each = max_bytes * IMAGES_AT_FULL_SIZE // max(len(images), IMAGES_AT_FULL_SIZE)
    return [
        _encode_image(resize_image(image, max_dimension=max_side), bytes_each) for image in images
    ]


def build_labelled_parts(
    encoded: Sequence[EncodedImage], labels: Sequence[str]
) -> Iterator[dict[str, Any]]:
    """Yields the message part of each image, after a text part with its label if it has one."""
    for image, label in zip_longest(encoded, labels):
        if label:
            yield {"type": "text", "text": label}
        yield image.to_message_part()


def build_messages(context: Any, parts: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """Returns the harness's chat as a list of messages, with `parts` before the user's text."""
    *earlier, last = json.loads(context.prompt)
    text_part = {"type": "text", "text": last["content"]}
    return [*earlier, last | {"content": [*parts, text_part]} if parts else last]


def embed_images(context: Any, images: Sequence[Any], labels: Sequence[str]) -> Any:
    """Returns the harness's chat with the labelled images embedded in the user's message."""
    parts = list(build_labelled_parts(encode_images(images, None, IMAGE_BYTES), labels))
    return context._replace(prompt=json.dumps(build_messages(context, parts)))


def build_image_part(image: Image.Image) -> dict[str, Any]:
    """Encodes an image as an OpenAI `image_url` content part."""
    return _encode_image(image, IMAGE_BYTES).to_message_part()


def read_image_size(part: Mapping[str, Any]) -> tuple[int, int]:
    """Returns the width and height of the base64 image in a chat message's content part."""
    content = base64.b64decode(part["image_url"]["url"].partition(",")[2])
    return Image.open(io.BytesIO(content)).size


def describe_compression(encoded: Sequence[EncodedImage]) -> list[str]:
    """Returns a note for the user if any image had to be sent as JPEG."""
    if all(image.format == "png" for image in encoded):
        return []
    scaled = " and scaled down" if any(image.is_scaled for image in encoded) else ""
    return [f"images too large for max_image_bytes as PNG were sent as JPEG{scaled}"]


def _encode_image(image: Image.Image, max_bytes: int) -> EncodedImage:
    """Encodes an image as PNG if that fits, and otherwise as JPEG, scaled down if need be."""
    if len(content := _save_to_bytes(image, "PNG")) <= max_bytes:
        return EncodedImage(content, "png")
    for quality in _JPEG_QUALITIES:
        if len(content := _save_to_bytes(image, "JPEG", quality=quality)) <= max_bytes:
            return EncodedImage(content, "jpeg")
    while len(content) > max_bytes and min(image.size) > 16:
        scale = 0.95 * (max_bytes / len(content)) ** 0.5
        image = image.resize((max(1, int(image.width * scale)), max(1, int(image.height * scale))))
        content = _save_to_bytes(image, "JPEG", quality=_JPEG_QUALITIES[-1])
    return EncodedImage(content, "jpeg", is_scaled=True)


def _save_to_bytes(image: Image.Image, format: str, **settings: int) -> bytes:
    image.save(content := io.BytesIO(), format, **settings)
    return content.getvalue()


def build_video_part(
    frames: Sequence[Image.Image], times: FrameTimes, max_bytes: int
) -> dict[str, Any]:
    """Returns a message part with the frames as an MP4, at the best quality that fits."""
    for quality in _RATE_FACTORS:
        if len(content := _encode_mp4(frames, times, quality)) <= max_bytes:
            break
    url = f"data:video/mp4;base64,{base64.b64encode(content).decode()}"
    return {"type": "video_url", "video_url": {"url": url}}


def build_vllm_settings(user_settings: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the user's media settings, with those that stop vLLM from resampling frames."""
    loader, processor = (user_settings.get(name) or {} for name in VLLM_SETTINGS)
    every_frame = {"video_backend": "opencv", "num_frames": -1, "fps": -1}
    return {
        "media_io_kwargs": loader | {"video": every_frame | loader.get("video", {})},
        "mm_processor_kwargs": {"do_sample_frames": False} | processor,
    }


def _choose_start_times(times: FrameTimes) -> list[float]:
    """Returns the time at which each frame starts in the MP4. Many decoders assume a constant rate,
    so the times are evenly spaced if each frame lies in its own equal part of the clip."""
    span = times.duration / len(times.seconds)
    even = [index * span for index in range(len(times.seconds))]
    fits = all(
        abs(seconds - at - span / 2) <= 0.51 * span
        for seconds, at in zip(times.seconds, even, strict=True)
    )
    return even if fits else [0, *times.seconds[1:]]


def _encode_mp4(frames: Sequence[Image.Image], times: FrameTimes, quality: int) -> bytes:
    import av

    bounds = [round(seconds / _TICK) for seconds in [*_choose_start_times(times), times.duration]]
    durations = {start: end - start for start, end in pairwise(bounds)}
    rate = Fraction(len(frames) / times.duration).limit_denominator(10_000)
    with av.open(content := io.BytesIO(), "w", format="mp4") as container:
        options = {"crf": str(quality), "preset": "veryfast", "bf": "0"}
        stream: Any = container.add_stream("libx264", rate, options)
        encoder = stream.codec_context
        encoder.width, encoder.height = size = [max(2, side - side % 2) for side in frames[0].size]
        stream.time_base = encoder.time_base = _TICK
        packets = []
        for image, start in zip(frames, bounds, strict=False):
            frame: Any = av.VideoFrame.from_image(image.resize(size))
            frame.pts, frame.time_base = start, _TICK
            packets += stream.encode(frame)
        for packet in [*packets, *stream.encode()]:
            packet.duration = durations[packet.pts]
            container.mux(packet)
    return content.getvalue()
