"""Marking one EncQA answer."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from tellback.tasks.encqa.data import Answer
from tellback.utils.answers import read_choice, read_set
from tellback.utils.numbers import read_number

TOLERANCE = 0.05


@dataclass(frozen=True)
class Mark:
    correct: bool
    exact: bool
    smape: float | None = None
    jaccard: float | None = None


def read_flexibly(
    reply: str, answer_type: str, options: Sequence[str], question: str
) -> Answer | None:
    if answer_type == "numeric":
        return read_number(reply, question)
    if answer_type == "set":
        return read_set(reply, options, question)
    index = read_choice(reply, options, lettered=False, question=question)
    return None if index is None else options[index].strip()


def mark(truth: Answer, given: Answer | None) -> Mark:
    if isinstance(truth, list):
        overlap = jaccard(truth, given) if isinstance(given, list) else 0.0
        return Mark(overlap == 1, overlap == 1, jaccard=overlap)
    if isinstance(truth, str):
        same = isinstance(given, str) and given.lower() == truth.lower()
        return Mark(same, same)
    if not isinstance(given, float):
        return Mark(False, False)
    close = abs(given - truth) <= TOLERANCE * abs(truth)
    return Mark(close, given == truth, smape=smape(truth, given))


def smape(truth: float, given: float) -> float:
    """|T − P| / ((|T| + |P|) / 2), from 0 to 2, and 0 when both are 0."""
    scale = max(abs(truth), abs(given))  # dividing by it first keeps huge replies finite
    if scale == 0:
        return 0.0
    return 2 * abs(truth / scale - given / scale) / (abs(truth) / scale + abs(given) / scale)


def jaccard(truth: Collection[str], given: Collection[str]) -> float:
    union = {*truth, *given}
    return len(set(truth).intersection(given)) / len(union) if union else 1.0


def names_no_option(given: Answer | None, options: Sequence[str]) -> bool:
    """The official parser always returns some text; this tells when that text is no answer."""
    offered = {option.strip().lower() for option in options}
    if isinstance(given, str):
        return given.lower() not in offered
    if isinstance(given, list):
        return bool(given) and offered.isdisjoint(given)
    return given is None
