"""`tellback export`: checked files for a leaderboard."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from more_itertools import all_unique

from tellback.analysis.comparability import align_runs
from tellback.analysis.grouping import group_by_kind, name_data_sets
from tellback.analysis.loading import build_task_runs, find_incomplete_runs, name_runs
from tellback.analysis.media import (
    MovedData,
    describe_missing_data,
    get_moved_path,
    parse_moved_data,
)
from tellback.analysis.ranking import rank_by_headline
from tellback.analysis.verdicts import describe_standing
from tellback.results.encodings import add_encoding_notes
from tellback.results.folder import (
    INDEX,
    RunFolder,
    build_ambiguity_error,
    find_run_folders,
    is_selected,
    read_folder,
)
from tellback.results.notes import Printable, serialise_notes
from tellback.results.outputs import find_saved_runs
from tellback.tasks.benchmark import ExportFlags, Submission, TaskRun
from tellback.tasks.options import user_path
from tellback.tasks.registry import IncludePath, Registry
from tellback.utils.errors import InputError, join_few, unknown_name_error
from tellback.utils.files import write_with_backup


class Exported(Printable):
    benchmark: str
    n: int
    checkpoint: str | None  # whose it is, where that is known


@add_encoding_notes
def export(
    source: str | Path,
    *,
    output_path: str | Path | None = None,
    checkpoint: str | None = None,
    data: MovedData = None,
    split: str | None = None,
    task: str | None = None,
    snap_cs: bool = False,
    raw: bool = False,
    include_path: IncludePath = None,
) -> Exported | list[Exported]:
    """Validates a run or a submission file, and writes the submission if `output_path` is given. Of
    several checkpoints it exports each benchmark's leader, unless one is named."""
    path, registry = user_path(source), Registry(include_path)
    output = None if output_path is None else user_path(output_path)
    if output is not None and (output / INDEX).exists():
        raise InputError(f"{output}: is a run folder. Choose another --output_path.")
    flags = ExportFlags(None, split, output, snap_cs, raw)
    submissions: list[tuple[str, str | None, Submission]]
    if path.is_dir() or path.suffix == ".jsonl":
        runs = _choose_runs(_load_candidates(path, task, split, registry), checkpoint, path)
        submissions = _build_submissions(runs, flags, data, path)
    else:
        benchmarks = [registry.find(task)] if task else registry.benchmarks
        submissions = []
        if benchmark := next((b for b in benchmarks if b.export_file), None):
            assert benchmark.export_file
            source_data = data.get(benchmark.name) if isinstance(data, Mapping) else data
            submission = benchmark.export_file(path, replace(flags, data=source_data))
            submissions = [(benchmark.name, None, submission)]
    if not submissions:
        raise InputError(f"{path}: holds nothing that has a leaderboard. Use `tellback report`.")
    exported = [_write_submission(*parts, output) for parts in submissions]
    return exported[0] if len(exported) == 1 else exported


def _load_candidates(
    path: Path, task: str | None, split: str | None, registry: Registry
) -> list[TaskRun]:
    """Loads the results at a path that match `task` and `split`, linked to their earlier stages."""
    folders = find_run_folders(path) if path.is_dir() else []
    if folders == [path]:
        return _load_folder(read_folder(path), task, split, registry)
    outputs = [build_task_runs(records, registry) for records in find_saved_runs(path)]
    if not any(outputs):
        raise InputError(
            f"{path}: holds no finished run. Give the --output_path of `tellback run`, or of "
            "lm_eval with --log_samples."
        )

    def matches_task_and_split(run: TaskRun) -> bool:
        is_of_split = split in (None, run.record.options.get("split"))
        return is_selected(run.record, task) and is_of_split

    matching = [list(filter(matches_task_and_split, runs)) for runs in outputs]
    final = [
        [r for r in runs if r.task in r.benchmark.tasks and not r.record.preparatory]
        for runs in matching
    ]
    return name_runs([runs for runs in (final if any(final) else matching) if runs])


