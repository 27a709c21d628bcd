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
from tellback.captions.option_order import refers_by_label
from tellback.utils.errors import InputError, excerpt
from tellback.utils.records import Row
from tellback.utils.records.columns import Required

HEADER: Required = [("question", "questions")]


@dataclass(frozen=True)
class QuestionSet:
    items: list[MediaItem]
    questions: list[Question]  # in the file's order, on which CaptionQA's shuffle depends


def read_question_set(
    rows: Iterable[Row], media_columns: Sequence[str], locate: Locate, find_file: FindFile
) -> QuestionSet:
    """Parses data rows into multiple-choice questions, grouped by their image or clip."""
    items, questions = dict[str, MediaItem](), list[Question]()
    for item, row_id, row in group_rows(rows, media_columns, locate, find_file, "questions"):
        items[item.id] = item
        for entry in list_question_rows(row):
            name = item.allocate_question_id(row_id)
            item.questions.append(read_question(entry, item.id, len(item.questions), name))
            questions.append(item.questions[-1])
    questions = resolve_answer_letters(questions)
    for question in questions:
        items[question.item].questions[question.index] = question
    return QuestionSet(list(items.values()), questions)


def find_questions_file(folder: Path) -> Path | None:
    """Returns the folder's questions.jsonl (or .json, .csv, .tsv, .xlsx), or None."""
    names = (f"questions.{suffix}" for suffix in ("jsonl", "json", "csv", "tsv", "xlsx"))
    return next((folder / name for name in names if (folder / name).is_file()), None)


_MAX_CHOICES = 25  # each needs a letter, and so does "cannot answer"
_LETTER = re.compile(r"(?:option )?\(?([a-z])(?:[.):]\s*(.*))?", re.IGNORECASE | re.DOTALL)
_PREFIXES = ("", "option_", "choice_", "option", "choice")


class _NestedQuestion(Row):
    """A question in CaptionQA's own schema, where even a blank choice keeps its place."""


def list_question_rows(row: Row) -> list[Row]:
    """Returns a row for each question: those in the list `questions`, or else the row itself."""
    if nested := list(enumerate(row.entries("questions"))):
        return [
            _NestedQuestion(f"{row.where}, question {at}", entry, options=row.options)
            for at, entry in nested
        ]

    advice = "Add the columns question and answer, and any choices."
    row.columns.require("question", "questions", advice=advice)
    is_empty_list = "questions" in row.fields and not row.has("question")
    return [] if is_empty_list else [row]


def read_question_text(row: Row) -> str:
    """Returns the question with any hint before it, as VLMEvalKit asks it."""
    hint = row.text("hint", "").strip()
    question = row.require_text("question")
    return f"Hint: {hint}\n{question}" if hint else question


def has_choices(row: Row) -> bool:
    """Returns whether a data row has multiple-choice options, in a list or in columns."""
    columns = ("choices", "options", "a0", *(f"{prefix}a" for prefix in _PREFIXES))
    return any(row.has(name) and row.fields[name] != "[]" for name in columns)


def read_question(row: Row, item: str, index: int, name: str = "") -> Question:
    """Reads one multiple-choice question, whose choices are in a list or in columns."""
    row.columns.require("answer", advice="Give the letter or the text of the right choice.")
    list_column = row.columns.find("choices", "options")
    if list_column:
        choices, answer = _read_listed_choices(row, list_column)
    else:
        choices, answer = _read_choice_columns(row)
    if len(choices) > _MAX_CHOICES:
        raise row.error(
            f"this question has {len(choices)} choices. Keep to 25, since each needs a letter."
        )
    text = row.require_text("question") if list_column else read_question_text(row)
    category = (
        row.label("type", "") if "a0" in row.fields else next(iter(row.texts("category")), "")
    )
    return Question(item, index, text, tuple(choices), answer, category.strip(), row.where, name)


def _read_listed_choices(row: Row, column: str) -> tuple[list[str], str]:
    """Returns the choices and the answer of a row that lists its choices in one cell."""
    choices, answer = row.texts(column), row.text("answer", "")
    if len(choices) == 1 and isinstance(row.fields[column], str):
        choices = [choice.strip() for choice in choices[0].split("|")]
    if isinstance(row, _NestedQuestion) or all(map(str.strip, choices)):
        return choices, answer
    if answer.strip() not in filter(None, map(str.strip, choices)):
        answer = _resolve_answer(row, choices, answer)  # before the blanks shift the letters
    return _drop_blank_choices(row, choices), answer


