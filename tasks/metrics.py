"""Metrics: how the per-document outcomes of a task become its reported numbers."""

import logging
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from math import inf
from typing import Any

from tellback.tasks.documents import Doc
from tellback.utils.stats import MEAN, Estimator, intervals
from tellback.utils.words import count_words

logger = logging.getLogger(__name__)

Outcome = dict[str, Any]
SHARE, AMOUNT = (0.0, 1.0), (0.0, inf)
_MAX_GROUP_METRICS = 64
_FULL_NAMES = {
    "acc": "accuracy",
    "mae": "mean absolute error",
    "spearman": "Spearman correlation",
    "kendall": "Kendall's tau-b",
    "pearson": "Pearson correlation",
}


@dataclass(frozen=True)
class Metric:
    """One reported number. Documents whose outcome is None for it do not count towards it."""

    name: str
    estimator: Estimator = MEAN
    higher_is_better: bool | None = True
    source: str | None = None  # the outcome's key, where it is not the metric's name
    only: tuple[str, str] | None = None  # a group and the label that a document must have in it
    bounds: tuple[float, float] | None = None  # the lowest and highest values that it can take

    @property
    def is_amount(self) -> bool:
        """Whether this is a mean count with no better direction, such as a caption's length."""
        return self.bounds == AMOUNT and self.higher_is_better is None

    @property
    def axis_title(self) -> str:
        name = _FULL_NAMES.get(self.name, self.name.replace("_", " "))
        return f"{name} (lower is better)" if self.higher_is_better is False else name

    def observe(self, doc: Doc, outcome: Outcome) -> Any:
        """Returns a document's value for this metric, or None if the document does not count."""
        if self.only and doc["groups"].get(self.only[0]) != self.only[1]:
            return None
        return outcome[self.source or self.name]

    def infer_bounds(self, observations: Iterable[Any]) -> tuple[float, float]:
        """Returns the bounds. If none are declared, a mean of zeros and ones has 0 and 1."""
        if self.bounds:
            return self.bounds
        is_mean = self.estimator is MEAN and self.higher_is_better
        is_share = is_mean and all(x in (0, 1) for x in observations)
        return SHARE if is_share else self.estimator.bounds

    def value(self, observations: Iterable[Any]) -> float | None:
        """Aggregates the per-document values into the metric, skipping None."""
        return self.estimator.value([x for x in observations if x is not None])

    def stderr(self, clustered: Iterable[Sequence[Any] | None]) -> float | None:
        """Computes the standard error from (observation, cluster) pairs."""
        pairs = [pair for pair in clustered if pair is not None and pair[0] is not None]
        if self.estimator.stderr is None:
            return None
        observations, clusters = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
        stderr = self.estimator.stderr(observations, clusters)
        if stderr is None or round(stderr, 12) > 0:
            return stderr
        # An error of 0 would claim certainty, so it is derived from the interval.
        return self.estimate(observations, clusters, self.infer_bounds(observations)).stderr

    def estimate(
        self, observations: Sequence[Any], clusters: Sequence[str], limits: tuple[float, float]
    ) -> intervals.Estimate:
        """Returns the metric's value with its cluster-robust standard error and interval."""
        if self.is_amount:  # unlike equal scores, equal lengths need no widened interval
            limits = self.estimator.bounds
        return intervals.estimate_with_interval(self.estimator, observations, clusters, limits)


WORDS = Metric("words", higher_is_better=None, bounds=AMOUNT)


def describe_direction(higher_is_better: bool | None) -> str:
    """Returns a suffix for a title, such as "; higher is better"."""
    return {True: "; higher is better", False: "; lower is better", None: ""}[higher_is_better]


def share(name: str, higher_is_better: bool = True) -> Metric:
    """Returns a metric that is a mean from 0 to 1."""
    return Metric(name, higher_is_better=higher_is_better, bounds=SHARE)


def per_group(metric: Metric, docs: Sequence[Doc], group: str, infix: str = "") -> list[Metric]:
    """Repeats a metric for each label of a group, as `<metric>_<infix><label>`."""
    labels = sorted({doc["groups"][group] for doc in docs if group in doc["groups"]})
    if not labels:
        logger.warning("No document has the group '%s', so it has no metrics.", group)
    if len(labels) > _MAX_GROUP_METRICS:
        return []
    metrics: dict[str, Metric] = {}
    for label in labels:
        name = f"{metric.name}_{infix}" + re.sub(r"\W+", "_", label.lower()).strip("_")
        while name in metrics:
            name += "_"
        source = metric.source or metric.name
        metrics[name] = replace(metric, name=name, source=source, only=(group, label))
    return list(metrics.values())


def per_every_group(metrics: Sequence[Metric], docs: Sequence[Doc]) -> list[Metric]:
    """Repeats each metric for every label of every group, as `<metric>_<group>_<label>`."""
    groups = dict.fromkeys(group for doc in docs for group in doc["groups"])
    return [m for g in groups for metric in metrics for m in per_group(metric, docs, g, f"{g}_")]


def score_text(_: Doc, readings: Sequence[object]) -> Outcome:
    """Returns the default outcome, for a stage that only writes text for a later one."""
    text = str(readings[0] or "").strip()
    return {"words": count_words(text), "empty": int(not text), "picked": text}


def build_text_metrics(_: Sequence[Doc]) -> list[Metric]:
    """Returns the metrics of an unscored text stage: mean word count and share of empty replies."""
    return [WORDS, share("empty", False)]
