import statistics

import pytest

from tellback.utils import stats


def test_singleton_clusters_give_the_textbook_error():
    values = [1, 0, 1, 1, 0.3]
    expected = statistics.stdev(values) / 5**0.5
    assert stats.mean_stderr(values, "abcde") == pytest.approx(expected)
    assert stats.pooled_stderr(values, "abcde") == pytest.approx(expected)
    assert stats.jackknife_stderr(stats.mean, values, "abcde") == pytest.approx(expected)


def test_copies_within_a_cluster_add_no_certainty():
    assert stats.mean_stderr([1] * 50 + [0] * 50, "a" * 50 + "b" * 50) == pytest.approx(0.5)


def test_macro_mean_weighs_strata_equally():
    pairs = [(1, "x"), (0, "x"), (1, "y"), (1, "y"), (1, "y"), (0, "y")]
    assert stats.macro_mean(pairs) == 0.625
    # The strata's errors are 0.5 and 0.25.
    assert stats.macro_stderr(pairs, "abcdef") == pytest.approx((0.5**2 + 0.25**2) ** 0.5 / 2)


def test_spearman_averages_tied_ranks():
    # Ranks (1, 2.5, 2.5, 4) against (1, 2, 3, 4): 4.5 / sqrt(4.5 × 5).
    assert stats.spearman([(1, 1), (2, 2), (2, 3), (9, 4)]) == pytest.approx(0.9**0.5)


def test_undefined_values_are_none():
    assert stats.mean([]) is None
    assert stats.mean_stderr([1, 0], "aa") is None
    assert stats.macro_stderr([(1, "x"), (0, "y")], "ab") is None
    assert stats.spearman([(1, 1), (1, 2)]) is None
