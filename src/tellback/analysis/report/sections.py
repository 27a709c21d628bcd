"""Builds one task's section of the report: all its runs, then a panel of details for each run.

The fragment of the page's URL names what is shown, so every view can be linked to.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from operator import itemgetter
from urllib.parse import urlencode

from markupsafe import Markup
from more_itertools import map_reduce

from tellback.analysis.comparison import build_group_tables, compare_by_group
from tellback.analysis.gaps import (
    GapLabel,
    Losses,
    build_gap_table,
    get_loser_and_winner,
    split_gap,
)
from tellback.analysis.notes import list_footnotes
from tellback.analysis.ranking import Ranking
from tellback.analysis.report import scores
from tellback.analysis.report.items import Browser
from tellback.analysis.report.svg import render_plot
from tellback.captions.controls import build_controls_table
from tellback.models.record import ModelRecord
from tellback.results.notes import Note
from tellback.results.record import WholePrompt
from tellback.tasks.benchmark import Section, TaskRun
from tellback.utils.plots import Link, Plot
from tellback.utils.render import latex
from tellback.utils.render.cells import Heading
from tellback.utils.render.tables import (
    Block,
    Table,
    group_into_blocks,
    has_blocks,
    list_headings,
    list_legend_and_footnotes,
    table_to_csv,
)


def build_section_keys(kinds: Sequence[Sequence[TaskRun]]) -> list[str]:
    """Returns a unique URL key for each section, named after its task so that links stay valid when
    runs are added."""
    keys: list[str] = []
    for number, (first, *_) in enumerate(kinds, 1):
        words = [first.benchmark.format_label(first.task, first.split), first.set_name, first.level]
        key = re.sub(r"\W+", "-", " ".join(filter(None, words))).strip("-")
        keys.append(f"{key}-{number}" if key in ("overview", "items", *keys) else key)
    return keys


def build_items_url(section: str, link: Link) -> str:
    """Returns the URL fragment that opens the item browser with this link's filters."""
    view = {"at": "items", "task": section, "a": link.run, "verdict": link.verdict}
    view |= {"item": link.item, "b": link.rival, "verdict_b": link.rival_verdict}
    view |= {"disagree": "verdicts" if link.rival else None}
    view |= {f"group.{group}": label for group, label in link.groups.items()}
    return "#" + urlencode({name: value for name, value in view.items() if value}, errors="replace")


@dataclass(frozen=True)
class Figure:
    name: str  # of its file
    svg: Markup

    @classmethod
    def from_plot(
        cls, plot: Plot, subtitle: str, section: str, colour_order: Sequence[str]
    ) -> "Figure":
        """Renders a plot as an inline SVG figure whose marks link to the section's items."""
        name = " ".join(filter(None, [section, plot.title, plot.run]))
        return cls(
            name,
            Markup(render_plot(plot, subtitle, partial(build_items_url, section), colour_order)),
        )


@dataclass(frozen=True)
class HtmlTable:
    """A table as the template draws it, with links and with text for its copy buttons."""

    table: Table
    links: Mapping[tuple[int, int], str] = field(default_factory=dict)  # by row and column
    copied_title: str = ""  # a fuller title for the CSV and LaTeX copies

    @classmethod
    def with_label_links(cls, table: Table, urls: Mapping[str, str]) -> "HtmlTable":
        """Wraps a table so that each row's first cell links to the URL for its label, if any."""
        labels = enumerate(row[0] for row in table["rows"])
        return cls(table, {(i, 0): urls[x] for i, x in labels if isinstance(x, str) and x in urls})

    @property
    def headings(self) -> list[Heading]:
        return list_headings(self.table)

    @property
    def blocks(self) -> list[Block]:
        """The table's column groups, such as one for each benchmark, or none if it is flat."""
        return group_into_blocks(self.table) if has_blocks(self.table) else []

    @property
    def footer_lines(self) -> list[str]:
        return list_legend_and_footnotes(self.table)

    @property
    def csv(self) -> str:
        return table_to_csv(self._table_to_copy)

    @property
    def latex(self) -> str:
        return "\n".join(latex.render_floats(self._table_to_copy))

    @property
    def _table_to_copy(self) -> Table:
        """The table with the title that its CSV and LaTeX copies get."""
        return self.table | {"title": self.copied_title or self.table["title"]}


@dataclass(frozen=True)
class Prompting:
    """Where one of a run's models was loaded from, and one full prompt that it received."""

    model: str
    origins: Mapping[str, str]
    prompt: WholePrompt | None

    @classmethod
    def from_record(cls, model: ModelRecord, prompt: WholePrompt | None) -> "Prompting":
        """Collects where a model's weights, tokenizer and template came from, with a prompt."""
        origins = {}
        if loaded := model.loaded_from:
            template = f"{loaded.chat_template} (digest {loaded.chat_template_digest})"
            origins = {
                "Weights": loaded.weights,
                "Adapter": ", ".join(loaded.adapter),
                "Image settings": loaded.processor or "",
                "Tokenizer": loaded.tokenizer,
                "Chat template": template if loaded.chat_template else "none",
            }
        return cls(model.name, {part: place for part, place in origins.items() if place}, prompt)


def _list_promptings(run: TaskRun, *, shows_data: bool) -> list[Prompting]:
    """Returns the origins and an example prompt of the run's captioner and answering model."""
    captioning = run.captioning.record.prompt if run.captioning else None
    models = [(run.record.captioner, captioning), (run.record.model, run.record.prompt)]
    promptings = (
        Prompting.from_record(model, prompt if shows_data else None)
        for model, prompt in models
        if model
    )
    return [prompting for prompting in promptings if prompting.origins or prompting.prompt]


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


