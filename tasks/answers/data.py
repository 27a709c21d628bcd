"""Sets of open questions: the user's own, VLMEvalKit's, and VDC's files as they come."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from more_itertools import flatten

from tellback.captions.media_sets import MediaOptions, MediaSet
from tellback.captions.open_questions import GradingOptions, OpenQuestion, read_open_question
from tellback.captions.public_sets import PublicSet
from tellback.captions.question_sets import (
    HEADER,
    has_choices,
    list_question_rows,
)
from tellback.utils.errors import InputError, unknown_name_error
from tellback.utils.records import DataFile, Row

# What each kind of VDC's questions wants a caption to describe.
VDC_PROMPTS = {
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
    name="vdc",
    title="VDC",
    repository="wchai/lmms_VDC_test",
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


class AnswersOptions(MediaOptions, GradingOptions):
    split: str | None = None
    public_sets = (VDC,)
    no_data_message = (
        "The benchmark answers needs questions. Give the option `data` (--data): {names}, or your "
        "own file with the columns image (or video), question and answer."
    )

    @classmethod
    def find_data_files(cls, folder: Path) -> list[Path]:
        """Returns a folder's question file, or else its copies of the VDC benchmark's files."""
        places = (folder, folder / "post_eval")
        copies = ([p for name in VDC.blob_ids if (p := at / name).is_file()] for at in places)
        return super().find_data_files(folder) or next(filter(None, copies), [])


@dataclass(frozen=True)
class OpenSet:
    media: MediaSet
    questions: list[OpenQuestion]
    with_choices: list[str]  # the ids of the multiple-choice questions, which are left out


def load_open_set(options: AnswersOptions) -> OpenSet:
    """Returns the open-ended questions and their media, which are read only once."""
    return options.load_once("questions", lambda: _read_open_set(options))


def _read_open_set(options: AnswersOptions) -> OpenSet:
    """Reads open-ended questions from VDC or a user's file, skipping multiple-choice ones."""
    files = [DataFile(path, options=options) for path in options.fetch_data_files()]
    media = MediaSet()
    split = None if options.split == "all" else options.split
    if _is_vdc_file(files[0]):
        media.public, vdc_files = VDC, _select_vdc_files(files, split)
        is_only_kind = len(vdc_files) == 1
        rows = flatten(_read_vdc_rows(file, kind, is_only_kind) for kind, file in vdc_files.items())
    elif split:
        raise InputError(f"{options.data}: has no splits. Only VDC does, so leave out --split.")
    else:
        rows = files[0].rows(HEADER)
    loaded = OpenSet(media, [], [])
    for item, row_id, row in media.add_rows(rows, "questions", options):
        for entry in list_question_rows(row):
            name = item.allocate_question_id(row.label("stem") if media.public else row_id)
            if media.public:  # three of its questions are blank, and its authors ask those too
                text, accepted = entry.text("question"), (entry.text("answer"),)
                question = OpenQuestion(item.id, name, text, accepted, row.label("kind"))
                loaded.questions.append(question)
            elif has_choices(entry):
                loaded.with_choices.append(name)
            else:
                question = read_open_question(entry, item.id, name)
                loaded.questions.append(question)
                media.domains.setdefault(item.id, question.category)
    if not loaded.questions:
        raise InputError(
            f"{options.data}: has no open question. Run multiple-choice questions with the "
            f"benchmark {'video' if media.is_of_clips else 'captionqa'}."
        )
    asked_about = {question.item for question in loaded.questions}
    media.items = {name: item for name, item in media.items.items() if name in asked_about}
    return loaded


def _is_vdc_file(file: DataFile) -> bool:
    """Returns whether the first line has just one field, a clip's list of questions, as in VDC."""
    with suppress(StopIteration):
        _, first = next(file.read_json_values()) if file.format == "json" else (0, None)
        if isinstance(first, dict) and len(first) == 1 and "questions" not in first:
            return isinstance(next(iter(first.values())), list)
    return False


def _select_vdc_files(files: Sequence[DataFile], split: str | None) -> dict[str, DataFile]:
    """Returns the files of the chosen split, by the kind of question that each holds."""
    by_kind = {file.path.stem: file for file in files}
    if not by_kind.keys() <= VDC_PROMPTS.keys():
        if split not in VDC_PROMPTS:
            raise InputError(
                f"{files[0].path}: its name does not say which kind of VDC's questions it holds. "
                f"Add --split with one of {', '.join(VDC_PROMPTS)}."
            )
        return {split: files[0]}
    if split not in (None, *by_kind):
        raise unknown_name_error("split", str(split), [*by_kind, "all"])
    return {kind: file for kind, file in by_kind.items() if split in (None, kind)}


def _read_vdc_rows(file: DataFile, kind: str, is_only_kind: bool) -> Iterator[Row]:
    """Converts one of VDC's files to a row for each clip. Each kind has a caption of its own."""
    clips: dict[str, Row] = {}
    for line, value in file.read_json_values():
        where = f"{file.path}, line {line}"
        Row(where, value)  # raises unless the line is an object
        for clip, questions in value.items():
            stem = f"{clip}/{kind}"
            fields = {"id": clip if is_only_kind else stem, "video": clip}
            fields |= {"stem": stem, "kind": kind, "describe": VDC_PROMPTS[kind]}
            row = clips.setdefault(clip, Row(where, fields | {"questions": []}))
            row.fields["questions"] += Row(where, {"questions": questions}).entries("questions")
    return iter(clips.values())
