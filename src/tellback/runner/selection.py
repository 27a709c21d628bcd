"""What a command names: its tasks, whose options are whose, and any data or captions given."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from more_itertools import always_iterable

from tellback.captions.earlier import distinct, load_earlier, replies_in
from tellback.runner.checkpoints import Checkpoint, matches, origin_of
from tellback.tasks.benchmark import Benchmark, TaskChoice
from tellback.tasks.definition import TaskDefinition
from tellback.tasks.options import Options, addressed, resolve_options, user_path
from tellback.tasks.registry import Registry
from tellback.utils.errors import InputError, unknown
from tellback.utils.files.given import Rows, captions_file, rows_file

Sources = str | Path | Sequence[str | Path]
GivenCaptions = Sources | Mapping[str, Sources] | None
Data = str | Path | Rows | Mapping[str, str | Path | Rows] | None
_Captions = str | Path | Mapping[str, str] | Sequence[str | Path | Mapping[str, Any]]
Captions = _Captions | Mapping[str, _Captions] | None


@dataclass
class Selection:
    benchmark: Benchmark
    named: list[str] = field(default_factory=list)  # those of its tasks that the command names
    given: dict[str, Any] = field(default_factory=dict)  # options, its own and others' by name

    @property
    def tasks(self) -> list[str]:
        return self.named or [self.benchmark.tasks[0]]

    @property
    def related(self) -> list[TaskDefinition]:
        """The stages of every chain that has one of its tasks."""
        chains = (self.benchmark.task(name).chain for name in [*self.tasks, *self.benchmark.tasks])
        return [t for chain in chains if {t.name for t in chain} & {*self.tasks} for t in chain]

    @property
    def option_names(self) -> set[str]:
        return {name for task in self.related for name in task.options.model_fields}

    def chosen(self, options: Options, *, has_checker: bool) -> list[str]:
        """The tasks to run, which the benchmark may choose by its data and options."""
        choose, choice = self.benchmark.choose_tasks, TaskChoice(self.named, options, has_checker)
        return list(dict.fromkeys(choose(choice))) if choose else self.tasks

    def options_of(self, task: str) -> dict[str, Any]:
        """The stages of a chain share their options."""
        benchmark, last = self.benchmark, self.benchmark.task(task)
        unborrowed = [stage for stage in last.chain if not benchmark.borrows(stage.name)]
        return resolve_options(unborrowed or [last], [benchmark.name], self.given)

    def known_to(self, task: TaskDefinition, given: Mapping[str, Any]) -> dict[str, Any]:
        """Drops the options that are meant for another stage of the chain."""
        is_chained = task.reads or task.name not in self.benchmark.tasks
        others = self.option_names - task.options.model_fields.keys() if is_chained else ()
        return {name: value for name, value in given.items() if name not in others}


def select(registry: Registry, names: Sequence[str], tasks: Sequence[str]) -> list[Selection]:
    """A task's name may stand for its benchmark, and `tasks` may name a variant of one."""
    chosen: dict[str, Selection] = {}

    def add(benchmark: Benchmark, task: str) -> None:
        selected = chosen.setdefault(benchmark.name, Selection(benchmark)).named
        selected += [task] * (task not in selected)

    unused = set(tasks)
    for name in names:
        benchmark = registry.find(name)
        variants = [b for b in registry.benchmarks if b.base is benchmark]
        picked = [(benchmark, task) for task in tasks if task in benchmark.all_tasks]
        for variant in variants:
            variant_tasks = [t for t in tasks if t in variant.all_tasks and not variant.borrows(t)]
            picked += [(variant, task) for task in variant_tasks]
        unused -= {task for _, task in picked}
        if name != benchmark.name and benchmark.base is None:
            picked.append((benchmark, name))
        if not picked and benchmark.choose_tasks:
            chosen.setdefault(benchmark.name, Selection(benchmark))
            continue
        for pair in picked or [(benchmark, benchmark.tasks[0])]:
            add(*pair)
    known = {task for selection in chosen.values() for task in selection.benchmark.all_tasks}
    for task in unused:
        raise unknown("task", task, known)
    return list(chosen.values())


