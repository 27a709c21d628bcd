"""`tellback export`: checked files for a leaderboard."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from more_itertools import all_unique

from tellback.analysis.loading import task_runs
from tellback.analysis.media import MovedData, by_benchmark, has_gone
from tellback.results.encodings import noting_encodings
from tellback.results.folder import INDEX, RunFolder
from tellback.results.notes import Printable, noted
from tellback.results.task_run import TaskRun
from tellback.tasks.benchmark import ExportFlags, Submission
from tellback.tasks.options import user_path
from tellback.tasks.registry import IncludePath, Registry
from tellback.utils.errors import InputError, first_few
from tellback.utils.files import write_keeping_the_old


class Exported(Printable):
    benchmark: str
    n: int


@noting_encodings
def export(
    source: str | Path,
    *,
    output_path: str | Path | None = None,
    data: MovedData = None,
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
    flags = ExportFlags(None, split, output, snap_cs, raw)
    if path.is_dir():
        made = _of_folder(RunFolder.existing(path), task, flags, data, registry)
    else:
        takers = [registry.find(task)] if task else registry.benchmarks
        made = []
        if taker := next((benchmark for benchmark in takers if benchmark.export_file), None):
            assert taker.export_file
            source_data = data.get(taker.name) if isinstance(data, Mapping) else data
            made = [(taker.name, taker.export_file(path, replace(flags, data=source_data)))]
    if not made:
        raise InputError(f"{path}: holds nothing that has a leaderboard. Use `tellback report`.")
    exported = [_written(benchmark, submission, output) for benchmark, submission in made]
    return exported[0] if len(exported) == 1 else exported


def _of_folder(
    folder: RunFolder, task: str | None, flags: ExportFlags, data: MovedData, registry: Registry
) -> list[tuple[str, Submission]]:
    labels = folder.labels(task=task, split=flags.split)
    benchmarks = {folder.tasks[label].benchmark for label in labels}
    feeding = [
        label
        for label, record in folder.tasks.items()
        if record.benchmark in benchmarks and record.preparatory and record.status == "complete"
    ]
    runs = task_runs([folder.complete(label) for label in [*labels, *feeding]], registry)
    exported = [run for run in runs[: len(labels)] if run.benchmark.export]
    moved = by_benchmark(data, runs if isinstance(data, Mapping) else exported)
    made = [
        (run.benchmark.name, _submission(run, replace(flags, data=moved.get(run.benchmark.name))))
        for run in exported
    ]
    if not all_unique(name for _, submission in made for name in submission.files):
        raise InputError(
            f"{folder.path}: holds several results ({first_few(labels)}). Choose one with --task "
            "or --split."
        )
    return made


def _submission(run: TaskRun, flags: ExportFlags) -> Submission:
    assert run.benchmark.export
    try:
        submission = run.benchmark.export(run, flags)
    except InputError:
        if not flags.data and (advice := has_gone(run)):
            raise InputError(advice) from None
        raise
    return replace(submission, notes=[*submission.notes, *run.notes])


def _written(benchmark: str, submission: Submission, folder: Path | None) -> Exported:
    files = {name: folder / name for name in submission.files} if folder else {}
    contents: dict[Path, bytes | None] = (
        dict.fromkeys(folder / n for n in submission.outdates) if folder else {}
    )
    for name, path in files.items():
        content = submission.files[name]
        contents[path] = (
            content.encode(errors="backslashreplace") if isinstance(content, str) else content
        )
    replaced = write_keeping_the_old(contents, benchmark)
    return Exported(
        benchmark=benchmark,
        n=submission.n,
        tables=list(submission.tables),
        **noted([*submission.notes, *replaced]),
        files={name: str(path) for name, path in files.items()},
    )
