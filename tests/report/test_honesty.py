"""How often the report is wrong, on made-up sweeps whose truth is known."""

import itertools
import math
import random
import runpy
import statistics

import pytest

from rlrun.report.analysis import find_axes, find_effects
from rlrun.report.contest import Noise
from rlrun.report.variants import Variant, overall
from rlrun.report.verdict import judge
from tests.helpers import ROOT

NOISES = {
    "equal": lambda draw, index: draw.gauss(0, 1),
    "unequal": lambda draw, index: draw.gauss(0, 1 if index % 2 else 0.3),
    "one wild setting": lambda draw, index: draw.gauss(0, 0.1 if index else 1),
    "skewed": lambda draw, index: -draw.expovariate(1),
    "half of the runs collapse": lambda draw, index: draw.gauss(0, 1) - 50 * (draw.random() < 0.5),
    "accuracy on 16 prompts": lambda draw, index: sum(draw.random() < 0.9 for _ in range(16)) / 16,
}


def verdict(*scores):
    ranked = sorted(scores, key=statistics.fmean, reverse=True)
    return judge([Variant({}, [], dict(enumerate(seeds))) for seeds in ranked])


def effects(score, seeds=3, points=None):
    points = points or itertools.product((0, 1), repeat=3)
    settings = [
        Variant(dict(zip("abc", point, strict=True)), [], {seed: score(*point, seed) for seed in range(seeds)})
        for point in points
    ]
    return {"".join(effect.axis.keys): effect for effect in find_effects(settings, find_axes(settings))}


def at_most_5_percent(events):
    return statistics.fmean(events) <= 0.05 + 3 * math.sqrt(0.05 * 0.95 / len(events))


