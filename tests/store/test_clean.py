import io
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from rlrun.runtime.checkpoints import Pruner
from rlrun.runtime.files import try_lock
from rlrun.runtime.launch_spec import read_launch_spec
from rlrun.runtime.state import State, write_state
from rlrun.store.checkpoints import whole_checkpoints
from rlrun.store.folder import RunFolder
from tests.helpers import write
from tests.store.planting import BYTES, ON_EACH_BACKEND, checkpoint, trained

KILLER = """
import itertools, os, shutil, signal, sys
from rlrun.cli.main import main

main(["clean", "--dry-run"])
for number in range(1, 1000):
    shutil.copytree("outputs", f"case{number}", symlinks=True)
    if not os.fork():
        def count(event, _, changes=itertools.count(1)):
            if event in ("os.remove", "os.rename", "os.rmdir") and next(changes) == number:
                os.kill(os.getpid(), signal.SIGKILL)
        sys.addaudithook(count)
        os._exit(main(["clean", "--yes", "--root", f"case{number}"]))
    if os.wait()[1] != signal.SIGKILL:
        break
"""


def left(run_dir):
    folder = RunFolder(run_dir)
    return [one.step for one in whole_checkpoints(folder, folder.read())]


def contents(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()}


@pytest.mark.parametrize("backend", ON_EACH_BACKEND)
def test_only_older_checkpoints_go(rlrun, backend):
    planned, folders = trained(base=ON_EACH_BACKEND[backend])
    before = contents(planned.directory)
    (run,) = rlrun("clean", "--yes", "--json").json["runs"]
    assert (run["keeps"], run["deletes"], run["cleaned"]) == ([6], [str(old) for old in folders[:2]], True)
    assert (run["bytes"], run["freed_bytes"]) == (sum(map(len, before.values())), 2 * BYTES)
    old = tuple(f"{folder.relative_to(planned.directory)}/" for folder in folders[:2])
    assert contents(planned.directory) == {name: text for name, text in before.items() if not name.startswith(old)}


@pytest.mark.parametrize("backend", ON_EACH_BACKEND)
@pytest.mark.parametrize(
    ("keep", "every", "steps"), [(2, 3, [3, 4, 5]), (3, "null", [3, 4, 5]), ("null", 3, [1, 2, 3, 4, 5])]
)
def test_a_frozen_run_keeps_what_its_keys_say(backend, keep, every, steps):
    overrides = ("run.save_every=1", f"run.keep_checkpoints={keep}", f"run.keep_every={every}")
    planned, _ = trained(*overrides, base=ON_EACH_BACKEND[backend], steps=())
    spec = read_launch_spec(planned.directory)
    pruner = Pruner(planned.directory, spec.marker, spec.retention)
    for step in range(1, 6):
        checkpoint(planned, step)
        pruner.poll()
    assert left(planned.directory) == steps


@pytest.mark.parametrize(
    ("flags", "answer", "status", "steps"),
    [
        ((), "y\n", 0, [6]),
        ((), "\n", 0, [2, 4, 6]),
        ((), "", 2, [2, 4, 6]),
        (("--dry-run", "--yes"), "", 0, [2, 4, 6]),
        (("--keep", "2", "-y"), "", 0, [4, 6]),
        (("--keep", "0", "-y"), "", 2, [2, 4, 6]),
        (("--keep-every", "4", "-y"), "", 0, [4, 6]),
    ],
)
def test_it_asks_first(rlrun, monkeypatch, flags, answer, status, steps):
    planned, _ = trained()
    monkeypatch.setattr(sys, "stdin", io.StringIO(answer))
    result = rlrun("clean", *flags)
    assert (result.status, left(planned.directory)) == (status, steps)
    if not flags:
        assert "free 2.0 kB in 1 run?" in result.out


def test_the_runs_own_milestones_stay_unless_it_is_told(rlrun):
    planned, _ = trained("run.keep_every=4")
    rlrun("clean", "-y")
    assert left(planned.directory) == [4, 6]
    rlrun("clean", "-y", "--keep-every=0")
    assert left(planned.directory) == [6]


