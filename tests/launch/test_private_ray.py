"""A Ray backend's own cluster, with the real Ray, on the SLURM rig's nodes."""

import json
from pathlib import Path

import psutil
import pytest

from rlrun.runtime.state import read_state
from tests.helpers import AWKWARD, wait_until
from tests.launch.cluster import SECRET, bypasses_both_nodes, holders_of, own_processes, ray_run, release, variables

pytestmark = [pytest.mark.heavy, pytest.mark.usefixtures("quiet_ray")]

LIGHT = "launcher.ray_start=['--include-dashboard=false','--object-store-memory=100000000']"


def seen_by(run):
    file = Path(run["dir"], "seen.json")
    return file.exists() and json.loads(file.read_text())


def temp_folders():
    words = [word for ray in own_processes("ray.scripts.scripts") for word in ray.cmdline()]
    return {word.removeprefix("--temp-dir=") for word in words if word.startswith("--temp-dir=")}


def test_two_jobs_form_a_cluster_each_over_the_same_two_nodes(slurm, monkeypatch):
    monkeypatch.setenv("PLANTED", SECRET)
    monkeypatch.setenv("RAY_ADDRESS", "login:1")  # Left over in the submitter's shell.
    monkeypatch.setenv("http_proxy", "http://127.0.0.1:9")
    settings = [*ray_run(nodes=2, gpus=4), LIGHT, "run.secrets=[PLANTED]", *variables(HOLD=1, TEXT=AWKWARD)]
    first, second = runs = slurm.submit("-m", *settings, "run.seed=1,2")
    wait_until(lambda: all(map(seen_by, runs)) or len(slurm.queue()) < 2, 600, every=1)
    for run in runs:
        assert seen_by(run), slurm.rlrun("logs", run["id"]).out
        actors = seen_by(run)["actors"]
        assert (seen_by(run)["args"], seen_by(run)["gpus"]) == (run["args"], 8)
        assert sorted(actor["host"] for actor in actors) == ["n1", "n2"]
        assert {(a["TEXT"], a["secret"], a["ROCR_VISIBLE_DEVICES"]) for a in actors} == {(AWKWARD, len(SECRET), None)}
        assert all(bypasses_both_nodes(actor) for actor in actors)
    assert seen_by(first)["address"] != seen_by(second)["address"]
    tokens = [token.read_text() for token in Path("outputs").glob("*/.attempt-1/token")]
    assert [holders_of(secret) for secret in (SECRET, *tokens)] == [[], ["token"], ["token"]]
    temps = temp_folders()
    assert len(temps) == 2

    assert slurm.rlrun("cancel", first["id"]).status == 0
    release()
    slurm.drain()
    # The second one's actors answered again after the first was gone.
    assert [entry["state"] for entry in slurm.status(first["id"], second["id"])] == ["cancelled", "done"]
    assert "the secret is [secret]" in slurm.rlrun("logs", second["id"]).out
    assert (own_processes(), [temp for temp in temps if Path(temp).exists()]) == ([], [])


def test_it_gives_up_on_gpus_that_never_register(slurm):
    short = LIGHT.replace("]", ",'--num-gpus=1']")
    result = slurm.rlrun("train", *ray_run(nodes=2, gpus=2), short, "launcher.startup_time=25s", "--wait", "--json")
    (run,) = result.json["runs"]
    assert (result.status, seen_by(run)) == (1, False)
    assert run["remark"].endswith("within launcher.startup_time (25 s)")
    slurm.drain()
    assert own_processes() == []


def test_the_local_launcher_starts_one_and_ends_it_after_a_crash(slurm, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6")
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    result = slurm.rlrun("train", *ray_run(nodes=1, gpus=2), *variables(CRASH=1), "--json", host="n1")
    (run,) = result.json["runs"]
    assert (result.status, run["launcher"], seen_by(run)["gpus"], own_processes()) == (1, "local", 2, [])
    assert slurm.status()[0]["cause"].startswith("missing module a_module_that_is_missing")
    assert Path(run["dir"], "logs", "attempt-001.ray0", "raylet.out").stat().st_size


@pytest.mark.slow
def test_a_killed_actor_is_survived(slurm):
    (run,) = slurm.submit(*ray_run(nodes=1, gpus=1), "launcher=slurm", LIGHT, *variables(HOLD=1))
    wait_until(lambda: seen_by(run))
    (actor,) = [process for process in psutil.process_iter(["cmdline"]) if is_actor_of(process, run)]
    actor.kill()
    release()
    slurm.drain()
    assert (slurm.status()[0]["state"], read_state(Path(run["dir"])).attempt) == ("done", 2)


def is_actor_of(process, run):
    """Ray's renaming of a process overwrites its environment."""
    return "ray::Worker" in "".join(process.info["cmdline"] or ()) and process.cwd() == run["dir"]
