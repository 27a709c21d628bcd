"""What every way of getting replies from a model has in common."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from tellback.models.generation import Decoding
from tellback.models.reply import Batch
from tellback.utils.media import LazyImage


@dataclass(frozen=True)
class RenderedRequest:
    key: str  # under which its reply is stored
    id: str
    group: str
    context: Any  # the prompt, as this model must be given it
    images: Sequence[LazyImage]


class Engine(ABC):
    path = "stock"  # how replies are computed, for the run's record

    def __init__(self, lm: Any) -> None:
        self.lm = lm

    @abstractmethod
    def generate(
        self, requests: Sequence[RenderedRequest], settings: Decoding, seed: int
    ) -> Iterator[Batch]:
        """Yield replies in any order, as soon as they exist, so that they can be stored."""
