"""A task's scores and baselines in the report, as a table and as figures."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from math import inf

from more_itertools import unique_everseen

from tellback.analysis.baselines import (
    find_submitted_system,
    list_baselines,
    list_fixed_baselines,
)
from tellback.analysis.grouping import group_by_training_run
from tellback.analysis.lengths import compute_mean_length, get_truncated_scores
from tellback.analysis.ranking import Ranking
from tellback.results.controls import Baseline
from tellback.tasks.benchmark import Section, TaskRun
from tellback.tasks.metrics import SHARE
from tellback.utils import plots
from tellback.utils.names import shorten_names
from tellback.utils.plots import Link, Plot
from tellback.utils.render.cells import Interval, Unit, make_delta_cell, make_p_value_cell, number
from tellback.utils.render.tables import Table

_MAX_BARS = 30


@dataclass(frozen=True)
class _ScoreRow:
    """A checkpoint or a baseline, as one row of the scores table and of its plot."""

    label: str
    kind: str
    value: float | None
    ci95: list[float] | None = None
    n: int | None = None
    run: TaskRun | None = None
    is_ranked: bool = False  # the run is ranked by this row


def _build_baseline_row(baseline: Baseline) -> _ScoreRow:
    """Returns a baseline's row of the scores table: its estimate, or else its fixed value."""
    if baseline.observed is None:
        return _ScoreRow(baseline.label, "control", baseline.fixed_value)
    estimate = baseline.observed.estimate
    return _ScoreRow(baseline.label, "control", estimate.value, estimate.ci95, estimate.n)


def _list_score_rows(section: Section, names: Mapping[str, str]) -> list[_ScoreRow]:
    """Returns a row for each run and each of its ranked baselines, and then for each distinct
    control. `names` replaces the runs' names in the labels."""
    rows, controls, system = [], [], find_submitted_system(section.runs)
    for run in section.runs:
        score, name = run.scored.score(), names.get(run.name, run.name)
        rows.append(
            _ScoreRow(name, "checkpoint", score.value, score.ci95, score.n, run, not system)
        )
        for baseline in list_baselines(run):
            if baseline.word_limit:  # these have a separate figure and table
                continue
            row, label = _build_baseline_row(baseline), baseline.label
            if baseline.is_ranked:
                rows.append(
                    replace(
                        row,
                        label=f"{name}, {label}",
                        kind=label,
                        run=run,
                        is_ranked=label == system,
                    )
                )
            else:
                controls.append(row)
    controls += map(_build_baseline_row, list_fixed_baselines(section))
    return rows + list(unique_everseen(controls, lambda row: (row.label, row.value)))


def build_scores_table(section: Section, ranking: Ranking) -> Table:
    """Builds the table of a task's scores and baselines, with each run's gap to the leader."""
    first, unit = section.runs[0], ranking.unit
    metric = first.scored.metric
    other_metrics = [
        n for n in first.benchmark.list_summary_metrics(first.scored) if n != metric.name
    ]
    has_rivals = len(ranking.ranked) > 1
    has_lengths = any(run.caption_lengths for run in section.runs)
    columns = ["checkpoint", metric.axis_title, "95% interval"]
    if has_rivals:
        columns += ["leader minus this", "95% interval", "paired test"]
    columns += [*other_metrics, "words", "n"] if has_lengths else [*other_metrics, "n"]
    rows = []
    for row in _list_score_rows(section, {}):
        cells: list[object] = [row.label, number(row.value, unit)]
        cells.append(Interval(row.ci95, unit) if row.ci95 else "")
        if row.run and row.is_ranked and (lead := ranking.leads.get(row.run.name)):
            interval = Interval(lead.ci95, unit, signed=True)
            cells += [make_delta_cell(lead.value, unit), interval, make_p_value_cell(lead.p)]
        elif has_rivals:
            cells += ["", "", ""]
        run = row.run if row.kind == "checkpoint" else None
        for name in other_metrics:
            if run and name in run.scored.metrics:
                cells.append(run.scored.format_cell(name, run.scored.value(name)))
            else:
                cells.append("")
        if has_lengths:
            lengths = run.caption_lengths if run else None
            cells.append(number(lengths.estimate.value, Unit.AMOUNT) if lengths else "")
        rows.append([*cells, row.n or ""])
    title = f"{first.title}: scores{first.scored.format_filter_suffix()}"
    return Table(title=title, columns=columns, rows=rows)


def plot_scores(section: Section) -> list[Plot]:
    """Plots the score and 95% interval of each run and baseline."""
    rows = [
        plots.interval_row(row.label, row.kind, row.value, row.ci95)
        | ({"link": Link(row.run.name), "tip": row.run.name} if row.run else {})
        for row in _list_score_rows(section, section.labels)
    ]
    lows, highs = zip(*(run.scored.limits for run in section.runs), strict=True)
    axis = section.runs[0].scored.metric.axis_title
    return plots.intervals("Scores with 95% intervals", rows, axis, (min(lows), max(highs)))


def plot_truncated_scores(section: Section, ranking: Ranking) -> list[Plot]:
    """Plots each featured run's score against its mean caption length under each word limit."""
    rows = []
    for run in (run for run in section.featured if get_truncated_scores(run)):
        for limit, observed in [*get_truncated_scores(run).items(), (inf, run.scored.observed())]:
            score = observed.estimate
            how = "whole" if limit == inf else f"cut to {limit} words"
            tip = f"{run.name}, {how}: {ranking.unit.format_value(score.value)}"
            rows.append(
                plots.interval_row(run.name, section.labels[run.name], score.value, score.ci95)
                | {"step": compute_mean_length(run, limit), "link": Link(run.name), "tip": tip}
            )
    title, axis = "Score with shortened captions", section.runs[0].scored.metric.axis_title
    return plots.curves(title, rows, axis, percent=ranking.is_share, x="mean words in a caption")


def plot_scores_by_step(section: Section, ranking: Ranking) -> list[Plot]:
    """Plots the score against the training step, if any training run has several steps."""
    curves = group_by_training_run(section.runs)
    if not any(len({run.step for run in runs}) > 1 for runs in curves.values()):
        return []
    short_names = shorten_names(list(curves))
    rows = [
        plots.interval_row(run.name, short_names[name] or "others", score.value, score.ci95)
        | {
            "step": run.step,
            "link": Link(run.name),
            "tip": f"{run.name}: {ranking.unit.format_value(score.value)}",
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


def plot_scores_by_group(section: Section) -> list[Plot]:
    """Plots a bar chart for each group, such as `category`. These are the default figures."""
    figures, first = [], section.runs[0]
    for group in first.scored.groups if section.shows_data else []:
        rows = [
            {"label": label, "run": section.labels[run.name], "value": part.estimate.value}
            | {"link": Link(run.name, {group: label}), "tip": f"{label}: n = {part.estimate.n:,}"}
            for run in section.featured
            for label, part in run.scored.observed().by_label(group).items()
        ]
        if 1 < len({row["label"] for row in rows}) <= _MAX_BARS:
            axis, percent = first.scored.metric.axis_title, first.scored.limits == SHARE
            figures += plots.bars(f"By {group}", rows, axis, percent=percent)
    return figures
