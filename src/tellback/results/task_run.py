"""One model's result on one task, as tables, reports and exports see it."""

from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import dataclass
from functools import cached_property
from operator import itemgetter
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any

from more_itertools import map_reduce

from tellback.models.record import ModelRecord
from tellback.results import kinds, migration
from tellback.results.notes import Note, distinct_notes
from tellback.results.observed import Observed
from tellback.results.outputs import samples_of
from tellback.results.provenance import texts_of
from tellback.results.record import TaskRecord
from tellback.results.scored import LeftOut, Scored
from tellback.results.stored_items import read_items
from tellback.results.unfinished import MOST_UNFINISHED
from tellback.tasks.control_tasks import controls_for, word_limit_of
from tellback.tasks.documents import caption_id, captions_read
from tellback.tasks.metrics import WORDS
from tellback.tasks.options import Options
from tellback.utils.errors import InputError
from tellback.utils.names import step_in
from tellback.utils.words import word_count

if TYPE_CHECKING:
    from tellback.tasks.benchmark import Benchmark, Findings

_KEPT_WHEN_SHOWN = (
    *("name", "varied", "other_set", "whole", "captioning_beside", "control_runs"),
    *("is_out_of_the_race", "_has_its_headline"),
)


@dataclass(frozen=True)
class Beside:
    """A control, or another system, that stands beside a run's headline on the same items."""

    label: str
    observed: Observed
    is_ranked: bool  # a control that sees nothing is never the best
    has_columns: bool = False  # it was run as a task in its own right
    word_limit: int | None = None  # to which each caption was cut


