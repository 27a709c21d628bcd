"""A stage's replies, parsed and scored, and the metrics and tables computed from them."""

import math
from collections.abc import Callable, Container, Mapping, Sequence, Set
from copy import copy
from dataclasses import replace
from functools import cached_property
from itertools import islice
from typing import Any, TypeVar

from more_itertools import flatten, map_reduce

from tellback.models.generation import Decoding
from tellback.models.reply import Reply
from tellback.results import alarms, kinds
from tellback.results.notes import Note
from tellback.results.observed import Observed
from tellback.results.record import Usage
from tellback.results.unfinished import ALLOW, MAX_UNFINISHED, Unfinished, find_fault
from tellback.tasks.definition import Role, TaskDefinition
from tellback.tasks.documents import Doc, Sample, digest_questions
from tellback.tasks.metrics import SHARE, Metric, Outcome
from tellback.utils.errors import RunError, excerpt, join_few
from tellback.utils.render.cells import Unit, number
from tellback.utils.render.tables import Table
from tellback.utils.stats import MEAN, RATIO, intervals

Replies = Mapping[str, Sequence[str]]  # by document id, one reply for each of its prompts
T = TypeVar("T")
Marked = tuple[Doc, Outcome]
LeftOut = Mapping[str, Set[str]]  # the ids to omit, by metric


