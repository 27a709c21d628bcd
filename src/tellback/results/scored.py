"""Replies that have been read and marked, and the numbers and tables made of them."""

import math
from collections.abc import Container, Mapping, Sequence, Set
from copy import copy
from dataclasses import replace
from functools import cached_property
from itertools import islice
from typing import Any

from more_itertools import flatten, map_reduce

from tellback.models.generation import Decoding
from tellback.models.reply import Reply
from tellback.results import alarms, kinds
from tellback.results.notes import Note
from tellback.results.observed import Observed
from tellback.results.record import Usage
from tellback.results.unfinished import ALLOW, MOST_UNFINISHED, Unfinished, reason
from tellback.tasks.definition import Role, TaskDefinition
from tellback.tasks.documents import Doc, Sample, digest_questions
from tellback.tasks.metrics import SHARE, Metric, Outcome
from tellback.utils.errors import RunError, excerpt, join_few
from tellback.utils.render.cells import Unit, number
from tellback.utils.render.tables import Table
from tellback.utils.stats import MEAN, RATIO, intervals

Replies = Mapping[str, Sequence[str]]  # by document id, one reply for each of its prompts
Marked = tuple[Doc, Outcome]
LeftOut = Mapping[str, Set[str]]  # the ids that a metric passes over, by its name


