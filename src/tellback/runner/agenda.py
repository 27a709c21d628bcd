"""The models that a command will use, in order, so that a worker can prepare for them."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from more_itertools import flatten, map_reduce

from tellback.models.backends.vllm_sharing import EngineFeatures, get_engine_key, runs_on_vllm
from tellback.models.spec import ModelSpec
from tellback.stage import Stage
from tellback.workers.job import Outlook, find_required_features


@dataclass
class Agenda:
    """Tracks which vLLM engines a command still needs, and with which features."""

    is_race: bool = False
    _features: dict[str, EngineFeatures] = field(default_factory=dict)  # by engine key
    _waiting: dict[str, ModelSpec] = field(default_factory=dict)  # not yet used, in their order
    _used: set[str] = field(default_factory=set)

    def add(self, spec: ModelSpec, stage: Stage) -> None:
        """Adds a stage that will run after those added so far, with the model that answers it."""
        if not runs_on_vllm(spec):
            return
        key = get_engine_key(spec)
        known = self._features.get(key, EngineFeatures())
        self._features[key] = known.merge(find_required_features(spec, stage.modalities))
        if key not in self._used:
            self._waiting.setdefault(key, spec)

    def has_used_engine_of(self, spec: ModelSpec) -> bool:
        return get_engine_key(spec) in self._used

    def begin_job(self, spec: ModelSpec) -> Outlook:
        """Notes that the model is now in use, and returns what its worker should know."""
        key = get_engine_key(spec)
        self._used.add(key)
        if key in self._waiting:  # any before it have failed, or had all their replies stored
            position = list(self._waiting).index(key)
            self._waiting = dict(list(self._waiting.items())[position + 1 :])
        return Outlook(
            features=self._features.get(key, EngineFeatures()),
            next_model=next(iter(self._waiting.values()), None),
            keeps_engines=self.is_race,
        )


def order_by_engine(specs: Mapping[str, ModelSpec | None]) -> list[str]:
    """Orders the names of checkpoints so that those which share an engine run one after another."""

    def find_engine(name: str) -> str:
        spec = specs[name]
        return get_engine_key(spec) if spec else name

    return list(flatten(map_reduce(specs, find_engine).values()))
