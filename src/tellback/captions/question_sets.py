"""Images or clips with their questions, as benchmarks publish them and as people type them.

A row holds an item with a list of `questions`, or one question in flat columns.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import count, takewhile
from pathlib import Path
from string import ascii_lowercase

from tellback.captions.mcqa import Question
from tellback.captions.media_items import FindFile, Locate, MediaItem, group_rows
from tellback.captions.option_order import names_places
from tellback.utils.errors import InputError, excerpt
from tellback.utils.records import Row
from tellback.utils.records.columns import Required

HEADER: Required = [("question", "questions")]


@dataclass(frozen=True)
class QuestionSet:
    items: list[MediaItem]
    questions: list[Question]  # in the file's order, on which CaptionQA's shuffle depends


def read_set(
    rows: Iterable[Row], media_columns: Sequence[str], locate: Locate, find_file: FindFile
) -> QuestionSet:
    items, questions = dict[str, MediaItem](), list[Question]()
    for item, row_id, row in group_rows(rows, media_columns, locate, find_file, "questions"):
        items[item.id] = item
        for entry in question_rows(row):
            name = item.name_next_question(row_id)
            item.questions.append(read_question(entry, item.id, len(item.questions), name))
            questions.append(item.questions[-1])
    questions = with_letters_read(questions)
    for question in questions:
        items[question.item].questions[question.index] = question
    return QuestionSet(list(items.values()), questions)


def questions_file(folder: Path) -> Path | None:
    names = (f"questions.{suffix}" for suffix in ("jsonl", "json", "csv", "tsv", "xlsx"))
    return next((folder / name for name in names if (folder / name).is_file()), None)


_MOST_CHOICES = 25  # each needs a letter, and so does "cannot answer"
_LETTER = re.compile(r"(?:option )?\(?([a-z])(?:[.):]\s*(.*))?", re.IGNORECASE | re.DOTALL)
_PREFIXES = ("", "option_", "choice_", "option", "choice")


class _Nested(Row):
    """A question in CaptionQA's own schema, where even a blank choice keeps its place."""


def question_rows(row: Row) -> list[Row]:
    nested = enumerate(row.entries("questions"))
    if entries := [_Nested(f"{row.where}, question {index}", entry) for index, entry in nested]:
        return list(entries)
    advice = "Add the columns question and answer, and any choices."
    row.columns.require("question", "questions", advice=advice)
    is_empty_list = "questions" in row.fields and not row.has("question")
    return [] if is_empty_list else [row]


def question_text(row: Row) -> str:
    """With any hint before it, as VLMEvalKit asks it."""
    hint = row.text("hint", "").strip()
    return f"Hint: {hint}\n" * bool(hint) + row.filled_text("question")


def has_choices(row: Row) -> bool:
    firsts = ("choices", "options", "a0", *(f"{prefix}a" for prefix in _PREFIXES))
    return any(row.has(name) and row.fields[name] != "[]" for name in firsts)


def read_question(row: Row, item: str, index: int, name: str = "") -> Question:
    row.columns.require("answer", advice="Give the letter or the text of the right choice.")
    listed = row.columns.find("choices", "options")
    choices, answer = _from_a_list(row, listed) if listed else _from_columns(row)
    if len(choices) > _MOST_CHOICES:
        raise row.error(
            f"this question has {len(choices)} choices. Keep to 25, since each needs a letter."
        )
    text = row.filled_text("question") if listed else question_text(row)
    category = (
        row.label("type", "") if "a0" in row.fields else next(iter(row.texts("category")), "")
    )
    return Question(item, index, text, tuple(choices), answer, category.strip(), row.where, name)


def _from_a_list(row: Row, column: str) -> tuple[list[str], str]:
    choices, answer = row.texts(column), row.text("answer", "")
    if len(choices) == 1 and isinstance(row.fields[column], str):
        choices = [choice.strip() for choice in choices[0].split("|")]
    if isinstance(row, _Nested) or all(map(str.strip, choices)):
        return choices, answer
    if answer.strip() not in filter(None, map(str.strip, choices)):
        answer = _right_choice(row, choices, answer)  # by its place, before the blanks are dropped
    return _without_blanks(row, choices), answer


