"""Which tasks a command names, and which of its options are whose."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tellback.tasks.benchmark import Benchmark
from tellback.tasks.definition import TaskDefinition
from tellback.tasks.options import addressed, resolve_options
from tellback.tasks.registry import Registry
from tellback.utils.errors import InputError, unknown


@dataclass
class Selection:
    benchmark: Benchmark
    tasks: list[str] = field(default_factory=list)
    given: dict[str, Any] = field(default_factory=dict)  # options, its own and others' by name

    @property
    def option_names(self) -> set[str]:
        benchmark = self.benchmark
        return {
            name for t in benchmark.all_tasks for name in benchmark.task(t).options.model_fields
        }

    def options_of(self, task: str) -> dict[str, Any]:
        """The stages of a chain share their options."""
        benchmark, last = self.benchmark, self.benchmark.task(task)
        unborrowed = [stage for stage in last.chain if not benchmark.borrows(stage.name)]
        return resolve_options(unborrowed or [last], [benchmark.name], self.given)

    def known_to(self, task: TaskDefinition, given: Mapping[str, Any]) -> dict[str, Any]:
        """Without the options that are meant for another stage of its chain."""
        is_chained = task.reads or task.name not in self.benchmark.tasks
        others = self.option_names - task.options.model_fields.keys() if is_chained else ()
        return {name: value for name, value in given.items() if name not in others}


def select(registry: Registry, names: Sequence[str], tasks: Sequence[str]) -> list[Selection]:
    """A task's name may stand for its benchmark, and `tasks` may name a variant of one."""
    chosen: dict[str, Selection] = {}

    def add(benchmark: Benchmark, task: str) -> None:
        own = chosen.setdefault(benchmark.name, Selection(benchmark)).tasks
        own += [task] * (task not in own)

    unused = set(tasks)
    for name in names:
        benchmark = registry.find(name)
        variants = [b for b in registry.benchmarks if b.base is benchmark]
        picked = [(benchmark, task) for task in tasks if task in benchmark.all_tasks]
        for variant in variants:
            own = [t for t in tasks if t in variant.all_tasks and not variant.borrows(t)]
            picked += [(variant, task) for task in own]
        unused -= {task for _, task in picked}
        if name != benchmark.name and benchmark.base is None:
            picked.append((benchmark, name))
        for pair in picked or [(benchmark, benchmark.tasks[0])]:
            add(*pair)
    known = {task for own in chosen.values() for task in own.benchmark.all_tasks}
    for task in unused:
        raise unknown("task", task, known)
    return list(chosen.values())


def share_out(
    selections: Sequence[Selection], options: Mapping[str, Any] | None, **flags: Any
) -> None:
    """An option under a benchmark's name is its alone; the rest go wherever they fit."""
    given = dict(options or {})
    for flag, value in flags.items():
        if isinstance(value, Mapping):
            given |= {name: {**given.get(name, {}), flag: own} for name, own in value.items()}
        elif value:
            given[flag] = value
    option_names = {name for selection in selections for name in selection.option_names}
    for name, value in given.items():
        if name in option_names or name not in addressed(given):
            takers = [selection for selection in selections if name in selection.option_names]
            if not takers:
                raise unknown("option", name, option_names)
            if len(takers) > 1 and name in flags:
                raise InputError(
                    f"This run has several benchmarks, so say which one --{name} is for: --{name} "
                    "BENCHMARK=VALUE."
                )
        elif not (takers := [s for s in selections if name in _names_of(s.benchmark)]):
            raise InputError(f"There are options for '{name}', which this run does not include.")
        for selection in takers:
            selection.given[name] = value


def _names_of(benchmark: Benchmark) -> list[str]:
    return [
        benchmark.name,
        *benchmark.all_tasks,
        *(_names_of(benchmark.base) if benchmark.base else []),
    ]
