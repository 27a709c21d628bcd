"""A benchmark with its hooks, and one checkpoint's result on one of its tasks.

The two classes refer to each other. Hooks import every record that they need from this module.
"""

from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from random import Random
from typing import Any, Literal

from tellback.captions.mcqa import Question
from tellback.captions.reader_checks import ReaderTest as ReaderTest
from tellback.models.record import ModelRecord
from tellback.results import kinds
from tellback.results.controls import Baseline, score_controls
from tellback.results.notes import Note, Notes, deduplicate_notes
from tellback.results.observed import Observed
from tellback.results.outputs import load_samples
from tellback.results.provenance import collect_reply_texts
from tellback.results.record import TaskRecord
from tellback.results.scored import LeftOut, Replies
from tellback.results.scored import Scored as Scored
from tellback.results.stored_items import read_items
from tellback.stage import Stage as Stage
from tellback.tasks.control_tasks import derive_control_task, parse_word_limit
from tellback.tasks.definition import TaskDefinition
from tellback.tasks.documents import Doc, Documents, collect_input_captions, get_caption_id
from tellback.tasks.hook_records import CalibrationFlags as CalibrationFlags
from tellback.tasks.hook_records import ExportFlags as ExportFlags
from tellback.tasks.hook_records import Findings as Findings
from tellback.tasks.hook_records import ItemView as ItemView
from tellback.tasks.hook_records import Submission as Submission
from tellback.tasks.hook_records import Summary as Summary
from tellback.tasks.hook_records import TaskChoice as TaskChoice
from tellback.tasks.metrics import WORDS
from tellback.tasks.options import Options
from tellback.utils.errors import unknown_name_error
from tellback.utils.files import to_json
from tellback.utils.names import parse_training_step
from tellback.utils.plots import Plot
from tellback.utils.records import Row
from tellback.utils.render.cells import Interval
from tellback.utils.render.tables import Table, to_csv
from tellback.utils.words import count_words


