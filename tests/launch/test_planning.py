"""What is said of a launch before any cluster is asked."""

import json
import os
import random
import time
from dataclasses import replace
from pathlib import Path

import pytest

from rlrun import launch
from rlrun.config.schema.placement import LAUNCHER_PROPERTIES
from rlrun.launch.registry import LAUNCHERS
from rlrun.launch.slurm.array import options_of
from rlrun.runtime.duration import as_slurm_time, seconds_in
from rlrun.runtime.job_environment import JOB_ENVIRONMENTS
from rlrun.runtime.state import State, Submission, write_state
from rlrun.store.folder import RunFolder
from rlrun.store.freeze import freeze
from rlrun.store.launch_spec import launch_spec_of
from tests.helpers import HEADLINE, TINY, findings, job, plan, the_error, write, write_site
from tests.launch.cluster import SECRET

ON_SLURM = (*TINY, "launcher=slurm")


def test_every_table_names_the_same_launchers():
    files = {file.stem for file in (Path(__file__).parents[2] / "launchers").glob("*.yaml")}
    assert set(LAUNCHERS) == set(LAUNCHER_PROPERTIES) == set(JOB_ENVIRONMENTS) == files
    for name in files:
        run = job(*TINY, f"launcher={name}").run
        runtime_joins_ray = JOB_ENVIRONMENTS[name].joins_ray_cluster
        assert (run.launcher.name, run.launcher.properties.has_ray_cluster) == (name, runtime_joins_ray)


@pytest.mark.parametrize(
    ("overrides", "launcher"),
    [
        (HEADLINE, "slurm"),
        ((*HEADLINE, "launcher=local"), "local"),
        ((*HEADLINE, "hardware.nodes=1"), "local"),
        (("model=qwen3_8b", "hardware=1x8h100", "hardware.nodes=3"), "slurm"),
        ((*TINY, "hydra/launcher=submitit_slurm"), "slurm"),
    ],
)
def test_several_nodes_propose_slurm(overrides, launcher):
    assert plan(*overrides).runs[0].job.run.launcher.name == launcher


def test_submitits_keys_are_understood_and_change_no_id():
    theirs = ["timeout_min=240", "partition=a", "mem_gb=64", "array_parallelism=3", "additional_parameters.qos_x=b"]
    ours = ["time=4h", "partition=a", "memory=64G", "max_parallel=3", "sbatch.qos_x=b"]
    first = job(*TINY, "hydra/launcher=submitit_slurm", *(f"+hydra.launcher.{word}" for word in theirs))
    assert first.run == job(*ON_SLURM, *(f"launcher.{word}" for word in ours)).run
    assert first.id == job(*TINY).id


@pytest.mark.parametrize(
    ("text", "hours"),
    [("4:00:00", 4), ("04:00:00", 4), ("4h", 4), ("1-00:00:00", 24), ("240", 4), ("30:00", 0.5), ("1h30m", 1.5)],
)
def test_a_time_means_the_same_typed_or_in_a_file(text, hours):
    write("conf/launcher/mine.yaml", f"defaults: [slurm, _self_]\ntime: {text}")
    found = [job(*ON_SLURM, f"launcher.time={text}"), job(*TINY, "launcher=mine")]
    write_site(f"launchers:\n  slurm:\n    time: {text}")
    assert {seconds_in(each.run.launcher.time) for each in (*found, job(*ON_SLURM))} == {hours * 3600}


def test_times_in_any_spelling_add_up(samples):
    rng = random.Random(0)
    for _ in range(samples(200, 5000)):
        days, hours, minutes, seconds = (rng.randint(0, 99) for _ in range(4))
        total = ((days * 24 + hours) * 60 + minutes) * 60 + seconds
        spellings = [f"{days}-{hours}:{minutes:02}:{seconds}", f"{days}d {hours}H{minutes}min{seconds}s"]
        assert {seconds_in(text) for text in (*spellings, as_slurm_time(total))} == {total}


