"""A cluster's defaults and limits, on a real SLURM."""

import contextlib
import re
from pathlib import Path

import pytest

from rlrun.launch.slurm import defaults
from rlrun.memory.usage import GIB
from rlrun.runtime.state import read_state
from tests.helpers import HEADLINE, plan, wait_until
from tests.launch.cluster import COUNTER, Cluster, megatron_site, starts, variables

pytestmark = pytest.mark.heavy

ON_SLURM = (*COUNTER, "launcher=slurm")
HELD = "launcher.sbatch.hold=true"
ONE_GPU = "hardware.gpus_per_node=1"
SLOW = ("launcher.time=1", "run.steps=400", "run.save_every=200")


@contextlib.contextmanager
def changed(slurm, subject, to, back):
    slurm.ask("scontrol", "update", subject, *to.split())
    try:
        yield
    finally:
        slurm.ask("scontrol", "update", subject, *back.split())


def granted(slurm, *overrides):
    (run,) = slurm.submit(*ON_SLURM, HELD, *overrides)
    (memory, limit), _ = slurm.queue("%m %l")[0].split(), slurm.ask("scancel", run["job"])
    return memory, limit, run["remark"]


def test_a_job_asks_for_all_of_a_whole_node_and_otherwise_for_more_than_its_estimate():
    def asked(*overrides):
        (run,) = plan("launcher=slurm", *overrides).runs
        return defaults.memory([run.job]).get("mem"), run.memory.host_bytes / GIB

    small = ("model=qwen3_8b", "backend=slime", "hardware=1x8h100", "hardware.gpus_per_node=4")
    size, estimated = asked(*small)
    assert int(size.removesuffix("G")) == pytest.approx(1.25 * estimated + 4 * 32, abs=1)
    assert [asked(*HEADLINE)[0], asked(*small, "launcher.sbatch.exclusive=true")[0]] == ["0", "0"]
    assert [asked(*HEADLINE, own)[0] for own in ("launcher.memory=9G", "launcher.sbatch.mem_per_gpu=9G")] == [None] * 2


def test_a_clusters_defaults_are_replaced_only_where_they_are_too_small(slurm):
    with changed(slurm, "partitionname=gpu", "DefaultTime=10 MaxTime=180", "DefaultTime=UNLIMITED MaxTime=UNLIMITED"):
        said = "launcher.time is not set, so an allocation lasts at most 03:00:00"
        assert granted(slurm, ONE_GPU) == ("33G", "3:00:00", said)
    with changed(slurm, "partitionname=gpu", "DefMemPerCPU=9000", "DefMemPerCPU=1000"):
        assert granted(slurm, ONE_GPU) == ("9000M", "UNLIMITED", None)


def test_a_job_waits_for_drained_nodes_unless_they_would_not_do_either(slurm):
    with changed(slurm, "nodename=n1,n2", "state=drain reason=repair", "state=undrain"):
        assert slurm.rlrun("train", *ON_SLURM, "launcher.memory=9T").status == 2
        (run,) = slurm.submit(*ON_SLURM, ONE_GPU)
        assert run["remark"] == "it waits for nodes that are down or drained"
    slurm.drain()
    assert read_state(Path(run["dir"])).state == "done"


@pytest.mark.slow
def test_a_sweep_goes_into_a_limited_queue_as_there_is_room():
    sweep = ("train", "-m", *ON_SLURM, "run.seed=range(6)", "--json")
    with contextlib.closing(Cluster(accounting=True)) as slurm:
        slurm.ask("sacctmgr", "-i", "modify", "user", "root", "set", "MaxSubmitJobs=3")
        first = slurm.rlrun(*sweep, HELD)
        assert [bool(run["job"]) for run in first.json["runs"]] == [True] * 3 + [False] * 3
        assert (first.status, "takes no more of your jobs" in slurm.status()[-1]["reason"]) == (1, True)
        slurm.ask("scontrol", "release", first.json["runs"][0]["job"].partition("_")[0])
        runs = slurm.rlrun(*sweep, "--wait").json["runs"]
    assert [(run["state"], len(starts(run["dir"]))) for run in runs] == [("done", 1)] * 6


def test_a_run_that_cannot_reach_a_checkpoint_stops_at_once_with_an_interval_that_fits(slurm):
    (run,) = slurm.rlrun("train", *ON_SLURM, *SLOW, *variables(SECONDS_A_STEP=1), "--wait", "--json").json["runs"]
    assert (run["state"], len(starts(run["dir"])), run["step"] < 10) == ("failed", 1, True)
    assert 1 <= int(re.search(r"Use run.save_every=(\d+)", run["remark"])[1]) <= 30


def test_a_trainer_that_cannot_be_asked_to_save_is_started_again_with_an_interval_that_fits(slurm):
    (run,) = slurm.submit(*ON_SLURM, *SLOW, *variables(SECONDS_A_STEP=1), HELD)
    # The counter takes its interval as a framework does, once the command has one.
    script, spec = Path(run["dir"], "run.sh"), Path(run["dir"], "launch.json")
    script.write_text(script.read_text().rstrip() + " --save-interval 200\n")
    spec.write_text(spec.read_text().replace('"flag": null', '"flag": "--save-interval"'))
    slurm.ask("scontrol", "release", run["job"])
    second = wait_until(lambda: starts(run["dir"])[1:])[0]
    assert (200 % second["save_every"], second["save_every"] <= 30) == (0, True)
    assert f"continues with run.save_every={second['save_every']}." in slurm.rlrun("logs", run["id"]).out


@pytest.mark.slow
def test_a_whole_allocation_without_a_step_is_not_repeated(slurm):
    (run,) = slurm.submit(*ON_SLURM, "launcher.time=1", *variables(HOLD_AT=1))
    slurm.drain()
    (entry,) = slurm.status()
    assert (entry["state"], len(starts(run["dir"]))) == ("failed", 1)
    assert "within a time limit of 00:01:00" in entry["reason"]


@pytest.mark.slow
def test_a_run_leaves_at_a_checkpoint_when_the_next_is_out_of_reach(slurm):
    settings = ("launcher.time=1", "launcher.save_margin=4s", "run.steps=70", "run.save_every=35")
    (run,) = slurm.submit(*ON_SLURM, *settings, *variables(SECONDS_A_STEP=1), "--wait")
    first = Path(run["dir"], "logs/attempt-001.log").read_text()
    assert (run["state"], len(starts(run["dir"])), "step 35" in first, "step 40" in first) == ("done", 2, True, False)


@pytest.mark.slow
def test_a_step_that_is_longer_than_the_margin_is_still_saved(slurm):
    megatron_site()
    small = ("hardware.gpus_per_node=1", "model.parallel.tensor=2", "run.exit_every=999", "run.save_every=999")
    timing = ("run.steps=999", "launcher.time=1", "launcher.save_margin=1s", *variables(SECONDS_AN_UPDATE=15))
    (run,) = slurm.submit(*HEADLINE, *small, *timing)
    ended = wait_until(lambda: (state := read_state(Path(run["dir"]))).reason and state)
    assert ended.reason == "its allocation ended"
    assert int(Path(run["dir"], "checkpoints/latest_checkpointed_iteration.txt").read_text()) > 0
