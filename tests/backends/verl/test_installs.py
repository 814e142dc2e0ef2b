"""Planning for the user's own verl: a checkout, or whatever an interpreter has."""

import json
import shutil
import sys
from pathlib import Path

import pytest

from rlrun.runtime.state import State, write_state
from rlrun.store.freeze import freeze
from tests.backends.verl.forks import edit, fork_of
from tests.backends.verl.runs import ACTOR, QWEN, parsed
from tests.helpers import findings, fixed, job, plan, the_error, typed, write, write_site
from tests.rigs.verl_config import folder_of

pytestmark = pytest.mark.heavy

CONFIG = "fork/verl/trainer/config/ppo_trainer.yaml"


@pytest.fixture
def fork():
    checkout = fork_of("0.4.1")
    write("fork/verl/__init__.py", "open('imported', 'w')")
    write("fork/verl/version/version", "0.4.1.dev0")
    edit(CONFIG, "\nalgorithm:\n", "\ncurriculum:\n  stages: 3\n\nalgorithm:\n")
    return (*QWEN, typed("backend.checkout", checkout))


def interpreter_with(version):
    write("python", f'#!/bin/sh\nPYTHONPATH={folder_of(version)} exec {sys.executable} "$@"\n').chmod(0o755)
    return typed("backend.python", str(Path("python").absolute()))


def test_a_checkouts_keys_are_read_without_running_it(fork):
    planned = job(*fork, "native.verl.curriculum.stages=4")
    assert (planned.run.backend.version, "curriculum.stages=4" in planned.command.args) == ("0.4.1.dev0", True)
    assert findings(*fork, "native.verl.curriculum.stages=4", code="unknown-key") == []
    (misspelt,) = findings(*fork, "native.verl.curriculum.stage=4", code="unknown-key")
    assert "your verl 0.4.1.dev0. Did you mean native.verl.curriculum.stages?" in misspelt.message
    assert not list(Path().rglob("imported"))


def test_an_edit_of_the_config_is_seen_and_changes_the_id_if_it_may_change_the_result(fork):
    before = job(*fork).id
    edit(CONFIG, "project_name: verl_examples", "project_name: ours")
    assert job(*fork).id == before
    edit(CONFIG, "stages: 3", "stages: 12")
    assert job(*fork).id != before


def test_a_key_that_the_fork_has_dropped_is_not_written_and_its_setting_is_refused(fork):
    edit(CONFIG, "    clip_ratio_c: 3.0\n", "")
    edit(CONFIG, "    ppo_epochs: 1\n", "")
    errors = [found for found in plan(*fork).all_findings() if found.level == "error"]
    assert [(found.code, found.keys) for found in errors] == [("unsupported", ("algorithm.passes",))]
    assert not [arg for arg in plan(*fork).runs[0].job.command.args if "clip_ratio_c" in arg or "ppo_epochs" in arg]


def test_an_entry_point_with_a_config_of_its_own_is_planned_for_that(fork):
    write("fork/recipe/main.py", "import hydra\n@hydra.main(config_path='conf', config_name='ours')\ndef main(c): ...")
    ours = {
        "hydra": {"searchpath": ["pkg://verl.trainer.config"]},
        "defaults": ["ppo_trainer", "_self_"],
        "algorithm": {"filter_groups": {"enable": False, "metric": None}},
    }
    write("fork/recipe/conf/ours.yaml", json.dumps(ours))
    assert the_error(*fork, "algorithm.dynamic_sampling=true").code == "unsupported"
    planned = job(*fork, "backend.entrypoint=recipe.main", "algorithm.dynamic_sampling=true")
    assert "algorithm.filter_groups.enable=true" in planned.command.args
    assert not list(Path().rglob("imported"))


def test_a_tree_that_cannot_be_read_is_refused_unless_a_release_stands_in(fork):
    edit(CONFIG, "stages: 3", "stages: [3")
    assert "ParserError" in the_error(*fork).message
    assert [found.level for found in findings(*fork, "backend.version=0.4.1", code="install-not-read")] == ["warning"]