@dataclass(frozen=True, eq=False)
class TaskRun:
    """One checkpoint's result on one task. Its items are read from its folder on first use."""

    record: TaskRecord
    benchmark: "Benchmark"
    given_scored: Scored | None = None  # its items, if they are in memory already
    given_options: Options | None = None
    # Other stages of its folder:
    captioning_beside: "TaskRun | None" = None  # the latest, which may not be the one that it read
    control_runs: "Sequence[TaskRun]" = ()
    # Its place among the runs that it is shown with:
    given_name: str | None = None
    other_set: str | None = None  # its data set's name, if other runs are on another set
    varied: tuple[str, str] | None = None  # a factor that differs on purpose, and its level
    original: "TaskRun | None" = None  # the run with all its items, if this is a view of one
    beside_others: Sequence[Note] = ()  # on how it differs from the other runs
    is_out_of_the_race: bool = False  # a race stopped it on fewer items than the others
    shows_whole_score: bool = False  # its cells are on all its items, and its ranks on these
    has_own_headline: bool = True

    def replace(self, **changes: Any) -> "TaskRun":
        """Returns a copy with these fields changed, which shares any items read so far."""
        changes.setdefault("given_scored", vars(self).get("scored", self.given_scored))
        return replace(self, **changes)

    def restrict(
        self, ids: Container[str] | None, left_out: LeftOut | None = None, **changes: Any
    ) -> "TaskRun":
        """Returns a view of the run on only these items, or on all if `ids` is None, and with these
        fields changed. `left_out` names further items that each metric must pass over."""
        scored = self.scored
        if ids is not None or left_out or not self.has_score:
            ids = scored.replies if ids is None else ids
            scored = scored.restrict(ids, left_out, has_score=self.has_score)
        return self.replace(given_scored=scored, original=self.whole, **changes)

    def with_headline(self, metric: str, filter_name: str) -> "TaskRun":
        """Returns a view of the run that is ranked by this metric. Under another headline than its
        own, it has no baselines."""
        if (metric, filter_name) == self.scored.headline:
            return self
        scored = self.scored.with_headline(metric, filter_name)
        return self.replace(given_scored=scored, original=self.whole, has_own_headline=False)

    @property
    def task(self) -> str:
        return self.record.task

    @cached_property
    def definition(self) -> TaskDefinition:
        return self.benchmark.get_task(self.task)

    @property
    def name(self) -> str:
        """The name of its checkpoint, which labels its row."""
        file = Path(self.record.files.get("samples", self.task))
        return self.given_name or self.record.tested_model or file.stem

    @property
    def whole(self) -> "TaskRun":
        """The run with all its items."""
        return self.original or self

    @cached_property
    def scored(self) -> Scored:
        """The run's documents with their scored replies, loaded from its folder if not given."""
        task, record = self.definition, self.record
        scored = self.given_scored or read_items(task, record)
        return scored or Scored.from_samples(task, load_samples(record))

    @cached_property
    def options(self) -> Options:
        return self.given_options or self.definition.options.parse(self.record.options)

    @cached_property
    def captioning(self) -> "TaskRun | None":
        """The run in the same folder that wrote its captions, if that has not been replaced."""
        latest, captioner = self.captioning_beside, self.record.captioner
        if not (latest and captioner and latest.record.model):
            return None
        if latest.record.model.identity != captioner.identity:
            return None
        written = collect_reply_texts(latest.scored)
        read = collect_input_captions(self.scored.docs)
        return latest if read.items() <= written.items() else None

    @property
    def notes(self) -> list[Note]:
        """Every note that must be shown with its numbers."""
        return deduplicate_notes([*self.whole.own_notes, *self._controls[1], *self.beside_others])

    @property
    def has_score(self) -> bool:
        """Whether no note withholds its score."""
        return all(note.effect != "stops" for note in self.notes)

    @cached_property
    def own_notes(self) -> list[Note | str]:
        """The warnings and caveats on this run alone, not on its controls or on other runs."""
        scored, record, benchmark, task = self.scored, self.record, self.benchmark, self.definition
        notes: list[Note | str] = []
        # A run stops at too many unfinished replies, but replies from elsewhere may have them.
        is_allowed = record.options.get("allow_unfinished") or record.control_of
        if not is_allowed and scored.no_score_reason:
            notes.append(scored.no_score_reason)
        remarks = scored.call_hook(benchmark.remarks) if scored.task.name in benchmark.tasks else []
        notes += [*scored.alarms, *remarks, *map(self._add_defeat, record.typed_caveats)]
        split = record.options.get("split")
        is_a_part = task.options.split_is_a_part and not benchmark.keeps_splits_apart
        if is_a_part and split not in (None, "all"):
            notes.append(kinds.SPLIT(split=split))
        reader = record.model.name if record.model else "a model that is not recorded"
        is_unofficial = task.is_for_reader and benchmark.official_reader not in (None, reader)
        if is_unofficial and not (self.own_title and task.is_own_set(scored.docs)):
            notes.append(kinds.UNOFFICIAL_READER(reader=reader, official=benchmark.official_reader))
        if (version := scored.docs[0]["tellback"]["version"]) != task.version:
            kind = kinds.READ_AGAIN if version in task.same_prompts else kinds.OTHER_PROMPTS
            notes.append(kind(task=self.task, then=str(version), now=str(task.version)))
        return notes

    def _add_defeat(self, note: Note) -> Note:
        """Adds this task's leader and test to a race's note, which a chain's tasks all inherit."""
        defeat = self.record.race.defeats.get(self.task) if self.record.race else None
        if defeat is None or note.kind != kinds.RACE_STOPPED.name:
            return note
        unit = self.scored.unit(self.scored.metric.name)
        evidence = (
            f"{unit.format_difference(defeat.difference, signed=True)} on {defeat.size:,} "
            f"{note.facts['unit']}, 95% interval {Interval(defeat.ci95, unit, signed=True)}"
        )
        return replace(note, facts={**note.facts, "leader": defeat.leader, "evidence": evidence})

    @cached_property
    def findings(self) -> Findings:
        """The benchmark's extra scores and notes. Under another headline, only footnotes."""
        if self.has_own_headline:
            return self.benchmark.findings(self)
        return Findings(footnotes=self.whole.findings.footnotes)

    @property
    def controls(self) -> list[Baseline]:
        """The scores of its control stages, such as `blind` and `direct`."""
        return self._controls[0] if self.has_own_headline else []

    @cached_property
    def _controls(self) -> tuple[list[Baseline], list[Note]]:
        """The baseline scores from its control runs, and the notes on them."""
        return score_controls(self, self.control_runs)

    @cached_property
    def caption_lengths(self) -> Observed | None:
        """The number of words in each caption that it read."""
        docs = {get_caption_id(doc): doc for doc in self.scored.docs}
        pairs = [
            ({"id": name, "cluster": docs[name]["cluster"], "groups": {}}, count_words(text))
            for name, text in collect_input_captions(docs.values()).items()
        ]
        return Observed.of(WORDS, pairs) if pairs and self.has_score else None

    @property
    def clusters_are(self) -> str:
        """The plural noun for its clusters, such as "images"."""
        return str(self.whole.scored.docs[0]["tellback"].get("unit") or self.benchmark.clusters_are)

    @property
    def split(self) -> str | None:
        """Its split, if the benchmark keeps a result for each."""
        if not self.benchmark.keeps_splits_apart:
            return None
        split: str | None = self.record.options.get("split") or self.scored.docs[0].get("split")
        return split

    @property
    def kind(self) -> tuple[str | None, ...]:
        """A key that is equal for the runs which share a block of columns."""
        return self.benchmark.name, self.task, self.split, *self.comparison_key

    @cached_property
    def set_name(self) -> str | None:
        """Which of the benchmark's public sets it is on, if there are several."""
        return self.benchmark.set_name(self.whole.scored.docs)

    @property
    def comparison_key(self) -> tuple[str | None, ...]:
        """A key that two runs must share in order to be compared."""
        return self.benchmark.family, self.set_name, self.other_set, self.level

    @property
    def level(self) -> str | None:
        """The factor of `--vary` and its value here, such as "prompt long"."""
        return " ".join(self.varied) if self.varied else None

    @property
    def name_and_level(self) -> str:
        """The checkpoint's name, with any `--vary` setting in brackets."""
        return f"{self.name} ({self.level})" if self.level else self.name

    @cached_property
    def own_title(self) -> str | None:
        """Its title if it is on a user's own set, or on a set that the user has named."""
        title = self.definition.own_title(self.whole.scored.docs, self.record.options)
        return title and title + self.benchmark.title_suffix(self.scored)

    @property
    def set_title(self) -> str:
        """The title of its task and data, without any split or level."""
        return self.own_title or self.whole.scored.title + self.benchmark.title_suffix(self.scored)

    @property
    def set_apart_as(self) -> str | None:
        """The name of its data set, if that tells it from other runs and is not in its title."""
        return None if (self.own_title or "").startswith(f"{self.other_set} (") else self.other_set

    @property
    def title(self) -> str:
        """The heading of its block of columns."""
        return " · ".join(filter(None, [self.set_title, self.set_apart_as, self.split, self.level]))

    @property
    def model(self) -> ModelRecord | None:
        """The model under test, where it is known."""
        return self.record.captioner if self.definition.is_for_reader else self.record.model

    @property
    def step(self) -> int | None:
        """The checkpoint's training step, from its record or else from its name."""
        steps = [
            self.record.step,
            parse_training_step(self.name),
            self.model and parse_training_step(self.model.name),
        ]
        return next((step for step in steps if isinstance(step, int)), None)

    @cached_property
    def chance(self) -> float | None:
        """The headline score that guessing would get, if the benchmark gives one."""
        return self.scored.call_hook(self.benchmark.chance) if self.has_own_headline else None


