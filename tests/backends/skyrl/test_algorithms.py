"""A critic, REINFORCE++, and the algorithms that native keys choose."""

import pytest

from rlrun.importer.importing import Import, import_script
from tests.helpers import findings, fixed, job, plan, write
from tests.rigs.skyrl_client import ask, resolved

SKYRL = ("backend=skyrl", "model=qwen3_8b", "env=gsm8k", "hardware=1x8h100")
PPO = (*SKYRL, "algorithm=ppo")
WEIGHTS = 8_190_735_360


def spelt(text):
    """`T.` stands for the native keys of SkyRL's trainer, and `A.` for those of its algorithm."""
    return text.replace("A.", "T.algorithm.").replace("T.", "native.skyrl.trainer.").split()


@pytest.mark.heavy
@pytest.mark.parametrize("version", ["0.4.0", "0.3.1"])
@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (
            "algorithm=ppo algorithm.prompts_per_step=64 algorithm.minibatches=2",
            {
                "critic.model.path": "Qwen/Qwen3-8B",
                "critic_mini_batch_size": 32,
                "placement.critic_num_gpus_per_node": 8,
            },
        ),
        (
            "algorithm=ppo T.critic.model.path=/v T.critic.optimizer_config.lr=1e-4 A.lambd=0.9",
            {"critic.model.path": "/v", "critic.optimizer_config.lr": 1e-4, "algorithm.lambd": 0.9},
        ),
        (
            "algorithm=ppo rollout.separate_gpus=2 hardware.reserved_gpus=2",
            {"placement.policy_num_gpus_per_node": 4, "placement.critic_num_gpus_per_node": 2},
        ),
        (
            "algorithm=reinforce_pp rollout.separate_gpus=2 hardware.reserved_gpus=2 "
            "T.placement.colocate_policy_ref=false T.placement.ref_num_gpus_per_node=2",
            {"placement.policy_num_gpus_per_node": 4, "placement.ref_num_gpus_per_node": 2},
        ),
        (
            "algorithm.baseline=native A.advantage_estimator=gae algorithm.kl_reward_beta=0.1 A.kl_estimator_type=k3",
            {"critic.model.path": "Qwen/Qwen3-8B", "algorithm.kl_estimator_type": "k3"},
        ),
        (
            "algorithm.policy_loss=native A.policy_loss_type=sapo A.sapo.tau_pos=2.0",
            {
                "algorithm.policy_loss_type": "sapo",
                "algorithm.sapo.tau_pos": 2,
                "algorithm.loss_reduction": "token_mean",
            },
        ),
    ],
)
def test_skyrl_resolves_it_as_meant(version, overrides, expected):
    run = (*SKYRL, f"backend.version={version}", *spelt(overrides))
    config = resolved(job(*run))
    assert {name: config[f"trainer.{name}"] for name in expected} == expected
    assert [one.message for one in findings(*run) if one.is_no_effect and "native" in one.message] == []


@pytest.mark.parametrize(
    ("code", "overrides", "validator_refuses"),
    [
        ("unsupported", "algorithm=ppo backend.engine=megatron", False),  # Only once its workers start.
        ("unsupported", "algorithm=ppo algorithm.normalize_by_std=false", False),
        ("conflict", "algorithm=ppo rollout.separate_gpus=4", False),
        ("conflict", "algorithm.kl_beta=0.1 rollout.separate_gpus=4 T.placement.colocate_policy_ref=false", False),
        ("no-effect", "hardware.reserved_gpus=4", False),
        ("no-effect", "A.gamma=0.9", False),
        ("layout-not-divisible", "algorithm=ppo T.critic.sequence_parallel_size=3", False),
        ("batch-not-divisible", "algorithm=ppo T.critic_mini_batch_size=7", True),
        ("batch-not-divisible", "algorithm=ppo T.critic_mini_batch_size=4", True),
        ("conflict", "algorithm=ppo native.skyrl.generator.step_wise_trajectories=true", True),
        ("bad-value", "algorithm.baseline=native A.advantage_estimator=max_rl", True),
    ],
)
def test_what_would_fail_or_mislead_has_a_fix(code, overrides, validator_refuses):
    fixed(code, *SKYRL, *spelt(overrides))
    if validator_refuses:
        assert "refusal" in ask("0.4.0", args=plan(*SKYRL, *spelt(overrides)).runs[0].job.command.args)


def test_an_entry_point_may_register_any_estimator():
    own = spelt("backend.entrypoint=mine.main algorithm.baseline=native A.advantage_estimator=mine")
    assert "trainer.algorithm.advantage_estimator=mine" in [
        word.replace('"', "") for word in job(*SKYRL, *own).command.args
    ]


def test_a_critic_doubles_a_checkpoint_and_waits_on_the_host():
    without, found = (plan(*run).runs[0].memory for run in ((*SKYRL, "algorithm.group_size=1"), PPO))
    assert found.checkpoint_bytes == 2 * 12 * WEIGHTS
    assert (found.training_bytes, found.host_bytes) == (without.training_bytes, without.host_bytes + 12 * WEIGHTS)


@pytest.mark.parametrize(
    ("words", "values", "kept"),
    [
        (
            "A.advantage_estimator=gae T.critic.model.path=/v A.lambd=0.9",
            {"algorithm.baseline": "critic"},
            {"T.critic_mini_batch_size": 256, "A.lambd": 0.9},
        ),
        ("A.advantage_estimator=reinforce++", {"algorithm.baseline": "batch_mean"}, {}),
        ("A.advantage_estimator=maxrl", {"algorithm.baseline": "native"}, {"A.advantage_estimator": "maxrl"}),
        ("A.policy_loss_type=sapo", {"algorithm.policy_loss": "native"}, {"A.policy_loss_type": "sapo"}),
        (
            "A.loss_reduction=prompt_mean",
            {"algorithm.policy_loss": "native"},
            {"A.policy_loss_type": "regular", "A.loss_reduction": "prompt_mean"},
        ),
        (
            "A.advantage_estimator=gae T.critic.model.path=/v A.use_kl_loss=false A.use_kl_in_reward=true",
            {"algorithm.baseline": "native"},
            {"A.advantage_estimator": "gae", "A.kl_estimator_type": "k3", "T.critic_mini_batch_size": 256},
        ),
        (
            "A.advantage_estimator=gae T.critic.model.path=/v T.placement.colocate_all=false",
            {"hardware.gpus_per_node": 3, "hardware.reserved_gpus": 1, "rollout.separate_gpus": 1},
            {},
        ),
    ],
)
def test_a_script_imports_with_its_algorithm(words, values, kept):
    usual = (
        "T.policy.model.path=Qwen/Qwen3-8B T.policy_mini_batch_size=128 \"data.train_data=['/a.parquet']\" "
        "T.eval_interval=-1"
    )
    arguments = " ".join(spelt(f"{usual} {words}")).replace("native.skyrl.", "")
    write("train.sh", f"python -m skyrl.train.entrypoints.main_base {arguments}")
    imported = import_script(Import(script="train.sh", version="0.4.0"))
    run = job("experiment=train").run
    assert [line for line in imported.lines if line.verdict in ("changed", "lost")] == []
    assert {key: run.value(key) for key in values} == values
    assert {name: run.native_args.get(spelt(name)[0].removeprefix("native.skyrl.")) for name in kept} == kept
