"""The table as plain cells, Markdown, CSV and LaTeX."""

from collections.abc import Callable, Iterable, Sequence
from itertools import groupby

from more_itertools import chunked, constrained_batches, flatten
from tabulate import tabulate

from tellback.analysis.scoreboard.records import Cell, Column, Scoreboard
from tellback.utils.files import to_json
from tellback.utils.render import latex
from tellback.utils.render.tables import Table, as_markdown, to_csv

TIED, ABSENT = "†", "–"
_MOST_COLUMNS_OF_A_NARROW_TABLE, _MOST_COLUMNS, _LINES_OF_A_PAGE = 4, 12, 44


def legend(board: Scoreboard, best: str = "The best is bold") -> str:
    shares = [column["is_share"] for column in board["columns"]]
    unit = "Values are" if all(shares) else "Shares are"
    said = f"{unit} percentages, with" if any(shares) else "Values have"
    said += " ± one standard error."
    if any(cell and cell["best"] for row in board["rows"] for cell in row["cells"]):
        said += f" {best}, and {TIED} marks those that a paired test cannot tell apart from it."
    if any(column["higher_is_better"] is False for column in board["columns"]):
        said += " ↓ means that lower is better."
    return said


def heading(column: Column) -> str:
    return column["name"] + " ↓" * (column["higher_is_better"] is False)


def marked(marks: Sequence[str]) -> str:
    return f" [{','.join(marks)}]" if marks else ""


def blocks(columns: Iterable[Column]) -> list[list[Column]]:
    """The columns of each task."""
    return [list(own) for _, own in groupby(columns, lambda column: column["title"])]


def footnote_lines(board: Scoreboard) -> list[str]:
    return [f"[{mark}] {text}" for mark, text in board["footnotes"].items()]


def plain(cell: Cell | None, bold: Callable[[str], str] = lambda text: f"{text}*") -> str:
    if cell is None:
        return ABSENT
    text = bold(cell["text"]) if cell["best"] else cell["text"]
    return text + TIED * cell["tied"] + marked(cell["footnotes"])


def _headings(board: Scoreboard) -> list[str]:
    return ["checkpoint"] + [
        f"{column['title']}{marked(column['footnotes'])}: {heading(column)}"
        if column is own[0]
        else heading(column)
        for own in blocks(board["columns"])
        for column in own
    ]


def as_table(board: Scoreboard) -> Table:
    return Table(
        title=legend(board, "* marks the best"),
        columns=_headings(board),
        rows=[[row["run"], *map(plain, row["cells"])] for row in board["rows"]],
    )


def to_markdown(board: Scoreboard, *, with_notes: bool = True) -> str:
    rows = [
        [as_markdown(row["run"]), *(plain(cell, "**{}**".format) for cell in row["cells"])]
        for row in board["rows"]
    ]
    sides = ["left"] + ["right"] * len(board["columns"])
    headings = list(map(as_markdown, _headings(board)))
    below = [legend(board), *footnote_lines(board), *board["verdict"].split("\n")]
    below += board["brief_notes"] if with_notes else []
    laid_out = tabulate(rows, headings, "pipe", disable_numparse=True, colalign=sides)
    return "\n\n".join([laid_out, *map(as_markdown, below)]) + "\n"


def to_spreadsheet(board: Scoreboard) -> str:
    """Three columns for each of the table's, so that its numbers stay numbers."""

    def cells(column: Column, cell: Cell | None) -> list[object]:
        if cell is None:
            return [None] * 3
        unit = 100 if column["is_share"] else 1
        numbers = (x if x is None else round(unit * x, 6) for x in (cell["value"], cell["stderr"]))
        return [*numbers, "best" if cell["best"] else "tied" if cell["tied"] else None]

    header = [f"{c['key']}{end}" for c in board["columns"] for end in ("", " stderr", " rank")]
    rows: list[list[object]] = [["checkpoint", "step", *header, "footnotes"]]
    for row in board["rows"]:
        pairs = list(zip(board["columns"], row["cells"], strict=True))
        footnotes = dict.fromkeys(
            f"{column['title']}: {board['footnotes'][mark]}"
            for column, cell in pairs
            if cell
            for mark in [*column["footnotes"], *cell["footnotes"]]
        )
        values = [value for pair in pairs for value in cells(*pair)]
        rows.append([row["run"], row["step"], *values, " ".join(footnotes)])
    return to_csv(rows)


def _raised(marks: Sequence[str]) -> str:
    return rf"\textsuperscript{{{','.join(marks)}}}" if marks else ""


def _latex_cell(cell: Cell | None) -> str:
    if cell is None:
        return "--"
    value, _, error = (part.replace("-", "$-$") for part in cell["text"].partition(" ± "))
    value = rf"\textbf{{{value}}}" if cell["best"] else value
    error = rf"{{\scriptsize\,$\pm$\,{error}}}" if error else ""
    return value + error + _raised([r"\dag"] * cell["tied"] + cell["footnotes"])


def _latex_panel(board: Scoreboard, columns: Sequence[Column]) -> str:
    titles, rules, start = [""], [], 2
    for own in blocks(columns):
        title = latex.escaped(own[0]["title"]) + _raised(own[0]["footnotes"])
        titles.append(rf"\multicolumn{{{len(own)}}}{{c}}{{{title}}}")
        rules.append(rf"\cmidrule(lr){{{start}-{start + len(own) - 1}}}")
        start += len(own)
    names = ["Checkpoint", *(latex.escaped(heading(column)) for column in columns)]
    places = list(map(board["columns"].index, columns))
    body = [
        [latex.escaped(row["run"]), *(_latex_cell(row["cells"][place]) for place in places)]
        for row in board["rows"]
    ]
    return latex.tabular([latex.row(titles), " ".join(rules), latex.row(names)], body)


def latex_floats(board: Scoreboard) -> list[str]:
    """Columns that would be scaled down too far go on in a panel below, or in a further float."""
    pieces = (part for own in blocks(board["columns"]) for part in chunked(own, _MOST_COLUMNS))
    panels = [list(flatten(own)) for own in constrained_batches(pieces, _MOST_COLUMNS)]
    below = [_raised([mark]) + latex.escaped(text) for mark, text in board["footnotes"].items()]
    return [
        latex.float_of(
            latex.escaped(legend(board)),
            [_latex_panel(board, columns) for columns in own],
            below,
            is_wide=len(board["columns"]) > _MOST_COLUMNS_OF_A_NARROW_TABLE,
        )
        for own in chunked(panels, max(1, _LINES_OF_A_PAGE // (len(board["rows"]) + 4)))
    ]


def to_latex(board: Scoreboard) -> str:
    return latex.document(latex_floats(board), [*board["verdict"].split("\n"), *board["notes"]])


FORMATS: dict[str, Callable[[Scoreboard], str]] = {
    "markdown": to_markdown,
    "csv": to_spreadsheet,
    "latex": to_latex,
    "json": lambda board: to_json(board) + "\n",
}
