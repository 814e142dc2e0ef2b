import copy
import random
from collections import Counter

import pytest
import torch

from rlrun.backends.embedded.batches import Batches
from rlrun.embedded.layouts import PaddedLayout, TrieLayout, can_share_prefixes
from rlrun.embedded.samples import Sample, Sampler
from rlrun.embedded.trie import Trie, TrieAttention

pytestmark = pytest.mark.heavy

SHARING = ["llama", "qwen2", "qwen3", "gpt2", "deepseek_v3"]
PADDED_ONLY = ["mistral", "gemma2", "bloom", "mamba"]


def requests(seed=0):
    """Groups whose prompts overlap; one prompt is even the start of another."""
    rng = random.Random(seed)
    prompts = [[1, 2, 3], [1, 2, 3, 4, 5], [1, 2, 9, 9], [7], [rng.randrange(1, 32) for _ in range(11)]]
    return [Sample(prompt, 6, [rng.random() for _ in range(6)]) for prompt in prompts for _ in range(8)]


def alone(model, sample, temperature):
    """The plainest way: one sequence, no mask, no cache."""
    tokens = torch.tensor([[*sample.prompt, *sample.response]], device=model.device)
    logits = model(tokens).logits[0, len(sample.prompt) - 1 : -1]
    return (logits / temperature).log_softmax(-1)[range(len(sample.response)), sample.response]


def gradient(model, loss):
    return torch.cat([part.flatten() for part in torch.autograd.grad(loss, list(model.parameters()))])


# Past its window, Doge breaks ties by the row's length, so it has no one right answer for the next test.
@pytest.mark.parametrize("family", [*SHARING, *PADDED_ONLY, "doge"])
def test_only_models_that_can_share_prefixes_do(small_model, family):
    assert can_share_prefixes(small_model(family)) == (family in SHARING)


@pytest.mark.parametrize("device", ["cpu", *["cuda"] * torch.cuda.is_available()])
@pytest.mark.parametrize("pack_tokens", [12, 1024])
@pytest.mark.parametrize(
    ("family", "kind"),
    [(family, TrieLayout) for family in SHARING]
    + [(family, PaddedLayout) for family in ["llama", "gpt2", *PADDED_ONLY]],
)
def test_sampling_and_gradients_equal_those_of_one_sequence_alone(small_model, family, kind, pack_tokens, device):
    model, samples = small_model(family).to(device), requests()
    layout = kind(model, Batches(pack_tokens))
    with torch.no_grad():
        layout.generate(samples, Sampler(frozenset({0, 5}), temperature=0.7))
    assert len({len(sample.response) for sample in samples}) > 1
    assert all({0, 5}.isdisjoint(sample.response[:-1]) for sample in samples)

    expected = torch.cat([alone(model, sample, 0.7) for sample in samples])
    found = torch.cat([layout.log_probs(pack, 0.7) for pack in layout.packs(samples)])
    noted = torch.tensor([log_prob for sample in samples for log_prob in sample.log_probs], device=device)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(noted, expected, atol=1e-4, rtol=0)
    weights = torch.randn_like(expected)
    ours, theirs = gradient(model, found @ weights), gradient(model, expected @ weights)
    assert (ours - theirs).norm() < 1e-5 * theirs.norm()


def test_both_layouts_draw_the_same_samples_whatever_the_model_ships_with(small_model):
    model, as_trie = small_model("llama"), requests()
    model.generation_config.repetition_penalty, model.generation_config.top_k = 5.0, 2
    as_rows, sampler = copy.deepcopy(as_trie), Sampler(frozenset({0}), top_p=0.9)
    with torch.no_grad():
        TrieLayout(model, Batches()).generate(as_trie, sampler)
        PaddedLayout(model, Batches()).generate(as_rows, sampler)
    assert [sample.response for sample in as_trie] == [sample.response for sample in as_rows]
    assert model.generation_config.repetition_penalty == 5.0


def test_a_trie_holds_each_prefix_once_and_shows_a_token_its_ancestors():
    trie = Trie()
    assert [trie.add(tokens) for tokens in ([5, 6, 7], [5, 6, 8], [9])] == [[0, 1, 2], [0, 1, 3], [4]]
    assert trie.depths == [0, 1, 2, 2, 0]
    # With equal scores, a node's output is the mean of the values that it sees.
    zeros = torch.zeros(1, 5, 5)
    seen = TrieAttention(trie, torch.device("cpu"))(zeros, zeros, torch.eye(5)[None], 1.0)[:, 0]
    assert [row.nonzero().flatten().tolist() for row in seen] == [[0], [0, 1], [0, 1, 2], [0, 1, 3], [4]]


def test_packs_keep_to_their_limits(small_model):
    samples = [Sample([1, 2, 3, 4], response=[token, 1, 1]) for token in range(20)]
    model = small_model("llama")
    assert [len(pack) for pack in TrieLayout(model, Batches(4 + 2 * 8)).packs(samples)] == [8, 8, 4]
    assert [len(pack) for pack in PaddedLayout(model, Batches(6 * 9)).packs(samples)] == [9, 9, 2]
    assert [len(pack) for pack in TrieLayout(model, Batches(1024, 15)).packs(samples)] == [15, 5]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, {0: 100, 1: 500, 3: 300, 4: 100}),
        ({"top_p": 0.75}, {1: 625, 3: 375}),
        ({"temperature": 0.5}, {0: 1000 / 36, 1: 25000 / 36, 3: 250, 4: 1000 / 36}),
        ({"greedy": True}, {1: 1000}),
    ],
)
def test_tokens_are_drawn_in_proportion(settings, expected):
    samples = [Sample([1], 1, [number / 1000]) for number in range(1000)]
    logits = torch.tensor([[0.1, 0.5, 0.0, 0.3, 0.1, 0.0]]).log()
    Sampler(frozenset(), **settings).extend(samples, logits, [0] * 1000)
    assert Counter(sample.response[0] for sample in samples) == pytest.approx(expected, abs=1.01)
