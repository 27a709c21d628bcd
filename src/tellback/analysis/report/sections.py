"""One task's part of the page: all its runs, then the details of the one that is chosen."""

from collections.abc import Mapping
from dataclasses import dataclass

from more_itertools import map_reduce

from tellback.analysis.comparison import by_group
from tellback.analysis.comparison_records import group_tables
from tellback.analysis.gaps import Losses, gap, gap_table
from tellback.analysis.report import scores
from tellback.analysis.report.addresses import items_address
from tellback.analysis.report.items import Browser
from tellback.analysis.report.parts import Figure, ShownTable
from tellback.analysis.scoreboard.ranking import Ranking
from tellback.captions.controls import controls_table
from tellback.results.task_run import TaskRun
from tellback.tasks.benchmark import Section
from tellback.utils.plots import Link
from tellback.utils.render.tables import Table


@dataclass(frozen=True)
class Panel:
    run: str
    label: str
    verdict: str
    figures: list[Figure]
    gaps: list[ShownTable]
    details: list[ShownTable]


@dataclass(frozen=True)
class ShownSection:
    key: str
    title: str
    scores: ShownTable
    steps: list[Figure]
    figures: list[Figure]
    panels: list[Panel]
    leader: str
    browser: Browser


def shown_section(key: str, section: Section, ranking: Ranking, browser: Browser) -> ShownSection:
    first = section.runs[0]
    drawn = scores.scores_plot(section) + (first.benchmark.figures or scores.bars_by_group)(section)
    by_run = map_reduce(drawn, lambda plot: plot.run)
    hidden = first.benchmark.items.hidden_groups if section.shows_data else first.scored.groups
    groups = {own: first.scored.by_group(own) for own in first.scored.groups if own not in hidden}
    losses = {run: Losses(run) for run in section.runs if Losses.exist_for(run)}

    def panel(run: TaskRun) -> Panel:
        rival = next((other for other in section.featured if other is not run), None)
        pair = [run, rival] if rival else []
        tables = [*controls_table(run), *run.findings.tables, *run.benchmark.tables(run.scored)]
        if rival:
            tables += group_tables(by_group([(rival, run)], ranking.tests, run.scored.headline[1]))
        subtitle = f"{first.title} · {run.name}"
        return Panel(
            run=run.name,
            label=section.labels[run.name],
            verdict=run.findings.verdict,
            figures=[Figure.of(plot, subtitle, key) for plot in by_run.get(run.name, [])],
            gaps=[ShownTable(own, {}) for own in _why(pair, losses, ranking.tests)],
            details=[ShownTable.of(own, key, run.name, groups) for own in tables if own["rows"]],
        )

    links = {run.name: items_address(key, Link(run.name)) for run in section.runs}
    return ShownSection(
        key=key,
        title=first.title,
        scores=ShownTable(scores.scores_table(section, ranking), links),
        steps=[Figure.of(plot, first.title, key) for plot in scores.step_plot(section, ranking)],
        figures=[Figure.of(plot, first.title, key) for plot in by_run.get(None, [])],
        panels=list(map(panel, section.runs)),
        leader=section.featured[0].name,
        browser=browser,
    )


def _why(pair: list[TaskRun], losses: Mapping[TaskRun, Losses], tests: int) -> list[Table]:
    if not pair or any(run not in losses for run in pair):
        return []
    return [gap_table(gap(losses[pair[0]], losses[pair[1]], tests))]
