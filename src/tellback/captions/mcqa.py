"""Multiple-choice questions that a text-only reader answers from a caption."""

import random
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from string import ascii_uppercase

from tellback.captions.option_order import depends_on_order
from tellback.results import kinds
from tellback.results.notes import Note, NoteKind
from tellback.tasks.definition import reading
from tellback.tasks.documents import Doc
from tellback.utils.answers import read_choice
from tellback.utils.errors import InputError, excerpt

# The wording is CaptionQA's (Yang et al., arXiv:2511.21025).
CANNOT_ANSWER = "Cannot answer from the caption"
_KEPT_ORDER = NoteKind(
    "kept_order",
    "{count} question(s) keep the order of their options, which refer to each other[: {ids}].",
)
_WAS_SHUFFLED = (
    "{count} question(s) were asked with shuffled options that refer to each other, so a right "
    "answer may count as wrong"
)
_LOST_ORDER = NoteKind(
    "lost_order",
    _WAS_SHUFFLED + "[: {ids}]. Run the command again, which asks only those anew.",
    "warning",
    footnote=f"{_WAS_SHUFFLED}.",
)


@dataclass(frozen=True)
class Question:
    item: str  # the id of the image or clip
    index: int
    text: str
    choices: tuple[str, ...]
    answer: str
    category: str
    where: str = field(default="", compare=False)  # in its file
    name: str = ""  # its id, where its row's id is not its item's
    answer_index: int | None = field(init=False)  # of the first choice whose text is the answer

    def __post_init__(self) -> None:
        """Finds `answer_index` once, since loading a set asks for it many times."""
        choices, answer = [choice.strip() for choice in self.choices], self.answer.strip()
        object.__setattr__(
            self, "answer_index", choices.index(answer) if answer in choices else None
        )

    @property
    def id(self) -> str:
        return self.name or self.position

    @property
    def position(self) -> str:
        """Its item's id and its index among that item's questions, as "ITEM/INDEX"."""
        return f"{self.item}/{self.index}"

    @property
    def fault(self) -> str | None:
        """The reason why the question cannot be asked, if there is one."""
        if not self.choices:
            return "is an open question"
        if len(self.choices) < 2:
            return "has fewer than two choices (in one cell, separate them with |)"
        if self.answer_index is None:
            hint = " (give the letter or the text, not a number)" if self.answer.isdigit() else ""
            return f"has the answer {excerpt(self.answer, 40)}, which is none of its choices{hint}"
        return None

    @property
    def is_usable(self) -> bool:
        return self.fault is None

    @property
    def has_duplicate_answer(self) -> bool:
        """Whether the right answer appears more than once among the choices."""
        return [choice.strip() for choice in self.choices].count(self.answer.strip()) > 1


def build_question_notes(
    questions: Sequence[Question], labels: Iterable[str], source: object
) -> list[Note]:
    """Returns notes on who labelled a set and on its faulty questions. Raises if none is usable."""
    unusable = [f"{q.id} ({q.where}) {q.fault}" for q in questions if q.fault]
    faults = "; ".join(unusable[:5])
    if len(unusable) > 5:
        faults += f"; and {len(unusable) - 5} more"
    has_open = any(not question.choices for question in questions)
    if len(unusable) == len(questions):
        hint = f" {kinds.WHERE_OPEN_ONES_RUN}" if has_open else ""
        raise InputError(
            f"{source}: no usable question. {faults}. Each needs two or more choices, and an "
            f"answer that is the letter or the text of one of them.{hint}"
        )
    notes = [kinds.LABELS(labels=label) for label in sorted(set(filter(None, labels)))[:3]]
    if ids := [question.id for question in questions if question.fault]:
        total, is_many = len(questions), 10 * len(ids) > len(questions)
        kind = kinds.OPEN_QUESTIONS if has_open else kinds.UNUSABLE_QUESTIONS
        notes.append(kind(ids, total=total, faults=faults, is_warning=is_many))
    if twice := [q.id for q in questions if q.is_usable and q.has_duplicate_answer]:
        notes.append(kinds.ANSWER_TWICE(twice))
    return notes


def build_order_notes(docs: Iterable[Doc]) -> list[Note]:
    """Returns a note on options that refer to each other, which warns if a run shuffled them."""
    ordered = [doc for doc in docs if depends_on_order(doc["question"], doc["choices"])]
    kept = [doc["id"] for doc in ordered if has_original_option_order(doc)]
    lost = [doc["id"] for doc in ordered if not has_original_option_order(doc)]
    if lost:
        return [_LOST_ORDER(lost)]
    return [_KEPT_ORDER(kept)] if kept else []


def is_multiple_choice(doc: Doc) -> bool:
    """Returns whether a document is a question whose target is the right option's letter."""
    letters = list(ascii_uppercase[: len(doc.get("options") or ())])
    return "question" in doc and doc["target"] in letters


def has_original_option_order(doc: Doc) -> bool:
    """Returns whether a question's options are in the order of its file, unshuffled."""
    choices = list(doc.get("choices", ()))
    return list(doc["options"][: len(choices)]) == choices


def build_question_document(
    question: Question, rng: random.Random | None, *, abstention: bool, always_shuffle: bool = False
) -> Doc:
    """Builds a question's document, with its options shuffled by one draw from `rng`, if given.

    Options that refer to each other keep their order. The cannot-answer option then comes last,
    where it shifts no letter and is not one of "the above".
    """
    offered = [*question.choices, CANNOT_ANSWER] if abstention else list(question.choices)
    order = list(range(len(offered)))
    if rng:
        rng.shuffle(order)  # in any case, since the order of later questions depends on the draw
        if not always_shuffle and depends_on_order(question.text, question.choices):
            order.sort()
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


def format_lettered_options(options: Sequence[str]) -> str:
    """Formats the options as lines that start with "A.", "B." and so on."""
    return "\n".join(f"{ascii_uppercase[i]}. {option}" for i, option in enumerate(options))


def get_option_text(doc: Doc, letter: str | None) -> str | None:
    """Returns the text of the option that a letter names."""
    return None if letter is None else str(doc["options"][ascii_uppercase.index(letter)])


def is_cannot_answer(option: str | None) -> bool:
    return option is not None and option.removesuffix(".") == CANNOT_ANSWER


@reading
def parse_letter_flexibly(reply: str, doc: Doc) -> str | None:
    """Returns the letter of the option that a free-form reply picks, or None."""
    return read_letter(reply, doc, doc["question"])


def read_letter(reply: str, doc: Doc, question: str = "") -> str | None:
    """Returns the letter that a reply picks. Where the right option appears twice, either copy
    gives the right letter."""
    index = read_choice(reply, doc["options"], question=question)
    if index is None:
        return None
    is_right = doc["options"][index].strip() == str(get_option_text(doc, doc["target"])).strip()
    return str(doc["target"]) if is_right else ascii_uppercase[index]
