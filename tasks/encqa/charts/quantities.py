"""Questions on values from 10 to 100, shown as position, length, area or darkness."""

import random
from collections.abc import Callable, Sequence
from string import ascii_uppercase
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tellback.tasks.encqa.charts.design import SIDES, Design, Puzzle

LOWEST, HIGHEST = 10, 100
GRID_VALUES = tuple(range(10, 101, 10))  # each has a labelled grid line
LEGEND_VALUES = tuple(range(20, 101, 20))  # each has a sample in the legend
_STRONG_CORRELATION, _CANDIDATES = 0.95, 20
# The mark, what encodes its value, and the words for the most and the least of that.
_WORDS = {
    "position": ("dot", "height", "highest", "lowest"),
    "length": ("bar", "length", "longest", "shortest"),
    "area": ("circle", "size", "biggest", "smallest"),
    "color_quantitative": ("circle", "shade", "darkest", "lightest"),
}


def _labels(design: Design) -> list[str]:
    return list(ascii_uppercase[: design.difficulty.marks])


def _gap(design: Design) -> float:
    return 100 * design.difficulty.min_difference


def _readable(design: Design) -> Sequence[int]:
    return GRID_VALUES if design.encoding in ("position", "length") else LEGEND_VALUES


def _rows(values: Sequence[float], **shared: str) -> list[dict[str, Any]]:
    return [
        shared | {"label": label, "value": round(value, 3)}
        for label, value in zip(ascii_uppercase, values, strict=False)
    ]


def _with_answer_at(
    label: str, answer: float, others: list[float], rng: random.Random
) -> list[float]:
    rng.shuffle(others)
    others.insert(ascii_uppercase.index(label), answer)
    return others


def _mirrored(values: Sequence[float]) -> list[float]:
    return [LOWEST + HIGHEST - value for value in values]


def retrieve_value(design: Design, rng: random.Random) -> Puzzle:
    label, value = rng.choice(_labels(design)), design.balanced("answer", _readable(design))
    others: list[float] = [rng.choice(_readable(design)) for _ in _labels(design)[1:]]
    question = f"What value does {_WORDS[design.encoding][0]} {label} show?"
    return Puzzle(question, value, None, _rows(_with_answer_at(label, value, others, rng)))


def find_extrema(design: Design, rng: random.Random) -> Puzzle:
    label = design.balanced("answer", _labels(design))
    extremum = design.balanced("extremum", ("maximum", "minimum"))
    top = rng.uniform(70, HIGHEST)
    second = top - _gap(design)
    others = [second, *(rng.uniform(LOWEST, second) for _ in _labels(design)[2:])]
    values = _with_answer_at(label, top, others, rng)
    mark, _, most, least = _WORDS[design.encoding]
    question = f"Which {mark} is the {most if extremum == 'maximum' else least}?"
    rows = _rows(values if extremum == "maximum" else _mirrored(values))
    return Puzzle(question, label, _labels(design), rows, {"extremum": extremum})


def find_anomaly(design: Design, rng: random.Random) -> Puzzle:
    label = design.balanced("answer", _labels(design))
    kind = design.balanced("outlier", ("small", "large"))
    distance, spread = 2 * _gap(design), _gap(design) / 4
    top = rng.uniform(LOWEST + spread, HIGHEST - distance)
    others = [top, *(top - rng.uniform(0, spread) for _ in _labels(design)[2:])]
    values = _with_answer_at(label, top + distance, others, rng)
    mark, channel, *_ = _WORDS[design.encoding]
    question = f"One {mark} differs from all the others in {channel}. Which one?"
    rows = _rows(values if kind == "large" else _mirrored(values))
    return Puzzle(question, label, _labels(design), rows, {"outlier_type": kind})


def filter_values(design: Design, rng: random.Random) -> Puzzle:
    labels, gap = _labels(design), _gap(design)
    threshold = rng.choice([v for v in _readable(design) if LOWEST + gap <= v <= HIGHEST - gap])
    chosen = sorted(rng.sample(labels, design.balanced("count", range(1, len(labels)))))
    direction = design.balanced("direction", ("above", "below"))
    nearest, values = rng.choice(labels), []
    for label in labels:
        is_above = (label in chosen) == (direction == "above")
        near, far = (threshold + gap, HIGHEST) if is_above else (threshold - gap, LOWEST)
        values.append(near if label == nearest else rng.uniform(near, far))
    question = f"Which {_WORDS[design.encoding][0]}s show a value {direction} {threshold}?"
    return Puzzle(question, chosen, labels, _rows(values), {"threshold": threshold})


