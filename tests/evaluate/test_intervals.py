from itertools import combinations
from statistics import fmean

import numpy as np
import pytest

from drgrpo.evaluate.intervals import paired, pass_at, student, wilson


def test_wilson_and_student_give_the_textbook_values():
    assert wilson(3, 7) == pytest.approx((0.1582, 0.7495), abs=1e-4)
    assert (wilson(0, 10)[0], wilson(10, 10)[1]) == (0, 1)
    assert student([1, 2, 3, 4]) == pytest.approx((0.4457, 4.5543), abs=1e-4)


@pytest.mark.parametrize(
    ("gain", "loss", "total"), [(0.10, 0.04, 1319), (0.2, 0.2, 256), (0.15, 0.05, 64)]
)
def test_the_paired_interval_covers_the_true_gain_95_times_in_100(gain, loss, total):
    draws = np.random.default_rng(0).multinomial(total, [gain, loss, 1 - gain - loss], 4000)
    intervals = [paired(gained, lost, total) for gained, lost, _ in draws]
    assert 0.935 < fmean(low <= gain - loss <= high for low, high in intervals) < 0.97


def test_the_paired_interval_has_width_when_nothing_changed_and_stays_in_range():
    low, high = paired(0, 0, 100)
    assert -low == high > 0
    assert paired(5, 0, 5)[1] == 1


@pytest.mark.parametrize("right", range(6))
def test_pass_at_k_is_the_share_of_subsets_with_a_right_sample(right):
    samples = [True] * right + [False] * (5 - right)
    for k in range(1, 6):
        assert pass_at(k, right, 5) == pytest.approx(fmean(map(any, combinations(samples, k))))
