"""A critic, REINFORCE++, and the algorithms that native keys choose."""

import pytest

from rlrun import backends
from rlrun.importer.importing import Import, import_script
from tests.backends.slime.test_translate import SLIME, changes
from tests.helpers import fixed, job, plan, write

CRITIC = {"advantage-estimator": "ppo", "custom-megatron-init-path": "rlrun_slime_critic.install"}
NATIVE = "algorithm.baseline=native native.slime.advantage-estimator"


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("algorithm.baseline=critic native.slime.lambd=0.9", {**CRITIC, "normalize-advantages": True, "lambd": 0.9}),
        ("algorithm.baseline=critic algorithm.normalize_by_std=false", CRITIC),
        (f"{NATIVE}=ppo", CRITIC),
        (
            "algorithm.baseline=batch_mean algorithm.kl_reward_beta=0.1",
            {
                "advantage-estimator": "reinforce_plus_plus",
                "normalize-advantages": True,
                "kl-coef": 0.1,
                "kl-loss-type": "k1",
            },
        ),
        ("algorithm.policy_loss=native native.slime.loss-type=sft_loss", {"loss-type": "sft_loss"}),
    ],
)
def test_the_flags(overrides, expected):
    assert changes(*overrides.split()) == expected


@pytest.mark.parametrize(
    ("code", "overrides"),
    [
        ("unsupported", "algorithm=ppo algorithm.policy_loss=gspo"),
        ("unsupported", f"{NATIVE}=ppo algorithm.policy_loss=cispo"),
        ("conflict", "algorithm=reinforce_pp algorithm.kl_beta=0.1"),
        ("conflict", f"{NATIVE}=reinforce_plus_plus_baseline"),
        ("conflict", "algorithm=ppo run.steps=5 native.slime.num-critic-only-steps=5"),
        ("no-effect", "native.slime.value-clip=0.5"),
    ],
)
def test_what_would_fail_or_mislead_has_a_fix(code, overrides):
    fixed(code, *SLIME, *overrides.split())


def test_a_checkpoint_is_whole_only_with_its_critic(tmp_path):
    layout = backends.get("slime").checkpoint_layout(job(*SLIME, "algorithm=ppo").run)
    folder = write("iter_0000003/.metadata", "x").parent
    assert not layout.is_complete(folder)
    write(folder / "critic/iter_0000003/.metadata", "x")
    assert layout.is_complete(folder)


def test_a_critic_doubles_a_checkpoint_and_takes_turns_with_the_policy():
    apart = (*SLIME, "algorithm.group_size=1", "rollout.separate_gpus=8")
    without, found = (plan(*apart, *more).runs[0].memory for more in ((), ["algorithm=ppo"]))
    assert (found.checkpoint_bytes, found.training_bytes) == (2 * 14 * found.parameters, without.training_bytes)


@pytest.mark.parametrize(
    ("words", "values", "kept"),
    [
        ("--advantage-estimator ppo --lambd 0.9", {"baseline": "critic", "normalize_by_std": False}, {"lambd": 0.9}),
        (
            "--advantage-estimator reinforce_plus_plus --normalize-advantages --kl-coef 0.1",
            {"baseline": "batch_mean"},
            {},
        ),
        (
            "--advantage-estimator reinforce_plus_plus_baseline --normalize-advantages",
            {"baseline": "native", "policy_loss": "ppo"},
            {"advantage-estimator": "reinforce_plus_plus_baseline", "normalize-advantages": True},
        ),
        (
            "--advantage-estimator ppo --kl-coef 0.1 --kl-loss-type k2",
            {"baseline": "native", "kl_reward_beta": 0.1},
            {"advantage-estimator": "ppo", "kl-loss-type": "k2"},
        ),
        ("--loss-type sft_loss", {"baseline": "group_mean", "policy_loss": "native"}, {"loss-type": "sft_loss"}),
    ],
)
def test_a_script_imports_with_its_algorithm(words, values, kept):
    usual = (
        "--hf-checkpoint /m/Qwen3-4B --prompt-data /a.jsonl --rm-type math --label-key a --num-rollout 9 "
        "--rollout-batch-size 32 --global-batch-size 32 --rollout-max-response-len 99 --colocate"
    )
    write("train.sh", f"source scripts/models/qwen3-4B.sh\npython train.py ${{MODEL_ARGS[@]}} {usual} {words}")
    imported = import_script(Import(script="train.sh"))
    run = job("experiment=train").run
    assert [line for line in imported.lines if line.verdict in ("changed", "lost")] == []
    assert {key: getattr(run.algorithm, key) for key in values} == values
    assert {name: run.native_args.get(name) for name in kept} == kept
