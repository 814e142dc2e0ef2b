"""Submitting to a real SLURM."""

import json
import os
import random
import re
import subprocess
from pathlib import Path

import pytest

from rlrun.runtime.state import read_state
from tests.helpers import HEADLINE, ROOT, typed, wait_until, write, write_site
from tests.launch.cluster import (
    COUNTER,
    RLRUN,
    SECRET,
    any_text,
    holders_of,
    megatron_site,
    own_processes,
    release,
    starts,
    variables,
)

pytestmark = pytest.mark.heavy

ON_SLURM = (*COUNTER, "launcher=slurm")
HELD = "launcher.sbatch.hold=true"


def test_the_headline_forms_16_ranks_on_two_nodes(slurm):
    checkout = megatron_site(launchers={"slurm": {"partition": "gpu", "time": "4h", "account": "research"}})
    (run,) = slurm.submit(*HEADLINE, "run.steps=2", *variables(NOTE="it's $HOME"))
    assert slurm.queue("%i %D %l %P %a") == [f"{run['job']} 2 4:00:00 gpu research"]
    assert "gres:gpu:8" in slurm.ask("scontrol", "show", "job", run["job"])
    slurm.drain()
    assert [(entry["state"], entry["step"]) for entry in slurm.status()] == [("done", 2)]
    ranks = [json.loads(Path(run["dir"], "checkpoints", f"rank{rank}.json").read_text()) for rank in range(16)]
    assert sorted(seen.pop("host") for seen in ranks) == ["n1"] * 8 + ["n2"] * 8
    planned = {"WORLD_SIZE": "16", "UB_TIMEOUT": "720", "NOTE": "it's $HOME"}
    assert ranks == [{"args": run["args"], "variables": planned, "cwd": str(checkout), "sum_of_ranks": 120}] * 16


def test_one_ranks_failure_ends_the_job_with_its_exit_code(slurm):
    megatron_site()
    small = ("hardware.gpus_per_node=1", "model.parallel.tensor=2", "launcher.interface=eth0")
    result = slurm.rlrun("train", *HEADLINE, *small, *variables(FAILING_RANK=1), "--wait", "--json")
    (run,) = result.json["runs"]
    assert (result.status, run["state"], run["remark"]) == (1, "failed", "local rank 0 on n2 exited with status 7")
    slurm.drain()
    assert "ExitCode=7:0" in slurm.ask("scontrol", "show", "job", run["job"])
    assert own_processes() == []


def test_a_sweep_is_an_array_for_each_shape_split_at_the_limit(slurm):
    sweep = ("-m", *ON_SLURM, "run.seed=range(5)", "hardware.gpus_per_node=0,1", "launcher.max_parallel=2")
    runs = slurm.submit(*sweep, *variables(HOLD_AT=1))
    arrays = {}
    for run in runs:
        arrays.setdefault(run["job"].partition("_")[0], []).append(run["config"]["hardware"]["gpus_per_node"])
    assert sorted(arrays.values()) == [[0], [0] * 4, [1], [1] * 4]
    wait_until(lambda: sum(bool(starts(run["dir"])) for run in runs) == 4)
    assert sorted(entry["state"] for entry in slurm.status(runs[0]["sweep"])) == ["pending"] * 6 + ["running"] * 4
    again = slurm.submit(*sweep, *variables(HOLD_AT=1))
    assert [run["job"] for run in again] == [run["job"] for run in runs]
    assert "First: rlrun cancel" in slurm.rlrun("train", *sweep, "--fresh").err
    release()
    slurm.drain()
    assert [(entry["state"], len(starts(entry["dir"]))) for entry in slurm.status()] == [("done", 1)] * 10
    assert {run["remark"] for run in slurm.submit(*sweep)} == {"already trained"}
    assert slurm.queue() == []


def test_a_queued_job_is_deaf_to_later_edits(slurm):
    experiment = write("conf/experiment/mine.yaml", "# @package _global_\nbackend: {variables: {TEXT: before}}")
    (run,) = slurm.submit(*ON_SLURM, "experiment=mine", HELD)
    experiment.write_text(experiment.read_text().replace("before", "after"))
    assert slurm.submit(*ON_SLURM, "experiment=mine")[0]["remark"] == "already queued"
    slurm.ask("scontrol", "release", run["job"])
    slurm.drain()
    assert [start["TEXT"] for start in starts(run["dir"])] == ["before"]


def test_a_job_needs_no_rlrun_on_its_node(slurm):
    """So no upgrade can change it either."""
    setup = "mount -t tmpfs none " + str(ROOT / "src")
    bare = [typed("launcher.setup", f"{setup} && trap 'umount {ROOT}/src' EXIT")]
    (run,) = slurm.submit(*ON_SLURM, *bare, "--wait")
    assert run["state"] == "done"


@pytest.mark.parametrize(
    ("setting", "complaint"),
    [
        ("launcher.partition=nope", "invalid partition"),
        ("launcher.memory=9T", "node configuration is not available"),
        ("launcher.sbatch.no_such_option=1", "unrecognized option"),
    ],
)
def test_what_slurm_would_never_run_is_refused(slurm, setting, complaint):
    result = slurm.rlrun("train", *ON_SLURM, setting)
    assert (result.status, slurm.queue(), list(Path("outputs").glob("*/run.json"))) == (2, [], [])
    assert re.search(f"slurm-refused .*{complaint}", result.err)


