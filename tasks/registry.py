"""Where benchmarks come from: this package, `--include_path` folders and entry points.

This is the only shared module that imports a benchmark.
"""

import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from importlib import import_module
from importlib.metadata import entry_points
from pathlib import Path

from more_itertools import always_iterable, flatten

from tellback.harness.task_file import (
    TASKS_FOLDER,
    adopt_package,
    is_a_task,
    list_task_names,
    load_declared_benchmark,
    read_folder_tasks,
    read_task_files,
)
from tellback.tasks.benchmark import Benchmark
from tellback.tasks.definition import TaskDefinition
from tellback.tasks.options import user_path
from tellback.utils.errors import InputError, unknown_name_error

logger = logging.getLogger(__name__)

ENTRY_POINTS = "tellback.benchmarks"
BUILT_IN = sorted(path.parent.name for path in TASKS_FOLDER.glob("*/hooks.py"))
_TASK_NAME = re.compile(r"""^task: *["']?([\w.-]+)""", re.MULTILINE)  # even in invalid YAML
IncludePath = str | Path | Sequence[str | Path] | None


class Registry:
    def __init__(self, include_path: IncludePath = None) -> None:
        """Loads the built-in benchmarks, and those in the folders of `include_path`."""
        self.benchmarks, self._has_loaded_installed = list(_load_built_in()), False
        self._broken: dict[str, InputError] = {}  # by the names of their folders and tasks
        roots = [user_path(folder).resolve() for folder in always_iterable(include_path)]
        self._add_folders([root for root in roots if root != TASKS_FOLDER])

    @property
    def task_names(self) -> list[str]:
        return [name for benchmark in self.benchmarks for name in benchmark.all_tasks]

    def find(self, name: str) -> Benchmark:
        """Returns the benchmark of this name, or the one that has a task of this name."""
        if self._lookup(name) is None and not self._has_loaded_installed:
            self._add_installed()
        self.refuse_if_broken(name)
        if benchmark := self._lookup(name):
            return benchmark
        if Path(name).is_file():
            raise InputError(
                f"'{name}' is a file, not a benchmark. If a pattern such as step-*.json named it, "
                "put that pattern in quotes."
            )
        known = {known_name for b in self.benchmarks for known_name in (b.name, *b.all_tasks)}
        raise InputError(
            f"{unknown_name_error('benchmark', name, known)} For a benchmark of your own, add "
            "--include_path with the folder that holds it."
        )

    def refuse_if_broken(self, name: str) -> None:
        """Raises the error of the outside benchmark or task of this name, if it could not load."""
        if name in self._broken:
            raise self._broken[name]

    def find_for_media(self, kind: str) -> Benchmark:
        """Returns the benchmark that runs question sets of this kind, "image" or "video"."""
        return next(benchmark for benchmark in self.benchmarks if benchmark.question_media == kind)

    def find_for_data(self, data: str | Path | None) -> Benchmark:
        """Returns the benchmark that runs this question set."""
        matching = (b for b in self.benchmarks if data and b.recognises(str(data)))
        return next(matching, None) or self.find_for_media("image")

    def _lookup(self, name: str) -> Benchmark | None:
        """Returns the loaded benchmark with this name or with a task of this name, or None."""
        return next((b for b in self.benchmarks if name in (b.name, *b.all_tasks)), None)

    def _add_installed(self) -> None:
        """Adds installed packages' benchmarks. Called late, so a broken one affects no others."""
        self._has_loaded_installed = True
        for entry in entry_points(group=ENTRY_POINTS):
            try:
                package = import_module(import_module(entry.module).__package__ or entry.module)
                folder = Path(next(iter(package.__path__))).resolve()
                adopt_package(folder, package.__name__)
                self._add_folders([folder])
            except Exception as error:
                logger.warning("The benchmark package %s could not load: %s", entry.value, error)

    def _add_folders(self, roots: Sequence[Path]) -> None:
        """Adds the benchmarks in these folders and their subfolders. A benchmark that cannot load
        is refused only when it is named."""
        files: dict[Path, list[Path]] = {}
        for root in roots:
            if not root.is_dir():
                raise InputError(f"--include_path {root} is not a folder. Check the path.")
            folders = [root, *sorted(path for path in root.glob("[!._]*") if path.is_dir())]
            files |= {folder: sorted(folder.glob("*.yaml")) for folder in folders}
        known = {task.files[-1].path for b in self.benchmarks for task in b.definitions.values()}
        standalone, variants, has_tasks = [], [], set()
        for folder, paths in files.items():
            tasks, errors = _load_tasks(paths)
            if tasks or errors:
                has_tasks |= {folder, folder.parent}
            if tasks and tasks[0].files[-1].path in known:
                continue
            with self._isolate_failure(paths, folder.name):
                is_standalone = bool(tasks) and _is_standalone(folder, tasks)
                if errors and (is_standalone or not tasks):
                    raise next(iter(errors.values()))
                if is_standalone:
                    standalone.append((folder, tasks))
                    continue
                is_alone = len(tasks) + len(errors) == 1 and folder not in roots
                variants += [(task, folder.name if is_alone else None) for task in tasks]
                for path, error in errors.items():
                    self._mark_broken(error, [path])
        if empty := [root for root in roots if root not in has_tasks]:
            raise InputError(f"{empty[0]}: neither it nor a subfolder has a tellback task's .yaml.")
        # A variant may include a task of a later folder, so standalone benchmarks go first.
        for folder, tasks in standalone:
            with self._isolate_failure(files[folder], folder.name):
                self._register(_build_benchmark(folder, tasks), folder)
        for task, name in variants:
            with self._isolate_failure([task.files[-1].path], name, task.name):
                self._register(self._build_variant(task, name), task.files[-1].path.parent)

    @contextmanager
    def _isolate_failure(self, paths: Sequence[Path], *names: str | None) -> Iterator[None]:
        """Marks a benchmark and the tasks in these files as broken if loading them raises."""
        try:
            yield
        except InputError as error:
            self._mark_broken(error, paths, *names)

    def _mark_broken(self, error: InputError, paths: Sequence[Path], *names: str | None) -> None:
        """Records the error under these names, and under those of the tasks in the files."""
        logger.warning("A benchmark of --include_path cannot be used: %s", error)
        in_files = (_TASK_NAME.findall(path.read_text(errors="replace")) for path in paths)
        self._broken |= dict.fromkeys([*filter(None, names), *flatten(in_files)], error)

    def _build_variant(self, task: TaskDefinition, folder_name: str | None) -> Benchmark:
        """Builds the benchmark of a task that includes another, with that one's hooks."""
        included = list_task_names(task.files[:-1])[-1]
        base = self.find(included)

        def relink(stage: TaskDefinition) -> TaskDefinition:
            """Rebuilds a chain of stages with the variant in place of the task it includes."""
            if stage.name == included:
                return task
            if not stage.earlier:
                return stage
            return TaskDefinition(stage.config, stage.files, relink(stage.earlier))

        # A variant of an earlier stage inherits the tasks that read that stage.
        is_earlier = included not in base.tasks
        definitions = {n: relink(t) if is_earlier else t for n, t in base.definitions.items()}
        return replace(
            base,
            name=folder_name if folder_name and not self._lookup(folder_name) else task.name,
            tasks=base.tasks if is_earlier else [task.name],
            choose_tasks=base.choose_tasks if is_earlier else None,
            definitions={**definitions, task.name: task},
            base=base,
        )

    def _register(self, benchmark: Benchmark, folder: Path) -> None:
        """Adds a benchmark, and raises if its name or a task's name is taken."""
        names = [
            benchmark.name,
            *(t for t in benchmark.all_tasks if not benchmark.inherits_task(t)),
        ]
        if benchmark.base and len(names) == 1:  # its YAML kept the included task's name
            names = benchmark.all_tasks
        if taken := next(filter(self._lookup, names), None):
            raise InputError(f"{folder}: the name '{taken}' is taken. Give the task its own name.")
        self.benchmarks.append(benchmark)


