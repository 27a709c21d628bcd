"""The numbers in a text, in digits or in words."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass

from text_to_num import text2num

_SCALES = {"thousand": 1e3, "million": 1e6, "billion": 1e9}
_WORD = (
    r"(?:zero|one|two|three|four|five|six|seven|eight|nine|ten|eleven|twelve|hundred|thousand"
    r"|(?:thir|four|fif|six|seven|eigh|nine)teen|(?:twen|thir|for|fif|six|seven|eigh|nine)ty"
    r"|million|billion)\b"
)
_NUMERAL = re.compile(
    r"(?P<minus>\b(?:minus|negative) (?<![\d)] minus )|(?<![\w)%])(?<![\d)%] )-)?(?:"
    r"(?<![\w.])(?<![A-Za-z]-)(?P<digits>(?:[0-9]{1,3}(?:,[0-9]{3})++(?![0-9])|[0-9]++|(?=\.[0-9]))"
    r"(?:\.[0-9]++)?+(?:e[+-]?[0-9]++)?+)(?!st\b|nd\b|rd\b|th\b|[kMB]\b|-[A-Za-z])"
    r"(?:(?: (?P<top>[0-9]{1,2}))?/(?P<bottom>[1-9][0-9]{0,8})\b(?!\.[0-9]))?"
    rf"(?: (?P<scale>{'|'.join(_SCALES)})\b)?"
    rf"|\b(?P<words>{_WORD}(?:(?:[ -]|(?:(?<=hundred)|(?<=thousand)) and | point ){_WORD}){{0,9}})"
    r"(?![ -](?:half|halves|thirds?|quarters?|fourths?|fifths?)\b)"
    r")(?P<half> and (?:a|one) half\b)?",
    re.IGNORECASE | re.ASCII,
)


@dataclass(frozen=True)
class Numeral:
    start: int
    end: int
    value: float | None  # None for words that are no one number, such as "five-six"
    is_word: bool


def numerals(text: str) -> Iterator[Numeral]:
    for match in _NUMERAL.finditer(text):
        value = _in_words(match["words"].lower()) if match["words"] else _in_digits(match)
        if value is not None:
            value = (value + 0.5 * bool(match["half"])) * (-1 if match["minus"] else 1)
        finite = value + 0.0 if value is not None and math.isfinite(value) else None
        yield Numeral(*match.span(), finite, bool(match["words"]))


def _in_digits(match: re.Match[str]) -> float | None:
    value = float(match["digits"].replace(",", ""))
    if match["top"]:
        value += int(match["top"]) / int(match["bottom"])
    elif match["bottom"]:
        value /= int(match["bottom"])
    return None if match["scale"] else value  # "3 million" may be 3, on an axis in millions


def _in_words(spelt: str) -> float | None:
    whole, _, decimals = spelt.partition(" point ")
    try:
        places = [text2num(word, "en") for word in re.split("[ -]", decimals) if word]
        if whole.startswith(("zero ", "zero-")) or (len(places) > 1 and max(places) > 9):
            return None
        return float(f"{text2num(whole, 'en')}.{''.join(map(str, places))}")
    except ValueError:
        return None
