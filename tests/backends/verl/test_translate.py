import json
import os
import subprocess
import sys
from pathlib import Path
from typing import get_args

import pytest

from rlrun import backends
from rlrun.backends.support import VOCABULARY
from rlrun.config import keys
from rlrun.config.overrides import format_value
from tests.backends.verl.runs import ACTOR, ASYNC, OLD, OWN_ENV, QWEN, ROLLOUT, parsed, values_of
from tests.helpers import ROOT, findings, fixed, job, plan, the_error, write, write_site

TOOLS = f"native.verl.{ROLLOUT}.multi_turn.tool_config_path=/tools.yaml"

SCRIPT = json.loads(Path(__file__).with_name("travelplanner.json").read_text())
EXCEPTIONS = {
    "trainer.default_local_dir": "checkpoints go to the run's folder",
    "trainer.default_hdfs_dir": "null is the default, and a native key cannot be null",
    f"{ACTOR}.ppo_micro_batch_size_per_gpu": "unused under a token budget",
    f"{ROLLOUT}.log_prob_micro_batch_size_per_gpu": "unused under a token budget",
    "actor_rollout_ref.ref.log_prob_micro_batch_size_per_gpu": "unused under a token budget",
}
IN_THE_RUN_FOLDER = {
    *("trainer.default_local_dir", "data.train_files", "data.val_files", "reward.custom_reward_function.path"),
    "ray_kwargs.ray_init.runtime_env.env_vars.VERL_FILE_LOGGER_PATH",
    "trainer.v1.sampler.custom_sampler.path",
}


def test_travelplanner_is_the_script(monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    command = job("experiment=travelplanner", *SCRIPT["site"]).command
    ours, theirs = parsed(command.args), parsed(SCRIPT["args"])
    assert {key for key, value in theirs.items() if key not in ours or ours[key] != value} == EXCEPTIONS.keys()
    assert (command.runner[-1], command.entrypoint) == ("-m", SCRIPT["entrypoint"])
    assert command.variables == SCRIPT["variables"]
    manual = (ROOT / "docs" / "verl.md").read_text()
    assert all(key.removeprefix("actor_rollout_ref.") in manual for key in EXCEPTIONS)


def test_travelplanner_takes_its_paths_from_the_site_file(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", "/inherited")
    before = job("experiment=travelplanner")
    assert len(findings("experiment=travelplanner", code="missing-site-value")) == 2
    write_site("""
        values: {travelplanner_code: /code, hf_endpoint: "https://huggingface.co"}
        models: {qwen3_8b: {path: /models/q}}
        backends: {verl: {data: {travelplanner: {train_data: /t.parquet, eval_data: /e.parquet}}}}
    """)
    after = job("experiment=travelplanner")
    assert after.command.variables["PYTHONPATH"] == "/code:/inherited"
    assert {"actor_rollout_ref.model.path=/models/q", "data.val_files=/e.parquet"} <= {*after.command.args}
    assert after.id == before.id


def test_moving_travelplanner_names_what_only_its_fork_does():
    (found,) = findings("experiment=travelplanner", "backend=embedded", code="left-behind", level="error")
    assert {"backend.entrypoint", "native.verl.reward_model.type"} <= {*found.keys}
    assert not any("offload" in key or "project_name" in key for key in found.keys)


def changes(*overrides):
    before, after = values_of(), values_of(*overrides)
    changed = {key for key in before.keys() | after.keys() if before.get(key) != after.get(key)}
    return {key.removeprefix("actor_rollout_ref."): after.get(key) for key in changed - IN_THE_RUN_FOLDER}


@pytest.mark.parametrize("version", ["0.9.1", "0.4.1"])
def test_a_mini_batch_is_counted_in_prompts(version):
    found = values_of("env=dapo", f"backend.version={version}")
    sizes = ("data.train_batch_size", f"{ROLLOUT}.n", f"{ACTOR}.ppo_mini_batch_size")
    assert [found[key] for key in sizes] == [64, 16, 16]


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        (
            "algorithm.kl_beta=0.01",
            {"actor.use_kl_loss": True, "actor.kl_loss_coef": 0.01, "actor.kl_loss_type": "low_var_kl"},
        ),
        ("algorithm.group_size=24", {"rollout.n": 24}),
        ("optim.grad_clip=null", {"actor.optim.clip_grad": float("inf")}),
        ("run.steps=500", {"trainer.total_training_steps": 500, "trainer.total_epochs": 500}),
        ("run.epochs=2", {"trainer.total_training_steps": None, "trainer.total_epochs": 2}),
        ("run.keep_checkpoints=1", {"trainer.max_actor_ckpt_to_keep": None}),
        ("run.keep_every=40", {"trainer.max_actor_ckpt_to_keep": None}),
        ("run.save_every=null", {"trainer.save_freq": 100}),
        ("run.seed=5", {"data.seed": 5, "rollout.seed": 5}),
        ("rollout.max_total_tokens=1000", {"data.max_response_length": 488, "rollout.max_model_len": 1000}),
        ("native.verl.trainer.logger=[console,tensorboard]", {"trainer.logger": ["console", "tensorboard"]}),
    ],
)
def test_translation(override, expected):
    assert changes(override) == expected


