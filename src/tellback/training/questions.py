"""What a single caption is scored against, given as Python values."""

import json
import random
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from tellback.captions.mcqa import Question
from tellback.captions.question_sets import question_rows, read_question, with_letters_read
from tellback.tasks.benchmark import Benchmark
from tellback.tasks.documents import Doc
from tellback.utils.errors import InputError, excerpt
from tellback.utils.files import digest
from tellback.utils.records import Row

# A list of questions or claims, or a row with its benchmark's columns, or either of them as JSON.
Questions = Iterable[Mapping[str, Any] | str] | Mapping[str, Any] | str
ByTask = Mapping[str, list[Doc]]


def as_json(questions: Questions, where: str) -> str:
    """Trainers hand on a column as lists, as NumPy arrays or as JSON."""
    if isinstance(questions, str):
        return questions
    try:
        return json.dumps(questions, default=lambda array: array.tolist())
    except (AttributeError, TypeError, ValueError) as error:
        raise InputError(f"{where} must be a list of plain mappings ({error}).") from None


def documents(
    benchmark: Benchmark, text: str, where: str, sample: int | None, seed: int | None
) -> ByTask:
    """Nothing but the questions and the seed decides their order and their sample, so candidates
    get the same ones in any call and any process."""
    try:
        given = json.loads(text)
    except ValueError:
        given = None
    first, listed = benchmark.tasks[0], benchmark.row_columns[0]
    is_a_row = isinstance(given, dict) and benchmark.row_documents
    row = Row(where, given if is_a_row else {listed: given if isinstance(given, list) else []})
    by_task, name = dict[str, list[Doc]](), digest(given)
    if benchmark.row_documents and any(map(row.has, benchmark.row_columns)):
        by_task |= benchmark.row_documents(row)
    elif benchmark.question_documents and row.has(listed):
        name = (questions := _multiple_choice(row))[0].item
        rng = random.Random(0 if seed is None else f"{seed} {name}")
        by_task[first] = benchmark.question_documents(questions, rng)
    if not any(by_task.values()):
        each = ", each with question, choices and answer" * bool(benchmark.question_documents)
        raise InputError(
            f"{where} is {excerpt(text)}. Give each caption a list of one or more {listed}{each}."
        )
    if sample is not None and sample < len(docs := by_task[first]):
        chosen = random.Random(f"sample {seed} {name}").sample(range(len(docs)), sample)
        by_task[first] = [docs[at] for at in sorted(chosen)]
    return by_task


def _multiple_choice(row: Row) -> list[Question]:
    rows = question_rows(row)
    questions = with_letters_read([read_question(r, "", at) for at, r in enumerate(rows)])
    for question in (question for question in questions if question.fault):
        raise InputError(f"{question.where} {question.fault}. Correct it, or leave it out.")
    name = digest([(q.text, q.choices, q.answer) for q in questions])
    return [replace(question, item=name) for question in questions]
