"""The real library, offline. Its files are read back by its own `wandb leet inspect`."""

import json
import os
import random
import subprocess
import sys
from pathlib import Path

import pytest
import wandb
from wandb.util import get_core_path

from rlrun.runtime import metrics
from rlrun.runtime.files import try_lock
from rlrun.runtime.state import State, write_state
from rlrun.store.folder import RunFolder
from rlrun.store.freeze import freeze
from rlrun.tracking import mirror as following
from rlrun.tracking.mirror import mirror
from tests.helpers import TINY, findings, job, plan, the_error, write, write_site

pytestmark = pytest.mark.heavy

TRACKED = (*TINY, "wandb.project=demo")


@pytest.fixture(autouse=True)
def no_account(tmp_path, monkeypatch):
    """A private copy of the variables, with no key, and with W&B's own folders inside the test's."""
    for name in [name for name in os.environ if name.startswith("WANDB_")]:
        monkeypatch.delenv(name)
    folders = {f"WANDB_{kind}_DIR": str(tmp_path / "home") for kind in ("CACHE", "CONFIG", "DATA")}
    before = dict(os.environ)
    os.environ.update(folders, WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", NETRC=str(tmp_path / "netrc"))
    yield
    wandb.teardown()
    os.environ.clear()
    os.environ.update(before)


class Piece:
    """What the folder's one offline piece holds."""

    def __init__(self, run_dir):
        (file,) = Path(run_dir).glob("wandb/offline-run-*/*.wandb")
        command = [get_core_path(), "leet", "inspect", "--no-observability", "--json", "--run-file", file]
        self.records = list(map(json.loads, subprocess.check_output(command).splitlines()))
        self.run, self.exit_code = self.of("run")[0], self.of("exit")[0].get("exit_code", 0)
        self.config = self.run["config"]["update"]
        self.rows = [
            {"step": item["_step"]} | {name: value for name, value in item.items() if not name.startswith("_")}
            for item in (record["item"] for record in self.of("history"))
        ]

    def of(self, kind):
        return [record[kind] for record in self.records if record["type"] == kind]


def frozen(*overrides):
    run = job(*TRACKED, *overrides)
    freeze(run, fresh=False)
    return run


def train_steps(run_dir, steps, reward=0.5):
    metrics.drop_rows_from(run_dir, steps[0])
    for step in steps:
        metrics.append_row(run_dir, {"step": step, "reward": reward + step})


def track(run_dir):
    with open(os.devnull) as closed:
        mirror(RunFolder(run_dir), closed.fileno())
    return Piece(run_dir)


def test_a_run_arrives_with_its_config_and_no_secret(monkeypatch):
    write_site("wandb: {project: lab, entity: team, tags: [site]}")
    run = job(*TINY, "run.name='<b>=1+1'", "optim.lr=0.003", "run.secrets=[HF_TOKEN]")
    secrets = {"WANDB_API_KEY": "a1b2" * 10, "HF_TOKEN": "hf_never_written", "WANDB_RUN_ID": "of-another-run"}
    for name, value in (secrets | {"WANDB_RESUME": "must"}).items():
        monkeypatch.setenv(name, value)
    freeze(run, fresh=False)
    write("wandb.py", "raise SystemExit('the working folder was imported')")
    with subprocess.Popen(run.companion, stdin=subprocess.PIPE, stderr=subprocess.PIPE) as companion:
        train_steps(run.directory, range(4))
        write_state(run.directory, State("done"))
        output = companion.communicate()[1]
    assert companion.returncode == 0, output

    piece = Piece(run.directory)
    assert piece.rows == metrics.read_rows(run.directory)
    described = [piece.run[name] for name in ("project", "entity", "tags", "display_name")]
    assert described == ["lab", "team", ["site"], "<b>=1+1"]
    assert piece.config == {"_wandb": {}, "id": run.id, **run.run.model_dump()}
    assert (piece.exit_code, piece.run.get("resume")) == (0, None)
    assert not piece.of("environment") + piece.of("stats") + piece.of("output_raw") + piece.of("files")
    written = output + b"".join(file.read_bytes() for file in Path().rglob("*") if file.is_file())
    assert [name for name in ("WANDB_API_KEY", "HF_TOKEN") if secrets[name].encode() in written] == []
    assert piece.run["run_id"].startswith(run.id)


def test_restarts_make_one_run_and_starting_over_another():
    run = frozen()
    train_steps(run.directory, range(6))
    with (run.directory / metrics.METRICS_FILE).open("a") as file:
        file.write('{"step": 6, "rew')
    write_state(run.directory, State("failed", 1))
    first = track(run.directory)
    assert ([row["step"] for row in first.rows], first.exit_code) == (list(range(6)), 1)

    train_steps(run.directory, range(4, 9), reward=0.25)
    write_state(run.directory, State("pending", 2))
    second = track(run.directory)
    assert (second.rows, second.exit_code) == (metrics.read_rows(run.directory), 255)
    assert second.run["run_id"] == first.run["run_id"]

    freeze(run, fresh=True)
    assert track(run.directory).run["run_id"] != first.run["run_id"]
    assert Piece(f"{run.directory}.old1").rows == second.rows


def test_steps_that_are_trained_again_in_one_life_end_as_in_the_file(monkeypatch):
    run = frozen()
    train_steps(run.directory, range(6))
    monkeypatch.setattr(following, "_has_closed", lambda _: not train_steps(run.directory, range(3, 8), reward=0.25))
    piece = track(run.directory)
    assert piece.rows == metrics.read_rows(run.directory)
    assert [row["reward"] for row in piece.rows[2:4]] == [2.5, 3.25]


def test_following_loses_and_doubles_no_step(samples, monkeypatch):
    rng = random.Random(0)
    for case in range(samples(50, 1000)):
        run_dir = Path(str(case))
        run_dir.mkdir()
        first_step, reached = rng.choice([0, 0, 3]), [-1]

        def train_a_little(_, run_dir=run_dir, reached=reached):
            start = rng.randint(0, reached[-1] + 1)
            steps = range(start, start + rng.randint(1, 4))
            train_steps(run_dir, steps)
            with (run_dir / metrics.METRICS_FILE).open("a") as file:
                file.write(rng.choice(["", '{"step": 99', '{"step": NaN}\n', "\0\0"]))
            reached.append(steps[-1])
            return rng.random() < 0.2

        monkeypatch.setattr(following, "_has_closed", train_a_little)
        followed = [row["step"] for row in following.follow(run_dir, first_step, 0)]
        assert followed == list(range(first_step, max(reached) + 1))


def test_a_sweep_is_a_group_even_for_a_run_resumed_alone():
    jobs = [run.job for run in plan(*TRACKED, "run.seed=1,2", multirun=True).runs]
    for one in jobs:
        freeze(one, fresh=False)
    frozen("run.seed=2")
    assert [track(one.directory).run["run_group"] for one in jobs] == [jobs[0].sweep.id] * 2


def test_a_server_that_cannot_be_used_leaves_a_piece_to_sync(monkeypatch, capsys):
    real_init, asked = wandb.init, []

    def only_offline(**arguments):
        if arguments["mode"] != "offline":
            asked.append(arguments)
            raise wandb.errors.CommError("no route")
        return real_init(**arguments)

    monkeypatch.setattr(wandb, "init", only_offline)
    run = frozen("wandb.mode=online")
    train_steps(run.directory, range(3))
    piece = track(run.directory)
    assert piece.rows == metrics.read_rows(run.directory)
    assert [(one["id"], one["resume"]) for one in asked] == [(piece.run["run_id"], "allow")]
    assert "no route" in capsys.readouterr().err


def test_disabled_mode_writes_no_piece(monkeypatch):
    run = frozen()
    monkeypatch.setenv("WANDB_MODE", "disabled")
    with open(os.devnull) as closed:
        mirror(RunFolder(run.directory), closed.fileno())
    assert list(run.directory.glob("wandb/*run*")) == []


def test_a_wrong_or_busy_folder_is_refused_without_a_traceback():
    run = frozen()
    with try_lock(write(run.directory / "wandb/lock", "")):
        for folder, complaint in ((run.directory, "Another process"), ("nowhere", "missing or damaged")):
            command = [sys.executable, "-m", "rlrun.tracking", folder]
            result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
            assert (result.returncode, len(result.stderr.splitlines())) == (1, 1)
            assert complaint in result.stderr


def test_sending_a_run_without_the_extra_gives_the_install_command():
    without = "import runpy, sys; sys.modules['wandb'] = None; runpy.run_module('rlrun.tracking', run_name='__main__')"
    result = subprocess.run([sys.executable, "-c", without, "outputs/run"], capture_output=True, text=True)
    assert (result.returncode, len(result.stderr.splitlines())) == (1, 1)
    assert "pip install '.[wandb]'" in result.stderr


def test_it_is_opt_in_and_no_part_of_the_id():
    plain, tracked = job(*TINY), job(*TRACKED, "wandb.tags=[a]", "wandb.entity=team")
    assert (plain.companion, plain.id) == ([], tracked.id)


def test_the_shell_s_offline_mode_goes_with_the_run():
    prefix = job(*TRACKED).companion[:2]
    assert subprocess.check_output([*prefix, "env"], env={"PATH": os.defpath}).split()[-1] == b"WANDB_MODE=offline"


def test_the_plan_refuses_the_names_that_wandb_would(samples):
    rng = random.Random(0)
    names = [
        "team/lab",
        "p" * 128,
        "p" * 129,
        *("".join(rng.choices("ab é/#?%:_.", k=2)) for _ in range(samples(8, 80))),
    ]
    cases = [("project", "project", name) for name in names] + [("tags", "run_tags", "t" * n) for n in (64, 65)]
    for key, setting, value in cases:
        refused = findings(*TRACKED, f"wandb.{key}='{value}'", level="error")
        try:
            wandb.Settings(**{setting: value})
        except (wandb.Error, ValueError):
            assert [finding.keys for finding in refused] == [(f"wandb.{key}",)]
        else:
            assert refused == []
    assert "Use wandb.project=team-lab" in the_error(*TINY, "wandb.project=team/lab").message


def test_the_plan_warns_of_a_missing_login():
    assert findings(*TRACKED, code="no-wandb-login") == []
    write("netrc", "machine example.org login me password other")
    assert len(findings(*TRACKED, "wandb.mode=online", code="no-wandb-login")) == 1
    write("netrc", "machine example.org login user password placeholder")
    assert findings(*TRACKED, "wandb.mode=online", code="no-wandb-login") == []


def test_training_continues_without_a_broken_wandb_and_the_next_start_catches_up(train, monkeypatch):
    with monkeypatch.context() as broken:
        broken.setenv("WANDB__SERVICE_WAIT", "not a number")
        first = train(*TRACKED, "run.steps=2", "--json")
    (run,) = first.json["runs"]
    run_dir = Path(run["dir"])
    assert (first.status, run["state"], run["step"]) == (0, "done", 2)
    assert "x_service_wait" in (run_dir / "companion.log").read_text()
    assert list(run_dir.glob("wandb/*run*")) == []
    wandb_id = (run_dir / "wandb/id").read_text().strip()

    assert train(*TRACKED, "run.steps=4").status == 0
    piece = Piece(run_dir)
    assert piece.rows == metrics.read_rows(run_dir)
    assert [row["step"] for row in piece.rows] == [0, 1, 2, 3, 4]
    assert (piece.run["run_id"], piece.config["run"]["steps"], piece.exit_code) == (wandb_id, 4, 0)
