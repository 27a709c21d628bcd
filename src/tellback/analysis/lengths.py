"""Tests whether a lead survives when both models' captions are truncated to the same length."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from tellback.analysis.ranking import Ranking
from tellback.results.observed import Observed
from tellback.tasks.benchmark import TaskRun
from tellback.utils.stats.intervals import Difference

_NEARLY_EQUAL = 1.1  # the largest ratio of two mean lengths that count as equal


@dataclass(frozen=True)
class TruncatedLead:
    """The leader's score minus a rival's, with the captions of both truncated to one limit."""

    rival: str
    word_limit: int
    difference: Difference
    is_equal_length: bool
    is_significant: bool  # and still in the leader's favour
    is_gone: bool  # not significant, and at most half of the full lead


def get_truncated_scores(run: TaskRun) -> dict[int, Observed]:
    """Returns a run's per-item scores for each word limit of the option `word_limits`."""
    return {
        baseline.word_limit: baseline.observed
        for baseline in run.controls
        if baseline.word_limit and baseline.observed
    }


def compute_mean_length(run: TaskRun, limit: float = np.inf) -> float:
    """Returns the mean number of words in a run's captions, each truncated to `limit`."""
    lengths = run.caption_lengths
    return float(np.minimum(lengths.values, limit).mean()) if lengths else 0.0


def _are_equally_long(a: TaskRun, b: TaskRun, limit: int) -> bool:
    """Returns whether two runs' captions have about the same mean length under this limit."""
    shorter, longer = sorted(compute_mean_length(run, limit) for run in (a, b))
    return longer <= _NEARLY_EQUAL * shorter


def compute_truncated_leads(runs: Sequence[TaskRun], ranking: Ranking) -> Iterator[TruncatedLead]:
    """Yields the lead over each beaten rival, at the highest word limit that equalises their
    captions' lengths, or else at the lowest limit."""
    by_name = {run.name: run for run in runs}
    for name in ranking.beaten if ranking.best else []:
        leader, rival = by_name[ranking.ranked[0]], by_name[name]
        leader_scores, rival_scores = get_truncated_scores(leader), get_truncated_scores(rival)
        if not (limits := leader_scores.keys() & rival_scores.keys()):
            continue
        equal = [limit for limit in limits if _are_equally_long(leader, rival, limit)]
        words = max(equal, default=min(limits))
        difference = leader_scores[words].compute_difference(rival_scores[words], ranking.tests)
        if difference.value is not None and (full_lead := ranking.leads[name].value):
            remaining = difference.value / full_lead
            holds = difference.is_significant and remaining > 0
            yield TruncatedLead(
                name, words, difference, bool(equal), holds, not holds and remaining <= 0.5
            )