def _read_choice_columns(row: Row) -> tuple[list[str], str]:
    """Returns the choices and the answer of a row that has a column for each choice."""
    has_column = (row.sheet.header if row.sheet else row.fields).__contains__
    if has_column("a0"):  # NExT-QA's, whose answer counts from 0
        columns = takewhile(has_column, (f"a{number}" for number in count()))
        cells = [row.text(column, "") for column in columns]
        if (index := row.number("answer")) not in range(len(cells)):
            raise row.error(f"answer is {index:g}. Give a choice's index, 0 to {len(cells) - 1}.")
        answer = _require_choice(row, cells, int(index))
    else:
        prefix = next((prefix for prefix in _PREFIXES if has_column(f"{prefix}a")), None)
        if prefix is None:
            raise row.columns.build_error(
                "choices",
                problem="no choices",
                advice="Add the columns A, B, C…, or a list under 'choices'. For open questions, "
                "run the benchmark answers.",
            )
        columns = takewhile(has_column, (prefix + letter for letter in ascii_lowercase))
        cells = [row.text(column, "").strip() for column in columns]
        _check_stray_choices(row, prefix, len(cells))
        answer = row.text("answer", "")
        is_vlmevalkit = row.has("index") and row.sheet and row.sheet.delimiter == "\t"
        if is_vlmevalkit and re.fullmatch("[A-Z]", answer):
            answer += "."  # it always answers by letter, even among choices such as "A"
        answer = _resolve_answer(row, cells, answer)
    return _drop_blank_choices(row, cells), answer


def _drop_blank_choices(row: Row, cells: Sequence[str]) -> list[str]:
    """Returns the non-blank choices. Raises if that would shift one that another refers to."""
    choices = [cell for cell in cells if cell.strip()]
    if choices != list(cells[: len(choices)]) and refers_by_label(cells):
        raise row.error(
            "a choice names others by their places, which a blank choice would shift. Close the "
            "gap, and correct the letters."
        )
    return choices


def _check_stray_choices(row: Row, prefix: str, choice_count: int) -> None:
    """Raises if a column looks like a further choice, which a misspelt header would drop."""
    following = ascii_lowercase[choice_count : choice_count + 2]
    for name in filter(row.has, row.fields):
        if following and re.fullmatch(rf"(?:[a-z]+_)?[{following}]\W?", name):
            raise row.error(
                f"the column '{name}' looks like a choice, but the column "
                f"'{prefix}{following[0]}' is missing. Name the choices' columns A, B, C… in order."
            )


def _resolve_answer(row: Row, cells: Sequence[str], answer: str) -> str:
    """Returns the text of the choice that the answer names, or else the answer unchanged."""
    if not answer.strip():
        raise row.error("its answer is blank. Give the letter of the right choice.")
    if (index := _parse_answer_letter(cells, answer, row.where)) is not None:
        return _require_choice(row, cells, index)
    matches = {cell for cell in cells if cell.strip().casefold() == answer.strip().casefold()}
    return matches.pop() if len(matches) == 1 else answer


def _require_choice(row: Row, cells: Sequence[str], index: int) -> str:
    """Returns the text of the choice at the answer's index, and raises if it is blank."""
    if not cells[index].strip():
        raise row.error(
            "its answer names a choice that is blank. Fill it in, or correct the answer."
        )
    return cells[index]


def _parse_answer_letter(choices: Sequence[str], answer: str, where: str) -> int | None:
    """Returns the index that an answer such as `B`, `(b)` or `B. its text` names, if any."""
    match, texts = _LETTER.fullmatch(answer.strip()), [choice.strip() for choice in choices]
    index = ascii_lowercase.find(match[1].lower()) if match else -1
    if not match or not 0 <= index < len(texts) or match[2] not in (None, "", texts[index]):
        return None
    if answer.strip() in texts and answer.strip() != texts[index]:
        both = f"{match[1].upper()}. {texts[index]}"
        raise InputError(
            f"{where}: the answer {excerpt(answer)} is ambiguous, since it is one choice's letter "
            f"and another's text. Write the letter and the text, as in {excerpt(both)}."
        )
    return index


def resolve_answer_letters(questions: list[Question]) -> list[Question]:
    """Replaces each answer's letter with its choice's text, if the set mostly answers by letter.
    CaptionQA's authors leave out a question whose answer is no choice's text, and the shuffle
    depends on that."""
    lettered = [
        q for q in questions if q.answer_index is None and _LETTER.fullmatch(q.answer.strip())
    ]
    if 2 * len(lettered) < len(questions):
        return questions
    indexes = [_parse_answer_letter(q.choices, q.answer, q.where) for q in questions]
    return [
        question if index is None else replace(question, answer=question.choices[index])
        for question, index in zip(questions, indexes, strict=True)
    ]
