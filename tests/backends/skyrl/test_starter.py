"""The script that stands before SkyRL's entry point, on programs that are not SkyRL."""

import subprocess
import sys

import pytest

from tests.helpers import AWKWARD, ROOT, write

STARTER = ROOT / "src/rlrun/backends/skyrl/adapter/rlrun_skyrl.py"
PROGRAM = """
    import os, sys
    print(__name__, os.path.abspath(__file__), sys.argv, sys.path[0], "ray" in sys.modules)
    sys.exit(3)
"""


def outcome(*arguments):
    ran = subprocess.run([sys.executable, "-B", *arguments], capture_output=True, text=True)
    return ran.returncode, ran.stdout, ran.stderr


@pytest.mark.parametrize("entrypoint", [("-m", "my.main"), ("my/main.py",)])
def test_an_entry_point_runs_as_under_python_itself(entrypoint):
    write("my/main.py", PROGRAM)
    direct = outcome(*entrypoint, AWKWARD, "-m")
    assert outcome(STARTER, *entrypoint, AWKWARD, "-m") == direct
    assert direct[0] == 3


def test_the_trainer_is_extended_when_it_is_imported_and_not_before():
    write("skyrl_train/__init__.py", "")
    write("rlrun_samples.py", "")
    write("skyrl_train/trainer.py", "print('imported')\nclass RayPPOTrainer: ...")
    program = """
        import importlib.util
        importlib.util.find_spec("skyrl_train.trainer")
        print("started")
        from skyrl_train.trainer import RayPPOTrainer
        print(RayPPOTrainer.has_rlrun_additions)
    """
    assert outcome(STARTER, write("main.py", program)) == (0, "started\nimported\nTrue\n", "")
