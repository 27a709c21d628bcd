"""Images as parts of a chat message, within the sizes that providers accept."""

import base64
import io
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

from lm_eval.models.utils import resize_image
from PIL import Image

# In base64 these stay under 5 MB for an image and 20 MB for a request.
IMAGE_BYTES, IMAGES_AT_FULL_SIZE = 3_700_000, 4
_QUALITIES = (95, 85)


@dataclass(frozen=True)
class Encoded:
    content: bytes
    format: str
    is_scaled: bool = False

    def as_part(self) -> dict[str, Any]:
        url = f"data:image/{self.format};base64,{base64.b64encode(self.content).decode()}"
        return {"type": "image_url", "image_url": {"url": url, "detail": "auto"}}


def encode_images(images: Sequence[Any], max_side: int | None, most_bytes: int) -> list[Encoded]:
    each = most_bytes * IMAGES_AT_FULL_SIZE // max(len(images), IMAGES_AT_FULL_SIZE)
    return [_encode(resize_image(image, max_dimension=max_side), each) for image in images]


def labelled_parts(encoded: Sequence[Encoded], labels: Sequence[str]) -> Iterator[dict[str, Any]]:
    for image, label in zip_longest(encoded, labels):
        yield from [{"type": "text", "text": label}] if label else []
        yield image.as_part()


def messages_with(context: Any, parts: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """From a chat as the harness holds it. The parts go before the user's words."""
    *earlier, last = json.loads(context.prompt)
    words = {"type": "text", "text": last["content"]}
    return [*earlier, last | {"content": [*parts, words]} if parts else last]


def with_images_inside(context: Any, images: Sequence[Any], labels: Sequence[str]) -> Any:
    parts = list(labelled_parts(encode_images(images, None, IMAGE_BYTES), labels))
    return context._replace(prompt=json.dumps(messages_with(context, parts)))


def changes(encoded: Sequence[Encoded]) -> list[str]:
    if all(image.format == "png" for image in encoded):
        return []
    scaled = " and scaled down" if any(image.is_scaled for image in encoded) else ""
    return [f"images too large for max_image_bytes as PNG were sent as JPEG{scaled}"]


def _encode(image: Image.Image, most_bytes: int) -> Encoded:
    """As PNG, which keeps every pixel, wherever that fits."""
    if len(content := _saved(image, "PNG")) <= most_bytes:
        return Encoded(content, "png")
    for quality in _QUALITIES:
        if len(content := _saved(image, "JPEG", quality=quality)) <= most_bytes:
            return Encoded(content, "jpeg")
    while len(content) > most_bytes and min(image.size) > 16:
        scale = 0.95 * (most_bytes / len(content)) ** 0.5
        image = image.resize((max(1, int(image.width * scale)), max(1, int(image.height * scale))))
        content = _saved(image, "JPEG", quality=_QUALITIES[-1])
    return Encoded(content, "jpeg", is_scaled=True)


def _saved(image: Image.Image, format: str, **settings: int) -> bytes:
    image.save(content := io.BytesIO(), format, **settings)
    return content.getvalue()