@pytest.mark.parametrize("text", ["0", "soon", "1.5", "-4h", "1:2:3:4", "true", "4h30"])
def test_what_is_no_time_is_refused(text):
    assert "such as 4:00:00" in the_error(*ON_SLURM, f"launcher.time={text}").message


@pytest.mark.parametrize(
    ("overrides", "asked"),
    [
        ([], {"gpus-per-node": "8", "cpus-per-task": "64"}),
        (
            ["launcher.sbatch.gres=gpu:h100:8", "launcher.sbatch.exclusive=true"],
            {"gres": "gpu:h100:8", "exclusive": None},
        ),
        (["launcher.sbatch.gpus_per_node=false", "launcher.cpus_per_node=9"], {"cpus-per-task": "9"}),
    ],
)
def test_a_sites_way_to_ask_for_gpus_replaces_ours(overrides, asked):
    assert options_of(job(*HEADLINE, *overrides).run) == {"nodes": "2", "ntasks-per-node": "1", **asked}


@pytest.mark.parametrize(
    ("overrides", "code"),
    [
        ((*TINY, "launcher.partition=gpu"), "key-of-another-launcher"),
        ((*ON_SLURM, "launcher.address=http://a:1"), "key-of-another-launcher"),
        ((*ON_SLURM, "launcher.sbatch.time=4"), "sbatch-option-taken"),
        ((*ON_SLURM, "launcher.sbatch.output=x"), "sbatch-option-taken"),
        ((*ON_SLURM, "launcher.sbatch.p=x"), "unknown-key"),
        ((*ON_SLURM, "launcher.partition='a\nb'"), "bad-value"),
        ((*HEADLINE, "launcher=ray"), "conflict"),
        ((*TINY, "backend.container=x", "backend.container_runtime=pyxis"), "conflict"),
        ((*ON_SLURM, "backend.container=x", "run.root='a,b'"), "cannot-mount"),
    ],
)
def test_what_cannot_work_is_refused(overrides, code):
    assert the_error(*overrides).code == code


@pytest.mark.parametrize(
    ("text", "hint"),
    [("launchers: {slurn: {}}", "Did you mean slurm?"), ("launchers: {slurm: {partiton: a}}", "slurm.partition?")],
)
def test_a_typo_in_the_sites_launchers_is_found_on_any_launcher(text, hint):
    write_site(text)
    assert hint in the_error(*TINY).message


def test_a_run_that_would_never_save_warns():
    assert findings(*ON_SLURM, "run.save_every=null", code="never-saves")
    assert findings(*ON_SLURM, "run.save_every=100", "run.steps=100", code="never-saves")
    for fine in (
        (*TINY, "run.save_every=null"),
        ON_SLURM,
        HEADLINE,
        (*ON_SLURM, "run.save_every=null", "run.exit_every=5"),
    ):
        assert not findings(*fine, code="never-saves")


def test_one_warning_names_all_that_could_end_a_run_before_it_saves():
    unsaved = ("backend.entrypoint=counter", "run.save_every=null", "run.stop_if=entropy < 0.1")
    (on_slurm,) = findings(*ON_SLURM, *unsaved, code="never-saves")
    assert "so a stop rule, a time limit, a preemption or a crash can lose" in on_slurm.message
    (here,) = findings(*TINY, *unsaved, "sweep.gpu_hours=1", code="never-saves")
    assert "so a stop rule or the budget can lose" in here.message
    # The embedded trainer saves when it is stopped.
    assert not findings(*TINY, *unsaved[1:], code="never-saves")


def test_megatron_is_asked_to_save_only_between_rollouts():
    for more, expected in [((), True), (("algorithm.minibatches=4",), False), (("launcher=local",), False)]:
        command = job(*HEADLINE, *more).command
        assert command.saves_on_sigterm == ("--exit-signal-handler" in command.args) == expected
    assert job(*HEADLINE, "native.megatron.exit-signal-handler=true").command.args.count("--exit-signal-handler") == 1


