"""The work that a worker is given."""

from collections.abc import Generator, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Protocol

from more_itertools import map_reduce

from tellback.models.backends.vllm_sharing import EngineFeatures, read_lora_rank
from tellback.models.prompt import Request, list_modalities
from tellback.models.reply import Batch
from tellback.models.settings import RequestSettings
from tellback.models.spec import ModelSpec

_OPENING = 32


@dataclass(frozen=True)
class Outlook:
    """What a worker is told about the rest of the command, so that it starts few vLLM engines."""

    # What all the checkpoints and stages that can share this job's engine need of it.
    features: EngineFeatures = field(default_factory=EngineFeatures)
    next_model: ModelSpec | None = None  # the next one that needs another engine
    keeps_engines: bool = False  # the command will come back to each model, as a race does


def features_for(spec: ModelSpec, modalities: Iterable[str]) -> EngineFeatures:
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
        return features_for(self.spec, list_modalities(self.requests.values()))

    def groups(self) -> list[dict[str, Request]]:
        """Keeps a group's requests together, so that a prefix cache hits."""
        return list(map(dict, map_reduce(self.requests.items(), lambda kv: kv[1].group).values()))

    def in_order(self) -> list[tuple[str, Request]]:
        """Lists the requests group by group. A large job opens with one request from each of
        several groups, so that its first replies say something about all of it."""
        groups = [list(group.items()) for group in self.groups()]
        spread = (
            groups[:: max(1, len(groups) // _OPENING)] if len(self.requests) > 2 * _OPENING else []
        )
        opening = [group.pop(0) for group in spread[:_OPENING]]
        return opening + [pair for group in groups for pair in group]


class Worker(Protocol):
    def answer(self, job: Job) -> Generator[Batch, None, None]:
        """Yields an empty batch once the model is ready, and then the answers as they come."""

    def release(self) -> None:
        """Free the model."""
