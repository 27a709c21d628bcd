"""Questions on how many scattered marks have each colour or shape."""

import math
import random
from collections.abc import Callable, Mapping
from typing import Any

from tellback.tasks.encqa.charts.design import SIDES, Design, Puzzle

# From Okabe and Ito's palette, which people with colour blindness can tell apart.
COLORS = {"blue": "#0072B2", "orange": "#E69F00", "pink": "#CC79A7", "black": "#000000"}
SHAPES = {"circle": "circle", "square": "square", "triangle": "triangle-up", "cross": "cross"}


def grid_side(design: Design) -> int:
    """Each mark has a cell of this grid to itself, so none can overlap."""
    return math.ceil(math.sqrt(len(COLORS) * (design.difficulty.marks + _gap(design) + 2) * 1.2))


def _kinds(design: Design) -> list[str]:
    return list(SHAPES if design.encoding == "shape" else COLORS)


def _noun(design: Design) -> str:
    return "shape" if design.encoding == "shape" else "color"


def _gap(design: Design) -> int:
    return max(1, round(2 * design.difficulty.marks * design.difficulty.min_difference))


def _scatter(
    design: Design, rng: random.Random, counts: Mapping[str, int], **shared: str
) -> list[dict[str, Any]]:
    side, kinds = grid_side(design), [kind for kind, count in counts.items() for _ in range(count)]

    def place(line: int) -> float:
        return round((line + 0.5 + rng.uniform(-0.12, 0.12)) / side, 4)

    return [
        shared | {"kind": kind, "x": place(cell % side), "y": place(cell // side)}
        for kind, cell in zip(kinds, rng.sample(range(side * side), len(kinds)), strict=True)
    ]


def _any_counts(design: Design, rng: random.Random) -> dict[str, int]:
    return {kind: rng.randint(1, design.difficulty.marks) for kind in _kinds(design)}


def retrieve_value(design: Design, rng: random.Random) -> Puzzle:
    kind = rng.choice(_kinds(design))
    count = design.balanced("answer", range(1, design.difficulty.marks + 3))
    rows = _scatter(design, rng, _any_counts(design, rng) | {kind: count})
    described = f"{kind}-shaped" if design.encoding == "shape" else kind
    return Puzzle(f"How many marks are {described}?", count, None, rows)


def find_extrema(design: Design, rng: random.Random) -> Puzzle:
    kind = design.balanced("answer", _kinds(design))
    extremum = design.balanced("extremum", ("maximum", "minimum"))
    counts = {other: count for other, count in _any_counts(design, rng).items() if other != kind}
    counts[kind] = max(counts.values()) + _gap(design)
    if extremum == "minimum":
        counts = {other: counts[kind] + 1 - count for other, count in counts.items()}
    question = (
        f"Which {_noun(design)} appears {'most' if extremum == 'maximum' else 'least'} often?"
    )
    return Puzzle(
        question, kind, _kinds(design), _scatter(design, rng, counts), {"extremum": extremum}
    )


def find_anomaly(design: Design, rng: random.Random) -> Puzzle:
    kind = design.balanced("answer", _kinds(design))
    outlier = design.balanced("outlier", ("small", "large"))
    few = rng.randint(1, design.difficulty.marks - 2)
    many = few + _gap(design) + 2
    usual, odd = (many, few) if outlier == "small" else (few, many)
    rows = _scatter(design, rng, dict.fromkeys(_kinds(design), usual) | {kind: odd})
    question = (
        f"One {_noun(design)} differs from all the others in how often it appears. Which one?"
    )
    return Puzzle(question, kind, _kinds(design), rows, {"outlier_type": outlier})


def filter_values(design: Design, rng: random.Random) -> Puzzle:
    kinds, gap = _kinds(design), _gap(design)
    chosen = sorted(rng.sample(kinds, design.balanced("count", range(1, len(kinds)))))
    threshold = rng.randint(2, design.difficulty.marks - 1)
    counts = {
        kind: threshold + gap + rng.randint(0, 1)
        if kind in chosen
        else rng.randint(1, max(1, threshold - gap))
        for kind in kinds
    }
    question = f"Which {_noun(design)}s appear more than {threshold} times?"
    return Puzzle(question, chosen, kinds, _scatter(design, rng, counts), {"threshold": threshold})


def compute_derived_value_exact(design: Design, rng: random.Random) -> Puzzle:
    counts = dict(rng.sample(list(_any_counts(design, rng).items()), rng.randint(2, 4)))
    question = f"What is the mean number of marks per {_noun(design)} shown?"
    mean = round(sum(counts.values()) / len(counts), 2)
    return Puzzle(question, mean, None, _scatter(design, rng, counts))


def compute_derived_value_relative(design: Design, rng: random.Random) -> Puzzle:
    side, lower, rows = (
        design.balanced("answer", SIDES),
        rng.randint(2, design.difficulty.marks - 1),
        [],
    )
    for panel in SIDES:
        # The panels differ in their number of kinds, so the total does not give the answer.
        kinds = rng.sample(_kinds(design), rng.randint(2, 4))
        counts = dict.fromkeys(kinds, lower + _gap(design) * (panel == side))
        counts[kinds[0]] += 1
        counts[kinds[1]] -= 1
        rows += _scatter(design, rng, counts, panel=panel)
    question = f"Which panel has the higher mean number of marks per {_noun(design)} shown?"
    return Puzzle(question, side, SIDES, rows)


PUZZLES: dict[str, Callable[[Design, random.Random], Puzzle]] = {
    puzzle.__name__: puzzle
    for puzzle in (
        *(retrieve_value, find_extrema, find_anomaly, filter_values),
        *(compute_derived_value_exact, compute_derived_value_relative),
    )
}
