"""Clips and their questions: tellback's JSON Lines, or NExT-QA's CSV with a folder of clips."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import count, takewhile
from pathlib import Path

from more_itertools import map_reduce

from tellback.tasks.captions import CaptionOptions
from tellback.tasks.mcqa import Question, read_questions
from tellback.tasks.options import FrameOptions, PathOption, user_path
from tellback.utils.errors import InputError, first_few
from tellback.utils.media import resolve_path
from tellback.utils.records import Row, by_id, read_rows
from tellback.utils.video import VIDEO_SUFFIXES


class VideoOptions(CaptionOptions, FrameOptions):
    videos: PathOption = None
    abstention: bool = False


@dataclass(frozen=True)
class Item:
    id: str
    video: str  # a path, or NExT-QA's bare name
    row: Row
    questions: list[Question] = field(default_factory=list)
    reference: str = ""

    @property
    def labels(self) -> str:
        """Who wrote its questions, where the row says."""
        return str(self.row.fields.get("labels") or "")


def data_file(options: VideoOptions) -> Path:
    if options.data is None:
        raise InputError(
            "The video tasks have no public set. Give questions as the option `data` (--data); "
            "`tellback questions` writes them from a folder of clips."
        )
    path = user_path(options.data)
    return path / "questions.jsonl" if path.is_dir() else path


def load(options: VideoOptions) -> list[Item]:
    return options.once("clips", lambda: _items(list(read_rows(data_file(options), ["video"]))))


def _items(rows: list[Row]) -> list[Item]:
    if "a0" in rows[0].fields:
        return _next_qa(rows)
    return [
        Item(
            name,
            row.text("video"),
            row,
            list(read_questions(row, name)),
            row.text("reference", "").strip(),
        )
        for name, row in by_id(rows).items()
    ]


def _next_qa(rows: Iterable[Row]) -> list[Item]:
    return [
        Item(name, name, own[0], [_next_qa_question(row, name, i) for i, row in enumerate(own)])
        for name, own in map_reduce(rows, lambda row: row.label("video")).items()
    ]


def _next_qa_question(row: Row, item: str, index: int) -> Question:
    columns = takewhile(row.fields.__contains__, (f"a{number}" for number in count()))
    choices = tuple(row.text(column) for column in columns)
    answer = row.number("answer")
    if answer not in range(len(choices)) or len(choices) > 25:
        raise row.error(f"answer is {answer:g}. Give a choice's index, 0 to {len(choices) - 1}.")
    category = row.label("type", "")
    return Question(
        item, index, row.filled_text("question"), choices, choices[int(answer)], category
    )


def clip_paths(options: VideoOptions, items: Iterable[Item]) -> dict[str, str]:
    """A bare name is looked for below the folder, with any video suffix."""
    folder = user_path(options.videos) if options.videos else data_file(options).parent
    by_stem: dict[str, list[Path]] | None = None
    paths = {}
    for item in items:
        path = resolve_path(item.video, folder)
        if not path.is_file() and not path.suffix:
            if by_stem is None:
                clips = (p for p in sorted(folder.rglob("*")) if p.suffix.lower() in VIDEO_SUFFIXES)
                by_stem = map_reduce(clips, lambda clip: clip.stem)
            if len(found := by_stem.get(path.name, [path])) > 1:
                raise item.row.error(f"several clips have this name: {first_few(found)}. Keep one.")
            path = found[0].absolute()
        paths[item.id] = str(path)
    return paths
