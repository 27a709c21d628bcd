"""Prints a table in a terminal. Blocks of columns that do not fit the width continue below."""

import textwrap
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import zip_longest

from more_itertools import map_reduce
from rich import box
from rich.cells import cell_len, chop_cells, set_cell_size
from rich.console import Console, JustifyMethod
from rich.table import Table as RichTable
from rich.text import Text

from tellback.utils.logs import replace_control_codes
from tellback.utils.render.cells import (
    Footnote,
    RunName,
    Score,
    collapse_whitespace,
    format_cell,
    format_marks,
)
from tellback.utils.render.tables import (
    Table,
    build_legend,
    get_column_cells,
    group_into_blocks,
    has_blocks,
    list_footnotes,
    list_headings,
    select_columns,
)

_GAP, _LONGEST_NAME = 2, 48


def print_text(console: Console, text: str, style: str = "") -> None:
    """Prints text, wrapped between words in a terminal. In a file, each line stays whole."""
    if console.is_terminal:
        wrap = partial(
            textwrap.fill, width=console.width, break_long_words=False, break_on_hyphens=False
        )
        text = "\n".join(map(wrap, text.split("\n")))
    console.print(Text(replace_control_codes(text), style), soft_wrap=True)


def print_table(table: Table, console: Console) -> None:
    def print_line(text: str, style: str = "") -> None:
        print_text(console, text, style)

    if table["title"]:
        print_line(f"\n{table['title']}", "italic")
    for index, panel in enumerate(_split_into_panels(table, console.width)):
        if index:
            print_line("")
        columns, widths = _format_columns(panel, console.width), []
        if has_blocks(table):
            widths = _fit_widths(_measure_columns(panel, columns), columns, console.width)
            print_line("\n".join(_format_block_titles(panel, widths)), "bold")
        console.print(_build_rich_table(panel, columns, widths), crop=False)
    legend, footnotes = build_legend(table, has_bold=False), list_footnotes(table)
    if legend or footnotes:
        print_line(f"\n{legend}".rstrip(), "dim")
    for alike in map_reduce(footnotes, _build_merge_key).values():
        if getattr(alike[0][1], "is_warning", False):
            print_line(_merge_footnotes(alike, "WARNING: "), "bold red")
        else:
            print_line(_merge_footnotes(alike), "dim")


def _build_merge_key(marked: tuple[str, str]) -> tuple[str, bool]:
    """Returns a key that is equal for marked footnotes which differ only in their counts."""
    mark, text = marked
    if mark and isinstance(text, Footnote) and text.counts:
        return text.without_counts, text.is_warning
    return text, False


def _merge_footnotes(alike: Sequence[tuple[str, str]], prefix: str = "") -> str:
    """Returns one line for (mark, text) pairs that differ only in their counts."""
    marks, text = format_marks([mark for mark, _ in alike if mark]), alike[0][1]
    if len(alike) > 1 and isinstance(text, Footnote):
        counts = (f"{mark}: {each.counts}" for mark, each in alike if isinstance(each, Footnote))
        text = f"{text.without_counts.removesuffix('.')} ({'; '.join(counts)})."
    return f"{marks} {prefix}{text}".strip()


def _build_rich_table(table: Table, columns: list[list[Text]], widths: list[int]) -> RichTable:
    """Builds a rich table from formatted columns. Without `widths`, they fit the terminal."""
    if widths:
        grid = RichTable(box=None, header_style="underline", width=sum(widths) - _GAP)
    else:
        grid = RichTable(box=box.SIMPLE_HEAD, collapse_padding=True, show_edge=False)
    grid.pad_edge = False
    for index, (heading, *_) in enumerate(columns):
        is_numeric = any(isinstance(cell, int | float) for cell in get_column_cells(table, index))
        width = widths[index] - _GAP if widths else None
        side: JustifyMethod = "right" if is_numeric else "left"
        grid.add_column(heading, justify=side, overflow="fold", min_width=width, max_width=width)
    for row in zip(*(cells for _, *cells in columns), strict=True):
        grid.add_row(*row)
    return grid


