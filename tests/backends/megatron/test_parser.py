"""rlrun's arguments before the real megatron-core: it must accept them, and resolve them as intended."""

import itertools
import json
import random

import pytest

from rlrun.config.catalog import Catalog
from rlrun.config.overrides import format_value
from tests.backends.megatron.rig import NEEDING_GPU_PACKAGES, flags_of_the_package, megatron, random_overrides
from tests.helpers import AWKWARD, HEADLINE, job, plan, write

pytestmark = [pytest.mark.heavy, pytest.mark.usefixtures("presets_are_read_once")]

MODELS = sorted({*Catalog().options("model")} - {"hf", "smollm2_135m", "tiny"})
LAYOUTS = {
    "qwen2_5_14b": ["model.parallel.tensor=4"],
    "qwen2_5_32b": ["model.parallel.tensor=8"],
    "qwen3_14b": ["model.parallel.tensor=4"],
    "qwen3_32b": ["model.parallel.tensor=8"],
    "qwen3_30b_a3b": ["model.parallel.expert=8"],
    "llama3_1_70b": ["model.parallel.tensor=8", "model.parallel.pipeline=2"],
}
"""For the models that do not fit one GPU."""


def assert_resolved_as_intended(planned, verdict):
    assert verdict.get("refused") is None, planned.overrides
    run, algorithm, found = planned.run, planned.run.algorithm, verdict["resolved"]
    rollout, optim, parallel = run.rollout, run.optim, run.model.parallel
    length = rollout.max_total_tokens or rollout.max_prompt_tokens + rollout.max_response_tokens
    # How Megatron's loop counts the updates that it takes from one rollout.
    updates = (
        found["grpo_prompts_per_step"]
        * found["grpo_group_size"]
        // found["global_batch_size"]
        * found["grpo_iterations"]
    )
    assert updates == algorithm.minibatches * algorithm.passes
    intended = {
        "grpo_group_size": algorithm.group_size,
        "grpo_prompts_per_step": algorithm.prompts_per_step,
        "grpo_clamp_eps_lower": algorithm.clamp_eps_lower,
        "grpo_clamp_eps_upper": algorithm.clamp_eps_upper,
        "grpo_kl_beta": algorithm.kl_beta,
        "calculate_per_token_loss": algorithm.loss_aggregation == "token_mean",
        "rl_default_temperature": rollout.temperature,
        "seq_length": length,
        "inference_max_seq_length": length,
        "lr": optim.lr,
        "lr_decay_style": optim.schedule,
        "lr_warmup_iters": optim.warmup_steps * updates,
        "train_iters": run.run.steps * updates,
        "save_interval": (run.run.save_every or run.run.steps) * updates,
        "exit_interval": run.run.exit_every and run.run.exit_every * updates,
        "optimizer_cpu_offload": optim.offload,
        "recompute_granularity": "full" if run.model.recompute else run.native_args.get("recompute-granularity"),
        "grpo_entropy_term_weight": algorithm.entropy_bonus,
        "grpo_filter_groups_with_same_reward": algorithm.dynamic_sampling,
        "rl_inference_logprobs_is_correction": algorithm.tis_cap is not None,
        "rl_importance_sampling_truncation_coef": algorithm.tis_cap,
        "rl_default_top_p": rollout.top_p % 1,
        "rl_partial_rollouts": rollout.partial or rollout.asynchronous,
        "weight_decay": optim.weight_decay,
        "clip_grad": optim.grad_clip or 0,
        "adam_beta1": optim.adam_beta1,
        "adam_beta2": optim.adam_beta2,
        "adam_eps": optim.adam_eps,
        "micro_batch_size": optim.micro_batch_size or 1,
        "tensor_model_parallel_size": parallel.tensor,
        "pipeline_model_parallel_size": parallel.pipeline,
        "context_parallel_size": parallel.context,
        "expert_model_parallel_size": parallel.expert,
        "seed": run.run.seed,
        "finetune": False,
        "load": found["save"],
        "attention_dropout": 0,
        "hidden_dropout": 0,
    }
    intended |= intended_model(run.model.architecture)
    assert {name: found[name] for name in intended} == intended, planned.overrides
    if rollout.engine_gpus > 1:
        assert (found["rl_inference_tensor_model_parallel_size"] or parallel.tensor) == rollout.engine_gpus


