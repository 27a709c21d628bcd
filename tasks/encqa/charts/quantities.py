"""Generates questions on values from 10 to 100, shown as position, length, area or darkness."""

import random
from collections.abc import Sequence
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


def _list_labels(design: Design) -> list[str]:
    """Returns the letters A, B, C… that label the chart's marks."""
    return list(ascii_uppercase[: design.difficulty.marks])


def _compute_gap(design: Design) -> float:
    """Returns the least difference between two values that a question compares."""
    return 100 * design.difficulty.min_difference


def _list_marked_values(design: Design) -> Sequence[int]:
    """Returns the values that have a grid line or a legend entry."""
    return GRID_VALUES if design.encoding in ("position", "length") else LEGEND_VALUES


def _build_rows(values: Sequence[float], **shared: str) -> list[dict[str, Any]]:
    """Returns the plotted data: each value under a letter, with the `shared` fields."""
    return [
        shared | {"label": label, "value": round(value, 3)}
        for label, value in zip(ascii_uppercase, values, strict=False)
    ]


def _insert_answer(
    label: str, answer: float, others: list[float], rng: random.Random
) -> list[float]:
    """Shuffles the other values, and inserts the answer at the position of its label."""
    rng.shuffle(others)
    others.insert(ascii_uppercase.index(label), answer)
    return others


def _mirror_values(values: Sequence[float]) -> list[float]:
    """Reflects values about the middle of the range, so that the largest becomes the smallest."""
    return [LOWEST + HIGHEST - value for value in values]


def ask_value(design: Design, rng: random.Random) -> Puzzle:
    """Generates a chart and the question of which value one labelled mark shows."""
    labels, values = _list_labels(design), _list_marked_values(design)
    label, value = rng.choice(labels), design.pick_balanced("answer", values)
    others: list[float] = [rng.choice(values) for _ in labels[1:]]
    question = f"What value does {_WORDS[design.encoding][0]} {label} show?"
    return Puzzle(question, value, None, _build_rows(_insert_answer(label, value, others, rng)))


def ask_extreme_value(design: Design, rng: random.Random) -> Puzzle:
    """Generates a chart and the question of which mark has the largest or smallest value."""
    label = design.pick_balanced("answer", _list_labels(design))
    extremum = design.pick_balanced("extremum", ("maximum", "minimum"))
    top = rng.uniform(70, HIGHEST)
    second = top - _compute_gap(design)
    others = [second, *(rng.uniform(LOWEST, second) for _ in _list_labels(design)[2:])]
    values = _insert_answer(label, top, others, rng)
    mark, _, most, least = _WORDS[design.encoding]
    question = f"Which {mark} is the {most if extremum == 'maximum' else least}?"
    rows = _build_rows(values if extremum == "maximum" else _mirror_values(values))
    return Puzzle(question, label, _list_labels(design), rows, {"extremum": extremum})


def ask_outlier(design: Design, rng: random.Random) -> Puzzle:
    """Generates a chart and the question of which mark differs from all the others."""
    label = design.pick_balanced("answer", _list_labels(design))
    kind = design.pick_balanced("outlier", ("small", "large"))
    distance, spread = 2 * _compute_gap(design), _compute_gap(design) / 4
    top = rng.uniform(LOWEST + spread, HIGHEST - distance)
    others = [top, *(top - rng.uniform(0, spread) for _ in _list_labels(design)[2:])]
    values = _insert_answer(label, top + distance, others, rng)
    mark, channel, *_ = _WORDS[design.encoding]
    question = f"One {mark} differs from all the others in {channel}. Which one?"
    rows = _build_rows(values if kind == "large" else _mirror_values(values))
    return Puzzle(question, label, _list_labels(design), rows, {"outlier_type": kind})


def ask_values_beyond_threshold(design: Design, rng: random.Random) -> Puzzle:
    """Generates a chart and the question of which marks are above or below a value."""
    labels, gap = _list_labels(design), _compute_gap(design)
    candidates = [v for v in _list_marked_values(design) if LOWEST + gap <= v <= HIGHEST - gap]
    threshold = rng.choice(candidates)
    chosen = sorted(rng.sample(labels, design.pick_balanced("count", range(1, len(labels)))))
    direction = design.pick_balanced("direction", ("above", "below"))
    nearest, values = rng.choice(labels), []
    for label in labels:
        is_above = (label in chosen) == (direction == "above")
        near, far = (threshold + gap, HIGHEST) if is_above else (threshold - gap, LOWEST)
        values.append(near if label == nearest else rng.uniform(near, far))
    question = f"Which {_WORDS[design.encoding][0]}s show a value {direction} {threshold}?"
    return Puzzle(question, chosen, labels, _build_rows(values), {"threshold": threshold})


