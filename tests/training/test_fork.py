"""A fork of verl with an estimator and a key of its own trains from its script, through `rlrun import` and `train`."""

import json
import shlex
from pathlib import Path

import pyarrow
import pytest
from pyarrow import parquet

from rlrun.runtime.metrics import read_rows
from tests.backends.verl.forks import edit, fork_of
from tests.helpers import write
from tests.training import task
from tests.training.trainers import TRAINERS

pytestmark = [pytest.mark.heavy, pytest.mark.slow]

ESTIMATOR = """

@register_adv_est("against_a_bar")
def against_a_bar(token_level_rewards, response_mask, config=None, **_):
    advantages = (token_level_rewards.sum(-1, keepdim=True) - config.bar) * response_mask
    return advantages, advantages
"""
ARGUMENTS = f"""
    algorithm.adv_estimator=against_a_bar algorithm.bar=2.5
    data.train_files=data/train.parquet data.val_files=data/train.parquet data.train_batch_size={task.PROMPTS}
    data.max_prompt_length={task.PROMPT_TOKENS} data.max_response_length={task.RESPONSE_TOKENS}
    reward.custom_reward_function.path=sevens.py
    actor_rollout_ref.model.path=./weights actor_rollout_ref.actor.optim.lr=1e-3
    actor_rollout_ref.actor.ppo_mini_batch_size=2 actor_rollout_ref.actor.use_dynamic_bsz=True
    actor_rollout_ref.rollout.name=vllm actor_rollout_ref.rollout.n={task.GROUP}
    actor_rollout_ref.rollout.tensor_model_parallel_size=1
    trainer.n_gpus_per_node=1 trainer.total_training_steps=2 trainer.val_before_train=False
"""


def test_a_forks_estimator_and_key_reach_its_training(node, slurm, rlrun):
    rig = TRAINERS["verl"]()
    fork_of("0.9.1")
    Path("fork/.git").mkdir()
    with open("fork/verl/trainer/ppo/core_algos.py", "a") as file:
        file.write(ESTIMATOR)
    edit(
        "fork/verl/trainer/config/ppo_trainer.yaml", "\n  adv_estimator: gae\n", "\n  adv_estimator: gae\n  bar: 0.0\n"
    )
    task.write_model("fork/weights")
    write("fork/sevens.py", "def compute_score(solution_str, **_):\n    return solution_str.split().count('7') / 8")
    row = {"data_source": "sevens", "reward_model": {"ground_truth": "7"}}
    rows = [{**row, "prompt": [{"role": "user", "content": f"1 {digit}"}]} for digit in range(8)]
    Path("fork/data").mkdir()
    parquet.write_table(pyarrow.Table.from_pylist(rows), "fork/data/train.parquet")
    on_a_cpu = [override.removeprefix("native.verl.") for override in rig if override.startswith("native.")]
    on_a_cpu = [f"+{word}" if "override_config" in word else word for word in on_a_cpu]
    write("fork/run.sh", shlex.join(["python3", "-m", "verl.trainer.main_ppo", *ARGUMENTS.split(), *on_a_cpu]))

    imported = rlrun("import", "fork/run.sh", "--json").json
    assert [found for found in imported["findings"] if found["level"] == "error"] == []
    site = [override for override in rig if override.startswith(("backend.", "launcher."))]
    folder = node.train("experiment=run", *site)
    assert [row["step"] for row in read_rows(folder) if row.get("grad_norm")] == [1, 2]
    (file,) = folder.rglob("*verl-metrics.jsonl")
    for logged in (json.loads(line)["data"] for line in file.read_text().splitlines()):
        for end in ("min", "max"):
            assert logged[f"critic/advantages/{end}"] == pytest.approx(logged[f"critic/score/{end}"] - 2.5)
