"""One task's part of the page: all its runs, then the details of the chosen one.

The part of the page's URL after the # names what is shown, so every view can be linked to.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from operator import itemgetter
from urllib.parse import urlencode

from markupsafe import Markup
from more_itertools import map_reduce

from tellback.analysis.columns import Ranking
from tellback.analysis.comparison import by_group, group_tables
from tellback.analysis.gaps import GapLabel, Losses, gap, gap_table, loser_and_winner
from tellback.analysis.notes import footnotes_of
from tellback.analysis.report import scores
from tellback.analysis.report.items import Browser
from tellback.analysis.report.svg import to_svg
from tellback.captions.controls import controls_table
from tellback.models.record import ModelRecord
from tellback.results.notes import Note
from tellback.results.record import WholePrompt
from tellback.results.task_run import TaskRun
from tellback.tasks.benchmark import Section
from tellback.utils.plots import Link, Plot
from tellback.utils.render import latex
from tellback.utils.render.cells import Heading
from tellback.utils.render.tables import (
    Block,
    Table,
    blocks,
    has_blocks,
    headings,
    lines_below,
    table_csv,
)


def section_keys(kinds: Sequence[Sequence[TaskRun]]) -> list[str]:
    """Names each section after its task, so that links still work once runs are added."""
    keys: list[str] = []
    for number, (first, *_) in enumerate(kinds, 1):
        words = [first.benchmark.label(first.task, first.split), first.set_name, first.level]
        key = re.sub(r"\W+", "-", " ".join(filter(None, words))).strip("-")
        keys.append(f"{key}-{number}" if key in ("overview", "items", *keys) else key)
    return keys


def items_address(section: str, link: Link) -> str:
    view = {"at": "items", "task": section, "a": link.run, "verdict": link.verdict}
    view |= {"item": link.item, "b": link.rival, "verdict_b": link.rival_verdict}
    view |= {"disagree": link.rival and "verdicts"}
    view |= {f"group.{group}": label for group, label in link.groups.items()}
    return "#" + urlencode({name: value for name, value in view.items() if value}, errors="replace")


@dataclass(frozen=True)
class Figure:
    name: str  # of its file
    svg: Markup

    @classmethod
    def of(cls, plot: Plot, subtitle: str, section: str, coloured: Sequence[str]) -> "Figure":
        name = " ".join(filter(None, [section, plot.title, plot.run]))
        return cls(name, Markup(to_svg(plot, subtitle, partial(items_address, section), coloured)))


@dataclass(frozen=True)
class ShownTable:
    """A table as the template draws it."""

    table: Table
    links: Mapping[tuple[int, int], str] = field(default_factory=dict)  # by row and column
    copied_title: str = ""  # with what the page around it would otherwise say

    @classmethod
    def with_label_links(cls, table: Table, addresses: Mapping[str, str]) -> "ShownTable":
        labels = enumerate(row[0] for row in table["rows"])
        return cls(
            table,
            {
                (index, 0): addresses[label]
                for index, label in labels
                if isinstance(label, str) and label in addresses
            },
        )

    @property
    def headings(self) -> list[Heading]:
        return headings(self.table)

    @property
    def blocks(self) -> list[Block]:
        return blocks(self.table) if has_blocks(self.table) else []

    @property
    def below(self) -> list[str]:
        return lines_below(self.table)

    @property
    def csv(self) -> str:
        return table_csv(self._copied)

    @property
    def latex(self) -> str:
        return "\n".join(latex.floats(self._copied))

    @property
    def _copied(self) -> Table:
        return self.table | {"title": self.copied_title or self.table["title"]}


@dataclass(frozen=True)
class Prompting:
    """How one of a run's models was loaded and asked."""

    model: str
    origins: Mapping[str, str]
    prompt: WholePrompt | None

    @classmethod
    def of(cls, model: ModelRecord, prompt: WholePrompt | None) -> "Prompting":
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


def _promptings(run: TaskRun, *, shows_data: bool) -> list[Prompting]:
    captioning = run.captioning.record.prompt if run.captioning else None
    asked = [(run.record.captioner, captioning), (run.record.model, run.record.prompt)]
    shown = (
        Prompting.of(model, prompt if shows_data else None) for model, prompt in asked if model
    )
    return [prompting for prompting in shown if prompting.origins or prompting.prompt]


