"""The video tasks' options, and their sets of clips."""

from dataclasses import dataclass
from pathlib import Path

from more_itertools import flatten

from tellback.captions.media_items import MediaItem
from tellback.captions.media_sets import ClipOptions
from tellback.captions.public_sets import PublicSet
from tellback.captions.question_sets import HEADER, read_set
from tellback.tasks.documents import Doc
from tellback.tasks.options import user_path
from tellback.tasks.video.public_sets import (
    CLIP_COLUMNS,
    PUBLIC_SETS,
    TEMPCOMPASS,
    questions_in_a_copy,
    rows_of,
    source_of,
)


class VideoOptions(ClipOptions):
    abstention: bool = False
    public_sets = tuple(PUBLIC_SETS.values())
    needs = (
        "The video tasks need questions. Give the option `data` (--data): one of {names}, or your "
        "own file, which `tellback questions` can write from a folder of clips."
    )

    @classmethod
    def files_in(cls, folder: Path) -> list[Path]:
        return super().files_in(folder) or questions_in_a_copy(folder)


@dataclass(frozen=True)
class ClipSet:
    items: list[MediaItem]
    layout: PublicSet | None  # the public set whose own layout its file has, if that is not ours

    def build_identity(self, item: MediaItem, question_id: str | None = None) -> Doc:
        """TempCompass makes several clips from one source, and those are one cluster."""
        source = source_of(item.id) if self.layout is TEMPCOMPASS else item.id
        if source == item.id:
            return item.build_identity(question_id)
        return {"cluster": source, "caption_id": item.id} if question_id else {"cluster": source}

    @property
    def domains(self) -> dict[str, str]:
        """A sample keeps the shares of the clips' lengths, or else of their first categories."""
        return {
            item.cluster: item.first_row.label("duration", "")
            if self.layout and item.first_row.has("duration")
            else next((question.category for question in item.questions), "")
            for item in self.items
        }


def is_about_clips(data: str) -> bool:
    if VideoOptions.to_fetch(data):
        return True
    files = [file for file in VideoOptions.local_files(user_path(data)) if file.is_file()]
    return bool(files) and "video" in next(rows_of(files[0], HEADER)[1]).fields


def load(options: VideoOptions) -> ClipSet:
    return options.once("clips", lambda: _read(options))


def _read(options: VideoOptions) -> ClipSet:
    layouts, rows = zip(
        *(rows_of(file, [CLIP_COLUMNS], options) for file in options.files()), strict=True
    )

    def find_file(name: str) -> Path | None:
        return None if layouts[0] else options.find_file("videos", name)

    items = read_set(flatten(rows), ["video"], lambda _, row: row.label("video"), find_file).items
    for item in (item for item in items if len(item.media) != 1):
        raise item.first_row.error("'video' must name one clip. Fill it in.")
    return ClipSet(items, layouts[0])


def reference(item: MediaItem) -> str:
    return item.first_row.text("reference", "").strip()
