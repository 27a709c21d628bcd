"""The report's parts, put into its template."""

import base64
import hashlib
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from more_itertools import unique_everseen

from tellback.analysis.report.addresses import section_keys
from tellback.analysis.report.items import browser_data
from tellback.analysis.report.overview import overview
from tellback.analysis.report.pictures import Gallery
from tellback.analysis.report.sections import shown_section
from tellback.analysis.scoreboard import formats
from tellback.analysis.scoreboard.build import fields_of, scoreboard
from tellback.analysis.scoreboard.columns import headline_of
from tellback.results import kinds
from tellback.results.task_run import TaskRun
from tellback.tasks.benchmark import Section
from tellback.utils.errors import first_few
from tellback.utils.names import shortened
from tellback.utils.render.tables import cell

logger = logging.getLogger(__name__)

_FOLDER = Path(__file__).parent
_SCRIPTS = ("view.js", "saving.js", "items.js", "page.js")
_FEATURED = 4


@dataclass(frozen=True)
class Settings:
    with_private_data: bool = False
    data: Mapping[str, str] = field(default_factory=dict)  # where it lies now, by benchmark
    columns: Sequence[str] = ()
    vary: str | None = None


def render(runs: Sequence[TaskRun], settings: Settings) -> str:
    from jinja2 import Environment, FileSystemLoader, StrictUndefined

    withholds = not settings.with_private_data and any(run.benchmark.is_private for run in runs)
    board = scoreboard(
        runs,
        settings.columns,
        allow_different=True,
        vary=settings.vary,
        with_examples=not withholds,
    )
    fields, labels = fields_of(runs), shortened([row["run"] for row in board["rows"]])
    gallery, sections, brief = Gallery(), [], board["typed_brief_notes"]
    for note in (note for note in brief if note["kind"] == kinds.NOT_ALIKE.name):
        logger.warning("%s", note["text"])
    for key, own in zip(section_keys(fields), fields, strict=True):
        benchmark, ranking = own[0].benchmark, headline_of(own)
        by_name = {run.name: run for run in own}
        featured = [by_name[name] for name in unique_everseen([*ranking.ranked, *by_name])]
        shows_data = settings.with_private_data or not benchmark.is_private
        section = Section(own, runs, shows_data, featured[:_FEATURED], labels)
        browser, of_pictures = browser_data(section, gallery, settings.data.get(benchmark.name))
        for problem in (n.about(own[0].task) for n in of_pictures if n.level == "warning"):
            brief.append(problem.printed())
            logger.warning("%s", problem.text)
        sections.append(shown_section(key, section, ranking, browser))
    script = "\n".join((_FOLDER / name).read_text(encoding="utf-8") for name in _SCRIPTS)
    environment = Environment(
        loader=FileSystemLoader(_FOLDER), autoescape=True, undefined=StrictUndefined
    )
    environment.filters |= {"cell": cell, "heading": formats.heading}
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return environment.get_template("page.html").render(
        title=first_few(labels.values(), 3),
        overview=overview(board, {own.title: own.key for own in sections}, labels),
        warnings=[note["text"] for note in brief if note["level"] == "warning"],
        notes=[note["text"] for note in brief if note["level"] != "warning"],
        full_notes=board["notes"],
        sections=sections,
        images=gallery.addresses,
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
