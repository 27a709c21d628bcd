"""Task files, read without the harness, whose import takes seconds, and the stage each reads."""

import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from pathlib import Path
from typing import Any

import yaml
from more_itertools import always_iterable

import tellback.tasks
from tellback.utils import limits
from tellback.utils.errors import InputError
from tellback.utils.files.guesses import Guess, collected_guesses
from tellback.utils.files.text import read_yaml

TASKS_FOLDER = Path(tellback.tasks.__file__).resolve().parent
_packages: dict[Path, str] = {}  # the name under which each benchmark's folder is imported


@dataclass(frozen=True)
class TaskFile:
    path: Path
    keys: Mapping[str, Any]  # without included keys, and with functions not yet imported
    guesses: Sequence[Guess] = ()  # at its encoding

    @property
    def metadata(self) -> Mapping[str, Any]:
        return self.keys.get("metadata") or {}


class _FunctionName(str):
    pass


class _Loader(yaml.SafeLoader):
    pass


_Loader.add_constructor("!function", lambda _, node: _FunctionName(node.value))


def read_task_files(path: Path, including: tuple[Path, ...] = ()) -> list[TaskFile]:
    """The files that `path` includes and then itself, so that a later key wins."""
    if (path := path.resolve()) in including:
        raise InputError(f"{path}: includes itself. Remove that `include`.")
    with collected_guesses() as guesses:
        keys = read_yaml(path, _Loader)
    keys, files = keys if isinstance(keys, dict) else {}, []
    for name in map(str, always_iterable(keys.pop("include", None))):
        # A file that is not beside it may be a built-in one, such as ../defaults.yml.
        places = [path.parent / name, TASKS_FOLDER / re.sub(r"^(\.\./)*(tasks/)?", "", name)]
        if (included := next(filter(Path.is_file, places), None)) is None:
            raise InputError(f"{path}: includes {name}, which does not exist. Correct the path.")
        files += read_task_files(included, (*including, path))
        if len(files) + len(including) > limits.INCLUDED_FILES:
            raise InputError(
                f"{path}: includes more than {limits.INCLUDED_FILES} files. Include each only once."
            )
    return [*files, TaskFile(path, keys, guesses)]


def merged_config(files: list[TaskFile]) -> dict[str, Any]:
    """The task's keys, with functions imported. `class` is left out: it imports the harness."""
    owners = {key: file for file in files for key in file.keys if key != "class"}
    return {key: _with_functions(file.keys[key], file.path) for key, file in owners.items()}


def _with_functions(value: Any, path: Path) -> Any:
    if isinstance(value, _FunctionName):
        module, _, name = value.rpartition(".")
        if not (module and hasattr(imported := import_beside(path, module), name)):
            raise InputError(f"{path}: !function {value} does not exist. Check its spelling.")
        return getattr(imported, name)
    if isinstance(value, dict):
        return {key: _with_functions(entry, path) for key, entry in value.items()}
    return [_with_functions(entry, path) for entry in value] if isinstance(value, list) else value


def import_beside(file: Path, module: str) -> Any:
    """Import a module from the folder of `file`, as the harness does, or else by its name."""
    local = module.removeprefix(f"tellback.tasks.{file.parent.name}.")
    if (file.parent / f"{local.replace('.', '/')}.py").is_file():
        module = f"{_package(file.parent)}.{local}"
    try:
        return import_module(module)
    except Exception as error:
        raise InputError(
            f"{file}: could not import {module} ({type(error).__name__}: {error})."
        ) from error


def adopt_package(folder: Path, name: str) -> None:
    """Record that this folder is an installed package, so that it is not imported twice."""
    _packages[folder] = name


def _package(folder: Path) -> str:
    """An outside folder is imported as `tellback.tasks.<folder>`, as if it were one of ours."""
    name = folder.name.replace(".", "_")
    if folder.parent == TASKS_FOLDER or folder in _packages:
        return _packages.get(folder, f"tellback.tasks.{name}")
    is_taken = any(entry.stem == name for entry in TASKS_FOLDER.iterdir())
    package = f"tellback.tasks.{name}{'_outside' * is_taken}"
    if getattr(sys.modules.get(package), "__path__", []) != [str(folder)]:
        for stale in [module for module in sys.modules if f"{module}.".startswith(f"{package}.")]:
            del sys.modules[stale]  # another folder of the same name
        spec = ModuleSpec(package, None, is_package=True)
        spec.submodule_search_locations = [str(folder)]
        sys.modules[package] = module_from_spec(spec)
    return package


def declared_benchmark(folder: Path) -> Any:
    """The `BENCHMARK` in a folder's hooks, if it has one."""
    hooks = folder / "hooks.py"
    return getattr(import_beside(hooks, "hooks"), "BENCHMARK", None) if hooks.is_file() else None


def is_a_task(files: list[TaskFile]) -> bool:
    """Returns False for a group, a config file or a plain harness task."""
    keys = {key for file in files for key in file.keys}
    is_ours = bool(keys & {"documents", "metrics", "headline", "reads"})
    return is_ours and "group" not in keys and "task" in keys


def task_files_in(folder: Path) -> list[list[TaskFile]]:
    """Returns the files of each tellback task in a folder."""
    return list(filter(is_a_task, map(read_task_files, sorted(folder.glob("*.yaml")))))


def task_names(files: Sequence[TaskFile]) -> list[str]:
    """Returns the names of the included tasks, followed by the name of the task itself."""
    return [str(file.keys["task"]) for file in files if "task" in file.keys]


def task_files_beside(files: Sequence[TaskFile]) -> dict[str, list[TaskFile]]:
    """The tasks in the folders of these files, by name. Those of a later file win."""
    folders = dict.fromkeys(file.path.parent for file in files)
    return {task_names(task)[-1]: task for folder in folders for task in task_files_in(folder)}


def caption_task_of(files: Sequence[TaskFile]) -> str | None:
    """The `caption_task` of a task's benchmark, which all its other tasks read."""
    outside = (file for file in files if TASKS_FOLDER not in file.path.parents)
    for file in reversed([file for file in outside if "task" in file.keys]):
        if benchmark := declared_benchmark(file.path.parent):
            return None if benchmark.caption_task == file.keys["task"] else benchmark.caption_task
    return None
