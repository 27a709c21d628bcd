"""The video tasks' options, and where their clips are."""

from collections.abc import Iterable
from pathlib import Path

from more_itertools import map_reduce

from tellback.tasks.captions import CaptionOptions
from tellback.tasks.options import FrameOptions, PathOption, user_path
from tellback.tasks.question_sets import Item, questions_file, read_set
from tellback.utils.errors import InputError, first_few
from tellback.utils.media import resolve_path
from tellback.utils.records import read_rows
from tellback.utils.video import VIDEO_SUFFIXES


class VideoOptions(CaptionOptions, FrameOptions):
    videos: PathOption = None
    abstention: bool = False


def data_file(options: VideoOptions) -> Path:
    if options.data is None:
        raise InputError(
            "The video tasks have no public set. Give questions as the option `data` (--data); "
            "`tellback questions` writes them from a folder of clips."
        )
    path = user_path(options.data)
    return (questions_file(path) or path / "questions.jsonl") if path.is_dir() else path


def load(options: VideoOptions) -> list[Item]:
    return options.once("clips", lambda: _items(data_file(options)))


def _items(file: Path) -> list[Item]:
    rows = read_rows(file, ["video"])
    items = read_set(rows, ["video"], lambda _, row: row.label("video")).items
    for item in (item for item in items if len(item.media) != 1):
        raise item.columns.error("'video' must name one clip. Fill it in.")
    return items


def reference(item: Item) -> str:
    return item.columns.text("reference", "").strip()


def clip_paths(options: VideoOptions, items: Iterable[Item]) -> dict[str, str]:
    """A bare name is looked for below the folder, with any video suffix."""
    folder = user_path(options.videos) if options.videos else data_file(options).parent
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
    return paths
