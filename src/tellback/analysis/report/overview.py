"""The one table, laid out for the first screen."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tellback.analysis.report.addresses import items_address
from tellback.analysis.scoreboard import formats
from tellback.analysis.scoreboard.records import Cell, Column, Scoreboard
from tellback.utils.plots import Link


@dataclass(frozen=True)
class ShownRow:
    run: str
    label: str
    cells: list[tuple[Column, Cell | None, str]]  # with the address of each one's items


@dataclass(frozen=True)
class Grid:
    blocks: list[list[Column]]
    rows: list[ShownRow]


@dataclass(frozen=True)
class Overview:
    whole: Grid
    headlines: Grid | None  # for where the whole does not fit
    sentences: list[str]
    legend: list[str]
    csv: str
    latex: str


def overview(board: Scoreboard, keys: Mapping[str, str], labels: Mapping[str, str]) -> Overview:
    """`keys` gives each section's key by its title."""
    columns = board["columns"]

    def address(column: Column, run: str) -> str:
        groups = {column["group"]: column["name"]} if column["group"] else {}
        return items_address(keys[column["title"]], Link(run, groups))

    def grid(shown: Sequence[int]) -> Grid:
        rows = [
            ShownRow(
                row["run"],
                labels[row["run"]],
                [(columns[i], row["cells"][i], address(columns[i], row["run"])) for i in shown],
            )
            for row in board["rows"]
        ]
        return Grid(formats.blocks(columns[index] for index in shown), rows)

    overall = [index for index, column in enumerate(columns) if column["group"] is None]
    return Overview(
        whole=grid(range(len(columns))),
        headlines=grid(overall) if 0 < len(overall) < len(columns) else None,
        sentences=board["verdict"].split("\n"),
        legend=[formats.legend(board), *formats.footnote_lines(board)],
        csv=formats.to_spreadsheet(board),
        latex="\n".join(formats.latex_floats(board)),
    )
