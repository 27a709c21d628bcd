"""Save rows and captions that were given as Python values as files in the cache.

Every loader then reads them by the usual rules, and a later report finds them again.
"""

import io
import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from PIL import Image

from tellback.utils.errors import InputError, excerpt
from tellback.utils.files import cache_folder, digest, write_text
from tellback.utils.media.images import unpack

_WORKING_FOLDER = ".paths_start_at"
Rows = Iterable[Mapping[str, Any]]


def rows_file(rows: Rows) -> Path:
    lines = []
    for number, row in enumerate(rows, 1):
        if not isinstance(row, Mapping):
            raise InputError(
                f"Row {number} of data is {excerpt(row)}. Give a path, or a list of mappings; "
                'for a DataFrame, that is frame.to_dict("records").'
            )
        lines.append(_as_json(_without_wrappers(row), f"Row {number} of data") + "\n")
    if not lines:
        raise InputError("data is an empty list. Give one row or more.")
    path = _kept("rows.jsonl", "".join(lines), str(Path.cwd()))
    path.with_name(_WORKING_FOLDER).write_bytes(os.fsencode(Path.cwd()))
    return path


def captions_file(rows: Rows, name: str = "captions") -> Path:
    return _kept(f"{name}.jsonl", "".join(_as_json(row, "captions") + "\n" for row in rows))


def media_folder(data_file: Path) -> Path:
    """Where a data file's relative paths start."""
    marker = data_file.with_name(_WORKING_FOLDER)
    return Path(os.fsdecode(marker.read_bytes())) if marker.is_file() else data_file.parent


def _kept(name: str, text: str, *context: str) -> Path:
    path = cache_folder() / "given" / digest([text, *context]) / name
    if not path.is_file():
        write_text(path, text)
    return path


def _without_wrappers(value: object) -> object:
    """`datasets` holds an image that it has not decoded as its `bytes` and its `path`."""
    if isinstance(value, Mapping):
        if isinstance(content := value.get("bytes"), bytes):
            return content
        return {name: _without_wrappers(entry) for name, entry in value.items()}
    return list(map(_without_wrappers, value)) if isinstance(value, list | tuple) else value


def _as_json(value: object, subject: str) -> str:
    try:
        return json.dumps(value, default=_plain)
    except (TypeError, ValueError, OSError) as error:
        raise InputError(f"{subject} holds a value that cannot be used ({error}).") from None


def _plain(value: Any) -> object:
    if isinstance(value, Image.Image):
        lossless = value.convert("RGB") if value.mode in ("CMYK", "YCbCr") else value
        lossless.save(content := io.BytesIO(), "PNG", exif=value.getexif(), compress_level=1)
        value = content.getvalue()
    if isinstance(value, bytes):
        return {"path": str(path := unpack(value)), "sha256": path.name}
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"it is of the type {type(value).__name__}")
