"""What `run` and `score` return, and print with `--json`."""

from collections.abc import Sequence
from typing import NotRequired, final

from tellback.analysis.comparison_records import Comparison
from tellback.captions.controls import Controls
from tellback.results.notes import Notes, Printable, add_notes
from tellback.results.record import Provenance
from tellback.results.scored import Scored
from tellback.tasks.benchmark import Benchmark, Summary
from tellback.utils.render.tables import Table


@final
class Result(Printable):
    """Of one task."""

    benchmark: str
    task: str
    title: str
    n: int
    headline: str  # the key in `metrics` to quote
    metrics: dict[str, float | None]
    unfinished: dict[str, str]  # why, by id
    provenance: dict[str, str | None]  # digests of what is behind it
    model: NotRequired[str]
    calibration: NotRequired[Summary]
    controls: NotRequired[dict[str, dict[str, float | None]]]  # each one's value and stderr


@final
class Sweep(Comparison):
    """Of several checkpoints."""

    runs: list[Result]
    failed: dict[str, str]  # why, by checkpoint
    folder: str | None


def result_of(benchmark: Benchmark, scored: Scored, notes: Notes, provenance: Provenance) -> Result:
    captioning = scored.task.name == benchmark.caption_task
    tables = [_summary(scored, benchmark.summary_of(scored))]
    tables += [] if captioning else benchmark.tables(scored)
    result = Result(
        benchmark=benchmark.name,
        task=scored.task.name,
        title=benchmark.title(scored),
        n=len(scored.docs),
        headline=",".join(scored.headline),
        metrics=scored.values,
        unfinished=scored.unfinished.reasons,
        provenance=provenance.model_dump(),
        tables=[table for table in tables if table["rows"]],
        notes=[],
        typed_notes=[],
        files={},
    )
    add_notes(result, [*scored.alarms(), *benchmark.remarks_on(scored), *notes])
    return result


def add_controls(result: Result, controls: Controls, scored: Scored) -> None:
    estimates = {name: own.estimate for name, own in controls.observed(scored).items()}
    result["controls"] = {n: {"value": e.value, "stderr": e.stderr} for n, e in estimates.items()}
    result["tables"].insert(1, controls.table(scored))


def forget_files(result: Result) -> None:
    """For a run whose folder was only temporary."""
    result["files"] = {}
    if "calibration" in result:
        result["calibration"]["files"] = {}


def _summary(scored: Scored, names: Sequence[str]) -> Table:
    filters = list(scored.task.filters)
    return Table(
        title="Overall",
        columns=["metric", *(column for name in filters for column in (name, "stderr"))],
        rows=[
            [name, *(scored.values[f"{name}{s},{f}"] for f in filters for s in ("", "_stderr"))]
            for name in names
        ],
    )
