"""A task's scores and baselines in the report, as a table and as figures."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from math import inf

from more_itertools import all_equal, unique_everseen

from tellback.analysis.baselines import (
    find_submitted_system,
    get_ranked_scores,
    list_baselines,
    list_fixed_baselines,
)
from tellback.analysis.grouping import group_by_training_run
from tellback.analysis.lengths import compute_mean_length, get_truncated_scores
from tellback.analysis.ranking import Ranking
from tellback.analysis.report.links import ALL_ITEMS, get_displayed_score_name, list_hidden_groups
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
    link: Link | None = None


def _build_baseline_row(baseline: Baseline, run: TaskRun | None = None) -> _ScoreRow:
    """Returns the row of a baseline, with its estimate or else its fixed value. `run` is the run
    that the baseline belongs to."""
    if baseline.observed is None:
        return _ScoreRow(baseline.label, "control", baseline.fixed_value)
    estimate = baseline.observed.estimate
    link = Link(run.name, score=baseline.label) if run and not baseline.is_separate_task else None
    return _ScoreRow(
        baseline.label, "control", estimate.value, estimate.ci95, estimate.n, link=link
    )


def _list_score_rows(section: Section, names: Mapping[str, str]) -> list[_ScoreRow]:
    """Returns a row for each run and each of its ranked baselines, and then for each distinct
    control. `names` replaces the runs' names in the labels."""
    rows, controls, system = [], [], find_submitted_system(section.runs)
    for run in section.runs:
        score, name = run.scored.score(), names.get(run.name, run.name)
        link = Link(
            run.name, score=ALL_ITEMS if score.value is None else get_displayed_score_name(run)
        )
        rows.append(
            _ScoreRow(name, "checkpoint", score.value, score.ci95, score.n, run, not system, link)
        )
        for baseline in list_baselines(run):
            if baseline.word_limit:  # these have a separate figure and table
                continue
            row, label = _build_baseline_row(baseline, run), baseline.label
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
    controls = list(unique_everseen(controls, lambda row: (row.label, row.value, row.n)))
    # Runs on different items, as after a race, have different values of the same control.
    repeats = Counter(row.label for row in controls)
    for row in controls:
        if repeats[row.label] > 1 and row.link and row.link.run:
            name = names.get(row.link.run, row.link.run)
            rows.append(replace(row, label=f"{row.label}, for {name}"))
        else:
            rows.append(row)
    return rows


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


def list_score_links(section: Section) -> list[Link | None]:
    """Returns the link of each row of the scores table."""
    return [row.link for row in _list_score_rows(section, {})]


def plot_scores(section: Section) -> list[Plot]:
    """Plots the score and 95% interval of each run and baseline."""
    rows = [
        plots.interval_row(row.label, row.kind, row.value, row.ci95)
        | {"link": row.link, "tip": row.run.name if row.run else row.label}
        for row in _list_score_rows(section, section.labels)
    ]
    lows, highs = zip(*(run.scored.limits for run in section.runs), strict=True)
    axis = section.runs[0].scored.metric.axis_title
    return plots.intervals("Scores with 95% intervals", rows, axis, (min(lows), max(highs)))


def plot_truncated_scores(section: Section, ranking: Ranking) -> list[Plot]:
    """Plots each featured run's score against its mean caption length under each word limit."""
    rows = []
    for run in (run for run in section.featured if get_truncated_scores(run)):
        names: dict[float, str] = {c.word_limit: c.label for c in run.controls if c.word_limit}
        for limit, observed in [*get_truncated_scores(run).items(), (inf, run.scored.observed())]:
            link = Link(run.name, score=names.get(limit))
            score = observed.estimate
            how = "whole" if limit == inf else f"cut to {limit} words"
            tip = f"{run.name}, {how}: {ranking.unit.format_value(score.value)}"
            rows.append(
                plots.interval_row(run.name, section.labels[run.name], score.value, score.ci95)
                | {"step": compute_mean_length(run, limit), "link": link, "tip": tip}
            )
    title, axis = "Score with shortened captions", section.runs[0].scored.metric.axis_title
    return plots.curves(title, rows, axis, percent=ranking.is_share, x="mean words in a caption")


def plot_scores_by_step(section: Section, ranking: Ranking) -> list[Plot]:
    """Plots the score against the training step, if any training run has several steps."""
    curves = group_by_training_run(section.runs)
    if not any(len({run.step for run in runs}) > 1 for runs in curves.values()):
        return []
    short_names, system = shorten_names(list(curves)), find_submitted_system(section.runs)
    has_samples, rows = have_different_sizes(section.runs), []
    for name, runs in curves.items():
        for run in runs:
            score = get_ranked_scores(run, system).estimate
            row = plots.interval_row(
                run.name, short_names[name] or "others", score.value, score.ci95
            )
            link = Link(run.name, score=system or get_displayed_score_name(run))
            row |= {"step": run.step, "link": link}
            row["tip"] = f"{run.name}: {ranking.unit.format_value(score.value)}"
            if has_samples:
                row["note"] = f"n = {score.n:,}"
            rows.append(row)
    axis = section.runs[0].scored.metric.axis_title
    detail = "on unequal samples" if has_samples else "with 95% intervals"
    return plots.curves(f"Score against step, {detail}", rows, axis, percent=ranking.is_share)


def have_different_sizes(runs: Sequence[TaskRun]) -> bool:
    """Returns whether the runs cover different numbers of images or other clusters."""
    return not all_equal(len({doc["cluster"] for doc in run.scored.docs}) for run in runs)


def plot_scores_by_group(section: Section) -> list[Plot]:
    """Plots a bar chart for each group, such as `category`. These are the default figures."""
    figures, first = [], section.runs[0]
    hidden = list_hidden_groups(first, shows_data=section.shows_data)
    for group in (group for group in first.scored.groups if group not in hidden):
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
