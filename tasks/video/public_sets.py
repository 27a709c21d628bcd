"""The public video sets: where each is, and how its rows are converted to tellback's layout."""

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
    name="tempcompass",
    title="TempCompass",
    repository="lmms-eval/TempCompass",
    questions="multi-choice/test-*.parquet",
    licence="CC BY-NC 4.0, for academic research only",
)
NEXTQA = PublicSet(
    name="nextqa",
    title="NExT-QA",
    repository="lmms-eval/NExTQA",
    questions="MC/test-*.parquet",
    licence="MIT for the questions; the clips are VidOR's, and stay under their owners' terms",
)
VIDEOMME = PublicSet(
    name="videomme",
    title="Video-MME",
    repository="lmms-eval/Video-MME",
    questions="videomme/test-*.parquet",
    licence="for academic research only; the clips are their owners', and may not be passed on",
)
PUBLIC_SETS = {public.name: public for public in (TEMPCOMPASS, NEXTQA, VIDEOMME)}


def find_public_question_files(folder: Path) -> list[Path]:
    """Finds the question files in a download from the hub, or in a clone of the repository."""
    patterns = [public.questions for public in PUBLIC_SETS.values()]
    patterns.append("questions/multi-choice.json")
    matches = (sorted(folder.glob(pattern)) for pattern in patterns)
    return next(filter(None, matches), [])


def read_converted_rows(
    path: Path, header: Required, options: object = None
) -> tuple[PublicSet | None, Iterator[Row]]:
    """Returns the public set in whose layout the file is, if any, and the rows in our layout."""
    file = DataFile(path, {"videoID": "video"}, options)  # Video-MME's video_id is only a number
    first = next(iter((file.mapping or {}).values()), None)
    aspects = first if isinstance(first, dict) else {}
    if aspects and all(isinstance(questions, list) for questions in aspects.values()):
        return TEMPCOMPASS, map(_convert_tempcompass_row, _flatten_tempcompass_json(file))
    rows = peekable(file.rows(header))
    columns = rows.peek().fields.keys()
    if {"video_id", "dim"} <= columns:
        return TEMPCOMPASS, map(_convert_tempcompass_row, rows)
    if {"task_type", "duration", "options", "question_id"} <= columns:
        return VIDEOMME, map(_convert_videomme_row, rows)
    return None, rows


def _flatten_tempcompass_json(file: DataFile) -> Iterator[Row]:
    """Yields a row for each question of TempCompass's JSON, which nests them by clip and aspect."""
    for clip, aspects in (file.mapping or {}).items():
        where = f"{file.path}, clip {clip}"
        Row(where, aspects)  # raises unless the clip's entry is an object
        for aspect, questions in aspects.items():
            for number, entry in enumerate(Row(where, {"all": questions}).entries("all"), 1):
                row = Row(f"{where}, {aspect} question {number}", entry)
                yield Row(row.where, row.fields | {"video_id": clip, "dim": aspect})


def _convert_tempcompass_row(row: Row) -> Row:
    """Turns a row of TempCompass into one of a question set, with its clip and parsed options."""
    text, *lines = _OPTION_LINE.split(row.require_text("question"))
    if len(lines) < 2:
        raise row.error(
            "this question has no options A., B.… on lines of their own. Of TempCompass, give the "
            "file multi-choice.json, or --data tempcompass."
        )
    return _build_question_row(row, row.label("video_id"), text, lines, category=row.label("dim"))


def _convert_videomme_row(row: Row) -> Row:
    """Turns a row of Video-MME into one of a question set, with its clip, options and labels."""
    labels = {name: row.label(name, "") for name in ("duration", "domain")}
    clip = row.label("video", "") or row.label("video_id")
    text, lines = row.require_text("question"), row.texts("options")
    return _build_question_row(row, clip, text, lines, category=row.label("task_type"), **labels)


def _build_question_row(row: Row, clip: str, text: str, lines: Sequence[str], **labels: str) -> Row:
    """Builds a row in our layout from lines such as "A. text" and an answer with such a letter."""
    options = dict(zip(ascii_uppercase, map(str.strip, lines), strict=False))
    for letter, line in options.items():
        if not line.startswith(f"{letter}."):
            raise row.error(f"the option {excerpt(line)} should start with '{letter}.'.")
    letter, _, words = row.require_text("answer").strip().partition(".")
    if letter not in options or words.strip() not in ("", options[letter][2:].strip()):
        raise row.error(f"the answer {excerpt(row.text('answer'))} is none of its options.")
    choices = {letter: line[2:].strip() for letter, line in options.items()}
    question = {"question": text.strip(), "choices": [*choices.values()], "answer": choices[letter]}
    return Row(row.where, {"id": clip, "video": clip, **question, **labels})


def get_tempcompass_source(clip: str) -> str:
    """Returns the number of the clip that TempCompass reversed or joined to make this one."""
    return clip.partition("_")[0]


def is_nextqa(items: Sequence[MediaItem]) -> bool:
    """Returns whether the items have NExT-QA's columns and question types."""
    types = {question.category for item in items for question in item.questions}
    return {"a4", "type", "qid"} <= items[0].first_row.fields.keys() and types <= {*NEXTQA_ASPECTS}


def get_public_set(docs: Sequence[Doc]) -> PublicSet | None:
    """Returns the public video benchmark that the documents come from, or None."""
    return PUBLIC_SETS.get(docs[0].get("tellback", {}).get("set"))
