"""PPO trains with the framework's own critic, which is saved, resumed and pruned with the policy, and not exported."""

import re

import pytest

from rlrun.runtime.metrics import read_rows
from tests.training import reference, task
from tests.training.trainers import TRAINERS

pytestmark = [pytest.mark.heavy, pytest.mark.slow]

CRITICS = {"skyrl": "global_step_{step}/critic", "slime": "iter_{rollout:07d}/critic"}
LOADED = {"skyrl": r"Loading critic checkpoint from \S*/{}", "slime": r"successfully loaded checkpoint from \S*/{}"}


@pytest.mark.parametrize("trainer", CRITICS)
def test_ppo_resumes_its_critic_and_exports_its_policy(trainer, node, slurm):
    def critic(step):
        return CRITICS[trainer].format(step=step, rollout=step - 1)

    reference.write_task()
    ppo = [*TRAINERS[trainer](), *task.SETTINGS, "algorithm=ppo", "optim.lr=3e-3", "run.eval_every=null"]
    ppo += ["run.save_every=1", "run.keep_checkpoints=1", "algorithm.kl_reward_beta=0.01"]
    if trainer == "skyrl":  # Its critic packs samples only with real flash attention.
        ppo.append("native.skyrl.trainer.remove_microbatch_padding=false")
    folder = node.train(*ppo, "run.steps=2")
    assert node.checkpoints(folder) == [2]
    assert node.train(*ppo, "run.steps=4") == folder
    logs = "".join(file.read_text(errors="replace") for file in folder.rglob("*.log"))
    assert re.search(LOADED[trainer].format(critic(2)), logs)
    assert [step for step in range(1, 5) if (folder / "checkpoints" / critic(step)).is_dir()] == [2, 4]
    assert [row["step"] for row in read_rows(folder) if row.get("grad_norm")] == [1, 2, 3, 4]
    before, after = task.weights_of("weights"), task.weights_of(node.export(folder, "model"))
    # Adam moves a weight by about the learning rate at most, in each of the eight updates.
    assert 0 < (after - before).abs().max() < 2 * 8 * 3e-3
