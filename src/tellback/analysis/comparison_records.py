"""A comparison as `tellback compare --json` prints it, and the tables made of its records."""

from collections.abc import Iterable, Sequence
from typing import TypedDict

from more_itertools import map_reduce

from tellback.analysis.gaps import Gap, gap_table
from tellback.analysis.scoreboard.records import Scoreboard
from tellback.analysis.units import Units, p_text
from tellback.results.notes import Printable
from tellback.tasks.metrics import direction
from tellback.utils.render.tables import Table, bracketed

_FIGURES = ["n", "b − a", "95%", "p"]
_MOST_PAIRS, _MOST_GAPS = 6, 3  # for each task, unless all is asked for


class Heading(TypedDict):
    benchmark: str
    task: str
    title: str
    metric: str
    higher_is_better: bool | None


class RunScore(Heading):
    run: str
    n: int
    value: float | None
    ci95: list[float] | None


class Pair(Heading):
    a: str
    b: str
    n: int
    clusters: int
    diff: float | None
    ci95: list[float] | None
    p: float | None
    p_uncorrected: float | None
    detectable: float | None
    too_small: bool  # these items would miss any difference that the metric allows


class GroupPair(Pair):
    group: str
    label: str


class Comparison(Printable):
    table: Scoreboard | None
    scores: list[RunScore]
    pairs: list[Pair]
    groups: list[GroupPair]
    gaps: list[Gap]
    verdict: str  # a line for each pair


def _figures(pair: Pair) -> list[object]:
    return [pair["n"], pair["diff"], bracketed(pair["ci95"]), pair["p"]]


def _subject(heading: Heading) -> str:
    return f"{heading['title']} {heading['metric']}"


def _pairs_table(pairs: Sequence[Pair], tests: int) -> Table:
    return Table(
        title=f"{_subject(pairs[0])}: paired differences, corrected for {tests} pair(s)",
        columns=["a", "b", *_FIGURES, "detectable"],
        rows=[
            [p["a"], p["b"], *_figures(p), "set too small" if p["too_small"] else p["detectable"]]
            for p in pairs
        ],
    )


def tables_of(scores: list[RunScore], pairs: list[Pair]) -> list[Table]:
    """Of one line-up."""
    return [
        Table(
            title=_subject(scores[0]) + direction(scores[0]["higher_is_better"]),
            columns=["run", "n", "score", "95%"],
            rows=[[s["run"], s["n"], s["value"], bracketed(s["ci95"])] for s in scores],
        ),
        _pairs_table(pairs, len(pairs)),
    ]


def group_tables(groups: Iterable[GroupPair]) -> list[Table]:
    parts = map_reduce(groups, lambda record: (record["a"], record["b"], record["group"]))
    return [
        Table(
            title=f"{_subject(own[0])} by {group}: a is {a}, b is {b}; "
            "corrected for pairs and rows",
            columns=[group, *_FIGURES],
            rows=[[record["label"], *_figures(record)] for record in own],
        )
        for (a, b, group), own in parts.items()
    ]


def _in_units(pairs: Sequence[Pair], tests: int, units: Units) -> Table:
    """The paired differences in the units of the one table."""
    table = _pairs_table(pairs, tests)
    table["title"] += ", in points" * units.is_share
    table["rows"] = [
        [
            *(pair["a"], pair["b"], pair["n"]),
            *(units.number(pair["diff"], "+"), units.span(pair["ci95"], "+"), p_text(pair["p"])),
            "set too small" if pair["too_small"] else units.number(pair["detectable"]),
        ]
        for pair in pairs
    ]
    return table


def main_tables(compared: Comparison) -> list[Table]:
    """The differences, of many runs only the leader's, and why its nearest rivals lose to it."""
    tables = []
    for title, pairs in map_reduce(compared["pairs"], lambda pair: pair["title"]).items():
        scores = [s for s in compared["scores"] if s["title"] == title and s["value"] is not None]
        sign = 1 if pairs[0]["higher_is_better"] is False else -1
        ranked = [s["run"] for s in sorted(scores, key=lambda s: sign * (s["value"] or 0))]
        leading = [pair for pair in pairs if {pair["a"], pair["b"]} & {*ranked[:1]}]
        columns = compared["table"]["columns"] if compared["table"] else []
        units = Units(
            any(
                c["is_share"]
                and c["metric"] == pairs[0]["metric"]
                and c["benchmark"] == pairs[0]["benchmark"]
                for c in columns
            )
        )
        tables.append(
            _in_units(leading if leading and pairs[_MOST_PAIRS:] else pairs, len(pairs), units)
        )
        gaps = {
            frozenset((gap["a"], gap["b"])): gap
            for gap in compared["gaps"]
            if gap["title"] == title and gap["diff"]
        }
        rivals = (frozenset((ranked[0], rival)) for rival in ranked[1 : 1 + _MOST_GAPS])
        tables += [gap_table(gaps[pair]) for pair in rivals if pair in gaps]
    return tables
