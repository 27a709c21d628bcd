"""Loads the scored runs at a command's paths, and gives each run a unique name."""

from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path

from more_itertools import (
    all_unique,
    always_iterable,
    flatten,
    map_reduce,
    split_into,
    unique_everseen,
)

from tellback.analysis.grouping import assign_levels, name_data_sets
from tellback.analysis.mismatches import list_differing_revisions
from tellback.analysis.notes import RunNote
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
) -> list[TaskRun]:
    """Loads the scored runs at these paths, in order and with unique names. A run that several
    paths reach counts once, unless the same path is repeated."""
    numbered = (
        (paths[:index].count(path), run)
        for index, path in enumerate(paths)
        for run in _load_path(path, registry, fresh)
    )
    runs = unique_everseen(
        numbered, lambda pair: (pair[0], *(task.record.samples.resolve() for task in pair[1]))
    )
    return assign_unique_names([run for _, run in runs], vary)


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


def assign_unique_names(runs: Sequence[list[TaskRun]], vary: str | None = None) -> list[TaskRun]:
    """Returns all the runs in one list, named after their folders where their names clash. Each
    inner list holds one model's tasks. `vary` names a factor that differs on purpose."""
    rows = list(split_into(name_data_sets(list(flatten(runs))), map(len, runs)))
    if vary is not None:
        rows = assign_levels(rows, vary)
    for index in _find_name_clashes(rows):
        rows[index] = [run.replace(given_name=_name_after_folder(run)) for run in rows[index]]
    clashing = _find_name_clashes(rows)
    firsts = [rows[index][0] for index in clashing]
    paths = [f"{run.record.folder.resolve().parent.name}/{run.name}" for run in firsts]
    for index, path in zip(clashing, paths, strict=True):
        rows[index] = [
            run.replace(given_name=path if all_unique(paths) else f"{run.name} ({index + 1})")
            for run in rows[index]
        ]
    return _link_control_tasks(list(flatten(rows)))


def _name_after_folder(run: TaskRun) -> str:
    """Returns the name of the --output_path that holds a run."""
    folder, model = run.record.folder.resolve(), run.record.model
    # Below its --output_path, the harness makes a folder named after the model.
    if model and not run.record.benchmark and folder.name == model.name.replace("/", "__"):
        return folder.parent.name
    return folder.name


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


def _load_path(path: Path, registry: Registry, fresh: Sequence[TaskRun]) -> list[list[TaskRun]]:
    """Loads the scored runs at a path, grouped by model. Raises an InputError if there are none."""
    runs = [
        run
        for records in find_saved_runs(path)
        for run in _group_scored_runs(records, registry, fresh)
    ]
    if not runs:
        records = read_folder(path).records if path.is_dir() else []
        if error := next((record.error for record in records if record.error), None):
            raise InputError(f"{path}: holds no complete score. Its run ended with this: {error}")
        raise InputError(
            f"{path}: holds no complete score. If its run stopped early, run that command again. "
            "Under lm_eval, add --log_samples; captions also need a reader's run."
        )
    return runs


def _find_name_clashes(runs: Sequence[list[TaskRun]]) -> list[int]:
    """Returns the indices of the models whose runs clash with another model's by name."""
    return [
        index
        for index, run in enumerate(runs)
        if any(
            _has_name_clash(a, b)
            for other in runs
            if other is not run
            for a, b in product(run, other)
        )
    ]


def _has_name_clash(a: TaskRun, b: TaskRun) -> bool:
    """Returns whether two runs have one name but cannot share a row, because their weights differ
    or they belong in the same column."""
    if a.name != b.name:
        return False
    first, second = a.model, b.model
    has_other_weights = bool(first and second and list_differing_revisions(first, second))
    return has_other_weights or a.comparison_key == b.comparison_key
