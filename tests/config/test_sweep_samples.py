import hashlib
import math
import random
from collections import Counter
from decimal import Decimal

import pytest

from rlrun.config.catalog import Catalog
from rlrun.config.distributions import Choice, Interval
from rlrun.config.sweep.expand import expand
from tests.helpers import TINY, findings, plan, write

RATE = "optim.lr=tag(log,interval(1e-6,1e-2))"


def drawn(key, *overrides):
    return [one.value for point in expand(overrides, Catalog.discover()).points() for one in point if one.key == key]


def test_a_sample_is_a_hash_of_the_seed_the_key_and_its_number():
    """Ids hash the values, so a change here would retrain every sampled sweep."""
    shares = [int(hashlib.sha256(f"7 optim.lr {n}".encode()).hexdigest()[:16], 16) / 2**64 for n in range(6)]
    found = drawn("optim.lr", "optim.lr=interval(0,1)", "sweep.samples=6", "sweep.sample_seed=7")
    assert found == [math.floor(share * 1000) / 1000 for share in shares]
    found = drawn("optim.lr", RATE, "sweep.samples=6", "sweep.sample_seed=7")
    assert found == pytest.approx([10 ** (-6 + 4 * share) for share in shares], rel=math.log(1e4) / 1000)


def test_more_samples_and_more_keys_keep_the_earlier_values():
    few = drawn("optim.lr", RATE, "sweep.samples=5")
    assert drawn("optim.lr", RATE, "sweep.samples=50")[:5] == few
    assert drawn("optim.lr", "algorithm.kl_beta=interval(0,1)", RATE, "sweep.samples=5") == few
    assert set(drawn("optim.lr", RATE, "sweep.samples=5", "sweep.sample_seed=1")).isdisjoint(few)


def test_each_distribution_has_its_shape():
    typed = [RATE, "algorithm.kl_beta=interval(1,5)", "algorithm.group_size=interval(4,8)", "sweep.samples=2000"]
    typed += ["run.name=tag(random,choice(a,b,c,d))", "native.verl.x=int(tag(log,interval(1,16)))"]
    quarters = {
        "optim.lr": (lambda value: math.floor(math.log10(value)), {-6, -5, -4, -3}),
        "algorithm.kl_beta": (math.floor, {1, 2, 3, 4}),
        "algorithm.group_size": (repr, set("4567")),
        "run.name": (str, set("abcd")),
        "native.verl.x": (int.bit_length, {1, 2, 3, 4}),
    }
    for key, (quarter, expected) in quarters.items():
        tally = Counter(map(quarter, drawn(key, *typed)))
        assert tally.keys() == expected
        assert max(abs(times - 500) for times in tally.values()) < 4 * math.sqrt(2000 * 0.25 * 0.75)


def test_a_value_lies_in_its_interval_and_near_the_exact_one(samples):
    rng = random.Random(0)
    for _ in range(samples(500, 20000)):
        low = rng.uniform(1, 10) * 10 ** rng.randint(-12, 12)
        high, is_log = low * (1 + 10 ** rng.uniform(-6, 6)), rng.random() < 0.5
        share = rng.choice([0, 1 - 2**-40, rng.random()])
        value = Interval(low, high, is_log).at(Decimal(share))
        reached = math.log(value / low) / math.log(high / low) if is_log else (value - low) / (high - low)
        assert low <= value < high
        assert reached == pytest.approx(share, abs=1.01e-3)
    assert Choice("abc").at(Decimal(1 - 2**-40)) == "c"


def test_samples_never_repeat_and_end_when_there_are_no_more():
    write("sweeps/few.yaml", "random: {algorithm: [grpo, gspo], algorithm.group_size: 'range(2,8,2)'}\nsamples: 50")
    found = [(run.job.run.algorithm.name, run.job.run.algorithm.group_size) for run in plan(*TINY, "sweep=few").runs]
    assert sorted(found) == [(name, size) for name in ("grpo", "gspo") for size in (2, 4, 6)]
    assert "only 6 combinations" in findings(*TINY, "sweep=few", code="few-samples")[0].message
    assert len(plan(*TINY, "sweep=few", "sweep.samples=4").runs) == 4


def test_a_typed_value_pins_a_random_key_and_a_typed_interval_replaces_an_axis():
    write("sweeps/rate.yaml", f"random:\n  {RATE.replace('=', ': ')}\nsamples: 3\ngrid: {{algorithm.kl_beta: [2, 3]}}")
    assert drawn("optim.lr", "sweep=rate", "optim.lr=0.5") == [0.5, 0.5]
    betas = drawn("algorithm.kl_beta", "sweep=rate", "algorithm.kl_beta=interval(0,1)")
    assert (len(betas), max(betas) < 1) == (3, True)
