"""One env file on each real trainer: it learns, its failures are counted, and scripted episodes give equal weights."""

from collections import Counter
from statistics import fmean
from unittest import mock

import psutil
import pytest
import torch

from rlrun.embedded import episodes
from rlrun.embedded.policy import Policy
from rlrun.embedded.trainer import Trainer
from rlrun.runtime.episode import Episode
from rlrun.runtime.metrics import read_rows
from rlrun.runtime.reward_failures import read_failures
from rlrun.store.folder import RunFolder
from rlrun.store.freeze import freeze
from tests.helpers import alive, job, write
from tests.rigs.common.episode_script import scripted
from tests.training import task
from tests.training.reference import Outcome, advantage_scale
from tests.training.sample_log import logged
from tests.training.trainers import TRAINERS

pytestmark = pytest.mark.heavy

GAME = """
    import os, time

    class Count:
        "Each turn earns its digits' sum, and is answered with the secret. A 0 ends the game."

        def reset(self, secret, fault=""):
            faults = {"raise": lambda: 1 / 0, "hang": lambda: time.sleep(600), "kill": lambda: os.kill(os.getpid(), 9)}
            faults.get(fault, list)()
            self.secret = secret
            return "5"

        def step(self, reply):
            digits = [int(word) for word in reply.split() if word.isdigit()]
            return f"{self.secret} <eos> {self.secret}", sum(digits) / 27, 0 in digits
"""
SETTINGS = (
    *(one for one in task.SETTINGS if not one.startswith(("env.", "rollout.", "algorithm.minibatches"))),
    *(
        "env.train_data=games.csv",
        "env.eval_data=held_out.csv",
        "env.interaction=game.py:Count",
        "env.episode_timeout=10",
    ),
    *("rollout.max_turns=3", "rollout.max_prompt_tokens=5", "rollout.max_response_tokens=4"),
    *("rollout.max_total_tokens=32", "run.save_samples=all", "optim.warmup_steps=0"),
)
SCRIPTED = (
    *SETTINGS,
    "algorithm.minibatches=1",
    "run.steps=3",
    "run.eval_every=null",
    "optim.lr=3e-3",
    "env.shuffle=false",
)


def each(*quick):
    return [pytest.param(name, marks=[pytest.mark.slow] * (name not in quick)) for name in TRAINERS]


@pytest.fixture(autouse=True)
def game():
    task.write_model()
    write("game.py", GAME)
    write("games.csv", "question,secret\n" + "".join(f"4 2,{secret}\n" for secret in range(1, task.PROMPTS + 1)))
    write("held_out.csv", "question,secret\n4 2,8\n4 2,9")


def score_of(messages):
    words = (word for one in messages if one["role"] == "assistant" for word in one["content"].split()[:3])
    return sum(int(word) for word in words if word.isdigit()) / 27


@pytest.mark.parametrize("trainer", each("embedded"))
def test_the_reward_rises_and_the_log_has_each_episode(trainer, node):
    folder = node.train(*TRAINERS[trainer](), *SETTINGS, "run.steps=24", "run.eval_every=12", "optim.lr=3e-3")

    rows, steps = {row["step"]: row for row in read_rows(folder)}, logged(folder, "train")
    early, late = (fmean(rows[step]["reward"] for step in part) for part in (range(1, 4), range(21, 25)))
    print(f"\n{trainer}: reward {early:.3f} -> {late:.3f}; held-out {rows[24]['eval_reward']:.3f}")
    assert late > early + 0.1
    assert max(row.get("logprob_gap", 0) for row in rows.values()) < 0.05
    for split, prefix, by_step in (("train", "", steps), ("eval", "eval_", logged(folder, "eval"))):
        assert {12, 24} <= set(by_step)
        for step, groups in by_step.items():
            samples = [sample for group in groups for sample in group]
            assert len(samples) == (task.SAMPLES if split == "train" else 2)
            assert rows[step][f"{prefix}turns"] == pytest.approx(fmean(one["turns"] for one in samples))
            assert rows[step][f"{prefix}reward"] == pytest.approx(fmean(one["score"] for one in samples))
            for one in samples:
                # The env is not given a turn that was cut off, which is then the last message.
                is_cut = one["finish"] == "length" and one["messages"][-1]["role"] == "assistant"
                assert one["score"] == pytest.approx(score_of(one["messages"][: -1 if is_cut else None]), abs=1e-6)
                assert one["messages"][0] == {"role": "user", "content": "4 2\n\n5"}
    assert {one["turns"] for groups in steps.values() for group in groups for one in group} == {1, 2, 3}


