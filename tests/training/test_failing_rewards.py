"""On each real trainer, a failed sample gains nothing, and a judge that goes down stops the run."""

from pathlib import Path

import pytest

from rlrun.runtime.metrics import read_rows
from tests.helpers import write
from tests.launch.cluster import variables
from tests.training import task
from tests.training.task import HELD_OUT
from tests.training.trainers import TRAINERS

pytestmark = pytest.mark.heavy

# Failures come first, so a grader that went only by the scores so far would give them another than -1.
REWARD = f"""
    import asyncio, itertools, os
    from pathlib import Path

    calls = itertools.count()

    async def score(response, answer, prompt):
        root = Path(os.environ["ROOT"])
        if not Path(__file__).is_relative_to(root):  # The trial at launch.
            return 0
        if prompt in {HELD_OUT}:
            assert prompt == {HELD_OUT[0]!r}
            await asyncio.sleep(1)
            return -3
        if any(root.glob("outputs/*/checkpoints/latest*")) and not (root / "mended").exists():
            raise ConnectionError("the judge is down")
        assert next(calls) % 4
        await asyncio.sleep(1)
        return -1
"""


@pytest.mark.parametrize(
    "trainer", [pytest.param(name, marks=[pytest.mark.slow] * (name != "embedded")) for name in TRAINERS]
)
def test_a_failed_sample_ranks_last_and_a_failed_step_is_not_kept(trainer, node, slurm):
    run = [*TRAINERS[trainer](), *task.SETTINGS, *variables(ROOT=Path.cwd()), "launcher=local"]
    run += ["run.steps=2", "run.save_every=1", "run.eval_every=1", "optim.lr=0.01"]
    task.write_model()
    task.write_problems([f"{at // 10} {at % 10}" for at in range(16)])
    write("reward.py", REWARD)

    result = slurm.rlrun("train", *run, "--json", host="n1")
    (stopped,) = result.json["runs"]
    assert (result.status, stopped["state"]) == (1, "failed"), result.err
    assert "the judge is down" in stopped["remark"], result.err
    assert "env.max_failure_rate=0.5" in stopped["remark"]
    folder = Path(stopped["dir"])
    assert (read_rows(folder)[-1]["step"], node.checkpoints(folder)) == (1, [1])

    Path("mended").touch()
    assert node.train(*run) == folder
    rows = read_rows(folder)
    # Every sample has the lowest score of its step, so none has an advantage.
    assert [(row["step"], row["reward"], row["grad_norm"]) for row in rows[-2:]] == [(1, -1, 0), (2, -1, 0)]
    assert {row["eval_reward"] for row in rows} == {-3}
