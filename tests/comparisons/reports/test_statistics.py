import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from scipy import stats

from fedweave.comparisons.reports.luck import variance_of
from fedweave.comparisons.reports.statistics import (
    Estimate,
    difference_with_luck,
    estimate,
    holm,
    p_value,
    paired_difference,
    worst_tenth,
)
from fedweave.core.intervals import wilson_interval

accuracies = st.integers(0, 1000).map(lambda correct: correct / 1000)


def bounds(found):
    return pytest.approx((found.mean - found.margin, found.mean + found.margin), abs=1e-9)


@given(st.lists(accuracies, min_size=2, max_size=30))
def test_the_interval_is_scipys(values):
    assume(len(set(values)) > 1)
    assert tuple(stats.ttest_1samp(values, 0).confidence_interval()) == bounds(estimate(values))


@given(st.lists(st.tuples(accuracies, accuracies), min_size=2, max_size=30))
def test_the_paired_difference_is_scipys_over_the_seeds_in_common(pairs):
    assume(len({round(a - b, 6) for a, b in pairs}) > 1)
    ours, theirs = zip(*pairs, strict=True)
    backwards = dict(reversed(list(enumerate(theirs))))
    found = paired_difference(dict(enumerate(ours)) | {98: 0.0}, backwards | {99: 1.0})
    expected = stats.ttest_rel(ours, theirs)
    assert tuple(expected.confidence_interval()) == bounds(found)
    assert found.excludes_zero == (expected.pvalue < 0.05)


def test_one_value_has_no_interval_and_none_has_no_mean():
    assert (estimate([0.4]), estimate([])) == (Estimate(0.4, None), None)


@pytest.mark.parametrize(("count", "expected"), [(3, 0), (10, 0), (11, 0.5), (30, 1)])
def test_the_worst_tenth(count, expected):
    assert worst_tenth(range(count)[::-1]) == expected


@given(st.lists(accuracies, min_size=2, max_size=30))
def test_the_p_value_is_scipys(values):
    assume(len(set(values)) > 1)
    centred = [value - 0.5 for value in values]
    assert p_value(centred) == pytest.approx(stats.ttest_1samp(centred, 0).pvalue)


def test_holm_scales_each_p_by_the_number_of_those_not_below_it_and_keeps_their_order():
    assert holm([0.04, 0.005, 0.6, 0.03, 0.7]) == pytest.approx([0.12, 0.025, 1, 0.12, 1])
    assert holm([]) == []


@given(st.integers(0, 200), st.integers(0, 200))
def test_wilsons_interval_is_scipys(right, wrong):
    assume(images := right + wrong)
    expected = stats.binomtest(right, images).proportion_ci(method="wilson")
    assert wilson_interval(right / images, images) == pytest.approx(tuple(expected), abs=1e-9)


@pytest.mark.parametrize(("images", "noise"), [(20, 0.0), (100, 0.03), (5000, 0.03)])
def test_the_interval_of_a_gain_holds_the_truth_95_times_in_100(images, noise):
    random, held = np.random.default_rng(0), 0
    for _ in range(1000):
        luck = random.binomial(images, [0.7, 0.6]) / images  # the same for every seed
        ours, theirs = (dict(enumerate(random.normal(share, noise, 3))) for share in luck)
        gain = difference_with_luck(ours, theirs, variance_of("accuracy", images))
        held += abs(gain.mean - 0.1) <= gain.margin
    assert 920 <= held <= 980
