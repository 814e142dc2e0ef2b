"""reasoning-gym's tasks, generated and scored for real."""

import contextlib
import json
import sys
from pathlib import Path

import pytest

from rlrun.envs import gym
from rlrun.envs.rewards import gym_task
from tests.helpers import job, the_error, write

pytestmark = pytest.mark.heavy
reasoning_gym = pytest.importorskip("reasoning_gym")
TASKS = sorted(reasoning_gym.factory.DATASETS.keys() - {"composite"})


def rows_of(task, count):
    return [json.loads(line) for line in gym._lines(task, "eval", count)]


def test_a_task_is_a_source_with_its_reward_and_shares_no_prompt_with_its_held_out_set():
    planned = job(
        "model=tiny", "env.train_data=reasoning-gym:leg_counting:50", "env.eval_data=reasoning-gym:leg_counting"
    )
    data = planned.facts.env.data
    assert (planned.run.env.reward, data.train_rows, data.eval_rows, data.overlaps) == ("reasoning_gym", 50, 200, [])
    assert "Did you mean leg_counting?" in the_error("model=tiny", "env.train_data=reasoning-gym:leg_count").message
    assert the_error("model=tiny", "env.train_data=reasoning-gym:n_queens").code == "unsafe-scorer"


@pytest.mark.parametrize("reward", ["exact_match", "reward.py"])
def test_a_held_out_task_is_graded_by_its_scorer_whatever_grades_the_training_file(reward):
    write("reward.py", "def score(response, answer): return 1")
    write("rows.jsonl", "\n".join(json.dumps({"prompt": f"{n}?", "answer": "1"}) for n in range(40)))
    held_out = ("model=tiny", f"env.reward={reward}", "env.eval_data=reasoning-gym:leg_counting")
    planned = job(*held_out, "env.train_data=rows.jsonl")
    (own,) = planned.facts.env.data.eval
    assert [Path(name).name for name, _ in planned.run.env.rewards] == [reward, "reasoning_gym"]
    assert own.reward == 1
    assert job(*held_out, "env.train_data=reasoning-gym:leg_counting:50").run.env.rewards == planned.run.env.rewards[:1]


def test_only_the_final_answer_is_scored():
    (row,) = rows_of("leg_counting", 1)
    right = f"<answer>{row['answer']}</answer>"
    responses = [f"So it is {right}.", row["answer"], f"<think>{right}", f"{right} No: <answer>x</answer>", ""]
    assert [gym_task.score(response, row) for response in responses] == [1, 1, 0, 0, 0]


@pytest.mark.slow
def test_every_task_scores_as_it_does_by_itself_and_those_that_run_the_response_are_known():
    compiled, running = [], set()
    sys.addaudithook(
        lambda event, args: event == "compile" and "marker_1" in str(args[0]) and compiled.append(sys._getframe(1))
    )
    for task in TASKS:
        own = reasoning_gym.create_dataset(task, size=1, seed=10**9)
        entry = own[0]
        with contextlib.suppress(Exception):
            own.score_answer("[marker_1, 2]", entry)
        if any(frame.f_code.co_name != "parse" for frame in compiled):  # `ast.literal_eval` only parses.
            running.add(task)
        compiled.clear()
        if task not in gym_task.RUN_THE_RESPONSE and entry["answer"]:
            (row,) = rows_of(task, 1)
            expected = own.score_answer(str(entry["answer"]).strip(), entry)
            assert gym_task.score(f"<answer>{row['answer']}</answer>", row) == expected, task
            assert gym_task.score("I do not know.", row) < 1, task
    assert running <= set(gym_task.RUN_THE_RESPONSE)
    assert len(running) >= 8