class Scored:
    """A task's documents with their replies, which each filter parses and scores on first use."""

    def __init__(
        self,
        task: TaskDefinition,
        docs: Sequence[Doc],
        replies: Replies,
        media: Mapping[str, Sequence[str]] | None = None,
        usage: Usage | None = None,
    ) -> None:
        """Builds the task's metrics and picks the headline. Replies are scored on first use."""
        self.task, self.docs, self._replies, self._media = task, docs, replies, media or {}
        self.usage = usage  # only if the replies have just been generated
        self.metrics = task.build_metrics(docs)
        self.headline = task.choose_headline(list(self.metrics))
        self.metric = self.metrics[self.headline[0]]
        self.title = task.title(docs)
        self._hook_results: dict[object, Any] = {}
        self._readings: dict[str, list[list[Any]]] = {}
        self._marked: dict[str, list[Marked]] = {}
        self._observed: dict[tuple[str, str], Observed] = {}

    @classmethod
    def from_samples(cls, task: TaskDefinition, samples: Sequence[Sample]) -> "Scored":
        """Builds the scored replies from the samples that were loaded from a samples file."""
        replies = {sample.doc["id"]: sample.replies for sample in samples}
        media = {sample.doc["id"]: sample.media for sample in samples}
        return cls(task, [sample.doc for sample in samples], replies, media)

    @cached_property
    def replies(self) -> dict[str, list[Reply]]:
        """Each document's replies by its id, with any reasoning split off."""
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
    def _stamp(self) -> Doc:
        """The metadata that tellback adds to each document, such as the task and its version."""
        return dict(self.docs[0].get("tellback", {})) if self.docs else {}

    @property
    def withheld(self) -> dict[str, str]:
        """The reason for each metric that is withheld because the reader failed a test."""
        return dict(self._stamp.get("withheld", {}))

    @property
    def withheld_for_leniency(self) -> dict[str, str]:
        """The part of `withheld` that applies to every run with this reader."""
        return dict(self._stamp.get("withheld_for_leniency", {}))

    def withhold(self, reasons: Mapping[str, str], *, is_lenient: bool = False) -> "Scored":
        """Returns a copy without these metrics, each of which keeps its first reason. The documents
        record this, so that it holds wherever their replies are scored again."""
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
            if (why := find_fault(self.task, doc, reply))
        }
        return Unfinished(self.task, found, len(self.docs))

    @cached_property
    def answers(self) -> dict[str, list[Reply]]:
        """The replies that filters get: empty if unfinished, and a mean in place of its text."""
        answers = dict(self.replies)
        for doc in self.docs:
            replies = answers[doc["id"]]
            if doc["id"] in self.unfinished.by_id:
                replies = [Reply("") if find_fault(self.task, doc, r) else r for r in replies]
            answers[doc["id"]] = [r if r.mean is None else Reply(f"{r.mean:.6f}") for r in replies]
        return answers

    def samples(self) -> list[Sample]:
        """Returns each document with the replies that filters get, and its media's digests."""
        return [Sample(doc, self.answers[doc["id"]], self.media[doc["id"]]) for doc in self.docs]

    def readings(self, filter_name: str | None = None) -> list[list[Any]]:
        """Returns each document's parsed replies, by default under the headline filter."""
        name = filter_name or self.headline[1]
        if name not in self._readings:
            answers = list(self.answers.values())
            docs = [doc for doc, replies in zip(self.docs, answers, strict=True) for _ in replies]
            parsed = iter(self.task.parse_replies(name, docs, list(flatten(answers))))
            self._readings[name] = [list(islice(parsed, len(replies))) for replies in answers]
        return self._readings[name]

    def marked(self, filter_name: str | None = None) -> list[Marked]:
        """Returns each document with its per-item scores, by default under the headline filter."""
        name = filter_name or self.headline[1]
        if name not in self._marked:
            self._marked[name] = list(zip(self.docs, self._compute_outcomes(name), strict=True))
        return self._marked[name]

    def _compute_outcomes(self, filter_name: str) -> list[Outcome]:
        """Scores each document's parsed replies under a filter. Withheld metrics get None."""
        sources = {m.source or m.name: m for m in reversed(self.metrics.values())}
        blanks = dict.fromkeys(self.withheld.keys() & sources.keys())
        return [
            self._validate(doc, self.task.score_document(doc, readings), sources) | blanks
            for doc, readings in zip(self.docs, self.readings(filter_name), strict=True)
        ]

    def _validate(self, doc: Doc, outcome: Outcome, sources: Mapping[str, Metric]) -> Outcome:
        """Returns the outcome, or raises if it lacks a valid value for one of the metrics."""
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
        """Raises if a document's metric value has the wrong shape or is out of bounds."""
        is_pair, number = isinstance(value, tuple | list), value
        if is_pair != (metric.estimator is RATIO):
            advice = "Give a pair of a numerator and a denominator"
            if is_pair:
                advice = "Give a number, or make its metric a RATIO"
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
        """Every metric and standard error, under the harness's keys, such as "acc,official"."""
        values, groups = {}, {metric.only[0] for metric in self.metrics.values() if metric.only}
        for filter_name in self.task.filters:
            marked = self.marked(filter_name)
            parts = {group: _split_by_label(marked, group) for group in groups}
            for name, metric in self.metrics.items():
                counted = parts[metric.only[0]].get(metric.only[1], []) if metric.only else marked
                value, stderr = estimate_metric(metric, counted)
                values[f"{name},{filter_name}"] = value
                values[f"{name}_stderr,{filter_name}"] = stderr
        return values

    def value(self, name: str) -> float | None:
        """Returns one metric under the headline filter, or None if the task lacks that metric."""
        metric = self.metrics.get(name)
        return estimate_metric(metric, self.marked())[0] if metric else None

    def observed(self, filter_name: str | None = None, name: str | None = None) -> Observed:
        """Returns each item's value of a metric under a filter, by default the headline's."""
        key = name or self.headline[0], filter_name or self.headline[1]
        if key not in self._observed:
            metric = self.metrics[key[0]]
            pairs = ((doc, metric.observe(doc, outcome)) for doc, outcome in self.marked(key[1]))
            self._observed[key] = Observed.of(metric, pairs, self.task.has_varying_items)
        return self._observed[key]

    @property
    def limits(self) -> tuple[float, float]:
        """The lowest and highest value that the headline metric can take."""
        return self.observed().limits

    def score(self, filter_name: str | None = None) -> intervals.Estimate:
        """Returns the headline metric with its interval."""
        return self.observed(filter_name).estimate

    @cached_property
    def items_digest(self) -> str:
        """A digest of the questions. If they were made from replies, it covers the source data."""
        return self._stamp.get("made_from") or digest_questions(self.docs)

    @property
    def groups(self) -> list[str]:
        """The names of the fields by which scores can be broken down, such as `category`."""
        return list(dict.fromkeys(group for doc in self.docs for group in doc["groups"]))

    def by_group(self, group: str) -> dict[str, list[Marked]]:
        """Returns the (document, outcome) pairs for each label of a group, such as `category`."""
        return _split_by_label(self.marked(), group)

    def unit(self, name: str) -> Unit:
        """Returns the unit in which tables show this metric."""
        metric = self.metrics[name]
        if metric.bounds:
            return Unit.AMOUNT if metric.is_amount else Unit.from_is_share(metric.bounds == SHARE)
        return Unit.from_is_share(self.observed(name=metric.name).limits == SHARE)

    def format_cell(self, name: str, value: float | None) -> float | None:
        """Returns a value of this metric as a table cell. A count stays an integer."""
        return value if isinstance(value, int) else number(value, self.unit(name))

    def build_cells(self, name: str, marked: Sequence[Marked]) -> list[float | None]:
        """Returns the table cells of a metric's value and standard error on these documents."""
        value, stderr = estimate_metric(self.metrics[name], marked)
        return [self.format_cell(name, value), self.format_cell(name, stderr)]

    def format_filter_suffix(self, name: str | None = None) -> str:
        """Returns a title's suffix that names the filter, unless the task has only one."""
        return f" ({name or self.headline[1]} filter)" if len(self.task.filters) > 1 else ""

    def group_table(self, group: str, names: Sequence[str]) -> Table:
        """Returns a table of these metrics for each label. The first has its standard error."""
        first, *others = names
        rows = [
            [
                label,
                len(part),
                *self.build_cells(first, part),
                *(self.build_cells(n, part)[0] for n in others),
            ]
            for label, part in self.by_group(group).items()
        ]
        title = f"By {group.replace('_', ' ')}{self.format_filter_suffix()}"
        return Table(title=title, columns=[group, "n", first, "stderr", *others], rows=rows)

    @cached_property
    def alarms(self) -> list[Note]:
        """Warnings about unfinished or unparsed replies, and about filters that disagree."""
        (metric, filter_name), unfinished = self.headline, self.unfinished.by_id
        outcomes = {
            name: {doc["id"]: out for doc, out in self.marked(name) if doc["id"] not in unfinished}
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
            for name, ids in self.list_left_out().items()
            if name == metric or not self.metrics[name].only
        }
        total, scored = len(self.docs), len(self.observed().observations)
        return notes + alarms.warn_of_left_out(self.left_out, by_metric, metric, total, scored)

    @cached_property
    def left_out(self) -> list[str]:
        """The ids that metrics omit because the reply is unparsed or only partly parsed."""
        return [
            doc["id"]
            for doc, outcome in self.marked()
            if outcome.get("partly_read")
            or (outcome.get("unparsed") and self.metric.observe(doc, outcome) is None)
        ]

    @property
    def has_untested_scores(self) -> bool:
        """Whether any score was reported by another tool, and cannot be recomputed from items."""
        return False

    @property
    def no_score_reason(self) -> Note | None:
        """The note that withholds the score, unless the user allows unfinished replies."""
        ids, total = self.unfinished.by_id, len(self.docs)
        if self.unfinished.prevents_score(len(ids), total):
            return kinds.NO_SCORE(ids, total=total, state="unfinished or missing")
        has_gold = any(doc["target"] is not None for doc in self.docs)
        if has_gold and len(self.left_out) > MAX_UNFINISHED * total:
            return kinds.NO_SCORE(self.left_out, total=total, state="unparsed and left out")
        return None

    def check(
        self, decoding: Decoding | None, *, allow: str = ALLOW, role: Role | None = None
    ) -> None:
        """Raises, with a remedy, if too many replies are unfinished or left out."""
        self.unfinished.check(decoding, allow=allow, role=role)
        if self.no_score_reason:
            first = self.left_out[0]
            raise RunError(
                f"{self.task.name} has no score, because {len(self.left_out)} of {len(self.docs)} "
                f"replies are unparsed, and leaving their items out could flatter the model: "
                f"{join_few(self.left_out)}. For example, {first}: "
                f"{excerpt(self.replies[first][0], 160)}. To score the others alone, add {allow}"
            )

    def warn_of_cut_off(self, limit: int) -> list[Note]:
        """Returns a note on cut-off replies, unless a reader is meant to stop after its answer."""
        is_brief = "options" in self.docs[0] or self.task.config.get("reads_only_whole_answers")
        if self.task.is_for_reader and self.task.is_scored and is_brief:
            return []
        return alarms.warn_of_cut_off(self.replies, self.unfinished, limit)

    def restrict(
        self, ids: Container[str], without: LeftOut | None = None, *, has_score: bool = True
    ) -> "Scored":
        """Returns a view of only these documents. `without` names further ids for each metric."""
        return _Subset(self, ids, without or {}, has_score=has_score)

    def call_hook(self, hook: Callable[["Scored"], T]) -> T:
        """Returns what a benchmark's hook gives for these replies, calling each hook only once."""
        if hook not in self._hook_results:
            self._hook_results[hook] = hook(self)
        result: T = self._hook_results[hook]
        return result

    def with_headline(self, metric: str, filter_name: str) -> "Scored":
        """Returns the same replies and outcomes, with this metric and filter as the headline."""
        other = copy(self)
        other._hook_results = {}
        other.headline, other.metric = (metric, filter_name), self.metrics[metric]
        return other

    def list_left_out(self) -> dict[str, list[str]]:
        """Returns the ids of `left_out` that each metric omits."""
        ids = set(self.left_out)
        marked = [pair for pair in self.marked() if pair[0]["id"] in ids]
        return {
            name: [doc["id"] for doc, outcome in marked if metric.observe(doc, outcome) is None]
            for name, metric in self.metrics.items()
        }