def test_live_runs_are_spared_also_if_started_during_the_question(rlrun, monkeypatch):
    queued, running, restarted = (
        trained(f"run.seed={seed}", state=state)[0].directory
        for seed, state in enumerate(("pending", "running", "failed"))
    )

    class Slow(io.StringIO):
        def readline(self):
            write_state(restarted, State("pending", 1))
            return "y\n"

    monkeypatch.setattr(sys, "stdin", Slow())
    with try_lock(running / "lock"):
        result = rlrun("clean")
    assert (result.status, result.out.count("none: it is live"), "has been started since" in result.err) == (1, 2, True)
    assert [left(folder) for folder in (queued, running, restarted)] == [[2, 4, 6]] * 3


def test_a_run_whose_lock_does_not_show_is_spared_until_it_has_been_silent(rlrun):
    run_dir = trained(state="running")[0].directory
    assert "it was running" in rlrun("clean", "-y").out
    assert left(run_dir) == [2, 4, 6]
    os.utime(run_dir / "state.json", (0, 0))
    rlrun("clean", "-y")
    assert left(run_dir) == [6]


def test_a_parent_is_spared_and_if_named_keeps_what_was_branched_from(rlrun):
    parent, folders = trained()
    branch, _ = trained(f"run.init_from={parent.id}@2", steps=())
    assert f"parent of {branch.id}" in rlrun("clean", "-y").out
    assert left(parent.directory) == [2, 4, 6]
    os.link(folders[1] / "shards/weights", "elsewhere")
    (run,) = rlrun("clean", parent.id, "-y", "--json").json["runs"]
    assert (left(parent.directory), run["freed_bytes"]) == ([2, 6], 0)


def test_no_link_is_followed(rlrun):
    outside = write("outside/precious", "x" * 10**6).parent
    linked, folders = trained()
    (folders[0] / "link").symlink_to(outside)
    (folders[0].parent / ".partial").symlink_to(outside)
    folders[1].symlink_to(shutil.move(folders[1], outside))
    moved, _ = trained("run.seed=1")
    (moved.directory / "checkpoints").symlink_to(shutil.move(moved.directory / "checkpoints", outside))
    before = contents(outside)
    runs = rlrun("clean", "-y", "--json").json["runs"]
    assert [run["bytes"] < 10**6 for run in runs] == [True, True]
    assert (contents(outside), left(linked.directory), left(moved.directory)) == (before, [4, 6], [2, 4, 6])


def test_torn_checkpoints_go_but_nothing_that_may_be_the_best_one(rlrun):
    planned, (older, newest, unmarked, torn) = trained(steps=(2, 4, 6, 8))
    marker = planned.directory / planned.command.marker.file
    for file in [file for file in torn.rglob("*") if file.is_file() and file.name != "weights"]:
        file.unlink()
    marker.write_text("damaged")
    assert "Nothing to delete" in rlrun("clean", "-y").out
    marker.write_text("4")
    assert "2 and 1 torn" in rlrun("clean", "-y").out
    assert [folder.exists() for folder in (older, newest, unmarked, torn)] == [False, True, True, False]


def test_a_kill_at_any_moment_loses_nothing_that_was_to_stay(rlrun):
    planned, folders = trained()
    whole = {folder.name: contents(folder) for folder in folders}
    subprocess.run([sys.executable, "-c", KILLER], check=True, stdout=subprocess.DEVNULL)
    cases = sorted(Path().glob("case*"))
    assert len(cases) > 8
    rlrun("clean", "-y")
    for case in cases:
        run_dir = case / planned.id
        assert left(run_dir)[-1] == 6
        for folder in run_dir.glob("checkpoints/step_*"):
            assert contents(folder) == whole[folder.name]
        assert rlrun("clean", "-y", run_dir).status == 0
        assert contents(run_dir) == contents(planned.directory)
