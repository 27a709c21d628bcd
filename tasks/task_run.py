"""One model's finished run of one task, as comparisons, reports and exports see it."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from tellback.runs.entry import Entry
from tellback.runs.outputs import Output
from tellback.runs.samples import read_samples
from tellback.tasks.options import Options
from tellback.tasks.scored import Scored
from tellback.utils.records import DataFile

if TYPE_CHECKING:
    from tellback.tasks.benchmark import Benchmark


@dataclass(eq=False)
class TaskRun:
    """Its replies and options are read from disk, unless the run that made them sets them."""

    name: str
    benchmark: "Benchmark"
    output: Output
    captioning: "TaskRun | None" = None  # the run in the same folder that made its captions

    @property
    def entry(self) -> Entry:
        return self.output.entry

    @property
    def task(self) -> str:
        return self.entry.task

    @cached_property
    def scored(self) -> Scored:
        samples = read_samples(DataFile(self.output.samples))
        return Scored(self.benchmark.task(self.task), samples.docs, samples.replies, samples.media)

    @cached_property
    def options(self) -> Options:
        return self.benchmark.task(self.task).options.parse(self.entry.options)

    @property
    def warnings(self) -> list[str]:
        """What must be said wherever its numbers are shown."""
        return list(dict.fromkeys([*self.scored.alarms(), *self.entry.warnings]))

    @property
    def rereading_notes(self) -> list[str]:
        then, task = self.scored.docs[0]["tellback"]["version"], self.scored.task
        if then == task.version:
            return []
        return [
            f"{self.name} ran version {then} of {task.name}; version {task.version} has read "
            f"its replies again."
        ]

    @property
    def split(self) -> str | None:
        if not self.benchmark.keeps_splits_apart:
            return None
        split: str | None = self.entry.options.get("split") or self.scored.docs[0].get("split")
        return split

    @property
    def kind(self) -> tuple[str, str, str | None]:
        """Runs of one kind can stand side by side."""
        return self.benchmark.name, self.task, self.split