def _from_columns(row: Row) -> tuple[list[str], str]:
    present = (row.sheet.header if row.sheet else row.fields).__contains__
    if present("a0"):  # NExT-QA's, whose answer counts from 0
        cells = [row.text(c, "") for c in takewhile(present, (f"a{number}" for number in count()))]
        if (place := row.number("answer")) not in range(len(cells)):
            raise row.error(f"answer is {place:g}. Give a choice's index, 0 to {len(cells) - 1}.")
        answer = _filled(row, cells, int(place))
    else:
        prefix = next((prefix for prefix in _PREFIXES if present(f"{prefix}a")), None)
        if prefix is None:
            raise row.columns.build_error(
                "choices",
                problem="no choices",
                advice="Add the columns A, B, C…, or a list under 'choices'. For open questions, "
                "run the benchmark answers.",
            )
        columns = takewhile(present, (prefix + letter for letter in ascii_lowercase))
        cells = [row.text(column, "").strip() for column in columns]
        _refuse_stray_choices(row, prefix, len(cells))
        answer = row.text("answer", "")
        is_vlmevalkit = row.has("index") and row.sheet and row.sheet.delimiter == "\t"
        if is_vlmevalkit and re.fullmatch("[A-Z]", answer):
            answer += "."  # it always answers by letter, even among choices such as "A"
        answer = _right_choice(row, cells, answer)
    return _without_blanks(row, cells), answer


def _without_blanks(row: Row, cells: Sequence[str]) -> list[str]:
    choices = [cell for cell in cells if cell.strip()]
    if choices != list(cells[: len(choices)]) and names_places(cells):
        raise row.error(
            "a choice names others by their places, which a blank choice would shift. Close the "
            "gap, and correct the letters."
        )
    return choices


def _refuse_stray_choices(row: Row, prefix: str, found: int) -> None:
    """A misspelt or skipped header would drop a choice unseen."""
    following = ascii_lowercase[found : found + 2]
    for name in filter(row.has, row.fields):
        if following and re.fullmatch(rf"(?:[a-z]+_)?[{following}]\W?", name):
            raise row.error(
                f"the column '{name}' looks like a choice, but the column "
                f"'{prefix}{following[0]}' is missing. Name the choices' columns A, B, C… in order."
            )


def _right_choice(row: Row, cells: Sequence[str], answer: str) -> str:
    """The answer as a choice's text. One that is no letter and no choice is left as it is."""
    if not answer.strip():
        raise row.error("its answer is blank. Give the letter of the right choice.")
    if (place := _place_of_letter(cells, answer, row.where)) is not None:
        return _filled(row, cells, place)
    alike = {cell for cell in cells if cell.strip().casefold() == answer.strip().casefold()}
    return alike.pop() if len(alike) == 1 else answer


def _filled(row: Row, cells: Sequence[str], place: int) -> str:
    if not cells[place].strip():
        raise row.error(
            "its answer names a choice that is blank. Fill it in, or correct the answer."
        )
    return cells[place]


def _place_of_letter(choices: Sequence[str], answer: str, where: str) -> int | None:
    """For `B`, `(b)` or `B. its text`."""
    named, texts = _LETTER.fullmatch(answer.strip()), [choice.strip() for choice in choices]
    place = ascii_lowercase.find(named[1].lower()) if named else -1
    if not named or not 0 <= place < len(texts) or named[2] not in (None, "", texts[place]):
        return None
    if answer.strip() in texts and answer.strip() != texts[place]:
        both = f"{named[1].upper()}. {texts[place]}"
        raise InputError(
            f"{where}: the answer {excerpt(answer)} is ambiguous, since it is one choice's letter "
            f"and another's text. Write the letter and the text, as in {excerpt(both)}."
        )
    return place


def with_letters_read(questions: list[Question]) -> list[Question]:
    """In a list of choices, letters count only if the set mostly answers by letter. CaptionQA's
    authors leave out a question whose answer is no choice's text, and the shuffle depends on it."""
    unknown = [
        q for q in questions if q.answer_index is None and _LETTER.fullmatch(q.answer.strip())
    ]
    if 2 * len(unknown) < len(questions):
        return questions
    places = [_place_of_letter(q.choices, q.answer, q.where) for q in questions]
    return [
        question if place is None else replace(question, answer=question.choices[place])
        for question, place in zip(questions, places, strict=True)
    ]
