"""A benchmark: the tasks of one folder, and how their results are read and shown."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path

from tellback.tasks.definition import TASKS_FOLDER, TaskDefinition, load_definition
from tellback.tasks.documents import Documents
from tellback.tasks.scored import Replies, Scored, Table
from tellback.utils.errors import unknown


@dataclass(frozen=True)
class Benchmark:
    name: str
    tasks: Sequence[str]  # the scored variants; the first is the default
    tables: Callable[[Scored], list[Table]]
    summary: Sequence[str]  # the metrics of the first table that a result shows
    caption_task: str | None = None  # runs first, and its replies are the option `captions`
    keeps_splits_apart: bool = False  # a run folder holds a result for each split
    official_reader: str | None = None
    remarks: Callable[[Scored], list[str]] = lambda _: []
    # Reads the benchmark's own format of predictions, or returns None for any other.
    read_native: Callable[[Path, Documents], Replies | None] = lambda *_: None
    # Files to write beside the results, by name.
    outputs: Callable[[Scored], dict[str, str]] = lambda _: {}

    @property
    def all_tasks(self) -> list[str]:
        return [*self.tasks, *filter(None, [self.caption_task])]

    def task(self, name: str | None = None) -> TaskDefinition:
        if name is not None and name not in self.all_tasks:
            raise unknown(f"{self.name} task", name, self.all_tasks)
        return load_definition(name or self.tasks[0])


def benchmark_names() -> list[str]:
    return sorted(path.parent.name for path in TASKS_FOLDER.glob("*/hooks.py"))


def load_benchmark(name: str) -> Benchmark:
    if name not in benchmark_names():
        raise unknown("benchmark", name, benchmark_names())
    benchmark: Benchmark = import_module(f"tellback.tasks.{name}.hooks").BENCHMARK
    return benchmark


def benchmark_of(task_name: str) -> Benchmark:
    benchmarks = {task: b for b in map(load_benchmark, benchmark_names()) for task in b.all_tasks}
    if task_name not in benchmarks:
        raise unknown("task", task_name, benchmarks)
    return benchmarks[task_name]
