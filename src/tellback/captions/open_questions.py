"""Open questions: how they are read from a row, and scored by a rule or by the reader's grade."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from pydantic import Field

from tellback.captions import marking
from tellback.captions.question_sets import read_question_text
from tellback.results.notes import Note, NoteKind
from tellback.results.scored import Scored
from tellback.tasks.documents import Doc
from tellback.tasks.metrics import Outcome
from tellback.tasks.options import Options
from tellback.utils.records import Row

_UNMATCHED = NoteKind(
    "unmatched_answers",
    "{count} of {total} text answers count as wrong because the rule does not match them, though "
    "some may mean the same[: {ids}]. The task {graded_task} has the reader grade them.",
)


class GradingOptions(Options):
    grading: Literal["rule", "anls", "reader", "rule_then_reader"] | None = None
    tolerance: float | None = Field(None, ge=0, lt=1)

    @property
    def marks_only_by_rule(self) -> bool:
        return self.grading in ("rule", "anls")


@dataclass(frozen=True, slots=True)
class OpenQuestion:
    item: str  # the id of the caption that it is about
    id: str
    text: str
    accepted: tuple[str, ...]
    category: str


def read_open_question(row: Row, item: str, name: str) -> OpenQuestion:
    """Parses a row into an open-ended question with its accepted answers and category."""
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
    text = read_question_text(row)
    return OpenQuestion(item, name, text, tuple(dict.fromkeys(accepted)), category)


def build_open_document(item: Doc, question: OpenQuestion, options: GradingOptions) -> Doc:
    """Adds a question, its accepted answers and the way to mark them to its item's fields."""
    return item | {
        "id": question.id,
        "groups": {"category": question.category, **item["groups"]},
        "question": question.text,
        "target": question.accepted[0],
        "accepted": list(question.accepted),
        "tolerance": options.tolerance,
        "grading": "anls" if options.grading == "anls" else "rule",
    }


def score_by_rule(doc: Doc, answers: Sequence[str | None]) -> Outcome:
    """Scores an answer by text or number matching, or by ANLS if the document asks for it."""
    if (answer := answers[0]) is None:
        return {"acc": 0, "cannot": 0, "unparsed": 1, "picked": None}
    mark = _mark_by_rule(doc, answer)
    if mark is None and doc["grading"] == "anls":
        mark = max(marking.compute_anls(answer, truth) for truth in doc["accepted"])
    return {
        "acc": mark or 0,
        "cannot": int(marking.is_abstention(answer, doc["accepted"])),
        "unmatched": int(mark is None),
        "unparsed": 0,
        "picked": answer,
    }


def _mark_by_rule(doc: Doc, answer: str) -> float | None:
    """Returns 1 or 0, or None for a text answer that may mean the same in other words."""
    if not answer or marking.is_abstention(answer, doc["accepted"]):
        return 0
    matches = [
        marking.match_answer(answer, truth, doc["question"], doc["tolerance"])
        for truth in doc["accepted"]
    ]
    if any(matches):
        return 1
    return None if None in matches else 0


def grade_without_reader(doc: Doc) -> str | None:
    """Returns the grade if the rule can decide it, and None if the reader must be asked."""
    reply = doc.get("inputs", {}).get("reply")
    if doc["grading"] != "rule_then_reader" or reply is None:
        return None
    answer = marking.strip_answer_markup(reply)
    is_in_doubt = any(marking.may_be_misread(answer, truth) for truth in doc["accepted"])
    if is_in_doubt or (mark := _mark_by_rule(doc, answer)) is None:
        return None
    return marking.CORRECT if mark else marking.INCORRECT


def score_by_grade(doc: Doc, grades: Sequence[str | None]) -> Outcome:
    """Scores an answer by the reader's grade. An empty answer or "unknown" is always wrong, and any
    other answer whose grade is unparsed is left out."""
    reply, grade = doc.get("inputs", {}).get("reply"), grades[0]
    # Saved grades come without the answer.
    answer = None if reply is None else marking.strip_answer_markup(reply)
    cannot = bool(answer and marking.is_abstention(answer, doc["accepted"]))
    if cannot or answer == "":
        grade = marking.INCORRECT
    return {
        "acc": int(grade == marking.CORRECT) if grade else None,
        "cannot": int(cannot),
        "unparsed": int(grade is None),
        "picked": grade if answer is None else answer,
    }


def note_unmatched_answers(scored: Scored, graded_task: str) -> list[Note]:
    """Returns a note on the answers that the rule could not match, if there are any."""
    ids = [doc["id"] for doc, outcome in scored.marked() if outcome.get("unmatched")]
    return [_UNMATCHED(ids, total=len(scored.docs), graded_task=graded_task)] if ids else []
