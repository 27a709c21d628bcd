"""A task's scores beside their controls, as a table and as figures."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from math import inf

from more_itertools import unique_everseen

from tellback.analysis.baselines import (
    Baseline,
    find_submitted_system,
    list_baselines,
    list_fixed_baselines,
)
from tellback.analysis.columns import Ranking
from tellback.analysis.grouping import series
from tellback.analysis.lengths import cut_scores, mean_length
from tellback.results.task_run import TaskRun
from tellback.tasks.benchmark import Section
from tellback.tasks.metrics import SHARE
from tellback.utils import plots
from tellback.utils.names import shortened
from tellback.utils.plots import Link, Plot
from tellback.utils.render.cells import Interval, Unit, delta, number, p_value
from tellback.utils.render.tables import Table

_MOST_BARS = 30


@dataclass(frozen=True)
class _Line:
    label: str
    kind: str
    value: float | None
    ci95: list[float] | None = None
    n: int | None = None
    run: TaskRun | None = None
    is_ranked: bool = False  # the verdict goes by this line of its run


def _build_control_line(baseline: Baseline) -> _Line:
    if baseline.observed is None:
        return _Line(baseline.label, "control", baseline.fixed_value)
    estimate = baseline.observed.estimate
    return _Line(baseline.label, "control", estimate.value, estimate.ci95, estimate.n)


def _lines(section: Section, names: Mapping[str, str]) -> list[_Line]:
    """Returns a line for each run and each of its ranked baselines, and then for each distinct
    control. `names` replaces the runs' names in the labels."""
    lines, controls, system = [], [], find_submitted_system(section.runs)
    for run in section.runs:
        score, name = run.scored.score(), names.get(run.name, run.name)
        lines.append(_Line(name, "checkpoint", score.value, score.ci95, score.n, run, not system))
        for baseline in list_baselines(run):
            if baseline.word_limit:  # these have a separate figure and table
                continue
            line, label = _build_control_line(baseline), baseline.label
            if baseline.is_ranked:
                lines.append(
                    replace(
                        line,
                        label=f"{name}, {label}",
                        kind=label,
                        run=run,
                        is_ranked=label == system,
                    )
                )
            else:
                controls.append(line)
    controls += map(_build_control_line, list_fixed_baselines(section))
    return lines + list(unique_everseen(controls, lambda line: (line.label, line.value)))


def scores_table(section: Section, ranking: Ranking) -> Table:
    first, unit = section.runs[0], ranking.unit
    metric = first.scored.metric.name
    others = [name for name in first.benchmark.summary_of(first.scored) if name != metric]
    has_rivals = len(ranking.ranked) > 1
    has_lengths = any(run.caption_lengths for run in section.runs)

    def cells(line: _Line) -> Iterator[object]:
        yield from (
            line.label,
            number(line.value, unit),
            Interval(line.ci95, unit) if line.ci95 else "",
        )
        lead = ranking.leads.get(line.run.name) if line.run and line.is_ranked else None
        if has_rivals and lead:
            yield from (
                delta(lead.value, unit),
                Interval(lead.ci95, unit, signed=True),
                p_value(lead.p),
            )
        else:
            yield from [""] * 3 * has_rivals
        for name in others:
            if line.run and line.kind == "checkpoint" and name in line.run.scored.metrics:
                yield line.run.scored.cell(name, line.run.scored.value(name))
            else:
                yield ""
        lengths = line.run.caption_lengths if line.run and line.kind == "checkpoint" else None
        yield from [number(lengths.estimate.value, Unit.AMOUNT) if lengths else ""] * has_lengths
        yield line.n or ""

    against = ["leader minus this", "95% interval", "paired test"] * has_rivals
    return Table(
        title=f"{first.title}: scores{first.scored.under_filter()}",
        columns=[
            "checkpoint",
            first.scored.metric.axis_title,
            "95% interval",
            *against,
            *others,
            *["words"] * has_lengths,
            "n",
        ],
        rows=[list(cells(line)) for line in _lines(section, {})],
    )


def scores_plot(section: Section) -> list[Plot]:
    rows = [
        plots.interval_row(line.label, line.kind, line.value, line.ci95)
        | ({"link": Link(line.run.name), "tip": line.run.name} if line.run else {})
        for line in _lines(section, section.labels)
    ]
    lows, highs = zip(*(run.scored.limits for run in section.runs), strict=True)
    axis = section.runs[0].scored.metric.axis_title
    return plots.intervals("Scores with 95% intervals", rows, axis, (min(lows), max(highs)))


def length_plot(section: Section, ranking: Ranking) -> list[Plot]:
    """Each point stands at the captions' mean length under its limit, and the last is uncut."""
    rows = []
    for run in (run for run in section.featured if cut_scores(run)):
        for limit, observed in [*cut_scores(run).items(), (inf, run.scored.observed())]:
            score = observed.estimate
            how = "whole" if limit == inf else f"cut to {limit} words"
            tip = f"{run.name}, {how}: {ranking.unit.amount(score.value)}"
            rows.append(
                plots.interval_row(run.name, section.labels[run.name], score.value, score.ci95)
                | {"step": mean_length(run, limit), "link": Link(run.name), "tip": tip}
            )
    title, axis = "Score with shortened captions", section.runs[0].scored.metric.axis_title
    return plots.curves(title, rows, axis, percent=ranking.is_share, x="mean words in a caption")


def step_plot(section: Section, ranking: Ranking) -> list[Plot]:
    curves = series(section.runs)
    if not any(len({run.step for run in runs}) > 1 for runs in curves.values()):
        return []
    short = shortened(list(curves))
    rows = [
        plots.interval_row(run.name, short[name] or "others", score.value, score.ci95)
        | {
            "step": run.step,
            "link": Link(run.name),
            "tip": f"{run.name}: {ranking.unit.amount(score.value)}",
        }
        for name, runs in curves.items()
        for run, score in ((run, ranking.observed[run.name].estimate) for run in runs)
    ]
    axis = section.runs[0].scored.metric.axis_title
    is_raced = any(run.is_out_of_the_race for run in section.runs)
    title = "Score against step, " + (
        "each on its own sample" if is_raced else "with 95% intervals"
    )
    return plots.curves(title, rows, axis, percent=ranking.is_share)


def bars_by_group(section: Section) -> list[Plot]:
    """The default figures, for a benchmark that defines none."""
    drawn, first = [], section.runs[0]
    for group in first.scored.groups if section.shows_data else []:
        rows = [
            {"label": label, "run": section.labels[run.name], "value": part.estimate.value}
            | {"link": Link(run.name, {group: label}), "tip": f"{label}: n = {part.estimate.n:,}"}
            for run in section.featured
            for label, part in run.scored.observed().by_label(group).items()
        ]
        if 1 < len({row["label"] for row in rows}) <= _MOST_BARS:
            axis, percent = first.scored.metric.axis_title, first.scored.limits == SHARE
            drawn += plots.bars(f"By {group}", rows, axis, percent=percent)
    return drawn