def build_section(
    key: str,
    section: Section,
    ranking: Ranking,
    browser: Browser,
    colour_order: Sequence[str],
    mismatches: Sequence[Note],
) -> HtmlSection:
    """Builds one task's section. `colour_order` lists the checkpoints with fixed colours."""
    first, draw = section.runs[0], partial(Figure.from_plot, section=key, colour_order=colour_order)
    plots = scores.plot_scores(section) + scores.plot_truncated_scores(section, ranking)
    plots += (first.benchmark.figures or scores.plot_scores_by_group)(section)
    by_run = map_reduce(plots, lambda plot: plot.run)
    hidden = first.benchmark.items.hidden_groups if section.shows_data else first.scored.groups
    groups = {
        name: first.scored.by_group(name) for name in first.scored.groups if name not in hidden
    }
    losses = {run: Losses(run) for run in section.runs if Losses.can_split(run)}

    add_footnotes = partial(_attach_footnotes, mismatches)

    def link_rows(table: Table, run: TaskRun) -> HtmlTable:
        """Wraps a run's table, linking each row that names an item or a label to its items."""
        group, copied = table["columns"][0], f"{first.title} · {run.name}: {table['title']}"
        links = {label: Link(run.name, {group: label}) for label in groups.get(group, ())}
        if group == "item":
            links = {row[0]: Link(run.name, item=row[0]) for row in table["rows"]}
        urls = {label: build_items_url(key, link) for label, link in links.items()}
        shown = HtmlTable.with_label_links(add_footnotes(table, [run]), urls)
        return replace(shown, copied_title=copied)

    def build_gap_tables(pair: Sequence[TaskRun]) -> Iterator[HtmlTable]:
        """Yields the table on why one run of the pair loses, if the gap can be split by cause."""
        if pair and all(run in losses for run in pair):
            gap = split_gap(losses[pair[0]], losses[pair[1]], ranking.tests)
            by_name, table = {run.name: losses[run] for run in pair}, build_gap_table(gap)
            loser, winner = map(by_name.__getitem__, get_loser_and_winner(gap))
            links = {
                row[0]: build_items_url(key, _link_lost_questions(row[0], loser, winner))
                for row in table["rows"]
            }
            yield HtmlTable.with_label_links(add_footnotes(table, pair), links)

    def build_panel(run: TaskRun) -> Panel:
        """Builds one checkpoint's panel of the report: its figures, tables and prompts."""
        rival = next((other for other in section.featured if other is not run), None)
        pair = [run, rival] if rival else []
        tables = [
            *build_controls_table(run.scored, run.controls),
            *run.findings.tables,
            *run.benchmark.tables(run.scored),
        ]
        if rival:
            tables += build_group_tables(
                compare_by_group([(rival, run)], ranking.tests, run.scored.headline[1])
            )
        subtitle = f"{first.title} · {run.name}"
        return Panel(
            run=run.name,
            label=section.labels[run.name],
            verdict=run.findings.verdict,
            figures=[draw(plot, subtitle) for plot in by_run.get(run.name, [])],
            tables=[
                *build_gap_tables(pair),
                *(link_rows(t, run) for t in run.findings.main_tables if t["rows"]),
            ],
            details=[link_rows(table, run) for table in tables if table["rows"]],
            promptings=_list_promptings(run, shows_data=section.shows_data),
        )

    links = {run.name: build_items_url(key, Link(run.name)) for run in section.runs}
    return HtmlSection(
        key=key,
        title=first.title,
        scores=HtmlTable.with_label_links(
            add_footnotes(scores.build_scores_table(section, ranking), section.runs), links
        ),
        steps=[draw(plot, first.title) for plot in scores.plot_scores_by_step(section, ranking)],
        figures=[draw(plot, first.title) for plot in by_run.get(None, [])],
        panels=list(map(build_panel, section.runs)),
        leader=section.featured[0].name,
        browser=browser,
    )


def _attach_footnotes(mismatches: Sequence[Note], table: Table, runs: Sequence[TaskRun]) -> Table:
    """Returns a copy of the table with its runs' footnotes, which a copied table must keep."""
    pairs = ((text, run.name) for run in runs for text in list_footnotes(run, mismatches))
    texts = [
        f"{', '.join(names)}: {text}" if len(names) < len(runs) else text
        for text, names in map_reduce(pairs, itemgetter(0), itemgetter(1)).items()
    ]
    marked = table.copy()
    if texts:
        marked["footnotes"] = {str(number): text for number, text in enumerate(texts, 1)}
    return marked


def _link_lost_questions(label: GapLabel, loser: Losses, winner: Losses) -> Link:
    """Returns a link to this row's questions that the winner got right and the loser did not."""

    def find_verdict(losses: Losses, cause: str | None) -> str | None:
        """Returns the verdict word of a question lost for this cause, or for None, of one won."""
        hook, example = losses.run.benchmark.items.verdict, losses.find_example(cause)
        return hook(example) if hook and example else None

    lost = None
    if label.cause:  # if the loser never failed for this cause, the list is rightly empty
        lost = find_verdict(loser, label.cause) or label.cause.replace("_", " ")
    groups = {"category": label.category} if label.category else {}
    return Link(loser.run.name, groups, lost, None, winner.run.name, find_verdict(winner, None))
