"""A user's data and reward, run under a stand-in for a framework that needs GPUs."""

import json
import os
import subprocess
from pathlib import Path

from rlrun.runtime.collector import Collector
from rlrun.runtime.state import log_path
from rlrun.store.freeze import freeze
from tests.helpers import AWKWARD, job, untimed_rows, write

PROMPTS = [f"{AWKWARD} \u2028 {number}" for number in range(4)]
SCORE, EVAL_SCORE = 3.0, 0.25
PENALTIES = [0.0, 0.25, 0.375, 0.5]
"""Of the stand-ins' 2, 6, 7 and 12 tokens: it grows to 0.5 between 4 and 8."""
OVERLONG = ("rollout.max_response_tokens=8", "algorithm.overlong_fraction=0.5", "algorithm.overlong_penalty=0.5")
REWARD = """
    async def score(response, answer, row):
        return {"score": row["worth"] * (response == str(answer))}
"""


def custom_env(reward=REWARD):
    """The answer 7 earns SCORE in training, and EVAL_SCORE on average over the four held-out rows."""
    rows = {
        "train.jsonl": [{"question": prompt, "answer": 7, "worth": SCORE} for prompt in PROMPTS],
        "eval.jsonl": [{"question": f"held out {answer}", "answer": answer, "worth": 1} for answer in (4, 5, 6, 7)],
    }
    for name, content in rows.items():
        Path(name).write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in content))
    write("reward.py", reward)
    return ("env=custom", "env.train_data=train.jsonl", "env.eval_data=eval.jsonl", "env.reward=reward.py:score")


def frozen(*overrides):
    planned = job(*overrides)
    freeze(planned, fresh=False)
    return planned


def attempt(planned, argv, number=1, from_step=0, **variables):
    """Run it as the supervisor would. Returns the rows of metrics.jsonl, and what the stand-in saw."""
    command, run_dir = planned.command, planned.directory
    collector = Collector.begin(run_dir, command.metrics, attempt=number, from_step=from_step)
    environment = {**os.environ, "PYTHONPATH": "", **command.variables, **variables}
    with log_path(run_dir, number).open("wb") as log:
        ended = subprocess.run(argv, cwd=command.directory, env=environment, stdout=log, stderr=subprocess.STDOUT)
    assert ended.returncode == 0, log_path(run_dir, number).read_text()
    collector.finish()
    return untimed_rows(run_dir), json.loads(Path(command.directory, "seen.json").read_text())
