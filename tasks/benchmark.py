"""A benchmark: the tasks of one folder, and the hooks by which shared code serves it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from operator import itemgetter
from pathlib import Path
from random import Random
from typing import Any, Literal, Self

from tellback.captions.mcqa import Question
from tellback.captions.reader_checks import ReaderTest as ReaderTest
from tellback.results.notes import Notes, Printable
from tellback.results.observed import Observed
from tellback.results.scored import Replies, Scored
from tellback.results.task_run import TaskRun
from tellback.stage import Stage
from tellback.tasks.control_tasks import control_task, word_limit_of
from tellback.tasks.definition import TaskDefinition
from tellback.tasks.documents import Doc, Documents
from tellback.tasks.metrics import Outcome
from tellback.tasks.options import user_path
from tellback.utils.errors import InputError, unknown
from tellback.utils.files import to_json
from tellback.utils.media.images import LazyImage
from tellback.utils.plots import Plot
from tellback.utils.records import Row
from tellback.utils.render.tables import Table, to_csv

# The reader's documents for one item's questions, with their options ordered by the generator.
QuestionDocuments = Callable[[Sequence[Question], Random], list[Doc]]


@dataclass(frozen=True)
class ItemView:
    """How the report's item browser shows a document."""

    question: Callable[[Doc], str] | None = None  # by default its `question`, or else its prompt
    spell: Callable[[Any], str] = str  # a target or a reading
    truth: Callable[[Doc], str] | None = None  # by default its spelled target
    verdict: Callable[[Outcome], str] | None = None  # by default from the headline metric
    # For all items at once, in place of `verdict`. The browser lists the items in this order.
    verdicts: Callable[[Scored], Mapping[str, str]] | None = None
    order: str = ""  # that order, in words
    target: Callable[[Doc], Any] = itemgetter("target")  # in the same terms as a reading
    pictures: Callable[[Doc], list[LazyImage]] | None = None  # by default the model's images
    picture_labels: Sequence[str] = ()  # by default a frame's time, or an image's number
    hidden_groups: Sequence[str] = ()


@dataclass(frozen=True)
class Section:
    """The runs of one task in a report."""

    runs: Sequence[TaskRun]
    everything: Sequence[TaskRun]  # all of the report's runs, of any task
    shows_data: bool  # false where the data is private and was not asked for
    featured: Sequence[TaskRun]  # the few best, for a figure that has no room for all
    labels: Mapping[str, str]  # each run's name, short enough for a figure


@dataclass(frozen=True)
class Findings:
    """What stands beside a run's headline in the table and the report."""

    # Other systems on the same items and metric, by label. A control is never the best.
    systems: Mapping[str, Observed] = field(default_factory=dict)
    controls: Mapping[str, Observed] = field(default_factory=dict)
    verdict: str = ""
    footnotes: Sequence[str] = ()
    notes: Notes = ()
    tables: Sequence[Table] = ()
    main_tables: Sequence[Table] = ()  # the report shows these without a click
    submitted: str | None = None  # the system that `export` gives, which is then the one ranked


@dataclass(frozen=True)
class ExportFlags:
    data: str | Path | None = None
    split: str | None = None
    output: Path | None = None  # None where the command only checks
    snap_cs: bool = False
    raw: bool = False


@dataclass(frozen=True)
class Submission:
    n: int
    files: Mapping[str, str | bytes]  # their contents, by name
    notes: Notes = ()
    tables: Sequence[Table] = ()
    outdates: Sequence[str] = ()  # files that another export may have left, and this one lacks


@dataclass(frozen=True)
class CalibrationFlags:
    alpha: float | None
    covariate: str | None
    calibrator: Path | None = None  # a saved fit, to apply in place of a new one

    @classmethod
    def of(
        cls, calibrate: bool, alpha: float | None, covariate: str | None, saved: str | Path | None
    ) -> Self | None:
        """None if the flags ask for no calibration."""
        if (alpha is not None or covariate) and saved:
            raise InputError(
                "A saved calibrator has its own alpha and covariate. Leave out --alpha and "
                "--covariate."
            )
        if (alpha is not None or covariate) and not calibrate:
            raise InputError(
                "--alpha and --covariate only apply to a calibration. Add --calibrate, or leave "
                "them out."
            )
        return (
            cls(alpha, covariate, user_path(saved) if saved else None)
            if calibrate or saved
            else None
        )


class Summary(Printable):
    title: str
    verdict: str


@dataclass(frozen=True)
class TaskChoice:
    """What a benchmark may go by when it chooses the tasks of a run."""

    named: Sequence[str]  # by the user
    options: Any  # of the benchmark's own class
    has_checker: bool


@dataclass(frozen=True)
class FollowUp:
    """Work that follows a stage, once it and the further `stages` have their replies."""

    stages: Sequence[Stage]
    # From the stage's run and theirs, a summary and the texts of files to keep, by name.
    finish: Callable[[TaskRun, Sequence[TaskRun]], tuple[Summary, Mapping[str, str]]]