def test_a_run_that_never_evaluates_needs_no_evaluation_file():
    overrides = (*QWEN, "run.eval_every=null", "env.train_data=/t.parquet")
    assert parsed(job(*overrides).command.args)["data.val_files"] == "/t.parquet"
    assert not any("env.eval_data" in finding.keys for finding in findings(*overrides))


def test_only_a_key_that_verl_lacks_gets_a_prefix():
    args = job(
        *OWN_ENV, "native.verl.data.prompt_key=q", "+native.verl.data.apply_chat_template_kwargs.x=1"
    ).command.args
    assert args[-2:] == ["data.prompt_key=q", "++data.apply_chat_template_kwargs.x=1"]


def test_each_argument_knows_its_keys():
    assert all(argument.keys for argument in job("experiment=travelplanner").command.arguments)


def test_the_marker_reads_verls_tracker_file():
    planned = job(*QWEN)
    write(Path(parsed(planned.command.args)["trainer.default_local_dir"], "latest_checkpointed_iteration.txt"), "40")
    assert planned.command.marker.saved_step(planned.directory) == 40


@pytest.mark.parametrize(
    ("override", "loggers", "files"),
    [
        ("run.seed=0", ["console", "file"], ["verl-metrics.jsonl", None]),
        (OLD, ["console"], [None]),
        ("native.verl.trainer.logger=[console,wandb]", ["console", "wandb"], [None]),
        ("native.verl.trainer.logger=file", "file", ["verl-metrics.jsonl"]),
        ("backend.variables.VERL_FILE_LOGGER_ROOT=/mine", ["console"], [None]),
    ],
)
def test_metrics_come_from_the_loggers_that_are_on(override, loggers, files):
    command = job(*QWEN, override).command
    assert (parsed(command.args)["trainer.logger"], [feed.file for feed in command.metrics]) == (loggers, files)
    assert ("VERL_FILE_LOGGER_PATH" in command.variables) == any(files)
    assert not findings(*QWEN, override, "wandb.project=p", code="no-metrics")


@pytest.mark.parametrize("entrypoint", ["recipe.main", "recipe/main.py"])
def test_an_entry_point_imports_the_checkouts_verl(entrypoint):
    checkout = write("fork/verl.py", "NAME = 'fork'").parent
    write("fork/recipe/main.py", "import verl; print(verl.NAME)")
    overrides = (f"backend.python={sys.executable}", f"backend.checkout={checkout}", f"backend.entrypoint={entrypoint}")
    command = job(*QWEN, *overrides).command
    assert subprocess.check_output(command.argv, cwd=command.directory, env=os.environ | command.variables) == b"fork\n"


def test_the_id_follows_the_rewards_code_and_not_the_logging():
    overrides = (*OWN_ENV, f"native.verl.reward.custom_reward_function.path={write('reward.py', 'a = 1')}")
    before = job(*overrides).id
    assert job(*overrides, "native.verl.trainer.project_name=x").id == before
    write("reward.py", "a = 2")
    assert job(*overrides).id != before


