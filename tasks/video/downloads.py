"""A public set in the cache. Once it is there, the hub is not asked again."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock
from pydantic import TypeAdapter

from tellback.tasks.video.public_sets import PublicSet
from tellback.utils.errors import RunError
from tellback.utils.files import cache_folder, make_folder, replacing
from tellback.utils.files.hub import HubFile, check_room, fetch, list_files, spelled_size, unpack
from tellback.utils.media.frames import VIDEO_SUFFIXES

logger = logging.getLogger(__name__)

_LISTING = TypeAdapter(list[HubFile])


def question_files(public: PublicSet) -> list[Path]:
    with _held(public) as (folder, files):
        return [fetch(file, folder) for file in _questions(public, files)]


def clips_folder(public: PublicSet) -> Path:
    """Each archive is deleted once it is unpacked, so the disk holds the set only once."""
    with _held(public) as (folder, files):
        clips = folder / "clips"
        lacking = [own for own in _archives(files) if not (clips / f".{own.checksum}").exists()]
        if lacking:
            size = sum(own.size for own in lacking)
            logger.warning(
                "Downloading %s of %s's clips to %s. Its licence: %s. If you have the clips "
                "already, stop this and add --option videos=FOLDER.",
                *(spelled_size(size), public.title, clips, public.licence),
            )
            begun = sum(path.stat().st_size for path in folder.glob("*.zip*"))
            check_room(folder, size + max(own.size for own in lacking) - begun)
        for file in lacking:
            unpack(archive := fetch(file, folder), clips, VIDEO_SUFFIXES)
            (clips / f".{file.checksum}").touch()
            archive.unlink()
        return clips


@contextmanager
def _held(public: PublicSet) -> Iterator[tuple[Path, list[HubFile]]]:
    """Its folder, which other processes wait for, and its files as they were at the first use."""
    folder = make_folder(cache_folder() / "sets" / public.name)
    listing = folder / "files.json"
    try:
        with FileLock(folder / ".lock"):
            if not listing.is_file():
                files = _listed(public)
                with replacing(listing) as stream:
                    stream.write(_LISTING.dump_json(files, indent=1))
            yield folder, _LISTING.validate_json(listing.read_bytes())
    except (RunError, OSError) as error:
        raise RunError(
            f"{error} You can also download {public.title} yourself, and give its question file as "
            "--data and its clips as --option videos=FOLDER."
        ) from None


def _listed(public: PublicSet) -> list[HubFile]:
    files = list_files(public.repository)
    questions, archives = _questions(public, files), _archives(files)
    if not (questions and archives):
        raise RunError(
            f"{public.repository} on the hub no longer has {public.config}/test-*.parquet and zip "
            "archives of clips."
        )
    logger.warning(
        "%s has %s of questions and %s of clips, from %s on the hub. Its licence: %s.",
        public.title,
        *(spelled_size(sum(file.size for file in own)) for own in (questions, archives)),
        *(public.repository, public.licence),
    )
    return [*questions, *archives]


def _questions(public: PublicSet, files: Sequence[HubFile]) -> list[HubFile]:
    wanted = (own for own in files if Path(own.name).match(f"{public.config}/test-*.parquet"))
    return sorted(wanted, key=lambda own: own.name)


def _archives(files: Sequence[HubFile]) -> list[HubFile]:
    return [own for own in files if own.name.endswith(".zip") and "subtitle" not in own.name]
