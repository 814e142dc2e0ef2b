"""One experiment on several backends."""

import json
import re

import pytest

from rlrun import backends
from tests.helpers import HEADLINE, TINY, findings, job, plan, the_error, write, write_site

FORK = """
    # @package _global_
    defaults: [{override /model: qwen3_8b}, {override /backend: verl}]
    backend: {version: "0.4.1", entrypoint: my.fork, variables: {FORK_MODE: fast}}
"""


def test_an_entry_point_is_left_behind_only_when_acknowledged():
    write("conf/experiment/fork.yaml", FORK)
    assert job("experiment=fork", "backend=verl").command.entrypoint == "my.fork"
    found = the_error("experiment=fork", "backend=skyrl")
    assert (found.code, "my.fork" in found.message, "--allow-left-behind" in found.message) == (
        "left-behind",
        True,
        True,
    )
    moved = job("experiment=fork", "backend=skyrl", allow_left_behind=True)
    assert (moved.command.entrypoint, moved.run.backend.version) == ("skyrl.train.entrypoints.main_base", "0.4.0")
    assert "FORK_MODE" not in moved.command.variables
    assert moved.id == job("model=qwen3_8b", "backend=skyrl").id


@pytest.mark.parametrize(
    ("key", "level"),
    [
        ("actor_rollout_ref.actor.fsdp_config.param_offload", "note"),
        ("algorithm.use_pf_ppo", "error"),
        ("my.key", "error"),
    ],
)
def test_only_native_keys_known_to_be_harmless_are_left_behind_unasked(key, level):
    write("conf/experiment/e.yaml", f"# @package _global_\nnative: {{verl: {{{key}: true}}}}")
    (found,) = findings("experiment=e", "model=qwen3_8b", "backend=slime", code="left-behind")
    assert (found.level, key in found.message) == (level, True)


@pytest.mark.parametrize("experiment", ["nemotron_dapo", "gridsim", "travelplanner", "coding_agent"])
def test_a_reference_experiment_plans_at_home_and_does_not_move_in_silence(experiment):
    home = job(f"experiment={experiment}").run.backend.name
    for name in set(backends.names()) - {home}:
        assert findings(f"experiment={experiment}", f"backend={name}", level="error", code="left-behind")


def test_a_sweep_over_backends_is_one_experiment_in_each_ones_units():
    batch = [
        "algorithm.prompts_per_step=64",
        "algorithm.group_size=16",
        "algorithm.minibatches=4",
        "algorithm.kl_beta=0.01",
    ]
    planned = plan("model=qwen3_8b", "backend=verl,skyrl,megatron,slime", *batch, multirun=True)
    assert not planned.is_refused(launching=False)
    expected = [
        ["actor.ppo_mini_batch_size=16 ", "actor.use_kl_loss=true ", "actor.kl_loss_coef=0.01 "],
        ["policy_mini_batch_size=16 ", "use_kl_loss=true ", "kl_loss_coef=0.01 "],
        ["--global-batch-size 256 ", "--grpo-kl-beta 0.01 "],
        ["--global-batch-size 256 ", "--use-kl-loss ", "--kl-loss-coef 0.01 "],
    ]
    for run, parts in zip(planned.runs, expected, strict=True):
        assert [part for part in parts if part not in " ".join(run.job.command.args).lower() + " "] == []


def test_lora_on_megatron_names_the_backends_that_have_it():
    message = the_error(*HEADLINE, "model.lora.rank=8").message
    assert re.findall(r"embedded|skyrl|slime|verl", message) == ["embedded", "skyrl", "verl"]


def test_built_in_envs_do_not_move_to_backends_that_read_files():
    assert findings("model=qwen3_8b", "env=pick", code="env-not-portable")


def test_site_values_fill_presets_in_and_stay_out_of_the_id():
    text = "# @package _global_\nsite:\n  tools: ???\nenv.variables:\n  TOOLS: ${site.tools}/bin\n  OUT: ${run.dir}/out"
    write("conf/experiment/e.yaml", text)
    unfilled = job(*TINY, "experiment=e")
    assert unfilled.command.variables == {"TOOLS": "<site.tools>/bin", "OUT": f"{unfilled.directory}/out"}
    assert "values.tools" in findings(*TINY, "experiment=e", level="needs")[0].message
    write_site("values: {tools: /opt/tools, unrelated: 1}")
    filled = job(*TINY, "experiment=e")
    assert (filled.command.variables["TOOLS"], filled.id) == ("/opt/tools/bin", unfilled.id)
    assert job(*TINY, "experiment=e", "site.tools=/mine").command.variables["TOOLS"] == "/mine/bin"
    assert "Did you mean site.tools?" in the_error(*TINY, "experiment=e", "site.tool=/mine").message
    assert job(*TINY, "experiment=e", "env.variables.TOOLS=other").id != filled.id


def test_data_files_come_from_the_site_and_count_by_their_contents():
    def planned(folder, rows):
        files = {name: str(write(f"{folder}/{name}.jsonl", rows)) for name in ("train_data", "eval_data")}
        write_site(json.dumps({"backends": {"verl": {"data": {"gsm8k": files}}}}))
        return job("model=qwen3_8b")

    here = planned("here", "{}")
    assert any("here/train_data.jsonl" in word for word in here.command.args)
    assert planned("there", "{}").id == here.id != planned("here", "{}\n{}").id


def test_weights_of_another_shape_than_the_presets_are_refused():
    sizes = {
        "num_hidden_layers": 2,
        "hidden_size": 8,
        "intermediate_size": 8,
        "num_attention_heads": 2,
        "vocab_size": 8,
    }
    write("weights/config.json", json.dumps({"model_type": "qwen3", **sizes}))
    assert the_error("model=qwen3_8b", "model.path=weights").code == "shape-mismatch"


def test_samples_longer_than_the_models_context_get_a_warning():
    assert not findings("model=qwen3_8b", "env=dapo", code="longer-than-context")
    assert findings("model=qwen3_8b", "backend=skyrl", "rollout.max_response_tokens=50000", code="longer-than-context")


def test_a_backends_own_note_replaces_the_general_one():
    (found,) = findings("experiment=coding_agent", code="clamp-has-no-effect")
    assert "score-centering" in found.message