def tables_by_group(scored: Scored) -> list[Table]:
    return [scored.group_table(group, [scored.metric.name]) for group in scored.groups]


def export_responses(run: TaskRun, _: ExportFlags) -> Submission:
    rows = [
        {"id": doc["id"], "response": reply, "picked": outcome.get("picked")}
        for doc, outcome in run.scored.marked()
        for reply in run.scored.replies[doc["id"]]
    ]
    return response_files(run, rows, "response")


def response_files(run: TaskRun, rows: Sequence[Mapping[str, Any]], column: str) -> Submission:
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
    """docs/adding-a-benchmark.md describes each hook."""

    name: str
    tasks: Sequence[str]  # the scored variants; the first is the default
    tables: Callable[[Scored], list[Table]] = tables_by_group
    choose_tasks: Callable[[TaskChoice], Sequence[str]] | None = None
    summary: Sequence[str] = ()  # the metrics of a result's first table
    caption_task: str | None = None  # as if each of its other tasks had `reads` with this name
    keeps_splits_apart: bool = False  # a run folder holds a result for each split
    official_reader: str | None = None
    # From the options, and the first task's documents with their true captions.
    reader_tests: Callable[[Any, Sequence[Doc]], Sequence[ReaderTest]] = lambda *_: []
    remarks: Callable[[Scored], Notes] = lambda _: []
    # Reads the benchmark's own format of predictions, or returns None for any other.
    read_native: Callable[[Path, Documents], Replies | None] = lambda *_: None
    outputs: Callable[[Scored], dict[str, str]] = lambda _: {}  # files to keep, by name
    export: Callable[[TaskRun, ExportFlags], Submission] | None = export_responses
    export_file: Callable[[Path, ExportFlags], Submission] | None = None
    figures: Callable[[Section], list[Plot]] | None = None
    chance: Callable[[Scored], float | None] = lambda _: None
    # Fixed values to show in the report, such as a published score.
    controls: Callable[[Section], dict[str, float | None]] = lambda _: {}
    findings: Callable[[TaskRun], Findings] = lambda _: Findings()
    domains: Sequence[str] | None = None  # the groups that get columns; by default the first
    # The metrics that get columns beside the headline.
    columns: Callable[[Scored], Sequence[str]] = lambda _: []
    # For a file with several systems' predictions: the options that pick each one, by its name.
    systems_in: Callable[[Any], Mapping[str, Mapping[str, object]]] = lambda _: {}
    clusters_are: str = "independent items"  # as in "with 6 images"
    items: ItemView = field(default_factory=ItemView)
    # Options that compared runs must share, each with the value that leaving it out stands for.
    must_match: Mapping[str, Any] = field(default_factory=dict)
    follow_up: Callable[[Stage, CalibrationFlags], FollowUp] | None = None  # for --calibrate
    preparatory_splits: Sequence[str] = ()  # commands pass over these unless asked
    is_private: bool = False
    question_media: Literal["image", "video"] | None = None  # it runs `tellback questions`' sets
    question_documents: QuestionDocuments | None = None  # for a `CaptionScorer`
    # The same where there are no options: each task's documents, for the row of one caption.
    row_documents: Callable[[Row], Mapping[str, list[Doc]]] | None = None
    row_columns: Sequence[str] = ("questions",)  # of such a row; a plain list is the first
    recognises: Callable[[str], bool] = lambda _: False  # whether a `data` option is its own
    # Which of several public sets the documents are. Each set gets columns of its own.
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
        return self.base.family if self.base else self.name

    def task(self, name: str | None = None) -> TaskDefinition:
        if name is None or name in self.all_tasks:
            return self.definitions[name or self.tasks[0]]
        if (control := self._control(name)) is None:
            raise unknown(f"{self.name} task", name, self.all_tasks)
        return control

    def _control(self, name: str) -> TaskDefinition | None:
        for task in map(self.definitions.__getitem__, self.all_tasks):
            control = name.removeprefix(f"{task.name}_") if task.reads else name
            if control != name and (control in task.controls or word_limit_of(control)):
                return control_task(task, control)
        return None

    def borrows(self, task: str) -> bool:
        base = self.base
        return base is not None and (task in base.all_tasks or base._control(task) is not None)

    def label(self, task: str, split: str | None) -> str:
        """A task's name in a run folder."""
        variant = self.name if self.borrows(task) else None
        return "@".join(filter(None, [task, variant, split if self.keeps_splits_apart else None]))

    def qualified_name(self, scored: Scored) -> str:
        return scored.task.qualified_name(scored.docs) + self.variant_of(scored)

    def variant_of(self, scored: Scored) -> str:
        return f" ({self.name})" if self.borrows(scored.task.name) else ""

    def remarks_on(self, scored: Scored) -> Notes:
        return self.remarks(scored) if scored.task.name in self.tasks else []

    def summary_of(self, scored: Scored) -> list[str]:
        """The metrics that a result shows first. By default, all that are not of one group."""
        listed = self.summary if scored.task.name in self.tasks else ()
        names = listed or [name for name, metric in scored.metrics.items() if not metric.only]
        return [name for name in names if name in scored.metrics]