@pytest.mark.parametrize("noise", NOISES)
@pytest.mark.parametrize(("settings", "seeds"), [(2, 2), (2, 3), (2, 8), (8, 3), (30, 3)])
def test_equal_settings_seldom_have_a_winner(noise, settings, seeds, samples):
    draw = random.Random(0)
    verdicts = [
        verdict(*([NOISES[noise](draw, index) for _ in range(seeds)] for index in range(settings)))
        for _ in range(samples(4_000, 40_000) // settings)
    ]
    assert at_most_5_percent([one.outcome == "winner" for one in verdicts])


def test_two_equally_good_settings_among_bad_ones_seldom_have_a_winner():
    draw = random.Random(0)
    verdicts = [verdict(*([draw.gauss(true, 1) for _ in range(3)] for true in (20, 20, 0, 0, 0))) for _ in range(1_000)]
    assert at_most_5_percent([one.outcome == "winner" for one in verdicts])


def test_a_setting_that_is_well_ahead_is_nearly_always_found():
    draw = random.Random(0)
    verdicts = [verdict(*([draw.gauss(true, 1) for _ in range(3)] for true in [8] + [0] * 7)) for _ in range(300)]
    assert statistics.fmean(one.outcome == "winner" for one in verdicts) > 0.9


@pytest.mark.parametrize("shared", [0, 10])
def test_a_lead_of_three_deviations_among_eight_is_found_half_of_the_time_whatever_luck_the_seeds_share(shared):
    draw, found = random.Random(0), []
    for _ in range(1_000):
        luck = [draw.gauss(0, shared) for _ in range(3)]
        found.append(verdict(*([draw.gauss(true + own, 1) for own in luck] for true in [3] + [0] * 7)).outcome)
    assert found.count("winner") >= 500 - 3 * math.sqrt(250)


def test_the_noise_beyond_the_seeds_luck_is_the_residual_of_a_two_way_table():
    # Settings 0 and 10, luck 0, 3 and 6, and residuals of 1, -2, 1 and their opposites: 12 over 2 degrees of freedom.
    noise = Noise.beyond_luck([{0: 1, 1: 1, 2: 7}, {0: 9, 1: 15, 2: 15}])
    assert noise == (pytest.approx(6), 2, {0: -3, 1: 0, 2: 3})


def test_the_seeds_that_are_asked_for_show_a_real_lead_four_times_in_five():
    asked = verdict([1, 2, 3], [-1, 0, 1])
    assert (asked.outcome, asked.seeds_needed > 3) == ("within_noise", True)
    draw, seeds = random.Random(0), range(asked.seeds_needed)
    again = [verdict(*([draw.gauss(true, 1) for _ in seeds] for true in (2, 0))).outcome for _ in range(1_000)]
    assert 750 < again.count("winner") < 950
    assert verdict([1.1, 2.1, 3.1], [1, 3, 2]).seeds_needed is None


@pytest.mark.parametrize("ahead", [[], [5, 5]])
def test_a_halving_s_choice_is_no_evidence_of_a_winner(ahead, samples):
    halved, draw = runpy.run_path(str(ROOT / "benchmarks/verdicts.py"))["outcome_after_halving"], random.Random(0)
    outcomes = [halved(draw, ahead + [0] * (27 - len(ahead)), 0.9) for _ in range(samples(400, 4_000))]
    assert at_most_5_percent([outcome in ("winner", "best_finalist") for outcome in outcomes])


def test_the_whole_grid_s_noise_shows_an_effect_that_three_numbers_could_not():
    draw = random.Random(0)
    found = [effects(lambda a, b, c, seed: 2 * a + draw.gauss(0, 1))["a"].change.excludes_zero for _ in range(300)]
    assert statistics.fmean(found) > 0.55  # With their own noise alone, about a third.


@pytest.mark.parametrize(
    ("scores", "outcome", "rival"),
    [
        ([[10, 11, 12], [1, 2, 3]], "winner", 1),
        ([[3, 4, 5], [1, 2, 3]], "within_noise", 1),
        ([[10, 10.1, 10.2], [9, 9.1, 9.2], [0, 8, 16]], "within_noise", 2),
        ([[100], [1, 2, 3]], "one_seed", 1),
        ([[10, 11, 12], [1, 2, 3], [0]], "one_seed", 2),
        ([[1, 1], [0, 0]], "no_spread", 1),
        ([[1, 1], [0.98, 0.98], [0.8, 0.9]], "within_noise", 1),
        ([[10, 10.1], [0, 0.1]], "two_seeds", 1),
        ([[1, 2, 3]], "one_setting", None),
        ([], "no_scores", None),
    ],
)
def test_each_outcome(scores, outcome, rival):
    found = verdict(*scores)
    assert (found.outcome, found.rival) == (outcome, rival)


def test_an_effect_is_the_mean_change_over_the_grid_with_one_number_a_seed():
    found = effects(lambda a, b, c, seed: a * (1 + seed) + 10 * b + 4 * a * b + 100 * seed)["a"]
    # By seed the changes are 3, 4 and 5. With two degrees of freedom, t = p sqrt(2 / (1 - p²)) for coverage p.
    coverage = 1 - 0.05 / 3 / 2  # Three effects, and two tests of each.
    margin = coverage * math.sqrt(2 / (1 - coverage**2)) / math.sqrt(3)
    assert (found.change.mean, found.change.margin, found.pairs, found.seeds) == pytest.approx((4, margin, 12, 3))


def test_a_gap_in_the_grid_does_not_lend_one_axis_the_effect_of_another():
    points = [point for point in itertools.product((0, 1), repeat=3) if point[:2] != (0, 1)]
    found = effects(lambda a, b, c, seed: 10 * b + seed / 10, points=points)
    assert {name: effect.change.mean for name, effect in found.items()} == pytest.approx({"a": 0, "b": 10, "c": 0})
    assert [name for name, effect in found.items() if effect.change.excludes_zero] == ["b"]


def test_a_lost_run_does_not_tilt_the_mean_of_several_settings():
    assert overall([Variant({}, [], {0: 1, 1: 2, 2: 3}), Variant({}, [], {0: 9, 2: 11})]).to_json() == pytest.approx(
        {"mean": 6, "low": 6 - 4.303 / math.sqrt(3), "high": 6 + 4.303 / math.sqrt(3)}, abs=1e-3
    )


def test_keys_that_were_varied_together_are_one_axis():
    found = effects(lambda a, b, c, seed: a, points=[(a, -a, c) for a in (0, 1) for c in (0, 1)])
    assert {name: effect.level for name, effect in found.items()} == {"ab": (1, -1), "c": (1,)}


def test_one_seed_gives_no_effect_an_interval():
    assert [effect.change.margin for effect in effects(lambda a, b, c, seed: a, seeds=1).values()] == [None] * 3


@pytest.mark.parametrize("shared", [0, 1, 2, 10])
def test_unused_axes_seldom_show_an_effect_though_runs_share_their_luck(shared, samples):
    draw, claims = random.Random(0), []
    for _ in range(samples(600, 10_000)):
        luck = {place: draw.gauss(0, shared) for place in itertools.product((0, 1), range(3))}
        found = effects(lambda a, b, c, seed, luck=luck: luck[a, seed] + draw.gauss(0, 1))
        claims.append(any(effect.change.excludes_zero for effect in found.values()))
    assert at_most_5_percent(claims)


def test_settings_with_one_seed_each_have_no_interval_between_them():
    assert overall([Variant({}, [], {0: 1}), Variant({}, [], {1: 3})]).to_json() == {
        "mean": 2,
        "low": None,
        "high": None,
    }
