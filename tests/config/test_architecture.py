"""The presets' shapes against the real transformers models, and what is read from a config.json."""

import json

import pytest
import torch
import transformers

from rlrun.config.architecture import from_hf_config
from rlrun.config.catalog import Catalog
from tests.helpers import job, plan

PRESETS = sorted({*Catalog().options("model")} - {"hf", "smollm2_135m", "tiny"})
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
OLD_STYLE = {
    "model_type": "llama",
    "num_hidden_layers": 2,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_attention_heads": 4,
    "rope_theta": 500000.0,
    "rope_scaling": None,
}
MOE = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "norm_topk_prob": True}


def hf_config(shape):
    settings = {
        "num_hidden_layers": shape.layers,
        "hidden_size": shape.hidden_size,
        "intermediate_size": shape.ffn_hidden_size,
        "num_attention_heads": shape.attention_heads,
        "num_key_value_heads": shape.kv_heads,
        "head_dim": shape.head_dim,
        "tie_word_embeddings": shape.tied_embeddings,
    }
    if shape.family == "nemotron_h":
        mamba = {"ssm_state_size": shape.mamba_state_dim, "mamba_num_heads": 2 * shape.hidden_size // 64}
        return transformers.NemotronHConfig(hybrid_override_pattern=shape.layer_pattern, **mamba, **settings)
    rope = {"rope_type": "default", "rope_theta": float(shape.rope_base)}
    if shape.llama3_rope_factor:
        rope |= LLAMA3_ROPE | {"factor": shape.llama3_rope_factor}
    if shape.rope_fraction:
        rope["partial_rotary_factor"] = shape.rope_fraction
    settings |= {"vocab_size": shape.vocab_size, "max_position_embeddings": shape.context_tokens}
    settings |= {"rms_norm_eps": shape.norm_eps, "rope_parameters": rope}
    if shape.experts:
        settings |= MOE | {"num_experts": shape.experts, "num_experts_per_tok": shape.experts_per_token}
        settings["moe_intermediate_size"] = shape.expert_ffn_hidden_size
    if shape.family == "qwen3_5":
        return transformers.Qwen3_5Config(text_config={"linear_num_value_heads": 48, **settings})
    return transformers.AutoConfig.for_model(shape.family, **settings)


@pytest.mark.parametrize("preset", PRESETS)
def test_a_preset_is_the_real_model_and_its_config_reads_back(preset):
    shape = plan(f"model={preset}", "backend=megatron").runs[0].job.run.model.architecture
    config = hf_config(shape)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config.get_text_config())
    assert model.num_parameters() == shape.parameters

    read = from_hf_config(json.loads(config.to_json_string()))
    # Nemotron's launch script leaves these to the tokenizer and to Megatron's defaults.
    unstated = {"vocab_size", "context_tokens", "norm_eps"} if shape.family == "nemotron_h" else set()
    assert read.model_dump(exclude={"parameters", *unstated}) == shape.model_dump(exclude={"parameters", *unstated})


@pytest.mark.parametrize("preset", [name for name in PRESETS if name != "qwen3_27b"])
def test_a_preset_plans_as_it_is(preset):
    assert job(f"model={preset}").run.model.name == preset


def test_an_older_file_has_its_rope_at_the_top_and_may_leave_out_the_heads():
    shape = from_hf_config(OLD_STYLE | {"rope_scaling": LLAMA3_ROPE})
    assert (shape.rope_base, shape.llama3_rope_factor, shape.undescribed) == (500_000, 8, None)
    assert (shape.kv_heads, shape.head_dim, shape.norm_eps) == (4, 16, transformers.LlamaConfig().rms_norm_eps)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"rope_scaling": {"type": "yarn", "factor": 4.0}}, "yarn rope scaling"),
        ({"rope_scaling": LLAMA3_ROPE | {"high_freq_factor": 2}}, "high_freq_factor=2"),
        ({"rope_theta": 10000.5}, "rope_theta=10000.5"),
        ({"use_sliding_window": True, "sliding_window": 128}, "use_sliding_window=True"),
        ({"use_sliding_window": False, "sliding_window": 128}, None),
        ({"attention_bias": True, "mlp_bias": True}, "attention_bias=True, mlp_bias=True"),
        ({"hidden_act": "gelu"}, "hidden_act=gelu"),
        (MOE, None),
        (MOE | {"mlp_only_layers": [0]}, "mlp_only_layers=[0]"),
        (MOE | {"decoder_sparse_step": 2}, "decoder_sparse_step=2"),
        (MOE | {"norm_topk_prob": False}, "norm_topk_prob=False"),
        ({"hybrid_override_pattern": "ME"}, "expert layers in a hybrid"),
        ({"hybrid_override_pattern": "M*", "mamba_num_heads": 3}, "mamba_num_heads=3"),
        ({"quantization_config": {"bits": 4}}, "quantised weights"),
    ],
)
def test_what_the_keys_cannot_say_is_named(change, named):
    assert from_hf_config(OLD_STYLE | change).undescribed == named


@pytest.mark.parametrize("family", ["gpt2", "opt", "bloom", "gemma3", "mixtral", "t5"])
def test_other_families_are_known_by_name(family):
    assert from_hf_config(json.loads(transformers.AutoConfig.for_model(family).to_json_string())).family == family


@pytest.mark.parametrize("junk", [None, 0, -1, 1.5, float("nan"), float("inf"), True, "", "x", [], [[]], {"a": 1}])
def test_no_content_raises(junk):
    whole = OLD_STYLE | MOE
    for key in [*whole, "text_config", "rope_parameters", "layers_block_type", "partial_rotary_factor", "head_dim"]:
        shape = from_hf_config(whole | {key: junk})
        assert shape is None or shape.hidden_size == 64
    assert from_hf_config({}) is None
