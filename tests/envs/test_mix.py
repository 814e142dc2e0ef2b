"""Named sets: their keys, the order of a mix, and what is refused."""

import itertools
import json
import random
from collections import Counter

import pytest

from rlrun.envs.order import turns
from rlrun.runtime.reward import Grader
from rlrun.store.freeze import freeze
from tests.helpers import findings, job, the_error, write

MIX = ("model=tiny", "env.train_data={a:{data:a.jsonl,weight:3},b:b.jsonl}", "env.reward=exact_match")
HELD_OUT = "env.eval_data={x:{data:x.jsonl,samples:4,temperature:0.6},y:{data:y.jsonl,samples:6,temperature:1}}"


@pytest.fixture(autouse=True)
def files():
    for name, rows in {"a": 50, "b": 20, "x": 3, "y": 2}.items():
        write(
            f"{name}.jsonl", "".join(json.dumps({"prompt": f"{name} {at}", "answer": at}) + "\n" for at in range(rows))
        )


def written(*overrides, split="train"):
    planned = job(*overrides)
    freeze(planned, fresh=False)
    lines = (planned.directory / "env" / f"{split}.jsonl").read_text().splitlines()
    return [json.loads(line)["prompt"][-1]["content"] for line in lines]


def test_any_stretch_has_each_sets_share(samples):
    rng = random.Random(0)
    for _ in range(samples(40, 2000)):
        weights = [rng.choice([1, 3, 10, rng.random() + 0.01]) for _ in range(rng.randrange(2, 7))]
        shares, start, length = [one / sum(weights) for one in weights], rng.randrange(500), rng.randrange(1, 200)
        drawn = Counter(itertools.islice(turns(shares), start, start + length))
        # A stretch of time holds a set's share to within one turn, and so all turns to within one a set.
        assert all(abs(drawn[at] - share * length) <= 1 + share * len(shares) for at, share in enumerate(shares))


def test_a_mix_is_drawn_by_weight_and_uses_every_row_before_it_repeats_one():
    order = written(*MIX, HELD_OUT, "run.steps=20")
    assert {Counter(row[0] for row in order[at : at + 8])["b"] for at in range(len(order) - 8)} == {2}
    own = [row for row in order if row[0] == "b"]
    assert len(set(own[:20])) == len(set(own[20:40])) == 20
    assert own[:20] != own[20:40]
    assert (
        written(*MIX, HELD_OUT, "run.steps=40")[: len(order)]
        == order
        != written(*MIX, HELD_OUT, "run.seed=7")[: len(order)]
    )
    assert written(*MIX, HELD_OUT, "env.shuffle=false")[:5] == ["a 0", "a 1", "b 0", "a 2", "a 3"]


def test_long_prompts_do_not_upset_the_weights():
    write("b.jsonl", "".join(json.dumps({"prompt": "b " * (at + 1), "answer": 1}) + "\n" for at in range(5)))
    order = written(*MIX, HELD_OUT, "rollout.max_prompt_tokens=3")
    assert Counter(row for row in order[:36] if row[0] == "b") == {"b ": 3, "b b ": 3, "b b b ": 3}
    assert "That is most of b." in the_error(*MIX, HELD_OUT, "rollout.max_prompt_tokens=2").message


def test_each_set_holds_its_own_part_out_and_no_other_trains_on_it():
    write("b.jsonl", "".join(json.dumps({"prompt": f"a {at}", "answer": at}) + "\n" for at in range(40, 70)))
    data = job(*MIX).facts.env.data
    assert [one.name for one in data.eval] == ["a", "b"]
    assert set(written(*MIX)).isdisjoint(written(*MIX, split="eval"))
    assert len(written(*MIX, split="eval")) == data.eval_rows >= 8


def test_a_set_that_wants_more_samples_than_the_trainer_draws_is_there_in_copies():
    assert Counter(written(*MIX, HELD_OUT, split="eval")) == {"x 0": 2, "x 1": 2, "x 2": 2, "y 0": 3, "y 1": 3}
    assert "--n-samples-per-eval-prompt 2" in " ".join(
        job(*MIX, HELD_OUT, "model=qwen3_4b", "backend=slime").command.args
    )


