"""One experiment on several backends."""

import json
import re

import pytest

from rlrun import backends
from rlrun.store.freeze import freeze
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


def test_an_env_is_frozen_whole_for_every_backend():
    everywhere = ("model=qwen3_8b", "env=copy", f"backend={','.join(sorted({*backends.names()} - {'embedded'}))}")
    planned = plan(*everywhere, "rollout.max_prompt_tokens=64", multirun=True)
    assert [finding.message for finding in planned.all_findings() if finding.level == "error"] == []
    assert len(planned.runs) == 4
    for one in planned.to_train():
        freeze(one, fresh=False)
        layout = backends.get(one.run.backend.name).layout_for(one.run)
        files = layout.train(one.directory), layout.eval(one.directory)
        assert [len(file.read_text().splitlines()) for file in files] == [800, 200]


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


def test_a_typed_algorithm_beats_an_experiments_loss():
    assert job("experiment=travelplanner", "algorithm=dr_grpo").run.algorithm.kl_beta == 0
    assert job("experiment=gridsim", "algorithm=gspo").run.algorithm.minibatches == 4


@pytest.mark.parametrize("option", ["env=gsm8k", "model=qwen3_8b"])
def test_an_option_that_an_experiment_would_override_is_refused(option):
    assert the_error("experiment=gridsim", option, code="experiment-overrides-option")


def test_an_own_experiment_that_overrides_part_of_an_option_says_so():
    write("conf/experiment/e.yaml", "# @package _global_\nalgorithm: {clamp_eps_upper: 0.1}")
    (found,) = findings("experiment=e", "algorithm=dapo", level="warning")
    assert "algorithm.clamp_eps_upper=0.28" in found.message
    assert not findings("experiment=e", "algorithm=dapo", "algorithm.clamp_eps_upper=0.28", level="warning")


def test_what_the_site_lists_for_other_weights_or_backends_is_not_used():
    write_site("models: {qwen3_8b: {megatron_checkpoint: /converted, tokenizer: /megatrons.json}}")
    assert "/converted" in job("model=qwen3_8b", "backend=slime").command.args
    assert "/converted" not in job("model=qwen3_8b", "backend=slime", "model.path=/mine").command.args
    assert job("model=qwen3_8b", "backend=skyrl").run.model.tokenizer is None
    assert "/megatrons.json" in job("model=qwen3_8b", "backend=megatron").command.args


def test_the_sites_search_path_is_added_to_the_presets():
    write_site("{values: {megatron_checkout: /m}, backends: {slime: {checkout: /s, variables: {PYTHONPATH: /more}}}}")
    assert job("model=qwen3_8b", "backend=slime").command.variables["PYTHONPATH"].startswith("/s:/m:/more:")


@pytest.mark.parametrize("backend", ["slime", "megatron"])
def test_a_mapping_is_no_flag(backend):
    mapping = f"native.{backend}.apply-chat-template-kwargs={{enable_thinking:false}}"
    assert "quote it" in the_error("model=qwen3_8b", f"backend={backend}", mapping).message


def test_missing_files_and_micro_batches_that_change_the_loss_keep_runs_apart():
    def runs(*overrides):
        return len(plan("model=qwen3_8b", *overrides, multirun=True).runs)

    assert runs("env.train_data=/a.parquet,/b.parquet") == 2
    assert runs("optim.micro_batch_tokens=4096,8192") == 1
    assert runs("optim.micro_batch_tokens=4096,8192", "backend.version=0.4.1") == 2


def test_an_overlong_penalty_that_verl_never_reaches_gets_a_warning():
    (found,) = findings("model=qwen3_8b", "algorithm=dapo", "rollout.max_total_tokens=1200", level="warning")
    assert "starts after 820 tokens, but responses are cut off at 688" in found.message
