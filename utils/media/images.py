"""Loads images for every backend: upright, RGB, and decoded only while in use."""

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
from tellback.utils.files import file_digest, get_cache_folder, open_atomically
from tellback.utils.files.formats import describe_foreign_format
from tellback.utils.records import Row

# Formats that Pillow decodes itself; others, such as EPS, would start an outside program.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF")
_SUBFILE_TYPE, _PREVIEW_OR_MASK = 254, 0b101  # a TIFF tag, and two of its bits
_CACHED_PIXELS = 40_000_000
_SECONDS_BEFORE_PROGRESS = 5
# The starts of JPEG, PNG, GIF, WebP, BMP and TIFF files.
_BASE64 = re.compile(
    r"(?:data:image/[\w+.-]+;base64,)?((?:/9j/|iVBORw0|R0lGOD|UklGR|Qk|SUkq|TU0AK)[A-Za-z0-9+/\s]{30,}+=*)"
)
_BASE64_PREFIX_LENGTH = 5000
_embedded_image_rows: dict[Path, str] = {}  # the row of each image unpacked from a data file
_image_file_rows: dict[Path, str] = {}  # the first row that names each image file
_recent_images: Any = LRUCache(_CACHED_PIXELS, lambda x: min(x.width * x.height, _CACHED_PIXELS))
# Image generators store whole workflows in a text chunk. Pillow's limit on all chunks still holds.
PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY

FileStamp = tuple[int, int]  # a file's size, and the time of its last change


class ImageSource(Protocol):
    """Where one image comes from."""

    def decode(self) -> Image.Image: ...

    def digest(self) -> str:
        """Returns a hash of the content. Raises `InputError` if the source cannot be decoded."""


def read_file_stamp(path: Path) -> FileStamp:
    """Returns the file's size and change time, as a cache key. Raises if there is no such file."""
    try:
        status = path.stat()
    except (OSError, ValueError):
        hint = f" It is named at {_image_file_rows[path]}." if path in _image_file_rows else ""
        raise InputError(f"{path}: no such file.{hint} Restore it or correct its path.") from None
    if not path.is_file():
        raise InputError(f"{path}: not a file. Correct the path.")
    return status.st_size, status.st_ctime_ns


@dataclass(frozen=True)
class ImageFile:
    path: Path
    stamp: FileStamp

    def decode(self) -> Image.Image:
        """Decodes the file to an RGB image, rotated as its EXIF data says."""
        with _open_image(self.path) as image:
            image.load()
            # Damaged EXIF must not spoil the image. In place, the turn is made before Pillow
            # rewrites the tags, which may fail.
            with suppress(Exception):
                ImageOps.exif_transpose(image, in_place=True)
            upright = _convert_to_rgb(image)
        # A backend must not turn it again, or trip over its metadata.
        upright.info = {}
        return upright

    def digest(self) -> str:
        """Returns the file's SHA-256, and raises if it cannot be decoded."""
        return _read_size_and_digest(self)[1]

    @property
    def size(self) -> tuple[int, int]:
        """The decoded image's width and height."""
        return _read_size_and_digest(self)[0]

    @property
    def name(self) -> str:
        """The image's name in errors: its data row if it was embedded, or else its path."""
        return _describe_image(self.path)


@cache
def _read_size_and_digest(file: ImageFile) -> tuple[tuple[int, int], str]:
    return file.decode().size, file_digest(file.path)  # which raises if it cannot be decoded


def _describe_image(path: Path) -> str:
    """Returns how errors name an image: by its data row if it was embedded, or else by its path."""
    return f"{_embedded_image_rows[path]}, its image" if path in _embedded_image_rows else str(path)


@contextmanager
def _open_image(path: Path) -> Iterator[Image.Image]:
    """Opens an image with Pillow. Raises if it is unreadable, too large or has several pages."""
    name = _describe_image(path)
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
        unreadable = f"not a readable image ({error}). Replace the file."
        problem = describe_foreign_format(path) or unreadable
        raise InputError(f"{name}: {problem}") from None


def _count_pages(image: Image.Image) -> int:
    """Counts an image's pages or frames, without the previews that cameras and scanners add."""
    if image.format == "MPO":
        return 1
    if not isinstance(image, TiffImagePlugin.TiffImageFile):
        return int(getattr(image, "n_frames", 1))
    pages = 1
    for index in range(1, image.n_frames):
        image.seek(index)
        if not image.tag_v2.get(_SUBFILE_TYPE, 0) & _PREVIEW_OR_MASK:
            pages += 1
    image.seek(0)
    return pages


def _convert_to_rgb(image: Image.Image) -> Image.Image:
    if image.mode == "F":
        return _convert_float_image_to_rgb(image)
    if image.mode == "I" and image.getextrema()[1] not in range(256, 1 << 16):
        raise ValueError("its 32-bit levels have no known scale; save it with 8 or 16 bits")
    if image.mode.startswith("I"):  # 16 bits, which `convert` would clip to white
        image = image.convert("I").point(lambda level: level / 257 + 0.5).convert("L")
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image.convert("RGB")


