"""Metrics: how the per-document outcomes of a task become its reported numbers."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from tellback.tasks.documents import Doc
from tellback.utils.stats import MEAN, Estimator

Outcome = dict[str, Any]
UNDEFINED_STDERR = "N/A"  # the harness's table crashes on None in this column
_MOST_GROUP_METRICS = 64


@dataclass(frozen=True)
class Metric:
    """One reported number. Documents whose outcome is None for it do not count towards it."""

    name: str
    estimator: Estimator = MEAN
    higher_is_better: bool | None = True
    source: str | None = None  # the outcome's key, where it is not the metric's name
    only: tuple[str, str] | None = None  # a group and the label that a document must have in it

    def observe(self, doc: Doc, outcome: Outcome) -> Any:
        if self.only and doc["groups"].get(self.only[0]) != self.only[1]:
            return None
        return outcome[self.source or self.name]

    def value(self, observations: Iterable[Any]) -> float | None:
        return self.estimator.value([x for x in observations if x is not None])

    def stderr(self, clustered: Iterable[Sequence[Any] | None]) -> float | None:
        """From (observation, cluster) pairs."""
        pairs = [pair for pair in clustered if pair is not None and pair[0] is not None]
        if self.estimator.stderr is None:
            return None
        return self.estimator.stderr([pair[0] for pair in pairs], [pair[1] for pair in pairs])


def per_group(metric: Metric, docs: Sequence[Doc], group: str, infix: str = "") -> list[Metric]:
    """The metric again for each label of a group, named `<metric>_<infix><label>`."""
    labels = sorted({doc["groups"][group] for doc in docs if group in doc["groups"]})
    metrics: dict[str, Metric] = {}
    for label in labels if len(labels) <= _MOST_GROUP_METRICS else []:
        name = f"{metric.name}_{infix}" + re.sub(r"\W+", "_", label.lower()).strip("_")
        while name in metrics:
            name += "_"
        source = metric.source or metric.name
        metrics[name] = replace(metric, name=name, source=source, only=(group, label))
    return list(metrics.values())


def observations(metrics: Sequence[Metric], doc: Doc, outcome: Outcome) -> dict[str, Any]:
    """What the harness collects from one document: every key, and each error after its metric."""
    row: dict[str, Any] = {}
    for metric in metrics:
        observed = row[metric.name] = metric.observe(doc, outcome)
        row[f"{metric.name}_stderr"] = None if observed is None else (observed, doc["cluster"])
    return row


def aggregations(metrics: Sequence[Metric]) -> dict[str, Callable[[Sequence[Any]], Any]]:
    """The harness's aggregation for each key of `observations`."""
    table: dict[str, Callable[[Sequence[Any]], Any]] = {}
    for metric in metrics:
        table[metric.name] = metric.value
        table[f"{metric.name}_stderr"] = partial(_stderr_cell, metric)
    return table


def _stderr_cell(metric: Metric, clustered: Sequence[Any]) -> float | str:
    stderr = metric.stderr(clustered)
    return UNDEFINED_STDERR if stderr is None else stderr
