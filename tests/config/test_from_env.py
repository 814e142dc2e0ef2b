import pytest

from tests.helpers import HEADLINE, findings, job, megatron_flags, plan, the_error


def test_a_variable_is_noted_but_not_used_without_the_flag(monkeypatch):
    monkeypatch.setenv("TP", "4")
    monkeypatch.setenv("PP", "")
    assert job(*HEADLINE).run.model.parallel.tensor == 8
    (found,) = findings(*HEADLINE, code="variable-not-used")
    assert (found.level, found.keys) == ("note", ("model.parallel.tensor",))
    assert "TP is set" in found.message
    assert not findings(code="variable-not-used")


@pytest.mark.parametrize(
    ("name", "text", "flag"),
    [
        ("TP", "4", "tensor-model-parallel-size"),
        ("PP", "2", "pipeline-model-parallel-size"),
        ("GRPO_CLAMP_EPS_LOWER", "0.1", "grpo-clamp-eps-lower"),
        ("GRPO_CLAMP_EPS_UPPER", "0.3", "grpo-clamp-eps-upper"),
        ("GRPO_GROUP_SIZE", "8", "grpo-group-size"),
        ("GRPO_PROMPTS_PER_STEP", "16", "grpo-prompts-per-step"),
        ("GRPO_ITERATIONS", "2", "grpo-iterations"),
        ("GRPO_KL_BETA", "0.01", "grpo-kl-beta"),
        ("TRAINING_BATCH_SIZE", "256", "global-batch-size"),
        ("MICRO_BATCH_SIZE", "1", "micro-batch-size"),
        ("MAX_SEQ_LENGTH", "8192", "seq-length"),
        ("MAX_INFERENCE_BS", "8", "inference-dynamic-batching-max-requests"),
        ("ADAM_BETA2", "0.9", "adam-beta2"),
        ("EXIT_INTERVAL", "8", "exit-interval"),
        ("CHKPT_SAVE_INTERVAL", "8", "save-interval"),
        ("CHECKPOINT", r"/my models/a,b=${c}\${d}", "pretrained-checkpoint"),
        ("TOKENIZER_MODEL", "/tok/é.json", "tokenizer-model"),
    ],
)
def test_each_variable_reaches_its_flag_as_a_recorded_override(monkeypatch, name, text, flag):
    monkeypatch.setenv(name, text)
    applied = job(*HEADLINE, from_env=True)
    assert megatron_flags(applied.command.args)[flag] == [text]
    assert len(applied.overrides) == len(HEADLINE) + 1
    monkeypatch.delenv(name)
    assert job(*applied.overrides).run == applied.run


def test_the_command_line_beats_a_variable(monkeypatch):
    monkeypatch.setenv("GRPO_GROUP_SIZE", "8")
    monkeypatch.setenv("ENV_CONFIG", "elsewhere/gsm8k.yaml")
    assert job(*HEADLINE, "algorithm.group_size=32", from_env=True).id == job(*HEADLINE, "algorithm.group_size=32").id


@pytest.mark.parametrize(
    ("file", "env", "prompts"),
    [("dapo", "dapo", 64), ("gsm8k", "gsm8k", 32), ("math", "native", 32), ("copy", "native", 32)],
)
def test_env_config_chooses_the_env_and_so_its_defaults(monkeypatch, file, env, prompts):
    monkeypatch.setenv("ENV_CONFIG", f"configs/{file}.yaml")
    applied = job("model=nemotron5_56b", from_env=True)
    assert (applied.run.env.name, applied.run.algorithm.prompts_per_step) == (env, prompts)
    assert megatron_flags(applied.command.args)["langrl-env-config"] == [f"configs/{file}.yaml"]


def test_a_batch_size_in_samples_holds_across_a_sweep(monkeypatch):
    monkeypatch.setenv("TRAINING_BATCH_SIZE", "512")
    runs = plan(*HEADLINE, "algorithm.group_size=8,32", multirun=True, from_env=True).runs
    assert [run.job.run.algorithm.minibatches for run in runs] == [1, 4]


@pytest.mark.parametrize(("name", "text"), [("TP", "many"), ("TP", "2,4"), ("TRAINING_BATCH_SIZE", "1000")])
def test_a_bad_variable_is_named(monkeypatch, name, text):
    monkeypatch.setenv(name, text)
    assert f"${name}" in the_error(*HEADLINE, from_env=True).message


def test_a_variable_with_no_effect_is_noted_even_with_the_flag(monkeypatch):
    monkeypatch.setenv("BLEND_PATH", "/data/blend.json")
    assert findings(*HEADLINE, from_env=True, code="variable-not-used")


AGENT = "experiment=coding_agent"


def test_a_variable_at_the_scripts_default_is_not_noted(monkeypatch):
    monkeypatch.setenv("SAVE_INTERVAL", "0")
    assert not any("SAVE_INTERVAL" in found.message for found in findings(AGENT, code="variable-not-used"))


@pytest.mark.parametrize(
    "variables",
    [
        {"ACTOR_NUM_NODES": "6", "ROLLOUT_NUM_GPUS": "8"},
        {"ENABLE_HICACHE": "0", "WANDB_PROJECT": "a ${b}", "WANDB_NAME": "c"},
        {"SLIME_AGENT_CC_EXTRA_ENVS": '{"A": "it\'s ${b}"}', "DATA_ROOT": "/my data"},
    ],
)
def test_variables_that_set_several_keys_are_recorded_as_overrides_too(monkeypatch, variables):
    for name, text in variables.items():
        monkeypatch.setenv(name, text)
    applied = job(AGENT, from_env=True)
    assert applied.run != job(AGENT).run
    assert job(*applied.overrides).run == applied.run


def test_a_scripts_training_nodes_and_generating_gpus_add_up_to_the_hardware(monkeypatch):
    monkeypatch.setenv("ROLLOUT_NUM_GPUS", "8")
    assert job(AGENT, from_env=True).run.hardware.nodes == 3 + 1
    monkeypatch.setenv("ACTOR_NUM_NODES", "6")
    assert job(AGENT, from_env=True).run.hardware.nodes == 6 + 1


@pytest.mark.parametrize(
    ("name", "text", "code"),
    [
        ("ACTOR_NUM_NODES", "three", "bad-value"),
        ("SLIME_AGENT_CC_EXTRA_ENVS", "A=hush", "bad-value"),
        ("SLIME_AGENT_CC_EXTRA_ENVS", '["hush"]', "bad-value"),
        ("SLIME_AGENT_CC_EXTRA_ENVS", '{"SOME_API_KEY": "hush"}', "secret-in-config"),
    ],
)
def test_a_bad_layout_or_json_variable_is_named_and_no_secret_is_repeated(monkeypatch, name, text, code):
    monkeypatch.setenv(name, text)
    refusal = the_error(AGENT, from_env=True)
    assert refusal.code == code
    assert f"${name}" in refusal.message
    assert "hush" not in refusal.message