def test_times_mean_what_sbatch_takes_them_for(slurm):
    native = ["4:00:00", "04:00:00", "1-00:00:00", "30:00", "90", "2-12", "1-2:30"]
    for seed, time_limit in enumerate([*native, "4h"]):
        write_site(f"launchers:\n  slurm:\n    time: {time_limit}\n")
        (run,) = slurm.submit(*ON_SLURM, HELD, f"run.seed={seed}")
        theirs = slurm.ask("sbatch", "--parsable", "-H", f"--time={time_limit.replace('4h', '240')}", "--wrap=true")
        assert slurm.queue("%l", f"--jobs={run['job']}") == slurm.queue("%l", f"--jobs={theirs}")


def test_the_site_beats_sbatch_variables_and_an_enclosing_job_does_not_leak(slurm, monkeypatch):
    inherited = {
        "SBATCH_PARTITION": "urgent",
        "SBATCH_WAIT": "1",
        "SLURM_ARRAY_TASK_ID": "9",
        "SLURM_MEM_PER_NODE": "9",
        "SRUN_CPUS_PER_TASK": "99",
    }
    for name, value in inherited.items():
        monkeypatch.setenv(name, value)
    (run,) = slurm.submit(*COUNTER, "hydra/launcher=submitit_slurm", "hydra.launcher.partition=gpu", HELD)
    assert slurm.queue("%P") == ["gpu"]
    slurm.ask("scontrol", "release", run["job"])
    slurm.drain()
    assert read_state(Path(run["dir"])).state == "done"


def test_set_up_lines_run_first_and_their_failure_is_shown(slurm):
    write_site("""
        launchers:
          slurm:
            setup:
              - export TEXT="${SLURMD_NODENAME:-x} $(echo set up)"
              - "# A comment"
              - test -e ready || no_such_command
    """)
    result = slurm.rlrun("train", *ON_SLURM, "--wait")
    assert result.status == 1
    assert "no_such_command: command not found" in result.out
    assert "Line 3 of launcher.setup failed." in slurm.rlrun("logs", "tiny-copy").out
    Path("ready").touch()
    (run,) = slurm.rlrun("resume", "tiny-copy", "--wait", "--json").json["runs"]
    assert [start["TEXT"] for start in starts(run["dir"])] == ["n1 set up"]


def test_any_text_arrives_unchanged_through_sbatch_and_srun(slurm, samples):
    rng, cases = random.Random(0), []
    for _ in range(samples(4, 40)):
        root, name, text = any_text(rng).replace("/", ""), any_text(rng), any_text(rng, 40)
        comment = "".join(filter(str.isprintable, any_text(rng, 20)))
        words = [typed("run.root", root), typed("run.name", name), typed("launcher.sbatch.comment", comment)]
        runs = slurm.submit(
            "-m", *ON_SLURM, *words, *variables(TEXT=text), f"run.seed=range({rng.randint(1, 2)})", HELD
        )
        # The script's own lines say the same as the arguments that it was submitted with.
        (script,) = Path(root).glob(".submissions/*/job.sbatch")
        by_hand = slurm.ask("sbatch", "--parsable", script.absolute())
        assert set(slurm.queue("%k", f"--jobs={runs[0]['job']},{by_hand}")) == {comment}
        slurm.ask("scancel", by_hand)
        slurm.ask("scontrol", "release", runs[0]["job"].partition("_")[0])
        cases += [(run["dir"], os.path.abspath(root), name, text) for run in runs]
    slurm.drain()
    for folder, root, name, text in cases:
        assert os.path.dirname(folder) == root
        assert [(start["name"], start["TEXT"]) for start in starts(folder)] == [(name, text)]
    assert list(Path().rglob("pwned")) == []


@pytest.mark.parametrize(("export", "files"), [("ALL", []), ("NONE", ["secrets.sh"])])
def test_a_secret_reaches_the_trainer_and_nothing_else(slurm, monkeypatch, export, files):
    monkeypatch.setenv("PLANTED", SECRET)
    settings = [*ON_SLURM, "run.secrets=[PLANTED]", f"launcher.sbatch.export={export}", *variables(HOLD_AT=2)]
    shown = [slurm.rlrun("train", *settings, *flags) for flags in (["--dry-run"], ["--dry-run", "--json"], [])]
    (folder,) = Path("outputs").glob("[!.]*")
    wait_until(lambda: "step 1" in slurm.rlrun("logs", folder).out)
    shown += [slurm.call("scontrol", "show", "job"), slurm.rlrun("logs", folder)]
    assert (holders_of(SECRET), SECRET in str(shown)) == (files, False)
    assert all((folder / name).stat().st_mode & 0o777 == 0o600 for name in files)
    assert "from step 0 [secret]" in shown[-1].out
    release()
    slurm.drain()
    assert (starts(folder)[0]["secrets"], holders_of(SECRET)) == ({"PLANTED": len(SECRET)}, [])


