"""verl trains PPO, is killed, resumes both models, and exports the policy."""

import json
import subprocess
from pathlib import Path

import pytest
import torch

from rlrun.runtime.metrics import read_rows
from tests.helpers import wait_until, write
from tests.launch.cluster import RLRUN, release, variables
from tests.training import task
from tests.training.test_lifecycle import REWARD, kill_everything
from tests.training.trainers import TRAINERS

pytestmark = [pytest.mark.heavy, pytest.mark.slow]

STEPS, UPDATES = 12, 2
CRITIC_ON_A_CPU = {
    "strategy": "fsdp2",
    "model.use_remove_padding": "false",
    "model.override_config.attn_implementation": "eager",
    "optim.lr": 0.003,
}


def updates_of(checkpoint):
    """How often Adam has stepped, by its own state."""
    state = torch.load(checkpoint / "optim_world_size_1_rank_0.pt", weights_only=False)["state"]
    return {int(one["step"]) for one in state.values()}


def test_ppo_on_verl_is_killed_and_resumes_with_its_critic(node, slurm):
    task.write_model()
    task.write_problems([f"{at // 10} {at % 10}" for at in range(80)])
    write("reward.py", REWARD)
    ppo = [*TRAINERS["verl"](), *task.SETTINGS, "env.reward_timeout=900", *variables(ROOT=Path.cwd())]
    ppo += ["algorithm=ppo", "optim.lr=0.01", f"run.steps={STEPS}", "run.save_every=2", f"run.eval_every={STEPS}"]
    ppo += [f"native.verl.critic.{name}={value}" for name, value in CRITIC_ON_A_CPU.items()]
    first = subprocess.Popen(slurm.on("n1", *RLRUN, "train", *ppo))

    def is_in_its_fourth_rollout():
        assert first.poll() is None
        return Path("calls.jsonl").exists() and len(Path("calls.jsonl").read_text().splitlines()) > 3 * task.SAMPLES

    wait_until(is_in_its_fourth_rollout, 900, every=0.5)
    kill_everything()
    first.wait()
    release(".")

    folder = node.train(*ppo)
    rows, last = read_rows(folder), folder / "checkpoints" / f"global_step_{STEPS}"
    assert [row["step"] for row in rows] == list(range(STEPS + 1))
    assert updates_of(last / "critic") == updates_of(last / "actor") == {STEPS * UPDATES}
    logged = [json.loads(line) for line in max(folder.glob("logs/*verl-metrics.jsonl")).read_text().splitlines()]
    assert min(line["step"] for line in logged if "critic/vf_loss" in line["data"]) == 3  # It went on from step 2.
    assert task.held_out_score(node.export(folder, "model")) == rows[-1]["eval_reward"] > rows[0]["eval_reward"]
    (last / "critic" / "model_world_size_1_rank_0.pt").unlink()
    assert STEPS not in node.checkpoints(folder)