@dataclass(frozen=True)
class Section:
    """The runs of one task in a report."""

    runs: Sequence[TaskRun]
    everything: Sequence[TaskRun]  # all of the report's runs, of any task
    shows_data: bool  # false where the data is private and was not asked for
    featured: Sequence[TaskRun]  # the few best, for a figure that has no room for all
    labels: Mapping[str, str]  # each run's name, short enough for a figure


@dataclass(frozen=True)
class FollowUp:
    """Work that follows a stage, once it and the further `stages` have their replies."""

    stages: Sequence[Stage]
    # Takes the stage's run and those of `stages`. Returns a summary, and files' texts by name.
    finish: Callable[[TaskRun, Sequence[TaskRun]], tuple[Summary, Mapping[str, str]]]


def build_group_tables(scored: Scored) -> list[Table]:
    """Builds a table of the headline metric for each grouping, such as category."""
    return [scored.group_table(group, [scored.metric.name]) for group in scored.groups]


def export_responses(run: TaskRun, _: ExportFlags) -> Submission:
    """Exports each reply, with its id and parsed answer, as CSV and JSON Lines."""
    rows = [
        {"id": doc["id"], "response": reply, "picked": outcome.get("picked")}
        for doc, outcome in run.scored.marked()
        for reply in run.scored.replies[doc["id"]]
    ]
    return build_response_files(run, rows, "response")


def build_response_files(
    run: TaskRun, rows: Sequence[Mapping[str, Any]], column: str
) -> Submission:
    """Returns the rows as a CSV and a JSON Lines file. `column` holds the replies."""
    columns = list(dict.fromkeys(name for row in rows for name in row))
    # A blank cell stands for a missing reply, so an empty one is a space.
    cells = ([*map({**row, column: row[column] or " "}.get, columns)] for row in rows)
    files = {
        f"{run.record.label}_responses.csv": to_csv([columns, *cells]),
        f"{run.record.label}_responses.jsonl": "".join(to_json(row) + "\n" for row in rows),
    }
    note = f"{run.set_title}: {len(rows)} replies, in the column {column}."
    return Submission(len(rows), files, [note])


