"""The scored runs that a command's paths name, each under a name of its own."""

from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path

from more_itertools import all_unique, always_iterable, flatten, map_reduce, unique_everseen

from tellback.analysis.grouping import with_levels
from tellback.analysis.mismatches import differing_revisions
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


def run_paths(runs: Sequence[Runs]) -> list[Path]:
    return [user_path(path) for given in runs for path in always_iterable(given)]


def task_runs(
    records: Sequence[TaskRecord], registry: Registry, fresh: Sequence[TaskRun] = ()
) -> list[TaskRun]:
    """The stages of one run, joined to each other. Those that are `fresh` are in memory already."""
    known = {run.record.samples: run for run in fresh}
    runs = [
        known[record.samples].with_record(record)
        if record.samples in known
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
    """In the order given. A run that several paths reach counts once, unless a path is repeated."""
    found = (
        (paths[:index].count(path), run)
        for index, path in enumerate(paths)
        for run in _scored_at(path, registry, fresh)
    )
    runs = unique_everseen(
        found, lambda pair: (pair[0], *(task.record.samples.resolve() for task in pair[1]))
    )
    return named_apart([run for _, run in runs], vary)


def notes_on_folders(paths: Sequence[Path]) -> Iterator[RunNote]:
    """What a table would otherwise pass over in silence."""
    folders = (folder for path in paths if path.is_dir() for folder in run_folders(path))
    for folder in map(read_folder, unique_everseen(folders)):
        for label, attempt in folder.attempts.items():
            if not attempt.preparatory:
                kind = kinds.NOT_REPLACED if label in folder.tasks else kinds.INCOMPLETE
                name = folder.tasks.get(label, attempt).tested_model or folder.path.name
                yield RunNote(kind(run=name), attempt.task)


def named_apart(runs: Sequence[list[TaskRun]], vary: str | None = None) -> list[TaskRun]:
    """`vary` names a factor that differs on purpose."""
    if vary is not None:
        runs = with_levels(runs, vary)
    for _, run in _namesakes(runs):
        for task in run:
            folder, model = task.record.folder.resolve(), task.record.model
            # Below its --output_path, the harness makes a folder named after the model.
            below = model.name.replace("/", "__") if model and not task.record.benchmark else None
            task.name = folder.parent.name if folder.name == below else folder.name
    namesakes = _namesakes(runs)
    paths = [
        f"{run[0].record.samples.resolve().parent.parent.name}/{run[0].name}"
        for _, run in namesakes
    ]
    paths_differ = all_unique(paths)
    for (number, run), path in zip(namesakes, paths, strict=True):
        for task in run:
            task.name = path if paths_differ else f"{task.name} ({number})"
    _link_controls(named := list(flatten(runs)))
    return named


def _link_controls(runs: Sequence[TaskRun]) -> None:
    """A control that was run as a task in its own right stands beside any run on its items."""
    for control in (run for run in runs if run.definition.control):
        for run in (run for run in runs if not run.definition.control):
            is_alike = run.benchmark.family == control.benchmark.family
            if is_alike and run.scored.items_digest == control.scored.items_digest:
                run.control_runs.append(control)


def scored_in(
    folder: Path, registry: Registry, fresh: Sequence[TaskRun] = ()
) -> list[list[TaskRun]]:
    """Of one run folder, without any sweep inside it."""
    return _scored(complete_outputs(read_folder(folder)), registry, fresh)


def _scored(
    records: Sequence[TaskRecord], registry: Registry, fresh: Sequence[TaskRun]
) -> list[list[TaskRun]]:
    """The tasks of each model."""
    scored = [run for run in task_runs(records, registry, fresh) if run.task in run.benchmark.tasks]
    final = [run for run in scored if not run.record.preparatory] or scored
    return list(map_reduce(final, lambda run: run.name).values())


def _scored_at(path: Path, registry: Registry, fresh: Sequence[TaskRun]) -> list[list[TaskRun]]:
    runs = [run for records in outputs_at(path) for run in _scored(records, registry, fresh)]
    if not runs:
        records = read_folder(path).records if path.is_dir() else []
        if error := next((record.error for record in records if record.error), None):
            raise InputError(f"{path}: holds no complete score. Its run ended with this: {error}")
        raise InputError(
            f"{path}: holds no complete score. If its run stopped early, run that command again. "
            "Under lm_eval, add --log_samples; captions also need a reader's run."
        )
    return runs


def _namesakes(runs: Sequence[list[TaskRun]]) -> list[tuple[int, list[TaskRun]]]:
    """The numbered runs that cannot share a row with another of their name."""
    return [
        (number, run)
        for number, run in enumerate(runs, 1)
        if any(_clash(a, b) for other in runs if other is not run for a, b in product(run, other))
    ]


def _clash(a: TaskRun, b: TaskRun) -> bool:
    if a.name != b.name:
        return False
    first, second = a.model, b.model
    has_other_weights = bool(first and second and differing_revisions(first, second))
    return has_other_weights or a.comparison_key == b.comparison_key