def intended_model(shape):
    sizes = {
        "num_layers": shape.layers,
        "hidden_size": shape.hidden_size,
        "ffn_hidden_size": shape.ffn_hidden_size,
        "num_attention_heads": shape.attention_heads,
        "num_query_groups": shape.kv_heads,
        "kv_channels": shape.head_dim,
        "untie_embeddings_and_output_weights": not shape.tied_embeddings,
        "num_experts": shape.experts,
        "add_bias_linear": False,
    }
    if shape.family == "nemotron_h":
        return sizes
    if shape.experts:
        sizes |= {"moe_router_topk": shape.experts_per_token, "moe_ffn_hidden_size": shape.expert_ffn_hidden_size}
    return sizes | {
        "tokenizer_type": "HuggingFaceTokenizer",
        "layernorm_epsilon": shape.norm_eps,
        "position_embedding_type": "rope",
        "rotary_base": shape.rope_base,
        "use_rope_scaling": shape.family == "llama",
        "rope_scaling_factor": shape.llama3_rope_factor or 8,
        "add_qkv_bias": shape.family == "qwen2",
        "qk_layernorm": shape.family.startswith("qwen3"),
    }


def test_the_headline_and_its_variations():
    variations = [[], ["env=gsm8k"], ["algorithm.minibatches=4"], ["hardware=4x8h100"], ["hardware=8x8h100"]]
    variations += [
        [f"algorithm.group_size={size}", f"algorithm.minibatches={n}"] for size in (8, 24, 32) for n in (1, 4)
    ]
    jobs = [job(*HEADLINE, *overrides) for overrides in variations]
    jobs.append(
        job(*HEADLINE, f"model.megatron_checkpoint={format_value('/' + AWKWARD)}", "native.megatron.wandb-entity=-a")
    )
    verdicts = megatron(jobs)
    for planned, verdict in zip(jobs, verdicts, strict=True):
        assert_resolved_as_intended(planned, verdict)
    headline = verdicts[0]["resolved"]
    assert (headline["global_batch_size"], headline["seq_length"], headline["rl_default_temperature"]) == (
        1024,
        12000,
        1.2,
    )
    assert verdicts[-1]["resolved"]["pretrained_checkpoint"] == "/" + AWKWARD
    assert verdicts[-1]["resolved"]["wandb_entity"] == "-a"


def test_the_parser_does_refuse_the_scripts_fault():
    (verdict,) = megatron([job(*HEADLINE)], extra=["--model-temperature", "1.2"])
    assert "unrecognized arguments: --model-temperature" in verdict["refused"]


def test_every_model_and_algorithm_that_rlrun_accepts(samples):
    accepted = {}
    for model, algorithm in itertools.product(MODELS, Catalog().options("algorithm")):
        planned = plan(f"model={model}", f"algorithm={algorithm}", "backend=megatron", *LAYOUTS.get(model, ()))
        if not planned.is_refused(launching=False):
            assert "memory" not in [finding.code for finding in planned.all_findings()], model
            accepted[model, algorithm] = planned.runs[0].job
    # Megatron-RL has no other loss, and no spec for that model.
    assert accepted.keys() == {(model, "grpo") for model in MODELS if model != "qwen3_27b"}
    jobs = random.Random(0).sample(list(accepted.values()), samples(6, len(accepted)))
    for planned, verdict in zip(jobs, megatron(jobs), strict=True):
        assert_resolved_as_intended(planned, verdict)