class TaskRun:
    """Its items are read from its folder when they are first needed, unless they are given."""

    def __init__(
        self,
        record: TaskRecord,
        benchmark: "Benchmark",
        scored: Scored | None = None,
        options: Options | None = None,
    ) -> None:
        self.record, self.benchmark = record, benchmark
        self._scored, self._options = scored, options
        self.task, self.definition = record.task, benchmark.task(record.task)
        self.name = record.tested_model or Path(record.files.get("samples", record.task)).stem
        self.varied: tuple[str, str] | None = (
            None  # a factor that differs on purpose, and its value
        )
        self.captioning_beside: TaskRun | None = None  # the latest in the same folder
        self.control_runs: list[TaskRun] = []
        self.other_set: str | None = None  # names its data, where other runs beside it have other
        self.whole = self  # with all its items
        self.beside_others: list[Note] = []
        self.is_out_of_the_race = False  # it stopped on fewer items than those beside it
        self._has_its_headline = True

    def with_record(self, record: TaskRecord) -> "TaskRun":
        """The same result as its folder now has it, without reading anything again."""
        return TaskRun(record, self.benchmark, self._scored, self._options)

    @property
    def scored(self) -> Scored:
        if self._scored is None:
            task, record = self.definition, self.record
            self._scored = read_items(task, record) or Scored.of(task, samples_of(record))
        return self._scored

    @property
    def options(self) -> Options:
        self._options = self._options or self.definition.options.parse(self.record.options)
        return self._options

    @cached_property
    def captioning(self) -> "TaskRun | None":
        """The run in the same folder that made its captions, if that has not been replaced."""
        beside, captioner = self.captioning_beside, self.record.captioner
        if not (beside and captioner and beside.record.model):
            return None
        if beside.record.model.identity != captioner.identity:
            return None
        written = texts_of(beside.scored)
        return beside if captions_read(self.scored.docs).items() <= written.items() else None

    @property
    def bar(self) -> Note | None:
        """Why it has no score. Replies from elsewhere, or an older release's, were not stopped."""
        is_allowed = self.record.options.get("allow_unfinished") or self.record.control_of
        return None if is_allowed else self.whole.scored.bar

    @property
    def notes(self) -> list[Note]:
        """What must be said wherever its numbers are shown."""
        return distinct_notes([*self.whole.own_notes, *self._controls[1], *self.beside_others])

    @property
    def has_score(self) -> bool:
        return all(note.effect != "stops" for note in self.notes)

    def shown(
        self, ids: Container[str] | None, notes: Sequence[Note], without: LeftOut | None = None
    ) -> "TaskRun":
        """The same result as it stands beside others: on the items that they share, if `ids` are
        given, and with the notes on how it differs from them."""
        scored = self.scored
        if ids is not None or without or not self.has_score:
            scored = scored.on(
                scored.replies if ids is None else ids, without, has_score=self.has_score
            )
        run = TaskRun(self.record, self.benchmark, scored, self._options)
        for name in _KEPT_WHEN_SHOWN:
            setattr(run, name, getattr(self, name))
        run.beside_others = [*self.beside_others, *notes]
        return run

    def withhold(self, reasons: Mapping[str, str]) -> "TaskRun":
        """Returns the same result without these metrics, whose test its reader has failed."""
        run = self.shown(None, [])
        run._scored, run.whole = self.scored.withhold(reasons), run
        return run

    def by_metric(self, metric: str, filter_name: str) -> "TaskRun":
        """The same result with another headline, and without what stands beside its own."""
        run = self.shown(None, [])
        if (metric, filter_name) != self.scored.headline:
            run._scored, run._has_its_headline = copy(run.scored), False
            run._scored.headline, run._scored.metric = (
                (metric, filter_name),
                run.scored.metrics[metric],
            )
        return run

    @cached_property
    def own_notes(self) -> list[Note | str]:
        """The notes on this stage alone. Its controls may not have run yet."""
        scored, record, benchmark = self.scored, self.record, self.benchmark
        notes = [
            *filter(None, [self.bar]),
            *scored.alarms,
            *benchmark.remarks_on(scored),
            *record.typed_caveats,
        ]
        split = record.options.get("split")
        is_a_part = self.definition.options.split_is_a_part and not benchmark.keeps_splits_apart
        if is_a_part and split not in (None, "all"):
            notes.append(kinds.SPLIT(split=split))
        reader = record.model.name if record.model else "a model that is not recorded"
        is_unofficial = benchmark.official_reader not in (None, reader)
        if (
            scored.task.is_for_reader
            and is_unofficial
            and not (self.own_title and scored.task.is_own_set(scored.docs))
        ):
            notes.append(kinds.UNOFFICIAL_READER(reader=reader, official=benchmark.official_reader))
        if (then := scored.docs[0]["tellback"]["version"]) != scored.task.version:
            kind = kinds.READ_AGAIN if then in scored.task.same_prompts else kinds.OTHER_PROMPTS
            notes.append(kind(task=self.task, then=str(then), now=str(scored.task.version)))
        return notes

    @cached_property
    def findings(self) -> "Findings":
        if self._has_its_headline:
            return self.benchmark.findings(self)
        found = self.whole.findings
        return type(found)(footnotes=found.footnotes)

    @property
    def controls(self) -> list[Beside]:
        """The results of its control stages."""
        return self._controls[0] if self._has_its_headline else []

    @property
    def beside(self) -> list[Beside]:
        """The controls and other systems that stand beside its headline, ranked ones first."""
        systems, controls = self.findings.systems.items(), self.findings.controls.items()
        found = [Beside(*pair, True) for pair in systems] + [Beside(*p, False) for p in controls]
        return sorted([*found, *self.controls], key=lambda beside: not beside.is_ranked)

    @cached_property
    def _controls(self) -> tuple[list[Beside], list[Note]]:
        scores, notes, alone = migration.control_scores(self.record), list[Note](), []
        found: dict[str, Observed] = {}
        for run in self.control_runs:
            name = str(run.definition.control)
            if not run.record.control_of:
                observed = run.scored.observed(self.scored.headline[1])
                alone.append(Beside(f"{name}: {run.name}", observed, False, has_columns=True))
                continue
            with suppress(InputError):
                if run.definition.has_varying_items:
                    found[name] = run.scored.observed()
                else:
                    scores[name] = scores_by_question(run.scored)
                notes += _unread(run)
        for name, by_id in scores.items():
            pairs = ((doc, by_id.get(doc["id"])) for doc in self.scored.docs)
            found[name] = Observed.of(self.scored.metric, pairs)
        asked = controls_for(self.definition, self.record.options)
        notes += [kinds.CONTROL_LOST(control=_label(name)) for name in asked if name not in found]
        beside = [
            Beside(_label(name), found[name], name != "blind", word_limit=word_limit_of(name))
            for name in sorted(found, key=lambda name: (word_limit_of(name) or 0, name))
        ]
        return beside + alone, notes

    @cached_property
    def caption_lengths(self) -> Observed | None:
        """The words in each caption that it read."""
        docs = {caption_id(doc): doc for doc in self.scored.docs}
        pairs = [
            ({"id": name, "cluster": docs[name]["cluster"], "groups": {}}, word_count(text))
            for name, text in captions_read(docs.values()).items()
        ]
        return Observed.of(WORDS, pairs) if pairs and self.has_score else None

    @property
    def clusters_are(self) -> str:
        """A benchmark that takes images and clips alike says which in its documents."""
        return str(self.whole.scored.docs[0]["tellback"].get("unit") or self.benchmark.clusters_are)

    @property
    def split(self) -> str | None:
        if not self.benchmark.keeps_splits_apart:
            return None
        split: str | None = self.record.options.get("split") or self.scored.docs[0].get("split")
        return split

    @property
    def kind(self) -> tuple[str | None, ...]:
        """Runs of one kind can stand side by side."""
        return self.benchmark.name, self.task, self.split, *self.comparison_key

    @cached_property
    def set_name(self) -> str | None:
        return self.benchmark.set_name(self.whole.scored.docs)

    @property
    def comparison_key(self) -> tuple[str | None, ...]:
        """Runs that differ in this are never set against each other."""
        return self.benchmark.family, self.set_name, self.other_set, self.level

    @property
    def level(self) -> str | None:
        return " ".join(self.varied) if self.varied else None

    @property
    def name_and_level(self) -> str:
        return f"{self.name} ({self.level})" if self.level else self.name

    @cached_property
    def own_title(self) -> str | None:
        """What it is called if it is on a user's own set, or on one that the user has named."""
        title = self.definition.own_title(self.whole.scored.docs, self.record.options)
        return title and title + self.benchmark.variant_of(self.scored)

    @property
    def set_title(self) -> str:
        return self.own_title or self.whole.scored.title + self.benchmark.variant_of(self.scored)

    @property
    def set_apart_as(self) -> str | None:
        """`other_set`, unless its title says as much."""
        return None if (self.own_title or "").startswith(f"{self.other_set} (") else self.other_set

    @property
    def title(self) -> str:
        parts = [self.set_title, self.set_apart_as, self.split, self.level]
        return " · ".join(filter(None, parts))

    @property
    def model(self) -> ModelRecord | None:
        """The model under test, where it is known."""
        return self.record.captioner if self.definition.is_for_reader else self.record.model

    @property
    def step(self) -> int | None:
        steps = [self.record.step, step_in(self.name), self.model and step_in(self.model.name)]
        return next((step for step in steps if isinstance(step, int)), None)

    @cached_property
    def chance(self) -> float | None:
        return self.benchmark.chance(self.scored) if self._has_its_headline else None


