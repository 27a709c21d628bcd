"""Builds one task's section of the report: all its runs, then a panel of details for each run.

The figures and the table of all the runs are on the items that the main table shows. A panel is on
all of its run's items, except for its tables that compare two runs.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from operator import itemgetter

from markupsafe import Markup
from more_itertools import map_reduce

from tellback.analysis.comparability import Alignment
from tellback.analysis.comparison import build_group_tables, compare_by_group
from tellback.analysis.gaps import Losses, build_gap_table, get_loser_and_winner, split_gap
from tellback.analysis.notes import UNTESTED_FOOTNOTE, list_footnotes
from tellback.analysis.ranking import Ranking
from tellback.analysis.report import links, scores
from tellback.analysis.report.html_table import HtmlTable
from tellback.analysis.report.items import Browser
from tellback.analysis.report.prompts import Prompting, list_promptings
from tellback.analysis.report.svg import Palette, render_plot
from tellback.analysis.run_settings import build_settings_notes
from tellback.captions.controls import build_controls_table
from tellback.results import kinds
from tellback.tasks.benchmark import Section, TaskRun
from tellback.utils.plots import Link, Plot
from tellback.utils.render.tables import Table


def build_section_keys(tasks: Sequence[Sequence[TaskRun]]) -> list[str]:
    """Returns a unique URL key for each section, named after its task so that links stay valid when
    runs are added."""
    keys: list[str] = []
    for number, (first, *_) in enumerate(tasks, 1):
        words = [first.benchmark.format_label(first.task, first.split), first.set_name, first.level]
        key = re.sub(r"\W+", "-", " ".join(filter(None, words))).strip("-")
        keys.append(f"{key}-{number}" if key in ("overview", "items", *keys) else key)
    return keys


@dataclass(frozen=True)
class Figure:
    name: str  # of its file
    svg: Markup


@dataclass(frozen=True)
class Panel:
    """The figures and tables of one run, which the menu "Details of" selects."""

    run: str
    label: str
    verdict: str
    figures: list[Figure]
    tables: list[HtmlTable]
    details: list[HtmlTable]
    promptings: list[Prompting]


@dataclass(frozen=True)
class HtmlSection:
    key: str
    title: str
    scores: HtmlTable
    steps: list[Figure]
    figures: list[Figure]
    panels: list[Panel]
    leader: str
    browser: Browser


class SectionBuilder:
    """Builds the section of one task. `key` names the section in URLs."""

    def __init__(
        self, key: str, section: Section, ranking: Ranking, alignment: Alignment, palette: Palette
    ) -> None:
        self._key, self._section, self._ranking = key, section, ranking
        self._alignment, self._palette = alignment, palette
        self._first = section.runs[0]
        self._hidden_groups = links.list_hidden_groups(self._first, shows_data=section.shows_data)
        self._paired_score = links.get_ranked_score_name(section.runs)
        self._losses = {run: Losses(run) for run in section.runs if Losses.can_split(run)}

    def build(self, browser: Browser) -> HtmlSection:
        first, ranking = self._first, self._ranking
        displayed = self._replace_runs(list(map(links.get_displayed_run, self._section.runs)))
        build_plots = first.benchmark.figures or scores.plot_scores_by_group
        benchmark_plots = own_plots = build_plots(displayed)
        if any(run.scored is not run.whole.scored for run in displayed.runs):
            own_plots = build_plots(self._replace_runs([run.whole for run in displayed.runs]))
        plots = scores.plot_scores(displayed) + scores.plot_truncated_scores(displayed, ranking)
        plots += [plot for plot in benchmark_plots if plot.run is None]
        draw = partial(self._draw, subtitle=first.title, score=first.scored.metric.name)
        return HtmlSection(
            key=self._key,
            title=first.title,
            scores=self._build_scores_table(displayed),
            steps=list(map(draw, scores.plot_scores_by_step(displayed, ranking))),
            figures=list(map(draw, plots)),
            panels=[self._build_panel(run, own_plots) for run in self._section.runs],
            leader=self._section.featured[0].name,
            browser=browser,
        )

    def _replace_runs(self, runs: Sequence[TaskRun]) -> Section:
        """Returns the section with other views of its runs. If their samples differ in size, as
        after a race, each run's label in a figure gives its number of items."""
        by_name, labels = {run.name: run for run in runs}, dict(self._section.labels)
        if scores.have_different_sizes(runs):
            for run in runs:
                label = f"{labels[run.name]} (n = {len(run.scored.docs):,})"
                self._palette.add_alias(label, labels[run.name])
                labels[run.name] = label
        featured = [by_name[run.name] for run in self._section.featured]
        return replace(self._section, runs=runs, featured=featured, labels=labels)

    def _draw(self, plot: Plot, subtitle: str, score: str) -> Figure:
        """Renders a plot as SVG. A mark whose link names no score leads to the items of `score`."""
        build_url = partial(links.build_items_url, self._key, default_score=score)
        name = " ".join(filter(None, [self._key, plot.title, plot.run]))
        return Figure(name, Markup(render_plot(plot, subtitle, build_url, self._palette)))

    def _link_rows(self, table: Table, row_links: Sequence[Link | None]) -> HtmlTable:
        """Wraps a table so that each row's first cell has that row's link, if there is one."""
        urls = {
            (row, 0): links.build_items_url(self._key, link)
            for row, link in enumerate(row_links)
            if link
        }
        return HtmlTable(table, urls)

    def _build_scores_table(self, displayed: Section) -> HtmlTable:
        mismatches = self._alignment.list_mismatches(self._section.runs)
        footnotes = {run.name: list_footnotes(run, mismatches) for run in displayed.runs}
        for run in displayed.runs:
            if run.scored.observed().is_untested:
                footnotes[run.name].append(UNTESTED_FOOTNOTE)
        table = _attach_footnotes(scores.build_scores_table(displayed, self._ranking), footnotes)
        return self._link_rows(table, scores.list_score_links(displayed))

    def _build_panel(self, run: TaskRun, plots: Sequence[Plot]) -> Panel:
        """Builds one checkpoint's figures, tables and prompts."""
        whole, subtitle = run.whole, f"{self._first.title} · {run.name}"
        details = [
            *build_controls_table(whole.scored, whole.controls),
            *whole.findings.tables,
            *whole.benchmark.tables(whole.scored),
        ]
        panel = Panel(
            run=run.name,
            label=self._section.labels[run.name],
            verdict=whole.findings.verdict,
            figures=[self._draw(p, subtitle, links.ALL_ITEMS) for p in plots if p.run == run.name],
            tables=list(self._wrap_own_tables(whole, whole.findings.main_tables)),
            details=list(self._wrap_own_tables(whole, details)),
            promptings=list_promptings(run, shows_data=self._section.shows_data),
        )
        if rival := next((other for other in self._section.featured if other is not run), None):
            panel.tables[:0] = self._build_gap_tables(run, rival)
            panel.details.extend(self._build_difference_tables(run, rival))
        return panel

    def _wrap_own_tables(self, run: TaskRun, tables: Sequence[Table]) -> Iterator[HtmlTable]:
        """Yields a run's own tables, with links on the rows that name an item or a label."""
        footnotes = {run.name: list_footnotes(run)}
        for table in (table for table in tables if table["rows"]):
            group, labels = table["columns"][0], [row[0] for row in table["rows"]]
            row_links: list[Link | None] = []
            if group == "item":
                row_links = [Link(run.name, item=label) for label in labels]
            elif group in run.scored.groups and group not in self._hidden_groups:
                known = list(run.scored.by_group(group))
                row_links = [Link(run.name, {group: x}) if x in known else None for x in labels]
            shown = self._link_rows(_attach_footnotes(table, footnotes), row_links)
            yield replace(shown, copied_title=f"{run.title} · {run.name}: {table['title']}")

    def _build_gap_tables(self, run: TaskRun, rival: TaskRun) -> Iterator[HtmlTable]:
        """Yields the table on why one of two runs loses, if the gap can be split by cause. Each
        row leads to the items that add to its number or subtract from it."""
        if run not in self._losses or rival not in self._losses:
            return
        gap = split_gap(self._losses[run], self._losses[rival], self._ranking.tests)
        table, (loser, winner) = build_gap_table(gap), get_loser_and_winner(gap)
        link = Link(loser, score=self._paired_score, rival=winner, comparison="scores")
        row_links: list[Link | None] = []
        for label, *_ in table["rows"]:
            groups = {"category": label.category} if label.category else {}
            is_hidden = groups.keys() & self._hidden_groups
            row_links.append(None if is_hidden else replace(link, groups=groups, cause=label.cause))
        yield self._link_rows(self._attach_pair_footnotes(table, run, rival), row_links)

    def _build_difference_tables(self, run: TaskRun, rival: TaskRun) -> Iterator[HtmlTable]:
        """Yields the two runs' paired differences for each group, such as `category`."""
        pairs = compare_by_group([(rival, run)], self._ranking.tests, run.scored.headline[1])
        link = Link(run.name, score=self._paired_score, rival=rival.name, comparison="shared")
        for table in build_group_tables(pairs):
            group, row_links = table["columns"][0], []
            # Runs with their own items are paired by image, which the browser cannot show.
            if group not in self._hidden_groups and not run.definition.has_varying_items:
                row_links = [replace(link, groups={group: row[0]}) for row in table["rows"]]
            yield self._link_rows(self._attach_pair_footnotes(table, run, rival), row_links)

    def _attach_pair_footnotes(self, table: Table, run: TaskRun, rival: TaskRun) -> Table:
        """Returns a table of two runs with the footnotes that hold for those two alone."""
        pair = [other for other in self._section.runs if other in (run, rival)]
        shared_notes = self._alignment.list_mismatches(pair)
        if not run.definition.has_varying_items:
            first, second = (set(each.scored.observed().items.ids) for each in pair)
            if any(len(each.whole.scored.docs) > len(first & second) for each in pair):
                shared_notes.append(kinds.PAIRED_ITEMS(count=len(first & second)))
        footnotes = {
            each.name: list_footnotes(each.whole, [*shared_notes, *settings])
            for each, settings in zip(pair, build_settings_notes(pair), strict=True)
        }
        return _attach_footnotes(table, footnotes)


def _attach_footnotes(table: Table, footnotes: Mapping[str, Sequence[str]]) -> Table:
    """Returns a copy of the table with each run's footnotes, which a copied table must keep. A
    footnote names its runs unless it holds for all."""
    pairs = ((text, name) for name, texts in footnotes.items() for text in texts)
    texts = [
        f"{', '.join(names)}: {text}" if len(names) < len(footnotes) else text
        for text, names in map_reduce(pairs, itemgetter(0), itemgetter(1)).items()
    ]
    marked = table.copy()
    if texts:
        marked["footnotes"] = {str(number): text for number, text in enumerate(texts, 1)}
    return marked
