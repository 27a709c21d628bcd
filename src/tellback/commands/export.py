"""`tellback export`: checked files for a leaderboard."""

from dataclasses import replace
from pathlib import Path

from more_itertools import all_unique

from tellback.analysis.loading import task_runs
from tellback.runs.folder import INDEX, RunFolder
from tellback.runs.outputs import Output
from tellback.tasks.benchmark import ExportFlags, Submission
from tellback.tasks.options import user_path
from tellback.tasks.registry import IncludePath, Registry
from tellback.tasks.task_run import TaskRun
from tellback.utils.errors import InputError, first_few
from tellback.utils.files import write_keeping_the_old
from tellback.utils.tables import Printable


class Exported(Printable):
    benchmark: str
    n: int


def export(
    source: str | Path,
    *,
    output_path: str | Path | None = None,
    data: str | Path | None = None,
    split: str | None = None,
    task: str | None = None,
    snap_cs: bool = False,
    raw: bool = False,
    include_path: IncludePath = None,
) -> Exported | list[Exported]:
    """Check a run folder, or a submission's file. With `output_path`, write the submission."""
    path, registry = user_path(source), Registry(include_path)
    output = None if output_path is None else user_path(output_path)
    if output is not None and (output / INDEX).exists():
        raise InputError(f"{output}: is a run folder. Choose another --output_path.")
    flags = ExportFlags(data, split, output, snap_cs, raw)
    if path.is_dir():
        made = _of_folder(RunFolder.existing(path), task, flags, registry)
    else:
        takers = [registry.find(task)] if task else registry.benchmarks
        made = next(([(b.name, b.export_file(path, flags))] for b in takers if b.export_file), [])
    if not made:
        raise InputError(f"{path}: holds nothing that has a leaderboard. Use `tellback report`.")
    exported = [_written(benchmark, submission, output) for benchmark, submission in made]
    return exported[0] if len(exported) == 1 else exported


def _of_folder(
    folder: RunFolder, task: str | None, flags: ExportFlags, registry: Registry
) -> list[tuple[str, Submission]]:
    labels = folder.labels(task=task, split=flags.split)
    benchmarks = {folder.tasks[label].benchmark for label in labels}
    feeding = [
        label
        for label, entry in folder.tasks.items()
        if entry.benchmark in benchmarks and entry.preparatory and entry.status == "complete"
    ]
    runs = task_runs([Output.of(folder, label) for label in [*labels, *feeding]], registry)
    made = [
        (run.benchmark.name, _with_warnings(run.benchmark.export(run, flags), run))
        for run in runs[: len(labels)]
        if run.benchmark.export
    ]
    if not all_unique(name for _, submission in made for name in submission.files):
        raise InputError(f"{folder.path}: holds {first_few(labels)}. Add --task or --split.")
    return made


def _with_warnings(submission: Submission, run: TaskRun) -> Submission:
    return replace(submission, notes=list(dict.fromkeys([*submission.notes, *run.warnings])))


def _written(benchmark: str, submission: Submission, folder: Path | None) -> Exported:
    files = {name: folder / name for name in submission.files} if folder else {}
    contents: dict[Path, bytes | None] = (
        dict.fromkeys(folder / n for n in submission.outdates) if folder else {}
    )
    for name, path in files.items():
        own = submission.files[name]
        contents[path] = own.encode(errors="backslashreplace") if isinstance(own, str) else own
    replaced = write_keeping_the_old(contents)
    return Exported(
        benchmark=benchmark,
        n=submission.n,
        tables=list(submission.tables),
        notes=[*submission.notes, *replaced],
        files={name: str(path) for name, path in files.items()},
    )
