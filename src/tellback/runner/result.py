"""The result of one task, as `--json` prints it and the Python functions return it."""

from collections.abc import Sequence
from typing import Any, NotRequired, TypedDict

from tellback.tasks.benchmark import Benchmark
from tellback.tasks.scored import Scored, Table


class Result(TypedDict):
    benchmark: str
    task: str
    title: str  # the task, marked if its set was generated
    n: int
    headline: str  # the key in `metrics` to quote
    metrics: dict[str, float | None]
    tables: list[Table]
    notes: list[str]
    files: dict[str, str]
    model: NotRequired[str]
    calibration: NotRequired[dict[str, Any]]


def result_of(benchmark: Benchmark, scored: Scored, notes: Sequence[str]) -> Result:
    captioning = scored.task.name == benchmark.caption_task
    names = list(scored.metrics) if captioning else benchmark.summary
    tables = [_summary(scored, names), *([] if captioning else benchmark.tables(scored))]
    remarks = [] if captioning else benchmark.remarks(scored)
    return Result(
        benchmark=benchmark.name,
        task=scored.task.name,
        title=scored.title,
        n=len(scored.docs),
        headline=",".join(scored.task.headline),
        metrics=scored.values,
        tables=[table for table in tables if table["rows"]],
        notes=list(dict.fromkeys([*scored.alarms(), *remarks, *notes])),
        files={},
    )


def _summary(scored: Scored, names: Sequence[str]) -> Table:
    filters = list(scored.task.filters)
    return Table(
        title="Overall",
        columns=["metric", *(column for name in filters for column in (name, "stderr"))],
        rows=[
            [name, *(scored.values[f"{name}{s},{f}"] for f in filters for s in ("", "_stderr"))]
            for name in names
            if name in scored.metrics
        ],
    )
