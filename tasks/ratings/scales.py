"""Refuses raters who used different scales, since the mean of their ratings would be
meaningless."""

from collections.abc import Mapping, Sequence

import numpy as np
from more_itertools import map_reduce

from tellback.tasks.ratings.options import RatingsOptions
from tellback.tasks.ratings.tables import RatingsTable, read_rating_cell
from tellback.utils.errors import InputError
from tellback.utils.records import Row

# With at least so many ratings, a rater whose highest is so many times below another rater's is
# taken to use another scale. A harsh rater could explain a small ratio on a few items.
_EVIDENCE = [(5, 4), (10, 2)]
_EVIDENCE_AGAINST_THE_OPTION = [(5, 8)]  # where the user has said that there is one scale
_RATER_COLUMNS = ("rater", "rater_id", "annotator", "annotator_id", "worker", "worker_id")
_MIN_SHARE_ABOVE = 0.25  # so that one mistyped rating is not taken for a scale


def check_rater_scales(table: RatingsTable, options: RatingsOptions) -> None:
    """Raises if the human raters seem to have used different rating scales."""
    if options.raters:
        by_column = {column: _read_column_numbers(table.rows, column) for column in options.raters}
        _check_same_scale(by_column, table, options)
    elif rater := table.columns.find(*_RATER_COLUMNS):
        by_rater = map_reduce(table.rows, lambda row: row.label(rater, ""))
        for column in options.rating_columns:
            ratings = {name: _read_column_numbers(rows, column) for name, rows in by_rater.items()}
            _check_same_scale(ratings, table, options)


def _read_column_numbers(rows: Sequence[Row], column: str) -> list[float]:
    numbers = (read_rating_cell(row, column, None, "scale") for row in rows)
    return [number for number in numbers if number is not None]


def _check_same_scale(
    ratings: Mapping[str, Sequence[float]], table: RatingsTable, options: RatingsOptions
) -> None:
    """Raises if one rater's highest rating is far below another rater's usual ratings."""
    # A rater who always gives the same rating shows no scale.
    maxima = {name: max(map(abs, ratings[name])) for name in ratings if len(set(ratings[name])) > 1}
    if not maxima:
        return
    widest = max(maxima, key=lambda name: np.quantile(np.abs(ratings[name]), 1 - _MIN_SHARE_ABOVE))
    evidence = _EVIDENCE_AGAINST_THE_OPTION if options.scale else _EVIDENCE
    for name, maximum in maxima.items():
        count, ratio = len(ratings[name]), maxima[widest] / maximum
        if not any(count >= min_count and ratio >= min_ratio for min_count, min_ratio in evidence):
            continue
        above = sum(abs(rating) > maximum for rating in ratings[widest])
        if above >= _MIN_SHARE_ABOVE * len(ratings[widest]):
            first, second = (
                f"{rater} rates from {min(ratings[rater]):g} to {max(ratings[rater]):g}"
                for rater in (widest, name)
            )
            remedy = "" if options.scale else " If they do share one, name it with --option scale."
            raise InputError(
                f"{table.path}: the raters seem to use different scales, since {first}, and "
                f"{second}. Put all the ratings on one scale, or leave one rater out.{remedy}"
            )
