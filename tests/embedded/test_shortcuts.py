"""Each shortcut of the trainer, against the plain computation that it stands for."""

import copy
import random

import peft
import pytest
import torch

from rlrun.backends.embedded.batches import Batches
from rlrun.config.schema import Lora
from rlrun.embedded.layouts import PaddedLayout, TrieLayout, can_share_prefixes
from rlrun.embedded.packed import PackedWeights
from rlrun.embedded.policy import with_adapters
from rlrun.embedded.samples import Sample, Sampler, log_probs_at
from rlrun.probe import machine
from tests.embedded.test_layouts import PADDED_ONLY, SHARING, requests

pytestmark = pytest.mark.heavy


def gradient(model, loss):
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    return torch.cat([part.flatten() for part in torch.autograd.grad(loss, weights)])


def scored(layout, samples, autocast=False):
    """The log-probabilities, and the gradient of a fixed mixture of them."""
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        found = layout.log_probs(samples, 0.7)
    mixture = torch.randn(len(found), generator=torch.Generator().manual_seed(0))
    return found.detach(), gradient(layout.model, found @ mixture)


def drawn(model):
    samples = requests()
    with torch.no_grad():
        TrieLayout(model, Batches()).generate(samples, Sampler(frozenset({0}), 0.7))
    return samples


def distance(found, expected):
    return ((found - expected).norm() / expected.norm()).item()


@pytest.mark.parametrize("family", SHARING)
@pytest.mark.parametrize(("name", "value"), [("CPU_BLOCK", 7), ("CPU_BLOCK", 1000), ("MAX_SCORES", 0)])
def test_attention_in_blocks_gives_the_padded_gradients(small_model, monkeypatch, family, name, value):
    monkeypatch.setattr(f"rlrun.embedded.trie.{name}", value)
    model = small_model(family)
    samples = drawn(model)
    fast, plain = (scored(kind(model, Batches()), samples) for kind in (TrieLayout, PaddedLayout))
    sampled = torch.tensor([log_prob for sample in samples for log_prob in sample.log_probs])
    assert max(distance(sampled, plain[0]), *map(distance, fast, plain)) < 1e-5


@pytest.mark.parametrize("family", SHARING)
@pytest.mark.parametrize("weights", [torch.float32, torch.bfloat16])
def test_in_bf16_a_trie_is_as_near_to_fp32_as_padded_rows_are(small_model, family, weights):
    exact = small_model(family).to(weights).float()
    model, samples = copy.deepcopy(exact).to(weights), drawn(exact)
    truth = scored(PaddedLayout(exact, Batches()), samples)[1]
    fast, plain = (scored(kind(model, Batches()), samples, autocast=True)[1] for kind in (TrieLayout, PaddedLayout))
    assert distance(fast, truth) < 2 * distance(plain, truth) < 0.2


@pytest.mark.parametrize("family", SHARING + PADDED_ONLY)
def test_bf16_weights_do_not_change_which_models_share_prefixes(small_model, family):
    assert can_share_prefixes(small_model(family).bfloat16()) == (family in SHARING)


@pytest.mark.filterwarnings("ignore:fan_in_fan_out", "ignore:target_parameters")
@pytest.mark.parametrize("family", SHARING)
def test_adapters_compute_what_pefts_do(small_model, family):
    ours, theirs = small_model(family), small_model(family)
    adapted = with_adapters(ours, Lora(rank=4, alpha=12))
    peft.get_peft_model(theirs, peft.LoraConfig(r=4, lora_alpha=12, target_modules="all-linear"))
    with torch.no_grad():
        for weight in (weight for weight in ours.parameters() if weight.requires_grad):
            weight.normal_(std=0.1)
    theirs.load_state_dict(ours.state_dict())
    samples = drawn(ours)
    assert (
        max(
            map(
                distance, scored(TrieLayout(ours, Batches()), samples), scored(PaddedLayout(theirs, Batches()), samples)
            )
        )
        < 1e-5
    )
    with adapted.disable_adapter():
        without = TrieLayout(ours, Batches()).log_probs(samples, 1)
    assert distance(without, PaddedLayout(small_model(family), Batches()).log_probs(samples, 1)) < 1e-5


