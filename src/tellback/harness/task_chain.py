"""Which stage a task reads, found from the files beside it, with or without the registry."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tellback.harness.task_file import TASKS_FOLDER, TaskFile, import_beside, read_task_files


def declared_benchmark(folder: Path) -> Any:
    """The `BENCHMARK` in a folder's hooks, if it has one."""
    hooks = folder / "hooks.py"
    return getattr(import_beside(hooks, "hooks"), "BENCHMARK", None) if hooks.is_file() else None


def task_files_in(folder: Path) -> list[list[TaskFile]]:
    """Groups, config files and plain harness tasks may lie in the same folder."""

    def is_a_task(files: list[TaskFile]) -> bool:
        keys = {key for file in files for key in file.keys}
        is_ours = bool(keys & {"documents", "metrics", "headline", "reads"})
        return is_ours and "group" not in keys and "task" in keys

    return list(filter(is_a_task, map(read_task_files, sorted(folder.glob("*.yaml")))))


def task_names(files: Sequence[TaskFile]) -> list[str]:
    """Those of the tasks that it includes, and then its own."""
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
