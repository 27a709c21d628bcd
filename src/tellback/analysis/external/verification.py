"""Checks whether each figure (a score in a results file) is the mean of its per-item values.

Standard errors and paired tests need to recompute a score from its items. tellback never runs the
task's aggregation code, so it can do that only for means. Any other score is called untested.
"""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from more_itertools import first
from numpy.typing import NDArray

from tellback.analysis.external.files import ExternalResult, MetricKey, TaskLog
from tellback.analysis.external.samples import PLAIN_VALUE, MetricValues

_PERCENT = 100
_TOLERANCE = 1e-6  # relative; a tool may have added its values in single precision
_NAME_OF_A_SHARE = re.compile(
    r"(?:^|_)(?:acc|accuracy|f1|precision|recall|exact_match|anls)(?:_|$)", re.IGNORECASE
)


@dataclass(frozen=True)
class ResultValues:
    """A result with the per-item values of each of its logs."""

    result: ExternalResult
    values: Sequence[Mapping[MetricKey, MetricValues]]
    sizes: Sequence[int]  # the number of items in each log

    def count_items(self, key: MetricKey) -> int:
        """Returns how many items have any value for this metric."""
        return sum(values[key].count for values in self.values if key in values)

    def list_fields(self, key: MetricKey) -> list[str]:
        """Returns the numeric fields of a metric's values, with the usual ones first."""
        found = {name for values in self.values if key in values for name in values[key].fields}
        usual = [PLAIN_VALUE, self.result.logs[0].config.get("score_key", "score")]
        return [name for name in dict.fromkeys([*usual, *sorted(found)]) if name in found]

    def split_field(self, key: MetricKey, name: str) -> list[NDArray[np.float64]]:
        """Returns one field of a metric's values, as an array for each log."""
        return [
            values[key].fields[name]
            if key in values and name in values[key].fields
            else np.full(size, np.nan)
            for values, size in zip(self.values, self.sizes, strict=True)
        ]

    def join_field(self, key: MetricKey, name: str) -> NDArray[np.float64]:
        return np.concatenate(self.split_field(key, name))


@dataclass(frozen=True)
class VerifiedScore:
    """One checkpoint's score for one metric."""

    values: NDArray[np.float64] | None  # per item, with NaN where missing; None if unverified
    untested_value: float | None  # the tool's figure, if that is not the mean of `values`
    is_share: bool  # a proportion, which tables show as a percentage


class _Source(NamedTuple):
    """Where a figure comes from: the mean of this field, times `scale`."""

    field: str
    scale: int


def verify_scores(runs: Sequence[ResultValues]) -> list[dict[MetricKey, VerifiedScore]]:
    """Returns the scores of each of one task's runs."""
    scores: list[dict[MetricKey, VerifiedScore]] = [{} for _ in runs]
    for key in dict.fromkeys(key for run in runs for key in run.result.figures):
        reporting = [
            pair for pair in zip(runs, scores, strict=True) if key in pair[0].result.figures
        ]
        sources = _choose_sources(key, reporting)
        scale = _find_share_scale([run for run, _ in reporting], key) if None in sources else None
        for (run, of_run), source in zip(reporting, sources, strict=True):
            if source is None:
                of_run[key] = _build_untested_score(run, key, scale)
            else:
                values = run.join_field(key, source.field)
                is_share = _lies_between_0_and_1(values) and _may_be_share(run, key, source.scale)
                of_run[key] = VerifiedScore(values, None, is_share)
    return scores


def _may_be_share(run: ResultValues, key: MetricKey, scale: int) -> bool:
    """Returns False for an error or a loss, which is no proportion even if it lies between 0 and 1,
    unless its own tool reported it as a percentage."""
    return scale == _PERCENT or run.result.higher_is_better.get(key.metric) is not False


