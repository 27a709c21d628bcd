"""A job of requests for one model, and the interface of the workers that answer it."""

from collections.abc import Generator, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Protocol

from more_itertools import flatten, map_reduce

from tellback.models.backends.vllm_sharing import EngineFeatures, read_lora_rank
from tellback.models.prompt import Request, list_modalities
from tellback.models.reply import Batch
from tellback.models.settings import RequestSettings
from tellback.models.spec import ModelSpec

_OPENING_REQUESTS = 32


@dataclass(frozen=True)
class Outlook:
    """What a worker is told about the rest of the command, so that it starts few vLLM engines."""

    # What all the checkpoints and stages that can share this job's engine need of it.
    features: EngineFeatures = field(default_factory=EngineFeatures)
    next_model: ModelSpec | None = None  # the next one that needs another engine
    keeps_engines: bool = False  # the command will come back to each model, as a race does


def find_required_features(spec: ModelSpec, modalities: Iterable[str]) -> EngineFeatures:
    """Returns what a vLLM engine needs in order to show these media to this checkpoint."""
    return EngineFeatures(frozenset(modalities), read_lora_rank(spec))


@dataclass(frozen=True)
class Job:
    spec: ModelSpec
    requests: dict[str, Request]  # by the key of their replies
    settings: RequestSettings
    seed: int
    # What each request is sampled from, by the same keys. The default is the key itself.
    seed_keys: dict[str, str] = field(default_factory=dict)
    outlook: Outlook = field(default_factory=Outlook)

    @cached_property
    def features(self) -> EngineFeatures:
        """What this job alone needs of a vLLM engine."""
        return find_required_features(self.spec, list_modalities(self.requests.values()))

    def group_requests(self) -> list[dict[str, Request]]:
        """Splits the requests by their `group`, whose members share a prefix that can be cached."""
        return list(map(dict, map_reduce(self.requests.items(), lambda kv: kv[1].group).values()))

    def order_requests(self) -> list[tuple[str, Request]]:
        """Returns the (key, request) pairs group by group. A large job starts with one request from
        each of several groups, so that its first replies are a sample of the whole job."""
        groups = [list(group.items()) for group in self.group_requests()]
        opening = []
        if len(self.requests) > 2 * _OPENING_REQUESTS:
            stride = max(1, len(groups) // _OPENING_REQUESTS)
            opening = [group.pop(0) for group in groups[::stride][:_OPENING_REQUESTS]]
        return opening + list(flatten(groups))


class Worker(Protocol):
    def answer(self, job: Job) -> Generator[Batch, None, None]:
        """Yields an empty batch once the model is ready, and then the answers as they come."""

    def release(self) -> None:
        """Frees the model's memory."""
