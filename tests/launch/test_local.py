import contextlib
import json
import os
import pty
import signal
import subprocess
from pathlib import Path

import pytest

from benchmarks.demo import measure
from rlrun.config.overrides import format_value
from rlrun.runtime.metrics import read_rows
from rlrun.runtime.state import read_state
from rlrun.store.folder import RunFolder
from rlrun.store.freeze import freeze
from tests.helpers import AWKWARD, TINY, alive, job, untimed_rows, wait_until

pytestmark = pytest.mark.heavy

LONG = (*TINY, "run.steps=150", "run.save_every=10")


def reached(folder, step):
    return lambda: len(read_rows(folder)) > step


def result_of(folder):
    return (folder / "model" / "model.safetensors").read_bytes(), untimed_rows(folder)


def test_a_run_from_start_to_finish(train, rlrun, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_TOKEN", "planted-secret")
    settings = [*TINY, f"run.root={format_value(AWKWARD)}", f"run.name={format_value(AWKWARD)}"]
    result = train(*settings, "--json")
    (run,) = result.json["runs"]
    assert (result.status, run["state"], run["step"]) == (0, "done", 100)
    assert run["metrics"]["eval_reward"] >= 0.95
    assert "\033" not in result.err
    assert "running  step" in result.err

    folder = Path(AWKWARD, run["id"])
    assert {"run.json", "run.sh", "metrics.jsonl", "logs", "checkpoints", "model", "state.json"} <= {
        *os.listdir(folder)
    }
    record = json.loads((folder / "run.json").read_text())
    assert (record["format_version"], record["config"], record["overrides"]) == (1, run["config"], settings)
    assert {"rlrun", "torch"} <= record["versions"].keys()
    assert not list(Path().rglob("pwned"))
    assert not [path for path in folder.rglob("*") if path.is_file() and b"planted-secret" in path.read_bytes()]
    (entry,) = rlrun("status", "--json", "--root", AWKWARD).json["runs"]
    expected = {"id": run["id"], "name": AWKWARD, "dir": run["dir"], "state": "done", "step": 100, "steps": 100}
    assert {key: entry[key] for key in expected} == expected

    assert "already trained" in train(*settings).out
    shorter = train(*settings, "run.steps=50").out.split("\n\n")[-1]
    assert "already trained, up to step 100" in shorter
    assert not {"model", "held-out"} & {line.split()[0] for line in shorter.splitlines()}
    assert os.listdir(folder / "logs") == ["attempt-001.log"]
    assert "resumed after step 100" in train(*settings, "run.steps=102").out
    assert [row["step"] for row in read_rows(folder)] == list(range(103))

    assert train(*settings, "run.steps=1", "--fresh").status == 0
    assert [len(read_rows(path)) for path in sorted(Path(AWKWARD).glob("[!.]*"))] == [2, 103]
    assert {entry["id"] for entry in rlrun("status", "--json", "--root", AWKWARD).json["runs"]} == {
        run["id"],
        f"{run['id']}.old1",
    }


def test_a_sweep_trains_eight_runs_and_ends_with_a_table(train, samples):
    axes = ["algorithm.clamp_eps_upper=0.2,0.28", "algorithm.group_size=4,8", "algorithm.kl_beta=0,0.01"]
    steps = samples(10, 100)
    result = train("-m", *TINY, *axes, f"run.steps={steps}")
    folders = list(Path("outputs").glob("[!.]*"))
    assert (result.status, len(folders)) == (0, 8)
    assert result.out.endswith("8 runs: 8 done.\n")
    for folder in folders:
        algorithm, rows = RunFolder(folder).read().run.algorithm, read_rows(folder)
        assert (len(rows), "kl" in rows[-1]) == (steps + 1, algorithm.kl_beta > 0)
        (line,) = [line for line in result.out.splitlines()[-11:] if line.startswith(folder.name)]
        assert [float(cell) for cell in line.split()[1:4]] == [
            algorithm.clamp_eps_upper,
            algorithm.group_size,
            algorithm.kl_beta,
        ]


def test_a_sweep_with_one_bad_point_starts_none(train):
    result = train("-m", *TINY, "algorithm.minibatches=2,3")
    assert result.status == 2
    assert not Path("outputs").exists()


def test_a_sweep_survives_a_failed_point(train):
    result = train("-m", *TINY, "run.steps=2", "optim.lr=1e30,1e-3", "launcher.max_parallel=1")
    assert result.status == 1
    assert "2 runs: 1 failed, 1 done." in result.out
    assert "diverged" in result.out
    assert "Traceback" not in result.out


def test_ctrl_c_leaves_no_process_behind(background):
    process = background("-m", *TINY, "run.steps=100000", "run.seed=0,1,2", "launcher.max_parallel=2")
    wait_until(lambda: sum(len(read_rows(folder)) > 1 for folder in Path().glob("outputs/*")) == 2)
    family = process.children(recursive=True)  # Each run's supervisor, node, trainer and reward.
    os.killpg(process.pid, signal.SIGINT)
    os.killpg(process.pid, signal.SIGINT)
    out, _ = process.communicate()
    assert (process.returncode, len(family) >= 8, alive(family)) == (130, True, [])
    assert "Traceback" not in out
    assert [read_state(folder).state for folder in Path("outputs").glob("[!.]*")] == ["cancelled"] * 3


def test_a_run_killed_and_rerun_ends_as_one_left_alone(background, train):
    alone = background(*LONG, "run.root=alone")
    folder = job(*LONG).directory
    for victim, step, state in [("train", 15, "cancelled"), ("trainer", 45, "failed"), ("all", 75, "failed")]:
        process = background(*LONG)
        wait_until(reached(folder, step))
        supervisor, node, trainer, *rewards = process.children(recursive=True)
        for target in {"train": [process], "trainer": [trainer], "all": [supervisor, node, trainer, process]}[victim]:
            target.kill()
        process.communicate()
        wait_until(lambda family=(supervisor, node, trainer, *rewards): not alive(family))
        wait_until(lambda: not RunFolder(folder).is_owned())
        assert RunFolder(folder).state().state == state
    assert "resumed after step" in train(*LONG).out
    assert alone.wait() == 0
    assert result_of(folder) == result_of(Path("alone", folder.name))


def test_two_trains_at_once_train_the_run_once(background):
    processes = [background(*TINY, "run.steps=5") for _ in range(2)]
    assert [process.wait() for process in processes] == [0, 0]
    (folder,) = Path("outputs").glob("[!.]*")
    assert os.listdir(folder / "logs") == ["attempt-001.log"]


def test_a_waiting_point_is_trained_as_planned_even_if_another_train_froze_it(background):
    process = background("-m", *TINY, "run.steps=4", "run.seed=1,2", "launcher.max_parallel=1")
    shorter = job(*TINY, "run.steps=1", "run.seed=2")
    wait_until((shorter.directory / "state.json").exists)
    wait_until(lambda: freeze(shorter, fresh=False) != "busy")
    assert (process.wait(), read_rows(shorter.directory)[-1]["step"]) == (0, 4)


def test_run_sh_trains_a_frozen_run_by_hand():
    frozen = job(*TINY, "run.steps=2")
    freeze(frozen, fresh=False)
    subprocess.run([frozen.directory / "run.sh"], cwd="/", check=True)
    assert (RunFolder(frozen.directory).state().state, len(read_rows(frozen.directory))) == ("done", 3)


def test_a_terminal_gets_a_live_bar(background):
    screen, terminal = pty.openpty()
    process = background(
        *TINY, "run.name='[bold]x[/y]'", stdout=terminal, env=os.environ | {"TERM": "xterm", "PYTHONUTF8": "1"}
    )
    os.close(terminal)
    shown = b""
    with contextlib.suppress(OSError):  # How Linux says that the other end has closed.
        while chunk := os.read(screen, 65536):
            shown += chunk
    assert process.wait() == 0
    assert any("[bold]x[/y]" in line and "━" in line for line in shown.decode().split("\r"))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(5))
def test_bare_train_learns(seed):
    found = measure(seed, "outputs")
    assert found["remarks"] == 0
    assert 0.2 < found["before"] < 0.4
    assert found["after"] >= 0.85
    assert found["gib"] < 3