def test_a_dry_run_shows_the_sbatch_text(train):
    lines = [line.strip() for line in train(*HEADLINE, "launcher.time=4h", "--dry-run").out.splitlines()]
    asked = ("nodes=2", "gpus-per-node=8", "time=04:00:00", "mem=0")
    assert {f"#SBATCH --{option}" for option in asked} <= set(lines)


def test_pyxis_gets_the_image_and_what_the_run_reads(tmp_path, monkeypatch):
    cache = write("hf/hub/version.txt", "1").parents[1]
    monkeypatch.setenv("HF_HOME", str(cache))
    monkeypatch.delenv("HF_HUB_CACHE", raising=False)
    weights = write("weights/latest_checkpointed_iteration.txt", "1").parent
    inside = ["backend.python=/inside/python", "backend.checkout=/inside/Megatron-LM", "backend.mounts=[/a,/b:/c]"]
    settings = [
        *HEADLINE,
        *inside,
        "backend.container='nvcr.io#nvidia/pytorch:25.06'",
        f"model.megatron_checkpoint={weights}",
    ]
    assert launch_spec_of(job(*settings)).srun[-3:] == [
        "--container-writable",
        "--container-image=nvcr.io#nvidia/pytorch:25.06",
        f"--container-mounts={tmp_path}/outputs:{tmp_path}/outputs,{cache}:{cache},{weights}:{weights},/a:/a,/b:/c",
    ]
    assert "25.06, through pyxis" in launch.preview([job(*settings)])[0]
    assert {finding.keys[0] for finding in findings(*settings, code="missing-path")} == {"model.tokenizer"}


@pytest.mark.parametrize(
    "override",
    [
        f"run.secrets=[{SECRET}]",
        f"run.name=with-{SECRET}",
        "backend.variables.ANY=${oc.env:PLANTED}",
        f"launcher.setup=['export HF_TOKEN={SECRET}']",
    ],
)
def test_a_secrets_value_is_refused_and_not_repeated(train, monkeypatch, override):
    monkeypatch.setenv("PLANTED", SECRET)
    result = train(*ON_SLURM, "run.secrets=PLANTED", override, "--dry-run", "--json")
    assert (result.status, SECRET in result.out + result.err) == (2, False)
    assert "secret-in-config" in result.out


def test_secrets_are_named_by_the_site_and_the_experiment_and_must_be_set(monkeypatch):
    monkeypatch.setenv("OF_THE_SITE", "x")
    write("conf/experiment/mine.yaml", "# @package _global_\nrun: {secrets: [OF_THE_RUN]}")
    site = {"run": {"secrets": ["OF_THE_SITE"]}, "launchers": {"slurm": {"setup": 'export HF_TOKEN="$(cat ~/.hf)"'}}}
    write_site(json.dumps(site))
    assert job(*ON_SLURM, "experiment=mine").run.run.secrets == ["OF_THE_SITE", "OF_THE_RUN"]
    (missing,) = findings(*ON_SLURM, "experiment=mine", code="missing-secret")
    assert "OF_THE_RUN" in missing.message


def test_away_from_its_cluster_a_run_is_judged_by_its_heartbeat(monkeypatch):
    monkeypatch.setenv("PATH", "")
    planned = job(*ON_SLURM)
    freeze(planned, fresh=False, submission=Submission("slurm", "ticket", "far", "0", job_id="1"))
    write_state(planned.directory, State("running", 1))
    folder = RunFolder(planned.directory)
    assert launch.states([folder])[0].state == "running"
    os.utime(planned.directory / "state.json", (time.time() - 3600,) * 2)
    (state,) = launch.states([folder])
    assert (state.state, state.reason.partition(";")[0]) == ("failed", "no heartbeat for 60 min")


def test_a_finished_run_whose_epochs_only_the_framework_counts_is_not_trained_again():
    def frozen(epochs):
        planned = job(*TINY, f"run.epochs={epochs}")
        return freeze(replace(planned, facts=replace(planned.facts, steps=0)), fresh=False)

    assert frozen(2) == "ready"
    write_state(job(*TINY).directory, State("done", 1))
    assert [frozen(1), frozen(2), frozen(3)] == ["finished", "finished", "ready"]
