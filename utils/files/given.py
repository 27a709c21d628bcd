"""Saves rows and captions passed as Python values to the cache, where loaders read them as
files."""

import io
import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from PIL import Image

from tellback.utils.errors import InputError, excerpt
from tellback.utils.files import digest, get_cache_folder, write_text
from tellback.utils.media.images import save_image_to_cache

_BASE_FOLDER_MARKER = ".paths_start_at"
Rows = Iterable[Mapping[str, Any]]


def save_rows_to_cache(rows: Rows) -> Path:
    """Saves rows of data as a JSON Lines file in the cache, and returns the file's path."""
    lines = []
    for number, row in enumerate(rows, 1):
        if not isinstance(row, Mapping):
            raise InputError(
                f"Row {number} of data is {excerpt(row)}. Give a path, or a list of mappings; "
                'for a DataFrame, that is frame.to_dict("records").'
            )
        lines.append(_serialize_row(_unwrap_image_bytes(row), f"Row {number} of data") + "\n")
    if not lines:
        raise InputError("data is an empty list. Give one row or more.")
    path = _write_to_cache("rows.jsonl", "".join(lines), str(Path.cwd()))
    path.with_name(_BASE_FOLDER_MARKER).write_bytes(os.fsencode(Path.cwd()))
    return path


def save_captions_to_cache(rows: Rows, name: str = "captions") -> Path:
    """Saves in-memory captions as a JSON Lines file in the cache, and returns its path."""
    text = "".join(_serialize_row(row, "captions") + "\n" for row in rows)
    return _write_to_cache(f"{name}.jsonl", text)


def find_media_folder(data_file: Path) -> Path:
    """Returns the folder against which a data file's relative media paths are resolved."""
    marker = data_file.with_name(_BASE_FOLDER_MARKER)
    return Path(os.fsdecode(marker.read_bytes())) if marker.is_file() else data_file.parent


def _write_to_cache(name: str, text: str, *context: str) -> Path:
    """Writes the text to a cache file addressed by its content and context. Returns the path."""
    path = get_cache_folder() / "given" / digest([text, *context]) / name
    if not path.is_file():
        write_text(path, text)
    return path


def _unwrap_image_bytes(value: object) -> object:
    """Replaces each `{bytes, path}` image of the `datasets` library with its bytes, recursively."""
    if isinstance(value, Mapping):
        if isinstance(content := value.get("bytes"), bytes):
            return content
        return {name: _unwrap_image_bytes(entry) for name, entry in value.items()}
    return list(map(_unwrap_image_bytes, value)) if isinstance(value, list | tuple) else value


def _serialize_row(value: object, subject: str) -> str:
    """Returns a row as JSON. An error names it as `subject`."""
    try:
        return json.dumps(value, default=_convert_for_json)
    except (TypeError, ValueError, OSError) as error:
        raise InputError(f"{subject} holds a value that cannot be used ({error}).") from None


def _convert_for_json(value: Any) -> object:
    """Converts an image, bytes, a path or an array to a JSON value. Images go to the cache."""
    if isinstance(value, Image.Image):
        lossless = value.convert("RGB") if value.mode in ("CMYK", "YCbCr") else value
        lossless.save(content := io.BytesIO(), "PNG", exif=value.getexif(), compress_level=1)
        value = content.getvalue()
    if isinstance(value, bytes):
        return {"path": str(path := save_image_to_cache(value)), "sha256": path.name}
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"it is of the type {type(value).__name__}")
