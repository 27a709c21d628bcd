"""Images as every back end should see them: upright, RGB, and decoded only while in use."""

import base64
import hashlib
import os
import re
import threading
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any, Protocol

from cachetools import LRUCache, cached
from PIL import Image, ImageOps, PngImagePlugin, TiffImagePlugin
from tqdm import tqdm

from tellback.utils import limits
from tellback.utils.errors import InputError
from tellback.utils.files import cache_folder, file_digest, replacing
from tellback.utils.files.formats import describe_foreign_format
from tellback.utils.records import Row

# Formats that Pillow decodes itself; others, such as EPS, would start an outside program.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF")
_SUBFILE_TYPE, _PREVIEW_OR_MASK = 254, 0b101  # a TIFF tag, and two of its bits
_PIXELS_KEPT_DECODED = 40_000_000
_SECONDS_BEFORE_PROGRESS = 5
# The starts of JPEG, PNG, GIF, WebP, BMP and TIFF files.
_BASE64 = re.compile(
    r"(?:data:image/[\w+.-]+;base64,)?((?:/9j/|iVBORw0|R0lGOD|UklGR|Qk|SUkq|TU0AK)[A-Za-z0-9+/\s]{30,}+=*)"
)
_LONGER_THAN_A_PATH = 5000
_origins: dict[Path, str] = {}  # the row of each image that was unpacked from a data file
_named_at: dict[Path, str] = {}  # the first row that names each image file
# Image generators store whole workflows in a text chunk. Pillow's limit on all chunks still holds.
PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY

Stamp = tuple[int, int]  # a file's size, and the time of its last change


class Source(Protocol):
    """Where one image comes from."""

    def decode(self) -> Image.Image: ...

    def digest(self) -> str:
        """A hash of the content. Raises `InputError` if the source cannot be decoded."""


def file_stamp(path: Path) -> Stamp:
    """A cache key that changes whenever the file does."""
    try:
        status = path.stat()
    except (OSError, ValueError):
        named = f" It is named at {_named_at[path]}." if path in _named_at else ""
        raise InputError(f"{path}: no such file.{named} Restore it or correct its path.") from None
    if not path.is_file():
        raise InputError(f"{path}: not a file. Correct the path.")
    return status.st_size, status.st_ctime_ns


@dataclass(frozen=True)
class ImageFile:
    path: Path
    stamp: Stamp

    def decode(self) -> Image.Image:
        with _opened(self.path) as image:
            image.load()
            # Damaged EXIF must not spoil the image. In place, the turn is made before Pillow
            # rewrites the tags, which may fail.
            with suppress(Exception):
                ImageOps.exif_transpose(image, in_place=True)
            upright = _as_rgb(image)
        # A back end must not turn it again, or trip over its metadata.
        upright.info = {}
        return upright

    def digest(self) -> str:
        return _size_and_digest(self)[1]

    @property
    def size(self) -> tuple[int, int]:
        return _size_and_digest(self)[0]

    @property
    def name(self) -> str:
        return _name_of(self.path)


@cache
def _size_and_digest(file: ImageFile) -> tuple[tuple[int, int], str]:
    return file.decode().size, file_digest(file.path)  # which raises if it cannot be decoded


def _name_of(path: Path) -> str:
    return f"{_origins[path]}, its image" if path in _origins else str(path)


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    name = _name_of(path)
    too_large = InputError(f"{name}: has more than {limits.IMAGE_PIXELS:,} pixels. Scale it down.")
    Image.init()
    try:
        with Image.open(path, formats=[name for name in _FORMATS if name in Image.OPEN]) as image:
            if image.width * image.height > limits.IMAGE_PIXELS:
                raise too_large
            if (pages := _count_pages(image)) > 1:
                raise InputError(
                    f"{name}: is a {image.format} file with {pages} pages or frames, of which a "
                    "model would see only the first. Save those that it should see as separate "
                    "images."
                )
            yield image
    except InputError:
        raise
    except Image.DecompressionBombError:
        raise too_large from None
    except Exception as error:  # Pillow's decoders raise all kinds
        problem = describe_foreign_format(path)
        problem = problem or f"not a readable image ({error}). Replace the file."
        raise InputError(f"{name}: {problem}") from None


def _count_pages(image: Image.Image) -> int:
    """Does not count previews, which cameras add to a JPEG file and scanners to a TIFF file."""
    if image.format == "MPO":
        return 1
    if not isinstance(image, TiffImagePlugin.TiffImageFile):
        return int(getattr(image, "n_frames", 1))
    pages = 1
    for index in range(1, image.n_frames):
        image.seek(index)
        pages += not image.tag_v2.get(_SUBFILE_TYPE, 0) & _PREVIEW_OR_MASK
    image.seek(0)
    return pages


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode == "F":
        return _from_fractions(image)
    if image.mode == "I" and image.getextrema()[1] not in range(256, 1 << 16):
        raise ValueError("its 32-bit levels have no known scale; save it with 8 or 16 bits")
    if image.mode.startswith("I"):  # 16 bits, which `convert` would clip to white
        image = image.convert("I").point(lambda level: level / 257 + 0.5).convert("L")
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image.convert("RGB")


