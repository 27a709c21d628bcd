"""Numbers and lists as they are spelt in one cell of a table."""

import ast
import json
import re
import warnings
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, Literal

DecimalMark = Literal[".", ","]
_QUOTES = "'\""
_QUOTED = r"""(?:'(?:[^'\\]++|\\.)*+'|"(?:[^"\\]++|\\.)*+")"""
_ENTRY = rf"{_QUOTED}|[+-]?\d[\d.e+-]*+"
_NUMPY_LIST = re.compile(rf"\[\s*+(?:(?:{_ENTRY})(?:,\s*+|\s++|(?=\])))*+\]", re.DOTALL)


def _spelling(mark: str, grouping: str) -> re.Pattern[str]:
    mark, grouping = re.escape(mark), re.escape(grouping)
    whole = rf"[1-9]\d{{0,2}}(?:{grouping}\d{{3}})++|\d++"
    return re.compile(rf"[+-]?(?:(?:{whole})(?:{mark}\d*+)?|{mark}\d++)(?:[eE][+-]?\d++)?")


_SPELLINGS: dict[DecimalMark, re.Pattern[str]] = {
    ".": _spelling(".", ","),
    ",": _spelling(",", "."),
}


def readings(written: str) -> dict[DecimalMark, float]:
    """The number under each decimal mark with which it can be read. `1,250` has two readings."""
    text = written.strip().replace("−", "-")
    return {
        mark: float(text.replace("," if mark == "." else ".", "").replace(",", "."))
        for mark, spelling in _SPELLINGS.items()
        if spelling.fullmatch(text)
    }


def decimal_mark(column: Iterable[str]) -> DecimalMark | None:
    """The one that the column's unambiguous cells agree on."""
    marks = {mark for cell in column if len(possible := readings(cell)) == 1 for mark in possible}
    return marks.pop() if len(marks) == 1 else None


def as_list(written: str) -> list[Any] | None:
    """A list as JSON, Python or NumPy prints it. Python would join NumPy's `['A' 'B']` into one."""
    with suppress(ValueError, RecursionError):
        return list(json.loads(written))
    if _NUMPY_LIST.fullmatch(written):
        entries = re.findall(_ENTRY, written, re.DOTALL)
        written = (
            f"[{','.join(entry if entry[0] in _QUOTES else repr(entry) for entry in entries)}]"
        )
    with (
        suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError),
        warnings.catch_warnings(action="ignore"),  # of escapes such as C:\images
    ):
        value = ast.literal_eval(written)
        return value if isinstance(value, list) and ... not in value else None
    return None
