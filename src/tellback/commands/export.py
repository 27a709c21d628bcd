"""`tellback export`: checked files for a leaderboard."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from more_itertools import all_unique

from tellback.analysis.columns import rank_by_headline
from tellback.analysis.comparability import align_runs
from tellback.analysis.grouping import group_by_kind
from tellback.analysis.loading import build_task_runs, named_apart
from tellback.analysis.media import MovedData, describe_missing_data, parse_moved_data
from tellback.analysis.verdicts import describe_standing
from tellback.results.encodings import noting_encodings
from tellback.results.folder import INDEX, RunFolder, run_folders
from tellback.results.notes import Printable, noted
from tellback.results.outputs import outputs_at
from tellback.results.task_run import TaskRun
from tellback.tasks.benchmark import ExportFlags, Submission
from tellback.tasks.options import user_path
from tellback.tasks.registry import IncludePath, Registry
from tellback.utils.errors import InputError, first_few, unknown
from tellback.utils.files import write_keeping_the_old


class Exported(Printable):
    benchmark: str
    n: int
    checkpoint: str | None  # whose it is, where that is known


@noting_encodings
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
    """Check a run, or a submission's file. With `output_path`, write the submission. Of several
    checkpoints it takes each benchmark's leader, unless one is named."""
    path, registry = user_path(source), Registry(include_path)
    output = None if output_path is None else user_path(output_path)
    if output is not None and (output / INDEX).exists():
        raise InputError(f"{output}: is a run folder. Choose another --output_path.")
    flags = ExportFlags(None, split, output, snap_cs, raw)
    made: list[tuple[str, str | None, Submission]]
    if path.is_dir() or path.suffix == ".jsonl":
        runs = _chosen(_candidates(path, task, split, registry), checkpoint, path)
        made = _of_runs(runs, flags, data, path)
    else:
        takers = [registry.find(task)] if task else registry.benchmarks
        made = []
        if taker := next((benchmark for benchmark in takers if benchmark.export_file), None):
            assert taker.export_file
            source_data = data.get(taker.name) if isinstance(data, Mapping) else data
            made = [(taker.name, None, taker.export_file(path, replace(flags, data=source_data)))]
    if not made:
        raise InputError(f"{path}: holds nothing that has a leaderboard. Use `tellback report`.")
    exported = [_written(*parts, output) for parts in made]
    return exported[0] if len(exported) == 1 else exported


def _candidates(
    path: Path, task: str | None, split: str | None, registry: Registry
) -> list[TaskRun]:
    """The results that could be exported, each joined to the stages that fed it."""
    folders = run_folders(path) if path.is_dir() else []
    if folders == [path]:
        return _of_folder(RunFolder(path), task, split, registry)
    found = [build_task_runs(records, registry) for records in outputs_at(path)]
    if not any(found):
        raise InputError(
            f"{path}: holds no finished run. Give the --output_path of `tellback run`, or of "
            "lm_eval with --log_samples."
        )

    def matches(run: TaskRun) -> bool:
        is_of_split = split in (None, run.record.options.get("split"))
        return task in (None, run.task, run.record.label) and is_of_split

    matching = [list(filter(matches, runs)) for runs in found]
    final = [
        [r for r in runs if r.task in r.benchmark.tasks and not r.record.preparatory]
        for runs in matching
    ]
    return named_apart([runs for runs in (final if any(final) else matching) if runs])


def _of_folder(
    folder: RunFolder, task: str | None, split: str | None, registry: Registry
) -> list[TaskRun]:
    labels = folder.labels(task=task, split=split)
    benchmarks = {folder.tasks[label].benchmark for label in labels}
    feeding = [
        label
        for label, record in folder.tasks.items()
        if record.benchmark in benchmarks and record.preparatory and record.status == "complete"
    ]
    runs = build_task_runs([folder.complete(label) for label in [*labels, *feeding]], registry)
    return runs[: len(labels)]


def _chosen(runs: Sequence[TaskRun], name: str | None, path: Path) -> dict[TaskRun, list[str]]:
    """The runs to export, each with the reason for choosing it."""
    if name is not None:
        if not (named := [run for run in runs if run.name == name]):
            raise unknown(f"checkpoint in {path}:", name, {run.name for run in runs})
        return {run: [f"This is {name}, as you asked."] for run in named}
    chosen: dict[TaskRun, list[str]] = {}
    for rivals in group_by_kind(runs):
        if len(rivals) == 1 or not rivals[0].benchmark.export:
            chosen[rivals[0]] = []
            continue
        alignment = align_runs(rivals, allow_different=True, separate_sets=False)
        shown = alignment.runs
        ranking, short = rank_by_headline(shown), {run.name: run.name for run in rivals}
        if not (rivals[0].definition.is_scored and ranking.ranked):
            raise InputError(
                f"{path}: {rivals[0].task} has no score by which to choose among "
                f"{first_few(short)}. Name one with --checkpoint."
            )
        said = describe_standing(shown, short, alignment.list_mismatches(shown))["text"]
        leader = next(run for run in rivals if run.name == ranking.ranked[0])
        chosen[leader] = [f"This is the leader, {leader.name}; --checkpoint names another. {said}"]
    return chosen


def _of_runs(
    chosen: Mapping[TaskRun, Sequence[str]], flags: ExportFlags, data: MovedData, path: Path
) -> list[tuple[str, str | None, Submission]]:
    exported = [run for run in chosen if run.benchmark.export]
    moved = parse_moved_data(data, list(chosen) if isinstance(data, Mapping) else exported)
    made: list[tuple[str, str | None, Submission]] = []
    for run in exported:
        submission = _submission(run, replace(flags, data=moved.get(run.benchmark.name)))
        submission = replace(submission, notes=[*chosen[run], *submission.notes])
        made.append((run.benchmark.name, run.name, submission))
    if not all_unique(name for *_, submission in made for name in submission.files):
        labels = (run.record.label for run in exported)
        raise InputError(
            f"{path}: holds several results ({first_few(labels)}). Choose one with --task or "
            "--split."
        )
    return made


def _submission(run: TaskRun, flags: ExportFlags) -> Submission:
    assert run.benchmark.export
    try:
        submission = run.benchmark.export(run, flags)
    except InputError:
        if not flags.data and (advice := describe_missing_data(run)):
            raise InputError(advice) from None
        raise
    return replace(submission, notes=[*submission.notes, *run.notes])


def _written(
    benchmark: str, checkpoint: str | None, submission: Submission, folder: Path | None
) -> Exported:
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
        checkpoint=checkpoint,
        tables=list(submission.tables),
        **noted([*submission.notes, *replaced]),
        files={name: str(path) for name, path in files.items()},
    )
