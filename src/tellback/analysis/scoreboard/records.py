"""The table, as `tellback table --json` prints it."""

from typing import TypedDict

from tellback.analysis.factors import Agreement
from tellback.results.notes import Printable, PrintedNote


class Column(TypedDict):
    key: str
    benchmark: str
    title: str  # of the columns of one task
    name: str
    metric: str
    group: str | None  # whose label `name` is
    is_headline: bool
    higher_is_better: bool | None
    is_share: bool  # it is shown in percent
    footnotes: list[str]  # the marks of those that hold for every row


class Cell(TypedDict):
    value: float | None
    stderr: float | None
    ci95: list[float] | None
    n: int
    text: str
    best: bool
    tied: bool  # it cannot be told apart from the best
    footnotes: list[str]


class Row(TypedDict):
    run: str
    step: int | None
    cells: list[Cell | None]


class Scoreboard(Printable):
    columns: list[Column]
    rows: list[Row]
    footnotes: dict[str, str]  # by mark
    verdict: str  # a line for each benchmark
    agreement: list[Agreement]
    brief_notes: list[str]
    typed_brief_notes: list[PrintedNote]
