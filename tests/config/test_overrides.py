import random

import pytest

from rlrun.config.catalog import Catalog
from rlrun.config.overrides import format_value, parse_overrides
from tests.helpers import AWKWARD, TINY, findings, job, plan, the_error


def values(text):
    (axis,) = parse_overrides([text], Catalog(), multirun=True).axes
    return [override.value for override in axis]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("optim.lr=1e-5,0.1", [1e-5, 0.1]),
        ("run.seed=range(1,7,2)", [1, 3, 5]),
        ("run.seed=choice(2,1)", [2, 1]),
        ("algorithm.dual_clip=null,3", [None, 3]),
        ("hardware=glob(1x1*)", ["1x1h100", "1x1l40s"]),
        ("run.name='a,b'", ["a,b"]),
        ("run.name=1.10,007,true", ["1.10", "007", "true"]),
        ("run.name=1e3", ["1e3"]),
        ("run.root=~/données (old)", ["~/données (old)"]),
        ("native.megatron.spec=[a,'b c'],[1]", [["a", "b c"], [1]]),
    ],
)
def test_grammar(text, expected):
    assert values(text) == expected


def test_a_formatted_value_parses_back_to_itself(samples):
    rng = random.Random(0)

    def value(depth=0):
        text = "".join(rng.choices([*AWKWARD, "null", "1", "e5", ".", "True", "inf", "_"], k=rng.randint(0, 6)))
        options = [text, text, rng.randint(-9, 10**9), rng.uniform(-1, 1) * 10 ** rng.randint(-9, 20), True, None]
        return [value(1), value(1)] if depth == 0 and rng.random() < 0.2 else rng.choice(options)

    for _ in range(samples(300, 5000)):
        original = value()
        assert repr(values(f"native.megatron.x={format_value(original)}")) == repr([original])


def test_a_sweep_is_the_product_with_the_last_axis_fastest():
    runs = plan(*TINY, "algorithm.group_size=4,8", "algorithm.kl_beta=0,0.01", multirun=True).runs
    found = [(run.job.run.algorithm.group_size, run.job.run.algorithm.kl_beta) for run in runs]
    assert found == [(4, 0), (4, 0.01), (8, 0), (8, 0.01)]
    assert [run.job.id for run in runs] == [job(*run.job.overrides).id for run in runs]
    assert runs[1].job.name == "tiny-copy-group_size=4-kl_beta=0.01"


def test_points_with_one_id_are_one_run_of_the_greatest_length():
    planned = plan(*TINY, "run.steps=10,30,20", "algorithm.kl_beta=0,0.0", multirun=True)
    assert [run.job.facts.steps for run in planned.runs] == [30]
    assert [finding.code for finding in planned.findings] == ["same-run"]


@pytest.mark.parametrize(
    "overrides",
    [
        ["run.seed=range(1000000000000)"],
        ["run.seed=shuffle(range(1000000000000))"],
        ["run.seed=range(400)", "run.steps=range(400)"],
    ],
)
def test_a_huge_sweep_is_refused_before_it_is_built(overrides):
    assert the_error(*overrides, multirun=True).code == "sweep-too-large"


@pytest.mark.parametrize(
    "text", ["optim.lr=interval(0,1)", "run.seed=range(0)", "run.seed=range(0,5,0)", "model=glob(z*)"]
)
def test_a_sweep_without_a_list_of_values_is_refused(text):
    assert the_error(text, multirun=True).code == "bad-override"


def test_a_repeated_key_takes_the_last_value_and_says_so():
    assert job("run.seed=1", "run.seed=2").run.run.seed == 2
    assert findings("run.seed=1", "run.seed=2", code="repeated-key")


def test_a_typed_native_key_can_be_removed_again():
    verl, key = ("model=qwen3_8b", "backend=verl"), "native.verl.trainer.misspelt"
    assert job(*verl, f"{key}=1", f"~{key}").id == job(*verl, f"{key}=1", f"~{key}", f"~{key}").id == job(*verl).id
    assert "removes nothing" in the_error(*verl, f"~{key}").message