def share_out(
    selections: Sequence[Selection], options: Mapping[str, Any] | None, **flags: Any
) -> None:
    """Hands out the options. One under a benchmark's name goes only to that benchmark, and any
    other goes to every benchmark that has it."""
    given = dict(options or {})
    for flag, value in flags.items():
        if isinstance(value, Mapping):
            given |= {
                name: {**given.get(name, {}), flag: setting} for name, setting in value.items()
            }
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


def caption_files(given: GivenCaptions, selections: Sequence[Selection]) -> dict[str, list[Path]]:
    """By benchmark: a file for each captioner that the files, patterns and folders hold."""
    reading = {
        selection.benchmark.name: task
        for selection in selections
        for related in selection.related[::-1]
        if (task := related.captioning)
    }
    if not given:
        return {}
    if not isinstance(given, Mapping):
        if not reading:
            raise InputError("None of these benchmarks reads captions. Leave out --captions.")
        if len(reading) > 1:
            raise InputError(
                "This run has several benchmarks, so say which one the captions are for: "
                "--captions BENCHMARK=PATH."
            )
        given = dict.fromkeys(reading, given)
    return {name: _files(sources, reading.get(name)) for name, sources in given.items()}


def _files(sources: Sources, task: TaskDefinition | None) -> list[Path]:
    files = []
    for source in always_iterable(sources):
        if (found := matches(source)) == []:
            raise InputError(f"--captions {source} matches no file. Check the path.")
        for path in map(user_path, found or [source]):
            files += replies_in(path, task) if path.is_dir() else [path]
    return distinct(files)


def captioners(files: Mapping[str, Sequence[Path]]) -> list[Checkpoint]:
    """Files for different benchmarks belong to one captioner if they have the same name."""
    found: dict[tuple[str, int], Checkpoint] = {}
    for benchmark, paths in files.items():
        names: list[str] = []
        for path in paths:
            new = _captioner(path)
            names.append(name := str(new.label).rpartition("/")[2])
            known = found.get(key := (name, names.count(name)), new)
            found[key] = replace(known, captions={**known.captions, benchmark: path})
    return list(found.values())


def _captioner(path: Path) -> Checkpoint:
    made_by, whole = load_earlier(path).record, path.absolute()
    if made_by and made_by.model:
        origin = origin_of(
            made_by.model.name, made_by.model.args, Path(made_by.working_directory or "")
        )
        return Checkpoint(None, label=made_by.tested_model, origin=origin)
    label = whole.parent if path.stem == "captions" else whole.with_suffix("")
    return Checkpoint(None, label=label.as_posix(), origin=origin_of(str(whole), {}))


def data_as_files(data: Any) -> Any:
    if isinstance(data, Mapping):
        if data.keys() & {"id", "question", "questions"}:
            raise InputError("data is a single row. Put it in a list, as in data=[row].")
        return {benchmark: data_as_files(source) for benchmark, source in data.items()}
    return data if isinstance(data, str | Path | None) else rows_file(data)


def captions_as_files(captions: Any, benchmarks: Collection[str]) -> Any:
    """A mapping goes from ids to captions, unless all its keys name benchmarks or tasks. A list
    holds one set's rows, or several sets."""
    if isinstance(captions, Mapping):
        if captions and all(key in benchmarks for key in captions):
            return {
                benchmark: captions_as_files(source, ()) for benchmark, source in captions.items()
            }
        if not captions and not benchmarks:
            raise InputError("captions is an empty mapping. Give a caption for each id.")
        return captions_file(_as_rows(captions)) if captions else None
    if isinstance(captions, list | tuple):
        if captions and all(isinstance(row, Mapping) and "id" in row for row in captions):
            return captions_file(captions)
        return [
            captions_file(_as_rows(source), f"captions-{number}")
            if isinstance(source, Mapping)
            else source
            for number, source in enumerate(captions, 1)
        ]
    return captions


def _as_rows(captions: Mapping[Any, str]) -> Rows:
    return ({"id": key, "caption": text} for key, text in captions.items())
