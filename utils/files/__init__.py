"""Atomic writes, digests, and the download cache."""

import hashlib
import json
import os
import re
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import pydantic_core
import xxhash

from tellback.utils.errors import InputError, RunError


def get_cache_folder() -> Path:
    """Returns the folder that caches downloads, and images unpacked from data files."""
    if override := os.environ.get("TELLBACK_CACHE"):
        return Path(override).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tellback"


def make_folder(path: Path) -> Path:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except (FileExistsError, NotADirectoryError, PermissionError) as error:
        raise InputError(
            f"{path}: cannot be used as a folder ({error.strerror}). Choose another path."
        ) from None
    return path


@contextmanager
def open_atomically(path: Path, *, durable: bool = True) -> Iterator[BinaryIO]:
    """Opens a temporary file that replaces `path` on success. `durable` syncs it to disk first."""
    if path.is_dir():
        raise InputError(f"{path}: is a folder. Give the name of a file to write.")
    temporary = make_folder(path.parent) / f".{path.name}.{uuid.uuid4().hex[:8]}.partial"
    try:
        with temporary.open("wb") as stream:
            yield stream
            if durable:
                stream.flush()
                os.fsync(stream.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def to_json(value: object, indent: int | None = None) -> str:
    return json.dumps(value, indent=indent, ensure_ascii=False, allow_nan=False, default=str)


def to_utf8_json(value: object, indent: int | None = None) -> bytes:
    """Serialises to JSON bytes, several times as fast as `to_json`. Use it for large files."""
    try:
        return pydantic_core.to_json(value, indent=indent, fallback=str)
    except pydantic_core.PydanticSerializationError:  # a path that is not UTF-8
        return to_json(value, indent).encode("utf-8", "backslashreplace")


def write_text(path: Path, text: str) -> None:
    with open_atomically(path) as stream:
        stream.write(text.encode("utf-8", "backslashreplace"))


def write_lines(path: Path, lines: Iterable[str]) -> None:
    with open_atomically(path) as stream:
        for line in lines:
            stream.write(f"{line}\n".encode("utf-8", "backslashreplace"))


def write_json(path: Path, value: object) -> None:
    write_lines(path, [to_json(value, indent=1)])


def write_json_lines(path: Path, rows: Iterable[object]) -> None:
    write_lines(path, map(to_json, rows))


def digest(value: Any) -> str:
    """Returns a stable 32-character hash of a JSON-like value."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:32]


def file_digest(path: Path) -> str:
    """Returns the SHA-256 of a file's content, in hexadecimal."""
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def xxhash_file(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, xxhash.xxh3_128).hexdigest()


def compute_git_blob_id(path: Path) -> str:
    header = f"blob {path.stat().st_size}\0".encode()
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, lambda: hashlib.sha1(header)).hexdigest()


def download(url: str, blob_id: str, name: str) -> Path:
    """Downloads a file once into the cache, and checks its git blob id at every use."""
    import requests
    from tqdm import tqdm

    path = get_cache_folder() / "downloads" / blob_id / name
    if path.is_file() and compute_git_blob_id(path) == blob_id:
        return path
    remedy = "Download it yourself and give its path as the option `data` (--data)."
    try:
        with requests.get(url, stream=True, timeout=30) as response:
            response.raise_for_status()
            size = int(response.headers.get("Content-Length", 0)) or None
            with (
                open_atomically(path) as stream,
                tqdm(total=size, desc=name, unit="B", disable=None) as bar,
            ):
                for chunk in response.iter_content(1 << 20):
                    bar.update(stream.write(chunk))
    except requests.RequestException as error:
        cause = type(error).__name__ if error.response is None else error.response.status_code
        raise RunError(f"Could not download {url} ({cause}). {remedy}") from None
    if (actual := compute_git_blob_id(path)) != blob_id:
        path.unlink()
        raise RunError(f"{url} has the checksum {actual}, not {blob_id}. {remedy}")
    return path


def choose_earlier_path(folder: Path, name: str) -> Path:
    """Returns the next free path `earlier/<number>-<name>`, for a folder of replaced results."""
    parent = make_folder(folder / "earlier")
    numbers = (path.name.partition("-")[0] for path in parent.iterdir())
    number = 1 + max((int(text) for text in numbers if text.isdecimal()), default=0)
    safe_name = re.sub(r"[^\w.+-]+", "_", name.rstrip("/").rpartition("/")[2])[:80]
    return parent / f"{number}-{safe_name}"


def write_with_backup(files: Mapping[Path, bytes | None], name: str) -> list[str]:
    """Writes files into one folder. If any would change or has None as content, first moves all the
    old ones below earlier/, and returns a message that says so."""
    old, notes = [path for path in files if path.is_file()], []
    if any(path.read_bytes() != files[path] for path in old):
        backup = make_folder(choose_earlier_path(old[0].parent, name))
        for path in old:
            path.rename(backup / path.name)
        notes.append(f"The files that were in {old[0].parent} are now in {backup}.")
    for path, content in files.items():
        if content is not None:
            with open_atomically(path) as stream:
                stream.write(content)
    return notes
