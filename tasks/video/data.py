"""The video tasks' options, and where their clips are."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from more_itertools import flatten, map_reduce

from tellback.captions.captioning import CaptionOptions
from tellback.captions.question_sets import HEADER, MediaItem, questions_file, read_set
from tellback.tasks.options import FrameOptions, PathOption, user_path
from tellback.tasks.video.public_sets import (
    CLIP_COLUMNS,
    PUBLIC_SETS,
    TEMPCOMPASS,
    PublicSet,
    clips_folder,
    named,
    question_files,
    questions_in_a_copy,
    rows_of,
    source_of,
)
from tellback.utils.errors import InputError, first_few
from tellback.utils.files.given import media_folder
from tellback.utils.media.frames import VIDEO_SUFFIXES
from tellback.utils.media.images import resolve_path


class VideoOptions(CaptionOptions, FrameOptions):
    videos: PathOption = None
    abstention: bool = False

    @classmethod
    def with_paths_from(cls, folder: Path, values: Mapping[str, Any]) -> dict[str, Any]:
        """A public set stays its name, even beside a run folder that has that name."""
        whole = super().with_paths_from(folder, values)
        public = _to_fetch(str(values.get("data")), folder)
        return whole | {"data": public.name} if public else whole


@dataclass(frozen=True)
class ClipSet:
    items: list[MediaItem]
    layout: PublicSet | None  # the public set whose own layout its file has, if that is not ours

    def cluster(self, item: MediaItem) -> str:
        return source_of(item.id) if self.layout is TEMPCOMPASS else item.id

    @property
    def domains(self) -> dict[str, str]:
        """A sample keeps the shares of the clips' lengths, or else of their first categories."""
        return {
            item.id: item.columns.label("duration", "")
            if self.layout and item.columns.has("duration")
            else next((question.category for question in item.questions), "")
            for item in self.items
        }


def _local_files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    return [file] if (file := questions_file(path)) else questions_in_a_copy(path)


def _to_fetch(data: str, folder: Path = Path()) -> PublicSet | None:
    """The user's own questions go before a public set of the same name."""
    public = named(data)
    return None if public and any(map(Path.exists, _local_files(folder / data))) else public


def _source(options: VideoOptions) -> PublicSet | Path:
    names = ", ".join(PUBLIC_SETS)
    if options.data is None:
        raise InputError(
            f"The video tasks need questions. Give the option `data` (--data): one of {names}, or "
            "your own file, which `tellback questions` can write from a folder of clips."
        )
    if public := _to_fetch(options.data):
        return public
    if not (path := user_path(options.data)).exists() and options.data == path.stem:
        raise InputError(f"{path}: no such file or folder. The public sets are {names}.")
    return path


def is_about_clips(data: str) -> bool:
    if _to_fetch(data):
        return True
    files = [file for file in _local_files(user_path(data)) if file.is_file()]
    return bool(files) and "video" in next(rows_of(files[0], HEADER)[1]).fields


def load(options: VideoOptions) -> ClipSet:
    return options.once("clips", lambda: _read(_source(options)))


def _read(source: PublicSet | Path) -> ClipSet:
    if isinstance(source, PublicSet):
        files = question_files(source)
    else:
        files = _local_files(source) or [source / "questions.jsonl"]
    layouts, rows = zip(*(rows_of(file, [CLIP_COLUMNS]) for file in files), strict=True)
    items = read_set(flatten(rows), ["video"], lambda _, row: row.label("video")).items
    for item in (item for item in items if len(item.media) != 1):
        raise item.columns.error("'video' must name one clip. Fill it in.")
    return ClipSet(items, layouts[0])


def _clips_folder(options: VideoOptions) -> Path:
    if options.videos:
        if not (folder := user_path(options.videos)).is_dir():
            raise InputError(f"The option videos is {folder}, which is not a folder. Correct it.")
        return folder
    if isinstance(source := _source(options), PublicSet):
        return clips_folder(source)
    return source if source.is_dir() else media_folder(source)


def reference(item: MediaItem) -> str:
    return item.columns.text("reference", "").strip()


def clip_paths(options: VideoOptions, items: Iterable[MediaItem]) -> dict[str, str]:
    """A bare name is looked for below the folder, with any video suffix."""
    folder = _clips_folder(options)
    by_stem: dict[str, list[Path]] | None = None
    paths = {}
    for item in items:
        path = resolve_path(item.media[0], folder)
        if not path.is_file() and not path.suffix:
            if by_stem is None:
                clips = (p for p in sorted(folder.rglob("*")) if p.suffix.lower() in VIDEO_SUFFIXES)
                by_stem = map_reduce(clips, lambda clip: clip.stem)
            if len(found := by_stem.get(path.name, [path])) > 1:
                raise item.columns.error(
                    f"several clips have this name: {first_few(found)}. Keep one."
                )
            path = found[0].absolute()
        paths[item.id] = str(path)
    if by_stem is not None and not any(map(os.path.isfile, paths.values())):
        raise InputError(
            f"{folder}: holds none of the {len(paths)} clips, such as {first_few(paths, 2)}. "
            "Unpack them, and give their folder as --option videos=FOLDER."
        )
    return paths
