"""One model's finished run of one task, as comparisons, reports and exports see it."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING

from tellback.captions.controls import CEILING, FLOOR, Controls
from tellback.results import kinds
from tellback.results.marks import restored
from tellback.results.memo import Memo
from tellback.results.notes import Note, distinct_notes
from tellback.results.outputs import Output
from tellback.results.provenance import captions_of, rereading_notes
from tellback.results.record import TaskRecord
from tellback.results.samples import trusted_documents
from tellback.results.scored import Scored
from tellback.tasks.documents import Doc
from tellback.tasks.options import Options
from tellback.utils.names import step_in

if TYPE_CHECKING:
    from tellback.tasks.benchmark import Benchmark, Findings


@dataclass(eq=False)
class TaskRun:
    """Its replies and options are read from disk, unless the run that made them sets them."""

    name: str
    benchmark: "Benchmark"
    output: Output
    captioning_beside: "TaskRun | None" = None  # the latest in the same folder
    level: str | None = None  # its reader or its prompt, where that is varied on purpose
    # The documents of each set, by its digest. Runs that are loaded together share this.
    questions: dict[str | None, list[Doc]] = field(default_factory=dict)

    @property
    def entry(self) -> TaskRecord:
        return self.output.entry

    @property
    def task(self) -> str:
        return self.entry.task

    @cached_property
    def scored(self) -> Scored:
        task, output, digest = self.benchmark.task(self.task), self.output, self.entry.data_digest
        memo = task.reads_captions and Memo.find(output.samples.parent, output.label, self.entry)
        if not (memo and memo.marks):
            samples = output.read()
            return Scored(task, samples.docs, samples.replies, samples.media)
        if digest not in self.questions:
            self.questions[digest] = trusted_documents(output.samples, self.entry.n)
        return restored(task, self.questions[digest], memo.marks)

    @cached_property
    def options(self) -> Options:
        kind = self.benchmark.task(self.task).options
        return kind.parse(kind.as_recorded(self.entry.options))

    @cached_property
    def captioning(self) -> "TaskRun | None":
        """The run in the same folder that made its captions, if that has not been replaced."""
        beside, captioner = self.captioning_beside, self.entry.captioner
        if not (beside and captioner and beside.entry.model):
            return None
        if beside.entry.model.identity != captioner.identity:
            return None
        written = captions_of(beside.scored)
        return beside if captions_of(self.scored).items() <= written.items() else None

    @cached_property
    def notes(self) -> list[Note]:
        """What must be said wherever its numbers are shown."""
        scored, entry, benchmark = self.scored, self.entry, self.benchmark
        notes = [*scored.alarms(), *benchmark.remarks_on(scored), *entry.typed_caveats]
        split = entry.options.get("split")
        if not benchmark.keeps_splits_apart and split not in (None, "all"):
            notes.append(kinds.SPLIT(split=split))
        reader = entry.model.name if entry.model else "an unknown reader"
        if scored.task.reads_captions and benchmark.official_reader not in (None, reader):
            notes.append(kinds.UNOFFICIAL_READER(reader=reader, official=benchmark.official_reader))
        return distinct_notes([*notes, *rereading_notes(scored.task, scored.docs[0])])

    @property
    def split(self) -> str | None:
        if not self.benchmark.keeps_splits_apart:
            return None
        split: str | None = self.entry.options.get("split") or self.scored.docs[0].get("split")
        return split

    @property
    def kind(self) -> tuple[str | None, ...]:
        """Runs of one kind can stand side by side."""
        return self.benchmark.name, self.task, self.split, *self.comparison_key

    @cached_property
    def set_name(self) -> str | None:
        return self.benchmark.set_name(self.scored.docs)

    @property
    def comparison_key(self) -> tuple[str | None, ...]:
        """Runs that differ in this are never set against each other."""
        return self.benchmark.family, self.set_name, self.level

    @property
    def name_and_level(self) -> str:
        return f"{self.name} ({self.level})" if self.level else self.name

    @property
    def title(self) -> str:
        return " · ".join(filter(None, [self.benchmark.title(self.scored), self.split, self.level]))

    @property
    def step(self) -> int | None:
        model = self.entry.captioner if self.benchmark.caption_task else self.entry.model
        steps = [self.entry.step, step_in(self.name), step_in(model.name) if model else None]
        return next((step for step in steps if step is not None), None)

    @cached_property
    def chance(self) -> float | None:
        return self.benchmark.chance(self.scored)

    @cached_property
    def findings(self) -> "Findings":
        own = self.benchmark.findings(self)
        if (controls := Controls.kept_by(self.output)) is None:
            return replace(own, notes=[*own.notes, kinds.CONTROL_LOST(control="blind or direct")])
        if not (observed := controls.observed(self.scored)):
            return own
        floor, ceiling = ({n: observed[n] for n in observed.keys() & {x}} for x in (FLOOR, CEILING))
        return replace(
            own,
            controls={**own.controls, **floor},
            systems={**own.systems, **ceiling},  # it is the model's own, so it has a best too
            tables=[controls.table(self.scored), *own.tables],
        )
