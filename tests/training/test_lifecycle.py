"""Each real trainer learns, is killed, resumes, and is extended, exported, branched and evaluated, all on CPUs."""

import contextlib
import json
import subprocess
from pathlib import Path
from statistics import fmean

import psutil
import pytest

from rlrun import backends
from rlrun.runtime.metrics import read_rows, write_rows
from rlrun.runtime.state import State, read_state, write_state
from tests.helpers import wait_until, write
from tests.launch.cluster import RLRUN, own_processes, release, variables
from tests.training import task
from tests.training.sample_log import differences, logged
from tests.training.task import GROUP, HELD_OUT, RESPONSE_TOKENS, SAMPLES
from tests.training.trainers import TRAINERS

pytestmark = pytest.mark.heavy

LR, WARMUP, STEPS, GREATEST_GAP = 0.01, 2, 16, 0.02
METRICS = {"step", "reward", "kl", "entropy", "clip_fraction", "response_tokens", "loss", "grad_norm", "lr", "seconds"}
ENDINGS = {("stop", False), ("stop", True), ("length", True)}
REWARD = f"""
    import json, os, time
    from pathlib import Path

    def score(response, answer, row):
        value, root = response.split().count(answer) / 8, Path(os.environ["ROOT"])
        calls = root / "calls.jsonl"
        # The trial at launch runs a copy from elsewhere.
        if Path(__file__).is_relative_to(root) and row["question"] not in {HELD_OUT}:
            with calls.open("a") as file:
                print(json.dumps([row["question"], value]), file=file)
            while len(calls.read_text().splitlines()) > {3 * SAMPLES} and not (root / "release").exists():
                time.sleep(0.05)
        return {{"score": value, "words": len(response.split()), "starts": response.strip().startswith(answer)}}
"""


def take_calls():
    """The question and the score of each sample that the reward has seen since the last time, by step."""
    calls = [json.loads(line) for line in Path("calls.jsonl").read_text().splitlines()]
    Path("calls.jsonl").unlink()
    return [calls[first : first + SAMPLES] for first in range(0, len(calls), SAMPLES)]


def kill_everything():
    """As when the machine is lost: nothing cleans up."""
    doomed = own_processes()
    for end in (psutil.Process.suspend, psutil.Process.kill):
        for process in doomed:
            with contextlib.suppress(psutil.Error):
                end(process)


def warm_up(trainer):
    """The first steps' learning rates, each the mean over its two updates."""
    moves_each_update = backends.get(trainer).support_for(None)["optim.warmup_steps"].level == "differs"
    return [LR * min((step + 0.25 * moves_each_update) / WARMUP, 1) for step in range(WARMUP + 1)]


