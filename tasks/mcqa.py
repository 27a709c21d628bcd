"""Multiple-choice questions that a text-only reader answers from a caption."""

import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from string import ascii_uppercase

from tellback.tasks.definition import reading
from tellback.tasks.documents import Doc
from tellback.utils.answers import read_choice
from tellback.utils.errors import InputError, first_few
from tellback.utils.records import Row

# The wording is CaptionQA's (Yang et al., arXiv:2511.21025).
CANNOT_ANSWER = "Cannot answer from the caption"


@dataclass(frozen=True)
class Question:
    item: str  # the id of the image or clip
    index: int
    text: str
    choices: tuple[str, ...]
    answer: str
    category: str

    @property
    def id(self) -> str:
        return f"{self.item}/{self.index}"

    @property
    def answer_index(self) -> int | None:
        trimmed = [choice.strip() for choice in self.choices]
        return trimmed.index(self.answer.strip()) if self.answer.strip() in trimmed else None

    @property
    def is_usable(self) -> bool:
        return len(self.choices) >= 2 and self.answer_index is not None


def read_questions(row: Row, item: str, first_index: int = 0) -> Iterator[Question]:
    """A row's `questions`, or the one question in its flat columns."""
    nested = enumerate(row.entries("questions"))
    entries = [Row(f"{row.where}, question {index}", entry) for index, entry in nested]
    if not entries and row.has("question"):
        entries = [row]
    elif "questions" not in row.fields:
        raise row.error("no 'questions'. Add a list of them, each with question, choices, answer.")
    for index, entry in enumerate(entries, first_index):
        for name in ("choices", "answer"):
            if name not in entry.fields:
                raise entry.error(f"no '{name}'. Each question needs question, choices and answer.")
        choices = entry.texts("choices")
        if len(choices) >= len(ascii_uppercase):
            raise entry.error(f"{len(choices)} choices. Keep to 25, since each needs a letter.")
        category = next(iter(entry.texts("category")), "").strip()
        answer = entry.text("answer", "")
        yield Question(item, index, entry.filled_text("question"), tuple(choices), answer, category)


def question_notes(
    questions: Sequence[Question], labels: Iterable[str], source: object
) -> list[str]:
    """What to say of a set: who labelled it, where its rows tell, and which questions are lost."""
    unusable = [question.id for question in questions if not question.is_usable]
    if len(unusable) == len(questions):
        raise InputError(
            f"{source}: no usable question. Each needs two or more choices, and an answer that is "
            "the text of one of them."
        )
    notes = [f"The questions are {label}." for label in sorted(set(filter(None, labels)))[:3]]
    if unusable:
        notes.append(
            f"{len(unusable)} question(s) have fewer than two choices, or an answer that is not "
            f"one of them, and are left out: {first_few(unusable)}."
        )
    return notes


def question_document(question: Question, rng: random.Random, *, abstention: bool) -> Doc:
    """The question with its options in the order that one draw from `rng` gives."""
    offered = [*question.choices, CANNOT_ANSWER] if abstention else list(question.choices)
    order = list(range(len(offered)))
    rng.shuffle(order)
    assert question.answer_index is not None
    return {
        "id": question.id,
        "cluster": question.item,
        "groups": {"category": question.category.split(" - ")[0].strip() or "none"},
        "question": question.text,
        "category": question.category,
        "choices": list(question.choices),
        "options": [offered[index] for index in order],
        "target": ascii_uppercase[order.index(question.answer_index)],
    }


def lettered(options: Sequence[str]) -> str:
    return "\n".join(f"{ascii_uppercase[i]}. {option}" for i, option in enumerate(options))


def option_text(doc: Doc, letter: str | None) -> str | None:
    return None if letter is None else str(doc["options"][ascii_uppercase.index(letter)])


def is_cannot_answer(option: str | None) -> bool:
    return option is not None and option.removesuffix(".") == CANNOT_ANSWER


@reading
def flexible(reply: str, doc: Doc) -> str | None:
    index = read_choice(reply, doc["options"], question=doc["question"])
    if index is None:
        return None
    # Where the right option appears twice, either copy is right.
    is_right = doc["options"][index].strip() == str(option_text(doc, doc["target"])).strip()
    return str(doc["target"]) if is_right else ascii_uppercase[index]
