"""Questions given as Python values, as the documents that every candidate caption then faces."""

import json
import random
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from tellback.captions.mcqa import Question
from tellback.captions.question_sets import question_rows, read_question, with_letters_read
from tellback.tasks.benchmark import QuestionDocuments
from tellback.tasks.documents import Doc
from tellback.utils.errors import InputError, excerpt
from tellback.utils.files import digest
from tellback.utils.records import Row

Questions = Iterable[Mapping[str, Any]] | str  # of one image or clip; a string holds them as JSON


def as_json(questions: Questions, where: str) -> str:
    """Trainers hand on a column as lists, as NumPy arrays or as JSON."""
    if isinstance(questions, str):
        return questions
    try:
        return json.dumps(questions, default=lambda own: own.tolist())
    except (AttributeError, TypeError, ValueError) as error:
        raise InputError(f"{where} must be a list of plain mappings ({error}).") from None


def read_questions(text: str, where: str) -> list[Question]:
    try:
        entries = json.loads(text)
    except ValueError:
        entries = None
    if not (entries and isinstance(entries, list)):
        raise InputError(
            f"{where} is {excerpt(text)}. Give each caption a list of one or more questions, each "
            "with question, choices and answer."
        )
    rows = question_rows(Row(where, {"questions": entries}))
    questions = with_letters_read([read_question(r, "", at) for at, r in enumerate(rows)])
    for question in (question for question in questions if question.fault):
        raise InputError(f"{question.where} {question.fault}. Correct it, or leave it out.")
    name = digest([(own.text, own.choices, own.answer) for own in questions])
    return [replace(question, item=name) for question in questions]


def documents(
    questions: list[Question], make: QuestionDocuments, sample: int | None, seed: int | None
) -> list[Doc]:
    """Nothing but the questions and the seed decides their order and their sample, so candidates
    get the same ones in any call and any process."""
    name = questions[0].item
    docs = make(questions, random.Random(0 if seed is None else f"{seed} {name}"))
    if sample is None or sample >= len(docs):
        return docs
    chosen = random.Random(f"sample {seed} {name}").sample(range(len(docs)), sample)
    return [docs[at] for at in sorted(chosen)]
