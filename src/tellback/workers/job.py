"""The work that a worker is given."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

from more_itertools import map_reduce

from tellback.models.generation import Decoding
from tellback.models.prompt import Request
from tellback.models.reply import Batch
from tellback.models.spec import ModelSpec


@dataclass(frozen=True)
class Job:
    spec: ModelSpec
    requests: dict[str, Request]  # by the key of their replies
    decoding: Decoding
    seed: int

    def groups(self) -> list[dict[str, Request]]:
        """A group's requests together, which is what makes any prefix cache hit."""
        return list(map(dict, map_reduce(self.requests.items(), lambda kv: kv[1].group).values()))


class Worker(Protocol):
    def answer(self, job: Job) -> Iterator[Batch]:
        """An empty batch once the model is ready, and then the answers as they come."""

    def release(self) -> None:
        """Free the model."""