@pytest.mark.parametrize(
    ("overrides", "code"),
    [
        ("hardware=cpu", "needs-cuda"),
        ("rollout.max_prompt_tokens=null", "no-length-limit"),
        ("rollout.max_total_tokens=100", "no-length-limit"),
        ("optim.micro_batch_tokens=1000", "budget-too-small"),
        (f"{OLD} native.verl.{ROLLOUT}.max_num_batched_tokens=1000", "budget-too-small"),
        ("algorithm.prompts_per_step=6", "batch-not-divisible"),
        ("hardware=6x8h100", "batch-not-divisible"),
        ("optim.micro_batch_size=5", "batch-not-divisible"),
        (
            f"{OLD} model.parallel.context=8 algorithm.prompts_per_step=4 algorithm.group_size=3",
            "batch-not-divisible",
        ),
        ("rollout.engine_gpus=3", "layout-not-divisible"),
        ("model.parallel.context=3", "layout-not-divisible"),
        ("model.parallel.tensor=16", "layout-not-divisible"),
        ("model.parallel.pipeline=8", "layout-not-divisible"),
        ("model.parallel.expert=2", "layout-not-divisible"),
        (f"hardware=2x8h100 rollout.separate_gpus=12 {' '.join(ASYNC)}", "layout-not-divisible"),
        ("model.parallel.tensor=2 backend.engine=fsdp", "unsupported"),
        ("optim.schedule=linear", "unsupported"),
        ("rollout.separate_gpus=4", "unsupported"),
        ("rollout.asynchronous=true", "unsupported"),
        (f"{OLD} algorithm=gspo", "unsupported"),
        (f"{OLD} algorithm=dr_grpo algorithm.loss_divisor=7", "unsupported"),
        (f"{OLD} model.lora.rank=8 rollout.engine=sglang", "unsupported"),
        (f"{OLD} rollout.max_turns=2 {TOOLS}", "unsupported"),
        ("backend.engine=megatron optim.warmup_steps=100", "warmup-too-long"),
        ("model.lora.rank=1024", "bad-value"),
        ("rollout.max_turns=2", "no-tools"),
        ("algorithm=dapo native.verl.trainer.use_v1=false env.failed_reward=-1", "conflict"),
        ("native.verl.actor_rollout_ref.actor.fsdp_config.fsdp_size=1", "conflict"),
    ],
)
def test_a_fault_is_refused_with_a_fix_that_works_when_pasted(overrides, code):
    assert the_error(*QWEN, *overrides.split()) == fixed(code, *QWEN, *overrides.split())


@pytest.mark.parametrize(
    ("overrides", "code", "part"),
    [
        (r"env.train_data='/a\${b}.json'", "resolved-twice", "env.train_data"),
        (f"{OLD} env.train_data=/a.jsonl", "data-format", "only .parquet"),
        ("native.verl.trainer.logger=[wandb]", "no-metrics", "trainer.logger=[wandb,console,file]"),
        ("rollout.max_response_tokens=50000", "longer-than-context", "40960"),
    ],
)
def test_warnings(overrides, code, part):
    assert not findings(*QWEN, level="warning")
    (found,) = findings(*QWEN, *overrides.split(), level="warning")
    assert (found.code, part in found.message) == (code, True)


TOUCHING = {
    "algorithm.dynamic_sampling": ["algorithm=dapo"],
    "algorithm.group_size": ["algorithm.group_size=1"],
    "algorithm.loss_aggregation": [],
    "algorithm.minibatches": [],
    "algorithm.loss_divisor": ["algorithm=dr_grpo"],
    "rollout.max_total_tokens": ["rollout.max_total_tokens=1000"],
    "rollout.max_turns": ["rollout.max_turns=2", "rollout.engine=sglang", TOOLS],
    "rollout.separate_gpus": ["rollout.separate_gpus=4", *ASYNC],
    "optim.weight_decay": ["optim.weight_decay=0.1", "backend.engine=megatron"],
    "run.seed": ["run.seed=1"],
    "run.exit_every": ["run.exit_every=40"],
}


@pytest.mark.parametrize("version", ["0.9.1", "0.4.1"])
def test_the_table_is_whole_and_each_difference_is_told(version):
    table = backends.get("verl").support[version]
    assert {*VOCABULARY} <= table.keys()
    for key in (key for key, cell in table.items() if cell.level == "differs"):
        notes = findings(*QWEN, f"backend.version={version}", *TOUCHING[key], level="note")
        assert any(note.code.endswith("-differs") and key in note.keys for note in notes), key


@pytest.mark.heavy
@pytest.mark.parametrize("variant", ["backend.engine=null", "backend.engine=megatron", OLD])
def test_a_changed_setting_changes_the_command_or_is_reported(variant):
    base = (*QWEN, variant, "algorithm.kl_beta=0.1", "algorithm.overlong_fraction=0.5")
    before = job(*base)
    for key in {*VOCABULARY} - {"backend.engine", "rollout.max_total_tokens"}:
        value, choices = before.run.value(key), get_args(keys.FIELDS[key].annotation)
        if key == "rollout.engine":
            value = "sglang"
        elif isinstance(value, str):
            value = next(choice for choice in choices if choice != value)
        elif isinstance(value, bool) or key == "rollout.thinking":
            value = not value
        elif isinstance(value, list | dict):
            value = ["END"] if isinstance(value, list) else {"effort": "low"}
        elif value is None:
            value = 0.5 if "fraction" in key else 4096
        else:
            value = value + 1 if isinstance(value, int) else value / 2 + 0.01
        after = plan(*base, f"{key}={format_value(value)}").runs[0]
        args = [word.replace(after.job.id, before.id) for word in after.job.command.args]
        assert args != before.command.args or any(key in finding.keys for finding in after.findings), key
