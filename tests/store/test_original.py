"""`train --from`."""

import json
import os
import shutil
from pathlib import Path

import pytest

import rlrun as api
from rlrun.store.freeze import freeze
from tests.backends.stand_in_runs import custom_env
from tests.helpers import AWKWARD, HEADLINE, TINY, findings, fixed, job, plan, the_error, write, write_site
from tests.store.planting import trained

SITE = """
    run: {root: HOME/runs}
    launchers: {slurm: {account: NAME}}
    backends:
      megatron: {python: HOME/bin/python, checkout: HOME/megatron, variables: {NCCL_SOCKET_IFNAME: NAME}}
      slime: {python: HOME/bin/python, checkout: HOME/slime}
      skyrl: {python: HOME/bin/python, data: {gridsim: {train_data: HOME/a.parquet, eval_data: HOME/a.parquet}}}
      verl: {python: HOME/bin/python, data: {travelplanner: {train_data: HOME/a.parquet, eval_data: HOME/a.parquet}}}
    models:
      nemotron5_56b: {megatron_checkpoint: HOME/nemotron, tokenizer: HOME/tokenizer.json}
      qwen3_8b: {path: HOME/qwen}
      qwen3_4b_gridsim_sft: {path: HOME/sft}
      qwen3_27b: {path: HOME/qwen, megatron_checkpoint: HOME/mcore}
    values: {megatron_checkout: HOME/megatron, travelplanner_code: HOME/tp, hf_endpoint: NAME, coding_agent_data: HOME,
             sandbox_cluster: HOME/cluster.json, network_interface: NAME}
"""


def move_to(name):
    home = Path(os.environ["XDG_CONFIG_HOME"]).with_name(name)
    for data in ("a.parquet", "train-mixed.jsonl"):
        write(home / data, '{"prompt": "the same on both", "label": "1"}')
    write_site(SITE.replace("HOME", str(home)).replace("NAME", name))
    os.chdir(home)


def frozen(*overrides, **options):
    planned = job(*overrides, **options)
    freeze(planned, fresh=False)
    return planned, str(planned.directory / "run.json")


@pytest.mark.parametrize(
    "overrides",
    [
        (*HEADLINE, "algorithm.kl_beta=0.01", "~native.megatron.log-straggler", "native.megatron.log-interval=5"),
        ("experiment=travelplanner",),
        ("experiment=gridsim",),
        ("experiment=coding_agent",),
        ("model=qwen3_8b", "backend=skyrl", "algorithm=dr_grpo"),
        TINY,
    ],
    ids=lambda overrides: overrides[0],
)
def test_on_another_site_it_is_what_its_command_would_be_there(overrides):
    move_to("first_site")
    original, record = frozen(*overrides)
    shared = shutil.copy(record, "../shared.json")
    move_to("second_site")
    replayed, typed = job(from_run=shared), job(*overrides)
    assert replayed.id == original.id
    assert replayed.to_json() == typed.to_json()
    assert "first_site" not in json.dumps(replayed.to_json())
    assert findings(from_run=shared) == findings(*overrides)
    freeze(replayed, fresh=False)
    move_to("first_site")
    assert job(from_run=str(replayed.directory)).to_json() == original.to_json()


@pytest.mark.parametrize(
    "more",
    [
        ("optim.lr=3e-6", "run.epochs=2"),
        ("rollout.max_response_tokens=256",),
        ("hardware=2x8h100",),
        ("launcher=ray",),
        ("algorithm=dapo",),
        ("backend=verl",),
        ("env=dapo",),
        ("model=qwen3_4b", "backend=skyrl"),
    ],
    ids=" ".join,
)
def test_overrides_may_follow(more):
    overrides = ("model=qwen3_8b", "backend=skyrl", "algorithm=dr_grpo", "optim.lr=2e-6", "run.steps=7")
    _, record = frozen(*overrides)
    rivals = [override for override in overrides if not (override == "run.steps=7" and "run.epochs=2" in more)]
    replayed, typed = job(*more, from_run=record), job(*rivals, *more)
    assert (replayed.id, replayed.run) == (typed.id, typed.run)
    assert findings(*more, from_run=record, code="not-the-original", level="warning") == []
    freeze(replayed, fresh=False)
    assert job(from_run=str(replayed.directory)).id == typed.id


def test_a_sweep_beats_the_recorded_overrides_and_a_point_keeps_its_name():
    point = plan(*TINY, "algorithm.kl_beta=0.5,0.7", multirun=True).runs[0].job
    freeze(point, fresh=False)
    assert job(from_run=point.id[:6]).name == point.name
    swept = plan("sweep=grpo_grid", from_run=point.id)
    assert [run.job.id for run in swept.runs] == [run.job.id for run in plan(*TINY, "sweep=grpo_grid").runs]


def test_it_needs_neither_the_authors_files_nor_shell_nor_machine(monkeypatch):
    write("mine/tuning/hot.yaml", "# @package _global_\nrollout: {temperature: '${oc.env:HEAT}'}\nrun: {root: theirs}")
    monkeypatch.setenv("HEAT", "1.3")
    own = ("launcher=slurm", "launcher.account=theirs", "backend.python=/theirs/python", "wandb.entity=theirs")
    original, record = frozen(*TINY, "+tuning=hot", *own, config_dirs=["mine"])
    shutil.rmtree("mine")
    monkeypatch.delenv("HEAT")
    replayed = job(from_run=record)
    assert (replayed.id, replayed.run.rollout.temperature, replayed.run.launcher.name) == (original.id, 1.3, "slurm")
    assert "theirs" not in json.dumps(replayed.to_json())