def ask_mean_value(design: Design, rng: random.Random) -> Puzzle:
    """Generates a chart and the question of its marks' mean value."""
    # Leaning each chart one way keeps the mean from always being near the middle.
    lean = rng.uniform(-3, 3)
    weights = [2.0 ** (lean * (value / 50)) for value in _list_marked_values(design)]
    values = rng.choices(_list_marked_values(design), weights, k=design.difficulty.marks)
    question = f"What is the mean of the values that the {_WORDS[design.encoding][0]}s show?"
    return Puzzle(question, round(sum(values) / len(values), 2), None, _build_rows(values))


def ask_panel_with_higher_mean(design: Design, rng: random.Random) -> Puzzle:
    """Generates two panels and the question of which has the higher mean value."""
    side, gap, reach = design.pick_balanced("answer", SIDES), _compute_gap(design), 20
    lower = rng.uniform(LOWEST + reach, HIGHEST - reach - gap)
    rows = []
    for panel in SIDES:
        noise = np.array([rng.random() for _ in _list_labels(design)])
        noise = (noise - noise.mean()) * reach / np.abs(noise - noise.mean()).max()
        values = noise + lower + (gap if panel == side else 0)
        rows += _build_rows(values.tolist(), panel=panel)
    question = f"In which panel do the {_WORDS[design.encoding][0]}s show the higher mean value?"
    return Puzzle(question, side, SIDES, rows)


def _draw_correlated_pair(count: int, r: float, rng: random.Random) -> NDArray[np.float64]:
    """Draws two variables whose sample correlation is exactly `r`."""
    first, noise = (np.array(rng.sample(range(count), count), dtype=float) for _ in range(2))
    first, noise = first - first.mean(), noise + np.array([rng.random() for _ in range(count)])
    noise -= noise.mean() + first * (first @ noise) / (first @ first)
    second = r * first / np.linalg.norm(first) + (1 - r**2) ** 0.5 * noise / np.linalg.norm(noise)
    return np.stack([first, second])


def _build_correlated_rows(
    design: Design, rng: random.Random, r: float, **shared: str
) -> list[dict[str, Any]]:
    """Returns chart data for variables P and Q with correlation `r`, robust to any one point."""
    count = 2 * design.difficulty.marks

    def measure_fragility(pair: NDArray[np.float64]) -> float:
        """Returns how far the correlation moves, at most, when one point is left out."""
        products = pair[:, None] * pair  # the variables are centred
        without = products.sum(axis=2, keepdims=True) - products * count / (count - 1)
        return float(np.abs(without[0, 1] / np.sqrt(without[0, 0] * without[1, 1]) - r).max())

    # A trend that one stray point cancels has r = 0, but nobody would call it uncorrelated.
    candidates = (_draw_correlated_pair(count, r, rng) for _ in range(_CANDIDATES))
    first, second = min(candidates, key=measure_fragility)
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


def ask_if_correlated(design: Design, rng: random.Random) -> Puzzle:
    """Generates a chart and the yes/no question of whether its two variables are correlated."""
    answer = design.pick_balanced("answer", ("yes", "no"))
    r = _STRONG_CORRELATION if answer == "yes" else 0.0
    question = "Do the values of P and Q rise and fall together?"
    rows = _build_correlated_rows(design, rng, r)
    return Puzzle(question, answer, ("yes", "no"), rows, {"correlation": r})


def ask_more_correlated_panel(design: Design, rng: random.Random) -> Puzzle:
    """Generates two panels and the question of which shows the stronger correlation."""
    side = design.pick_balanced("answer", SIDES)
    weaker = round(max(0.0, _STRONG_CORRELATION - 5 * design.difficulty.min_difference), 4)
    strengths = {panel: _STRONG_CORRELATION if panel == side else weaker for panel in SIDES}
    rows = [
        row
        for panel in SIDES
        for row in _build_correlated_rows(design, rng, strengths[panel], panel=panel)
    ]
    question = "In which panel do the values of P and Q rise and fall together more closely?"
    return Puzzle(question, side, SIDES, rows, {"correlations": strengths})


PUZZLES = {
    "retrieve_value": ask_value,
    "find_extrema": ask_extreme_value,
    "find_anomaly": ask_outlier,
    "filter_values": ask_values_beyond_threshold,
    "compute_derived_value_exact": ask_mean_value,
    "compute_derived_value_relative": ask_panel_with_higher_mean,
    "correlate_values": ask_if_correlated,
    "correlate_values_relative": ask_more_correlated_panel,
}
