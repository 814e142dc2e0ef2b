"""Counts from a shape, against the real models on torch's meta device."""

import json
import random

import peft
import pytest
import torch
import transformers

from rlrun.config.architecture import from_hf_config
from rlrun.memory.sizes import EXACT_FAMILIES, sizes_of
from tests.config.test_architecture import PRESETS
from tests.helpers import plan


def random_config(family, rng):
    kv_heads, width = rng.choice([1, 2, 4]), 256 * rng.randint(1, 3)
    heads, layers = kv_heads * rng.choice([2, 4]), rng.randint(4, 9)
    settings = {
        "num_hidden_layers": layers,
        "hidden_size": width,
        "intermediate_size": rng.randint(100, 900),
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": 128 * rng.randint(1, 2),
        "vocab_size": rng.randint(100, 900),
        "tie_word_embeddings": family != "nemotron_h" and rng.random() < 0.5,
    }
    experts = rng.randint(2, 9)
    if family == "mixtral":
        settings["num_local_experts"] = experts
    elif family == "qwen3_moe":
        settings |= {"num_experts": experts, "num_experts_per_tok": 2, "moe_intermediate_size": rng.randint(10, 90)}
    elif family == "nemotron_h":
        pattern = "M*-" + "".join(rng.choices("M*-", k=layers - 3))
        settings |= {"hybrid_override_pattern": pattern, "mamba_num_heads": width // 32}
        settings["ssm_state_size"] = rng.choice([16, 128, 256])
    elif family == "qwen3_5":
        settings["linear_num_value_heads"] = heads * settings["head_dim"] // 128
        return transformers.Qwen3_5Config(text_config=settings, tie_word_embeddings=settings["tie_word_embeddings"])
    return transformers.AutoConfig.for_model(family, **settings)


def built(config):
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(config.get_text_config())


def shape_of(config):
    return from_hf_config(json.loads(config.to_json_string()))


@pytest.mark.parametrize("family", EXACT_FAMILIES)
def test_the_count_is_the_real_models(family, samples):
    rng = random.Random(family)
    for _ in range(samples(3, 12)):
        config = random_config(family, rng)
        assert sizes_of(shape_of(config)).parameters == built(config).num_parameters(), config


@pytest.mark.parametrize("preset", PRESETS)
def test_a_presets_count_is_its_stated_one(preset):
    """test_architecture holds the stated one to the real model."""
    shape = plan(f"model={preset}").runs[0].job.run.model.architecture
    assert sizes_of(shape.model_copy(update={"parameters": None})).parameters == shape.parameters


def test_nemotron():
    assert plan("model=nemotron5_56b").runs[0].memory.parameters == 56_324_350_464


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3", "qwen3_5"])
def test_the_adapters_are_pefts(family):
    config = random_config(family, random.Random(0))
    with torch.device("meta"):
        adapted = peft.get_peft_model(built(config), peft.LoraConfig(r=8, target_modules="all-linear"))
    assert 8 * sizes_of(shape_of(config)).body.adapter_weights == adapted.get_nb_trainable_parameters()[0]


@pytest.mark.parametrize("family", ["gpt2", "gpt_neox", "phi3", "gemma2", "olmo2", "deepseek_v3"])
def test_another_family_is_counted_roughly(family):
    config = transformers.AutoConfig.for_model(family)
    assert sizes_of(shape_of(config)).parameters == pytest.approx(built(config).num_parameters(), rel=0.1)


def test_a_stated_count_stands_for_a_family_that_is_not_known():
    shape = shape_of(transformers.AutoConfig.for_model("phi3")).model_copy(update={"parameters": 10**10})
    assert sizes_of(shape).parameters == pytest.approx(10**10)


def test_the_cache_is_what_transformers_keeps():
    config = random_config("qwen3", random.Random(0))
    cache = transformers.AutoModelForCausalLM.from_config(config)(torch.zeros(1, 5, dtype=int)).past_key_values
    kept = sum(layer.keys.numel() + layer.values.numel() for layer in cache.layers)
    assert 5 * sizes_of(shape_of(config)).body.cached == kept
