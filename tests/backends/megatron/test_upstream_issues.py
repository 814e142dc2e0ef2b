"""Public reports of Megatron jobs that failed on their configuration, and the faults of Megatron-LM's own examples."""

import pytest

from tests.helpers import HEADLINE, findings, fixed, job, the_error

QWEN = ("model=qwen3_4b", "backend=megatron")


def test_two_stages_of_eight_experts_on_eight_gpus():
    """https://github.com/THUDM/slime/issues/1818"""
    layout = ("model.parallel.pipeline=2", "model.parallel.expert=8", "hardware=1x8h100")
    found = fixed("layout-not-divisible", "model=qwen3_30b_a3b", "backend=megatron", *layout)
    assert list(found.fix) == ["model.parallel.expert=4"]


def test_a_flag_from_an_old_readme():
    """https://github.com/NVIDIA/Megatron-LM/issues/394"""
    found = the_error(*QWEN, "native.megatron.activations-checkpoint-method=uniform")
    assert found.keys[1] == "model.recompute"


def test_a_decay_that_leaves_out_the_warm_up():
    """https://github.com/NVIDIA/Megatron-LM/issues/2258"""
    schedule = ("optim.schedule=cosine", "run.steps=100", "optim.warmup_steps=10", "algorithm.minibatches=1")
    found = fixed("schedule-ends-early", *QWEN, *schedule, "native.megatron.lr-decay-iters=90")
    assert "last 10 of 100" in found.message
    assert the_error(*QWEN, *schedule, "native.megatron.lr-decay-samples=90").keys[1] == "optim.schedule"


def test_a_recipes_warm_up_in_a_trial_of_ten_steps():
    """https://github.com/NVIDIA-NeMo/Megatron-Bridge/pull/2857"""
    assert fixed("warmup-too-long", *QWEN, "run.steps=10", "optim.warmup_steps=2000").level == "error"


def test_fewer_key_and_value_heads_than_gpus_is_no_longer_a_fault():
    """https://github.com/modelscope/ms-swift/issues/8219 is of 0.15; 0.21.0 repeats the heads."""
    assert job("model=qwen2_5_3b", "backend=megatron", "model.parallel.tensor=8").run.model.architecture.kv_heads == 2


def test_every_gpu_gets_a_process_whatever_slurm_starts():
    """https://github.com/NVIDIA-NeMo/Speech/issues/11480"""
    assert {"--nnodes=2", "--nproc-per-node=8"} <= set(job(*HEADLINE).command.runner)


@pytest.mark.parametrize("split", ["model.parallel.tensor=2", "model.parallel.context=2"])
def test_split_layers_without_one_connection(split):
    """https://github.com/verl-project/verl/pull/7040"""
    unset = (*QWEN, split, "backend.variables.CUDA_DEVICE_MAX_CONNECTIONS=8")
    assert list(fixed("conflict", *unset).fix) == ["backend.variables.CUDA_DEVICE_MAX_CONNECTIONS=1"]
    assert not findings(*unset, "hardware.gpu=b200", level="error")


def test_a_length_that_sequence_parallelism_cannot_split():
    """https://github.com/NVIDIA/Megatron-LM/issues/743. The RL loop pads each row to the limit, so that decides."""
    found = fixed("length-not-divisible", *HEADLINE, "model.parallel.tensor=4", "rollout.max_total_tokens=50341")
    assert list(found.fix) == ["rollout.max_total_tokens=50344"]


@pytest.mark.parametrize(
    ("flag", "code"),
    [
        ("tokenizer-hf-include-special-tokens=true", "moved-key"),
        ("initialize-socket-comms=true", "moved-key"),
        ("env-config=examples/rl/environment_configs/dapo.yaml", "moved-key"),
    ],
)
def test_flags_of_the_example_scripts_that_no_longer_parse(flag, code):
    assert fixed(code, *QWEN, f"native.megatron.{flag}").level == "error"
