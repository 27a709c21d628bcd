"""The vLLM engines that a command will use, in order, so that a worker can prepare them."""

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
    _waiting: dict[str, ModelSpec] = field(default_factory=dict)  # unused engines, in running order
    _used: set[str] = field(default_factory=set)

    def add(self, spec: ModelSpec, stage: Stage) -> None:
        """Queues the vLLM engine that a stage needs, and records the features that it requires."""
        if not runs_on_vllm(spec):
            return
        key = get_engine_key(spec)
        features = self._features.get(key, EngineFeatures())
        self._features[key] = features.merge(find_required_features(spec, stage.modalities))
        if key not in self._used:
            self._waiting.setdefault(key, spec)

    def has_used_engine_of(self, spec: ModelSpec) -> bool:
        """Returns whether an earlier job has used the inference engine that this model needs."""
        return get_engine_key(spec) in self._used

    def begin_job(self, spec: ModelSpec) -> Outlook:
        """Marks the model's engine as used. Returns the features it needs, and the next model."""
        key = get_engine_key(spec)
        self._used.add(key)
        if key in self._waiting:  # earlier models have failed, or all their replies were cached
            position = list(self._waiting).index(key)
            self._waiting = dict(list(self._waiting.items())[position + 1 :])
        return Outlook(
            features=self._features.get(key, EngineFeatures()),
            next_model=next(iter(self._waiting.values()), None),
            keeps_engines=self.is_race,
        )


def order_by_engine(specs: Mapping[str, ModelSpec | None]) -> list[str]:
    """Orders checkpoint names so that checkpoints which share an engine run consecutively."""
    engines = {name: get_engine_key(spec) if spec else name for name, spec in specs.items()}
    return list(flatten(map_reduce(engines, engines.get).values()))
