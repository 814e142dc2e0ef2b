import ast
import json
import os
import random
import shutil
import subprocess
import sys
from dataclasses import replace

import psutil
import pytest

from rlrun.backends.base import Argument
from rlrun.store.folder import RunFolder
from rlrun.store.freeze import freeze
from tests.helpers import AWKWARD, ROOT, TINY, alive, job, wait_until

SAVE = "import os; os.makedirs('checkpoints', exist_ok=True); print(2, file=open('checkpoints/latest', 'w'))"


def frozen(program, args=(), variables=(), root="outputs", python=sys.executable):
    """A two-step run whose trainer is a line of Python."""
    planned = job(*TINY, "run.steps=2", f"run.root={root}")
    arguments = [Argument((word,)) for word in args]
    command = replace(
        planned.command, runner=[python, "-c"], entrypoint=program, arguments=arguments, variables=dict(variables)
    )
    freeze(replace(planned, command=command), fresh=False)
    return RunFolder(planned.directory)


@pytest.mark.parametrize(
    ("program", "status", "state", "reason"),
    [
        (SAVE, 0, "done", ""),
        (f"{SAVE}; exit(3)", 1, "failed", "status 3"),
        ("pass", 1, "failed", "exited at step 0 of 2 without saving"),
        ("import os; os.kill(os.getpid(), 9)", 1, "failed", "SIGKILL"),
    ],
)
def test_a_run_is_done_only_at_its_end(program, status, state, reason):
    folder = frozen(program)
    assert subprocess.run(folder.path / "run.sh").returncode == status
    assert folder.state().state == state
    assert reason in (folder.state().reason or "")


def test_a_reward_that_cannot_be_loaded_stops_a_trainer_that_would_go_on():
    """verl draws new prompts for as long as its rollouts raise."""
    folder = frozen(
        "import sys, time; sys.path.append('env'); import rlrun_reward\n"
        "try: rlrun_reward.score('', '[\"\", {}, \"\"]')\n"
        f"except Exception: time.sleep(600)\n{SAVE}"
    )
    (reward,) = (folder.path / "env/code").glob("*.py")
    source = reward.read_text()
    reward.write_text("import only_on_the_login_node")
    assert subprocess.run(folder.path / "run.sh").returncode == 1
    assert "No module named 'only_on_the_login_node'" in folder.state().reason
    reward.write_text(source)
    assert (subprocess.run(folder.path / "run.sh").returncode, folder.state().state) == (0, "done")


def test_a_missing_interpreter_fails_the_run():
    folder = frozen("pass", python="/no/python")
    assert subprocess.run(folder.path / "run.sh").returncode == 1
    assert "could not be started" in folder.state().reason


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux hands orphans to the supervisor")
def test_a_child_that_left_the_trainers_session_is_ended_too():
    folder = frozen(
        "import subprocess, time; child = subprocess.Popen(['sleep', '600'], start_new_session=True);"
        "print(child.pid, flush=True); time.sleep(600)"
    )
    supervisor = subprocess.Popen(folder.path / "run.sh")
    (line,) = wait_until(lambda: folder.last_log_lines(1))
    stray = psutil.Process(int(line))
    assert folder.state().state == "running"
    supervisor.terminate()
    assert (supervisor.wait(), alive([stray]), folder.state().state) == (130, [], "cancelled")


@pytest.mark.heavy
def test_any_text_arrives_unchanged_and_runs_nothing(samples):
    rng = random.Random(0)
    pieces = [*AWKWARD, "--", "--steps=1", "$@", "$(touch pwned)", "\n", "\t", "\\\n", "'\"'", "日本"]
    for number in range(samples(5, 100)):
        args = ["".join(rng.choices(pieces, k=rng.randint(0, 5))) for _ in range(40)]
        show = "import json, os, sys; print(json.dumps([sys.argv[1:], os.environ['TEXT']]))"
        folder = frozen(f"{SAVE}; {show}", args, {"TEXT": "".join(args)}, root=f"case{number}")
        subprocess.run(folder.path / "run.sh", check=True)
        assert json.loads(folder.log().read_text()) == [args, "".join(args)]
        assert "pwned" not in os.listdir(folder.path)


@pytest.mark.parametrize("path", sorted((ROOT / "src/rlrun/runtime").glob("*.py")), ids=lambda path: path.name)
def test_the_runtime_needs_only_the_standard_library_of_python_3_10(path):
    tree = ast.parse(path.read_text(), feature_version=(3, 10))
    modules = [node.module for node in ast.walk(tree) if isinstance(node, ast.ImportFrom) and not node.level]
    modules += [alias.name for node in ast.walk(tree) if isinstance(node, ast.Import) for alias in node.names]
    outside = {module.partition(".")[0] for module in modules if not module.startswith("rlrun.runtime")}
    assert outside <= sys.stdlib_module_names - {"tomllib"}


def test_the_script_of_a_copied_folder_leaves_the_original_alone():
    folder = frozen(SAVE)
    shutil.copytree(folder.path, "copy")
    assert subprocess.run("copy/run.sh").returncode == 2
    assert folder.state().state == "pending"
