"""The model flags and layout rules that Megatron-RL and slime share."""

import json

import pytest

from rlrun.backends.checks import data_parallel
from rlrun.backends.mapping import as_flags
from rlrun.backends.mcore.checks import UNEVEN_STAGES
from rlrun.backends.mcore.translate import shape_settings
from tests.helpers import findings, fixed, job, megatron_flags, plan, the_error, write

QWEN2 = {
    "model_type": "qwen2",
    "num_hidden_layers": 28,
    "hidden_size": 3584,
    "intermediate_size": 18944,
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
    "vocab_size": 152064,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e6,
}
FIRST, LAST = (f"native.megatron.{name}" for name in UNEVEN_STAGES)


def shape_flags(*overrides):
    arguments = as_flags(shape_settings(plan("backend=megatron", *overrides).runs[0].job.run))
    return megatron_flags([word for argument in arguments for word in argument.words])


def from_folder(config):
    folder = write("weights/config.json", json.dumps(config)).parent
    return "model=hf", f"model.path={folder}", "model.lora.rank=0", "env=gsm8k", "hardware=1x8h100", "backend=megatron"


def test_qwen3_27b_has_the_flags_of_slimes_script():
    script = """
        --spec slime_plugins.models.qwen3_5 get_qwen3_5_spec --num-layers 64 --hidden-size 5120
        --ffn-hidden-size 17408 --num-attention-heads 24 --group-query-attention --num-query-groups 4
        --kv-channels 256 --vocab-size 248320 --untie-embeddings-and-output-weights --swiglu --disable-bias-linear
        --normalization RMSNorm --norm-epsilon 1e-06 --apply-layernorm-1p --qk-layernorm --use-gated-attention
        --attention-output-gate --position-embedding-type rope --rotary-base 10000000 --rotary-percent 0.25
    """
    assert shape_flags("model=qwen3_27b") == megatron_flags(script.split())


def test_a_folder_gets_the_flags_of_its_preset():
    assert job(*from_folder(QWEN2))
    assert shape_flags(*from_folder(QWEN2)) == shape_flags("model=qwen2_5_7b")


@pytest.mark.parametrize(
    ("config", "code", "named"),
    [
        (QWEN2 | {"model_type": "gemma2"}, "unknown-family", "family gemma2"),
        ({"model_type": "gpt2", "n_layer": 2, "n_embd": 64, "n_head": 4}, "unknown-family", "family gpt2"),
        (QWEN2 | {"model_type": "qwen3_5"}, "unknown-family", "family qwen3_5"),
        ({}, "unknown-family", "no model.architecture"),
        (QWEN2 | {"rope_scaling": {"type": "yarn", "factor": 4}}, "unknown-architecture", "yarn rope scaling"),
    ],
)
def test_what_flags_cannot_build_is_refused_by_name(config, code, named):
    found = the_error(*from_folder(config))
    assert found.code == code
    assert named in found.message


@pytest.mark.parametrize(
    "overrides",
    [
        ["model=qwen2_5_7b", "model.parallel.tensor=8"],  # 28 heads
        ["model=llama3_2_3b", "model.parallel.tensor=3", "hardware=6x8h100", "algorithm.prompts_per_step=96"],
        ["model=qwen3_4b", "model.parallel.pipeline=8"],  # 36 layers
        ["model=qwen3_4b", "model.parallel.pipeline=4", f"{FIRST}=8"],
        ["model=qwen3_4b", "model.parallel.pipeline=2", f"{FIRST}=20", f"{LAST}=20"],
        ["model=qwen3_4b", f"{FIRST}=36"],
        ["model=qwen3_4b", "model.parallel.expert=2"],
        ["model=qwen3_30b_a3b", "model.parallel.expert=3"],
        ["model=qwen3_30b_a3b", "model.parallel.expert=8", "model.parallel.pipeline=2", "hardware=1x8h100"],
    ],
)
def test_a_layout_that_does_not_divide_is_refused_with_a_fix(overrides):
    assert fixed("layout-not-divisible", "backend=megatron", *overrides) == the_error("backend=megatron", *overrides)


def test_uneven_stages_take_layers_that_the_stages_do_not_divide():
    layout = ("model=qwen3_4b", "backend=megatron", "model.parallel.pipeline=8")
    assert job(*layout, f"{FIRST}=1")
    assert job(*layout, f"{FIRST}=3", f"{LAST}=3")


def test_gpus_that_only_generate_hold_no_replica():
    def replicas(*overrides):
        return data_parallel(plan("model=qwen3_4b", "model.parallel.tensor=2", *overrides).runs[0].job.run)

    assert [replicas("backend=megatron", f"rollout.separate_gpus={n}") for n in (0, 4, 5, 8)] == [4, 2, None, None]


def test_a_rope_factor_that_the_builder_drops_is_reported():
    assert findings("model=llama3_2_1b", "backend=slime", code="rope-scaling-differs")
    assert not findings("model=llama3_1_8b", "backend=slime", code="rope-scaling-differs")
    assert not findings("model=llama3_2_1b", "backend=megatron", code="rope-scaling-differs")
