"""Faults that verl's users have reported, each in small. A bare number is an issue of verl-project/verl."""

import json

import pytest

from tests.backends.verl.runs import ACTOR, OLD, OWN_ENV, QWEN, ROLLOUT, parsed, values_of
from tests.helpers import findings, fixed, job, the_error, write

RAY = "native.verl.ray_kwargs.ray_init"


def data(rows=64, **changes):
    row = {"prompt": [{"role": "user", "content": "1+1?"}], "data_source": "openai/gsm8k"}
    row["reward_model"] = {"ground_truth": "2"}
    lines = [json.dumps(row | {"prompt": [{"role": "user", "content": f"{n}+1?"}]} | changes) for n in range(rows)]
    path = write("data.jsonl", "\n".join(lines))
    return (*OWN_ENV, "env=gsm8k", f"env.train_data={path}", "run.eval_every=null", "algorithm.prompts_per_step=32")


def test_1191_and_1785_one_gpu_with_the_engines_default_of_two():
    assert values_of("hardware=1x1h100")[f"{ROLLOUT}.tensor_model_parallel_size"] == 1
    fixed("layout-not-divisible", *QWEN, "hardware=1x1h100", "rollout.engine_gpus=2")


def test_verl_internvl_15_a_sample_longer_than_the_token_budget():
    lengths = ("rollout.max_prompt_tokens=8192", "rollout.max_response_tokens=32768")
    assert values_of(*lengths)[f"{ACTOR}.ppo_max_token_len_per_gpu"] == 8192 + 32768
    fixed("budget-too-small", *QWEN, *lengths, "optim.micro_batch_tokens=16384")


def test_7656_the_queues_storage_units_take_all_of_eight_cpus():
    small = (*QWEN, "hardware=1x1h100", f"{RAY}.num_cpus=8")
    fixed("ray-too-small", *small)
    assert job(*small, "native.verl.transfer_queue.backend.SimpleStorage.num_data_storage_units=1")


@pytest.mark.parametrize("sizing", [f"{RAY}.num_cpus=16", "launcher.ray_start=['--num-cpus=16']"])
def test_6663_too_few_cpus_for_the_bundles_of_eight_gpus(sizing):
    fixed("ray-too-small", *QWEN, sizing)


def test_3358_and_2515_two_nodes_of_which_the_driver_sees_one():
    assert job(*QWEN, "hardware=2x8h100").command.starts == "ray"
    fixed("ray-too-small", *QWEN, "hardware=2x8h100", f"{RAY}.address=local")


def test_523_and_1009_ray_counts_the_cores_of_a_node_that_slurm_has_limited():
    assert job(*QWEN, "launcher=slurm").command.starts == "ray"
    command = job(*QWEN, "launcher=slurm", f"{RAY}.object_store_memory=2000000000").command
    assert command.starts == "alone"
    assert parsed(command.args)["ray_kwargs.ray_init.num_cpus"] >= 3 * 8 + 8 + 2


@pytest.mark.parametrize("source", ["my/task", "", None])
def test_5558_and_3450_a_data_source_with_no_grader(source):
    fixed("no-grader", *data(data_source=source))
    assert job(*data(data_source=source), "native.verl.reward.custom_reward_function.path=/reward.py")


def test_sound_data_passes_and_too_little_or_plain_text_does_not():
    assert job(*data())
    fixed("too-few-prompts", *data(rows=16))
    assert fixed("data-format", *data(prompt="1+1?")).level == "needs"


def test_7331_the_reward_functions_old_key_is_accepted_and_ignored():
    override = "native.verl.custom_reward_function.path=/r.py"
    assert (
        list(fixed("ignored-key", *OWN_ENV, override).fix)[1] == "native.verl.reward.custom_reward_function.path=/r.py"
    )
    assert job(*OWN_ENV, OLD, override)


def test_2265_a_resume_on_another_number_of_gpus():
    one, two = (values_of(f"hardware={name}")["trainer.default_local_dir"] for name in ("1x8h100", "2x8h100"))
    assert one != two


def test_7516_the_epochs_end_before_the_steps():
    found = values_of("run.steps=5000", "run.save_every=null")
    assert found["trainer.total_epochs"] >= found["trainer.total_training_steps"] == found["trainer.save_freq"]


@pytest.mark.parametrize("version", ["0.9.1", "0.4.1"])
@pytest.mark.parametrize("name", ["grad_clip", "optim.clip_grad"])
def test_2778_and_7923_the_gradient_clips_two_names(version, name):
    found = fixed("native-key-taken", *QWEN, f"backend.version={version}", f"native.verl.{ACTOR}.{name}=0.5")
    assert list(found.fix)[1] == "optim.grad_clip=0.5"


def test_7923_a_clip_of_zero_would_zero_the_gradient():
    assert the_error(*QWEN, "optim.grad_clip=0").keys == ("optim.grad_clip",)
    assert values_of("optim.grad_clip=null")[f"{ACTOR}.optim.clip_grad"] == float("inf")


def test_4214_megatron_ignores_the_betas():
    given = ("backend.engine=megatron", f"native.verl.{ACTOR}.optim.betas=[0.8,0.95]")
    found = values_of(*given, *fixed("native-key-taken", *QWEN, *given).fix)
    assert [found[f"{ACTOR}.optim.override_optimizer_config.adam_beta{n}"] for n in (1, 2)] == [0.8, 0.95]


def test_833_a_ranks_mini_batch_is_no_multiple_of_the_micro_batch():
    fixed("batch-not-divisible", *QWEN, "optim.micro_batch_size=5")


def test_1524_a_mini_batch_given_in_samples():
    batch = ("algorithm.prompts_per_step=256", "algorithm.group_size=16", "algorithm.minibatches=1")
    found = fixed("native-key-taken", *QWEN, *batch, f"native.verl.{ACTOR}.ppo_mini_batch_size=4096")
    assert found.keys[1] == "algorithm.minibatches"
    assert values_of(*batch)[f"{ACTOR}.ppo_mini_batch_size"] == 256


def test_791_clip_higher_with_one_update_a_rollout():
    sweep = (*QWEN, "algorithm.minibatches=1", "algorithm.clamp_eps_upper=0.2,0.28")
    fixed("inert-axis", *sweep, multirun=True)
    assert not findings(*sweep, "algorithm.passes=2", code="inert-axis", multirun=True)
