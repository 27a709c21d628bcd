"""A public set of images or clips: where it is, and its copy in the cache."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import TypeVar

from filelock import FileLock
from pydantic import TypeAdapter

from tellback.utils.errors import RunError
from tellback.utils.files import cache_folder, download, make_folder, replacing
from tellback.utils.files.hub import HubFile, check_room, fetch, list_files, spelled_size, unpack
from tellback.utils.media.frames import VIDEO_SUFFIXES

logger = logging.getLogger(__name__)
_LISTING = TypeAdapter(list[HubFile])
T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class PublicSet:
    """Its media are on the hub. Its questions are there too, or else on GitHub."""

    name: str  # as `--data` takes it
    title: str
    repository: str  # on the hub
    licence: str
    questions: str = ""  # the pattern of its files of questions on the hub
    images: str = ""  # the pattern of its images there. Without any, it has zip archives of clips
    github: str = ""  # a folder at one commit, as OWNER/NAME/COMMIT/FOLDER
    blob_ids: Mapping[str, str] = field(default_factory=dict)  # of the files in it, by name

    @property
    def unit(self) -> str:
        return "images" if self.images else "clips"

    @property
    def media_option(self) -> str:
        return "images" if self.images else "videos"

    def question_files(self) -> list[Path]:
        if self.github:
            address = f"https://raw.githubusercontent.com/{self.github}"
            return [download(f"{address}/{n}", blob, n) for n, blob in self.blob_ids.items()]
        return self._with_listing(self._fetch_questions)

    def media_folder(self) -> Path:
        return self._with_listing(self._fetch_media)

    def _fetch_questions(self, folder: Path, files: list[HubFile]) -> list[Path]:
        return [fetch(file, folder) for file in _matching(files, self.questions)]

    def _fetch_media(self, folder: Path, files: list[HubFile]) -> Path:
        """Each archive is deleted once it is unpacked, so the disk holds the set only once."""
        media = make_folder(folder / self.unit)

        def mark(file: HubFile) -> Path:
            """What exists once the file has arrived."""
            return media / (PurePosixPath(file.name).name if self.images else f".{file.checksum}")

        if lacking := [file for file in self._media(files) if not mark(file).exists()]:
            size = sum(file.size for file in lacking)
            logger.warning(
                "Downloading %s of %s's %s to %s. Its licence: %s. If you have the %s already, "
                "stop this and add --option %s=FOLDER.",
                *(spelled_size(size), self.title, self.unit, media, self.licence),
                *(self.unit, self.media_option),
            )
            begun = sum(path.stat().st_size for path in folder.glob("*.zip*"))
            check_room(folder, size + max(file.size for file in lacking) - begun)
        for file in lacking:
            if self.images:
                fetch(file, folder).replace(mark(file))
                continue
            unpack(archive := fetch(file, folder), media, VIDEO_SUFFIXES)
            mark(file).touch()
            archive.unlink()
        return media

    def _with_listing(self, fetch_files: Callable[[Path, list[HubFile]], T]) -> T:
        """Locks the set's folder, and calls `fetch_files` with it and the hub's list of files.

        The list is stored for use without a network. It is renewed after a failed download, because
        a gated set hides its checksums from a user who has not logged in.
        """
        folder = make_folder(cache_folder() / "sets" / self.name)
        listing = folder / "files.json"
        try:
            with FileLock(folder / ".lock"):
                if not listing.is_file():
                    return fetch_files(folder, _store_listing(listing, self._listed()))
                stored = _LISTING.validate_json(listing.read_bytes())
                try:
                    return fetch_files(folder, stored)
                except RunError as failure:
                    try:
                        current = self._listed()
                    except RunError:
                        raise failure from None
                    if current == stored:
                        raise
                return fetch_files(folder, _store_listing(listing, current))
        except (RunError, OSError) as error:
            raise RunError(
                f"{error} You can also download {self.title} yourself, and give its question file "
                f"as --data and its {self.unit} as --option {self.media_option}=FOLDER."
            ) from None

    def _listed(self) -> list[HubFile]:
        files = list_files(self.repository)
        questions, media = _matching(files, self.questions), self._media(files)
        if not (media and (questions or self.github)):
            wanted = filter(None, [self.questions, self.images or "zip archives of clips"])
            raise RunError(f"{self.repository} on the hub no longer has {' and '.join(wanted)}.")
        if questions:
            logger.warning(
                "%s has %s of questions and %s of clips, from %s on the hub. Its licence: %s.",
                self.title,
                *(spelled_size(sum(file.size for file in group)) for group in (questions, media)),
                *(self.repository, self.licence),
            )
        return [*questions, *media]

    def _media(self, files: Sequence[HubFile]) -> list[HubFile]:
        return [f for f in _matching(files, self.images or "*.zip") if "subtitle" not in f.name]


def _store_listing(path: Path, files: list[HubFile]) -> list[HubFile]:
    with replacing(path) as stream:
        stream.write(_LISTING.dump_json(files, indent=1))
    return files


def _matching(files: Sequence[HubFile], pattern: str) -> list[HubFile]:
    wanted = (file for file in files if pattern and PurePosixPath(file.name).match(pattern))
    return sorted(wanted, key=lambda file: file.name)