@dataclass(frozen=True)
class Panel:
    run: str
    label: str
    verdict: str
    figures: list[Figure]
    tables: list[ShownTable]
    details: list[ShownTable]
    promptings: list[Prompting]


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


def shown_section(
    key: str,
    section: Section,
    ranking: Ranking,
    browser: Browser,
    coloured: Sequence[str],
    mismatches: Sequence[Note],
) -> ShownSection:
    """`coloured` are the checkpoints that keep one colour throughout the page."""
    first, figure = section.runs[0], partial(Figure.of, section=key, coloured=coloured)
    drawn = scores.scores_plot(section) + scores.length_plot(section, ranking)
    drawn += (first.benchmark.figures or scores.bars_by_group)(section)
    by_run = map_reduce(drawn, lambda plot: plot.run)
    hidden = first.benchmark.items.hidden_groups if section.shows_data else first.scored.groups
    groups = {
        name: first.scored.by_group(name) for name in first.scored.groups if name not in hidden
    }
    losses = {run: Losses(run) for run in section.runs if Losses.exist_for(run)}

    footnoted = partial(_with_footnotes, mismatches)

    def linked(table: Table, run: TaskRun) -> ShownTable:
        """Where the rows are items, or the labels of a group, each links to its items."""
        group, copied = table["columns"][0], f"{first.title} · {run.name}: {table['title']}"
        links = {label: Link(run.name, {group: label}) for label in groups.get(group, ())}
        if group == "item":
            links = {row[0]: Link(run.name, item=row[0]) for row in table["rows"]}
        addresses = {label: items_address(key, link) for label, link in links.items()}
        shown = ShownTable.with_label_links(footnoted(table, [run]), addresses)
        return replace(shown, copied_title=copied)

    def gaps(pair: Sequence[TaskRun]) -> Iterator[ShownTable]:
        if pair and all(run in losses for run in pair):
            found = gap(losses[pair[0]], losses[pair[1]], ranking.tests)
            by_name, table = {run.name: losses[run] for run in pair}, gap_table(found)
            loser, winner = map(by_name.__getitem__, loser_and_winner(found))
            links = {
                row[0]: items_address(key, _lost(row[0], loser, winner)) for row in table["rows"]
            }
            yield ShownTable.with_label_links(footnoted(table, pair), links)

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
            figures=[figure(plot, subtitle) for plot in by_run.get(run.name, [])],
            tables=[*gaps(pair), *(linked(t, run) for t in run.findings.main_tables if t["rows"])],
            details=[linked(table, run) for table in tables if table["rows"]],
            promptings=_promptings(run, shows_data=section.shows_data),
        )

    links = {run.name: items_address(key, Link(run.name)) for run in section.runs}
    return ShownSection(
        key=key,
        title=first.title,
        scores=ShownTable.with_label_links(
            footnoted(scores.scores_table(section, ranking), section.runs), links
        ),
        steps=[figure(plot, first.title) for plot in scores.step_plot(section, ranking)],
        figures=[figure(plot, first.title) for plot in by_run.get(None, [])],
        panels=list(map(panel, section.runs)),
        leader=section.featured[0].name,
        browser=browser,
    )


def _with_footnotes(mismatches: Sequence[Note], table: Table, runs: Sequence[TaskRun]) -> Table:
    """A table that is copied from the page must take its runs' footnotes with it."""
    pairs = ((text, run.name) for run in runs for text in footnotes_of(run, mismatches))
    texts = [
        f"{', '.join(names)}: {text}" if len(names) < len(runs) else text
        for text, names in map_reduce(pairs, itemgetter(0), itemgetter(1)).items()
    ]
    marked = table.copy()
    if texts:
        marked["footnotes"] = {str(number): text for number, text in enumerate(texts, 1)}
    return marked


def _lost(label: GapLabel, loser: Losses, winner: Losses) -> Link:
    """The questions of this row that the winner got right and the loser did not."""

    def verdict(losses: Losses, cause: str | None) -> str | None:
        hook, example = losses.run.benchmark.items.verdict, losses.example(cause)
        return hook(example) if hook and example else None

    # Where the loser never failed for this cause, the list is rightly empty.
    lost = label.cause and (verdict(loser, label.cause) or label.cause.replace("_", " "))
    groups = {"category": label.category} if label.category else {}
    return Link(loser.run.name, groups, lost, None, winner.run.name, verdict(winner, None))