class Scored:
    """The one scoring path. Each reply is read once for each filter, when that is first needed."""

    def __init__(
        self,
        task: TaskDefinition,
        docs: Sequence[Doc],
        replies: Replies,
        media: Mapping[str, Sequence[str]] | None = None,
        usage: Usage | None = None,
    ) -> None:
        self.task, self.docs, self._replies, self._media = task, docs, replies, media or {}
        self.usage = usage  # where the replies have just been asked for
        self.metrics = task.metrics(docs)
        self.headline = task.headline(list(self.metrics))
        self.metric = self.metrics[self.headline[0]]
        self.title = task.title(docs)
        self._readings: dict[str, list[list[Any]]] = {}
        self._marked: dict[str, list[Marked]] = {}
        self._observed: dict[tuple[str, str], Observed] = {}

    @classmethod
    def from_samples(cls, task: TaskDefinition, samples: Sequence[Sample]) -> "Scored":
        replies = {sample.doc["id"]: sample.replies for sample in samples}
        media = {sample.doc["id"]: sample.media for sample in samples}
        return cls(task, [sample.doc for sample in samples], replies, media)

    @cached_property
    def replies(self) -> dict[str, list[Reply]]:
        known = self.task.find_known_replies(self.docs)
        return {
            doc["id"]: known.get(doc["id"])
            or [
                reply if isinstance(reply, Reply) else Reply(reply).split_off_reasoning()
                for reply in self._replies[doc["id"]]
            ]
            for doc in self.docs
        }

    @property
    def withheld(self) -> Mapping[str, str]:
        """Why each metric is withheld whose test the reader failed. The documents record this, so
        that it holds wherever their replies are scored again."""
        return self._read_reasons("withheld")

    @property
    def withheld_for_leniency(self) -> Mapping[str, str]:
        """Those of them that hold for any run with this reader."""
        return self._read_reasons("withheld_for_leniency")

    def _read_reasons(self, key: str) -> Mapping[str, str]:
        stamp = self.docs[0].get("tellback", {}) if self.docs else {}
        reasons: Mapping[str, str] = stamp.get(key, {})
        return reasons

    def withhold(self, reasons: Mapping[str, str], *, is_lenient: bool = False) -> "Scored":
        """Returns the same replies without these metrics. A metric keeps its first reason."""
        added = {"withheld": {**reasons, **self.withheld}}
        if is_lenient:
            added["withheld_for_leniency"] = {**reasons, **self.withheld_for_leniency}
        docs = [doc | {"tellback": doc["tellback"] | added} for doc in self.docs]
        return Scored(self.task, docs, self.replies, self.media, self.usage)

    @cached_property
    def media(self) -> dict[str, Sequence[str]]:
        """The digests of each document's images, or of those that its caption was written about."""
        return {
            doc["id"]: self._media.get(doc["id"]) or doc.get("inputs", {}).get("described", [])
            for doc in self.docs
        }

    @cached_property
    def unfinished(self) -> Unfinished:
        """The replies that were cut off or refused. The filters get them as empty replies."""
        found = {
            doc["id"]: (why, reply)
            for doc in self.docs
            for reply in self.replies[doc["id"]]
            if (why := reason(self.task, doc, reply))
        }
        return Unfinished(self.task, found, len(self.docs))

    @cached_property
    def answers(self) -> dict[str, list[Reply]]:
        """The replies as filters and later stages get them. An unfinished one is empty, and one
        with a mean rating is that number."""
        answers, found = dict(self.replies), self.unfinished.found
        for doc in (doc for doc in self.docs if doc["id"] in found):
            replies = answers[doc["id"]]
            answers[doc["id"]] = [Reply("") if reason(self.task, doc, r) else r for r in replies]
        for name, replies in answers.items():
            if any(reply.mean is not None for reply in replies):
                answers[name] = [r if r.mean is None else Reply(f"{r.mean:.6f}") for r in replies]
        return answers

    def samples(self) -> list[Sample]:
        return [Sample(doc, self.answers[doc["id"]], self.media[doc["id"]]) for doc in self.docs]

    def readings(self, filter_name: str | None = None) -> list[list[Any]]:
        """For each document, what the filter made of each of its replies."""
        name = filter_name or self.headline[1]
        if name not in self._readings:
            answers = list(self.answers.values())
            docs = [doc for doc, replies in zip(self.docs, answers, strict=True) for _ in replies]
            read = iter(self.task.read(name, docs, list(flatten(answers))))
            self._readings[name] = [list(islice(read, len(replies))) for replies in answers]
        return self._readings[name]

    def marked(self, filter_name: str | None = None) -> list[Marked]:
        """Each document with its outcome, under the headline filter unless one is named."""
        name = filter_name or self.headline[1]
        if name not in self._marked:
            self._marked[name] = list(zip(self.docs, self._outcomes(name), strict=True))
        return self._marked[name]

    def _outcomes(self, filter_name: str) -> list[Outcome]:
        sources = {m.source or m.name: m for m in reversed(self.metrics.values())}
        blanks = dict.fromkeys(self.withheld.keys() & sources.keys())
        return [
            self._checked(doc, self.task.outcome(doc, readings), sources) | blanks
            for doc, readings in zip(self.docs, self.readings(filter_name), strict=True)
        ]

    def _checked(self, doc: Doc, outcome: Outcome, sources: Mapping[str, Metric]) -> Outcome:
        for key, metric in sources.items():
            if isinstance(value := outcome.get(key, math.nan), float) and not math.isfinite(value):
                raise self.task.error(
                    f"`process_results` gave no finite `{key}` for the document {doc['id']}. "
                    "Give a number, or None to leave the document out of that metric."
                )
            if value is not None and (metric.estimator is MEAN or metric.estimator is RATIO):
                self._check_value(doc, key, metric, value)
        return outcome

    def _check_value(self, doc: Doc, key: str, metric: Metric, value: Any) -> None:
        is_pair, number = isinstance(value, tuple | list), value
        if is_pair != (metric.estimator is RATIO):
            wanted = "a pair of a numerator and a denominator"
            advice = "Give a number, or make its metric a RATIO" if is_pair else f"Give {wanted}"
            raise self.task.error(f"`{key}` is {value} for the document {doc['id']}. {advice}.")
        if is_pair:
            number = value[0] / value[1] if value[1] else None
        bounds = metric.bounds if number is not None else None
        if bounds and not bounds[0] <= round(float(number), 9) <= bounds[1]:
            raise self.task.error(
                f"`{key}` is {value} for the document {doc['id']}, outside its metric's bounds "
                f"of {bounds[0]} to {bounds[1]}. Correct the value or the bounds."
            )

    @cached_property
    def values(self) -> dict[str, float | None]:
        """Every metric and standard error, keyed as the harness keys them."""
        values = {}
        for filter_name in self.task.filters:
            marked = self.marked(filter_name)
            groups = {metric.only[0] for metric in self.metrics.values() if metric.only}
            parts = {group: _by_label(marked, group) for group in groups}
            for name, metric in self.metrics.items():
                counted = parts[metric.only[0]].get(metric.only[1], []) if metric.only else marked
                value, stderr = estimate_metric(metric, counted)
                values[f"{name},{filter_name}"] = value
                values[f"{name}_stderr,{filter_name}"] = stderr
        return values

    def value(self, name: str) -> float | None:
        """One metric under the headline filter."""
        return (
            estimate_metric(self.metrics[name], self.marked())[0] if name in self.metrics else None
        )

    def observed(self, filter_name: str | None = None, name: str | None = None) -> Observed:
        """For one metric under one filter, by default those of the headline."""
        key = name or self.headline[0], filter_name or self.headline[1]
        if key not in self._observed:
            metric = self.metrics[key[0]]
            pairs = ((doc, metric.observe(doc, outcome)) for doc, outcome in self.marked(key[1]))
            self._observed[key] = Observed.of(metric, pairs, self.task.has_varying_items)
        return self._observed[key]

    @property
    def limits(self) -> tuple[float, float]:
        return self.observed().limits

    def score(self, filter_name: str | None = None) -> intervals.Estimate:
        """The headline metric with its interval."""
        return self.observed(filter_name).estimate

    @cached_property
    def items_digest(self) -> str:
        """A digest of the questions. If they were made from replies, it covers the source data."""
        made_from: str | None = self.docs[0].get("tellback", {}).get("made_from")
        return made_from or digest_questions(self.docs)

    @property
    def groups(self) -> list[str]:
        return list(dict.fromkeys(group for doc in self.docs for group in doc["groups"]))

    def by_group(self, group: str) -> dict[str, list[Marked]]:
        return _by_label(self.marked(), group)

    def unit(self, name: str) -> Unit:
        """That in which every table shows this metric."""
        metric = self.metrics[name]
        if metric.bounds:
            return Unit.AMOUNT if metric.is_amount else Unit.from_is_share(metric.bounds == SHARE)
        return Unit.from_is_share(self.observed(name=metric.name).limits == SHARE)

    def cell(self, name: str, value: float | None) -> float | None:
        """A value of this metric for a table. A count stays whole."""
        return value if isinstance(value, int) else number(value, self.unit(name))

    def cells(self, name: str, marked: Sequence[Marked]) -> list[float | None]:
        """A metric's value on these documents, and the error that every table shows."""
        value, stderr = estimate_metric(self.metrics[name], marked)
        return [self.cell(name, value), self.cell(name, stderr)]

    def under_filter(self, name: str | None = None) -> str:
        """Words for a title. A task's only filter needs no name."""
        return f" ({name or self.headline[1]} filter)" * (len(self.task.filters) > 1)

    def group_table(self, group: str, names: Sequence[str]) -> Table:
        """A row for each label: the first metric with its error, then the others."""
        first, *others = names
        return Table(
            title=f"By {group.replace('_', ' ')}{self.under_filter()}",
            columns=[group, "n", first, "stderr", *others],
            rows=[
                [
                    *(label, len(part), *self.cells(first, part)),
                    *(self.cell(n, estimate_metric(self.metrics[n], part)[0]) for n in others),
                ]
                for label, part in self.by_group(group).items()
            ],
        )

    @cached_property
    def alarms(self) -> list[Note]:
        """Warnings about unfinished or unparsed replies, and about filters that disagree."""
        (metric, filter_name), unfinished = self.headline, self.unfinished.found
        outcomes = {
            name: {
                d["id"]: outcome for d, outcome in self.marked(name) if d["id"] not in unfinished
            }
            for name in self.task.filters
        }
        notes = self.unfinished.alarms()
        notes += alarms.warn_of_parsing(outcomes, filter_name, self.replies)
        notes += alarms.warn_of_withheld(self.metrics, self.withheld)
        if not self.left_out:
            return notes
        # The notes on left-out items already count the unparsed replies.
        notes = [n for n in notes if n.kind != kinds.UNREAD.name or n.level == "warning"]
        by_metric = {
            name: ids
            for name, ids in self.left_out_by_metric().items()
            if name == metric or not self.metrics[name].only
        }
        total, scored = len(self.docs), len(self.observed().observations)
        return notes + alarms.warn_of_left_out(self.left_out, by_metric, metric, total, scored)

    @cached_property
    def left_out(self) -> list[str]:
        """The items that metrics pass over because their reply cannot be read, or only in part.
        Leaving out the hardest ones would flatter a model."""
        return [
            doc["id"]
            for doc, outcome in self.marked()
            if outcome.get("partly_read")
            or (outcome.get("unparsed") and self.metric.observe(doc, outcome) is None)
        ]

    @property
    def no_score_reason(self) -> Note | None:
        """Why it has no score, unless the user allows for that."""
        found, total = self.unfinished.found, len(self.docs)
        if self.unfinished.bars_a_score(len(found), total):
            return kinds.NO_SCORE(found, total=total, state="unfinished or missing")
        has_gold = any(doc["target"] is not None for doc in self.docs)
        if has_gold and len(self.left_out) > MOST_UNFINISHED * total:
            return kinds.NO_SCORE(self.left_out, total=total, state="unparsed and left out")
        return None

    def check(
        self, decoding: Decoding | None, *, allow: str = ALLOW, role: Role | None = None
    ) -> None:
        """Raises where `bar` has a note, with the remedy."""
        self.unfinished.check(decoding, allow=allow, role=role)
        if self.no_score_reason:
            first = self.left_out[0]
            raise RunError(
                f"{self.task.name} has no score, because {len(self.left_out)} of {len(self.docs)} "
                f"replies are unparsed, and leaving their items out could flatter the model: "
                f"{join_few(self.left_out)}. For example, {first}: "
                f"{excerpt(self.replies[first][0], 160)}. To score the others alone, add {allow}"
            )

    def notes_on_cut_off(self, limit: int) -> list[Note]:
        """A reader is meant to stop after its letter or verdict, so such a cut is no news."""
        is_brief = "options" in self.docs[0] or self.task.config.get("reads_only_whole_answers")
        if self.task.is_for_reader and self.task.is_scored and is_brief:
            return []
        return alarms.warn_of_cut_off(self.replies, self.unfinished, limit)

    def restrict(
        self, ids: Container[str], without: LeftOut | None = None, *, has_score: bool = True
    ) -> "Scored":
        """The same marks, for only these documents."""
        return _Part(self, ids, without or {}, has_score=has_score)

    def with_headline(self, metric: str, filter_name: str) -> "Scored":
        """Returns the same replies and outcomes, with this metric and filter as the headline."""
        other = copy(self)
        other.headline, other.metric = (metric, filter_name), self.metrics[metric]
        return other

    def left_out_by_metric(self) -> dict[str, list[str]]:
        """A metric such as the share of unparsed replies passes over none of `left_out`."""
        ids = set(self.left_out)
        marked = [pair for pair in self.marked() if pair[0]["id"] in ids] if ids else []
        return {
            name: [doc["id"] for doc, outcome in marked if metric.observe(doc, outcome) is None]
            for name, metric in self.metrics.items()
        }


