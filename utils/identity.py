"""Decide what an item, a cluster and a join are from the data. An id is only a label."""

import hashlib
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

_HEAD_BYTES = 4096


def find_originals(files: Mapping[str, Path]) -> dict[str, str]:
    """Maps each name to the first name whose file has the same content. A file that cannot be read
    is known by its path alone."""
    originals: dict[str, str] = {}
    for names in map_reduce(files, lambda name: os.path.normpath(files[name])).values():
        originals |= dict.fromkeys(names, names[0])
    # Each step reads more of a file, and only of those that the step before could not tell apart.
    groups = [list(dict.fromkeys(originals.values()))]
    for fingerprint in (_read_size, _digest_head, _digest_whole):
        groups = list(flatten(_group_alike(group, files, fingerprint) for group in groups))
    copies = {name: group[0] for group in groups for name in group}
    return {name: copies.get(first, first) for name, first in originals.items()}


def _group_alike(
    names: Iterable[str], files: Mapping[str, Path], fingerprint: Callable[[Path], Hashable]
) -> list[list[str]]:
    """Returns the groups of two or more names whose files have the same fingerprint."""
    groups: dict[Hashable, list[str]] = {}
    for name in names:
        with suppress(OSError, ValueError):
            if files[name].is_file():
                key = fingerprint(files[name])
                groups.setdefault(key, []).append(name)
    return [group for group in groups.values() if len(group) > 1]


def _read_size(path: Path) -> int:
    return path.stat().st_size


def _digest_head(path: Path) -> int:
    with path.open("rb") as stream:
        return xxhash.xxh3_64_intdigest(stream.read(_HEAD_BYTES))


def _digest_whole(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, xxhash.xxh3_128).hexdigest()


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
    """What a file says that an id stands for. Either part may be unknown."""

    media: tuple[str, ...] = ()  # the names of its images or its clip
    text: str = ""  # its prompt or its question


def check_join(given: Mapping[str, Content], known: Mapping[str, Content], source: object) -> None:
    """Raises if an id stands for one item in the file `source`, and for another in the data."""
    conflicts = _find_other_media(given, known) or _find_other_texts(given, known)
    if conflicts:
        name, theirs, ours = conflicts[0]
        raise InputError(
            f"{source}: {len(conflicts)} id(s) stand for another item than in the data. For "
            f"example, the id {name} is {excerpt(theirs, 80)} here, and {excerpt(ours, 80)} in the "
            "data. If these ids only number the rows, remove the column id from both files. If the "
            "ids are right, remove the column that disagrees."
        )


def _find_other_media(
    given: Mapping[str, Content], known: Mapping[str, Content]
) -> list[tuple[str, str, str]]:
    """Returns each id whose media differ between the two files, with both spellings. Another
    folder or another suffix is no difference, unless it names another item."""
    theirs, ours = _shorten_names(given), _shorten_names(known)
    in_the_data = set(ours.values())
    return [
        (name, ", ".join(given[name].media), ", ".join(known[name].media))
        for name, paths in theirs.items()
        if name in ours and paths != ours[name]
        if paths in in_the_data or _drop_folders(paths) != _drop_folders(ours[name])
    ]


def _shorten_names(contents: Mapping[str, Content]) -> dict[str, tuple[str, ...]]:
    """Returns each id's paths without their suffix, and without the folder that all paths share."""
    paths = {
        name: [posixpath.normpath(path.replace("\\", "/")).lstrip("/") for path in content.media]
        for name, content in contents.items()
        if content.media
    }
    root = posixpath.commonpath(list(map(posixpath.dirname, flatten(paths.values()))) or [""])
    return {
        name: tuple(_drop_suffix(path.removeprefix(f"{root}/")) for path in own)
        for name, own in paths.items()
    }


def _drop_suffix(path: str) -> str:
    """The ".5" of "guidance_7.5" is no suffix."""
    stem, suffix = posixpath.splitext(path)
    return stem if re.fullmatch(r"\.\d?[A-Za-z]\w{1,3}", suffix) else path


def _drop_folders(paths: Iterable[str]) -> list[str]:
    return [PurePosixPath(path).name for path in paths]


def _find_other_texts(
    given: Mapping[str, Content], known: Mapping[str, Content]
) -> list[tuple[str, str, str]]:
    """Returns each id that has another item's text. Any other text may only have been reworded."""
    theirs = {name: " ".join(content.text.split()) for name, content in given.items()}
    ours = {name: " ".join(content.text.split()) for name, content in known.items()}
    in_the_data = set(ours.values()) - {""}
    return [
        (name, text, ours[name])
        for name, text in theirs.items()
        if text in in_the_data and ours.get(name) not in (None, "", text)
    ]