def test_a_mix_is_one_run_however_it_is_written():
    write("conf/env/mine.yaml", "defaults: [custom]\nreward: exact_match\ntrain_data: {b: b.jsonl, a: a.jsonl}")
    same = [
        ("model=tiny", "env=mine", "env.train_data.a.weight=3"),
        (*MIX, "env.train_data.a.weight=0.3", "env.train_data.b.weight=0.1"),
        (*MIX, "env.train_data.c=x.jsonl", "~env.train_data.c"),
    ]
    assert {job(*overrides).id for overrides in same} == {job(*MIX).id}
    others = [
        "env.train_data.a.weight=2",
        "env.train_data.b.reward=math",
        "env.train_data.b.system_prompt=Hi",
        HELD_OUT,
    ]
    assert len({job(*MIX, *one).id for one in [[], *([one] for one in others)]}) == 5
    assert job("model=tiny", "env=mine", "env.train_data=a.jsonl").id == job(*MIX[::2], "env.train_data=a.jsonl").id


def test_sets_need_no_common_reward_and_a_held_out_set_follows_its_namesake():
    mix = ("model=tiny", "env.train_data={a:{data:a.jsonl,reward:math},b:{data:b.jsonl,reward:exact_match}}")
    env = job(*mix, "env.eval_data={b:x.jsonl}").facts.env
    assert [env.rewards[one.reward].name for one in env.data.sets] == ["math", "exact_match", "exact_match"]
    assert "env.eval_data.x.reward=" in the_error(*mix, "env.eval_data={x:x.jsonl}").message
    assert findings(*mix, "env.reward=countdown", code="no-effect")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("env.train_data.a.wieght=2", "Did you mean env.train_data.a.weight?"),
        ("env.train_data.a.samples=2", "A set's keys are data, reward"),
        ("env.train_data.a.weight=0", "env.train_data.a.weight is 0 (on the command line), but must be more than 0"),
        ("env.train_data.c.weight=1", "env.train_data.c.data has no value"),
        ("env.train_data.a.encoding=klingon", "must be an encoding"),
        ("env.train_data.a.answer_column=answr", "Did you mean env.train_data.a.answer_column=answer?"),
        ("env.eval_data=[]", "must be at least one source"),
        ("run.epochs=2", "a mix has no epoch"),
        ("env.reward=null", "has several sources"),
    ],
)
def test_a_mistake_is_named(override, message):
    assert message in the_error(*MIX, override).message


def test_a_backend_that_cannot_keep_sets_apart_says_so():
    on_verl = (*MIX, HELD_OUT, "model=qwen3_4b")
    refusal = the_error(*on_verl)
    assert refusal.fix == ("env.eval_data.x.temperature=1",)
    assert "data.shuffle=false" in job(*on_verl, *refusal.fix).command.args
    assert "cannot score x and y apart" in the_error(*on_verl, *refusal.fix, "backend.version=0.4.1").message


def test_held_out_rows_without_a_name_meet_their_own_grader():
    write("graders.py", "def one(response):\n    return 1\n\ndef two(response):\n    return 2")
    planned = job(*MIX, "env.train_data.a.reward=graders.py:one", "env.eval_data=x.jsonl", "env.reward=graders.py:two")
    freeze(planned, fresh=False)
    grader, rows = Grader(planned.directory / "env"), (planned.directory / "env/eval.jsonl").read_text().splitlines()
    assert [grader.score("", json.loads(row)["problem"]).score for row in rows] == [2] * 3
    grader.close()
    both = (*MIX, "env.train_data.a.reward=graders.py:one", "env.train_data.b.reward=graders.py:two")
    assert (
        len({job(*both, "env.eval_data=x.jsonl", f"env.reward=graders.py:{name}").id for name in ("one", "two")}) == 2
    )


def test_a_held_out_set_keeps_its_grader_when_its_namesake_is_removed():
    write(
        "conf/env/mine.yaml",
        "defaults: [custom]\nreward: math\ntrain_data: {a: a.jsonl, b: {data: b.jsonl, reward: exact_match}}",
    )
    env = job("model=tiny", "env=mine", "env.eval_data.b=x.jsonl", "~env.train_data.b").facts.env
    assert [env.rewards[one.reward].name for one in env.data.sets] == ["math", "exact_match"]