class _Part(Scored):
    def __init__(
        self, whole: Scored, ids: Container[str], without: LeftOut, *, has_score: bool
    ) -> None:
        docs = [doc for doc in whole.docs if doc["id"] in ids]
        super().__init__(whole.task, docs, {})
        self._whole, self._ids, self._has_score = whole, ids, has_score
        self.metrics, self.metric, self.title = whole.metrics, whole.metric, whole.title
        self.headline, self._without = whole.headline, without or getattr(whole, "_without", {})

    @cached_property
    def replies(self) -> dict[str, list[Reply]]:
        return {doc["id"]: self._whole.replies[doc["id"]] for doc in self.docs}

    @cached_property
    def media(self) -> dict[str, Sequence[str]]:
        return {doc["id"]: self._whole.media[doc["id"]] for doc in self.docs}

    def _outcomes(self, filter_name: str) -> list[Outcome]:
        return [
            outcome for doc, outcome in self._whole.marked(filter_name) if doc["id"] in self._ids
        ]

    def observed(self, filter_name: str | None = None, name: str | None = None) -> Observed:
        found = super().observed(filter_name, name)
        if without := self._without.get(found.metric.name):
            pairs = zip(found.items.docs, found.observations, strict=True)
            found = Observed.of(found.metric, (p for p in pairs if p[0]["id"] not in without))
        return (
            found
            if self._has_score
            else replace(Observed.of(found.metric, []), limits=found.limits)
        )

    def value(self, name: str) -> float | None:
        return self.observed(name=name).estimate.value if name in self.metrics else None


def _by_label(marked: Sequence[Marked], group: str) -> dict[str, list[Marked]]:
    labelled = [pair for pair in marked if group in pair[0]["groups"]]
    return dict(sorted(map_reduce(labelled, lambda pair: pair[0]["groups"][group]).items()))


def estimate_metric(metric: Metric, marked: Sequence[Marked]) -> tuple[float | None, float | None]:
    """A metric's value and its clustered standard error."""
    clustered = [
        (observed, doc["cluster"])
        for doc, outcome in marked
        if (observed := metric.observe(doc, outcome)) is not None
    ]
    return metric.value(observed for observed, _ in clustered), metric.stderr(clustered)
