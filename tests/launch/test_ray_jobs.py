"""launcher=ray, against a real two-node Ray cluster with token authentication."""

import contextlib
import json
import os
import random
import secrets
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.helpers import require_rig, typed, wait_until, write, write_site
from tests.launch.cluster import (
    COUNTER,
    FROM_THE_HUB,
    MARK,
    MODEL_FILES,
    RAY_PYTHON,
    SECRET,
    any_text,
    bypasses_both_nodes,
    holders_of,
    own_processes,
    publish_model,
    ray_run,
    release,
    starts,
    variables,
)
from tests.launch.test_halving import END, HALVING, ending

pytestmark = pytest.mark.heavy

ADDRESS = "http://n1:8265"
ON_RAY = (*COUNTER, "launcher=ray")
GET = """
import sys, urllib.request as web
token = open(sys.argv[2]).read()
print(web.urlopen(web.Request(sys.argv[1], headers={"Authorization": f"Bearer {token}"})).read().decode())
"""


@pytest.fixture(scope="module")
def token_file(cluster):
    """Starts the cluster: a head on n1 and a worker on n2, with two GPUs each."""
    require_rig(RAY_PYTHON.exists(), "Ray is not installed: run `make rigs`")
    with tempfile.TemporaryDirectory(prefix="ray-", dir="/tmp") as home, contextlib.ExitStack() as running:
        write(f"{home}/ray_bootstrap_config.yaml", "{}")  # Or Ray would ask cloud metadata servers where it is.
        token = write(f"{home}/token", secrets.token_hex(16))
        quiet = {"HOME": home, "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/", "RAY_enable_worker_prestart": "0"}
        quiet |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN_PATH": str(token), "RAY_prestart_worker_first_driver": "0"}
        quiet |= dict.fromkeys(["HF_HOME", "HF_HUB_CACHE", "VIRTUAL_ENV"], "")
        quiet |= {"PATH": f"{RAY_PYTHON.parent}:{os.environ['PATH']}", MARK: "the Ray cluster"}
        roles = {
            "n1": ["--head", "--dashboard-host=10.77.0.1", f"--temp-dir={home}"],
            "n2": ["--address=10.77.0.1:6379"],
        }
        for host, role in roles.items():
            sizes = ["--num-gpus=2", "--num-cpus=4", "--object-store-memory=100000000", "--disable-usage-stats"]
            # A PID namespace of its own takes all of Ray with it.
            start = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc", "ray", "start", "--block"]
            command = cluster.on(host, *start, *role, *sizes, f"--node-ip-address=10.77.0.{host[1]}")
            log = Path(home, f"{host}.log")
            output = running.enter_context(log.open("w"))
            unbuffered = os.environ | quiet | {"PYTHONUNBUFFERED": "1"}
            node = subprocess.Popen(command, env=unbuffered, cwd=home, stdout=output, stderr=output, process_group=0)
            running.callback(node.wait)
            running.callback(os.killpg, node.pid, 9)
            wait_until(lambda: "Ray runtime started" in log.read_text() or node.poll(), 300, every=0.5)  # noqa: B023
            assert node.poll() is None, log.read_text()
        yield token


@pytest.fixture
def ray(cluster, token_file):
    write_site(json.dumps({"launchers": {"ray": {"address": ADDRESS, "token_file": str(token_file)}}}))
    return cluster


def marked():
    return variables(**{MARK: os.environ[MARK]})


def ended(ray, *arguments):
    def look():
        entries = ray.status(*arguments)
        return all(entry["state"] not in ("pending", "running") for entry in entries) and entries

    return wait_until(look, 300, every=1)


def test_any_text_and_a_secret_reach_the_actors_and_the_api_shows_neither(ray, token_file, monkeypatch, samples):
    monkeypatch.setenv("PLANTED", SECRET)
    monkeypatch.setenv("RAY_ADDRESS", "http://n2:1")  # Ray's own client would let this win.
    rng = random.Random(0)
    for _ in range(samples(1, 6)):
        root, text = any_text(rng, 12).replace("/", ""), any_text(rng, 60)
        settings = [*ray_run(nodes=2, gpus=2), "launcher=ray", "run.secrets=[PLANTED]", typed("run.root", root)]
        (run,) = ray.submit(*settings, *variables(HOLD=1, TEXT=text, http_proxy="http://127.0.0.1:9"))
        file = Path(run["dir"], "seen.json")
        wait_until(lambda: file.exists() or ray.status(run["dir"])[0]["state"] == "failed", 300, every=1)  # noqa: B023
        assert file.exists(), ray.rlrun("logs", run["dir"]).out
        seen = json.loads(file.read_text())
        assert seen["args"] == run["args"]
        assert sorted(actor["host"] for actor in seen["actors"]) == ["n1", "n2"]
        assert {(a["TEXT"], a["secret"], a["OF_THE_FRAMEWORK"]) for a in seen["actors"]} == {
            (text, len(SECRET), "kept")
        }
        assert all(bypasses_both_nodes(actor) for actor in seen["actors"])
        assert {actor["VIRTUAL_ENV"] for actor in seen["actors"]} == {str(RAY_PYTHON.parents[1])}
        assert (holders_of(SECRET), holders_of(token_file.read_text())) == (["secrets.sh"], [])
        for endpoint in ("api/jobs/", "api/v0/runtime_envs", "api/v0/actors?detail=1", f"api/jobs/{run['job']}/logs"):
            assert SECRET not in ray.ask(RAY_PYTHON, "-c", GET, f"{ADDRESS}/{endpoint}", token_file)
        release(root)
        assert ended(ray, run["dir"])[0]["state"] == "done"
        wait_until(lambda: not holders_of(SECRET), 30)
    assert list(Path().rglob("pwned")) == []


