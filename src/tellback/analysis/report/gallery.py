"""Encodes the report's images, each once and within the page's size limit."""

import base64
import io
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from more_itertools import map_reduce
from PIL import Image

from tellback.analysis.media import FoundMedia
from tellback.results.notes import Note, build_remark
from tellback.utils.media.images import ImageSource

_SIDES = (1600, 1280, 1024, 768, 512, 384, 256)
_MAX_BYTES = 20_000_000  # for each task
_SAMPLE_SIZE, _READABLE_SIDE = 8, 1024
Pictures = dict[str, list[tuple[str, int]]]  # by source: each picture's label and index


class Gallery:
    """The page's images as data URLs, each as large as the page's size limit allows."""

    def __init__(self) -> None:
        self.data_urls: list[str] = []
        self._indices: dict[ImageSource, int] = {}

    def add(self, media: FoundMedia) -> tuple[Pictures, list[Note]]:
        """Encodes the images that are new. Returns each source's image indices, and any notes."""
        images = {
            image.source: image for labelled in media.images.values() for _, image in labelled
        }
        new = [image for source, image in images.items() if source not in self._indices]
        sample = [image.copy() for image in new[:: max(1, len(new) // _SAMPLE_SIZE)]]
        side = _choose_image_side(sample, len(new))
        for image in new:
            self._indices[image.source] = len(self._indices)
        # A clip's frames are decoded together, so they stay with one thread.
        by_clip = map_reduce(new, lambda image: getattr(image.source, "clip", image.source))
        with ThreadPoolExecutor(max_workers=4) as pool:
            encoded = pool.map(
                lambda frames: {i.source: _encode_data_url(side, i) for i in frames},
                by_clip.values(),
            )
            urls = {source: url for clip in encoded for source, url in clip.items()}
        self.data_urls += [urls[image.source] for image in new]
        pictures = {
            name: [(label, self._indices[image.source]) for label, image in labelled]
            for name, labelled in media.images.items()
        }
        if side < min(_READABLE_SIDE, max((max(i.size) for i in sample), default=0)):
            note = build_remark(
                f"To keep this page small, its images are scaled down to {side} pixels."
            )
            return pictures, [*media.notes, note]
        return pictures, media.notes


def _choose_image_side(sample: Sequence[Image.Image], count: int) -> int:
    """Returns the largest side in pixels at which `count` images like these fit the size limit."""
    for side in _SIDES:
        if sum(len(_encode_data_url(side, image)) for image in sample) * count <= _MAX_BYTES * len(
            sample
        ):
            return side
    return _SIDES[-1]


def _encode_data_url(side: int, image: Image.Image) -> str:
    """Returns the image as a base64 WebP data URL, shrunk to at most `side` pixels a side."""
    scaled = image.copy()
    scaled.thumbnail((side, side))
    scaled.save(content := io.BytesIO(), "WEBP", quality=70, method=2)
    return "data:image/webp;base64," + base64.b64encode(content.getvalue()).decode()
