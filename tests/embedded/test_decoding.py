"""Continuous batching, against one sequence at a time with no cache."""

import random

import pytest
import torch

from rlrun.backends.embedded.batches import Batches
from rlrun.embedded.decoding import Decoder, Memory
from rlrun.embedded.samples import Sample, Sampler
from tests.embedded.test_layouts import SHARING, alone

pytestmark = pytest.mark.heavy
ENDLESS = Sampler(frozenset())


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def request(rng, prompt, limit):
    return Sample(list(prompt), limit, [rng.random() for _ in range(limit)])


def passes_of(model):
    """A list that gains the number of tokens of each pass of the decoder."""
    passes = []
    model.register_forward_pre_hook(
        lambda _, __, named: passes.append(named["input_ids"].numel()) if named else None, with_kwargs=True
    )
    return passes


def diverging(prompt, limits):
    """Samples whose first tokens all differ, given a model that finds all 32 equally likely."""
    return [Sample(prompt, limit, [(at + 0.5) / 32] * limit) for at, limit in enumerate(limits)]


@pytest.fixture
def uniform_model(small_model):
    model = small_model("llama")
    model.lm_head.weight.zero_()
    return model


@pytest.mark.parametrize("seed", range(25))
def test_any_batching_of_any_episodes_draws_what_one_sequence_would(small_model, monkeypatch, seed):
    rng = random.Random(seed)
    monkeypatch.setattr("rlrun.backends.embedded.batches.ROWS", rng.choice([1, 3, 8, 128]))
    monkeypatch.setattr("rlrun.embedded.cache.ZEROED_AHEAD", rng.choice([0, 64]))
    monkeypatch.setattr(torch.Tensor, "new_empty", lambda like, *shape: like.new_full(shape, torch.nan))
    model, batches = small_model(SHARING[seed % len(SHARING)]), Batches(rng.choice([1, 3, 16, 1024]))
    sampler = Sampler(frozenset(range(rng.choice([0, 3, 12]))), temperature=rng.choice([0.2, 1]))
    prompts = [rng.choices(range(32), k=rng.randint(1, 12)) for _ in range(rng.randint(1, 6))]
    episodes = [(list(rng.choice(prompts)), Memory()) for _ in range(rng.randint(1, 14))]
    while episodes:
        samples = [request(rng, tokens, rng.randint(1, 9)) for tokens, _ in episodes]
        Decoder(model, batches, sampler).generate(samples, [memory for _, memory in episodes])
        for (tokens, _), sample in zip(episodes, samples, strict=True):
            assert sample.log_probs == pytest.approx(alone(model, sample, sampler.temperature).tolist(), abs=2e-4)
            assert sampler.is_finished(sample)
            assert len(sample.response) <= sample.max_tokens
            assert sampler.stop_tokens.isdisjoint(sample.response[:-1])
            tokens += sample.response + [9] * rng.choice([0, 2, 2, 11])
        episodes = [(tokens, memory) for tokens, memory in episodes if len(tokens) < 40 and rng.random() < 0.8]


def test_a_prompt_is_read_once_and_a_finished_sample_leaves_the_batch(uniform_model):
    passes = passes_of(uniform_model)
    samples = diverging([1, 2, 3, 4], [1, 2, 4]) + diverging([1, 2, 5], [3, 3])
    Decoder(uniform_model, Batches(), ENDLESS).generate(samples)
    assert passes == [5, 4, 3, 1]


def test_a_waiting_sample_takes_a_finished_ones_slot(uniform_model, monkeypatch):
    monkeypatch.setattr("rlrun.backends.embedded.batches.ROWS", 2)
    passes = passes_of(uniform_model)
    Decoder(uniform_model, Batches(), ENDLESS).generate(diverging([1, 2, 3], [10, 4, 4, 4]))
    assert passes == [3] + [2] * 9  # The three short ones run, one after another, beside the long one.


def test_one_long_prompt_does_not_leave_the_others_fewer_rows(uniform_model):
    passes = passes_of(uniform_model)
    samples = [Sample([at // 32, at % 32], 8, [0.5] * 8) for at in range(100)]
    Decoder(uniform_model, Batches(), ENDLESS).generate([Sample([1] * 2000, 8, [0.5] * 8), *samples])
    assert passes == [4 + 100, *[100] * 7, 2000, *[1] * 7]


def test_an_observation_is_read_in_smaller_parts_after_a_long_prompt(uniform_model, monkeypatch):
    monkeypatch.setattr("rlrun.embedded.decoding.FULL_PASS_CONTEXT", 10)
    first, memory = Sample([1] * 40, 1, [0.5]), Memory()
    Decoder(uniform_model, Batches(40), ENDLESS).generate([first], [memory])
    passes = passes_of(uniform_model)
    Decoder(uniform_model, Batches(40), ENDLESS).generate([Sample([1] * 60, 1, [0.5])], [memory])
    assert passes == [400 // 40, 400 // 50, 2]


def test_samples_that_are_the_same_so_far_are_computed_once(uniform_model):
    passes = passes_of(uniform_model)
    samples = [Sample([1], 4, [0.1, 0.1, last, 0.5]) for last in (0.2, 0.2, 0.8)]
    Decoder(uniform_model, Batches(), ENDLESS).generate(samples)
    assert passes == [1, 1, 1, 2]


@pytest.mark.parametrize(("pack_tokens", "remembered"), [(1024, 8), (1, 4)])
def test_a_turn_reads_only_what_is_new_while_there_is_room_to_remember(uniform_model, pack_tokens, remembered):
    # One pack token gives room for 32: the prompt once, and three tokens of each of four episodes.
    first, memories = diverging([1] * 20, [4] * 8), [Memory() for _ in range(8)]
    Decoder(uniform_model, Batches(pack_tokens), ENDLESS).generate(first, memories)
    kept = [(one, memory) for one, memory in zip(first, memories, strict=True) if memory.prefix]
    assert len(kept) == remembered
    passes = passes_of(uniform_model)
    second = [Sample([*one.prompt, *one.response, 9, 9], 1, [0.5]) for one, _ in kept]
    Decoder(uniform_model, Batches(pack_tokens), ENDLESS).generate(second, [memory for _, memory in kept])
    assert sum(passes) == remembered * 3  # A turn's last token, and the observation.


@pytest.mark.parametrize("seed", range(50))
def test_the_cache_keeps_to_its_room_unless_one_sample_is_larger(seed):
    rng = random.Random(seed)
    batches, groups = Batches(rng.choice([16, 1024, 16384])), rng.randint(1, 600)
    samples, prompt, own = groups * rng.choice([1, 2, 8, 64]), rng.randint(1, 9000), rng.randint(1, 9000)
    prompts, rows = batches.slots(groups, samples, prompt, own)
    assert 1 <= prompts <= rows <= min(samples, batches.rows)
    assert prompts * prompt + rows * own <= max(batches.cache_tokens, prompt + own)