@dataclass(frozen=True)
class Benchmark:
    """A benchmark's tasks and hooks. docs/hooks.md describes the fields."""

    name: str
    tasks: Sequence[str]  # the scored variants; the first is the default
    tables: Callable[[Scored], list[Table]] = build_group_tables
    choose_tasks: Callable[[TaskChoice], Sequence[str]] | None = None
    summary: Sequence[str] = ()  # the metrics of a result's first table
    caption_task: str | None = None  # as if each of its other tasks had `reads` with this name
    keeps_splits_apart: bool = False  # a run folder holds a result for each split
    official_reader: str | None = None
    reader_tests: Callable[[Any, Sequence[Doc]], Sequence[ReaderTest]] = lambda *_: []
    remarks: Callable[[Scored], Notes] = lambda _: []
    read_native: Callable[[Path, Documents], Replies | None] = lambda *_: None
    outputs: Callable[[Scored], dict[str, str]] = lambda _: {}  # files to keep, by name
    export: Callable[[TaskRun, ExportFlags], Submission] | None = export_responses
    export_file: Callable[[Path, ExportFlags], Submission] | None = None
    figures: Callable[[Section], list[Plot]] | None = None
    chance: Callable[[Scored], float | None] = lambda _: None
    controls: Callable[[Section], dict[str, float | None]] = lambda _: {}
    findings: Callable[[TaskRun], Findings] = lambda _: Findings()
    domains: Sequence[str] | None = None  # the groups that get columns; by default the first
    columns: Callable[[Scored], Sequence[str]] = lambda _: []
    systems_in: Callable[[Any], Mapping[str, Mapping[str, object]]] = lambda _: {}
    clusters_are: str = "independent items"  # as in "with 6 images"
    items: ItemView = field(default_factory=ItemView)
    must_match: Mapping[str, Any] = field(default_factory=dict)
    follow_up: Callable[[Stage, CalibrationFlags], FollowUp] | None = None  # for --calibrate
    preparatory_splits: Sequence[str] = ()  # commands skip these unless asked
    is_private: bool = False
    question_media: Literal["image", "video"] | None = None  # for `tellback questions`' sets
    # Builds CaptionScorer's documents for one item's questions, with their options shuffled.
    question_documents: Callable[[Sequence[Question], Random], list[Doc]] | None = None
    # Builds CaptionScorer's documents, by task, for questions that are not multiple-choice.
    row_documents: Callable[[Row], Mapping[str, list[Doc]]] | None = None
    row_columns: Sequence[str] = ("questions",)  # a row that is a plain list fills the first
    recognises: Callable[[str], bool] = lambda _: False  # whether it can run this `data`
    set_name: Callable[[Sequence[Doc]], str | None] = lambda _: None
    # The registry fills these in.
    definitions: Mapping[str, TaskDefinition] = field(default_factory=dict)
    base: "Benchmark | None" = None  # the benchmark that this one is a variant of

    @property
    def all_tasks(self) -> list[str]:
        """The scored tasks, and the stages that they read."""
        earlier = (stage.name for name in self.tasks for stage in self.definitions[name].chain)
        return list(dict.fromkeys([*self.tasks, *earlier]))

    @property
    def family(self) -> str:
        """The name of the benchmark that this one is a variant of, or else its own."""
        return self.base.family if self.base else self.name

    def get_task(self, name: str | None = None) -> TaskDefinition:
        """Returns the task or control of this name, by default the first scored task."""
        if name is None or name in self.all_tasks:
            return self.definitions[name or self.tasks[0]]
        if (control := self._find_control(name)) is None:
            raise unknown_name_error(f"{self.name} task", name, self.all_tasks)
        return control

    def _find_control(self, name: str) -> TaskDefinition | None:
        """Returns the control task with a name such as `<task>_blind`, or None."""
        for task in (self.definitions[known] for known in self.all_tasks):
            control = name.removeprefix(f"{task.name}_") if task.reads else name
            if control != name and (control in task.controls or parse_word_limit(control)):
                return derive_control_task(task, control)
        return None

    def inherits_task(self, task: str) -> bool:
        """Returns whether this is a variant that inherits the task from its base benchmark."""
        base = self.base
        return base is not None and (task in base.all_tasks or base._find_control(task) is not None)

    def format_label(self, task: str, split: str | None) -> str:
        """Returns a task's key in a run folder: `task@variant@split`, where those apply."""
        variant = self.name if self.inherits_task(task) else None
        return "@".join(filter(None, [task, variant, split if self.keeps_splits_apart else None]))

    def qualified_name(self, scored: Scored) -> str:
        """Returns the task's name, with any data qualifier and variant name in brackets."""
        return scored.task.qualified_name(scored.docs) + self.title_suffix(scored)

    def title_suffix(self, scored: Scored) -> str:
        """Returns the variant's name in brackets if the task is inherited, and otherwise ""."""
        return f" ({self.name})" if self.inherits_task(scored.task.name) else ""

    def list_summary_metrics(self, scored: Scored) -> list[str]:
        """Returns the metrics to show first. By default, all that are not for a single group."""
        if self.summary and scored.task.name in self.tasks:
            return [name for name in self.summary if name in scored.metrics]
        return [name for name, metric in scored.metrics.items() if not metric.only]
