import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats as scipy_stats

from tellback.utils import stats
from tellback.utils.stats import intervals
from tellback.utils.stats.intervals import sign_flip_p

TRIALS = 1000


def paired(gains, clusters=None, **more):
    pairs = [(0, gain) for gain in gains]
    return intervals.compute_paired_difference(
        stats.MEAN, pairs, clusters or range(len(gains)), **more
    )


def covers(result, truth):
    return result.ci95[0] <= truth <= result.ci95[1]


def clustered_trial(rng, sizes, true_difference):
    """Most variance, also of the difference, is between the clusters."""
    clusters = np.repeat(np.arange(len(sizes)), sizes)
    base = rng.choice([0.25, 0.65], size=len(sizes))[clusters]
    effect = true_difference + rng.choice([-0.2, 0.2], size=len(sizes))[clusters]
    a, b = ((rng.random(len(clusters)) < p).astype(int).tolist() for p in (base, base + effect))
    names = clusters.tolist()
    return (
        intervals.estimate_with_interval(stats.MEAN, a, names, (0, 1)),
        intervals.compute_paired_difference(stats.MEAN, list(zip(a, b, strict=True)), names, 1),
    )


def rates(rng, sizes):
    real, null = ([clustered_trial(rng, sizes(), gap) for _ in range(TRIALS)] for gap in (0.1, 0))
    scores = np.mean([covers(score, 0.45) for score, _ in real + null])
    differences = np.mean([covers(gap, 0.1) for _, gap in real])
    false_positives = np.mean([gap.is_significant for _, gap in null])
    print(f"scores {scores:.3f}, differences {differences:.3f}, false {false_positives:.3f}")
    return scores, differences, false_positives, [gap for _, gap in null]


def test_intervals_cover_and_tests_keep_their_level_with_strong_clustering():
    rng = np.random.default_rng(0)

    def sizes():
        return rng.integers(5, 81, size=40)

    scores, differences, false_positives, null = rates(rng, sizes)
    assert 0.93 <= scores <= 0.97
    assert 0.93 <= differences <= 0.97
    assert false_positives <= 0.07
    detectable = np.median([gap.detectable_difference for gap in null])
    power = np.mean(
        [clustered_trial(rng, sizes(), detectable)[1].is_significant for _ in range(300)]
    )
    assert power == pytest.approx(0.8, abs=0.08)


@pytest.mark.parametrize("large", [[400], [200] * 3, [60] * 8], ids=len)
def test_they_hold_when_a_few_clusters_have_most_items(large):
    sizes = large + [4] * (40 - len(large))
    scores, differences, false_positives, _ = rates(np.random.default_rng(0), lambda: sizes)
    assert min(scores, differences) >= 0.93
    assert false_positives <= 0.07


@pytest.mark.parametrize(("wins", "losses"), [(0.02, 0.02), (0.05, 0.05), (0.04, 0), (0.1, 0.02)])
def test_they_hold_when_few_of_fifty_clusters_differ(wins, losses):
    rng, chances = np.random.default_rng(0), [wins, losses, 1 - wins - losses]
    gaps = [
        paired(rng.choice([1, -1, 0], 50, p=chances).tolist(), metric_range=1)
        for _ in range(TRIALS)
    ]
    coverage = np.mean([covers(gap, wins - losses) for gap in gaps])
    clear = np.mean([gap.is_significant for gap in gaps])
    print(f"coverage {coverage:.3f}, clear {clear:.3f}")
    assert coverage >= 0.93
    assert wins != losses or clear <= 0.05


@pytest.mark.parametrize(("wins", "losses"), [(4, 0), (1, 0), (6, 0), (7, 1), (3, 9)])
def test_wins_and_losses_get_the_sign_test(wins, losses):
    gap = paired([1] * wins + [-1] * losses + [0] * (50 - wins - losses), metric_range=1)
    assert gap.p == pytest.approx(scipy_stats.binomtest(wins, wins + losses).pvalue)


def test_many_equal_clusters_get_students_interval():
    gains = np.random.default_rng(0).normal(0.5, 1, 60).tolist()
    expected = scipy_stats.ttest_1samp(gains, 0)
    assert paired(gains).ci95 == pytest.approx(list(expected.confidence_interval()))
    assert paired(gains, tests=3).ci95 == pytest.approx(
        list(expected.confidence_interval(1 - 0.05 / 3))
    )


@given(st.lists(st.integers(-9, 9).filter(bool), min_size=1, max_size=9))
def test_sign_flips_equal_a_count_of_every_case(values):
    sums = [abs(sum(case)) for case in itertools.product(*([x, -x] for x in values))]
    least = min(map(abs, values))
    if all(x % least == 0 for x in values):  # otherwise rounding may split equal sums
        assert sign_flip_p(values) == pytest.approx(np.mean(np.array(sums) >= abs(sum(values))))
    assert np.mean(np.array(sums) > abs(sum(values))) <= sign_flip_p(values) + 1e-12


@given(
    st.lists(
        st.tuples(st.sampled_from([-1, -0.3, 0, 0, 0.7, 1, 1, 1]), st.integers(0, 25)), min_size=2
    ),
    st.integers(1, 10),
)
def test_an_interval_never_contradicts_its_p_value_or_the_range(items, tests):
    gap = paired(*zip(*items, strict=True), metric_range=1, tests=tests)
    if gap.clusters > 1:
        assert (gap.p < 0.05) == (not covers(gap, 0))
        assert -1 <= gap.ci95[0] <= gap.value <= gap.ci95[1] <= 1
        assert (gap.detectable_difference or 0) <= 1


def test_clusters_that_all_agree_still_leave_doubt():
    none_right = intervals.estimate_with_interval(stats.MEAN, [0] * 10, list("abcdefghij"), (0, 1))
    exact = scipy_stats.binomtest(0, 10).proportion_ci()
    assert none_right.ci95 == pytest.approx([exact.low, exact.high])


def test_one_miss_leaves_no_less_doubt_than_none():
    names = list(map(str, range(50)))
    one, none = (
        intervals.estimate_with_interval(stats.MEAN, [1] * 49 + [x], names, (0, 1)) for x in (0, 1)
    )
    assert one.ci95[0] <= none.ci95[0]


def test_a_small_error_on_a_wide_scale_gets_students_interval():
    errors = np.random.default_rng(0).uniform(0.05, 0.1, 8).tolist()
    expected = scipy_stats.ttest_1samp(errors, 0).confidence_interval()
    assert intervals.estimate_with_interval(
        stats.MEAN, errors, range(8), (0, 1.1)
    ).ci95 == pytest.approx(list(expected))


@pytest.mark.parametrize("noise", [0.25, 0.8, 2])
def test_a_correlations_interval_covers_with_eight_clusters(noise):
    rng, photos = np.random.default_rng(0), np.repeat(np.arange(8), 5).tolist()
    truth = 6 / np.pi * np.arcsin(1 / np.sqrt(1 + noise**2) / 2)  # of two normal variables

    def trial():
        human, error = 0.6 * rng.normal(size=(2, 8, 1)) + 0.8 * rng.normal(size=(2, 8, 5))
        pairs = list(zip((human + noise * error).ravel(), human.ravel(), strict=True))
        return intervals.estimate_with_interval(stats.SPEARMAN, pairs, photos, (-1, 1))

    coverage = np.mean([covers(trial(), truth) for _ in range(TRIALS)])
    print(f"Spearman {truth:.2f}: coverage {coverage:.3f}")
    assert 0.93 <= coverage <= 0.98
