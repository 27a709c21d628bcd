"""Converts the questions or claims for one caption, given as Python values, into documents."""

import json
import random
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from tellback.captions.mcqa import Question
from tellback.captions.question_sets import (
    list_question_rows,
    read_question,
    resolve_answer_letters,
)
from tellback.tasks.benchmark import Benchmark
from tellback.tasks.documents import Doc
from tellback.utils.errors import InputError, excerpt
from tellback.utils.files import digest
from tellback.utils.records import Row

# A list of questions or claims, or a row with its benchmark's columns, or either of them as JSON.
Questions = Iterable[Mapping[str, Any] | str] | Mapping[str, Any] | str
ByTask = Mapping[str, list[Doc]]


def serialize_questions(questions: Questions, where: str) -> str:
    """Returns questions as JSON, whether a trainer passed lists, NumPy arrays or JSON already."""
    if isinstance(questions, str):
        return questions
    try:
        return json.dumps(questions, default=lambda array: array.tolist())
    except (AttributeError, TypeError, ValueError) as error:
        raise InputError(f"{where} must be a list of plain mappings ({error}).") from None


def build_documents(
    benchmark: Benchmark, text: str, where: str, sample: int | None, seed: int | None
) -> ByTask:
    """Builds each task's documents from one caption's questions, given as JSON. Only the questions
    and the seed decide the order and the sample, so all candidate captions get the same ones."""
    try:
        parsed = json.loads(text)
    except ValueError:
        parsed = None
    first, column = benchmark.tasks[0], benchmark.row_columns[0]
    is_a_row = isinstance(parsed, dict) and benchmark.row_documents
    row = Row(where, parsed if is_a_row else {column: parsed if isinstance(parsed, list) else []})
    by_task, name = dict[str, list[Doc]](), digest(parsed)
    if benchmark.row_documents and any(map(row.has, benchmark.row_columns)):
        by_task |= benchmark.row_documents(row)
    elif benchmark.question_documents and row.has(column):
        name = (questions := _parse_multiple_choice(row))[0].item
        rng = random.Random(0 if seed is None else f"{seed} {name}")
        by_task[first] = benchmark.question_documents(questions, rng)
    if not any(by_task.values()):
        fields = ", each with question, choices and answer" if benchmark.question_documents else ""
        raise InputError(
            f"{where} is {excerpt(text)}. Give each caption a list of one or more {column}{fields}."
        )
    if sample is not None and sample < len(docs := by_task[first]):
        chosen = random.Random(f"sample {seed} {name}").sample(range(len(docs)), sample)
        by_task[first] = [docs[index] for index in sorted(chosen)]
    return by_task


def _parse_multiple_choice(row: Row) -> list[Question]:
    """Parses and validates a row's questions, and gives them their digest as the item's id."""
    rows = list_question_rows(row)
    questions = resolve_answer_letters(
        [read_question(r, "", index) for index, r in enumerate(rows)]
    )
    if faulty := next((question for question in questions if question.fault), None):
        raise InputError(f"{faulty.where} {faulty.fault}. Correct it, or leave it out.")
    name = digest([(q.text, q.choices, q.answer) for q in questions])
    return [replace(question, item=name) for question in questions]
