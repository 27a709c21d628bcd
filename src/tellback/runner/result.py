"""What `run` and `score` keep of a result, and what they return and print with `--json`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NotRequired, final

from tellback.analysis.comparison import Comparison
from tellback.analysis.loading import named_apart
from tellback.analysis.scoreboard import Scoreboard, add_passing_notes, scoreboard
from tellback.captions.controls import controls_table
from tellback.results.folder import RunFolder
from tellback.results.notes import Note, Printable, add_notes, noted
from tellback.results.provenance import texts_of
from tellback.results.record import TaskRecord
from tellback.results.stored_items import write_items
from tellback.results.task_run import TaskRun
from tellback.tasks.benchmark import Summary
from tellback.utils.files import to_json
from tellback.utils.render.tables import Table


@final
class Result(Printable):
    """The result of one task."""

    benchmark: str
    task: str
    title: str
    n: int
    headline: str  # the key in `metrics` to quote
    metrics: dict[str, float | None]
    unfinished: dict[str, str]  # why, by id
    provenance: dict[str, str | None]  # digests of what is behind it
    model: NotRequired[str]
    words: NotRequired[float | None]  # the mean length of the captions that it read
    table: NotRequired[Scoreboard]  # of all the tasks of a single run, as `tellback table` gives it
    calibration: NotRequired[Summary]
    controls: NotRequired[dict[str, dict[str, float | None]]]  # each one's value and stderr


@final
class Sweep(Comparison):
    """The results of several checkpoints, with their comparison."""

    runs: list[Result]
    failed: dict[str, str]  # why, by checkpoint
    folder: str | None


def fill_record(run: TaskRun) -> None:
    record, scored = run.record, run.scored
    record.n, record.metrics = len(scored.docs), dict(scored.values)
    record.unfinished = scored.unfinished.reasons
    record.notes = noted(run.own_notes)["notes"]
    record.caveats = list(map(str, record.typed_caveats))


def outputs_of(run: TaskRun) -> dict[str, str]:
    """The texts of the files that it keeps beside its samples, by name."""
    task, benchmark = run.definition, run.benchmark
    if task.name in benchmark.tasks:
        return benchmark.outputs(run.scored)
    if task.is_for_reader or task.control:
        return {}
    return {"captions.json": to_json(texts_of(run.scored), indent=1) + "\n"}


def keep_result(folder: RunFolder, run: TaskRun) -> None:
    """Fills in the record and writes the other files. The samples must be written first."""
    record = run.record
    fill_record(run)
    for name, text in outputs_of(run).items():
        folder.keep(record.label, name, text)
    if run.definition.is_built_in:
        path = folder.claim(record.label, "table", f"items_{record.label}.jsonl.gz")
        write_items(path, run.scored, record.samples)


def keep_summary(
    folder: RunFolder, label: str, summary: Summary, texts: Mapping[str, str]
) -> Summary:
    """Writes what a stage's follow-up gave."""
    if "typed_notes" not in dict(summary):  # a hook may give plain sentences
        summary.update(noted(summary["notes"]))  # type: ignore[typeddict-item]
    texts = {**texts, "calibration.json": to_json(summary, indent=1) + "\n"}
    summary["files"] = {Path(n).stem: str(folder.keep(label, n, texts[n])) for n in texts}
    return summary


def add_summary(result: Result, summary: Summary) -> None:
    result["calibration"] = summary
    result["files"] = {k: v for k, v in result["files"].items() if k not in summary["files"]}


def files_of(record: TaskRecord) -> dict[str, str]:
    return {kind: str(record.file(kind)) for kind in record.files if kind != "table"}


def result_of(run: TaskRun) -> Result:
    scored, record, benchmark = run.scored, run.record, run.benchmark
    tables = [_summary(run), *controls_table(run)]
    tables += benchmark.tables(scored) if run.task in benchmark.tasks else []
    result = Result(
        benchmark=benchmark.name,
        task=run.task,
        title=run.set_title,
        n=len(scored.docs),
        headline=",".join(scored.headline),
        metrics=dict(record.metrics),
        unfinished=dict(record.unfinished),
        provenance=record.provenance.model_dump(),
        tables=[table for table in tables if table["rows"]],
        notes=[],
        typed_notes=[],
        files=files_of(record),
    )
    add_notes(result, run.notes)
    if record.tested_model:
        result["model"] = record.tested_model
    if run.caption_lengths:
        result["words"] = run.caption_lengths.estimate.value
    estimates = {c.label: c.observed.estimate for c in run.controls if not c.has_columns}
    if estimates:
        result["controls"] = {
            n: {"value": e.value, "stderr": e.stderr} for n, e in estimates.items()
        }
    return result


def add_table(results: Sequence[Result], runs: Sequence[TaskRun], notes: Sequence[Note]) -> None:
    """`notes` are about the command. Captioning alone has no table."""
    if scored := [run for run in runs if run.task in run.benchmark.tasks]:
        board = scoreboard(named_apart([scored]), allow_different=True)
        add_passing_notes(board, notes)
        for result in results:
            result["table"] = board


def forget_files(result: Result) -> None:
    """Removes the paths from a result whose folder was only temporary."""
    result["files"] = {}
    if "calibration" in result:
        result["calibration"]["files"] = {}


def _summary(run: TaskRun) -> Table:
    scored, filters = run.scored, list(run.definition.filters)

    def cells(name: str, filter_name: str) -> list[float | None]:
        value, stderr = (run.record.metrics[f"{name}{e},{filter_name}"] for e in ("", "_stderr"))
        return [scored.cell(name, value), scored.cell(name, stderr)]

    names = filters if filters[1:] else ["value"]
    return Table(
        title="Overall",
        columns=["metric", *(column for name in names for column in (name, "stderr"))],
        rows=[
            [name, *(cell for filter_name in filters for cell in cells(name, filter_name))]
            for name in run.benchmark.summary_of(scored)
        ],
    )
