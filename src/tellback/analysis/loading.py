"""The scored runs that a command's paths name, each under a name of its own."""

from collections.abc import Sequence
from itertools import product
from pathlib import Path

from more_itertools import all_unique, always_iterable, flatten, map_reduce, unique_everseen

from tellback.analysis.factors import with_levels
from tellback.analysis.mismatches import differing_revisions
from tellback.results.folder import RunFolder
from tellback.results.outputs import Output, complete_outputs, outputs_at
from tellback.results.task_run import TaskRun
from tellback.tasks.documents import Doc
from tellback.tasks.options import user_path
from tellback.tasks.registry import Registry
from tellback.utils.errors import InputError

Runs = str | Path | Sequence[str | Path]


def run_paths(runs: Sequence[Runs]) -> list[Path]:
    return [user_path(path) for given in runs for path in always_iterable(given)]


def task_runs(outputs: Sequence[Output], registry: Registry) -> list[TaskRun]:
    """The tasks of one run, with each reader's joined to the captioning that fed it."""
    runs = [
        TaskRun(
            output.entry.tested_model or output.samples.stem,
            registry.find(output.entry.benchmark or output.entry.task),
            output,
        )
        for output in outputs
    ]
    captioning = {run.benchmark.name: run for run in runs if run.task == run.benchmark.caption_task}
    for run in runs:
        if run.entry.captioner and not run.entry.options.get("captions"):
            run.captioning_beside = captioning.get(run.benchmark.name)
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
        for run in _scored_at(path, registry)
    )
    runs = unique_everseen(
        found, lambda own: (own[0], *(task.output.samples.resolve() for task in own[1]))
    )
    return named_apart([run for _, run in runs], fresh, vary)


def named_apart(
    runs: Sequence[list[TaskRun]], fresh: Sequence[TaskRun], vary: str | None = None
) -> list[TaskRun]:
    """`fresh` runs are in memory already, and lend their scoring to their files. `vary` names a
    factor that differs on purpose."""
    in_memory = {run.output.samples: run for run in fresh if "scored" in vars(run)}
    questions: dict[str | None, list[Doc]] = {}
    for own in (own for task in flatten(runs) for own in (task, task.captioning_beside) if own):
        own.questions = questions
        if known := in_memory.get(own.output.samples):
            own.scored, own.options = known.scored, known.options
    if vary is not None:
        runs = with_levels(runs, vary)
    for _, run in _namesakes(runs):
        for task in run:
            folder, model = task.output.samples.parent.resolve(), task.entry.model
            # Below its --output_path, the harness makes a folder named after the model.
            below = model.name.replace("/", "__") if model and not task.entry.benchmark else None
            task.name = folder.parent.name if folder.name == below else folder.name
    namesakes = _namesakes(runs)
    paths = [
        f"{run[0].output.samples.resolve().parent.parent.name}/{run[0].name}"
        for _, run in namesakes
    ]
    paths_differ = all_unique(paths)
    for (number, run), path in zip(namesakes, paths, strict=True):
        for task in run:
            task.name = path if paths_differ else f"{task.name} ({number})"
    return list(flatten(runs))


def scored_in(folder: Path, registry: Registry) -> list[list[TaskRun]]:
    """Of one run folder, without any sweep inside it."""
    return _scored(complete_outputs(RunFolder(folder)), registry)


def _scored(outputs: Sequence[Output], registry: Registry) -> list[list[TaskRun]]:
    """The tasks of each model."""
    scored = [run for run in task_runs(outputs, registry) if run.task in run.benchmark.tasks]
    final = [run for run in scored if not run.entry.preparatory] or scored
    return list(map_reduce(final, lambda run: run.name).values())


def _scored_at(path: Path, registry: Registry) -> list[list[TaskRun]]:
    runs = [run for outputs in outputs_at(path) for run in _scored(outputs, registry)]
    if not runs:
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
    first, second = (
        run.entry.captioner if run.benchmark.caption_task else run.entry.model for run in (a, b)
    )
    has_other_weights = bool(first and second and differing_revisions(first, second))
    return has_other_weights or a.comparison_key == b.comparison_key