def test_units_switches_and_awkward_paths():
    batch = ("algorithm.prompts_per_step=64", "algorithm.group_size=16", "algorithm.minibatches=4")
    path = f"model.path={format_value('/' + AWKWARD)}"
    (verdict,) = megatron([job("model=qwen3_4b", "backend=megatron", *batch, "algorithm.kl_beta=0.01", path)])
    names = ("global_batch_size", "grpo_kl_beta", "seq_length", "padded_vocab_size", "tokenizer_model")
    assert [verdict["resolved"][name] for name in names] == [256, 0.01, 512 + 1024, 151_936, "/" + AWKWARD]


def test_none_of_the_random_runs_that_rlrun_accepts_is_refused(samples):
    rng, total = random.Random(0), samples(50, 1000)
    plans = [plan(*random_overrides(rng, MODELS)) for _ in range(total)]
    jobs = [planned.runs[0].job for planned in plans if not planned.is_refused(launching=False)]
    # Without Transformer Engine the rig cannot judge FP8 with experts.
    jobs = [one for one in jobs if not (one.run.model.architecture.experts and "--fp8-format" in one.command.args)]
    assert 0.2 < len(jobs) / total < 0.8
    verdicts = list(zip(jobs, megatron(jobs), strict=True))
    assert [(planned.overrides, verdict) for planned, verdict in verdicts if "refused" in verdict] == []
    for planned, verdict in verdicts:
        assert_resolved_as_intended(planned, verdict)


@pytest.mark.slow
def test_no_switch_that_rlrun_accepts_is_refused():
    names = sorted(
        {name for name, (kind, *_) in flags_of_the_package().items() if kind == "bool"} - NEEDING_GPU_PACKAGES
    )
    base = ("model=qwen3_4b", "backend=megatron", "model.parallel.tensor=2", "hardware.gpu_memory_gib=null")
    plans = [plan(*base, f"native.megatron.{name}=true") for name in names]
    jobs = [planned.runs[0].job for planned in plans if not planned.is_refused(launching=False)]
    assert len(jobs) > len(plans) / 2
    refused = [(one.overrides, said) for one, said in zip(jobs, megatron(jobs), strict=True) if "refused" in said]
    assert refused == []


def test_a_run_of_no_steps_has_no_length_and_evaluates():
    (verdict,) = megatron([job(*HEADLINE, "run.steps=0", "run.eval_every=null", "algorithm.minibatches=4")])
    found = verdict["resolved"]
    assert (found["skip_train"], found["no_load_optim"], found["eval_iters"] > 0) == (True, True, True)
    assert (found["train_iters"], found["train_samples"]) == (None, 0)


def test_the_flags_build_the_model_that_the_config_describes():
    sizes = {"num_hidden_layers": 2, "hidden_size": 32, "intermediate_size": 48, "vocab_size": 96}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "rope_theta": 5000.0, "rms_norm_eps": 0.01}
    scaling = {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    scaling["original_max_position_embeddings"] = 8192
    configs = [
        {"model_type": "llama", "head_dim": 32, "rope_scaling": scaling, "max_position_embeddings": 131_072},
        {"model_type": "qwen2", "tie_word_embeddings": True},
        {"model_type": "qwen3", "head_dim": 16},
    ]
    folders = [write(f"{config['model_type']}/config.json", json.dumps(sizes | config)).parent for config in configs]
    gpu_only = ("bf16", "sequence-parallel", "cuda-graph-impl", "rl-persist-cuda-graphs", "attention-backend")
    overrides = ["model=hf", "model.lora.rank=0", "backend=megatron", "env=gsm8k", "hardware=1x1h100"]
    overrides += [f"~native.megatron.{flag}" for flag in gpu_only]
    jobs = [job(*overrides, f"model.path={folder}") for folder in folders]
    unfused = ("rope-fusion", "masked-softmax-fusion", "bias-swiglu-fusion", "gradient-accumulation-fusion")
    on_cpu = ["--transformer-impl=local", "--use-cpu-initialization", "--no-persist-layer-norm"]
    on_cpu += [f"--no-{name}" for name in unfused]
    assert megatron(jobs, on_cpu, "megatron_model.py") == [{"difference": pytest.approx(0, abs=1e-4)}] * len(configs)
