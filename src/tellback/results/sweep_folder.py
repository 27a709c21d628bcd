"""A folder of run folders, one for each checkpoint."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from tellback.models.record import IN_MEMORY
from tellback.results.folder import INDEX, RunFolder
from tellback.results.record import TaskRecord
from tellback.utils.errors import InputError
from tellback.utils.names import natural, step_in


def _subfolders(path: Path) -> list[Path]:
    """Those without a step, such as a base model's, come first."""
    folders = (index.parent for index in path.glob(f"*/{INDEX}"))
    return sorted(folders, key=lambda own: (step_in(own.name) is not None, natural(own.name)))


def _entries(folder: Path) -> list[TaskRecord]:
    with suppress(InputError):  # whatever opens the folder will say what is wrong with it
        return list(RunFolder(folder).tasks.values())
    return []


def members(path: Path) -> dict[str, list[TaskRecord]]:
    """The checkpoints that a sweep, or a training run, has put in this folder."""

    def belongs(entry: TaskRecord, name: str) -> bool:
        is_live = entry.model is not None and entry.model.backend == IN_MEMORY
        return (
            bool(entry.name or (is_live and entry.tested_model == name)) and not entry.scored_from
        )

    found = {folder.name: _entries(folder) for folder in _subfolders(path)}
    return {n: own for n, own in found.items() if any(belongs(entry, n) for entry in own)}


def is_sweep_folder(path: Path) -> bool:
    return not (path / INDEX).exists() and bool(members(path))


def run_folders(path: Path) -> list[Path]:
    """A run folder stands for itself, and also for a sweep that was added to it later."""
    if not (path / INDEX).exists():
        return _subfolders(path)
    added = members(path)
    repeated = _results(entry for own in added.values() for entry in own)
    is_repeated = bool(added) and _results(_entries(path)) <= repeated
    return [path] * (not is_repeated) + [path / name for name in added]


def _results(entries: Iterable[TaskRecord]) -> set[tuple[str, str | None, str | None]]:
    complete = (entry for entry in entries if entry.status == "complete")
    return {(e.task, e.model.identity if e.model else None, e.provenance.replies) for e in complete}