def compute_derived_value_exact(design: Design, rng: random.Random) -> Puzzle:
    # Leaning each chart one way keeps the mean from always being near the middle.
    lean = rng.uniform(-3, 3)
    weights = [2.0 ** (lean * (value / 50)) for value in _readable(design)]
    values = rng.choices(_readable(design), weights, k=design.difficulty.marks)
    question = f"What is the mean of the values that the {_WORDS[design.encoding][0]}s show?"
    return Puzzle(question, round(sum(values) / len(values), 2), None, _rows(values))


def compute_derived_value_relative(design: Design, rng: random.Random) -> Puzzle:
    side, gap, reach = design.balanced("answer", SIDES), _gap(design), 20
    lower = rng.uniform(LOWEST + reach, HIGHEST - reach - gap)
    rows = []
    for panel in SIDES:
        noise = np.array([rng.random() for _ in _labels(design)])
        noise = (noise - noise.mean()) * reach / np.abs(noise - noise.mean()).max()
        rows += _rows((noise + lower + gap * (panel == side)).tolist(), panel=panel)
    question = f"In which panel do the {_WORDS[design.encoding][0]}s show the higher mean value?"
    return Puzzle(question, side, SIDES, rows)


def _pair(count: int, r: float, rng: random.Random) -> NDArray[np.float64]:
    """Two variables whose sample correlation is exactly `r`."""
    first, noise = (np.array(rng.sample(range(count), count), dtype=float) for _ in range(2))
    first, noise = first - first.mean(), noise + np.array([rng.random() for _ in range(count)])
    noise -= noise.mean() + first * (first @ noise) / (first @ first)
    second = r * first / np.linalg.norm(first) + (1 - r**2) ** 0.5 * noise / np.linalg.norm(noise)
    return np.stack([first, second])


def _correlated(
    design: Design, rng: random.Random, r: float, **shared: str
) -> list[dict[str, Any]]:
    count = 2 * design.difficulty.marks

    def fragility(pair: NDArray[np.float64]) -> float:
        """How far the correlation moves, at most, when one point is left out."""
        products = pair[:, None] * pair  # the variables are centred
        without = products.sum(axis=2, keepdims=True) - products * count / (count - 1)
        return float(np.abs(without[0, 1] / np.sqrt(without[0, 0] * without[1, 1]) - r).max())

    # A trend that one stray point cancels has r = 0, but nobody would call it uncorrelated.
    first, second = min((_pair(count, r, rng) for _ in range(_CANDIDATES)), key=fragility)
    scaled = [
        np.interp(x, (x.min(), x.max()), (LOWEST, HIGHEST - 5)).round(3) for x in (first, second)
    ]
    if design.encoding == "position":
        return [shared | {"P": float(p), "Q": float(q)} for p, q in zip(*scaled, strict=True)]
    return [
        shared | {"label": item, "variable": name, "value": float(value)}
        for name, values in zip("PQ", scaled, strict=True)
        for item, value in enumerate(values, 1)
    ]


def correlate_values(design: Design, rng: random.Random) -> Puzzle:
    answer = design.balanced("answer", ("yes", "no"))
    r = _STRONG_CORRELATION if answer == "yes" else 0.0
    question = "Do the values of P and Q rise and fall together?"
    return Puzzle(question, answer, ("yes", "no"), _correlated(design, rng, r), {"correlation": r})


def correlate_values_relative(design: Design, rng: random.Random) -> Puzzle:
    side = design.balanced("answer", SIDES)
    weaker = round(max(0.0, _STRONG_CORRELATION - 5 * design.difficulty.min_difference), 4)
    strengths = {panel: _STRONG_CORRELATION if panel == side else weaker for panel in SIDES}
    rows = [
        row for panel in SIDES for row in _correlated(design, rng, strengths[panel], panel=panel)
    ]
    question = "In which panel do the values of P and Q rise and fall together more closely?"
    return Puzzle(question, side, SIDES, rows, {"correlations": strengths})


PUZZLES: dict[str, Callable[[Design, random.Random], Puzzle]] = {
    puzzle.__name__: puzzle
    for puzzle in (
        *(retrieve_value, find_extrema, find_anomaly, filter_values),
        *(compute_derived_value_exact, compute_derived_value_relative),
        *(correlate_values, correlate_values_relative),
    )
}
