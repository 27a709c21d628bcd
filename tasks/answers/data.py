"""Sets of open questions: the user's own, VLMEvalKit's, and VDC's files as they come."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from more_itertools import flatten
from pydantic import Field

from tellback.captions.media_sets import MediaOptions, MediaSet
from tellback.captions.public_sets import PublicSet
from tellback.captions.question_sets import HEADER, has_choices, question_rows, question_text
from tellback.utils.errors import InputError, unknown
from tellback.utils.records import DataFile, Row

# What each kind of VDC's questions wants a caption to describe.
KINDS = {
    "detailed": "Describe the video in detail.",
    "short": "Describe the video in one sentence.",
    "background": "Describe the background of the video in detail: the place, the things in it, "
    "the light, the weather and the time.",
    "camera": "Describe the camera work of the video in detail: its shots, angles, movements and "
    "transitions.",
    "main_object": "Describe the main subject of the video in detail: how it looks, what it does "
    "and how it moves.",
}
VDC = PublicSet(
    *("vdc", "VDC", "wchai/lmms_VDC_test"),
    licence="Apache-2.0 for the questions; the clips stay under their owners' terms",
    github="rese1f/aurora/2bf68d5779ddd98e44ce5bc66c17a6d1525ce204/post_eval",
    blob_ids={
        "detailed.jsonl": "e615197aad7cfb1dfb95e5f8901189becf82e4c2",
        "short.jsonl": "452f7387a4cbb8ed92393405275d3894af97e930",
        "background.jsonl": "5cfe290ccb114773b89c922787d4d3e18bb5547d",
        "camera.jsonl": "9833a8f49cadd7485c8aaf183e93a9242f4ba30e",
        "main_object.jsonl": "56e975f4aa56a686c1275daa1aa090ce28ff4e38",
    },
)


class AnswersOptions(MediaOptions):
    split: str | None = None
    grading: Literal["rule", "anls", "reader", "rule_then_reader"] | None = None
    tolerance: float | None = Field(None, ge=0, lt=1)
    public_sets = (VDC,)
    needs = (
        "The benchmark answers needs questions. Give the option `data` (--data): {names}, or your "
        "own file with the columns image (or video), question and answer."
    )

    @classmethod
    def files_in(cls, folder: Path) -> list[Path]:
        places = (folder, folder / "post_eval")
        copies = ([p for name in VDC.blob_ids if (p := at / name).is_file()] for at in places)
        return super().files_in(folder) or next(filter(None, copies), [])


@dataclass(frozen=True, slots=True)
class OpenQuestion:
    item: str  # the id of the caption that it is about
    id: str
    text: str
    accepted: tuple[str, ...]
    category: str


@dataclass(frozen=True)
class OpenSet:
    media: MediaSet
    questions: list[OpenQuestion]
    with_choices: list[str]  # the ids of the multiple-choice questions, which are left out


def load(options: AnswersOptions) -> OpenSet:
    return options.once("questions", lambda: _read(options))


def _read(options: AnswersOptions) -> OpenSet:
    files, media = [DataFile(path, options=options) for path in options.files()], MediaSet()
    split = None if options.split == "all" else options.split
    if _is_of_vdc(files[0]):
        media.public, by_kind = VDC, _by_kind(files, split)
        rows = flatten(_of_vdc(by_kind[kind], kind, is_alone=len(by_kind) == 1) for kind in by_kind)
    elif split:
        raise InputError(f"{options.data}: has no splits. Only VDC does, so leave out --split.")
    else:
        rows = files[0].rows(HEADER)
    loaded = OpenSet(media, [], [])
    for item, row_id, row in media.read(rows, "questions", options):
        for entry in question_rows(row):
            name = item.name_next_question(row.label("stem") if media.public else row_id)
            if media.public:  # three of its questions are blank, and its authors ask those too
                asked = entry.text("question"), (entry.text("answer"),), row.label("kind")
                loaded.questions.append(OpenQuestion(item.id, name, *asked))
            elif has_choices(entry):
                loaded.with_choices.append(name)
            else:
                loaded.questions.append(question := open_question(entry, item.id, name))
                media.domains.setdefault(item.id, question.category)
    if not loaded.questions:
        raise InputError(
            f"{options.data}: has no open question. Run multiple-choice questions with the "
            f"benchmark {'video' if media.is_of_clips else 'captionqa'}."
        )
    asked_about = {question.item for question in loaded.questions}
    media.items = {name: item for name, item in media.items.items() if name in asked_about}
    return loaded


def open_question(row: Row, item: str, name: str) -> OpenQuestion:
    advice = "Give the right answer, or a list of accepted ones."
    column = row.find_filled("answer") or row.columns.require("answers", "answer", advice=advice)
    if isinstance(truth := row.fields[column], bool):
        accepted = ["yes" if truth else "no"]
    elif isinstance(truth, str) and not truth.strip().startswith(("['", '["')):
        accepted = [truth]  # such as the interval [0, 5]
    else:
        accepted = row.texts(column)
    if not (accepted := [text.strip() for text in accepted if text.strip()]):
        raise row.error("its answer is blank. Fill it in.")
    category = next(iter(row.texts("category")), "").strip() or "none"
    return OpenQuestion(item, name, question_text(row), tuple(dict.fromkeys(accepted)), category)


def _is_of_vdc(file: DataFile) -> bool:
    """Each of its lines has just one field, which is named after a clip."""
    with suppress(StopIteration):
        _, first = next(file.json_values()) if file.format == "json" else (0, None)
        if isinstance(first, dict) and len(first) == 1 and "questions" not in first:
            return isinstance(next(iter(first.values())), list)
    return False


def _by_kind(files: Sequence[DataFile], split: str | None) -> dict[str, DataFile]:
    found = {file.path.stem: file for file in files}
    if not found.keys() <= KINDS.keys():
        if split not in KINDS:
            raise InputError(
                f"{files[0].path}: its name does not say which kind of VDC's questions it holds. "
                f"Add --split with one of {', '.join(KINDS)}."
            )
        return {split: files[0]}
    if split not in (None, *found):
        raise unknown("split", str(split), [*found, "all"])
    return {kind: file for kind, file in found.items() if split in (None, kind)}


def _of_vdc(file: DataFile, kind: str, *, is_alone: bool) -> Iterator[Row]:
    """Each kind has a caption of its own. A clip may have several lines."""
    clips: dict[str, Row] = {}
    for line, value in file.json_values():
        Row(where := f"{file.path}, line {line}", value)
        for clip, listed in value.items():
            stem = f"{clip}/{kind}"
            fields = {"id": clip if is_alone else stem, "video": clip, "stem": stem, "kind": kind}
            fields |= {"describe": KINDS[kind]}
            row = clips.setdefault(clip, Row(where, fields | {"questions": []}))
            row.fields["questions"] += Row(where, {"questions": listed}).entries("questions")
    return iter(clips.values())