def test_a_sweep_takes_turns_on_the_gpus_and_can_be_killed_cancelled_and_resumed(ray):
    sweep = ("-m", *ON_RAY, "hardware.gpus_per_node=1", "run.seed=range(3)", "launcher.max_parallel=2", *marked())
    first, second, third = runs = ray.submit(*sweep, *variables(HOLD_AT=4))
    ids = [run["id"] for run in runs]
    assert first["job"] == third["job"] != second["job"]
    wait_until(lambda: starts(first["dir"]) and starts(second["dir"]))
    assert len({(start["host"], start["CUDA_VISIBLE_DEVICES"]) for run in runs for start in starts(run["dir"])}) == 2
    assert [entry["state"] for entry in ray.status(*ids)] == ["running", "running", "pending"]

    node = next(process for process in own_processes(second["id"]) if "counter" in process.cmdline()[:3]).parent()
    node.parent().kill()
    wait_until(lambda: len(starts(second["dir"])) == 2)
    assert ray.rlrun("cancel", first["id"], third["id"]).status == 0
    assert own_processes(first["id"]) == []
    release()
    assert [entry["state"] for entry in ended(ray, *ids)] == ["cancelled", "done", "cancelled"]
    assert starts(third["dir"]) == []
    result = ray.rlrun("resume", first["sweep"], "--wait", "--json")
    assert [(run["state"], run["step"]) for run in result.json["runs"]] == [("done", 6)] * 3


@pytest.mark.slow
@pytest.mark.parametrize("is_shared", [True, False])
def test_a_model_is_downloaded_here_only_for_a_cluster_that_sees_the_cache(ray, hub, tmp_path, is_shared):
    publish_model()
    Path("hf home").mkdir()
    mount = ["--bind", tmp_path / "hf home"] if is_shared else ["-t", "tmpfs", "none"]
    ray.ask("mount", *mount, tmp_path / "hf home")
    try:
        (run,) = ray.submit(*FROM_THE_HUB, "launcher=ray", "--wait")
    finally:
        ray.ask("umount", tmp_path / "hf home")
    assert Path("hub/downloads").exists() == is_shared
    assert starts(run["dir"])[0]["model"] == (MODEL_FILES if is_shared else {})


def test_a_crash_reads_failed(ray):
    result = ray.rlrun("train", *ON_RAY, *variables(CRASH_AT=1, CRASH_WITH="KeyError: 'prompt'"), *marked(), "--wait")
    assert (result.status, own_processes()) == (1, [])
    assert "Likely cause: KeyError: 'prompt'" in result.out


def test_a_root_that_the_cluster_does_not_share_is_refused(ray, tmp_path):
    Path("laptop").mkdir()
    ray.ask("mount", "-t", "tmpfs", "none", tmp_path / "laptop")
    try:
        result = ray.rlrun("train", *ON_RAY, "run.root=laptop")
    finally:
        ray.ask("umount", tmp_path / "laptop")
    assert result.status == 2
    assert "root-not-shared" in result.err
    assert "not shared with Ray's n1, n2" in result.err


@pytest.mark.parametrize(
    ("setting", "complaint"),
    [
        ("launcher.token_file=null", "wants a token"),
        ("launcher.token_file=wrong", "refused the token"),
        ("launcher.token_file=absent", "cannot be read"),
        ("launcher.address=n1:1", "cannot be reached"),
        ("launcher.address=n1:6379", "is not Ray's Jobs API|cannot be reached"),
    ],
)
def test_a_wrong_address_or_token_is_a_clear_error(ray, setting, complaint, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    write("wrong", "0123456789abcdef")
    result = ray.rlrun("train", *ON_RAY, setting)
    assert (result.status, list(Path("outputs").glob("*/run.json"))) == (2, [])
    assert any(words in result.err for words in complaint.split("|"))


def test_cancelling_a_jobs_last_run_stops_the_job(ray, token_file):
    (run,) = ray.submit(*ON_RAY, *variables(HOLD_AT=1), *marked())
    wait_until(lambda: starts(run["dir"]))
    assert ray.rlrun("cancel", run["id"], "--json").json["runs"][0]["state"] == "cancelled"
    wait_until(lambda: "STOPPED" in ray.ask(RAY_PYTHON, "-c", GET, f"{ADDRESS}/api/jobs/{run['job']}", token_file), 60)
    assert own_processes() == []


def test_a_halving_is_carried_on_from_the_submitting_machine(ray):
    ray.submit(*HALVING, "launcher=ray", *marked())
    wait_until(lambda: not own_processes("rlrun.cli.background"), 600, every=1)
    ended(ray)
    assert ending() == END
