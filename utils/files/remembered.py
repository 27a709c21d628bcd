"""A disk cache for results that take minutes to compute."""

import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from pydantic import TypeAdapter
from tqdm import tqdm

from tellback.utils.errors import InputError
from tellback.utils.files import digest, get_cache_folder, open_atomically, xxhash_file

T = TypeVar("T")
_TEXT = TypeAdapter(str)
_CLOCK_TICK = 20_000_000  # nanoseconds, within which two writes may get the same time
_SECONDS_BEFORE_PROGRESS = 3


def load_or_compute(
    topic: str, key: object, adapter: TypeAdapter[T], compute: Callable[[], T]
) -> T:
    """Returns the result cached on disk under `topic` and `key`, computing and saving it if new."""
    name = digest(key)
    path = get_cache_folder() / topic / name[:2] / name
    with suppress(OSError, ValueError):
        return adapter.validate_json(path.read_bytes())
    result = compute()
    with suppress(OSError, ValueError), open_atomically(path, durable=False) as stream:
        stream.write(adapter.dump_json(result))
    return result


def hash_files(paths: Iterable[Path]) -> dict[Path, str]:
    """Returns the digest of each file's content. A file is read again only after it has changed."""
    unique = list(dict.fromkeys(paths))
    with ThreadPoolExecutor(max_workers=8) as pool:
        digests = tqdm(
            pool.map(_hash_file_with_cache, unique),
            total=len(unique),
            desc="Fingerprinting the checkpoint (first use only)",
            unit="file",
            delay=_SECONDS_BEFORE_PROGRESS,
            leave=False,
            disable=None,
        )
        return dict(zip(unique, digests, strict=True))


def _hash_file_with_cache(path: Path) -> str:
    try:
        status = path.stat()
        if 0 <= time.time_ns() - status.st_ctime_ns < _CLOCK_TICK:
            return xxhash_file(path)
        # A copy can keep the time of the last write, but not the time of the last change.
        key = [path.resolve(), status.st_size, (status.st_mtime_ns, status.st_ctime_ns)]
        return load_or_compute("digests", key, _TEXT, lambda: xxhash_file(path))
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}). Restore it.") from None
