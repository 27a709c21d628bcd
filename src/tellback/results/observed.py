"""Each item's value for one metric. Every score, interval and paired test starts here."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import fsum
from operator import itemgetter
from typing import Any, Self

import numpy as np
from more_itertools import flatten, map_reduce
from numpy.typing import NDArray

from tellback.tasks.documents import Doc
from tellback.tasks.metrics import Metric
from tellback.utils import stats
from tellback.utils.stats import intervals


class Items:
    """The documents that count towards a metric."""

    def __init__(self, docs: Sequence[Doc]) -> None:
        self.docs = docs
        self.ids: list[str] = [doc["id"] for doc in docs]
        self._by_label: dict[str, dict[str, tuple[NDArray[np.intp], Items]]] = {}

    @cached_property
    def clusters(self) -> NDArray[np.intp]:
        """Each document's cluster, such as its image, as an integer for clustered errors."""
        return stats.index_clusters([doc["cluster"] for doc in self.docs])

    @cached_property
    def cluster_names(self) -> list[str]:
        """The clusters' names, in the order of their integers."""
        return list(dict.fromkeys(doc["cluster"] for doc in self.docs))

    def by_label(self, group: str) -> dict[str, tuple[NDArray[np.intp], "Items"]]:
        """Returns the indices and the documents that have each label of a group."""
        if group not in self._by_label:
            indices = defaultdict(list)
            for index, doc in enumerate(self.docs):
                indices[doc["groups"].get(group)].append(index)
            self._by_label[group] = {
                label: (np.array(indices[label]), Items([self.docs[i] for i in indices[label]]))
                for label in sorted(filter(None, indices))
            }
        return self._by_label[group]


@dataclass(frozen=True)
class Observed:
    metric: Metric
    items: Items
    observations: Sequence[Any]  # one for each item, or none if only `untested_value` is known
    limits: tuple[float, float]
    has_varying_items: bool = False  # then the same id may be another item in another run
    # Another tool's figure that is not the mean of these values. It has no error and no test.
    untested_value: float | None = None
    untested_items: Items | None = None  # those behind that figure, if `items` is only a subset

    @classmethod
    def of(cls, metric: Metric, pairs: Iterable[tuple[Doc, Any]], varies: bool = False) -> Self:
        """Collects a metric's per-item scores from (document, value) pairs, dropping each None."""
        counted = [pair for pair in pairs if pair[1] is not None]
        observations = [observation for _, observation in counted]
        items = Items([doc for doc, _ in counted])
        return cls(metric, items, observations, metric.infer_bounds(observations), varies)

    @cached_property
    def values(self) -> NDArray[np.float64]:
        """The observations as an array, for a metric that is a mean."""
        return np.array(self.observations, dtype=float)

    @cached_property
    def estimate(self) -> intervals.Estimate:
        """The metric's value, with its clustered standard error and 95% interval."""
        if self.untested_value is not None:
            counts = len(self._counted_items.ids), len(self._counted_items.cluster_names)
            return intervals.Estimate(self.untested_value, None, *counts, self.limits)
        clusters = [doc["cluster"] for doc in self.items.docs]
        return self.metric.estimate(self.observations, clusters, self.limits)

    def by_label(self, group: str) -> dict[str, "Observed"]:
        """Splits the per-item scores by their label in a group, such as `category`."""
        if not self.observations:
            return {}
        parts = {}
        for label, (indices, items) in self.items.by_label(group).items():
            values = [self.observations[index] for index in indices.tolist()]
            parts[label] = Observed(self.metric, items, values, self.limits, self.has_varying_items)
        return parts

    @property
    def is_untested(self) -> bool:
        return self.untested_value is not None

    @property
    def _counted_items(self) -> Items:
        """The items that `estimate` covers."""
        return self.untested_items or self.items

    def has_same_items(self, other: "Observed") -> bool:
        """Returns whether both scores cover the same items, or can be paired by their clusters."""
        ids, other_ids = self._counted_items.ids, other._counted_items.ids
        return self.has_varying_items or ids == other_ids or set(ids) == set(other_ids)

    def compute_difference(self, other: "Observed", tests: int = 1) -> intervals.Difference:
        """Returns the difference on the items that both have, corrected for `tests` comparisons."""
        width = max(high - low for low, high in (self.limits, other.limits))
        if self.is_untested or other.is_untested:
            return intervals.subtract_without_test(self.estimate, other.estimate, tests)
        if self.has_varying_items:
            return self._minus_by_cluster(other, width, tests)
        if self.metric.estimator is stats.MEAN and self.items.ids == other.items.ids:
            gaps = self.values - other.values  # with no need to pair them first
            difference = intervals.compute_mean_difference(gaps, self.items.clusters, width, tests)
            return replace(difference, cluster_names=self.items.cluster_names)
        indices = {name: i for i, name in enumerate(self.items.ids)}
        other_pairs = zip(other.items.ids, other.observations, strict=True)
        shared = [(indices[name], value) for name, value in other_pairs if name in indices]
        pairs = [(observation, self.observations[i]) for i, observation in shared]
        clusters = [self.items.docs[i]["cluster"] for i, _ in shared]
        estimator = self.metric.estimator
        difference = intervals.compute_paired_difference(estimator, pairs, clusters, width, tests)
        return replace(difference, cluster_names=list(dict.fromkeys(clusters)))

    def _minus_by_cluster(
        self, other: "Observed", width: float, tests: int
    ) -> intervals.Difference:
        """Returns the difference paired by cluster, for runs that share only images or clips."""
        estimator, (first, second) = self.metric.estimator, (other._by_cluster, self._by_cluster)
        clusters = list(first | second)
        pairs: list[Any] = [(first.get(name, []), second.get(name, [])) for name in clusters]
        pooled = stats.Estimator(lambda parts: estimator.value(list(flatten(parts))))
        # These give the same result, with less to add up for each cluster that is left out.
        if estimator is stats.MEAN:
            pairs, pooled = [tuple((sum(x), len(x)) for x in pair) for pair in pairs], stats.RATIO
        elif estimator is stats.RATIO:
            pairs, pooled = [tuple(map(_add_fractions, pair)) for pair in pairs], stats.RATIO
        difference = intervals.compute_paired_difference(pooled, pairs, clusters, width, tests)
        return replace(difference, cluster_names=clusters)

    @cached_property
    def _by_cluster(self) -> dict[str, list[Any]]:
        """The per-item scores, grouped by their image or clip."""
        pairs = zip(self.items.docs, self.observations, strict=True)
        return map_reduce(pairs, lambda pair: pair[0]["cluster"], itemgetter(1))


def _add_fractions(fractions: Sequence[Sequence[float]]) -> tuple[float, float]:
    """Returns the sum of the numerators and the sum of the denominators."""
    return round(fsum(x[0] for x in fractions), 12), round(fsum(x[1] for x in fractions), 12)
