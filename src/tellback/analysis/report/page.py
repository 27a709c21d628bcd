"""The report's parts, put into its template."""

import base64
import hashlib
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from more_itertools import unique_everseen

from tellback.analysis.columns import headline_ranking
from tellback.analysis.comparability import align_runs
from tellback.analysis.grouping import by_kind
from tellback.analysis.report.items import Gallery, browser_data
from tellback.analysis.report.sections import ShownTable, items_address, section_keys, shown_section
from tellback.analysis.scoreboard import (
    Scoreboard,
    ScoreboardColumn,
    scoreboard_table,
    tabulate,
)
from tellback.analysis.verdicts import Sentence
from tellback.results import kinds
from tellback.results.task_run import TaskRun
from tellback.tasks.benchmark import Section
from tellback.utils.errors import first_few
from tellback.utils.names import shortened
from tellback.utils.plots import Link
from tellback.utils.render.cells import RunName, Score, cell_text
from tellback.utils.render.tables import with_columns

if TYPE_CHECKING:
    from jinja2 import Environment

logger = logging.getLogger(__name__)

_FOLDER = Path(__file__).parent
_SCRIPTS = ("view.js", "saving.js", "items.js", "zoom.js", "page.js")
_FEATURED = 4


@dataclass(frozen=True)
class ReportSettings:
    with_private_data: bool = False
    data: Mapping[str, str] = field(default_factory=dict)  # where each benchmark's data is now
    columns: Sequence[str] = ()
    vary: str | None = None


@dataclass(frozen=True)
class Overview:
    """The first screen."""

    whole: ShownTable
    headlines: ShownTable | None  # shown where the whole scoreboard does not fit
    sentences: list[Sentence]


def templates() -> "Environment":
    from jinja2 import Environment, FileSystemLoader, StrictUndefined

    environment = Environment(
        loader=FileSystemLoader(_FOLDER), autoescape=True, undefined=StrictUndefined
    )
    environment.filters |= {"cell_text": cell_text}
    environment.tests |= {
        "score": lambda cell: isinstance(cell, Score),
        "run_name": lambda cell: isinstance(cell, RunName),
    }
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return environment


def render(runs: Sequence[TaskRun], settings: ReportSettings) -> str:
    withholds = not settings.with_private_data and any(run.benchmark.is_private for run in runs)
    alignment = align_runs(runs, allow_different=True, vary=settings.vary)
    runs, board = alignment.runs, tabulate(alignment, settings.columns, with_examples=not withholds)
    groups, labels = by_kind(runs), shortened([row["run"] for row in board["rows"]])
    gallery, sections, brief = Gallery(), [], board["typed_brief_notes"]
    for note in (note for note in brief if note["kind"] == kinds.NOT_ALIKE.name):
        logger.warning("%s", note["text"])
    rankings = list(map(headline_ranking, groups))
    leading = (name for ranking in rankings for name in ranking.ranked[:_FEATURED])
    coloured = [labels[name] for name in unique_everseen([*leading, *labels])]
    for key, task_runs, ranking in zip(section_keys(groups), groups, rankings, strict=True):
        benchmark = task_runs[0].benchmark
        by_name = {run.name: run for run in task_runs}
        featured = [by_name[name] for name in unique_everseen([*ranking.ranked, *by_name])]
        shows_data = settings.with_private_data or not benchmark.is_private
        section = Section(task_runs, runs, shows_data, featured[:_FEATURED], labels)
        browser, picture_notes = browser_data(
            replace(section, runs=[run.whole for run in task_runs]),
            gallery,
            settings.data.get(benchmark.name),
        )
        for problem in (
            n.about(task_runs[0].own_title or task_runs[0].task)
            for n in picture_notes
            if n.level == "warning"
        ):
            brief.append(problem.printed())
            logger.warning("%s", problem.text)
        mismatches = alignment.list_mismatches(task_runs)
        sections.append(shown_section(key, section, ranking, browser, coloured, mismatches))
    script = "\n".join((_FOLDER / name).read_text(encoding="utf-8") for name in _SCRIPTS)
    template = templates().get_template("page.html")
    return template.render(
        title=first_few(labels.values(), 3),
        overview=_overview(board, {shown.title: shown.key for shown in sections}),
        warnings=[note["text"] for note in brief if note["level"] == "warning"],
        notes=[note["text"] for note in brief if note["level"] != "warning"],
        full_notes=board["notes"],
        sections=sections,
        images=gallery.addresses,
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _overview(board: Scoreboard, keys: Mapping[str, str]) -> Overview:
    """`keys` gives each section's key by its title."""
    table, columns = scoreboard_table(board), dict(enumerate(board["columns"], 1))

    def address(column: ScoreboardColumn, run: str) -> str:
        groups = {column["group"]: column["name"]} if column["group"] else {}
        return items_address(keys[column["title"]], Link(run, groups))

    def shown(kept: Sequence[int]) -> ShownTable:
        links = {
            (row_index, column_index): address(columns[index], row["run"])
            for row_index, row in enumerate(board["rows"])
            for column_index, index in enumerate(kept, 1)
            if row["cells"][index - 1]
        }
        return ShownTable(with_columns(table, kept), links)

    overall = [index for index, column in columns.items() if column["group"] is None]
    return Overview(
        whole=shown(list(columns)),
        headlines=shown(overall) if 0 < len(overall) < len(columns) else None,
        sentences=board["typed_verdict"],
    )