def test_an_interpreters_release_has_the_id_and_the_command_of_its_table():
    found, named = job(*QWEN, interpreter_with("0.8.0")), job(*QWEN, "backend.version=0.8.0")
    assert (found.run.backend.version, found.id, found.command.args) == ("0.8.0", named.id, named.command.args)


def test_a_version_that_the_interpreter_does_not_have_is_refused():
    assert "has verl 0.8.0" in fixed("other-dialect", *QWEN, interpreter_with("0.8.0"), "backend.version=0.4.1").message


def test_a_run_that_began_before_its_install_was_read_keeps_its_id(fork):
    Path("fork").rename("elsewhere")
    begun = job(*fork, "backend.version=0.4.1")
    freeze(begun, fresh=False)
    Path("elsewhere").rename("fork")
    assert job(*fork, "backend.version=0.4.1").id != begun.id
    write_state(begun.directory, State("failed", 1))
    assert job(*fork, "backend.version=0.4.1").id == begun.id


def test_an_experiments_checkout_is_not_replaced_by_the_sites(fork):
    write_site(json.dumps({"backends": {"verl": {"checkout": str(folder_of("0.8.0"))}}}))
    write(
        "conf/experiment/ours.yaml",
        "# @package _global_\ndefaults: [{override /backend: verl}]\nbackend: {checkout: fork}",
    )
    assert job(*QWEN).run.backend.version == "0.8.0"
    assert job("experiment=ours", "model=qwen3_8b").run.backend.version == "0.4.1.dev0"


def test_a_key_that_verl_leaves_unread_is_kept_for_a_fork_until_a_run_key_writes_it(fork):
    coefficient = f"native.verl.{ACTOR}.kl_loss_coef=0.5"
    assert parsed(job(*fork, coefficient).command.args)[f"{ACTOR}.kl_loss_coef"] == 0.5
    assert [found.level for found in findings(*fork, coefficient, code="unverified-key")] == ["warning"]
    assert the_error(*fork, coefficient, "algorithm.kl_beta=0.1").code == "native-key-taken"


def test_the_id_follows_a_reference_and_a_link_and_no_folder_or_secret(fork):
    edit(CONFIG, "stages: 3", "stages: ${trainer.nnodes}\n  api_key: sk-0123456789abcdefghijklmnop")
    before = job(*fork).id
    edit(CONFIG, "default_local_dir: checkpoints", "default_local_dir: elsewhere")
    edit(CONFIG, "sk-0123", "sk-3210")
    assert job(*fork).id == job(*fork, "backend.version=0.4.1").id == before
    assert not [file for file in Path("cache").rglob("*.json") if "456789abcdef" in file.read_text()]

    shutil.copytree("fork", "other")
    edit(CONFIG.replace("fork", "other"), "stages: ${trainer.nnodes}", "stages: ${trainer.total_epochs}")
    ids = []
    for target in ("fork", "other"):
        Path("link").unlink(missing_ok=True)
        Path("link").symlink_to(target)
        ids.append(job(*QWEN, "backend.checkout=link").id)
    assert before == ids[0] != ids[1]


def test_a_sweep_over_forks_that_differ_only_in_code_is_refused(fork):
    shutil.copytree("fork", "other")
    (found,) = findings(*QWEN, "backend.checkout=fork,other", multirun=True, code="conflict")
    assert "env.variables.FORK" in found.message


def test_a_plan_runs_nothing_on_the_runs_path_and_reads_no_relative_entry_of_it(fork):
    write("lib/sitecustomize.py", "open('imported', 'w')")
    path = typed("backend.variables.PYTHONPATH", f"{Path('lib').absolute()}:fork")
    assert job(*QWEN, typed("backend.python", sys.executable), path).run.installed is None
    assert not Path("imported").exists()


def test_a_config_that_is_not_there_is_refused(fork):
    assert the_error(*QWEN, *fork[2:], "env=native", "native.verl.config-name=ppo_trainr").code == "install-not-read"


def test_a_replay_asks_for_the_fork_of_its_record(fork):
    original = job(*fork)
    freeze(original, fresh=False)
    record = str(original.directory)
    assert any("author's own verl 0.4.1.dev0" in found.message for found in findings(from_run=record, level="needs"))
    assert job(fork[-1], from_run=record).id == original.id
