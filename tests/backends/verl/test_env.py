"""A user's data and reward, frozen for verl."""

import json
import subprocess
import sys
from statistics import fmean

import pyarrow.parquet
import pytest

from rlrun.runtime.reward_failures import read_failures
from rlrun.store.freeze import freeze
from tests.backends.verl.runs import OLD, QWEN, parsed
from tests.helpers import AWKWARD, findings, job, the_error, write

REWARD = """
    def score(response, answer, row):
        return {"score": row["worth"] / len(response) if response == answer else 1 / 0, "other": 1}
"""
CALLER = """
import asyncio, importlib.util, inspect, json, sys, types

path, name, calls = json.load(sys.stdin)
sys.modules["verl.workers.reward_manager"] = managers = types.ModuleType("reward_manager")
managers.NaiveRewardManager = managers.DAPORewardManager = type("Manager", (), {"__call__": lambda self: None})
spec = importlib.util.spec_from_file_location("custom_module", path)
module = importlib.util.module_from_spec(spec)
spec.loader.exec_module(module)
results = [getattr(module, name)(**call) for call in calls]
print(json.dumps([asyncio.run(result) if inspect.iscoroutine(result) else result for result in results]))
"""


@pytest.fixture
def custom():
    write("reward.py", REWARD)
    write("rows.jsonl", "".join(json.dumps({"prompt": AWKWARD, "answer": "ab", "worth": n}) + "\n" for n in range(4)))
    data = ("env.train_data=rows.jsonl", "env.eval_data=rows.jsonl", "env.reward=reward.py:score")
    return (*QWEN, "env=custom", *data, "algorithm.prompts_per_step=4", "algorithm.minibatches=1")


def rows_of(path):
    if path.endswith(".parquet"):
        return pyarrow.parquet.read_table(path).to_pylist()
    with open(path) as file:
        return [json.loads(line) for line in file]


@pytest.mark.parametrize(
    ("version", "suffix", "section"), [("backend.version=0.9.1", ".jsonl", "reward."), (OLD, ".parquet", "")]
)
def test_the_adapter_grades_the_frozen_rows_without_rlrun(custom, version, suffix, section):
    planned = job(*custom, version, "env.failed_reward=-1")
    freeze(planned, fresh=False)
    values = parsed(planned.command.args)
    assert values["data.train_files"].endswith(suffix)
    rows = rows_of(values["data.train_files"])
    assert [row["prompt"] for row in rows] == [[{"role": "user", "content": AWKWARD}]] * 4
    assert len(rows_of(values["data.val_files"])) == 4
    calls = [
        {"solution_str": response, "ground_truth": row["reward_model"]["ground_truth"]}
        | {name: row[name] for name in ("data_source", "extra_info")}
        for row, response in zip(rows, ["ab", "ab", "wrong", "ab"], strict=True)
    ]
    question = [*(values[f"{section}custom_reward_function.{key}"] for key in ("path", "name")), calls]
    answer = subprocess.check_output([sys.executable, "-I", "-S", "-c", CALLER], input=json.dumps(question), text=True)
    assert read_failures(planned.directory).counts == {"raised": 1}
    reported = json.loads(answer)  # verl's reward managers report the mean of each of a dict's numbers.
    assert [one["score"] for one in reported] == [0, 0.5, -1, 1.5]
    means = (f"val-core/rlrun/{name}/mean@1:{fmean(one[name] for one in reported)}" for name in ("score", "acc"))
    assert planned.command.metrics[-1].read(f"step:2 - {' - '.join(means)}".encode()) == (2, {"eval_reward": 0.25})


def test_the_plan_says_where_the_reported_reward_has_the_penalty_in_it(custom):
    penalty, unseen = "algorithm.overlong_fraction=0.25", "native.verl.trainer.use_v1=false"
    assert findings(*custom, penalty, unseen, code="metric-differs")
    assert not findings(*custom, penalty, code="metric-differs")
    assert not findings(*custom, unseen, code="metric-differs")


@pytest.mark.parametrize(
    "name", ["data.prompt_key", "reward.custom_reward_function.path", "reward.custom_reward_function.reward_kwargs.a"]
)
def test_a_native_key_that_would_undo_the_adapter_is_refused(custom, name):
    found = the_error(*custom, f"native.verl.{name}=/x")
    assert (found.code, found.keys) == ("native-key-taken", (f"native.verl.{name}", "env.reward"))