@pytest.mark.parametrize("seed", range(20))
def test_log_probs_in_chunks_equal_those_of_the_whole_table(monkeypatch, seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    monkeypatch.setattr("rlrun.embedded.samples.CPU_CHUNK", rng.choice([1, 40, 10_000]))
    logits = (4 * torch.randn(rng.randint(1, 9), rng.randint(2, 30))).requires_grad_()
    places, mixture, temperature = torch.randint(logits.numel(), (25,)), torch.randn(25), rng.choice([0.6, 1, 1.5])
    found = log_probs_at(logits, places, temperature)
    expected = (logits / temperature).log_softmax(dim=1).flatten()[places]
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(one @ mixture, logits) for one in (found, expected)))


def test_the_small_gradient_of_a_likely_token_survives_bf16():
    logits = torch.tensor([[8.0, 0.0]], dtype=torch.bfloat16, requires_grad=True)
    log_probs_at(logits, torch.tensor([0]), 1).backward()
    rest = torch.tensor(-8.0).sigmoid().item()
    assert logits.grad[0].tolist() == pytest.approx([rest, -rest], rel=0.01)


def test_chunks_do_not_change_what_is_drawn(small_model, monkeypatch):
    model = small_model("llama")
    whole = drawn(model)
    monkeypatch.setattr("rlrun.embedded.samples.CPU_CHUNK", 3 * model.config.vocab_size)
    assert drawn(model) == whole


@pytest.mark.parametrize(("samples", "prompt", "response"), [(600, 3, 2), (100, 120, 2), (70, 3, 128)])
def test_no_pass_grows_with_the_batch(small_model, samples, prompt, response):
    model, rng, passes = small_model("llama"), random.Random(0), []
    model.register_forward_pre_hook(lambda _, __, named: passes.append(named["input_ids"].numel()), with_kwargs=True)
    batch = [
        Sample(rng.choices(range(32), k=prompt), response, [rng.random() for _ in range(response)])
        for _ in range(samples)
    ]
    layout = TrieLayout(model, Batches(256))
    with torch.no_grad():
        layout.generate(batch, Sampler(frozenset()))
        for pack in layout.packs(batch):
            layout.log_probs(pack, 1)
    assert max(passes) <= 256


@pytest.mark.skipif(not machine.has_bf16(), reason="this processor has no bf16 instructions")
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("rank", [0, 4])
@pytest.mark.parametrize("family", ["qwen2", "gpt2"])
@torch.no_grad()
def test_packed_weights_follow_training_and_leave_the_model_as_it_was(small_model, family, rank):
    model, tokens = small_model(family), torch.tensor([[1, 2, 3, 4]])
    for name, weight in model.named_parameters():
        if name.endswith("bias"):
            weight.normal_()
    if rank:
        with_adapters(model, Lora(rank=rank, alpha=12))
    packed, seen = PackedWeights(model), []
    for _ in range(2):
        with torch.autocast("cpu", torch.bfloat16), packed.in_use():
            seen.append(model(tokens).logits.float())
        with torch.enable_grad():
            plain = model(tokens).logits
            assert gradient(model, plain.sum()).any()
        assert distance(seen[-1], plain) < 0.03
        for weight in (weight for weight in model.parameters() if weight.requires_grad):
            weight.add_(torch.randn_like(weight), alpha=0.1)
    assert distance(*seen) > 0.2


@pytest.mark.parametrize("has_bf16", [False, True])
def test_a_cpu_uses_bf16_if_it_has_it_and_the_model_is_not_tiny(trainer, monkeypatch, has_bf16):
    monkeypatch.setattr(machine, "has_bf16", lambda: has_bf16)
    assert trainer("model.architecture.ffn_hidden_size=16384").policy.low_precision == has_bf16
    assert not trainer().policy.low_precision


@pytest.mark.parametrize("rank", [0, 4])
def test_a_branch_of_a_tiny_model_computes_in_fp32_like_its_parent(trainer, monkeypatch, rank):
    """Its plan knows no vocabulary, and so takes it for a model of 17 million weights."""
    monkeypatch.setattr(machine, "has_bf16", lambda: True)
    parent = trainer("run.steps=1", "algorithm.prompts_per_step=4")
    parent.train()
    policy = trainer("run.init_from=tiny-copy@1", f"model.lora.rank={rank}").policy
    assert not policy.low_precision
    weights = policy.model.get_input_embeddings().weight
    torch.testing.assert_close(weights, parent.policy.model.get_input_embeddings().weight, atol=0, rtol=0)
