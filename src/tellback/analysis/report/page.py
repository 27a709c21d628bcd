"""The report's sections, put into its template."""

import base64
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from more_itertools import map_reduce

from tellback.analysis import comparison
from tellback.analysis.finished import Finished
from tellback.analysis.report import figures
from tellback.analysis.report.items import browser_data
from tellback.tasks.scored import Table
from tellback.utils.plots import Plot
from tellback.utils.tables import bracketed, cell
from tellback.utils.text import read_json

_FOLDER = Path(__file__).parent


@dataclass(frozen=True)
class Section:
    title: str
    tables: list[Table]
    verdicts: list[str]
    notes: list[str]
    plots: list[Plot]
    details: list[Table]
    browser: dict[str, Any]


def render(runs: Sequence[Sequence[Finished]], *, with_gold: bool) -> str:
    from jinja2 import Environment, FileSystemLoader, StrictUndefined

    everything = [result for run in runs for result in run]
    alike = map_reduce(everything, lambda result: result.kind).values()
    script = (_FOLDER / "browser.js").read_text(encoding="utf-8")
    environment = Environment(
        loader=FileSystemLoader(_FOLDER), autoescape=True, undefined=StrictUndefined
    )
    environment.filters["cell"] = cell
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return environment.get_template("page.html").render(
        sections=[_section(results, everything, with_gold) for results in alike],
        runs=[run[0].name for run in runs],
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _section(results: list[Finished], everything: list[Finished], with_gold: bool) -> Section:
    first = results[0]
    controls = figures.controls(results, everything)
    tables, details, verdicts = [_scores(results, controls)], [], []
    notes = [
        note if len(results) == 1 else f"{result.name}: {note}"
        for result in results
        for note in result.notes or result.scored.alarms()
    ]
    if len(results) > 1:
        compared = comparison.compare([[result] for result in results], allow_different=True)
        tables.append(compared["tables"][1])
        details += compared["tables"][2:]
        verdicts += compared["verdict"].split("\n")
        notes = compared["notes"] + notes
    for result in results:
        own = result.benchmark.tables(result.scored)
        if path := result.sibling("calibration"):
            calibration = read_json(path)
            tables.append(_named(calibration["tables"][0], result))
            own += calibration["tables"][1:]
            verdicts.append(calibration["verdict"])
            notes += calibration["notes"]
        details += [_named(table, result) for table in own if table["rows"]]
    drawn = figures.headline(results, controls)
    if first.benchmark.caption_task:
        drawn += figures.for_captions(results)
    elif first.benchmark.name == "encqa":
        drawn += figures.for_charts(results, everything)
    elif first.benchmark.name == "crai":
        drawn += figures.for_judges(results, with_gold=with_gold)
        notes += [] if with_gold else ["CRAI's images, captions and human labels are left out."]
    title = " · ".join(filter(None, [first.scored.title, first.kind[1]]))
    browser = browser_data(results, with_gold=with_gold)
    return Section(title, tables, verdicts, list(dict.fromkeys(notes)), drawn, details, browser)


def _named(table: Table, result: Finished) -> Table:
    return Table(
        title=f"{result.name}: {table['title']}", columns=table["columns"], rows=table["rows"]
    )


def _scores(results: list[Finished], controls: dict[str, float | None]) -> Table:
    metric, filter_name = results[0].scored.task.headline
    others = [
        name
        for name in results[0].benchmark.summary
        if name in results[0].scored.metrics and name != metric
    ]
    rows = []
    for result in results:
        record = comparison.score_record(result)
        values = [result.scored.value(name) for name in others]
        rows.append([result.name, record["n"], record["value"], bracketed(record["ci95"]), *values])
    for name, value in controls.items():
        rows.append([name, "", value, "", *[""] * len(others)])
    return Table(
        title=f"Scores ({filter_name})", columns=["run", "n", metric, "95%", *others], rows=rows
    )
