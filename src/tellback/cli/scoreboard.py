"""The table in a terminal. What does not fit its width goes on below."""

from collections.abc import Iterator, Sequence
from itertools import groupby

from rich.cells import cell_len
from rich.text import Text

from tellback.analysis.scoreboard import formats
from tellback.analysis.scoreboard.records import Scoreboard
from tellback.utils.names import shortened
from tellback.utils.render.latex import one_line

_GAP, _LONGEST_NAME = 2, 48


def table_lines(board: Scoreboard, width: int) -> Iterator[Text]:
    names = [one_line(row["run"]) for row in board["rows"]]
    if max(map(cell_len, names)) > min(_LONGEST_NAME, width // 2):
        names = list(map(shortened(names).__getitem__, names))
    first = max(map(cell_len, ["checkpoint", *names])) + _GAP
    layout = _Layout(board)
    for number, part in enumerate(layout.parts(width - first)):
        yield from [Text()] * bool(number)
        widths = layout.widths(part)
        titles = "".join(
            _padded(layout.titles[own[0]], sum(widths[index] for index in own))
            for own in layout.blocks(part)
        )
        yield Text((" " * first + titles).rstrip(), "bold")
        headings = "".join(_padded(layout.texts[index][0], widths[index]) for index in part)
        yield Text((_padded("checkpoint", first) + headings).rstrip(), "underline")
        for position, (name, row) in enumerate(zip(names, board["rows"], strict=True), 1):
            line = Text(_padded(name, first))
            for index in part:
                is_best = (cell := row["cells"][index]) and cell["best"]
                line.append(
                    _padded(layout.texts[index][position], widths[index]), "bold" * bool(is_best)
                )
            line.rstrip()
            yield line


def _padded(text: str, width: int) -> str:
    return text + " " * (width - cell_len(text))


class _Layout:
    """Columns are known by their index."""

    def __init__(self, board: Scoreboard) -> None:
        columns = board["columns"]
        self.titles = [one_line(c["title"]) + formats.marked(c["footnotes"]) for c in columns]
        self.texts = [
            [
                one_line(formats.heading(column)),
                *_aligned([formats.plain(row["cells"][index]) for row in board["rows"]]),
            ]
            for index, column in enumerate(columns)
        ]

    def blocks(self, part: Sequence[int]) -> list[list[int]]:
        return [list(own) for _, own in groupby(part, self.titles.__getitem__)]

    def widths(self, part: Sequence[int]) -> dict[int, int]:
        widths = {index: max(map(cell_len, self.texts[index])) + _GAP for index in part}
        for own in self.blocks(part):
            needed = cell_len(self.titles[own[0]]) + _GAP - sum(widths[index] for index in own)
            widths[own[-1]] += max(0, needed)
        return widths

    def parts(self, room: int) -> list[list[int]]:
        """A task's columns stay together, unless they alone are too wide."""

        def fits(part: Sequence[int]) -> bool:
            return sum(self.widths(part).values()) - _GAP <= room

        parts: list[list[int]] = []
        for block in self.blocks(range(len(self.titles))):
            for piece in [block] if fits(block) else [[index] for index in block]:
                if parts and fits(parts[-1] + piece):
                    parts[-1] += piece
                else:
                    parts.append(piece)
        return parts


def _aligned(cells: Sequence[str]) -> list[str]:
    """At the decimal point."""
    points = [max(0, cell.find(".")) for cell in cells]
    return [
        " " * (max(points) - point) * bool(point) + cell
        for cell, point in zip(cells, points, strict=True)
    ]
