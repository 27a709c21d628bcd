"""Loads the scored runs at a command's paths, and gives each run a unique name."""

from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path

from more_itertools import all_unique, always_iterable, flatten, map_reduce, unique_everseen

from tellback.analysis.grouping import assign_levels
from tellback.analysis.mismatches import list_differing_revisions
from tellback.analysis.notes import RunNote
from tellback.results import kinds
from tellback.results.folder import read_folder, run_folders
from tellback.results.outputs import complete_outputs, outputs_at
from tellback.results.record import TaskRecord
from tellback.results.task_run import TaskRun, link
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
        in_memory[record.samples].with_record(record)
        if record.samples in in_memory
        else TaskRun(record, registry.find(record.benchmark or record.task))
        for record in records
    ]
    link(runs)
    return runs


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
    return named_apart([run for _, run in runs], vary)


def find_incomplete_runs(paths: Sequence[Path]) -> Iterator[RunNote]:
    """Yields a note for each result below these paths that is incomplete or being replaced."""
    folders = (folder for path in paths if path.is_dir() for folder in run_folders(path))
    for folder in map(read_folder, unique_everseen(folders)):
        for label, attempt in folder.attempts.items():
            if not attempt.preparatory:
                kind = kinds.NOT_REPLACED if label in folder.tasks else kinds.INCOMPLETE
                name = folder.tasks.get(label, attempt).tested_model or folder.path.name
                yield RunNote(kind(run=name), attempt.task)


def named_apart(runs: Sequence[list[TaskRun]], vary: str | None = None) -> list[TaskRun]:
    """Renames the runs whose names clash after their folders, and returns all runs in one list.
    Each inner list holds one model's tasks. `vary` names a factor that differs on purpose."""
    if vary is not None:
        runs = assign_levels(runs, vary)
    for _, run in _find_name_clashes(runs):
        for task in run:
            folder, model = task.record.folder.resolve(), task.record.model
            # Below its --output_path, the harness makes a folder named after the model.
            harness_folder = (
                model.name.replace("/", "__") if model and not task.record.benchmark else None
            )
            task.name = folder.parent.name if folder.name == harness_folder else folder.name
    clashing = _find_name_clashes(runs)
    paths = [
        f"{run[0].record.samples.resolve().parent.parent.name}/{run[0].name}" for _, run in clashing
    ]
    paths_differ = all_unique(paths)
    for (number, run), path in zip(clashing, paths, strict=True):
        for task in run:
            task.name = path if paths_differ else f"{task.name} ({number})"
    _link_controls(named := list(flatten(runs)))
    return named


def _link_controls(runs: Sequence[TaskRun]) -> None:
    """Attaches each control that was run as a separate task to the runs on the same items."""
    for control in (run for run in runs if run.definition.control):
        for run in (run for run in runs if not run.definition.control):
            is_same_family = run.benchmark.family == control.benchmark.family
            if is_same_family and run.scored.items_digest == control.scored.items_digest:
                run.control_runs.append(control)


def scored_in(
    folder: Path, registry: Registry, fresh: Sequence[TaskRun] = ()
) -> list[list[TaskRun]]:
    """Loads the scored runs of one run folder, grouped by model, ignoring any sweep inside it."""
    return _group_scored_runs(complete_outputs(read_folder(folder)), registry, fresh)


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
        run for records in outputs_at(path) for run in _group_scored_runs(records, registry, fresh)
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


def _find_name_clashes(runs: Sequence[list[TaskRun]]) -> list[tuple[int, list[TaskRun]]]:
    """Returns the models, numbered from 1, whose runs clash with another model's by name."""
    return [
        (number, run)
        for number, run in enumerate(runs, 1)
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