@pytest.mark.parametrize("trainer", each("embedded"))
def test_an_env_that_raises_hangs_or_dies_costs_only_its_own_episode(trainer, node):
    faults = ["none", "raise", "hang", "kill", *["none"] * 16]  # A launch is refused if the first row fails.
    write("games.csv", "question,secret,fault\n" + "".join(f"4 2,{at % 10},{one}\n" for at, one in enumerate(faults)))
    settings = ("run.steps=5", "env.shuffle=false", "env.max_failure_rate=0.8", "run.eval_every=null")
    folder = node.train(*TRAINERS[trainer](), *SETTINGS, *settings)

    samples = [sample for groups in logged(folder, "train").values() for group in groups for sample in group]
    assert Counter(one["finish"] == "error" for one in samples) == {True: 3 * task.GROUP, False: 17 * task.GROUP}
    assert read_failures(folder).counts == dict.fromkeys(("env_raised", "env_timed_out", "env_died"), task.GROUP)
    assert {one["score"] for one in samples if one["failure"]} == {0}
    assert not alive(one for one in psutil.process_iter(["cmdline"]) if str(folder) in str(one.info["cmdline"]))


@pytest.mark.slow
def test_slime_abandons_the_episodes_that_it_does_not_need(node):
    slow = "            time.sleep(30 * (int(secret) > 4))\n            self.secret ="
    write("game.py", GAME.replace("            self.secret =", slow))
    write("games.csv", "question,secret\n" + "".join(f"4 {secret},{secret}\n" for secret in range(1, 9)))
    surplus = ("native.slime.over-sampling-batch-size=8", "env.episode_timeout=100")
    folder = node.train(*TRAINERS["slime"](), *SETTINGS, *surplus, "run.steps=2", "run.eval_every=null")
    drawn = [sorted(group[0]["prompt"][2] for group in groups) for groups in logged(folder, "train").values()]
    assert (drawn, read_failures(folder).total) == ([list("1234")] * 2, 0)


def embedded(*, precision="fp32", change=None):
    """The weights' change under the script. `change` alters each sample before it is trained on."""
    planned = job(*SCRIPTED, "backend=embedded", "hardware=cpu", f"native.embedded.precision={precision}")
    freeze(planned, fresh=True)
    for_training, play = episodes._for_training, Episode.play

    def altered(episode):
        sample = for_training(episode)
        return change(sample, episode) if change else sample

    trainer = Trainer(RunFolder(planned.directory))
    with (
        mock.patch.object(Episode, "play", scripted(play)),
        mock.patch.object(episodes, "_for_training", altered),
        mock.patch.object(Policy, "sampler_is_exact", False),
        mock.patch.object(Trainer, "evaluate", return_value={}),
    ):
        trainer.train()
    weights = torch.nn.utils.parameters_to_vector(trainer.policy.model.parameters()).detach()
    return Outcome.of(planned.directory, weights.bfloat16().float() if precision == "bf16" else weights)


def unmasked(sample, episode):
    sample.response, sample.log_probs, sample.observations = episode.response, episode.log_probs, {}
    return sample


def unobserved(sample, _):
    sample.observations = {}
    return sample


def test_a_wrong_mask_or_context_is_further_off_than_rounding():
    exact = embedded()
    distances = [embedded(change=change).distance_to(exact) for change in (unmasked, unobserved)]
    limit = 2 * embedded(precision="bf16").distance_to(exact)
    print(f"\ntolerance {limit:.3f}; observations in the loss {distances[0]:.3f}; none seen {distances[1]:.3f}")
    assert min(distances) > 2 * limit


@pytest.mark.parametrize("trainer", each("verl")[1:])
def test_scripted_episodes_give_the_same_weights(trainer, node, monkeypatch):
    exact, rounded = embedded(), embedded(precision="bf16")
    monkeypatch.setenv("RIG_EPISODES", "1")
    scale = advantage_scale(trainer)
    folder = node.train(*TRAINERS[trainer](), *SCRIPTED, f"optim.grad_clip={scale}")
    found = Outcome.of(folder, task.weights_of(node.export(folder, "model")))
    distance, limit = found.distance_to(exact), 2 * rounded.distance_to(exact)
    print(f"\n{trainer}: distance {distance:.3f}; tolerance {limit:.3f}")
    for name in ("reward", "turns", "response_tokens"):
        assert [row[name] for row in found.rows] == pytest.approx([row[name] for row in exact.rows])
    assert distance < limit
    assert found.rows[0]["grad_norm"] / exact.rows[0]["grad_norm"] == pytest.approx(scale, rel=limit)