class _Subset(Scored):
    """A view of some of the documents, which reuses the outcomes of the whole."""

    def __init__(
        self, whole: Scored, ids: Container[str], without: LeftOut, *, has_score: bool
    ) -> None:
        """Builds a view of `whole` on these ids. `without` names ids to omit for each metric."""
        docs = [doc for doc in whole.docs if doc["id"] in ids]
        super().__init__(whole.task, docs, {})
        self._whole, self._ids, self._has_score = whole, ids, has_score
        self.metrics, self.metric, self.title = whole.metrics, whole.metric, whole.title
        self.headline, self._omitted = whole.headline, without or getattr(whole, "_omitted", {})

    @cached_property
    def replies(self) -> dict[str, list[Reply]]:
        return {doc["id"]: self._whole.replies[doc["id"]] for doc in self.docs}

    @cached_property
    def media(self) -> dict[str, Sequence[str]]:
        return {doc["id"]: self._whole.media[doc["id"]] for doc in self.docs}

    def _compute_outcomes(self, filter_name: str) -> list[Outcome]:
        """Returns the whole run's outcomes for this subset's documents, without scoring again."""
        marked = self._whole.marked(filter_name)
        return [outcome for doc, outcome in marked if doc["id"] in self._ids]

    def observed(self, filter_name: str | None = None, name: str | None = None) -> Observed:
        """Returns a metric's per-item values except the omitted, or none if there is no score."""
        observed = super().observed(filter_name, name)
        if omitted := self._omitted.get(observed.metric.name):
            pairs = zip(observed.items.docs, observed.observations, strict=True)
            observed = Observed.of(observed.metric, (p for p in pairs if p[0]["id"] not in omitted))
        if self._has_score:
            return observed
        return replace(Observed.of(observed.metric, []), limits=observed.limits)

    def value(self, name: str) -> float | None:
        """Returns one metric on this subset, or None if the task lacks that metric."""
        return self.observed(name=name).estimate.value if name in self.metrics else None


def _split_by_label(marked: Sequence[Marked], group: str) -> dict[str, list[Marked]]:
    """Groups (document, outcome) pairs by their label in a group, such as `category`."""
    labelled = [pair for pair in marked if group in pair[0]["groups"]]
    return dict(sorted(map_reduce(labelled, lambda pair: pair[0]["groups"][group]).items()))


def estimate_metric(metric: Metric, marked: Sequence[Marked]) -> tuple[float | None, float | None]:
    """Returns a metric's value and its clustered standard error."""
    clustered = [
        (observed, doc["cluster"])
        for doc, outcome in marked
        if (observed := metric.observe(doc, outcome)) is not None
    ]
    return metric.value(observed for observed, _ in clustered), metric.stderr(clustered)
