"""What a clause can say about the answer, and what a kind of answer must know of clauses."""

from collections.abc import Hashable
from enum import Enum, auto
from typing import Literal, Protocol, TypeAlias, TypeVar

from tellback.utils.answers.question import QuestionCues

T = TypeVar("T", bound=Hashable)


class Doubt(Enum):
    UNCLEAR = auto()  # several answers, or one that was not offered


UNCLEAR: Literal[Doubt.UNCLEAR] = Doubt.UNCLEAR
Claim: TypeAlias = T | Literal[Doubt.UNCLEAR] | None  # None where nothing is said


class Kind(Protocol[T]):
    """A number, an option or a set of options."""

    @property
    def question(self) -> QuestionCues: ...

    def claim(self, clause: str) -> Claim[T]:
        """What one clause gives as an answer."""

    def is_bare(self, text: str) -> bool:
        """Whether a text is an answer and nothing else."""

    def suits(self, clause: str, value: T, *, is_alone: bool) -> bool:
        """Whether the question could be answered so. A lone sentence gets more trust."""
