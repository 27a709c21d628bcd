"""Reads task YAML files and imports their hooks, without the harness, whose import is slow."""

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
from tellback.utils.files.guesses import EncodingGuess, collect_encoding_guesses
from tellback.utils.files.text import read_yaml

TASKS_FOLDER = Path(tellback.tasks.__file__).resolve().parent
_packages: dict[Path, str] = {}  # the name under which each benchmark's folder is imported


@dataclass(frozen=True)
class TaskFile:
    path: Path
    keys: Mapping[str, Any]  # without included keys, and with functions not yet imported
    guesses: Sequence[EncodingGuess] = ()  # any guesses at the file's text encoding

    @property
    def metadata(self) -> Mapping[str, Any]:
        return self.keys.get("metadata") or {}


class _FunctionName(str):
    pass


class _Loader(yaml.SafeLoader):
    pass


_Loader.add_constructor("!function", lambda _, node: _FunctionName(node.value))


def read_task_files(path: Path, including: tuple[Path, ...] = ()) -> list[TaskFile]:
    """Reads the files that `path` includes and then `path` itself, so that a later key wins."""
    if (path := path.resolve()) in including:
        raise InputError(f"{path}: includes itself. Remove that `include`.")
    with collect_encoding_guesses() as guesses:
        keys = read_yaml(path, _Loader, validate=TASKS_FOLDER not in path.parents)
    keys, files = keys if isinstance(keys, dict) else {}, []
    for name in map(str, always_iterable(keys.pop("include", None))):
        # A file that is not beside it may be a built-in one, such as ../defaults.yml.
        candidates = [path.parent / name, TASKS_FOLDER / re.sub(r"^(\.\./)*(tasks/)?", "", name)]
        if (included := next(filter(Path.is_file, candidates), None)) is None:
            raise InputError(f"{path}: includes {name}, which does not exist. Correct the path.")
        files += read_task_files(included, (*including, path))
        if len(files) + len(including) > limits.INCLUDED_FILES:
            raise InputError(
                f"{path}: includes more than {limits.INCLUDED_FILES} files. Include each only once."
            )
    return [*files, TaskFile(path, keys, guesses)]


def merge_task_config(files: list[TaskFile]) -> dict[str, Any]:
    """Merges the files' keys and imports their functions, except `class`, which needs the
    harness."""
    owners = {key: file for file in files for key in file.keys if key != "class"}
    return {key: _resolve_functions(file.keys[key], file.path) for key, file in owners.items()}


def _resolve_functions(value: Any, path: Path) -> Any:
    """Returns a YAML value with each `!function` name replaced by the imported function."""
    if isinstance(value, _FunctionName):
        module, _, name = value.rpartition(".")
        if not (module and hasattr(imported := _import_hook_module(path, module), name)):
            raise InputError(f"{path}: !function {value} does not exist. Check its spelling.")
        return getattr(imported, name)
    if isinstance(value, dict):
        return {key: _resolve_functions(entry, path) for key, entry in value.items()}
    return (
        [_resolve_functions(entry, path) for entry in value] if isinstance(value, list) else value
    )


def _import_hook_module(file: Path, module: str) -> Any:
    """Imports a module from the folder of `file`, as the harness does, or else by its full name."""
    local = module.removeprefix(f"tellback.tasks.{file.parent.name}.")
    if (file.parent / f"{local.replace('.', '/')}.py").is_file():
        module = f"{_register_package(file.parent)}.{local}"
    try:
        return import_module(module)
    except (Exception, SystemExit) as error:
        raise InputError(
            f"{file}: could not import {module} ({type(error).__name__}: {error})."
        ) from error


def adopt_package(folder: Path, name: str) -> None:
    """Records a task folder's installed package name, so that it is not imported twice."""
    _packages[folder] = name


def _register_package(folder: Path) -> str:
    """Returns a task folder's package name. An external folder is first registered in `sys.modules`
    as `tellback.tasks.<folder>`, like a built-in one."""
    name = folder.name.replace(".", "_")
    if folder.parent == TASKS_FOLDER or folder in _packages:
        return _packages.get(folder, f"tellback.tasks.{name}")
    is_taken = any(entry.stem == name for entry in TASKS_FOLDER.iterdir())
    package = f"tellback.tasks.{name}_outside" if is_taken else f"tellback.tasks.{name}"
    if getattr(sys.modules.get(package), "__path__", []) != [str(folder)]:
        for stale in [module for module in sys.modules if f"{module}.".startswith(f"{package}.")]:
            del sys.modules[stale]  # another folder of the same name
        spec = ModuleSpec(package, None, is_package=True)
        spec.submodule_search_locations = [str(folder)]
        sys.modules[package] = module_from_spec(spec)
    return package


def load_declared_benchmark(folder: Path) -> Any:
    """Imports a folder's `hooks.py` and returns its `BENCHMARK`, or None if it has none."""
    hooks = folder / "hooks.py"
    return (
        getattr(_import_hook_module(hooks, "hooks"), "BENCHMARK", None) if hooks.is_file() else None
    )


def is_a_task(files: list[TaskFile]) -> bool:
    """Returns whether YAML files define a tellback task, not a group or a plain harness task."""
    keys = {key for file in files for key in file.keys}
    is_ours = bool(keys & {"documents", "metrics", "headline", "reads"})
    return is_ours and "group" not in keys and "task" in keys


def read_folder_tasks(folder: Path) -> list[list[TaskFile]]:
    """Returns the files of each tellback task in a folder."""
    return list(filter(is_a_task, map(read_task_files, sorted(folder.glob("*.yaml")))))


def list_task_names(files: Sequence[TaskFile]) -> list[str]:
    """Returns the names of the included tasks, followed by the name of the task itself."""
    return [str(file.keys["task"]) for file in files if "task" in file.keys]


def read_sibling_tasks(files: Sequence[TaskFile]) -> dict[str, list[TaskFile]]:
    """Reads the tasks in the folders of these files, by name. A later file's folder wins."""
    folders = dict.fromkeys(file.path.parent for file in files)
    return {
        list_task_names(task)[-1]: task for folder in folders for task in read_folder_tasks(folder)
    }


def find_caption_task(files: Sequence[TaskFile]) -> str | None:
    """Returns the `caption_task` that an external task's benchmark declares, or None if there is
    none or the task is itself that caption task."""
    external = (file for file in files if TASKS_FOLDER not in file.path.parents)
    for file in reversed([file for file in external if "task" in file.keys]):
        if benchmark := load_declared_benchmark(file.path.parent):
            return None if benchmark.caption_task == file.keys["task"] else benchmark.caption_task
    return None
