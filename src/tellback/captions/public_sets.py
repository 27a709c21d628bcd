"""A public set of images or clips: where it is, and its copy in the cache."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import TypeVar

from filelock import FileLock
from pydantic import TypeAdapter

from tellback.utils.errors import RunError
from tellback.utils.files import download, get_cache_folder, make_folder, open_atomically
from tellback.utils.files.hub import (
    HubFile,
    check_disk_space,
    download_hub_file,
    extract_zip,
    format_byte_size,
    list_hub_files,
)
from tellback.utils.media.frames import VIDEO_SUFFIXES

logger = logging.getLogger(__name__)
_LISTING = TypeAdapter(list[HubFile])
T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class PublicSet:
    """A public set whose media are on the hub. Its questions are there too, or on GitHub."""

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
        """What the set consists of: "images" or "clips"."""
        return "images" if self.images else "clips"

    @property
    def media_option(self) -> str:
        """The name of the task option that gives a local folder of the set's media."""
        return "images" if self.images else "videos"

    def fetch_question_files(self) -> list[Path]:
        """Downloads any missing question files from GitHub or the hub, and returns their paths."""
        if self.github:
            address = f"https://raw.githubusercontent.com/{self.github}"
            return [download(f"{address}/{n}", blob, n) for n, blob in self.blob_ids.items()]
        return self._run_with_listing(self._fetch_questions)

    def fetch_media_folder(self) -> Path:
        """Downloads any missing images or clips, and returns their folder."""
        return self._run_with_listing(self._fetch_media)

    def _fetch_questions(self, folder: Path, files: list[HubFile]) -> list[Path]:
        """Downloads the question files among these hub files, and returns their paths."""
        return [download_hub_file(file, folder) for file in _match_files(files, self.questions)]

    def _fetch_media(self, folder: Path, files: list[HubFile]) -> Path:
        """Downloads the missing media and returns their folder. Deletes each unpacked archive."""
        media = make_folder(folder / self.unit)

        def get_marker(file: HubFile) -> Path:
            """Returns the path that exists once the file has been downloaded."""
            return media / (PurePosixPath(file.name).name if self.images else f".{file.checksum}")

        missing = [file for file in self._select_media(files) if not get_marker(file).exists()]
        if missing:
            size = sum(file.size for file in missing)
            logger.warning(
                "Downloading %s of %s's %s to %s. Its licence: %s. If you have the %s already, "
                "stop this and add --option %s=FOLDER.",
                *(format_byte_size(size), self.title, self.unit, media, self.licence),
                *(self.unit, self.media_option),
            )
            partial_size = sum(path.stat().st_size for path in folder.glob("*.zip*"))
            check_disk_space(folder, size + max(file.size for file in missing) - partial_size)
        for file in missing:
            if self.images:
                download_hub_file(file, folder).replace(get_marker(file))
                continue
            extract_zip(archive := download_hub_file(file, folder), media, VIDEO_SUFFIXES)
            get_marker(file).touch()
            archive.unlink()
        return media

    def _run_with_listing(self, fetch_files: Callable[[Path, list[HubFile]], T]) -> T:
        """Locks the set's folder, and calls `fetch_files` with it and the hub's list of files.

        The list is stored for use without a network. It is renewed after a failed download, because
        a gated set hides its checksums from a user who has not logged in.
        """
        folder = make_folder(get_cache_folder() / "sets" / self.name)
        listing = folder / "files.json"
        try:
            with FileLock(folder / ".lock"):
                if not listing.is_file():
                    return fetch_files(folder, _store_listing(listing, self._list_hub_files()))
                stored = _LISTING.validate_json(listing.read_bytes())
                try:
                    return fetch_files(folder, stored)
                except RunError as failure:
                    try:
                        current = self._list_hub_files()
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

    def _list_hub_files(self) -> list[HubFile]:
        """Lists the set's question and media files on the hub, and raises if they are gone."""
        files = list_hub_files(self.repository)
        questions, media = _match_files(files, self.questions), self._select_media(files)
        if not (media and (questions or self.github)):
            expected = filter(None, [self.questions, self.images or "zip archives of clips"])
            raise RunError(f"{self.repository} on the hub no longer has {' and '.join(expected)}.")
        if questions:
            logger.warning(
                "%s has %s of questions and %s of clips, from %s on the hub. Its licence: %s.",
                self.title,
                *(
                    format_byte_size(sum(file.size for file in group))
                    for group in (questions, media)
                ),
                *(self.repository, self.licence),
            )
        return [*questions, *media]

    def _select_media(self, files: Sequence[HubFile]) -> list[HubFile]:
        """Returns the hub files that are the set's images or zip archives of clips."""
        return [f for f in _match_files(files, self.images or "*.zip") if "subtitle" not in f.name]


def _store_listing(path: Path, files: list[HubFile]) -> list[HubFile]:
    """Saves the list of a hub repository's files as JSON, and returns the list."""
    with open_atomically(path) as stream:
        stream.write(_LISTING.dump_json(files, indent=1))
    return files


def _match_files(files: Sequence[HubFile], pattern: str) -> list[HubFile]:
    """Returns the files whose names match a glob pattern, sorted by name."""
    matches = (file for file in files if pattern and PurePosixPath(file.name).match(pattern))
    return sorted(matches, key=lambda file: file.name)
