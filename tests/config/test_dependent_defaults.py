"""A default that belongs to another setting follows that setting."""

import pytest

from tests.backends.stand_in_runs import custom_env, frozen
from tests.helpers import HEADLINE, findings, job, the_error, write

HF = ("model=hf", "model.path=lab/small")
QWEN = ("model=qwen3_8b", "algorithm.prompts_per_step=4", "algorithm.minibatches=1")


@pytest.fixture
def own():
    write("mine.csv", "question,answer\n" + "".join(f"{n}?,{n}\n" for n in range(40)))
    custom_env()
    return ("env.train_data=mine.csv", "env.reward=reward.py")


@pytest.mark.parametrize("model", [(), ("model=tiny",), QWEN])
def test_own_data_and_reward_mean_env_custom(own, model):
    planned = job(*model, *own)
    assert planned.id == job(*model, "env=custom", *own).id
    env = planned.run.env
    assert (env.eval_data, env.prompt_template, planned.run.rollout.max_response_tokens) == (None, None, 512)


def test_in_an_experiment_too_unless_an_env_is_chosen(own):
    text = "# @package _global_\nenv: {train_data: mine.csv, reward: reward.py}\n"
    write("conf/experiment/mine.yaml", text)
    write("conf/experiment/chosen.yaml", text + "defaults:\n  - override /env: pick\n")
    runs = [job("experiment=mine"), job("experiment=chosen"), job("env=pick", *own)]
    assert [one.run.env.name for one in runs] == ["custom", "pick", "pick"]


def test_data_alone_is_not_given_the_toy_tasks_reward_and_limits(own):
    assert the_error(own[0]).keys == ("env.reward",)


@pytest.mark.parametrize("model", [HF, ("model=smollm2_135m",)])
def test_all_weights_are_not_trained_at_loras_rate(model):
    assert job(*model, "model.lora.rank=0").run.optim.lr == 1e-6
    assert job(*model, "model.lora.rank=0", "optim.lr=1e-4").run.optim.lr == 1e-4
    assert job(*model, "model.lora.rank=32").run.optim.lr == job(*model).run.optim.lr > 1e-5


def test_a_record_gives_its_own_run_again(own):
    for planned in (frozen(*HF, "model.lora.rank=0"), frozen(*QWEN, *own)):
        assert job(from_run=str(planned.directory)).id == planned.id


@pytest.mark.parametrize(
    ("overrides", "gib"),
    [("hardware.gpu=h200", 140), ("hardware.gpu=mine", None), ("hardware.gpu=h200 hardware.gpu_memory_gib=9", 9)],
)
def test_a_gpus_memory_is_that_of_its_kind(overrides, gib):
    assert job(*HEADLINE, *overrides.split()).run.hardware.gpu_memory_gib == gib


@pytest.mark.parametrize(
    ("backend", "restated"),
    [("verl", "rollout.engine=vllm"), ("verl", "backend.engine=fsdp"), ("slime", "rollout.engine=sglang")],
)
def test_saying_what_null_means_is_the_same_run(backend, restated):
    run = ("model=qwen3_8b", f"backend={backend}")
    assert job(*run, restated).id == job(*run).id != job(*run, "optim.lr=2e-6").id


def test_skyrl_has_one_turn_with_rlruns_env(own):
    turns = ("backend=skyrl", "rollout.max_turns=4", "rollout.max_total_tokens=8192")
    assert findings(*QWEN, *own, *turns, level="error")[0].keys == ("rollout.max_turns",)
