"""The typed cells of a table: numbers that carry their unit and display format.

Each is a `float` or a `str`, so a result that holds a table stays plain JSON. A table that was read
back from JSON has lost the types, and is drawn as plain numbers and text.
"""

import re
from collections.abc import Sequence
from enum import Enum
from typing import Self

ABSENT = "–"  # a value that is undefined, or that a run does not have
BEST, TIED = "*", "†"


class Unit(Enum):
    PLAIN = "plain"
    SHARE = "share"  # from 0 to 1; shown in percent, and a difference of two in points
    AMOUNT = "amount"  # a mean count, such as of words

    @classmethod
    def from_is_share(cls, is_share: bool) -> "Unit":
        """Returns the unit that is shown as a percentage if `is_share`, and else the plain one."""
        return cls.SHARE if is_share else cls.PLAIN

    @property
    def scale(self) -> int:
        """The factor by which values are multiplied for display: 100 for a share, else 1."""
        return 100 if self is Unit.SHARE else 1

    def format_digits(self, value: float | None, *, signed: bool = False) -> str:
        """Formats a value without its unit, such as "83.3" for a share, or "–" for None."""
        if value is None:
            return ABSENT
        decimals = 3 if self is Unit.PLAIN else 1
        sign = "+" if signed else ""
        return f"{self.scale * value:{sign}z.{decimals}f}"

    def format_value(self, value: float | None) -> str:
        """Formats a value, with a percent sign if it is a share."""
        text = self.format_digits(value)
        return f"{text}%" if self is Unit.SHARE and value is not None else text

    def format_difference(self, value: float | None, *, signed: bool = False) -> str:
        """Formats a difference, followed by "points" if it is between two shares."""
        text = self.format_digits(value, signed=signed)
        return f"{text} points" if self is Unit.SHARE else text


class Number(float):
    """Drawn in its unit, as 83.3% or 0.833. JSON gets the value itself."""

    unit: Unit

    def __new__(cls, value: float, unit: Unit = Unit.PLAIN) -> Self:
        """Makes a float that remembers the unit in which a table shows it."""
        cell = super().__new__(cls, value)
        cell.unit = unit
        return cell

    @property
    def text(self) -> str:
        return self.unit.format_value(self)


class Delta(Number):
    """A difference, drawn with its sign. A difference of shares is in percentage points."""

    @property
    def text(self) -> str:
        return self.unit.format_digits(self, signed=True)


class PValue(Number):
    @property
    def text(self) -> str:
        """The p-value as "p = 0.03" or "p < 0.001", never rounded up to 0.05."""
        if self < 0.001:
            return "p < 0.001"
        # Rounding must not lift a significant value to 0.05.
        return f"p = {min(self, 0.0499) if self < 0.05 else self:.3g}"


def make_p_value_cell(value: float | None) -> PValue | None:
    return None if value is None else PValue(value)


def number(value: float | None, unit: Unit) -> Number | None:
    """Returns a table cell that is drawn in the unit, or None if the value is None."""
    return None if value is None else Number(value, unit)


def make_delta_cell(value: float | None, unit: Unit) -> Delta | None:
    return None if value is None else Delta(value, unit)


class _TextCell(str):
    """A cell that JSON stores as text, and whose attributes the renderers read."""

    def __reduce__(self) -> tuple[object, ...]:
        """Pickles the cell as its text and attributes, bypassing the subclass's `__new__`."""
        # By default, copy and pickle would pass the text to a constructor that takes numbers.
        return str.__new__, (type(self), str(self)), vars(self)


class Interval(_TextCell):
    """An interval, drawn as "71.2 to 90.4"."""

    bounds: Sequence[float] | None
    unit: Unit

    def __new__(
        cls, bounds: Sequence[float] | None, unit: Unit = Unit.PLAIN, *, signed: bool = False
    ) -> Self:
        """Makes the table text of a confidence interval, which keeps its two ends."""
        text = (
            " to ".join(unit.format_digits(end, signed=signed) for end in bounds)
            if bounds
            else ABSENT
        )
        cell = super().__new__(cls, text)
        cell.bounds, cell.unit = bounds, unit
        return cell


