"""What `run` and `score` save with a result, and what they return and print with `--json`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NotRequired, final

from tellback.analysis.comparison import Comparison
from tellback.analysis.loading import name_runs
from tellback.analysis.scoreboard import Scoreboard, add_command_notes, build_scoreboard
from tellback.captions.controls import build_controls_table
from tellback.results.notes import Note, Printable, add_notes, serialise_notes
from tellback.results.provenance import collect_reply_texts
from tellback.results.record import Scores, TaskRecord
from tellback.tasks.benchmark import FollowUp, Summary, TaskRun
from tellback.utils.files import to_json
from tellback.utils.render.tables import Table


@final
class Result(Printable):
    """The result of one task."""

    benchmark: str
    task: str
    data_set: str | None  # its name, or None for the benchmark's default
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


class Calibration:
    """Runs a benchmark's follow-up while its result is being committed, and keeps its summary."""

    def __init__(self, follow_up: FollowUp) -> None:
        self.follow_up = follow_up

    def finish(self, run: TaskRun, further: Sequence[TaskRun]) -> dict[str, str]:
        """Calibrates a judge's scores, given any `further` runs such as that on the train split.
        Returns the texts of the files to save, by name."""
        summary, texts = self.follow_up.finish(run, further)
        if "typed_notes" not in dict(summary):  # a hook may give plain sentences
            summary.update(serialise_notes(summary["notes"]))  # type: ignore[typeddict-item]
        self._summary, self._names = summary, [*texts, "calibration.json"]
        return {**texts, "calibration.json": to_json(summary, indent=1) + "\n"}

    def summarise(self, record: TaskRecord) -> Summary:
        """Returns the finished calibration's summary, with its files' paths from the record."""
        paths, summary = list_files(record), self._summary.copy()
        summary["files"] = {Path(name).stem: paths[Path(name).stem] for name in self._names}
        return summary


def add_scores(run: TaskRun) -> TaskRun:
    """Returns the run with its metrics and its notes copied into its record."""
    scores = Scores(
        n=len(run.scored.docs),
        metrics=run.scored.values,
        unfinished=run.scored.unfinished.reasons,
        notes=serialise_notes(run.own_notes)["notes"],
        caveats=list(map(str, run.record.typed_caveats)),
    )
    return run.replace(record=run.record.with_parts(scores))


def build_outputs(run: TaskRun) -> dict[str, str]:
    """Returns the texts of the files that a stage keeps beside its samples, by name."""
    task, benchmark = run.definition, run.benchmark
    if task.name in benchmark.tasks:
        return benchmark.outputs(run.scored)
    if task.is_for_reader or task.control:
        return {}
    return {"captions.json": to_json(collect_reply_texts(run.scored), indent=1) + "\n"}


def list_files(record: TaskRecord) -> dict[str, str]:
    """Returns the path of each of a stage's files that users open, by its kind."""
    names = {kind: Path(name).name for kind, name in record.files.items() if kind != "table"}
    return {kind: str(record.folder / name) for kind, name in names.items()}


def build_result(run: TaskRun, calibration: Summary | None = None) -> Result:
    """Returns what `--json` prints for one task."""
    scored, record, benchmark = run.scored, run.record, run.benchmark
    tables = [_build_summary_table(run), *build_controls_table(scored, run.controls)]
    if run.task in benchmark.tasks:
        tables += benchmark.tables(scored)
    of_calibration: Mapping[str, str] = calibration["files"] if calibration else {}
    result = Result(
        benchmark=benchmark.name,
        task=run.task,
        data_set=record.data_set.name,
        title=run.set_title,
        n=len(scored.docs),
        headline=",".join(scored.headline),
        metrics=dict(record.metrics),
        unfinished=dict(record.unfinished),
        provenance=record.provenance.model_dump(),
        tables=[table for table in tables if table["rows"]],
        notes=[],
        typed_notes=[],
        files={k: path for k, path in list_files(record).items() if k not in of_calibration},
    )
    add_notes(result, run.notes)
    if record.tested_model:
        result["model"] = record.tested_model
    if run.caption_lengths:
        result["words"] = run.caption_lengths.estimate.value
    estimates = {
        c.label: c.observed.estimate for c in run.controls if c.observed and not c.is_separate_task
    }
    if estimates:
        result["controls"] = {
            label: {"value": estimate.value, "stderr": estimate.stderr}
            for label, estimate in estimates.items()
        }
    if calibration:
        result["calibration"] = calibration
    return result


def add_table(results: Sequence[Result], runs: Sequence[TaskRun], notes: Sequence[Note]) -> None:
    """Gives each result the table of all the scored runs, with these notes on the command."""
    if scored := [run for run in runs if run.task in run.benchmark.tasks]:
        board = build_scoreboard(name_runs([scored]), allow_different=True)
        add_command_notes(board, notes)
        for result in results:
            result["table"] = board


def forget_files(result: Result) -> None:
    """Removes the paths from a result whose folder was only temporary."""
    result["files"] = {}
    if "calibration" in result:
        result["calibration"]["files"] = {}


def _build_summary_table(run: TaskRun) -> Table:
    """Returns a table of the run's main metrics, with a value and an error for each filter."""
    scored, filters = run.scored, list(run.definition.filters)
    columns, rows = ["metric"], []
    for filter_name in filters:
        columns += [filter_name if len(filters) > 1 else "value", "stderr"]
    for name in run.benchmark.list_summary_metrics(scored):
        keys = [f"{name}{suffix},{each}" for each in filters for suffix in ("", "_stderr")]
        rows.append([name, *(scored.format_cell(name, run.record.metrics[key]) for key in keys)])
    return Table(title="Overall", columns=columns, rows=rows)