def scores_by_question(control: Scored) -> dict[str, Any]:
    """A control may ask each question several times."""
    observed = control.observed()
    ids = (doc.get("request_id", doc["id"]) for doc in observed.items.docs)
    by_id = map_reduce(zip(ids, observed.observations, strict=True), itemgetter(0), itemgetter(1))
    return {name: fmean(values) if values[1:] else values[0] for name, values in by_id.items()}


def _label(control: str) -> str:
    return control.replace("_", " ")


def _unread(run: TaskRun) -> Iterator[Note]:
    scored, name = run.scored, _label(str(run.definition.control))
    count = sum(o.get("unparsed", 0) - o.get("partly_read", 0) for _, o in scored.marked())
    kind, total = (
        kinds.CONTROL_LEFT_OUT if scored.left_out else kinds.CONTROL_UNREAD,
        len(scored.docs),
    )
    if count:
        is_many, unread = count > MOST_UNFINISHED * total, "items, whose replies are unparsed"
        yield kind(count=count, total=total, control=name, what=unread, is_warning=is_many)
    if why := scored.withheld.get(scored.metric.name):
        yield kinds.WITHHELD(metrics=f"the {name} score", why=why)
    for note in run.record.typed_caveats:
        if note.kind == kinds.NO_DOCUMENTS.name:
            yield kinds.CONTROL_LEFT_OUT(
                count=note.count,
                total=note.total,
                control=name,
                what="captions, which gave nothing to ask about",
            )


def link(runs: Sequence[TaskRun]) -> None:
    """Join each stage of one folder to the captioning that fed it, and to its controls."""
    for run in runs:
        record, captioning = run.record, run.definition.captioning
        if captioning and record.captioner and not record.options.get("captions"):
            alike = (other for other in runs if other.record.is_of_result(record))
            run.captioning_beside = next((o for o in alike if o.task == captioning.name), None)
        run.control_runs = [other for other in runs if _is_its_control(other, record)]


def _is_its_control(control: TaskRun, record: TaskRecord) -> bool:
    theirs = control.record
    is_of_its_items = theirs.control_items in (None, record.provenance.questions)
    if theirs.control_of != record.label or not is_of_its_items:
        return False
    # An audit may have left it, with another reader.
    ours, its = (
        (stored.model and stored.model.identity, stored.asked_generation_kwargs)
        for stored in (record, theirs)
    )
    return not control.definition.is_for_reader or ours == its
