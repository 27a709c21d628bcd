"""A table in a terminal. Blocks of columns that do not fit its width continue below."""

from collections.abc import Iterator, Sequence

from rich import box
from rich.cells import cell_len
from rich.console import Console, JustifyMethod
from rich.table import Table as RichTable
from rich.text import Text

from tellback.utils.logs import printable
from tellback.utils.render.cells import RunName, Score, cell_text, mark_text, one_line
from tellback.utils.render.tables import (
    Table,
    blocks,
    column_cells,
    has_blocks,
    headings,
    lines_below,
    with_columns,
)

_GAP, _LONGEST_NAME = 2, 48


def print_table(table: Table, console: Console) -> None:
    def say(text: str, style: str = "") -> None:
        console.print(Text(printable(text), style), soft_wrap=True)

    if table["title"]:
        say(f"\n{table['title']}", "italic")
    for index, panel in enumerate(_panels(table, console.width)):
        if index:
            say("")
        columns = _column_texts(panel, console.width)
        if has_blocks(table):
            widths = _widths(panel, columns)
            say(_block_titles(panel, widths), "bold")
            grid = RichTable(
                box=None, pad_edge=False, header_style="underline", width=sum(widths) - _GAP
            )
        else:
            widths = []
            grid = RichTable(
                box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True, show_edge=False
            )
        console.print(_filled(grid, panel, columns, widths), crop=False)
    if below := lines_below(table, has_bold=False):
        say("\n" + "\n".join(below), "dim")


def _filled(
    grid: RichTable, table: Table, columns: Sequence[Sequence[Text]], widths: Sequence[int]
) -> RichTable:
    """Without `widths`, the columns are fitted to the terminal."""
    for index, (heading, *_) in enumerate(columns):
        is_numeric = any(isinstance(cell, int | float) for cell in column_cells(table, index))
        least = widths[index] - _GAP if widths else None
        side: JustifyMethod = "right" if is_numeric else "left"
        grid.add_column(heading, justify=side, overflow="fold", min_width=least)
    for row in zip(*(cells for _, *cells in columns), strict=True):
        grid.add_row(*row)
    return grid


def _column_texts(table: Table, width: int) -> list[list[Text]]:
    """Returns each column's heading, followed by its cells."""
    return [
        [
            Text(printable(one_line(name) if name.block else name)),
            *_cell_texts(column_cells(table, index), width),
        ]
        for index, name in enumerate(headings(table))
    ]


def _cell_texts(cells: Sequence[object], width: int) -> Iterator[Text]:
    names = [one_line(cell) for cell in cells if isinstance(cell, RunName)]
    is_cramped = max(map(cell_len, names), default=0) > min(_LONGEST_NAME, width // 2)
    scores = [cell for cell in cells if isinstance(cell, Score) and cell.value is not None]
    longest = max((len(score.value_text) for score in scores), default=0)
    for cell in cells:
        if isinstance(cell, Score):
            indent = " " * (longest - len(cell.value_text))  # aligns the decimal points
            yield Text(printable(indent + cell), "bold" if cell.best else "")
        elif isinstance(cell, RunName):
            yield Text(printable(one_line(cell.short if is_cramped else cell)))
        else:
            yield Text(printable(cell_text(cell)))


def _widths(table: Table, columns: Sequence[Sequence[Text]]) -> list[int]:
    """Includes the gaps. A block's last column is widened to make room for the block's title."""
    widths = [max(text.cell_len for text in column) + _GAP for column in columns]
    for block in blocks(table):
        needed = cell_len(one_line(block.title) + mark_text(block.marks)) + _GAP
        widths[block.columns[-1]] += max(0, needed - sum(widths[i] for i in block.columns))
    return widths


def _block_titles(table: Table, widths: Sequence[int]) -> str:
    line = " " * widths[0]
    for block in blocks(table):
        title = one_line(block.title) + mark_text(block.marks)
        line += title + " " * (sum(widths[index] for index in block.columns) - cell_len(title))
    return line.rstrip()


def _panels(table: Table, width: int) -> list[Table]:
    """A block stays together unless it alone is too wide. A table with none wraps its cells."""
    if not has_blocks(table):
        return [table]
    texts = _column_texts(table, width)

    def fits(columns: Sequence[int]) -> bool:
        widths = _widths(with_columns(table, columns), [texts[index] for index in (0, *columns)])
        return sum(widths) - _GAP <= width

    panels: list[list[int]] = []
    for block in blocks(table):
        for piece in [block.columns] if fits(block.columns) else [[i] for i in block.columns]:
            if panels and fits(panels[-1] + piece):
                panels[-1] += piece
            else:
                panels.append(piece)
    return [with_columns(table, columns) for columns in panels]