class Score(_TextCell):
    """A value with its standard error and its marks, such as 83.3 ± 7.8* [a]."""

    value: float | None
    stderr: float | None
    unit: Unit
    n: int | None
    best: bool
    tied: bool  # a paired test cannot tell it apart from the best
    marks: Sequence[str]  # keys of the table's footnotes

    def __new__(
        cls,
        value: float | None,
        stderr: float | None,
        unit: Unit,
        *,
        n: int | None = None,
        best: bool = False,
        tied: bool = False,
        marks: Sequence[str] = (),
    ) -> Self:
        """Builds the cell's text from the value, its error, any rank sign and footnote marks."""
        rank = (BEST if best else "") + (TIED if tied else "")
        text = format_with_stderr(value, stderr, unit) + rank + format_marks(marks)
        cell = super().__new__(cls, text)
        cell.value, cell.stderr, cell.unit, cell.n = value, stderr, unit, n
        cell.best, cell.tied, cell.marks = best, tied, marks
        return cell

    @property
    def value_text(self) -> str:
        return self.unit.format_digits(self.value)

    @property
    def error_text(self) -> str:
        """The formatted standard error, or "" if there is none."""
        return "" if self.stderr is None else self.unit.format_digits(self.stderr)


class RunName(_TextCell):
    """The first cell of a checkpoint's row."""

    short: str  # drawn where there is little room
    step: int | None  # CSV gives it a column

    def __new__(cls, name: str, short: str | None = None, step: int | None = None) -> Self:
        """Makes a checkpoint's name for a table, which keeps its short form and its step."""
        cell = super().__new__(cls, name)
        cell.short, cell.step = short or name, step
        return cell


class Heading(_TextCell):
    """A column's name. Neighbours with the same `block` stand under that one title."""

    block: str
    marks: Sequence[str]  # keys of the footnotes that hold for the whole block
    key: str  # its name in CSV, which has no block titles
    lower_is_better: bool
    is_headline: bool
    filter: str | None  # the filter that parsed the replies, if the task has several

    def __new__(
        cls,
        name: str,
        block: str = "",
        *,
        marks: Sequence[str] = (),
        key: str | None = None,
        lower_is_better: bool = False,
        is_headline: bool = False,
        filter: str | None = None,
    ) -> Self:
        """Builds a column's heading, which ends in ↓ if lower is better."""
        cell = super().__new__(cls, f"{name} ↓" if lower_is_better else name)
        cell.block, cell.marks, cell.key = block, marks, key or f"{block} {name}".strip()
        cell.lower_is_better, cell.is_headline, cell.filter = lower_is_better, is_headline, filter
        return cell


class Footnote(_TextCell):
    """A footnote's text. The terminal merges footnotes that differ only in their counts."""

    is_warning = False
    counts = ""  # such as "3 of 40"
    without_counts = ""  # the text with "some" in place of the counts


def format_with_stderr(value: float | None, stderr: float | None, unit: Unit) -> str:
    return unit.format_digits(value) + (
        "" if stderr is None else f" ± {unit.format_digits(stderr)}"
    )


def format_marks(marks: Sequence[str]) -> str:
    """Formats footnote marks as " [a,b]", or returns "" if there are none."""
    return f" [{','.join(marks)}]" if marks else ""


def format_cell(cell: object) -> str:
    """Returns any cell as plain text, not yet escaped."""
    if cell is None:
        return ABSENT
    if isinstance(cell, Number):
        return cell.text
    return Unit.PLAIN.format_digits(cell) if isinstance(cell, float) else str(cell)


def collapse_whitespace(text: str) -> str:
    return re.sub(r"[\s\x00-\x1f\x7f-\x9f]+", " ", text)
