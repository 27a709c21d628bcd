"""The benchmarks, tasks and data sets that a command names, and the options of each."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from tellback.results.record import DataSet
from tellback.tasks.benchmark import Benchmark, TaskChoice
from tellback.tasks.definition import TaskDefinition
from tellback.tasks.options import Options, list_option_namespaces, resolve_options
from tellback.tasks.registry import Registry
from tellback.utils.errors import InputError, unknown_name_error
from tellback.utils.files.given import save_rows_to_cache


@dataclass
class Selection:
    """One benchmark, with the tasks and the options that a command gives it."""

    benchmark: Benchmark
    named: list[str] = field(default_factory=list)  # those of its tasks that the command names
    given: dict[str, Any] = field(default_factory=dict)  # options, plain or under a task's name
    overrides: Mapping[str, Any] = field(default_factory=dict)  # options that win over all those
    set_name: str | None = None  # where the command runs the benchmark on several data sets

    @property
    def title(self) -> str:
        """A name that no other selection of the command has."""
        return f"{self.benchmark.name}@{self.set_name}" if self.set_name else self.benchmark.name

    @property
    def tasks(self) -> list[str]:
        """The tasks that the command names, or else the benchmark's default."""
        return self.named or [self.benchmark.tasks[0]]

    @property
    def related_tasks(self) -> list[TaskDefinition]:
        """The stages of every chain that has one of its tasks."""
        related = []
        for name in [*self.tasks, *self.benchmark.tasks]:
            chain = self.benchmark.get_task(name).chain
            if any(task.name in self.tasks for task in chain):
                related += chain
        return related

    @property
    def option_names(self) -> set[str]:
        """The names of all the options that its tasks and their related stages accept."""
        return {name for task in self.related_tasks for name in task.options.model_fields}

    @property
    def data_set(self) -> DataSet:
        """The name and path of the data set that its options give."""
        options = Options.resolve_paths(Path(), self.get_options(self.tasks[0]))
        data_set = DataSet.from_options(options)
        return data_set.replace(name=self.set_name) if self.set_name else data_set

    def with_overrides(self, **options: Any) -> "Selection":
        """Returns a copy in which every task has these options, whatever else was given."""
        return replace(self, overrides={**self.overrides, **options})

    def choose_tasks(self, options: Options, *, has_checker: bool) -> list[str]:
        """Returns the tasks to run, which the benchmark may choose by its data and options."""
        if self.benchmark.choose_tasks is None:
            return self.tasks
        choice = TaskChoice(self.named, options, has_checker)
        return list(dict.fromkeys(self.benchmark.choose_tasks(choice)))

    def get_options(self, task: str) -> dict[str, Any]:
        """Returns the unparsed options of a task and of all the stages that it reads."""
        benchmark, last = self.benchmark, self.benchmark.get_task(task)
        unborrowed = [stage for stage in last.chain if not benchmark.inherits_task(stage.name)]
        options = resolve_options(unborrowed or [last], [benchmark.name], self.given)
        return options | dict(self.overrides)

    def drop_other_stages_options(
        self, task: TaskDefinition, options: Mapping[str, Any]
    ) -> dict[str, Any]:
        """Returns the options without those that only another stage of the task's chain has."""
        if not task.reads and task.name in self.benchmark.tasks:
            return dict(options)
        others = self.option_names - task.options.model_fields.keys()
        return {name: value for name, value in options.items() if name not in others}

    def parse_options(self, task: TaskDefinition) -> Options:
        """Validates the options that the user gave for this task, and returns them typed."""
        return task.options.parse(self.drop_other_stages_options(task, self.get_options(task.name)))

    def is_called(self, name: str) -> bool:
        """Returns whether this names its benchmark, one that it is a variant of, or their tasks."""
        benchmark: Benchmark | None = self.benchmark
        while benchmark:
            if name in (benchmark.name, *benchmark.all_tasks):
                return True
            benchmark = benchmark.base
        return False


