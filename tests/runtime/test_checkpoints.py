import os
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest

from rlrun import backends
from rlrun.runtime.checkpoints import CheckpointLayout
from rlrun.runtime.state import SaveMarker
from tests.helpers import prune, write
from tests.runtime.test_supervisor import frozen

LAYOUT = CheckpointLayout("iter_", holding=("actor/*.pt", "last"))


def lay_out(marked, *numbers):
    for number in numbers:
        write(f"saves/iter_{number:07d}/actor/rank0.pt", "")
        write(f"saves/iter_{number:07d}/last", "")
    write("saves/marker", str(marked))


@pytest.mark.parametrize(
    ("marker", "steps"), [(SaveMarker("saves/marker", 4), [1, 2]), (SaveMarker("saves/marker", offset=1), [5, 9])]
)
def test_steps_are_counted_as_the_marker_counts_them(marker, steps):
    lay_out(8, 4, 8, 12)
    assert [checkpoint.step for checkpoint in LAYOUT.whole(Path(), marker)] == steps


def test_only_whole_checkpoints_count_towards_those_that_stay():
    lay_out(6, 1, 2, 3, 4, 5, 6, 7)
    for path in ("saves/iter_0000005/last", "saves/iter_0000006/actor/rank0.pt"):
        os.remove(path)
    write("saves/iter_best/last", "")
    write("saves/.discarded-iter_0000000/last", "")
    prune(LAYOUT, Path(), SaveMarker("saves/marker"), keep=1, keep_every=2)
    assert sorted(os.listdir("saves")) == [*(f"iter_000000{n}" for n in (2, 4, 5, 6, 7)), "iter_best", "marker"]


def test_pruning_follows_no_link():
    lay_out(2, 1, 2)
    os.rename("saves/iter_0000001", "archive")
    os.symlink("../archive", "saves/iter_0000001")
    prune(LAYOUT, Path(), SaveMarker("saves/marker"), keep=1)
    assert not os.path.lexists("saves/iter_0000001")
    assert os.path.exists("archive/last")


@pytest.mark.parametrize("is_pruned", [True, False])
def test_the_supervisor_prunes_what_the_trainer_has_left(monkeypatch, is_pruned):
    layout = replace(LAYOUT, holding=(), pruned_by_rlrun=is_pruned)
    monkeypatch.setattr(backends.get("embedded"), "checkpoint_layout", lambda run: layout)
    folder = frozen(
        "import os; [os.makedirs(f'checkpoints/iter_{n}') for n in (1, 2, 3)]; "
        "print(3, file=open('checkpoints/latest', 'w'))"
    )
    assert subprocess.run(folder.path / "run.sh").returncode == 0
    assert sorted(path.name for path in folder.path.glob("checkpoints/iter_*")) == ["iter_2", "iter_3"]