def _choose_sources(
    key: MetricKey, runs: Sequence[tuple[ResultValues, Mapping[MetricKey, VerifiedScore]]]
) -> list[_Source | None]:
    """Returns, for each run, the field whose mean is the reported figure, or None if there is none.

    `runs` pairs each run with the scores that have already been verified for it.
    """
    matching = [_list_matching_sources(run, key) for run, _ in runs]
    if all(_get_aggregation(run.result.logs[0], key) == "mean" for run, _ in runs):
        return [first(sources, None) for sources in matching]
    # A custom aggregation can equal the mean by chance: precision equals accuracy for a model that
    # always says yes. So accept it only if it matches in every run, and is not a copy of an earlier
    # metric that has a different aggregation.
    common = first((each for each in matching[0] if all(each in other for other in matching)), None)
    if common and all(_repeats_earlier_metric(*run, key, common) for run in runs):
        common = None
    return [common] * len(runs)


def _list_matching_sources(run: ResultValues, key: MetricKey) -> list[_Source]:
    """Returns the fields whose mean is the run's figure, as it stands or in percent."""
    figure, sources = run.result.figures[key], []
    for name in run.list_fields(key):
        values = run.join_field(key, name)
        if _is_mean(figure, values):
            sources.append(_Source(name, 1))
        if _lies_between_0_and_1(values) and _is_mean(figure / _PERCENT, values):
            sources.append(_Source(name, _PERCENT))
    return sources


def _is_mean(figure: float, values: NDArray[np.float64]) -> bool:
    known = values[~np.isnan(values)]
    if not len(known):
        return False
    return math.isclose(float(known.mean()), figure, rel_tol=_TOLERANCE, abs_tol=1e-12)


def _lies_between_0_and_1(values: NDArray[np.float64]) -> bool:
    return not ((values < 0) | (values > 1)).any()


def _get_aggregation(log: TaskLog, key: MetricKey) -> str:
    """Returns the logged name or text of the function that aggregates a metric. A task that names
    none, or lists its metric as a function, counts as using the mean."""
    for entry in log.config.get("metric_list") or ():
        if entry.get("metric") == key.metric:
            return str(entry.get("aggregation") or "mean")
    return "mean"


def _repeats_earlier_metric(
    run: ResultValues, earlier: Mapping[MetricKey, VerifiedScore], key: MetricKey, source: _Source
) -> bool:
    """Returns whether an earlier metric has the same values and figure, from another function."""
    log, values = run.result.logs[0], run.join_field(key, source.field)
    return any(
        score.values is not None
        and math.isclose(run.result.figures[other], run.result.figures[key])
        and _get_aggregation(log, other) not in ("mean", _get_aggregation(log, key))
        and np.array_equal(score.values, values, equal_nan=True)
        for other, score in earlier.items()
    )


def _find_share_scale(runs: Sequence[ResultValues], key: MetricKey) -> int | None:
    """Returns 1 if the figures are proportions, 100 if they are percentages, and None if unclear.

    It compares the figures with the per-item values. If there are none, it uses the metric's name.
    """
    figures = [run.result.figures[key] for run in runs]
    if min(figures) < 0 or max(figures) > _PERCENT:
        return None
    scale = _PERCENT if max(figures) > 1 else 1
    if not _may_be_share(runs[0], key, scale):
        return None
    if not all(run.list_fields(key) for run in runs):
        return scale if _NAME_OF_A_SHARE.search(key.metric) else None
    values = np.concatenate([run.join_field(key, run.list_fields(key)[0]) for run in runs])
    if not _lies_between_0_and_1(values):
        return None
    share, mean = max(figures) / scale, float(np.nanmean(values))
    if scale == 1:  # a figure of 0.8 beside a mean of 0.008 is a percentage after all
        return scale if share <= 10 * mean else None
    return scale if mean / 2 <= float(np.mean(figures)) / scale <= 2 * mean else None


def _build_untested_score(run: ResultValues, key: MetricKey, scale: int | None) -> VerifiedScore:
    """Returns the tool's figure, as a share if `scale` is given. A group keeps its per-item values
    if each of its tasks' figures is their mean, so that those tasks can still be tested."""
    values = None
    if run.result.is_group and (fields := run.list_fields(key)):
        pairs = zip(run.result.logs, run.split_field(key, fields[0]), strict=True)
        if all(_is_mean(log.figures[key], part) for log, part in pairs if key in log.figures):
            values = run.join_field(key, fields[0])
    return VerifiedScore(values, run.result.figures[key] / (scale or 1), scale is not None)
