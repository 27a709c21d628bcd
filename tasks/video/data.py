"""The video tasks' options, and their sets of clips."""

from dataclasses import dataclass
from pathlib import Path

from more_itertools import flatten

from tellback.captions.media_items import MediaItem
from tellback.captions.media_sets import ClipOptions
from tellback.captions.public_sets import PublicSet
from tellback.captions.question_sets import HEADER, read_question_set
from tellback.tasks.documents import Doc
from tellback.tasks.options import user_path
from tellback.tasks.video.public_sets import (
    CLIP_COLUMNS,
    PUBLIC_SETS,
    TEMPCOMPASS,
    find_public_question_files,
    get_tempcompass_source,
    read_converted_rows,
)


class VideoOptions(ClipOptions):
    abstention: bool = False
    public_sets = tuple(PUBLIC_SETS.values())
    no_data_message = (
        "The video tasks need questions. Give the option `data` (--data): one of {names}, or your "
        "own file, which `tellback questions` can write from a folder of clips."
    )

    @classmethod
    def find_data_files(cls, folder: Path) -> list[Path]:
        """Returns a folder's question file, or else those of a downloaded public video set."""
        return super().find_data_files(folder) or find_public_question_files(folder)


@dataclass(frozen=True)
class ClipSet:
    items: list[MediaItem]
    layout: PublicSet | None  # the public set in whose layout the file is, if any

    def build_identity(self, item: MediaItem, question_id: str | None = None) -> Doc:
        """Returns a document's id fields. TempCompass's clips from one source are one cluster."""
        source = get_tempcompass_source(item.id) if self.layout is TEMPCOMPASS else item.id
        if source == item.id:
            return item.build_identity(question_id)
        return {"cluster": source, "caption_id": item.id} if question_id else {"cluster": source}

    @property
    def domains(self) -> dict[str, str]:
        """The label whose shares a sample keeps: each clip's length, or its first category."""
        domains = {}
        for item in self.items:
            if self.layout and item.first_row.has("duration"):
                domains[item.cluster] = item.first_row.label("duration", "")
            else:
                domains[item.cluster] = item.questions[0].category if item.questions else ""
        return domains


def is_video_set(data: str) -> bool:
    """Returns whether `data` names a public video set, or a file with a `video` column."""
    if VideoOptions.match_public_set(data):
        return True
    files = [file for file in VideoOptions.list_local_files(user_path(data)) if file.is_file()]
    return bool(files) and "video" in next(read_converted_rows(files[0], HEADER)[1]).fields


def load_clip_set(options: VideoOptions) -> ClipSet:
    """Returns the video clips with their questions, which are read only once."""
    return options.load_once("clips", lambda: _read_clip_set(options))


def _read_clip_set(options: VideoOptions) -> ClipSet:
    """Reads the question files into clips with their multiple-choice questions."""
    files = options.fetch_data_files()
    converted = (read_converted_rows(file, [CLIP_COLUMNS], options) for file in files)
    layouts, rows = zip(*converted, strict=True)

    def find_file(name: str) -> Path | None:
        """Returns the local video file of this name, or None for a public set."""
        return None if layouts[0] else options.find_file("videos", name)

    items = read_question_set(
        flatten(rows), ["video"], lambda _, r: r.label("video"), find_file
    ).items
    if faulty := [item for item in items if len(item.media) != 1]:
        raise faulty[0].first_row.error("'video' must name one clip. Fill it in.")
    return ClipSet(items, layouts[0])


def get_reference_caption(item: MediaItem) -> str:
    return item.first_row.text("reference", "").strip()
