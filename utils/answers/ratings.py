"""Read a judge's rating on a scale. Nothing is ever filled in, clipped or rescaled."""

import re
from functools import cache

from tellback.utils.answers.cleaning import cleaned
from tellback.utils.numbers import read_number

_NUMBER_WORDS = ("one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten")
_NO_NOUN = (
    "out|because|since|as|for|points?|stars?|is|and|or|to|on|in|given|due|seems|would|rating"
    "|overall|here|but|with|based|which|means"
)


@cache
def _count(highest: int) -> re.Pattern[str]:
    """A number that counts things, as in "two camels"."""
    numbers = "|".join([r"\d{1,3}", *_NUMBER_WORDS[:highest]])
    return re.compile(rf"(?i)(?<![\d.])\b(?:{numbers})(?= (?!(?:{_NO_NOUN})\b)[a-z]{{3}})")


def read_rating(reply: str, lowest: int, highest: int) -> float | None:
    """A rating that is off the scale, or out of another top than this scale's, gives None."""
    text = re.sub(rf" ?(?:/|out of) ?{highest}\b(?!\.\d)", "", cleaned(reply))
    text = _count(highest).sub("some", text)
    rating = None if re.search(r"\d ?(?:/|out of) ?\d", text) else read_number(text)
    return rating if rating is not None and lowest <= rating <= highest else None
