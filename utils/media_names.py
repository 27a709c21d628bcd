"""Matches the ids in another tool's file to a set's images or clips, by their file names."""

import re
from collections.abc import Iterable, Mapping
from pathlib import PurePosixPath
from typing import NamedTuple, Self

from more_itertools import flatten

from tellback.utils.errors import InputError, join_few
from tellback.utils.identity import Content, drop_suffix

# COCO's annotations give an image only as the number in its file's name.
_COCO_NAME = re.compile(r"(?:COCO_[a-z]+\d{4}_)?(?P<number>\d{12})")


class _Name(NamedTuple):
    folders: tuple[str, ...]
    stem: str
    suffix: str

    @classmethod
    def parse(cls, text: str) -> Self:
        *folders, name = PurePosixPath(text.replace("\\", "/")).parts or [""]
        stem = drop_suffix(name)
        return cls(tuple(folders), stem, name.removeprefix(stem).lower())

    def fits(self, other: "_Name") -> bool:
        """Returns whether two names with one stem differ only in what one of them leaves out."""
        folders = zip(reversed(self.folders), reversed(other.folders), strict=False)
        has_other_suffix = self.suffix and other.suffix and self.suffix != other.suffix
        return not has_other_suffix and all(first == second for first, second in folders)


class MediaNames:
    """Finds the ids of a set that a label stands for. A label may be an id, or the name of an
    item's file with or without its folders and its suffix."""

    def __init__(self, contents: Mapping[str, Content]) -> None:
        self._contents = contents
        self._ids: dict[str, list[str]] = {}  # by file
        self._by_stem: dict[str, list[tuple[_Name, str]]] = {}
        self._by_coco_number: dict[str, list[str]] = {}
        for name, content in contents.items():
            file = "+".join(content.media) or name
            self._ids.setdefault(file, []).append(name)
            for spelling in map(_Name.parse, {name, file}):
                self._by_stem.setdefault(spelling.stem, []).append((spelling, file))
                if coco := _COCO_NAME.fullmatch(spelling.stem):
                    self._by_coco_number.setdefault(str(int(coco["number"])), []).append(file)

    def find_ids(self, label: str, *, is_row_number: bool = False) -> list[str]:
        """Returns the ids that a label is or names. These may be of several files."""
        if label in self._contents:
            return [label]
        return list(flatten(self._ids[file] for file in self._find_files(label, is_row_number)))

    def match(
        self, labels: Iterable[str], where: object, *, are_row_numbers: bool
    ) -> dict[str, str]:
        """Returns the label for each id of the set that has one. An id that is itself a label keeps
        that label. Raises if a label fits several files, or several labels fit one file."""
        labels = list(labels)
        matched = {label: label for label in labels if label in self._contents}
        # In a set whose ids are 0, 1, 2 and whose files are 1.png, 2.png, 3.png, only ids count.
        for label in matched:
            if any(label not in self._ids[file] for file in self._find_files(label, True)):
                return matched
        by_name: dict[str, str] = {}
        for label in (label for label in labels if label not in matched):
            files = self._find_files(label, are_row_numbers)
            if len(files) > 1:
                raise InputError(
                    f"{where}: the id {label} fits several files of the set: {join_few(files)}. "
                    "Write each id as the set writes it."
                )
            ids = self._ids[files[0]] if files else []
            for name in ids if matched.keys().isdisjoint(ids) else []:
                if by_name.setdefault(name, label) != label:
                    raise InputError(
                        f"{where}: the ids {by_name[name]} and {label} both fit {files[0]}. Write "
                        "each id as the set writes it."
                    )
        return matched | by_name

    def _find_files(self, label: str, is_row_number: bool) -> list[str]:
        name = _Name.parse(label)
        files = [file for other, file in self._by_stem.get(name.stem, ()) if name.fits(other)]
        if not (files or is_row_number):
            files = self._by_coco_number.get(label, [])
        return list(dict.fromkeys(files))