def _from_fractions(image: Image.Image) -> Image.Image:
    import numpy as np

    levels = np.asarray(image)
    if not ((levels >= 0) & (levels <= 255)).all():
        raise ValueError("its floating-point levels are not from 0 to 1, or from 0 to 255")
    if levels.max() > 1:
        return image.convert("RGB")
    return Image.fromarray((levels * 255).round().astype("uint8")).convert("RGB")


def _pixels(image: Image.Image) -> int:
    return min(image.width * image.height, _PIXELS_KEPT_DECODED)


@cached(LRUCache(_PIXELS_KEPT_DECODED, _pixels), lock=threading.Lock())
def _decoded(source: Source) -> Image.Image:
    """The last few images are kept, since a processor reads each one several times."""
    return source.decode()


class LazyImage(Image.Image):
    """A read-only Pillow image that holds no pixels.

    The harness keeps every request's images for the whole run, so real ones exhaust memory.
    """

    def __init__(self, source: Source) -> None:
        super().__init__()
        self.source = source
        self._mode = "RGB"
        self.readonly = 0

    @property
    def size(self) -> tuple[int, int]:
        return _decoded(self.source).size

    @property
    def im(self) -> Any:
        return _decoded(self.source).im

    @im.setter
    def im(self, _: Any) -> None:
        raise TypeError("This image is read-only; change a copy() of it.")

    def load(self) -> Any:
        return _decoded(self.source).load()

    def __reduce_ex__(self, _: Any) -> tuple[Any, ...]:
        # Another process may not share this one's disk, so a pickle carries the pixels.
        return Image.frombytes, (self.mode, self.size, self.tobytes())


def open_lazily(path: str | Path) -> LazyImage:
    return LazyImage(ImageFile(Path(path), file_stamp(Path(path))))


def check_images(images: Iterable[LazyImage]) -> None:
    """Name every source that cannot be decoded, before a model's time is spent."""

    def problem(source: Source) -> str | None:
        try:
            source.digest()
        except InputError as error:
            return str(error)
        return None

    shown = partial(tqdm, unit="image", delay=_SECONDS_BEFORE_PROGRESS, leave=False, disable=None)
    sources = dict.fromkeys(image.source for image in shown(images, desc="Finding the media"))
    with ThreadPoolExecutor(max_workers=8) as pool:
        found = shown(pool.map(problem, sources), total=len(sources), desc="Checking the media")
        problems = list(dict.fromkeys(filter(None, found)))
    if problems:
        rest = [f"{len(problems) - 5} more files cannot be read."] if len(problems) > 5 else []
        raise InputError("\n".join(problems[:5] + rest))


def is_embedded(entry: object) -> bool:
    """Whether a row holds the image itself, and not its name."""
    return isinstance(entry, bytes | Mapping) or _base64_in(str(entry)) is not None


def _base64_in(cell: str) -> str | None:
    """Only its start is examined, since a file may hold gigabytes of it."""
    found = _BASE64.fullmatch((cell := cell.strip())[:_LONGER_THAN_A_PATH])
    return cell[found.start(1) :] if found else None


def image_path(entry: object, folder: Path, row: Row) -> str:
    """The file for a row's image: a path relative to `folder`, base64, or a `{bytes, path}`."""
    if isinstance(entry, str) and (encoded := _base64_in(entry)):
        try:
            entry = base64.b64decode(encoded)
        except ValueError:
            raise row.error(
                "its base64 image is cut off. A spreadsheet keeps only 32,767 characters of a "
                "cell, so use the file as it was published."
            ) from None
    content = entry.get("bytes") if isinstance(entry, Mapping) else entry
    if isinstance(content, bytes):
        _origins[path := unpack(content)] = row.where
        return str(path)
    name = entry.get("path") if isinstance(entry, Mapping) else entry
    if not isinstance(name, str) or not name.strip():
        raise row.error("an image has neither a path nor bytes. Give the path of an image file.")
    _named_at.setdefault(path := resolve_path(name, folder), row.where)
    return str(path)


def resolve_path(name: str, folder: Path) -> Path:
    """A path from a data file, which may have been written on Windows."""
    path = folder.absolute() / name.strip()
    if "\\" in name and not os.path.exists(path):  # noqa: PTH110 (no error for a long name)
        return folder.absolute() / name.strip().replace("\\", "/")
    return path


def unpack(content: bytes) -> Path:
    name = hashlib.sha256(content).hexdigest()
    path = cache_folder() / "images" / name[:2] / name
    if not path.is_file() or path.stat().st_size != len(content):
        with replacing(path, durable=False) as stream:
            stream.write(content)
    return path
