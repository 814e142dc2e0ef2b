"""slime's public bug reports that a plan can catch or prevent, each in its own small form."""

import json

import pytest

from tests.helpers import findings, fixed, job, megatron_flags, write

SLIME = ("model=qwen3_4b", "env=gsm8k", "backend=slime", "hardware=2x8h100")
OWN_GRADER = (*SLIME, "env.reward=null")


@pytest.mark.parametrize(
    ("override", "code"),
    [("algorithm.kl_reward_beta=0.01", "unsupported"), ("native.slime.kl-coef=0.01", "native-key-taken")],
)
def test_issue_397_grpo_ignores_a_kl_in_the_reward(override, code):
    assert [found.code for found in findings(*SLIME, override, level="error")] == [code]


@pytest.mark.parametrize(
    "cause",
    [
        "model=qwen2_5_0_5b",
        """native.slime.apply-chat-template-kwargs='{"enable_thinking": false}'""",
        "native.slime.rm-type=boxed_deepscaler",
    ],
)
def test_pull_2219_deepscaler_gives_nothing_to_a_model_that_does_not_think(cause):
    deepscaler = ("env=gsm8k", "env.reward=null", "backend=slime", "native.slime.rm-type=deepscaler")
    assert not findings("model=qwen3_4b", *deepscaler, code="reward-always-zero")
    fixed("reward-always-zero", "model=qwen3_4b", *deepscaler, cause)


def test_pull_2012_nodes_of_four_gpus_are_declared_to_the_engines():
    flags = megatron_flags(job(*SLIME, "hardware.gpus_per_node=4").command.args)
    assert flags["num-gpus-per-node"] == flags["actor-num-gpus-per-node"] == ["4"]


def test_issue_641_the_rotary_base_is_the_configs_and_an_integer():
    sizes = {"num_hidden_layers": 28, "hidden_size": 1536, "num_attention_heads": 12, "num_key_value_heads": 2}
    config = write("model/config.json", json.dumps({"model_type": "qwen2", "rope_theta": 1e6, **sizes}))
    for model in (["model=qwen2_5_1_5b"], ["model=hf", "model.lora.rank=0", f"model.path={config.parent}"]):
        planned = job(*model, *SLIME[1:])
        assert megatron_flags(planned.command.args)["rotary-base"] == ["1000000"]


def test_pull_1470_the_grader_dapo_returns_a_dict():
    assert "reward-key=score" in fixed("conflict", *OWN_GRADER, "native.slime.rm-type=dapo").message


def test_pull_2373_a_node_is_not_split_between_training_and_generation():
    found = fixed("layout-not-divisible", *SLIME, "rollout.separate_gpus=12", "rollout.engine_gpus=4")
    assert found.fix == ("rollout.separate_gpus=8",)


def test_issue_1414_uneven_groups_are_normalised_as_one():
    generator = (*OWN_GRADER, "native.slime.custom-generate-function-path=agent.generate")
    (found,) = findings(*generator, code="groups-by-position")
    assert "512 samples" in found.message
    assert not findings(*generator, "native.slime.custom-reward-post-process-path=agent.group", code=found.code)
