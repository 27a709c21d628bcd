"""The public sets: where each is, and its rows in the shape of ours."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from string import ascii_uppercase

from more_itertools import peekable

from tellback.captions.media_items import MediaItem
from tellback.captions.public_sets import PublicSet
from tellback.tasks.documents import Doc
from tellback.utils.errors import excerpt
from tellback.utils.records import DataFile, Row
from tellback.utils.records.columns import Required

CLIP_COLUMNS = ("video", "video_id")
NEXTQA_ASPECTS = {
    **dict.fromkeys(("CW", "CH"), "causal"),
    **dict.fromkeys(("TN", "TC", "TP"), "temporal"),
    **dict.fromkeys(("DB", "DC", "DL", "DO"), "descriptive"),
}
_OPTION_LINE = re.compile(r"\n *(?=[A-Z]\.)")

TEMPCOMPASS = PublicSet(
    *("tempcompass", "TempCompass", "lmms-eval/TempCompass"),
    questions="multi-choice/test-*.parquet",
    licence="CC BY-NC 4.0, for academic research only",
)
NEXTQA = PublicSet(
    *("nextqa", "NExT-QA", "lmms-eval/NExTQA"),
    questions="MC/test-*.parquet",
    licence="MIT for the questions; the clips are VidOR's, and stay under their owners' terms",
)
VIDEOMME = PublicSet(
    *("videomme", "Video-MME", "lmms-eval/Video-MME"),
    questions="videomme/test-*.parquet",
    licence="for academic research only; the clips are their owners', and may not be passed on",
)
PUBLIC_SETS = {public.name: public for public in (TEMPCOMPASS, NEXTQA, VIDEOMME)}


def questions_in_a_copy(folder: Path) -> list[Path]:
    """Finds the question files in a download from the hub, or in a clone of the repository."""
    patterns = [public.questions for public in PUBLIC_SETS.values()]
    found = (sorted(folder.glob(pattern)) for pattern in [*patterns, "questions/multi-choice.json"])
    return next(filter(None, found), [])


def rows_of(
    path: Path, header: Required, options: object = None
) -> tuple[PublicSet | None, Iterator[Row]]:
    """The set whose own layout the file has, if that is not ours, and the rows in our layout."""
    file = DataFile(path, {"videoID": "video"}, options)  # Video-MME's video_id is only a number
    first = next(iter((file.mapping or {}).values()), None)
    if (
        isinstance(first, dict)
        and first
        and all(isinstance(value, list) for value in first.values())
    ):
        return TEMPCOMPASS, map(_of_tempcompass, _by_clip_and_aspect(file))
    rows = peekable(file.rows(header))
    columns = rows.peek().fields.keys()
    if {"video_id", "dim"} <= columns:
        return TEMPCOMPASS, map(_of_tempcompass, rows)
    if {"task_type", "duration", "options", "question_id"} <= columns:
        return VIDEOMME, map(_of_videomme, rows)
    return None, rows


def _by_clip_and_aspect(file: DataFile) -> Iterator[Row]:
    for clip, aspects in (file.mapping or {}).items():
        Row(where := f"{file.path}, clip {clip}", aspects)
        for aspect, questions in aspects.items():
            for number, entry in enumerate(Row(where, {"all": questions}).entries("all"), 1):
                row = Row(f"{where}, {aspect} question {number}", entry)
                yield Row(row.where, row.fields | {"video_id": clip, "dim": aspect})


def _of_tempcompass(row: Row) -> Row:
    text, *lines = _OPTION_LINE.split(row.filled_text("question"))
    if len(lines) < 2:
        raise row.error(
            "this question has no options A., B.… on lines of their own. Of TempCompass, give the "
            "file multi-choice.json, or --data tempcompass."
        )
    return _question(row, row.label("video_id"), text, lines, category=row.label("dim"))


def _of_videomme(row: Row) -> Row:
    labels = {name: row.label(name, "") for name in ("duration", "domain")}
    clip = row.label("video", "") or row.label("video_id")
    text, lines = row.filled_text("question"), row.texts("options")
    return _question(row, clip, text, lines, category=row.label("task_type"), **labels)


def _question(row: Row, clip: str, text: str, lines: Sequence[str], **labels: str) -> Row:
    """Both sets write each option after its letter, and the answer starts with that letter."""
    options = dict(zip(ascii_uppercase, map(str.strip, lines), strict=False))
    for letter, line in options.items():
        if not line.startswith(f"{letter}."):
            raise row.error(f"the option {excerpt(line)} should start with '{letter}.'.")
    letter, _, words = row.filled_text("answer").strip().partition(".")
    if letter not in options or words.strip() not in ("", options[letter][2:].strip()):
        raise row.error(f"the answer {excerpt(row.text('answer'))} is none of its options.")
    choices = {letter: line[2:].strip() for letter, line in options.items()}
    asked = {"question": text.strip(), "choices": [*choices.values()], "answer": choices[letter]}
    return Row(row.where, {"id": clip, "video": clip, **asked, **labels})


def source_of(clip: str) -> str:
    """TempCompass reverses and joins clips. Those that start with one number come from one."""
    return clip.partition("_")[0]


def is_nextqa(items: Sequence[MediaItem]) -> bool:
    """Its files are read as any other sheet is, so it is known by its columns and its types."""
    types = {question.category for item in items for question in item.questions}
    return {"a4", "type", "qid"} <= items[0].first_row.fields.keys() and types <= {*NEXTQA_ASPECTS}


def set_of(docs: Sequence[Doc]) -> PublicSet | None:
    return PUBLIC_SETS.get(docs[0].get("tellback", {}).get("set"))
