import math
import random
import statistics

import pytest

from rlrun.report.stats import critical_t, difference, estimate

# The textbook table of two-sided critical values.
TABLE = {
    0.05: {1: 12.706, 2: 4.303, 3: 3.182, 4: 2.776, 5: 2.571, 10: 2.228, 15: 2.131, 30: 2.042, 120: 1.980},
    0.01: {1: 63.657, 2: 9.925, 3: 5.841, 4: 4.604, 9: 3.250, 20: 2.845, 60: 2.660},
    0.001: {2: 31.599, 5: 6.869, 10: 4.587},
}


@pytest.mark.parametrize("risk", TABLE)
def test_critical_values_are_the_tables(risk):
    assert {freedom: round(critical_t(freedom, risk), 3) for freedom in TABLE[risk]} == TABLE[risk]


def test_many_seeds_tend_to_the_normal_distribution():
    assert critical_t(10_000, 0.05) == pytest.approx(statistics.NormalDist().inv_cdf(0.975), abs=1e-3)


def test_an_interval_is_t_standard_errors_wide():
    found = estimate([1, 2, 3])
    assert (found.mean, found.margin) == pytest.approx((2, 4.303 / math.sqrt(3)), abs=1e-3)


def test_one_value_has_no_interval():
    assert estimate([0.7]).to_json() == {"mean": 0.7, "low": None, "high": None}
    assert difference([5], [1, 2, 3]).margin is None


def test_equal_spreads_add_their_degrees_of_freedom_and_a_lopsided_one_does_not():
    assert difference([4, 5, 6], [1, 2, 3]).margin == pytest.approx(2.776 * math.sqrt(2 / 3), abs=1e-3)
    assert difference([4, 5, 6], [2, 2, 2]).margin == pytest.approx(4.303 * math.sqrt(1 / 3), abs=1e-3)


def test_rounding_is_not_noise():
    assert not estimate([0.1 + 0.2, 0.3, 0.3]).excludes_zero


@pytest.mark.parametrize("seeds", [2, 3, 10])
def test_intervals_hold_the_true_mean_95_times_in_100(seeds, samples):
    draw, trials = random.Random(seeds), samples(2_000, 50_000)
    found = (estimate([draw.gauss(7, 3) for _ in range(seeds)]) for _ in range(trials))
    rate = sum(one.low < 7 < one.high for one in found) / trials
    assert rate == pytest.approx(0.95, abs=3 * math.sqrt(0.95 * 0.05 / trials))