def _load_folder(
    folder: RunFolder, task: str | None, split: str | None, registry: Registry
) -> list[TaskRun]:
    """Loads one folder's results that match `task` and `split`, linked to their earlier stages."""
    chosen = folder.find_results(task=task, split=split)
    preparatory = [
        r for r in folder.tasks.values() if r.preparatory and any(map(r.is_of_result, chosen))
    ]
    return name_data_sets(build_task_runs([*chosen, *preparatory], registry)[: len(chosen)])


def _choose_runs(runs: Sequence[TaskRun], name: str | None, path: Path) -> dict[TaskRun, list[str]]:
    """Returns the named checkpoint's runs, or else each task's leader, with notes on the choice."""
    if name is not None:
        if not (named := [run for run in runs if run.name == name]):
            raise unknown_name_error(f"checkpoint in {path}:", name, {run.name for run in runs})
        return {run: [f"This is {name}, as you asked."] for run in named}
    chosen: dict[TaskRun, list[str]] = {}
    for rivals in group_by_kind(runs):
        if len(rivals) == 1 or not rivals[0].benchmark.export:
            chosen[rivals[0]] = []
            continue
        alignment = align_runs(rivals, allow_different=True, separate_sets=False)
        aligned = alignment.runs
        ranking, names = rank_by_headline(aligned), {run.name: run.name for run in rivals}
        if not (rivals[0].definition.is_scored and ranking.ranked):
            raise InputError(
                f"{path}: {rivals[0].task} has no score by which to choose among "
                f"{join_few(names)}. Name one with --checkpoint."
            )
        verdict = next(describe_standing(aligned, names, alignment.list_mismatches(aligned)))[
            "text"
        ]
        leader = next(run for run in rivals if run.name == ranking.ranked[0])
        failures = [str(entry.note) for entry in find_incomplete_runs([path])]
        chosen[leader] = [
            *failures,
            f"This is the leader, {leader.name}; --checkpoint names another. {verdict}",
        ]
    return chosen


def _build_submissions(
    chosen: Mapping[TaskRun, Sequence[str]], flags: ExportFlags, data: MovedData, path: Path
) -> list[tuple[str, str | None, Submission]]:
    """Returns the benchmark, checkpoint and submission of each chosen run that has a
    leaderboard."""
    exported = [run for run in chosen if run.benchmark.export]
    moved = parse_moved_data(data, list(chosen) if isinstance(data, Mapping) else exported)
    submissions: list[tuple[str, str | None, Submission]] = []
    for run in exported:
        submission = _build_submission(run, replace(flags, data=get_moved_path(moved, run)))
        submission = replace(submission, notes=[*chosen[run], *submission.notes])
        submissions.append((run.benchmark.name, run.name, submission))
    if not all_unique(name for *_, submission in submissions for name in submission.files):
        raise build_ambiguity_error(path, [run.record for run in exported])
    return submissions


def _build_submission(run: TaskRun, flags: ExportFlags) -> Submission:
    """Calls the benchmark's export hook. If that fails and the data has moved, the error says
    so."""
    assert run.benchmark.export
    try:
        submission = run.benchmark.export(run, flags)
    except InputError:
        if not flags.data and (advice := describe_missing_data(run)):
            raise InputError(advice) from None
        raise
    return replace(submission, notes=[*submission.notes, *run.notes])


def _write_submission(
    benchmark: str, checkpoint: str | None, submission: Submission, folder: Path | None
) -> Exported:
    """Writes a submission's files to `folder`, if given, and returns the command's result."""
    files = {name: folder / name for name in submission.files} if folder else {}
    contents: dict[Path, bytes | None] = (
        dict.fromkeys(folder / n for n in submission.outdates) if folder else {}
    )
    for name, path in files.items():
        content = submission.files[name]
        contents[path] = (
            content.encode(errors="backslashreplace") if isinstance(content, str) else content
        )
    replaced = write_with_backup(contents, benchmark)
    return Exported(
        benchmark=benchmark,
        n=submission.n,
        checkpoint=checkpoint,
        tables=list(submission.tables),
        **serialise_notes([*submission.notes, *replaced]),
        files={name: str(path) for name, path in files.items()},
    )
