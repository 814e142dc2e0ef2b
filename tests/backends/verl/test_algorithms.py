"""PPO, native algorithms, and models with GPUs of their own."""

import pytest

from tests.backends.verl.runs import ACTOR, QWEN, values_of
from tests.helpers import findings, fixed, job, plan, the_error

REMAX = ("algorithm.baseline=native", "native.verl.algorithm.adv_estimator=remax")
SAPO = ("algorithm.policy_loss=native", f"native.verl.{ACTOR}.policy_loss.loss_mode=sapo")
TEACHER = ("hardware=2x8h100", "native.verl.distillation.enabled=true")


def test_ppo_has_a_critic_whose_keys_are_the_users():
    values = values_of("algorithm=ppo", "native.verl.critic.optim.lr=3e-5", "native.verl.algorithm.lam=0.95")
    assert (values["algorithm.adv_estimator"], values["critic.model.path"]) == (
        "gae",
        values["actor_rollout_ref.model.path"],
    )
    assert (values["critic.optim.lr"], values["algorithm.lam"]) == (3e-5, 0.95)
    assert findings(*QWEN, "algorithm=ppo", "native.verl.critic.optim.lr=3e-5", code="ignored-key") == []


@pytest.mark.parametrize(
    "critic", [["algorithm=ppo"], ["algorithm.baseline=native", "native.verl.algorithm.adv_estimator=gae"]]
)
def test_a_critic_doubles_a_checkpoint(critic):
    alone, both = (plan(*QWEN, *more).runs[0].memory.checkpoint_bytes for more in ([], critic))
    assert both == 2 * alone


def test_native_keys_decide_the_algorithm_and_the_plan_names_them(train):
    values = values_of(*REMAX, *SAPO, f"native.verl.{ACTOR}.loss_agg_mode=token-sum", "algorithm.clamp_eps_upper=0.3")
    assert (values["algorithm.adv_estimator"], values[f"{ACTOR}.policy_loss.loss_mode"]) == ("remax", "sapo")
    assert (values[f"{ACTOR}.loss_agg_mode"], values[f"{ACTOR}.clip_ratio_high"]) == ("token-sum", 0.3)
    assert "algorithm.adv_estimator=remax (native, not portable)" in train(*QWEN, *REMAX, "--dry-run").out


def test_native_needs_its_key_and_the_key_needs_native():
    assert the_error(*QWEN, REMAX[0]).code == "missing-value"
    assert fixed("native-key-taken", *QWEN, REMAX[1]).fix == (REMAX[0],)
    assert fixed("bad-value", *QWEN, REMAX[0], "native.verl.algorithm.adv_estimator=remaxx").fix == (REMAX[1],)


@pytest.mark.parametrize("backend", ["skyrl", "slime", "megatron", "embedded"])
def test_a_native_algorithm_cannot_move(backend):
    moved = plan("model=qwen3_8b", f"backend=verl,{backend}", *REMAX, multirun=True, allow_left_behind=True).runs[1]
    assert ("algorithm.baseline",) in [found.keys for found in moved.findings if found.level == "error"]


def test_a_teacher_gets_the_reserved_gpus_and_the_policy_the_rest():
    assert fixed("ray-too-small", *QWEN, *TEACHER).fix == ("hardware.reserved_gpus=8",)
    values = values_of(*TEACHER, "hardware.reserved_gpus=8")
    assert [
        values[f"{pool}.{size}"] for pool in ("trainer", "distillation") for size in ("nnodes", "n_gpus_per_node")
    ] == [1, 8, 1, 8]
    assert job(*QWEN, *TEACHER, "hardware.reserved_gpus=8").run.hardware.gpus == 16
    assert (
        the_error(*QWEN, *TEACHER, "hardware.reserved_gpus=8", "native.verl.distillation.nnodes=2").code
        == "ray-too-small"
    )


def test_a_reward_model_can_share_a_node_with_the_policy():
    model = [f"native.verl.reward.reward_model.{name}=true" for name in ("enable", "enable_resource_pool")]
    values = values_of("hardware=1x8h100", *model, "hardware.reserved_gpus=4")
    assert (values["trainer.n_gpus_per_node"], values["reward.reward_model.n_gpus_per_node"]) == (4, 4)
    fixed("no-effect", *QWEN, "hardware=1x8h100", "hardware.reserved_gpus=4")
