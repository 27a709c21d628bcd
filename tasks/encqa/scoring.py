"""Marks one EncQA answer."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from tellback.tasks.encqa.data import Answer

TOLERANCE = 0.05


@dataclass(frozen=True)
class Mark:
    correct: bool
    exact: bool
    smape: float | None = None
    jaccard: float | None = None


def mark_answer(truth: Answer, answer: Answer | None) -> Mark:
    """Grades an answer: sets and text must match, and a number may be within the tolerance."""
    if isinstance(truth, list):
        overlap = compute_jaccard(truth, answer) if isinstance(answer, list) else 0.0
        return Mark(overlap == 1, overlap == 1, jaccard=overlap)
    if isinstance(truth, str):
        same = isinstance(answer, str) and answer.lower() == truth.lower()
        return Mark(same, same)
    if not isinstance(answer, float):
        return Mark(False, False)
    close = abs(answer - truth) <= TOLERANCE * abs(truth)
    return Mark(close, answer == truth, smape=compute_smape(truth, answer))


def compute_smape(truth: float, answer: float) -> float:
    """Returns |T − P| / ((|T| + |P|) / 2), from 0 to 2, and 0 when both are 0."""
    scale = max(abs(truth), abs(answer))  # dividing by it first keeps huge replies finite
    if scale == 0:
        return 0.0
    return 2 * abs(truth / scale - answer / scale) / (abs(truth) / scale + abs(answer) / scale)


def compute_jaccard(truth: Collection[str], answer: Collection[str]) -> float:
    union = {*truth, *answer}
    return len(set(truth).intersection(answer)) / len(union) if union else 1.0


def names_no_option(answer: Answer | None, options: Sequence[str]) -> bool:
    """Returns whether an answer is none of the options. The official parser accepts any text."""
    offered = {option.strip().lower() for option in options}
    if isinstance(answer, str):
        return answer.lower() not in offered
    if isinstance(answer, list):
        return bool(answer) and offered.isdisjoint(answer)
    return answer is None
