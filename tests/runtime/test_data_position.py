"""slime writes its place in the data after its checkpoint's marker."""

import json
import subprocess
from dataclasses import asdict
from pathlib import Path

import pytest

from rlrun.backends.slime.checkpoints import MARKER, layout
from rlrun.runtime.checkpoints import Retention
from tests.helpers import job
from tests.runtime.test_supervisor import frozen

SLIME = ("model=qwen3_8b", "backend=slime", "hardware=1x8h100")
TRAINER = """
import os, time, zipfile
from pathlib import Path

marker = Path("checkpoints/latest_checkpointed_iteration.txt")
start = int(marker.read_text()) + 1 if marker.exists() else 0
print("from", start)
for rollout in range(start + 1, 6, 2):
    for folder in (f"iter_{rollout:07d}", "rollout"):
        os.makedirs(f"checkpoints/{folder}", exist_ok=True)
    Path(f"checkpoints/iter_{rollout:07d}/.metadata").touch()
    marker.write_text(str(rollout))
    position = Path(f"checkpoints/rollout/global_dataset_state_dict_{rollout}.pt")
    if str(rollout + 1) == os.environ["KILLED_AT"] and not os.path.exists("killed"):
        Path("killed").touch()
        if os.environ["HOW"] == "torn":
            position.write_bytes(b"PK\\x03\\x04")
        if os.environ["HOW"] == "unmarked":
            zipfile.ZipFile(position, "w").close()
            marker.write_text("")
        time.sleep(0.3)  # The supervisor prunes.
        os.kill(os.getpid(), 9)
    if os.environ["HOW"] != "never":
        zipfile.ZipFile(position, "w").close()
"""


@pytest.mark.parametrize(
    ("step", "how", "resumed", "said"),
    [
        (4, "absent", 2, "resumes from step 2"),
        (4, "torn", 2, "resumes from step 2"),
        (2, "absent", 0, "resumes from step 0"),
        (4, "never", 4, "the data starts again"),
    ],
)
def test_a_kill_in_between_costs_a_checkpoint_and_not_the_order_of_the_data(step, how, resumed, said):
    notice, start = log_after_a_kill(step, how)
    assert (said in notice, start) == (True, f"from {resumed}")


def test_a_kill_while_the_marker_is_written_costs_nothing():
    assert log_after_a_kill(4, "unmarked") == ["from 4"]


def log_after_a_kill(step, how):
    folder = frozen(TRAINER, variables={"KILLED_AT": str(step), "HOW": how})
    file = Path(folder.path, "launch.json")
    changes = {"steps": 6, "retries": 1, "marker": asdict(MARKER), "saving": {"every": 2}}
    changes["retention"] = asdict(Retention(layout(job(*SLIME).run), 1, None))
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
    assert subprocess.run(folder.path / "run.sh").returncode == 0
    return folder.log().read_text().splitlines()