def test_two_trains_at_once_submit_each_run_once(slurm):
    command = slurm.on("login", *RLRUN, "train", "-m", *ON_SLURM, "run.seed=range(6)", HELD, "--json")
    both = [subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) for _ in range(2)]
    first, second = ([run["job"] for run in json.loads(process.communicate()[0])["runs"]] for process in both)
    assert first == second == sorted(slurm.queue(), key=first.index)


KILLED_AT_THE_NTH_EFFECT = """
import os, sys
from rlrun.cli.main import main

left = int(sys.argv[1])
def count(event, arguments):
    global left
    if event in ("os.rename", "os.mkdir", "subprocess.Popen") and (left := left - 1) == 0:
        os.kill(os.getpid(), 9)
sys.addaudithook(count)
main(sys.argv[2:])
print(int(sys.argv[1]) - left, file=sys.stderr)
"""


def test_a_train_killed_at_any_point_loses_no_run_and_starts_none_twice(slurm, samples):
    def sweep(number):
        return ["train", "-m", *ON_SLURM, "run.seed=range(5)", f"run.root=case{number}", "launcher.max_parallel=null"]

    def killed_at(effect):
        return slurm.call(RLRUN[0], "-B", "-c", KILLED_AT_THE_NTH_EFFECT, str(effect), *sweep(effect))

    effects = int(killed_at(0).err.split()[-1])
    # The last ones are around the two sbatch calls.
    points = sorted({*random.Random(0).sample(range(1, effects), samples(2, effects - 1)), effects - 9, effects})
    for effect in points:
        assert killed_at(effect).status == -9
        assert slurm.rlrun(*sweep(effect)).status == 0
        slurm.drain()
        folders = list(Path(f"case{effect}").glob("[!.]*"))
        assert [(read_state(folder).state, len(starts(folder))) for folder in folders] == [("done", 1)] * 5, effect


def test_a_superseded_job_stands_down(slurm):
    (run,) = slurm.submit(*ON_SLURM, HELD)
    Path(run["dir"], "submission.json").unlink()
    (second,) = slurm.submit(*ON_SLURM, *variables(HOLD_AT=2))
    wait_until(lambda: starts(run["dir"]))
    slurm.ask("scontrol", "release", run["job"])
    wait_until(lambda: slurm.queue() == [second["job"]], every=0.3)
    assert [start["SLURM_JOB_ID"] for start in starts(run["dir"])] == [second["job"]]


@pytest.mark.parametrize(
    ("options", "problem"), [("size=16k", "No space left on device"), ("ro", "that you can write")]
)
def test_a_full_or_unwritable_root_is_a_clear_error(slurm, tmp_path, options, problem):
    Path("disk").mkdir()
    slurm.ask("mount", "-t", "tmpfs", "-o", options, "none", tmp_path / "disk")
    try:
        result = slurm.rlrun("train", *ON_SLURM, "run.root=disk")
    finally:
        slurm.ask("umount", tmp_path / "disk")
    assert (result.status, slurm.queue()) == (2, [])
    assert re.search(f"unwritable-root .*{problem}.*run.root=PATH", result.err)


def test_a_teams_root_stays_open_to_the_team(slurm):
    Path("outputs").mkdir()
    Path("outputs").chmod(0o775)
    slurm.submit(*ON_SLURM, HELD)
    modes = [Path("outputs", name).stat().st_mode & 0o777 for name in (".submissions", ".submissions/lock", ".data")]
    assert modes == [0o775, 0o664, 0o775]


def test_a_local_train_waits_for_the_clusters_job(slurm):
    (run,) = slurm.submit(*ON_SLURM, *variables(HOLD_AT=2))
    local = subprocess.Popen(slurm.on("login", *RLRUN, "train", *COUNTER), stdout=subprocess.PIPE, text=True)
    assert any("a cluster job has it" in line for line in local.stdout)
    release()
    assert "already trained" in local.communicate()[0]
    assert len(starts(run["dir"])) == 1


def test_ctrl_c_while_waiting_leaves_the_job(slurm):
    program = "import signal, sys; from rlrun.cli.main import main; signal.signal(2, signal.default_int_handler);"
    command = slurm.on("login", RLRUN[0], "-c", f"{program} sys.exit(main())", "train", *ON_SLURM, HELD, "--wait")
    process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
    assert any("JobHeldUser" in line for line in process.stdout)
    process.send_signal(2)
    assert "rlrun cancel" in process.communicate()[0]
    assert (process.returncode, len(slurm.queue())) == (130, 1)


def test_the_doctor_asks_slurm_about_the_sites_settings(slurm):
    for partition, status, summary in [("gpu", 0, "would take a job"), ("absent", 1, "takes no job")]:
        write_site(f"launchers: {{slurm: {{partition: {partition}}}}}")
        result = slurm.rlrun("doctor", "--json")
        summaries = {check["subject"]: check["summary"] for check in result.json["checks"]}
        assert (result.status, summaries["SLURM"], slurm.queue()) == (status, summary, [])