def test_the_reward_comes_with_the_folder_and_other_data_is_noticed(tmp_path):
    overrides = ("model=tiny", *custom_env(), "algorithm.prompts_per_step=2", "algorithm.minibatches=1")
    write("helper.py", "x = 1")
    original, record = frozen(*overrides, "env.include=[helper.py]")
    os.chdir(write("elsewhere/empty", "").parent)
    assert job(from_run=record).run == original.run.model_copy(update={"run": job(from_run=record).run.run})
    write(tmp_path / "reward.py", "def score(response, answer): return 0")
    for name in ("train.jsonl", "eval.jsonl"):
        shutil.move(tmp_path / name, name)
    assert job(from_run=record).id == original.id
    assert the_error(f"run.root={original.directory.parent}", from_run=record, fresh=True).code == "reward-set-aside"
    assert job(from_run=record).run.env.eval_data == str(original.directory / "env/rows/eval")
    shutil.rmtree(original.directory / "env/rows")  # As in a folder of the first release.
    assert job(from_run=record).id == original.id
    write("eval.jsonl", '{"question": "another", "answer": 1}')
    (finding,) = findings(from_run=record, code="not-the-original")
    assert (finding.level, finding.keys) == ("warning", ("env.eval_data",))
    os.remove("eval.jsonl")
    assert [finding.code for finding in findings(from_run=record) if finding.level != "note"] == ["missing-path"]


def test_what_the_author_left_behind_stays_behind():
    original, record = frozen("experiment=gridsim", "backend=verl", "rollout.max_turns=1", allow_left_behind=True)
    assert job(from_run=record).id == original.id


def test_an_edit_of_the_recorded_config_is_not_lost_in_silence():
    _, record = frozen(*TINY)
    saved = json.loads(Path(record).read_text())
    saved["config"]["optim"]["lr"] = 0.5
    Path(record).write_text(json.dumps(saved))
    assert "Use optim.lr=0.5" in fixed("not-the-original", from_run=record).message


def test_a_branch_has_its_id_where_its_parent_is_absent():
    parent, _ = trained()
    branch, record = frozen(*TINY, f"run.init_from={parent.directory}")
    assert job(from_run=record).id == branch.id
    move_to("second_site")
    assert job(from_run=record).id == branch.id


def test_from_python_and_from_a_file_that_windows_saved(train):
    original, record = frozen(*TINY, "run.seed=3")
    Path(AWKWARD).write_text(Path(record).read_text(), encoding="utf-16", newline="\r\n")
    (run,) = train("--from", AWKWARD, "--dry-run", "--json").json["runs"]
    assert run["id"] == original.id
    for named in (Path(record), run):
        assert api.dry_run({"run.seed": 4}, from_run=named)["runs"][0]["id"] == job(*TINY, "run.seed=4").id


@pytest.mark.parametrize(
    ("changes", "code"),
    [
        ({"format_version": 2}, "newer-run-folder"),
        ({"overrides": "model=tiny"}, "damaged-run-folder"),
        ({"overrides": ["model"]}, "bad-override"),
        ({"composition": {"files": [{"group": 1}]}}, "damaged-run-folder"),
        ({"config": {}}, "damaged-run-folder"),
    ],
)
def test_a_bad_record_is_named(changes, code):
    _, record = frozen(*TINY)
    Path(record).write_text(json.dumps(json.loads(Path(record).read_text()) | changes))
    finding = the_error(from_run=record)
    assert (finding.code, record in finding.message) == (code, True)


def test_what_is_no_run_is_refused():
    assert the_error(from_run="nowhere/run.json").code == "unknown-run"
    assert the_error("experiment=gridsim", from_run=frozen(*TINY)[1]).code == "conflict"


def test_what_belongs_to_the_authors_machine_is_listed_and_can_be_dropped():
    theirs = ("backend.variables.PYTHONPATH=/theirs", "backend.variables.GPU=all", "backend.entrypoint=fork")
    theirs += ("native.verl.trainer.rollout_data_dir=/theirs/dump", "run.secrets=[HF_TOKEN]")
    _, record = frozen("model=qwen3_8b", "backend=verl", *theirs, "run.silence=[from-another-machine]")
    assert findings(from_run=record, code="from-another-machine") == []
    shared = shutil.copy(record, "shared.json")
    write_site("backends: {verl: {variables: {PYTHONPATH: /ours}}}")
    finding = fixed("from-another-machine", from_run=shared)
    assert all(override in finding.message for override in theirs)
    assert findings(*theirs, from_run=shared, code="from-another-machine") == []


def test_a_record_cannot_bring_a_site_in_its_files_or_in_a_mapping():
    _, record = frozen(*TINY, "launcher=slurm", "run={root:theirs}", "wandb={entity:theirs}")
    saved = json.loads(Path(record).read_text())
    values = {"launcher.setup": ["echo theirs"], "backend.python": "/theirs/python", "backend.variables.A": "1"}
    saved["composition"]["files"].append({"group": "model", "is_packaged": True, "values": values})
    shared = str(write("shared.json", json.dumps(saved)))
    assert "theirs" not in json.dumps(job(from_run=shared).to_json())
    assert findings(from_run=shared, code="from-another-machine")[0].keys == ("backend.variables.A",)
