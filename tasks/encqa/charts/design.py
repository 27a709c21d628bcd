"""What is fixed before a question is drawn: its cell, its difficulty and its random numbers."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from tellback.tasks.encqa.data import ENCODINGS, TASKS

T = TypeVar("T")
NOMINAL = ("color_nominal", "shape")
CELLS = [
    (task, encoding)
    for task in TASKS
    for encoding in ENCODINGS
    if not (task.startswith("correlate") and encoding in NOMINAL)
]
SIDES = ("LEFT", "RIGHT")


@dataclass(frozen=True)
class Difficulty:
    marks: int = 5
    min_difference: float = 0.15  # as a share of the scale
    size: int = 512  # the image's longer side, in pixels


@dataclass(frozen=True)
class Design:
    seed: int
    task: str
    encoding: str
    index: int
    difficulty: Difficulty

    def seed_rng(self, purpose: str, index: int | None = None) -> random.Random:
        """Returns a random number generator seeded by this question and `purpose` alone."""
        which = self.index if index is None else index
        level = self.difficulty
        cell = f"{self.task} {self.encoding} {level.marks} {level.min_difference}"
        return random.Random(f"{self.seed} {cell} {purpose} {which}")

    def pick_balanced(self, purpose: str, values: Sequence[T]) -> T:
        """Picks a value such that each len(values) questions of a cell take every value once."""
        block, place = divmod(self.index, len(values))
        return self.seed_rng(purpose, block).sample(values, len(values))[place]


@dataclass(frozen=True)
class Puzzle:
    question: str
    answer: str | float | list[str]
    options: Sequence[str] | None
    rows: list[dict[str, Any]]  # the plotted data
    details: dict[str, Any] = field(default_factory=dict)
