"""The embedded trainer's episodes: the mask, and that the game is learnt from its hints."""

import itertools
from pathlib import Path

import pytest
import torch

from rlrun import envs
from rlrun.backends.embedded.batches import Batches
from rlrun.embedded.layouts import PaddedLayout, TrieLayout
from rlrun.embedded.samples import Sample
from tests.helpers import untimed_rows, write

pytestmark = pytest.mark.heavy
GUESS = ("model=tiny", "env=guess")
BLIND = 3 / 7
"""The most that three guesses win without the hints."""


def plain_log_probs(model, tokens):
    """Of each token after the first: one sequence, no mask, no cache."""
    return model(torch.tensor([tokens])).logits[0, :-1].log_softmax(-1)[range(len(tokens) - 1), tokens[1:]]


@pytest.mark.parametrize("kind", [TrieLayout, PaddedLayout])
def test_observations_are_read_and_have_no_gradient(small_model, kind):
    model = small_model("llama")
    pack = [
        Sample([1, 2], response=[3, 4, 5, 6], observations={2: [20, 21], 3: [22]}),
        Sample([1, 2], response=[3, 4, 7], observations={2: [20]}),
    ]
    first, second = plain_log_probs(model, [1, 2, 3, 4, 20, 21, 5, 22, 6]), plain_log_probs(model, [1, 2, 3, 4, 20, 7])
    expected, found = torch.cat([first[[1, 2, 5, 7]], second[[1, 2, 4]]]), kind(model, Batches(64)).log_probs(pack, 1.0)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    gradients = [torch.autograd.grad(one.sum(), list(model.parameters())) for one in (found, expected)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-3)


def test_a_resumed_run_is_the_same_run_however_many_episodes_are_played_at_once(trainer):
    small = (*GUESS, "algorithm.prompts_per_step=4", "run.eval_every=2", "run.save_every=2")
    whole = trainer("run.steps=4", "run.root=whole", base=small)
    whole.train()
    for steps in (2, 4):
        (parts := trainer(f"run.steps={steps}", base=small)).train()
    assert untimed_rows(parts.run_dir) == untimed_rows(whole.run_dir)
    (waves := trainer("run.steps=2", "env.max_episodes=5", "run.root=waves", base=small)).train()
    assert untimed_rows(waves.run_dir)[1] == pytest.approx(untimed_rows(whole.run_dir)[1], abs=1e-4)


def test_the_overlong_penalty_is_that_of_the_longest_turn(trainer, monkeypatch):
    one, learnt = trainer("algorithm.overlong_fraction=0.5", "rollout.max_response_tokens=8", base=GUESS), []
    monkeypatch.setattr(one.learner, "learn", lambda samples, _: learnt.extend(samples) or {})
    one.train_step(1)
    one.player.close()
    for sample in learnt:
        edges = [0, *sample.observations, len(sample.response)]
        longest = max(end - start for start, end in itertools.pairwise(edges))
        assert sample.reward + max(0, longest - 4) / 4 in (0, 1)
    assert any(sample.observations and sample.reward < 0 for sample in learnt)


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (1, 2))])
def test_the_tiny_model_learns_to_use_the_hints(trainer, seed):
    (one := trainer(f"run.seed={seed}", base=GUESS)).train()
    assert untimed_rows(one.run_dir)[-1]["eval_reward"] > BLIND + 0.25


def test_with_shuffled_hints_it_never_passes_the_blind_score(trainer, samples):
    # Each seven seeds in a row have all the secrets, and get the same hints.
    shuffled = """
        import random

        class Shuffled(Guess):
            def reset(self, seed):
                self.rng = random.Random(seed // 7)
                return super().reset(seed)

            def step(self, reply):
                text, reward, done = super().step(reply)
                return self.rng.choice(["higher", "lower"]) if text in ("higher", "lower") else text, reward, done
    """
    write("game.py", Path(envs.INTERACTIONS["guess"].file).read_text() + write("part.py", shuffled).read_text())
    steps = samples(["run.steps=50"], [])
    (one := trainer("env.interaction=game.py:Shuffled", *steps, base=GUESS)).train()
    rows = untimed_rows(one.run_dir)
    assert max(row.get("eval_reward", 0) for row in rows) <= BLIND + 1e-9
    assert max(row["reward"] for row in rows[-10:]) > 1 / 14 > rows[1]["reward"]  # It did learn to guess.
