"""Finds duplicate files, chooses clusters and validates joins, without trusting ids."""

import os
import posixpath
import re
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import xxhash
from more_itertools import flatten, map_reduce

from tellback.utils.errors import InputError, excerpt
from tellback.utils.files import xxhash_file

_HEAD_BYTES = 4096


def find_originals(files: Mapping[str, Path]) -> dict[str, str]:
    """Maps each name to the first name whose file has the same content (or path, if unreadable)."""
    originals: dict[str, str] = {}
    for names in map_reduce(files, lambda name: os.path.normpath(files[name])).values():
        originals |= dict.fromkeys(names, names[0])
    # Each fingerprint reads more bytes, and is computed only for files that still look equal.
    groups = [list(dict.fromkeys(originals.values()))]
    for fingerprint in (os.path.getsize, _hash_first_bytes, xxhash_file):
        groups = list(flatten(_group_by_fingerprint(group, files, fingerprint) for group in groups))
    copies = {name: group[0] for group in groups for name in group}
    return {name: copies.get(first, first) for name, first in originals.items()}


def _group_by_fingerprint(
    names: Iterable[str], files: Mapping[str, Path], fingerprint: Callable[[Path], Hashable]
) -> list[list[str]]:
    """Returns the groups of two or more names whose files have the same fingerprint."""
    groups: dict[Hashable, list[str]] = {}
    for name in names:
        with suppress(OSError, ValueError):
            if files[name].is_file():
                groups.setdefault(fingerprint(files[name]), []).append(name)
    return [group for group in groups.values() if len(group) > 1]


def _hash_first_bytes(path: Path) -> int:
    with path.open("rb") as stream:
        return xxhash.xxh3_64_intdigest(stream.read(_HEAD_BYTES))


def choose_clusters(columns: Mapping[str, Sequence[str]]) -> str | None:
    """Returns the column whose repeated values join the items into the fewest clusters, or None if
    nothing repeats. A blank value joins nothing, and neither does one that every item has."""
    counts = {}
    for name, values in columns.items():
        count = len(set(values) - {""}) + values.count("")
        if 1 < count < len(values):
            counts[name] = count
    return min(counts, key=counts.__getitem__, default=None)


@dataclass(frozen=True)
class Content:
    """The item that an id refers to in one file. Either field may be empty if unknown."""

    media: tuple[str, ...] = ()  # the names of its images or its clip
    text: str = ""  # its prompt or its question


def check_join(
    file_items: Mapping[str, Content], data_items: Mapping[str, Content], source: object
) -> None:
    """Raises if an id refers to one item in the file `source` and to another in the data set."""
    conflicts = _find_media_conflicts(file_items, data_items)
    conflicts = conflicts or _find_text_conflicts(file_items, data_items)
    if conflicts:
        name, in_file, in_data = conflicts[0]
        raise InputError(
            f"{source}: {len(conflicts)} id(s) stand for another item than in the data. For "
            f"example, the id {name} is {excerpt(in_file)} here, and {excerpt(in_data)} in the "
            "data. If these ids only number the rows, remove the column id from both files. If the "
            "ids are right, remove the column that disagrees."
        )


def _find_media_conflicts(
    file_items: Mapping[str, Content], data_items: Mapping[str, Content]
) -> list[tuple[str, str, str]]:
    """Returns (id, file's media, data set's media) for each id whose media differ. A different
    folder or suffix is a conflict only if the path then belongs to another item."""
    file_paths, data_paths = _normalize_media_paths(file_items), _normalize_media_paths(data_items)
    all_data_paths = set(data_paths.values())
    return [
        (name, ", ".join(file_items[name].media), ", ".join(data_items[name].media))
        for name, paths in file_paths.items()
        if name in data_paths and paths != data_paths[name]
        if paths in all_data_paths or _drop_folders(paths) != _drop_folders(data_paths[name])
    ]


def _normalize_media_paths(contents: Mapping[str, Content]) -> dict[str, tuple[str, ...]]:
    """Returns each id's paths without their suffix, and without the folder that all paths share."""
    paths = {
        name: [posixpath.normpath(path.replace("\\", "/")).lstrip("/") for path in content.media]
        for name, content in contents.items()
        if content.media
    }
    root = posixpath.commonpath(list(map(posixpath.dirname, flatten(paths.values()))) or [""])
    return {
        name: tuple(drop_suffix(path.removeprefix(f"{root}/")) for path in item_paths)
        for name, item_paths in paths.items()
    }


def drop_suffix(path: str) -> str:
    """Removes a file extension, but not a numeric ending such as the ".5" of "guidance_7.5"."""
    stem, suffix = posixpath.splitext(path)
    return stem if re.fullmatch(r"\.\d?[A-Za-z]\w{1,3}", suffix) else path


def _drop_folders(paths: Iterable[str]) -> list[str]:
    return [PurePosixPath(path).name for path in paths]


def _find_text_conflicts(
    file_items: Mapping[str, Content], data_items: Mapping[str, Content]
) -> list[tuple[str, str, str]]:
    """Returns (id, file's text, data set's text) for each id that has another item's text."""
    file_texts = {name: " ".join(content.text.split()) for name, content in file_items.items()}
    data_texts = {name: " ".join(content.text.split()) for name, content in data_items.items()}
    all_data_texts = set(data_texts.values()) - {""}
    return [
        (name, text, data_texts[name])
        for name, text in file_texts.items()
        if text in all_data_texts and data_texts.get(name) not in (None, "", text)
    ]