def _format_columns(table: Table, width: int) -> list[list[Text]]:
    """Returns each column's heading, followed by its cells."""
    columns = []
    for index, name in enumerate(list_headings(table)):
        heading = Text(replace_control_codes(collapse_whitespace(name) if name.block else name))
        columns.append([heading, *_format_cells(get_column_cells(table, index), width)])
    return columns


def _format_cells(cells: Sequence[object], width: int) -> Iterator[Text]:
    """Yields a column's cells as rich text, with scores aligned and long run names shortened."""
    names = [collapse_whitespace(cell) for cell in cells if isinstance(cell, RunName)]
    is_cramped = max(map(cell_len, names), default=0) > min(_LONGEST_NAME, width // 2)
    scores = [cell for cell in cells if isinstance(cell, Score) and cell.value is not None]
    longest = max((len(score.value_text) for score in scores), default=0)
    for cell in cells:
        if isinstance(cell, Score):
            indent = " " * (longest - len(cell.value_text))  # aligns the decimal points
            yield Text(replace_control_codes(indent + cell), "bold" if cell.best else "")
        elif isinstance(cell, RunName):
            yield Text(
                replace_control_codes(collapse_whitespace(cell.short if is_cramped else cell))
            )
        else:
            yield Text(replace_control_codes(format_cell(cell)))


def _measure_columns(table: Table, columns: Sequence[Sequence[Text]]) -> list[int]:
    """Returns each column's width with its gap, widened where a block's title needs more room."""
    widths = [max(text.cell_len for text in column) + _GAP for column in columns]
    for block in group_into_blocks(table):
        needed = cell_len(collapse_whitespace(block.title) + format_marks(block.marks)) + _GAP
        widths[block.columns[-1]] += max(0, needed - sum(widths[i] for i in block.columns))
    return widths


def _fit_widths(widths: list[int], columns: Sequence[Sequence[Text]], width: int) -> list[int]:
    """Narrows a panel that is too wide although it has only one column of scores. Its title,
    heading and row names then fold onto further lines."""
    if sum(widths) - _GAP <= width:
        return widths
    cells = max(text.cell_len for text in columns[-1][1:]) + _GAP
    names = min(widths[0], max(width // 2, width + _GAP - widths[-1]), width + _GAP - cells)
    return [max(names, 2 * _GAP), max(width + _GAP - names, 2 * _GAP)]


def _format_block_titles(table: Table, widths: Sequence[int]) -> Iterator[str]:
    """Yields the header lines that put each block's title above its columns."""
    columns = []
    for block in group_into_blocks(table):
        width = sum(widths[index] for index in block.columns)
        title = collapse_whitespace(block.title) + format_marks(block.marks)
        columns.append((chop_cells(title, width - _GAP), width))
    for line in zip_longest(*(lines for lines, _ in columns), fillvalue=""):
        parts = (set_cell_size(text, width) for text, (_, width) in zip(line, columns, strict=True))
        yield (" " * widths[0] + "".join(parts)).rstrip()


def _split_into_panels(table: Table, width: int) -> list[Table]:
    """Splits a table into tables that fit `width`, keeping blocks together where possible."""
    if not has_blocks(table):
        return [table]
    texts = _format_columns(table, width)

    def fits_width(columns: Sequence[int]) -> bool:
        widths = _measure_columns(select_columns(table, columns), [texts[i] for i in (0, *columns)])
        return sum(widths) - _GAP <= width

    panels: list[list[int]] = []
    for block in group_into_blocks(table):
        for piece in [block.columns] if fits_width(block.columns) else [[i] for i in block.columns]:
            if panels and fits_width(panels[-1] + piece):
                panels[-1] += piece
            else:
                panels.append(piece)
    return [select_columns(table, columns) for columns in panels]
