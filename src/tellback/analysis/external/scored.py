"""Adapts another tool's logged scores to the `Scored` interface, which tables and tests use."""

import math
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from tellback.analysis.external.files import MetricKey
from tellback.analysis.external.samples import LoggedReply, hash_content
from tellback.analysis.external.verification import VerifiedScore
from tellback.models.reply import Reply
from tellback.results.notes import Note
from tellback.results.observed import Items, Observed
from tellback.results.scored import LeftOut, Scored
from tellback.tasks.definition import TaskDefinition
from tellback.tasks.documents import Doc
from tellback.tasks.metrics import Outcome


class ExternalScored(Scored):
    """Reads each item's values from a log, instead of computing them from the replies."""

    def __init__(
        self,
        task: TaskDefinition,
        docs: Sequence[Doc],
        scores: Mapping[MetricKey, VerifiedScore],
        read_replies: Callable[[], Mapping[str, LoggedReply]],
        whole: "ExternalScored | None" = None,  # the run of which this is a subset
    ) -> None:
        super().__init__(task, docs, {})
        self._scores, self._read_replies, self._whole = scores, read_replies, whole

    @cached_property
    def _logged_replies(self) -> Mapping[str, LoggedReply]:
        return self._read_replies()

    @cached_property
    def replies(self) -> dict[str, list[Reply]]:
        ids = (doc["id"] for doc in self.docs)
        return {name: list(map(Reply, self._logged_replies[name].texts)) for name in ids}

    @cached_property
    def items_digest(self) -> str:
        return hash_content(sorted(doc["id"] for doc in self.docs))

    # The other tool has parsed the replies, so tellback has nothing to say about them.

    @cached_property
    def alarms(self) -> list[Note]:
        return []

    @cached_property
    def left_out(self) -> list[str]:
        return []

    @property
    def no_score_reason(self) -> Note | None:
        return None

    def observed(self, filter_name: str | None = None, name: str | None = None) -> Observed:
        key = MetricKey(name or self.headline[0], filter_name or self.headline[1])
        if key not in self._observed:
            observed = self._build_observed(key)
            if observed.is_untested and self._whole:
                items = self._whole.observed(key.filter, key.metric).items
                observed = replace(observed, untested_items=items)
            self._observed[key] = observed
        return self._observed[key]

    @property
    def has_untested_scores(self) -> bool:
        return any(score.untested_value is not None for score in self._scores.values())

    def _build_observed(self, key: MetricKey) -> Observed:
        metric, score = self.metrics[key.metric], self._scores.get(key)
        limits = metric.bounds or metric.estimator.bounds
        if score is None:
            return Observed(metric, Items([]), [], limits)
        if score.values is None:
            return Observed(metric, Items(self.docs), [], limits, False, score.untested_value)
        counted = np.flatnonzero(~np.isnan(score.values))
        items = Items([self.docs[index] for index in counted.tolist()])
        values = score.values[counted].tolist()
        return Observed(metric, items, values, limits, False, score.untested_value)

    def value(self, name: str) -> float | None:
        return self.observed(name=name).estimate.value if name in self.metrics else None

    def _compute_outcomes(self, filter_name: str) -> list[Outcome]:
        """Returns each item's verified values and its filtered reply."""
        outcomes: list[Outcome] = [
            {"picked": self._logged_replies[doc["id"]].filtered.get(filter_name)}
            | dict.fromkeys(self.metrics)
            for doc in self.docs
        ]
        for key, score in self._scores.items():
            if key.filter == filter_name and score.values is not None:
                for outcome, value in zip(outcomes, score.values.tolist(), strict=True):
                    outcome[key.metric] = None if math.isnan(value) else value
        return outcomes

    def restrict(
        self, ids: Container[str], without: LeftOut | None = None, *, has_score: bool = True
    ) -> Scored:
        """Returns the scores on only these items. An untested score cannot be recomputed, so it
        keeps the value of the whole run."""
        kept = [index for index, doc in enumerate(self.docs) if doc["id"] in ids]
        scores = {
            key: score if score.values is None else replace(score, values=score.values[kept])
            for key, score in self._scores.items()
        }
        docs = [self.docs[index] for index in kept]
        subset = ExternalScored(
            self.task, docs, scores, lambda: self._logged_replies, self._whole or self
        )
        return subset.with_headline(*self.headline)