@pytest.mark.parametrize("trainer", TRAINERS)
def test_a_trainer_learns_and_survives_and_its_result_is_what_it_trained(trainer, node, slurm, samples):
    experiment = [*TRAINERS[trainer](), *task.SETTINGS, "env.reward_timeout=900", *variables(ROOT=Path.cwd())]
    task.write_model()
    task.write_problems([f"{at // 10} {at % 10}" for at in range(80)])
    write("reward.py", REWARD)
    parent = [*experiment, f"optim.lr={LR}", f"optim.warmup_steps={WARMUP}", "algorithm.kl_beta=0.001"]
    parent += ["run.save_every=2", "run.eval_every=2", "run.save_samples=all"]

    # It is killed in its fourth rollout, a step after its checkpoint.
    first = subprocess.Popen(slurm.on("n1", *RLRUN, "train", *parent, "run.steps=4"))

    def is_held():
        assert first.poll() is None
        return Path("calls.jsonl").exists() and len(Path("calls.jsonl").read_text().splitlines()) > 3 * SAMPLES

    wait_until(is_held, 900, every=0.5)
    (folder,) = (file.parent for file in Path("outputs").glob("*/run.json"))
    wait_until(lambda: 2 in [row["step"] for row in read_rows(folder)], every=0.5)
    before = [row for row in read_rows(folder) if row["step"] <= 2]
    kill_everything()
    first.wait()
    calls = take_calls()[:2]
    release(".")

    assert node.train(*parent, "run.steps=4").name == folder.name
    assert node.train(*parent, f"run.steps={STEPS}").name == folder.name
    calls += take_calls()
    rows = read_rows(folder)
    print(trainer, *rows, sep="\n")
    is_megatron = (
        trainer == "megatron"
    )  # It has no evaluation before training and no entropy, and keeps one checkpoint.
    every_step, trained = range(is_megatron, STEPS + 1), rows[-STEPS:]
    assert ([row["step"] for row in rows], rows[: len(before)]) == (list(every_step), before)
    assert [row["step"] for row in rows if "eval_reward" in row] == [step for step in every_step if step % 2 == 0]
    assert [row["reward"] for row in trained] == pytest.approx([fmean(score for _, score in step) for step in calls])
    drawn = logged(folder, "train")
    assert list(drawn) == list(range(1, STEPS + 1))
    for groups, seen in zip(drawn.values(), calls, strict=True):
        assert sorted([one["prompt"], one["score"]] for group in groups for one in group) == sorted(seen)
        assert {(len(group), len({one["prompt"] for one in group})) for group in groups} == {(GROUP, 1)}
    for row, groups in zip(trained, drawn.values(), strict=True):
        assert row["response_tokens"] == pytest.approx(fmean(one["tokens"] for group in groups for one in group))
    samples_drawn = [one for groups in drawn.values() for group in groups for one in group]
    assert {(one["finish"], one["tokens"] == RESPONSE_TOKENS) for one in samples_drawn} <= ENDINGS
    assert {"stop", "length"} == {one["finish"] for one in samples_drawn}
    assert list(logged(folder, "eval")) == [row["step"] for row in rows if "eval_reward" in row]
    assert (differences(folder, rows), set(samples_drawn[0]["parts"])) == ([], {"words", "starts"})
    assert [row["lr"] for row in trained[: WARMUP + 1]] == pytest.approx(warm_up(trainer))
    assert all(row.keys() >= METRICS - ({"entropy"} if is_megatron else set()) for row in trained)
    if backends.get(trainer).support_for(None)["env.shuffle"].level == "exact":  # It kept its place in the data.
        assert len({question for step in calls for question, _ in step}) == STEPS * SAMPLES // GROUP
    # One word in sixteen is right by chance. The reward also rises if the sampler has other weights than the trainer.
    assert trained[0]["reward"] < 0.2 < 0.6 < min(rows[-1]["reward"], rows[-1]["eval_reward"])
    assert max(row["logprob_gap"] for row in trained) < GREATEST_GAP
    _, best = max((row["eval_reward"], row["step"]) for row in trained[1::2])
    assert node.checkpoints(folder) == sorted({4, best, STEPS if is_megatron else STEPS - 2, STEPS})

    if trainer != "embedded" and samples(False, True):  # As if it had been killed between its last save and evaluation.
        write_rows(folder, [*rows[:-1], {name: value for name, value in rows[-1].items() if "eval" not in name}])
        write_state(folder, State("running", read_state(folder).attempt))
        node.train(*parent, f"run.steps={STEPS}")
        assert (read_rows(folder), node.checkpoints(folder)[-1]) == (rows, STEPS)
        assert list(logged(folder, "eval"))[-1] == STEPS

    model = node.export(folder, "model")
    assert task.held_out_score(model) == rows[-1]["eval_reward"]

    evaluation = node.train(*experiment, f"run.init_from={folder.name}", "run.steps=0")
    assert read_rows(evaluation) == [{"step": 0} | {name: value for name, value in rows[-1].items() if "eval" in name}]
    assert (list(logged(evaluation, "eval")), differences(evaluation, read_rows(evaluation))) == ([0], [])
    assert node.checkpoints(evaluation) == []

    # A new Adam's first update moves each weight by the rate. The bonus gives a gradient where all rewards are equal.
    branch = [*experiment, f"run.init_from={folder.name}@{STEPS}", "optim.lr=0.05", "algorithm.minibatches=1"]
    branch += ["rollout.temperature=2", "algorithm.entropy_bonus=1", "run.steps=1", "run.eval_every=null"]
    nodes = 1 if trainer == "embedded" else samples(1, 2)
    child = node.submit(*branch, f"hardware.nodes={nodes}")
    moved = task.weights_of(node.export(child, "branch")) - task.weights_of(model)
    assert moved.abs().median() == pytest.approx(0.05, rel=0.05)
    assert own_processes() == []