def select(registry: Registry, names: Sequence[str], tasks: Sequence[str]) -> list[Selection]:
    """Returns a selection for each benchmark in `names`, where a task's name may stand for its
    benchmark. `tasks` are the values of --task, and may name a variant of one of them."""
    for task in tasks:
        registry.refuse_if_broken(task)
    selections: dict[str, Selection] = {}
    unused = set(tasks)
    for name in names:
        benchmark = registry.find(name)
        picked = [(benchmark, task) for task in tasks if task in benchmark.all_tasks]
        for variant in (other for other in registry.benchmarks if other.base is benchmark):
            own_tasks = [task for task in variant.all_tasks if not variant.inherits_task(task)]
            picked += [(variant, task) for task in tasks if task in own_tasks]
        unused -= {task for _, task in picked}
        if name != benchmark.name and benchmark.base is None:
            picked.append((benchmark, name))
        if not picked and benchmark.choose_tasks:
            selections.setdefault(benchmark.name, Selection(benchmark))
            continue
        for owner, task in picked or [(benchmark, benchmark.tasks[0])]:
            selection = selections.setdefault(owner.name, Selection(owner))
            if task not in selection.named:
                selection.named.append(task)
    if unused:
        known = {task for each in selections.values() for task in each.benchmark.all_tasks}
        raise unknown_name_error("task", min(unused), known)
    return list(selections.values())


def assign_options(
    selections: Sequence[Selection], options: Mapping[str, Any] | None, **flags: Any
) -> None:
    """Gives each selection its options. An option under a benchmark's name goes only to that
    benchmark, and any other to every benchmark that has it. `flags` are options that have a flag of
    their own, each with one value or a value for each benchmark."""
    given = dict(options or {})
    for flag, value in flags.items():
        if isinstance(value, Mapping):
            for name, setting in value.items():
                given[name] = {**given.get(name, {}), flag: setting}
        elif value:
            given[flag] = value
    option_names = {name for selection in selections for name in selection.option_names}
    for name, value in given.items():
        if name in option_names or name not in list_option_namespaces(given):
            takers = [selection for selection in selections if name in selection.option_names]
            if not takers:
                raise unknown_name_error("option", name, option_names)
            if len(takers) > 1 and name in flags:
                raise InputError(
                    f"This run has several benchmarks, so say which one --{name} is for: --{name} "
                    "BENCHMARK=VALUE."
                )
        else:
            takers = find_selections(selections, name)
        for selection in takers:
            selection.given[name] = value


def find_selections(selections: Sequence[Selection], name: str) -> list[Selection]:
    """Returns the selections that the name of a benchmark or task stands for, or raises."""
    found = [selection for selection in selections if selection.is_called(name)]
    if not found:
        raise InputError(f"There are options for '{name}', which this run does not include.")
    return found


def split_by_data_set(selections: Sequence[Selection]) -> list[Selection]:
    """Replaces each selection whose option `data` is a list with one selection for each set."""
    return [single for selection in selections for single in _split_selection(selection)]


def _split_selection(selection: Selection) -> list[Selection]:
    """Returns a copy of the selection for each distinct data set in its option `data`."""
    options = selection.get_options(selection.tasks[0])
    if not isinstance(options.get("data"), list | tuple):
        return [selection]
    copies = [selection.with_overrides(data=data) for data in options["data"]]
    by_path = {os.path.normpath(str(copy.data_set.path)): copy for copy in copies}
    if len(by_path) < 2:
        return copies[:1] or [selection]
    if options.get("name"):
        raise InputError(
            "The option name would give several data sets the same name. Leave it out, and each "
            "set is named by its file."
        )
    repeats = Counter(copy.data_set.name for copy in by_path.values())
    named = []
    for path, copy in by_path.items():
        name = copy.data_set.name
        if repeats[name] > 1:  # such as mmmu/test.tsv and chartqa/test.tsv
            namesakes = [Path(p).absolute() for p, c in by_path.items() if c.data_set.name == name]
            name = os.path.relpath(path, os.path.commonpath([p.parent for p in namesakes]))
        named.append(replace(copy, set_name=name))
    return named


def save_rows_as_files(data: Any) -> Any:
    """Returns the keyword `data` with each list of rows replaced by the path of a file of them."""
    if isinstance(data, Mapping):
        if data.keys() & {"id", "question", "questions"}:
            raise InputError("data is a single row. Put it in a list, as in data=[row].")
        return {benchmark: save_rows_as_files(source) for benchmark, source in data.items()}
    if isinstance(data, str | Path | None):
        return data
    if isinstance(data, list | tuple) and data and all(isinstance(x, str | Path) for x in data):
        return list(data)
    return save_rows_to_cache(data)
