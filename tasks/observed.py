"""What a run observed for one metric: the stuff of every score, interval and paired test."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

from tellback.tasks.documents import Doc
from tellback.tasks.metrics import Metric
from tellback.utils import inference


@dataclass(frozen=True)
class Observed:
    metric: Metric
    items: dict[str, tuple[Doc, Any]]  # by id: each document that counts, and its observation
    limits: tuple[float, float]

    @classmethod
    def of(cls, metric: Metric, pairs: Iterable[tuple[Doc, Any]]) -> Self:
        items = {doc["id"]: (doc, own) for doc, own in pairs if own is not None}
        return cls(metric, items, metric.limits(own for _, own in items.values()))

    @cached_property
    def estimate(self) -> inference.Estimate:
        observations = [own for _, own in self.items.values()]
        clusters = [doc["cluster"] for doc, _ in self.items.values()]
        return inference.estimate(self.metric.estimator, observations, clusters, self.limits)

    def by_label(self, group: str) -> dict[str, "Observed"]:
        parts: dict[str, dict[str, tuple[Doc, Any]]] = {}
        for name, item in self.items.items():
            if label := item[0]["groups"].get(group):
                parts.setdefault(label, {})[name] = item
        return {label: Observed(self.metric, parts[label], self.limits) for label in sorted(parts)}

    def minus(self, other: "Observed", tests: int = 1) -> inference.Difference:
        """On the items that both have, as one of `tests` differences."""
        shared = [name for name in other.items if name in self.items]
        return inference.difference(
            self.metric.estimator,
            [(other.items[name][1], self.items[name][1]) for name in shared],
            [self.items[name][0]["cluster"] for name in shared],
            max(high - low for low, high in (self.limits, other.limits)),
            tests,
        )
