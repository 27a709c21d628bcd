"""What every way of getting replies from a model has in common."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from tellback.utils.media import LazyImage


@dataclass(frozen=True)
class Request:
    key: str  # under which its reply is stored
    id: str
    group: str  # requests of a group start alike, as a caption's questions do
    context: Any  # the prompt, rendered for this model
    images: Sequence[LazyImage]


@dataclass(frozen=True)
class Reply:
    request: Request
    text: str | None = None  # None: the request failed, which is never an answer
    failure: str = ""
    cut_off: bool = False
    tokens: tuple[int, int] | None = None  # in the prompt and in the reply, where known


class Engine(ABC):
    path = "stock"  # how replies are computed, for the run's record

    def __init__(self, lm: Any) -> None:
        self.lm = lm

    @abstractmethod
    def generate(
        self, requests: Sequence[Request], settings: dict[str, Any], seed: int
    ) -> Iterator[list[Reply]]:
        """Yield replies in any order, as soon as they exist, so that they can be stored."""
