"""Each real framework is paused at the end of a round, and goes on along its schedule."""

import itertools
from pathlib import Path

import pytest

from rlrun.runtime.metrics import read_rows
from tests.helpers import write
from tests.training import task
from tests.training.trainers import TRAINERS

pytestmark = [pytest.mark.heavy, pytest.mark.slow]

STEPS, FIRST = 6, 2
# Each step takes seconds, as real ones do, so that a trainer is not at its end before it is seen to have saved.
REWARD = """
    import asyncio

    async def score(response, answer):
        await asyncio.sleep(1)
        return response.split().count(answer) / 8
"""


@pytest.mark.parametrize("trainer", [name for name in TRAINERS if name != "embedded"])
def test_the_better_setting_goes_on_from_its_checkpoint(trainer, node, slurm):
    task.write_model()
    task.write_problems([f"{at // 10} {at % 10}" for at in range(32)])
    write("reward.py", REWARD)
    sweep = [*TRAINERS[trainer](), *task.SETTINGS, "launcher=local", "launcher.max_parallel=1"]
    sweep += ["optim.lr=1e-6,0.01", "optim.schedule=cosine", "optim.warmup_steps=0"]
    sweep += [f"run.steps={STEPS}", "sweep.halving=2", f"sweep.min_steps={FIRST}"]

    result = slurm.rlrun("train", *sweep, "--json", host="n1")
    assert result.status == 0, result.err
    winner, loser = sorted(result.json["runs"], key=lambda run: run["state"])
    assert (winner["state"], loser["state"], node.checkpoints(Path(loser["dir"]))) == ("done", "stopped", [FIRST])
    rows, lost = ({row["step"]: row for row in read_rows(Path(run["dir"]))} for run in (winner, loser))
    assert (list(filter(None, rows)), max(lost) <= FIRST + 1) == (list(range(1, STEPS + 1)), True)
    assert rows[FIRST]["eval_reward"] >= lost[FIRST]["eval_reward"]
    assert len(list(Path(winner["dir"]).glob("logs/attempt-*[0-9].log"))) == 2
    rates = [rows[step]["lr"] / winner["config"]["optim"]["lr"] for step in range(1, STEPS + 1)]
    assert all(later < rate for rate, later in itertools.pairwise(rates))
    assert (rates[0] > 0.9, rates[-1] < 0.1) == (True, True)
