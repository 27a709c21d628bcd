"""The authors' parser, quirks included."""

import ast
import math
import re
import warnings

from tellback.tasks.encqa.data import Answer

_LEAD_IN = re.compile(r"answer:|is ", re.IGNORECASE)
_TAIL = re.compile(r"(rationale:)|for", re.IGNORECASE)
_NUMBER_WORDS = "zero|one|two|three|four|five|six|seven|eight|nine|ten"
_NUMBER_WORD = re.compile(rf"\b(?:{_NUMBER_WORDS})\b")
_DECIMAL = re.compile(r"(?<!\d)\d++\.\d*")
_LEADING_WORDS = re.compile(r"\[?([A-Za-z]++(?:,\s*+[A-Za-z]++)*+)")
_MAX_LITERAL_LENGTH = 10_000


def parse(reply: str, answer_type: str) -> Answer | None:
    """Parses a reply as a number, a set or a choice's text, as the authors' script does."""
    text = _trim_to_answer(reply)
    if answer_type == "numeric":
        return _parse_number(text)
    return _parse_set(text) if answer_type == "set" else text


def _trim_to_answer(reply: str) -> str:
    """Strips a reply's lead-in phrase and trailing text, as the authors' script does."""
    text = reply.strip(". ")
    if lead_in := _LEAD_IN.search(text.partition("\n")[0]):
        text = text[lead_in.end() :].lstrip()
    last_line = text.removesuffix("\n").rfind("\n") + 1
    if tail := _TAIL.search(text, last_line):
        text = text[: tail.start()]
        if tail.group(1):
            text = text.rstrip().removesuffix(".")
    return text.strip()


def _parse_number(text: str) -> float | None:
    """Returns the text's first number word, or else its first decimal number, or None."""
    if word := _NUMBER_WORD.search(text.lower()):
        return float(_NUMBER_WORDS.split("|").index(word.group()))
    decimal = _DECIMAL.search(text)
    try:
        number = float(decimal.group() if decimal else text)
    except ValueError:
        return None
    return number if math.isfinite(number) else None


def _parse_set(text: str) -> list[str]:
    """Parses a Python list or comma-separated words into lower-case members."""
    members = _parse_python_list(text)
    if members is None:
        words = _LEADING_WORDS.match(text)
        members = words.group(1).split(",") if words else [text]
    return [member.strip().lower() for member in members]


def _parse_python_list(text: str) -> list[str] | None:
    if len(text) > _MAX_LITERAL_LENGTH:
        return None
    try:
        with warnings.catch_warnings(action="ignore"):
            value = ast.literal_eval(text)  # parses literals only; nothing is run
        return [str(x) for x in (value if isinstance(value, list) else [value]) if x is not None]
    except (ValueError, SyntaxError, TypeError, OverflowError, RecursionError, MemoryError):
        return None
