"""CRAI's five dimensions and their composite."""

import math
from collections.abc import Mapping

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
LARGEST_ERROR = 1.1  # a stated composite runs from −0.1 to 1

Scores = dict[str, float]


def compute_composite(scores: Mapping[str, float]) -> float:
    """Returns the weighted sum, rounded as in a submission so that float noise breaks no ties."""
    return round(math.fsum(weight * scores[name] for name, weight in WEIGHTS.items()), 4)