def _convert_float_image_to_rgb(image: Image.Image) -> Image.Image:
    import numpy as np

    levels = np.asarray(image)
    if not ((levels >= 0) & (levels <= 255)).all():
        raise ValueError("its floating-point levels are not from 0 to 1, or from 0 to 255")
    if levels.max() > 1:
        return image.convert("RGB")
    return Image.fromarray((levels * 255).round().astype("uint8")).convert("RGB")


@cached(_recent_images, lock=threading.Lock())
def _decode_cached(source: ImageSource) -> Image.Image:
    """Decodes an image. Recent ones are cached, since a processor reads each several times."""
    return source.decode()


class LazyImage(Image.Image):
    """A read-only Pillow image that holds no pixels.

    The harness keeps every request's images for the whole run, so real ones exhaust memory.
    """

    def __init__(self, source: ImageSource) -> None:
        """Sets up an RGB image whose pixels are decoded from `source` only when needed."""
        super().__init__()
        self.source = source
        self._mode = "RGB"
        self.readonly = 0

    @property
    def size(self) -> tuple[int, int]:
        return _decode_cached(self.source).size

    @property
    def im(self) -> Any:
        """Pillow's internal pixel buffer, decoded on demand."""
        return _decode_cached(self.source).im

    @im.setter
    def im(self, _: Any) -> None:
        raise TypeError("This image is read-only; change a copy() of it.")

    def load(self) -> Any:
        """Decodes the image through the cache, and returns Pillow's pixel access object."""
        return _decode_cached(self.source).load()

    def __reduce_ex__(self, _: Any) -> tuple[Any, ...]:
        """Pickles the image as an ordinary Pillow image, with its pixels."""
        # Another process may not share this one's disk, so a pickle carries the pixels.
        return Image.frombytes, (self.mode, self.size, self.tobytes())


def open_lazily(path: str | Path) -> LazyImage:
    """Returns an image file as a Pillow image that is decoded only on use."""
    return LazyImage(ImageFile(Path(path), read_file_stamp(Path(path))))


def check_images(images: Iterable[LazyImage]) -> None:
    """Raises an error that lists the images that cannot be decoded, before any model is run."""

    def find_decode_error(source: ImageSource) -> str | None:
        try:
            source.digest()
        except InputError as error:
            return str(error)
        return None

    progress = partial(
        tqdm, unit="image", delay=_SECONDS_BEFORE_PROGRESS, leave=False, disable=None
    )
    sources = dict.fromkeys(image.source for image in progress(images, desc="Finding the media"))
    with ThreadPoolExecutor(max_workers=8) as pool:
        results = pool.map(find_decode_error, sources)
        errors = progress(results, total=len(sources), desc="Checking the media")
        problems = list(dict.fromkeys(filter(None, errors)))
    if problems:
        rest = [f"{len(problems) - 5} more files cannot be read."] if len(problems) > 5 else []
        raise InputError("\n".join(problems[:5] + rest))


def is_embedded_image(entry: object) -> bool:
    """Returns whether a cell holds the image itself (bytes or base64) rather than a path."""
    return isinstance(entry, bytes | Mapping) or _extract_base64(str(entry)) is not None


def _extract_base64(cell: str) -> str | None:
    """Returns a cell's base64 image data, or None. Only the start is checked, to save time."""
    match = _BASE64.fullmatch((cell := cell.strip())[:_BASE64_PREFIX_LENGTH])
    return cell[match.start(1) :] if match else None


def resolve_image_path(entry: object, folder: Path, row: Row) -> str:
    """Returns the file of a row's image: a path relative to `folder`, base64 or `{bytes, path}`."""
    if isinstance(entry, str) and (encoded := _extract_base64(entry)):
        try:
            entry = base64.b64decode(encoded)
        except ValueError:
            raise row.error(
                "its base64 image is cut off. A spreadsheet keeps only 32,767 characters of a "
                "cell, so use the file as it was published."
            ) from None
    content = entry.get("bytes") if isinstance(entry, Mapping) else entry
    if isinstance(content, bytes):
        _embedded_image_rows[path := save_image_to_cache(content)] = row.where
        return str(path)
    name = entry.get("path") if isinstance(entry, Mapping) else entry
    if not isinstance(name, str) or not name.strip():
        raise row.error("an image has neither a path nor bytes. Give the path of an image file.")
    _image_file_rows.setdefault(path := resolve_path(name, folder), row.where)
    return str(path)


def resolve_path(name: str, folder: Path) -> Path:
    """Resolves a data file's path against `folder`, accepting Windows backslashes."""
    path = folder.absolute() / name.strip()
    if "\\" in name and not os.path.exists(path):  # noqa: PTH110 (no error for a long name)
        return folder.absolute() / name.strip().replace("\\", "/")
    return path


def save_image_to_cache(content: bytes) -> Path:
    """Saves an image's bytes in the cache under their hash, and returns the path."""
    name = hashlib.sha256(content).hexdigest()
    path = get_cache_folder() / "images" / name[:2] / name
    if not path.is_file() or path.stat().st_size != len(content):
        with open_atomically(path, durable=False) as stream:
            stream.write(content)
    return path
