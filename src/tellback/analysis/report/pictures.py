"""The page's images, each stored once and as large as there is room for."""

import base64
import io
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from more_itertools import map_reduce
from PIL import Image

from tellback.analysis.report.media import Media
from tellback.results.notes import Note, remark
from tellback.utils.media.images import Source

_SIDES = (1600, 1280, 1024, 768, 512, 384, 256)
_MOST_BYTES = 20_000_000  # for each task
_TRIED, _READABLE_SIDE = 8, 1024
Placed = dict[str, list[tuple[str, int]]]  # by source: each picture's label, and its place


class Gallery:
    def __init__(self) -> None:
        self.addresses: list[str] = []
        self._places: dict[Source, int] = {}

    def add(self, media: Media) -> tuple[Placed, list[Note]]:
        """Also returns what must be said about these pictures."""
        images = {image.source: image for own in media.found.values() for _, image in own}
        new = [image for source, image in images.items() if source not in self._places]
        tried = [image.copy() for image in new[:: max(1, len(new) // _TRIED)]]
        side = _largest_side(tried, len(new))
        for image in new:
            self._places[image.source] = len(self._places)
        # A clip's frames are decoded together, so they stay with one thread.
        by_clip = map_reduce(new, lambda image: getattr(image.source, "clip", image.source))
        with ThreadPoolExecutor(max_workers=4) as pool:
            encoded = pool.map(
                lambda own: {i.source: _encoded(side, i) for i in own}, by_clip.values()
            )
            addresses = {source: address for own in encoded for source, address in own.items()}
        self.addresses += [addresses[image.source] for image in new]
        placed = {
            name: [(label, self._places[image.source]) for label, image in own]
            for name, own in media.found.items()
        }
        is_small = side < min(_READABLE_SIDE, max((max(i.size) for i in tried), default=0))
        scaled = f"To keep this page small, its images are scaled down to {side} pixels."
        return placed, media.notes + [remark(scaled)] * is_small


def _largest_side(tried: Sequence[Image.Image], count: int) -> int:
    def fits(side: int) -> bool:
        return sum(len(_encoded(side, image)) for image in tried) * count <= _MOST_BYTES * len(
            tried
        )

    return next(filter(fits, _SIDES), _SIDES[-1])


def _encoded(side: int, image: Image.Image) -> str:
    scaled = image.copy()
    scaled.thumbnail((side, side))
    scaled.save(content := io.BytesIO(), "WEBP", quality=70, method=2)
    return "data:image/webp;base64," + base64.b64encode(content.getvalue()).decode()
