"""The report's sections, put into its template."""

import base64
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from more_itertools import map_reduce

from tellback.analysis.comparison import compare
from tellback.analysis.report.items import Browser, browser_data
from tellback.tasks.alarms import EXAMPLES
from tellback.tasks.benchmark import Section
from tellback.tasks.metrics import direction
from tellback.tasks.scored import estimate
from tellback.tasks.task_run import TaskRun
from tellback.utils import plots
from tellback.utils.plots import Plot
from tellback.utils.tables import Table, bracketed, cell
from tellback.utils.text import read_json

_FOLDER = Path(__file__).parent
_MOST_BARS = 30


@dataclass(frozen=True)
class _Rendered:
    title: str
    tables: list[Table]
    verdicts: list[str]
    notes: list[str]
    plots: list[Plot]
    details: list[Table]
    browser: Browser


def render(runs: Sequence[Sequence[TaskRun]], *, with_private_data: bool) -> str:
    from jinja2 import Environment, FileSystemLoader, StrictUndefined

    everything = [task for run in runs for task in run]
    sections = [
        Section(alike, everything, with_private_data or not alike[0].benchmark.is_private)
        for alike in map_reduce(everything, lambda run: run.kind).values()
    ]
    script = (_FOLDER / "browser.js").read_text(encoding="utf-8")
    environment = Environment(
        loader=FileSystemLoader(_FOLDER), autoescape=True, undefined=StrictUndefined
    )
    environment.filters["cell"] = cell
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return environment.get_template("page.html").render(
        sections=list(map(_rendered, sections)),
        runs=list(dict.fromkeys(run[0].name for run in runs)),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _rendered(section: Section) -> _Rendered:
    runs, first = section.runs, section.runs[0]
    benchmark, chance = first.benchmark, first.benchmark.chance(first.scored)
    controls = ({} if chance is None else {"chance": chance}) | benchmark.controls(section)
    tables, details, verdicts = [_scores(runs, controls)], [], []
    notes = first.warnings
    if len(runs) > 1:
        compared = compare([[run] for run in runs], allow_different=True)
        tables += compared["tables"][1:2]
        details += compared["tables"][2:]
        verdicts += compared["verdict"].split("\n")
        notes = compared["notes"]
    for run in runs:
        own = benchmark.tables(run.scored)
        if path := run.output.file("calibration"):
            summary = read_json(path)
            tables += [_named(table, run) for table in summary["tables"][:1]]
            own = own + summary["tables"][1:]
            verdicts.append(summary["verdict"])
            notes += summary["notes"]
        details += [_named(table, run) for table in own if table["rows"]]
    if not section.shows_data:
        notes = [note.partition(EXAMPLES)[0] for note in notes]
        notes.append("This data is private, so its images, texts and labels are left out.")
    return _Rendered(
        title=" · ".join(filter(None, [benchmark.title(first.scored), first.split])),
        tables=tables,
        verdicts=verdicts,
        notes=list(dict.fromkeys(notes)),
        plots=_headline(runs, controls) + (benchmark.figures or _bars_by_group)(section),
        details=details,
        browser=browser_data(section),
    )


def _named(table: Table, run: TaskRun) -> Table:
    return table | {"title": f"{run.name}: {table['title']}"}


def _direction(run: TaskRun) -> str:
    return direction(run.scored.metric.higher_is_better)


def _scores(runs: Sequence[TaskRun], controls: dict[str, float | None]) -> Table:
    metric, filter_name = runs[0].scored.headline
    others = [name for name in runs[0].benchmark.summary_of(runs[0].scored) if name != metric]
    rows: list[list[Any]] = []
    for run in runs:
        score, values = run.scored.score(), map(run.scored.value, others)
        rows.append([run.name, score.n, score.value, bracketed(score.ci95), *values])
    rows += [[name, "", value, "", *[""] * len(others)] for name, value in controls.items()]
    title = f"Scores ({filter_name}{_direction(runs[0])})"
    return Table(title=title, columns=["run", "n", metric, "95%", *others], rows=rows)


def _headline(runs: Sequence[TaskRun], controls: dict[str, float | None]) -> list[Plot]:
    scores = {run.name: run.scored.score() for run in runs}
    rows = [plots.interval_row(name, name, own.value, own.ci95) for name, own in scores.items()]
    rows += [{"label": name, "value": value} for name, value in controls.items()]
    lows, highs = zip(*(run.scored.limits for run in runs), strict=True)
    title = "Scores with 95% intervals" + (", and controls" if controls else "")
    axis = ",".join(runs[0].scored.headline) + _direction(runs[0])
    return plots.intervals(title, rows, axis, (min(lows), max(highs)))


def _bars_by_group(section: Section) -> list[Plot]:
    drawn, first = [], section.runs[0]
    for group in first.scored.groups if section.shows_data else []:
        rows = [
            {"label": label, "run": run.name, "value": estimate(run.scored.metric, part)[0]}
            for run in section.runs
            for label, part in run.scored.by_group(group).items()
        ]
        if 1 < len({row["label"] for row in rows}) <= _MOST_BARS:
            drawn += plots.bars(f"By {group}", rows, first.scored.metric.name + _direction(first))
    return drawn
