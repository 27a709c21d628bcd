"""Parses a judge's rating on a scale. Nothing is ever filled in, clipped or rescaled."""

import re
from functools import cache

from more_itertools import last

from tellback.utils.answers.cleaning import clean_reply
from tellback.utils.numbers import read_number

_NUMBER_WORDS = ("one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten")
_NO_NOUN = (
    "out|because|since|as|for|points?|stars?|is|and|or|to|on|in|given|due|seems|would|rating"
    "|overall|here|but|with|based|which|means"
)

_FIRST_OF_A_LIST = re.compile(r"[\s*(]*1(?:[.):](?![0-9])|\** - )")
_LIST_NUMBER = re.compile(
    r"(?:^|(?<=[.!?] ))[ *(]*[1-9](?:[.):]|\** -)\** *(?=\**[^\W\d])", re.MULTILINE
)
# A rating that has its own label, and ends its line or its sentence. "Sharpness score:" is none.
_LABELLED = re.compile(
    r"(?i:^|(?<=[.!?,] ))\**(?i:(?:overall|final)(?: rating| score)?|rating)\**:[* ]*"
    r"(\d+(?:\.\d+)?)\**(?=\.? *$|\. +[A-Z])",
    re.MULTILINE,
)
_REVISES = re.compile(r"answer|boxed|wait|actually|instead|rather|rating|final|overall", re.I)
_NO_RATING = re.compile(r"\b\d[DK]\b|(?<=\bnot a )\d(?:/\d+)?")  # as in "3D" and "not a 5"


@cache
def _compile_count_regex(highest: int) -> re.Pattern[str]:
    """Returns a regex for a number that counts things, as in "two camels", and is no rating."""
    numbers = "|".join([r"\d{1,3}", *_NUMBER_WORDS[:highest]])
    things = (
        rf"(?!(?:{_NO_NOUN})\b)[a-z]{{3}}|(?:out )?of (?:the|these|those|its|them|\d+ [a-z]+s\b)"
    )
    return re.compile(rf"(?i)(?<![\d.])\b(?:{numbers})(?= (?:{things}))")


def parse_rating_on_scale(reply: str, lowest: int, highest: int) -> float | None:
    """Returns a reply's rating, or None if it is unclear, off the scale or on another scale."""
    text = _NO_RATING.sub("such", clean_reply(reply))
    labelled = last(_LABELLED.finditer(text), None)
    if labelled and not _REVISES.search(text, labelled.end()):
        is_cut = getattr(reply, "cut_off", False) and labelled.end() + 1 >= len(text)
        if not is_cut:
            return float(labelled[1]) if lowest <= float(labelled[1]) <= highest else None
    if not _FIRST_OF_A_LIST.match(text):
        return _read_number_on_scale(text, lowest, highest)
    # A `Reply` knows whether it was cut off. If so, its rating may have been still to come.
    if getattr(reply, "cut_off", False):
        return None
    unnumbered, items = _LIST_NUMBER.subn("", text)
    rating = _read_number_on_scale(unnumbered, lowest, highest)
    # With no second item and no other number, "1. It is blurred." is a rating and its reason.
    without_counts = _compile_count_regex(highest).sub("", unnumbered)
    is_alone = items == 1 and not re.search("[0-9]", without_counts)
    return 1.0 if rating is None and is_alone and lowest <= 1 <= highest else rating


def _read_number_on_scale(text: str, lowest: int, highest: int) -> float | None:
    """Parses a rating such as "4" or "4/5", or returns None if it is not on this scale."""
    text = re.sub(rf" ?(?:/|out of) ?{highest}\b(?!\.\d)", "", text)
    text = _compile_count_regex(highest).sub("some", text)
    rating = None if re.search(r"\d ?(?:/|out of) ?\d", text) else read_number(text)
    return rating if rating is not None and lowest <= rating <= highest else None


def locate_rating(reply: str, lowest: int, highest: int) -> int | None:
    """Returns the offset of the one digit that is the reply's rating, or None if there is none.

    That is the digit which, when it is replaced, changes the parsed rating.
    """
    rating = parse_rating_on_scale(reply, lowest, highest)
    if rating is None or not rating.is_integer():
        return None
    digit = int(rating)
    other = digit + 1 if digit + 1 < highest or digit == lowest else digit - 1
    offsets = [match.start() for match in re.finditer(str(digit), reply)]
    readings = {
        offset: parse_rating_on_scale(
            f"{reply[:offset]}{other}{reply[offset + 1 :]}", lowest, highest
        )
        for offset in offsets
    }
    # A rating that is stated twice becomes unclear instead, and was decided at its first mention.
    followed = [offset for offset in offsets if readings[offset] == other]
    changed = [offset for offset in offsets if readings[offset] != rating]
    if followed:
        return followed[-1]
    return changed[0] if changed else None
