"""Loads the scored runs at a command's paths, and gives each run a unique name."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from more_itertools import (
    always_iterable,
    flatten,
    map_reduce,
    split_into,
    unique_everseen,
)

from tellback.analysis.external.files import find_external_results, is_external_file
from tellback.analysis.external.runs import build_external_runs
from tellback.analysis.notes import RunNote
from tellback.analysis.rows import Row, assign_unique_names, rename_rows
from tellback.results import kinds
from tellback.results.controls import is_control_of
from tellback.results.folder import find_run_folders, read_folder
from tellback.results.outputs import find_saved_runs, list_complete_records
from tellback.results.record import TaskRecord
from tellback.tasks.benchmark import TaskRun
from tellback.tasks.options import user_path
from tellback.tasks.registry import Registry
from tellback.utils.errors import InputError

Runs = str | Path | Sequence[str | Path]


def flatten_paths(runs: Sequence[Runs]) -> list[Path]:
    return [user_path(path) for entry in runs for path in always_iterable(entry)]


def build_task_runs(
    records: Sequence[TaskRecord], registry: Registry, fresh: Sequence[TaskRun] = ()
) -> list[TaskRun]:
    """Builds the `TaskRun`s of one run's records, linked to their captions and controls. Runs in
    `fresh` are already in memory, and are reused instead of read again."""
    in_memory = {run.record.samples: run for run in fresh}
    runs = [
        in_memory[record.samples].replace(record=record)
        if record.samples in in_memory
        else TaskRun(record, registry.find(record.benchmark or record.task))
        for record in records
    ]
    return link_stages(runs)


def link_stages(runs: Sequence[TaskRun]) -> list[TaskRun]:
    """Returns the stages of one folder, each joined to its controls and its captioning stage."""
    linked = []
    for run in runs:
        record, captioning, writer = run.record, run.definition.captioning, None
        if captioning and record.captioner and not record.options.get("captions"):
            same_result = (other for other in runs if other.record.is_of_result(record))
            writer = next((other for other in same_result if other.task == captioning.name), None)
        controls = [other for other in runs if is_control_of(other.record, record)]
        linked.append(run.replace(captioning_beside=writer, control_runs=controls))
    return linked


def load_runs(
    paths: Sequence[Path],
    registry: Registry,
    fresh: Sequence[TaskRun] = (),
    *,
    vary: str | None = None,
    rename: Mapping[str, str] | None = None,
) -> list[TaskRun]:
    """Loads the scored runs at these paths, in order and with unique names. A run that several
    paths reach counts once, unless the same path is repeated."""
    rows, seen = [], set[tuple[int, Path]]()
    for index, external in enumerate(_load_external_rows(paths)):
        path = paths[index]
        found = _load_own_rows(path, registry, fresh) + external
        if not found:
            raise _build_no_score_error(path)
        repeat = paths[:index].count(path)
        for row in found:
            files = {(repeat, run.record.samples.resolve()): run for run in row}
            if new := [run for key, run in files.items() if key not in seen]:
                rows.append(new)
            seen |= files.keys()
    return name_runs(rows, vary, rename)


def name_runs(
    rows: Sequence[Row], vary: str | None = None, rename: Mapping[str, str] | None = None
) -> list[TaskRun]:
    """Returns the rows' runs under their final names, each linked to its separate controls."""
    runs = assign_unique_names(rows, vary)
    return _link_control_tasks(rename_rows(runs, rename) if rename else runs)


def _load_external_rows(paths: Sequence[Path]) -> list[list[Row]]:
    """Loads the results of other tools' tasks at each path, grouped by folder and checkpoint."""
    results = list(map(find_external_results, paths))
    runs = build_external_runs(list(flatten(results)))
    return [
        list(map_reduce(at_path, lambda run: (run.record.folder, run.name)).values())
        for at_path in split_into(runs, map(len, results))
    ]


def find_incomplete_runs(paths: Sequence[Path]) -> Iterator[RunNote]:
    """Yields a note for each result below these paths that is incomplete or being replaced."""
    folders = (folder for path in paths if path.is_dir() for folder in find_run_folders(path))
    for folder in map(read_folder, unique_everseen(folders)):
        for label, attempt in folder.attempts.items():
            if attempt.preparatory:
                continue
            kind = kinds.NOT_REPLACED if label in folder.tasks else kinds.INCOMPLETE
            name = folder.tasks.get(label, attempt).tested_model or folder.path.name
            others = [record for record in folder.records if not record.is_of_result(attempt)]
            data_set = None
            if any(record.benchmark == attempt.benchmark for record in others):
                data_set = attempt.data_set.name or "default"
                name += f" on {attempt.task}@{data_set}"
            elif others:
                name += f" on {attempt.task}"
            yield RunNote(kind(run=name), attempt.task, data_set=data_set)


def _link_control_tasks(runs: Sequence[TaskRun]) -> list[TaskRun]:
    """Returns the runs, each joined to the controls that ran as separate tasks on its items."""
    linked = []
    for run in runs:
        controls = [
            other
            for other in runs
            if other.definition.control
            and not run.definition.control
            and (other.benchmark.family, other.other_set) == (run.benchmark.family, run.other_set)
            and other.scored.items_digest == run.scored.items_digest
        ]
        linked.append(run.replace(control_runs=[*run.control_runs, *controls]))
    return linked


def load_folder_runs(
    folder: Path, registry: Registry, fresh: Sequence[TaskRun] = ()
) -> list[list[TaskRun]]:
    """Loads the scored runs of one run folder, grouped by model, ignoring any sweep inside it."""
    return _group_scored_runs(list_complete_records(read_folder(folder)), registry, fresh)


def _group_scored_runs(
    records: Sequence[TaskRecord], registry: Registry, fresh: Sequence[TaskRun]
) -> list[list[TaskRun]]:
    """Builds the runs of the scored tasks among these records, grouped by model."""
    scored = [
        run for run in build_task_runs(records, registry, fresh) if run.task in run.benchmark.tasks
    ]
    final = [run for run in scored if not run.record.preparatory] or scored
    return list(map_reduce(final, lambda run: run.name).values())


def _load_own_rows(path: Path, registry: Registry, fresh: Sequence[TaskRun]) -> list[Row]:
    """Loads the scored runs of tellback's tasks at a path, grouped by model."""
    if is_external_file(path):
        return []
    saved = find_saved_runs(path)
    return [row for records in saved for row in _group_scored_runs(records, registry, fresh)]


def _build_no_score_error(path: Path) -> InputError:
    records = read_folder(path).records if path.is_dir() else []
    if error := next((record.error for record in records if record.error), None):
        return InputError(f"{path}: holds no complete score. Its run ended with this: {error}")
    return InputError(
        f"{path}: holds no complete score. If its run stopped early, run that command again. "
        "Under lm_eval or lmms_eval, add --log_samples; captions also need a reader's run."
    )
