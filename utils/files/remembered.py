"""Results that take minutes to work out, kept in the cache folder."""

import hashlib
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import xxhash
from pydantic import TypeAdapter
from tqdm import tqdm

from tellback.utils.errors import InputError
from tellback.utils.files import cache_folder, digest, replacing

T = TypeVar("T")
_TEXT = TypeAdapter(str)
_CLOCK_TICK = 20_000_000  # nanoseconds, within which two writes may get the same time
_SECONDS_BEFORE_PROGRESS = 3


def remembered(topic: str, key: object, kind: TypeAdapter[T], work: Callable[[], T]) -> T:
    name = digest(key)
    path = cache_folder() / topic / name[:2] / name
    with suppress(OSError, ValueError):
        return kind.validate_json(path.read_bytes())
    result = work()
    with suppress(OSError, ValueError), replacing(path, durable=False) as stream:
        stream.write(kind.dump_json(result))
    return result


def content_digests(paths: Iterable[Path]) -> dict[Path, str]:
    """A digest of all of each file. A file is read again only after it has been changed."""
    listed = list(dict.fromkeys(paths))
    with ThreadPoolExecutor(max_workers=8) as pool:
        digests = tqdm(
            pool.map(_content_digest, listed),
            total=len(listed),
            desc="Reading the checkpoint, once, to know it again",
            unit="file",
            delay=_SECONDS_BEFORE_PROGRESS,
            leave=False,
            disable=None,
        )
        return dict(zip(listed, digests, strict=True))


def _content_digest(path: Path) -> str:
    def read() -> str:
        with path.open("rb") as stream:
            return hashlib.file_digest(stream, xxhash.xxh3_128).hexdigest()

    try:
        status = path.stat()
        if 0 <= time.time_ns() - status.st_ctime_ns < _CLOCK_TICK:
            return read()
        # A copy can keep the time of the last write, but not the time of the last change.
        times = status.st_mtime_ns, status.st_ctime_ns
        return remembered("digests", [path.resolve(), status.st_size, times], _TEXT, read)
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}). Restore it.") from None
