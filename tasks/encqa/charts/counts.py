"""Generates questions on how many scattered marks have each colour or shape."""

import math
import random
from collections.abc import Mapping
from typing import Any

from tellback.tasks.encqa.charts.design import SIDES, Design, Puzzle

# From Okabe and Ito's palette, which people with colour blindness can tell apart.
COLORS = {"blue": "#0072B2", "orange": "#E69F00", "pink": "#CC79A7", "black": "#000000"}
SHAPES = {"circle": "circle", "square": "square", "triangle": "triangle-up", "cross": "cross"}


def compute_grid_side(design: Design) -> int:
    """Returns the side of a grid in which each mark has its own cell, so that none overlap."""
    most_per_kind = design.difficulty.marks + _compute_gap(design) + 2
    return math.ceil(math.sqrt(len(COLORS) * most_per_kind * 1.2))


def _list_kinds(design: Design) -> list[str]:
    """Returns the shapes or the colours that the design's marks may have."""
    return list(SHAPES if design.encoding == "shape" else COLORS)


def _name_channel(design: Design) -> str:
    """Returns "shape" or "color", whichever tells the design's marks apart."""
    return "shape" if design.encoding == "shape" else "color"


def _compute_gap(design: Design) -> int:
    """Returns the least difference between two counts that a question compares."""
    return max(1, round(2 * design.difficulty.marks * design.difficulty.min_difference))


def _scatter_marks(
    design: Design, rng: random.Random, counts: Mapping[str, int], **shared: str
) -> list[dict[str, Any]]:
    """Returns a row for each mark, at a random cell of the grid."""
    side = compute_grid_side(design)
    kinds = [kind for kind, count in counts.items() for _ in range(count)]

    def jitter(line: int) -> float:
        """Returns a coordinate from 0 to 1, randomly off the middle of a grid row or column."""
        return round((line + 0.5 + rng.uniform(-0.12, 0.12)) / side, 4)

    return [
        shared | {"kind": kind, "x": jitter(cell % side), "y": jitter(cell // side)}
        for kind, cell in zip(kinds, rng.sample(range(side * side), len(kinds)), strict=True)
    ]


def _draw_counts(design: Design, rng: random.Random) -> dict[str, int]:
    """Returns a random number of marks for each shape or colour."""
    return {kind: rng.randint(1, design.difficulty.marks) for kind in _list_kinds(design)}


def ask_count(design: Design, rng: random.Random) -> Puzzle:
    """Generates a chart and the question of how many marks have one shape or colour."""
    kind = rng.choice(_list_kinds(design))
    count = design.pick_balanced("answer", range(1, design.difficulty.marks + 3))
    rows = _scatter_marks(design, rng, _draw_counts(design, rng) | {kind: count})
    adjective = f"{kind}-shaped" if design.encoding == "shape" else kind
    return Puzzle(f"How many marks are {adjective}?", count, None, rows)


def ask_extreme_count(design: Design, rng: random.Random) -> Puzzle:
    """Generates a chart and the question of which shape or colour is most or least frequent."""
    kind = design.pick_balanced("answer", _list_kinds(design))
    extremum = design.pick_balanced("extremum", ("maximum", "minimum"))
    counts = {other: count for other, count in _draw_counts(design, rng).items() if other != kind}
    counts[kind] = max(counts.values()) + _compute_gap(design)
    if extremum == "minimum":
        counts = {other: counts[kind] + 1 - count for other, count in counts.items()}
    rank = "most" if extremum == "maximum" else "least"
    question = f"Which {_name_channel(design)} appears {rank} often?"
    rows = _scatter_marks(design, rng, counts)
    return Puzzle(question, kind, _list_kinds(design), rows, {"extremum": extremum})


def ask_outlier_count(design: Design, rng: random.Random) -> Puzzle:
    """Generates a chart and the question of which shape or colour has an unusual count."""
    kind = design.pick_balanced("answer", _list_kinds(design))
    outlier = design.pick_balanced("outlier", ("small", "large"))
    few = rng.randint(1, design.difficulty.marks - 2)
    many = few + _compute_gap(design) + 2
    usual, odd = (many, few) if outlier == "small" else (few, many)
    rows = _scatter_marks(design, rng, dict.fromkeys(_list_kinds(design), usual) | {kind: odd})
    channel = _name_channel(design)
    question = f"One {channel} differs from all the others in how often it appears. Which one?"
    return Puzzle(question, kind, _list_kinds(design), rows, {"outlier_type": outlier})


def ask_counts_above_threshold(design: Design, rng: random.Random) -> Puzzle:
    """Generates a chart and the question of which shapes or colours appear more than N times."""
    kinds, gap = _list_kinds(design), _compute_gap(design)
    chosen = sorted(rng.sample(kinds, design.pick_balanced("count", range(1, len(kinds)))))
    threshold = rng.randint(2, design.difficulty.marks - 1)
    counts = {
        kind: threshold + gap + rng.randint(0, 1)
        if kind in chosen
        else rng.randint(1, max(1, threshold - gap))
        for kind in kinds
    }
    question = f"Which {_name_channel(design)}s appear more than {threshold} times?"
    rows = _scatter_marks(design, rng, counts)
    return Puzzle(question, chosen, kinds, rows, {"threshold": threshold})


def ask_mean_count(design: Design, rng: random.Random) -> Puzzle:
    """Generates a chart and the question of the mean number of marks per shape or colour."""
    counts = dict(rng.sample(list(_draw_counts(design, rng).items()), rng.randint(2, 4)))
    question = f"What is the mean number of marks per {_name_channel(design)} shown?"
    mean = round(sum(counts.values()) / len(counts), 2)
    return Puzzle(question, mean, None, _scatter_marks(design, rng, counts))


def ask_panel_with_higher_mean(design: Design, rng: random.Random) -> Puzzle:
    """Generates two panels and the question of which has more marks per shape or colour."""
    side = design.pick_balanced("answer", SIDES)
    lower, rows = rng.randint(2, design.difficulty.marks - 1), []
    for panel in SIDES:
        # The panels differ in their number of kinds, so the total does not give the answer.
        kinds = rng.sample(_list_kinds(design), rng.randint(2, 4))
        counts = dict.fromkeys(kinds, lower + _compute_gap(design) if panel == side else lower)
        counts[kinds[0]] += 1
        counts[kinds[1]] -= 1
        rows += _scatter_marks(design, rng, counts, panel=panel)
    question = f"Which panel has the higher mean number of marks per {_name_channel(design)} shown?"
    return Puzzle(question, side, SIDES, rows)


PUZZLES = {
    "retrieve_value": ask_count,
    "find_extrema": ask_extreme_count,
    "find_anomaly": ask_outlier_count,
    "filter_values": ask_counts_above_threshold,
    "compute_derived_value_exact": ask_mean_count,
    "compute_derived_value_relative": ask_panel_with_higher_mean,
}
