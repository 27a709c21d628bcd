"""Whether a leader is ahead only because of the length of its captions."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from tellback.analysis.baselines import list_stage_baselines
from tellback.analysis.columns import Ranking
from tellback.results.observed import Observed
from tellback.results.task_run import TaskRun
from tellback.utils.stats.intervals import Difference

_NEARLY_EQUAL = 1.1  # the most by which one mean length may exceed the other


@dataclass(frozen=True)
class CutLead:
    """The leader's score minus a rival's, with the captions of both cut to one limit."""

    rival: str
    words: int
    difference: Difference
    is_equal: bool  # their captions are about equally long there
    holds: bool
    is_gone: bool  # it is not clear, and at most half of it is left


def cut_scores(run: TaskRun) -> dict[int, Observed]:
    return {
        baseline.word_limit: baseline.observed
        for baseline in list_stage_baselines(run)
        if baseline.word_limit and baseline.observed
    }


def mean_length(run: TaskRun, limit: float = np.inf) -> float:
    lengths = run.caption_lengths
    return float(np.minimum(lengths.values, limit).mean()) if lengths else 0.0


def _are_equally_long(a: TaskRun, b: TaskRun, limit: int) -> bool:
    """Either may gain: a longer caption covers more, and a shorter one invents less."""
    shorter, longer = sorted(mean_length(run, limit) for run in (a, b))
    return longer <= _NEARLY_EQUAL * shorter


def leads_when_cut(runs: Sequence[TaskRun], ranking: Ranking) -> Iterator[CutLead]:
    """For each rival that is clearly behind, at the highest limit that makes the lengths equal.
    Where none does, the lowest comes nearest."""
    by_name = {run.name: run for run in runs}
    for name in ranking.beaten if ranking.best else []:
        leader, rival = by_name[ranking.ranked[0]], by_name[name]
        ours, theirs = cut_scores(leader), cut_scores(rival)
        if not (limits := ours.keys() & theirs.keys()):
            continue
        equal = [limit for limit in limits if _are_equally_long(leader, rival, limit)]
        words = max(equal, default=min(limits))
        difference = ours[words].minus(theirs[words], ranking.tests)
        if difference.value is not None and (whole := ranking.leads[name].value):
            left = difference.value / whole
            holds = difference.is_clear and left > 0
            yield CutLead(name, words, difference, bool(equal), holds, not holds and left <= 0.5)
