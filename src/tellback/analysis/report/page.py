"""Renders the report's HTML page from its overview and sections."""

import base64
import hashlib
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from more_itertools import flatten, unique_everseen

from tellback.analysis.average import choose_board_columns
from tellback.analysis.columns import RankedColumn
from tellback.analysis.comparability import align_runs
from tellback.analysis.grouping import group_by_kind
from tellback.analysis.media import get_moved_path
from tellback.analysis.ranking import Ranking, rank_by_headline
from tellback.analysis.report.gallery import Gallery
from tellback.analysis.report.html_table import HtmlTable
from tellback.analysis.report.items import build_browser_data
from tellback.analysis.report.links import build_items_url, collect_item_scores, link_cell
from tellback.analysis.report.sections import SectionBuilder, build_section_keys
from tellback.analysis.report.svg import Palette
from tellback.analysis.scoreboard import Scoreboard, build_scoreboard_table, tabulate
from tellback.analysis.verdicts import Sentence
from tellback.results import kinds
from tellback.tasks.benchmark import Section, TaskRun
from tellback.utils.errors import join_few
from tellback.utils.names import shorten_names
from tellback.utils.render.cells import RunName, Score, format_cell
from tellback.utils.render.tables import select_columns

if TYPE_CHECKING:
    from jinja2 import Environment

logger = logging.getLogger(__name__)

_FOLDER = Path(__file__).parent
_SCRIPTS = ("view.js", "saving.js", "items.js", "zoom.js", "page.js")
_FEATURED = 4  # how many of the best runs a figure compares


@dataclass(frozen=True)
class ReportSettings:
    with_private_data: bool = False
    data: Mapping[str, str] = field(default_factory=dict)  # where each benchmark's data is now
    columns: Sequence[str] = ()
    vary: str | None = None


@dataclass(frozen=True)
class Overview:
    """The report's first screen: the verdicts and the scoreboard."""

    whole: HtmlTable
    headlines: HtmlTable | None  # shown where the whole scoreboard does not fit
    sentences: list[Sentence]


def build_template_environment() -> "Environment":
    """Builds the Jinja environment that renders the HTML report."""
    from jinja2 import Environment, FileSystemLoader, StrictUndefined

    environment = Environment(
        loader=FileSystemLoader(_FOLDER), autoescape=True, undefined=StrictUndefined
    )
    environment.filters |= {"cell_text": format_cell}
    environment.tests |= {
        "score": lambda cell: isinstance(cell, Score),
        "run_name": lambda cell: isinstance(cell, RunName),
    }
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return environment


def render_report(runs: Sequence[TaskRun], settings: ReportSettings) -> str:
    """Returns the report of these runs as one self-contained HTML page."""
    hides_private_data = not settings.with_private_data and any(
        run.benchmark.is_private for run in runs
    )
    alignment = align_runs(runs, allow_different=True, vary=settings.vary)
    runs, chosen = alignment.runs, choose_board_columns(alignment, settings.columns)
    board = tabulate(alignment, settings.columns, with_examples=not hides_private_data)
    groups, labels = group_by_kind(runs), shorten_names([row["run"] for row in board["rows"]])
    gallery, sections, brief = Gallery(), [], board["typed_brief_notes"]
    for note in brief:
        if note["kind"] == kinds.NOT_ALIKE.name:
            logger.warning("%s", note["text"])
    rankings = list(map(rank_by_headline, groups))
    featured_runs = list(map(_choose_featured_runs, groups, rankings))
    palette = Palette(labels[run.name] for run in flatten(featured_runs))
    cell_urls: list[dict[str, str]] = []  # for each column of the main table, by checkpoint
    parts = zip(build_section_keys(groups), groups, rankings, featured_runs, strict=True)
    for key, task_runs, ranking, featured in parts:
        first = task_runs[0]
        shows_data = settings.with_private_data or not first.benchmark.is_private
        section = Section(task_runs, runs, shows_data, featured, labels)
        columns = [column for column in flatten(chosen.blocks) if first in column.runs]
        cell_urls += [_build_cell_urls(column, key, shows_data=shows_data) for column in columns]
        browser, picture_notes = build_browser_data(
            section,
            collect_item_scores(task_runs, columns),
            gallery,
            get_moved_path(settings.data, first),
        )
        for picture_note in picture_notes:
            if picture_note.level == "warning":
                problem = picture_note.with_stage(first.own_title or first.task)
                brief.append(problem.serialise())
                logger.warning("%s", problem.text)
        sections.append(SectionBuilder(key, section, ranking, alignment, palette).build(browser))
    script = "\n".join((_FOLDER / name).read_text(encoding="utf-8") for name in _SCRIPTS)
    template = build_template_environment().get_template("page.html")
    return template.render(
        title=join_few(labels.values(), 3),
        overview=_build_overview(board, cell_urls),
        warnings=[note["text"] for note in brief if note["level"] == "warning"],
        notes=[note["text"] for note in brief if note["level"] != "warning"],
        full_notes=board["notes"],
        sections=sections,
        images=gallery.data_urls,
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _choose_featured_runs(runs: Sequence[TaskRun], ranking: Ranking) -> list[TaskRun]:
    """Returns the best few runs. Those that a race stopped follow the ranked ones, first by how far
    they got and then by their score."""
    by_name, sign = {run.name: run for run in runs}, -1 if ranking.higher_is_better is False else 1

    def get_race_standing(run: TaskRun) -> tuple[int, float]:
        score = ranking.observed[run.name].estimate
        return score.clusters, sign * (score.value or 0)

    stopped = (run for run in runs if run.is_out_of_the_race)
    ordered = [by_name[name] for name in ranking.ranked]
    ordered += sorted(stopped, key=get_race_standing, reverse=True)
    return list(unique_everseen([*ordered, *runs]))[:_FEATURED]


def _build_cell_urls(column: RankedColumn, section: str, *, shows_data: bool) -> dict[str, str]:
    """Returns the URL of the items behind each of a column's cells that has one, by checkpoint."""
    links = {name: link_cell(column, name, shows_data=shows_data) for name in column.observed}
    return {name: build_items_url(section, link) for name, link in links.items() if link}


def _build_overview(board: Scoreboard, cell_urls: Sequence[Mapping[str, str]]) -> Overview:
    """Builds the first screen. The average has no links, since no single list is behind it."""
    table, columns = build_scoreboard_table(board), dict(enumerate(board["columns"], 1))
    urls = dict(enumerate(cell_urls, 1))

    def build_html_table(indices: Sequence[int]) -> HtmlTable:
        """Builds a table of these scoreboard columns, with each score linked to its items."""
        links = {
            (row_index, column_index): urls[index][row["run"]]
            for row_index, row in enumerate(board["rows"])
            for column_index, index in enumerate(indices, 1)
            if row["run"] in urls.get(index, {})
        }
        return HtmlTable(select_columns(table, indices), links)

    overall = [index for index, column in columns.items() if column["group"] is None]
    return Overview(
        whole=build_html_table(list(columns)),
        headlines=build_html_table(overall) if 0 < len(overall) < len(columns) else None,
        sentences=board["typed_verdict"],
    )
