"""Renders the report's HTML page from its overview and sections."""

import base64
import hashlib
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from more_itertools import unique_everseen

from tellback.analysis.columns import AVERAGE
from tellback.analysis.comparability import align_runs
from tellback.analysis.grouping import group_by_kind
from tellback.analysis.media import get_moved_path
from tellback.analysis.ranking import rank_by_headline
from tellback.analysis.report.items import Gallery, build_browser_data
from tellback.analysis.report.sections import (
    HtmlTable,
    build_items_url,
    build_section,
    build_section_keys,
)
from tellback.analysis.scoreboard import (
    Scoreboard,
    ScoreboardColumn,
    build_scoreboard_table,
    tabulate,
)
from tellback.analysis.verdicts import Sentence
from tellback.results import kinds
from tellback.tasks.benchmark import Section, TaskRun
from tellback.utils.errors import join_few
from tellback.utils.names import shorten_names
from tellback.utils.plots import Link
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
    runs, board = (
        alignment.runs,
        tabulate(alignment, settings.columns, with_examples=not hides_private_data),
    )
    groups, labels = group_by_kind(runs), shorten_names([row["run"] for row in board["rows"]])
    gallery, sections, brief = Gallery(), [], board["typed_brief_notes"]
    for note in brief:
        if note["kind"] == kinds.NOT_ALIKE.name:
            logger.warning("%s", note["text"])
    rankings = list(map(rank_by_headline, groups))
    leading = (name for ranking in rankings for name in ranking.ranked[:_FEATURED])
    colour_order = [labels[name] for name in unique_everseen([*leading, *labels])]
    for key, task_runs, ranking in zip(build_section_keys(groups), groups, rankings, strict=True):
        benchmark = task_runs[0].benchmark
        by_name = {run.name: run for run in task_runs}
        featured = [by_name[name] for name in unique_everseen([*ranking.ranked, *by_name])]
        shows_data = settings.with_private_data or not benchmark.is_private
        section = Section(task_runs, runs, shows_data, featured[:_FEATURED], labels)
        browser, picture_notes = build_browser_data(
            replace(section, runs=[run.whole for run in task_runs]),
            gallery,
            get_moved_path(settings.data, task_runs[0]),
        )
        for picture_note in picture_notes:
            if picture_note.level == "warning":
                problem = picture_note.with_stage(task_runs[0].own_title or task_runs[0].task)
                brief.append(problem.serialise())
                logger.warning("%s", problem.text)
        mismatches = alignment.list_mismatches(task_runs)
        sections.append(build_section(key, section, ranking, browser, colour_order, mismatches))
    script = "\n".join((_FOLDER / name).read_text(encoding="utf-8") for name in _SCRIPTS)
    template = build_template_environment().get_template("page.html")
    return template.render(
        title=join_few(labels.values(), 3),
        overview=_build_overview(board, {shown.title: shown.key for shown in sections}),
        warnings=[note["text"] for note in brief if note["level"] == "warning"],
        notes=[note["text"] for note in brief if note["level"] != "warning"],
        full_notes=board["notes"],
        sections=sections,
        images=gallery.data_urls,
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _build_overview(board: Scoreboard, keys: Mapping[str, str]) -> Overview:
    """Builds the first screen, with each cell linked to its items. `keys` maps titles to
    sections."""
    table, columns = build_scoreboard_table(board), dict(enumerate(board["columns"], 1))

    def build_cell_url(column: ScoreboardColumn, run: str) -> str:
        """Returns the item browser's URL for one run's cell in a scoreboard column."""
        groups = {column["group"]: column["name"]} if column["group"] else {}
        return build_items_url(keys[column["title"]], Link(run, groups))

    def build_html_table(indices: Sequence[int]) -> HtmlTable:
        """Builds a table of these scoreboard columns, with each score linked to its items."""
        links = {
            (row_index, column_index): build_cell_url(columns[index], row["run"])
            for row_index, row in enumerate(board["rows"])
            for column_index, index in enumerate(indices, 1)
            if row["cells"][index - 1] and columns[index]["key"] != AVERAGE
        }
        return HtmlTable(select_columns(table, indices), links)

    overall = [index for index, column in columns.items() if column["group"] is None]
    return Overview(
        whole=build_html_table(list(columns)),
        headlines=build_html_table(overall) if 0 < len(overall) < len(columns) else None,
        sentences=board["typed_verdict"],
    )
