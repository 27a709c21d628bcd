"""CRAI's five dimensions, their composite, and reading a judge's reply."""

import math
import re
from collections.abc import Mapping

from tellback.utils.answers import plain
from tellback.utils.numbers import read_number

WEIGHTS = {"cea": 0.30, "cc": 0.20, "cs": 0.20, "ci": 0.20, "hp": -0.10}
DIMENSIONS = tuple(WEIGHTS)
NAMES = {
    "cea": "cultural element accuracy",
    "cc": "contextual coherence",
    "cs": "cultural specificity",
    "ci": "cultural integrity",
    "hp": "hallucination penalty",
}
TOP_RATING = 4

Scores = dict[str, float]

_KEY = "|".join([*DIMENSIONS, *(name.replace(" ", "[ _]") for name in NAMES.values())])
_SCORE = re.compile(
    rf"(?<![a-z0-9])({_KEY})(?:[ _]score)?\)?[\"']?\s{{0,4}}[:=]\s{{0,9}}"
    r"(?:\{(?:[^{}]{0,1000}?[\"'])?(?:score|value|rating)[\"']?\s{0,4}:\s{0,4})?"
    r"[\"']?(-?(?:[0-9]++(?:\.[0-9]++)?|\.[0-9]++)(?:e[+-]?[0-9]++)?)"
    r"(?P<unclear>,[0-9]|\.\Z| ?(?:[/%–-] ?[0-9]|%|(?:to|or|out of) [0-9]))?"
)
_OUT_OF_TOP = re.compile(rf" ?(?:/|out of) ?{TOP_RATING}\b(?!\.\d)")


def composite(scores: Mapping[str, float]) -> float:
    """Rounded as in a submission, so that float noise breaks no ties."""
    return round(math.fsum(weight * scores[name] for name, weight in WEIGHTS.items()), 4)


def read_scores(reply: str) -> Scores | None:
    """The five scores of a JSON-like reply. One missing or out of range leaves it unparsed."""
    text = plain(reply).lower()
    by_name = {name.replace(" ", "_"): key for key, name in NAMES.items()}
    sets: list[Scores] = [{}]
    for match in _SCORE.finditer(text):
        key = by_name.get(match[1].replace(" ", "_"), match[1])
        cut_off = match.end() == len(text) and text.rfind("{") > text.rfind("}")
        value = math.nan if match["unclear"] or cut_off else float(match[2])
        if key in sets[-1]:
            sets.append({})
        sets[-1][key] = value
    # A revision replaces a draft. Prose that only repeats some scores does not.
    while len(sets) > 1 and sets[-1].items() <= sets[-2].items():
        sets.pop()
    scores = sets[-1]
    if len(scores) < len(DIMENSIONS) or not all(0 <= value <= 1 for value in scores.values()):
        return None
    return {name: scores[name] for name in DIMENSIONS}


def read_rating(reply: str, *, whole: bool = True) -> float | None:
    """A rating from 0 to 4 as a score from 0 to 1. A model's "0.75" could mean either scale."""
    text = _OUT_OF_TOP.sub("", plain(reply))
    rating = None if re.search(r"\d ?(?:/|out of) ?\d", text) else read_number(text)
    if rating is None or (whole and not rating.is_integer()) or not 0 <= rating <= TOP_RATING:
        return None
    return rating / TOP_RATING
