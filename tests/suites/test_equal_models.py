"""Equal models are seldom called different, and a real difference is found.

These few trials catch a gross fault. perf/false_positives.py runs enough to measure each rate.
"""

import pytest
from scipy.stats import binom

from support.trials import OTHER_VERDICTS, compare_checkpoints
from support.world import TASKS, World


def is_within(level, verdicts):
    """Whether a verdict with this true rate is given so often at least once in a hundred times."""
    return binom.sf(sum(verdicts) - 1, len(verdicts), level) >= 0.01


@pytest.mark.parametrize("task", TASKS)
def test_equal_checkpoints(task, tmp_path):
    false, true = compare_checkpoints(World(task, tmp_path, 40), count=8)
    assert len(false["better in compare"]) == 28
    for kind, verdicts in false.items():
        assert is_within(0.05, verdicts), (kind, verdicts)
        assert 2 * sum(true[kind]) >= len(true[kind]), (kind, true[kind])


@pytest.mark.parametrize("kind", OTHER_VERDICTS)
def test_other_verdicts(kind, tmp_path):
    run_trial, level = OTHER_VERDICTS[kind]
    assert is_within(level, [run_trial(tmp_path, seed, False) for seed in range(12)])
    assert sum(run_trial(tmp_path, seed, True) for seed in range(3)) >= 2
