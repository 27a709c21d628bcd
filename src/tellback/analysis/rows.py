"""Names the rows of a table, so that each checkpoint has one row and no two share a name."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import product
from pathlib import Path

from more_itertools import all_unique, duplicates_everseen, flatten, split_into

from tellback.analysis.external.scored import ExternalScored
from tellback.analysis.grouping import assign_levels, name_data_sets
from tellback.analysis.mismatches import list_differing_revisions
from tellback.models.record import ModelRecord, get_model_name
from tellback.tasks.benchmark import TaskRun
from tellback.tasks.options import user_path
from tellback.utils.errors import InputError, unknown_name_error

Row = list[TaskRun]  # one model's runs from one folder
_HUB_CACHE = re.compile(r"models--(?P<owner>[^/]+?)--(?P<name>[^/]+)/snapshots/[0-9a-f]+/?$")


def assign_unique_names(rows: Sequence[Row], vary: str | None = None) -> list[TaskRun]:
    """Returns all the runs in one list. Runs from a harness's logs get the name of any other row
    for their checkpoint, and runs whose names clash are named after their folders. `vary` names a
    factor that differs on purpose."""
    rows = list(split_into(name_data_sets(list(flatten(rows))), map(len, rows)))
    if vary is not None:
        rows = assign_levels(rows, vary)
    external = [index for index, row in enumerate(rows) if _is_external(row)]
    own = [index for index in range(len(rows)) if index not in external]
    _resolve_clashes(rows, own, among=own)
    _join_logged_rows(rows)
    _resolve_clashes(rows, external, among=range(len(rows)))
    return list(flatten(rows))


def rename_rows(runs: Sequence[TaskRun], new_names: Mapping[str, str]) -> list[TaskRun]:
    """Returns the runs under the names of `--rename`. Each key is a row's name, or a path below
    which runs lie. Runs that get the same name share a row."""
    names: dict[TaskRun, str] = {}
    for old, new in new_names.items():
        if not new.strip():
            raise InputError(f"--rename gives {old} an empty name. Write it as OLD=NEW.")
        path = user_path(old).resolve()
        matching = [run for run in runs if run.name == old]
        matching = matching or [r for r in runs if r.record.samples.resolve().is_relative_to(path)]
        if not matching:
            raise unknown_name_error("row or folder in --rename:", old, {run.name for run in runs})
        names |= dict.fromkeys(matching, new.strip())
    renamed = [run.replace(given_name=names[run]) if run in names else run for run in runs]
    for run in duplicates_everseen(renamed, lambda run: (run.name, run.kind)):
        raise InputError(
            f"--rename would put two results of {run.title} in the row {run.name}. Give them "
            "different names, or leave one out."
        )
    return renamed


def _is_external(row: Row) -> bool:
    return isinstance(row[0].given_scored, ExternalScored)


def _with_name(row: Row, name: str) -> Row:
    return [run.replace(given_name=name) for run in row]


def _resolve_clashes(rows: list[Row], indices: Sequence[int], among: Sequence[int]) -> None:
    """Renames those of the rows at `indices` whose names clash with a row in `among`."""

    def find_clashing() -> list[int]:
        return [
            index
            for index in indices
            if any(_clash(rows[index], rows[other]) for other in among if other != index)
        ]

    for index in find_clashing():
        name = _name_after_folder(rows[index][0])
        if _is_external(rows[index]):  # one folder of logs often holds many checkpoints
            name = f"{rows[index][0].name} ({name})"
        rows[index] = _with_name(rows[index], name)
    firsts = {index: rows[index][0] for index in find_clashing()}
    paths = {
        i: f"{run.record.folder.resolve().parent.name}/{run.name}" for i, run in firsts.items()
    }
    for index, run in firsts.items():
        name = paths[index] if all_unique(paths.values()) else f"{run.name} ({index + 1})"
        rows[index] = _with_name(rows[index], name)


def _name_after_folder(run: TaskRun) -> str:
    """Returns the name of the --output_path that holds a run."""
    folder, model = run.record.folder.resolve(), run.record.model
    # Below its --output_path, a harness makes a folder from the end of the model's name.
    if model and not run.record.benchmark:
        flattened = model.name.replace("/", "__")
        if folder.name == flattened or flattened.endswith(f"__{folder.name}"):
            return folder.parent.name
    return folder.name


def _clash(first: Row, second: Row) -> bool:
    """Returns whether two rows have one name but cannot be joined."""
    return first[0].name == second[0].name and not _can_join(first, second)


def _can_join(first: Row, second: Row) -> bool:
    """Returns whether two rows have the same weights, as far as is known, and no common column."""
    for a, b in product(first, second):
        if a.comparison_key == b.comparison_key:
            return False
        if a.model and b.model and _have_other_weights(a.model, b.model):
            return False
    return True


def _have_other_weights(a: ModelRecord, b: ModelRecord) -> bool:
    if a.revisions.get("pretrained") and b.revisions.get("pretrained"):
        return bool(list_differing_revisions(a, b))
    revisions = {model.args.get("revision") or "main" for model in (a, b)}
    return len(revisions) > 1 or bool(list_differing_revisions(a, b))


def _join_logged_rows(rows: list[Row]) -> None:
    """Gives each row from a harness's logs the name of the one other row for its checkpoint. The
    rows of run folders go first, since a sweep may have given those their names."""
    if all(row[0].record.benchmark for row in rows):
        return
    # A log does not say in which folder its command ran, so the known folders are tried.
    folders = {Path.cwd(), *(Path(d) for row in rows if (d := row[0].record.working_directory))}
    locations = [_list_locations(row[0], folders) for row in rows]
    is_fixed = [bool(row[0].record.benchmark or row[0].given_name) for row in rows]
    for index, row in enumerate(rows):
        if is_fixed[index]:
            continue
        same = [i for i in range(len(rows)) if i != index and locations[i] & locations[index]]
        targets = [rows[i] for i in same if is_fixed[i]] or [rows[i] for i in same if i < index]
        names = {target[0].name for target in targets}
        if len(names) == 1 and all(_can_join(row, target) for target in targets):
            rows[index] = _with_name(row, names.pop())


def _list_locations(run: TaskRun, folders: Iterable[Path]) -> set[tuple[object, ...]]:
    """Returns each hub name or path that a run's checkpoint may have, with the part of it that was
    loaded. A relative path starts at the run's own working directory, or else at any of
    `folders`."""
    if run.model is None:
        return set()
    args = run.model.args
    name = str(user_path(get_model_name(args) or run.model.name))
    if cached := _HUB_CACHE.search(name):
        name = f"{cached['owner']}/{cached['name']}"
    if run.record.working_directory:
        folders = [Path(run.record.working_directory)]
    paths = {os.path.normpath(name), *(os.path.realpath(folder / name) for folder in folders)}
    parts = args.get("revision") or "main", *map(args.get, ("subfolder", "gguf_file", "delta"))
    return {(path, *parts) for path in paths}
