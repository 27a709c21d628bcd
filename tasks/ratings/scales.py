"""Refuse raters who used different scales, since the mean of their ratings says nothing."""

from collections.abc import Mapping, Sequence

import numpy as np
from more_itertools import map_reduce

from tellback.tasks.ratings.options import RatingsOptions
from tellback.tasks.ratings.tables import RatingsTable, number_in
from tellback.utils.errors import InputError
from tellback.utils.records import Row

# With at least so many ratings, a rater whose highest is so many times below another rater's is
# taken to use another scale. A harsh rater could explain a small ratio on a few items.
_EVIDENCE = [(5, 4), (10, 2)]
_EVIDENCE_AGAINST_THE_OPTION = [(5, 8)]  # where the user has said that there is one scale
_RATER_COLUMNS = ("rater", "rater_id", "annotator", "annotator_id", "worker", "worker_id")
_LEAST_SHARE_ABOVE = 0.25  # so that one mistyped rating is not taken for a scale


def check_rater_scales(table: RatingsTable, options: RatingsOptions) -> None:
    if options.raters:
        by_column = {column: _read_ratings(table.rows, column) for column in options.raters}
        _compare_raters(by_column, table, options)
    elif rater := table.columns.find(*_RATER_COLUMNS):
        by_rater = map_reduce(table.rows, lambda row: row.label(rater, ""))
        for column in options.rating_columns:
            ratings = {name: _read_ratings(rows, column) for name, rows in by_rater.items()}
            _compare_raters(ratings, table, options)


def _read_ratings(rows: Sequence[Row], column: str) -> list[float]:
    numbers = (number_in(row, column, None, "scale") for row in rows)
    return [number for number in numbers if number is not None]


def _compare_raters(
    ratings: Mapping[str, Sequence[float]], table: RatingsTable, options: RatingsOptions
) -> None:
    # A rater who always gives the same rating shows no scale.
    tops = {name: max(map(abs, own)) for name, own in ratings.items() if len(set(own)) > 1}
    if not tops:
        return
    widest = max(tops, key=lambda name: np.quantile(np.abs(ratings[name]), 1 - _LEAST_SHARE_ABOVE))
    evidence = _EVIDENCE_AGAINST_THE_OPTION if options.scale else _EVIDENCE
    for name, top in tops.items():
        count, ratio = len(ratings[name]), tops[widest] / top
        if not any(count >= least and ratio >= times for least, times in evidence):
            continue
        above = sum(abs(rating) > top for rating in ratings[widest])
        if above >= _LEAST_SHARE_ABOVE * len(ratings[widest]):
            first, second = (
                f"{rater} rates from {min(ratings[rater]):g} to {max(ratings[rater]):g}"
                for rater in (widest, name)
            )
            remedy = "" if options.scale else " If they do share one, name it with --option scale."
            raise InputError(
                f"{table.path}: the raters seem to use different scales, since {first}, and "
                f"{second}. Put all the ratings on one scale, or leave one rater out.{remedy}"
            )
