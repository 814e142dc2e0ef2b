"""Public reports against NovaSky-AI/SkyRL, each in its own small form."""

import pytest

from tests.helpers import findings, fixed, job, plan
from tests.rigs.skyrl_client import ask, resolved

SKYRL = ("backend=skyrl", "model=qwen3_4b", "env=gsm8k", "hardware=1x8h100")


def verdict(*overrides):
    """What SkyRL's validator says to a run's arguments, whether or not rlrun would launch it."""
    (run,) = plan(*SKYRL, *overrides).runs
    return ask("0.4.0", args=run.job.command.args).get("refusal")


@pytest.mark.parametrize("prompts", [2, 4])
def test_issue_1609_a_batch_that_six_gpus_cannot_share(prompts):
    batch = (f"algorithm.prompts_per_step={prompts}", "algorithm.group_size=4", "algorithm.minibatches=1")
    assert verdict("hardware.gpus_per_node=6", *batch) is None
    fixed("batch-not-divisible", *SKYRL, "hardware.gpus_per_node=6", *batch)


def test_pull_1317_an_evaluation_key_does_not_reset_the_evaluations_length():
    overrides = ("rollout.max_response_tokens=8192", "native.skyrl.generator.eval_sampling_params.top_k=20")
    config = resolved(job(*SKYRL, *overrides))
    evaluation = [config[f"generator.eval_sampling_params.{key}"] for key in ("max_generate_length", "temperature")]
    assert evaluation == [8192, 0]


def test_pull_1230_a_colocated_critic_without_its_gpus():
    critic = ("native.skyrl.trainer.critic.model.path=/critic", "native.skyrl.trainer.critic_mini_batch_size=16")
    assert verdict(*critic) is None
    fixed("conflict", *SKYRL, *critic)


def test_pull_1230_a_colocated_reference_has_the_policys_gpus():
    config = resolved(job(*SKYRL, "hardware=2x8h100", "algorithm.kl_beta=0.01"))
    assert [config[f"trainer.placement.ref_num_{what}"] for what in ("nodes", "gpus_per_node")] == [2, 8]


def test_pull_1230_a_new_key_for_the_old_entry_point():
    fixed("moved-key", *SKYRL, "backend.version=0.3.1", "native.skyrl.generator.inference_engine.max_num_seqs=64")


def test_pull_2005_the_wandb_logger_wants_its_key_even_offline(monkeypatch):
    overrides = (*SKYRL, "native.skyrl.trainer.logger=wandb")
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.delenv("WANDB_API_KEY", raising=False)
    fixed("missing-secret", *overrides)
    monkeypatch.setenv("WANDB_API_KEY", "not-a-real-key")
    assert not findings(*overrides, code="missing-secret")


def test_pull_1968_packing_without_flash_attention():
    assert verdict("native.skyrl.trainer.flash_attn=false") is None
    fixed("conflict", *SKYRL, "native.skyrl.trainer.flash_attn=false")


@pytest.mark.parametrize(
    "overrides",
    [
        pytest.param("native.skyrl.trainer.eval_batch_size=7", id="issue 1583"),
        pytest.param("algorithm.dynamic_sampling=true run.epochs=2", id="pull 2228"),
        pytest.param(
            "native.skyrl.generator.step_wise_trajectories=true algorithm.prompts_per_step=64 algorithm.minibatches=1 "
            "algorithm.group_size=8 rollout.max_turns=4 rollout.max_total_tokens=8192 env=native "
            "env.train_data=/a.parquet env.eval_data=/a.parquet native.skyrl.environment.env_class=search",
            id="issue 1501",
        ),
    ],
)
def test_what_skyrl_has_mended_raises_no_alarm(overrides):
    assert not findings(*SKYRL, *overrides.split(), level="error")
    assert verdict(*overrides.split()) is None