@cache
def _load_built_in() -> list[Benchmark]:
    """Builds the benchmarks that ship with tellback from their YAML files."""
    return [
        _build_benchmark(folder, list(map(TaskDefinition.from_files, read_folder_tasks(folder))))
        for folder in (TASKS_FOLDER / name for name in BUILT_IN)
    ]


def _load_tasks(paths: Sequence[Path]) -> tuple[list[TaskDefinition], dict[Path, InputError]]:
    """Returns the tasks that these YAML files define, and each faulty file's error."""
    tasks, errors = [], {}
    for path in paths:
        try:
            files = read_task_files(path)
            if is_a_task(files):
                tasks.append(TaskDefinition.from_files(files))
        except InputError as error:
            errors[path] = error
    return tasks, errors


def _is_standalone(folder: Path, tasks: Sequence[TaskDefinition]) -> bool:
    """Returns whether a folder is a benchmark of its own, and not only variants of others."""
    is_declared = load_declared_benchmark(folder) is not None
    return is_declared or not all(task.included_benchmarks for task in tasks)


def _build_benchmark(folder: Path, tasks: Sequence[TaskDefinition]) -> Benchmark:
    """Builds a folder's benchmark. A task that another reads is scored only if it is listed."""
    definitions = {task.name: task for task in tasks}
    benchmark: Benchmark = load_declared_benchmark(folder) or Benchmark(folder.name, [])
    if missing := {*benchmark.tasks, *filter(None, [benchmark.caption_task])} - definitions.keys():
        name = min(missing)
        raise InputError(f"{folder}: BENCHMARK lists {name}, but no .yaml file has that `task`.")
    for task in tasks:
        task.link_earlier(definitions)
    earlier = {stage.name: stage for task in tasks for stage in task.chain[:-1]}
    listed = [name for name in benchmark.tasks if name != benchmark.caption_task]
    unlisted = [name for name in definitions if name not in (*earlier, *listed)]
    scored = [*listed, *sorted(unlisted, key=lambda name: name != folder.name)]
    if unscored := [name for name in scored if not definitions[name].is_scored]:
        raise definitions[unscored[0]].error(
            "has no `process_results`, so it has no score. If it only writes for a later stage, "
            f"add `reads: {unscored[0]}` to that stage, and do not list it in BENCHMARK's tasks. "
            "Otherwise it needs a hook, such as `process_results: !function hooks.outcome`."
        )
    return replace(benchmark, tasks=scored, definitions=earlier | definitions)


def path() -> Path:
    """Returns the folder of the built-in tasks, for the harness's `--include_path`."""
    return TASKS_FOLDER
