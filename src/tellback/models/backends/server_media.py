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
from tellback.utils.media.clips import Times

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

    def as_part(self) -> dict[str, Any]:
        url = f"data:image/{self.format};base64,{base64.b64encode(self.content).decode()}"
        return {"type": "image_url", "image_url": {"url": url, "detail": "auto"}}


def encode_images(
    images: Sequence[Any], max_side: int | None, most_bytes: int
) -> list[EncodedImage]:
    each = most_bytes * IMAGES_AT_FULL_SIZE // max(len(images), IMAGES_AT_FULL_SIZE)
    return [_encode(resize_image(image, max_dimension=max_side), each) for image in images]


def labelled_parts(
    encoded: Sequence[EncodedImage], labels: Sequence[str]
) -> Iterator[dict[str, Any]]:
    for image, label in zip_longest(encoded, labels):
        yield from [{"type": "text", "text": label}] if label else []
        yield image.as_part()


def messages_with(context: Any, parts: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """Unpacks the harness's chat, and puts the parts before the user's words."""
    *earlier, last = json.loads(context.prompt)
    words = {"type": "text", "text": last["content"]}
    return [*earlier, last | {"content": [*parts, words]} if parts else last]


def with_images_inside(context: Any, images: Sequence[Any], labels: Sequence[str]) -> Any:
    parts = list(labelled_parts(encode_images(images, None, IMAGE_BYTES), labels))
    return context._replace(prompt=json.dumps(messages_with(context, parts)))


def encode_part(image: Image.Image) -> dict[str, Any]:
    return _encode(image, IMAGE_BYTES).as_part()


def read_image_size(part: Mapping[str, Any]) -> tuple[int, int]:
    content = base64.b64decode(part["image_url"]["url"].partition(",")[2])
    return Image.open(io.BytesIO(content)).size


def image_changes(encoded: Sequence[EncodedImage]) -> list[str]:
    if all(image.format == "png" for image in encoded):
        return []
    scaled = " and scaled down" if any(image.is_scaled for image in encoded) else ""
    return [f"images too large for max_image_bytes as PNG were sent as JPEG{scaled}"]


def _encode(image: Image.Image, most_bytes: int) -> EncodedImage:
    """Uses PNG, which keeps every pixel, wherever that fits."""
    if len(content := _saved(image, "PNG")) <= most_bytes:
        return EncodedImage(content, "png")
    for quality in _JPEG_QUALITIES:
        if len(content := _saved(image, "JPEG", quality=quality)) <= most_bytes:
            return EncodedImage(content, "jpeg")
    while len(content) > most_bytes and min(image.size) > 16:
        scale = 0.95 * (most_bytes / len(content)) ** 0.5
        image = image.resize((max(1, int(image.width * scale)), max(1, int(image.height * scale))))
        content = _saved(image, "JPEG", quality=_JPEG_QUALITIES[-1])
    return EncodedImage(content, "jpeg", is_scaled=True)


def _saved(image: Image.Image, format: str, **settings: int) -> bytes:
    image.save(content := io.BytesIO(), format, **settings)
    return content.getvalue()


def video_part(frames: Sequence[Image.Image], times: Times, most_bytes: int) -> dict[str, Any]:
    """Holds only the chosen frames, in an MP4 as long as the clip."""
    for quality in _RATE_FACTORS:
        if len(content := _as_mp4(frames, times, quality)) <= most_bytes:
            break
    url = f"data:video/mp4;base64,{base64.b64encode(content).decode()}"
    return {"type": "video_url", "video_url": {"url": url}}


def vllm_settings(given: Mapping[str, Any]) -> dict[str, Any]:
    """Stops vLLM's server from sampling the frames again, in its loader and in the processor.

    What the user has `given` under the same names, such as `max_pixels`, is added.
    """
    loader, processor = (given.get(name) or {} for name in VLLM_SETTINGS)
    every_frame = {"video_backend": "opencv", "num_frames": -1, "fps": -1}
    return {
        "media_io_kwargs": loader | {"video": every_frame | loader.get("video", {})},
        "mm_processor_kwargs": {"do_sample_frames": False} | processor,
    }


def _starts(times: Times) -> list[float]:
    """Many decoders assume a steady rate. So where each frame lies in its own equal part of the
    clip, as it usually does, it fills that part."""
    span = times.duration / len(times.seconds)
    even = [index * span for index in range(len(times.seconds))]
    fits = all(
        abs(seconds - at - span / 2) <= 0.51 * span
        for seconds, at in zip(times.seconds, even, strict=True)
    )
    return even if fits else [0, *times.seconds[1:]]


def _as_mp4(frames: Sequence[Image.Image], times: Times, quality: int) -> bytes:
    import av

    bounds = [round(seconds / _TICK) for seconds in [*_starts(times), times.duration]]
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
            frame: Any = av.VideoFrame.from_image(image.resize(size))  # type: ignore[no-untyped-call]
            frame.pts, frame.time_base = start, _TICK
            packets += stream.encode(frame)
        for packet in [*packets, *stream.encode()]:
            packet.duration = durations[packet.pts]
            container.mux(packet)
    return content.getvalue()
