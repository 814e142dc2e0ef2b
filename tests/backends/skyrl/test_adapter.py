"""SkyRL's driver loop with a scripted engine: skyrl-train, and the corners that real training is too slow to visit."""

import json
from collections import Counter
from pathlib import Path
from statistics import fmean

import pytest

from rlrun.runtime.collector import Collector
from rlrun.runtime.reward_failures import read_failures
from rlrun.store.freeze import freeze
from tests.helpers import AWKWARD, job, typed, untimed_rows, write
from tests.rigs.skyrl_client import RIG, ask, folder_of
from tests.rigs.skyrl_gpus import CLIPPED, GRAD_NORM, SEEN_FILE, STATUS
from tests.training.sample_log import differences

pytestmark = pytest.mark.heavy

CURRENT, LEGACY = "0.4.0", "0.3.1"
each_version = pytest.mark.parametrize("version", [CURRENT, LEGACY])

SMALL = (
    *("backend=skyrl", "model=qwen3_0_6b", "hardware=1x1h100", "run.save_every=2", "run.eval_every=2"),
    *("algorithm.prompts_per_step=2", "algorithm.group_size=4", "algorithm.minibatches=1", "optim.lr=2e-5"),
    *("rollout.max_prompt_tokens=64", "rollout.max_response_tokens=20"),
    typed("backend.python", str(RIG / "env" / "bin" / "python")),
)
IN_PROCESS = {CURRENT: ["native.skyrl.data.dataloader.num_workers=0"], LEGACY: []}
CUSTOM = ("env=custom", "env.train_data=train.jsonl", "env.eval_data=eval.jsonl", "env.reward=reward.py:score")
WEIGHTS = {"ab": 1, "cd": 2, "ef": 3, "gh": 4, "ij": 5}
REWARD = """
    def score(response, answer, row):
        return {"score": row["weight"] * response.count(answer) / 7, "words": len(response.split())}
"""


def expected_score(response):
    """The engine repeats the prompt's last word, which is the answer."""
    return WEIGHTS[response.split()[0]] * len(response.split()) / 7


def write_problems(file, words):
    rows = ({"prompt": f"Say {word}", "answer": word, "weight": WEIGHTS.get(word, 1)} for word in words)
    write(file, "".join(json.dumps(row) + "\n" for row in rows))


@pytest.fixture(scope="session")
def weights(tmp_path_factory):
    folder = tmp_path_factory.mktemp("weights")
    ask(CURRENT, tokenizer=str(folder))
    return folder


@pytest.fixture
def frozen(weights):
    write_problems("train.jsonl", ["ab", "cd", "ef", "gh"])
    write_problems("eval.jsonl", ["ij"])
    write("reward.py", REWARD)

    def make(*overrides, version=CURRENT, env=CUSTOM):
        settings = (*SMALL, *env, *IN_PROCESS.get(version, IN_PROCESS[CURRENT]), f"model.path={weights}")
        if version != CURRENT:  # The interpreter has only that one.
            settings += (typed("backend.checkout", str(folder_of(version))),)
        planned = job(*settings, *overrides)
        assert freeze(planned, fresh=False) == "ready"
        return planned

    return make


def attempt(planned, **variables):
    """Run the command as the supervisor would. Gives its status and its log."""
    command, folder = planned.command, planned.directory
    number = len(list(folder.glob("logs/*.log"))) + 1
    log = folder / "logs" / f"attempt-{number:03d}.log"
    collector = Collector.begin(folder, command.metrics, number, command.marker.saved_step(folder))
    loop = {
        "argv": command.argv,
        "variables": {**command.variables, **variables},
        "directory": command.directory,
        "log": str(log),
        "cache": str(Path.cwd() / "datasets"),
    }
    status = ask(planned.run.backend.version, loop=loop)["status"]
    collector.finish()
    return status, log.read_text()


def trained(planned):
    """Each step's responses, with the rewards that SkyRL computed its advantages from."""
    status, log = attempt(planned)
    assert status == 0, log
    lines = map(json.loads, (planned.directory / SEEN_FILE).read_text().splitlines())
    return [(line["step"], line["samples"]) for line in lines]


def saved_step(planned):
    return planned.command.marker.saved_step(planned.directory)


@each_version
def test_it_trains_on_the_functions_rewards_for_exactly_its_steps(frozen, version):
    kl = ["algorithm.kl_beta=0.01"] * (version == CURRENT)
    planned = frozen("run.steps=5", *kl, typed("run.root", AWKWARD), version=version)
    for file in ("train.jsonl", "eval.jsonl", "reward.py"):
        Path(file).unlink()
    steps = trained(planned)

    assert ([step for step, _ in steps], saved_step(planned)) == ([1, 2, 3, 4, 5], 5)
    first_epoch = [response for _, samples in steps[:2] for response, _ in samples]
    assert Counter(response[:2] for response in first_epoch) == dict.fromkeys(["ab", "cd", "ef", "gh"], 4)
    expected = [{"step": 0, "eval_reward": expected_score("ij")}]
    evaluations = iter(["ij ij", "ij ij ij", "ij ij ij ij"])
    for step, samples in steps:
        scores = [expected_score(response) for response, _ in samples]
        assert [reward for _, reward in samples] == pytest.approx(scores, rel=1e-6)  # SkyRL's tensors are float32.
        row = {
            "step": step,
            "reward": fmean(scores),
            "response_tokens": fmean(len(response) + 1 for response, _ in samples),
            "entropy": STATUS["policy_entropy"],
            "loss": STATUS["final_loss"],
            "clip_fraction": CLIPPED,
            "grad_norm": GRAD_NORM,
            "lr": 2e-5,
        }
        row |= {"kl": STATUS["policy_kl"], "logprob_gap": 0} if version == CURRENT else {}
        row |= {"eval_reward": expected_score(next(evaluations))} if step in (2, 4, 5) else {}
        expected.append(row)
    for row, figures in zip(untimed_rows(planned.directory), expected, strict=True):
        assert {name: row[name] for name in figures} == pytest.approx(figures, rel=1e-12)
        assert ("eval_reward" in row) == ("eval_reward" in figures)
    assert differences(planned.directory, untimed_rows(planned.directory)) == []
    assert '"environment/words": 2.5' in (planned.directory / "logs/attempt-001.skyrl-metrics.jsonl").read_text()


@pytest.mark.parametrize(("version", "batched"), [(CURRENT, "false"), (CURRENT, "true"), (LEGACY, "false")])
def test_the_overlong_penalty_is_trained_on_and_not_reported(frozen, version, batched):
    penalty = ("rollout.max_response_tokens=10", "algorithm.overlong_fraction=0.5", "algorithm.overlong_penalty=2")
    write("reward.py", "def score(response, answer): return 1")
    # Every score is the same, so only the penalty lets dynamic sampling keep a group.
    settings = ("algorithm=dapo", *penalty, "run.steps=2", f"native.skyrl.generator.batched={batched}")
    planned = frozen(*settings, version=version)
    # Responses of 3, 6, 9 and 10 tokens; the penalty grows from 0 at 5 tokens to 2 at 10.
    by_length = {2: 1, 5: 1 - 0.4, 8: 1 - 1.6, 10: 1 - 2}
    for _, samples in trained(planned):
        assert {len(response): reward for response, reward in samples} == pytest.approx(by_length)
    rows = untimed_rows(planned.directory)
    assert [(row.get("reward"), row.get("eval_reward")) for row in rows] == [(None, 1), (1, None), (1, 1)]


def test_under_dynamic_sampling_the_reward_is_of_all_that_was_drawn(frozen):
    write_problems("train.jsonl", ["ab", "cd", "ef", "xx", "yy", "zz"])
    write("reward.py", "def score(response, answer): return 0 if answer > 'x' else len(response.split())")
    planned = frozen("algorithm.dynamic_sampling=true", "algorithm.prompts_per_step=3", "run.steps=1")
    ((_, samples),) = trained(planned)
    # The seed deals flat groups into both batches, so the step draws all six prompts.
    assert (fmean(reward for _, reward in samples), untimed_rows(planned.directory)[1]["reward"]) == (2.5, 1.25)


@each_version
def test_dynamic_sampling_outlasts_a_batch_of_flat_groups(frozen, version):
    write_problems("train.jsonl", ["ab", "xx", "yy", "zz"])
    write("reward.py", "def score(response, answer): return 0 if answer > 'x' else len(response.split())")
    dapo = ("algorithm.dynamic_sampling=true", "algorithm.prompts_per_step=1", "run.steps=3")
    steps = trained(frozen(*dapo, version=version))
    assert [{response.split()[0] for response, _ in samples} for _, samples in steps] == [{"ab"}] * 3


@each_version
def test_a_killed_run_resumes_with_its_history_whole(frozen, version):
    write_problems("train.jsonl", ["ab", "cd"])  # One step an epoch: a resumed run finds its epoch used up.
    planned = frozen("run.steps=5", "run.eval_every=4", "run.save_every=1", version=version)
    for step in (2, 4):
        assert attempt(planned, SKYRL_RIG_DIE_AFTER_SAVING=str(step))[0] != 0
        assert saved_step(planned) == step
    assert [step for step, _ in trained(planned)] == [1, 2, 3, 4, 5]
    rows = untimed_rows(planned.directory)
    assert [row["step"] for row in rows] == [0, 1, 2, 3, 4, 5]
    assert [row["reward"] for row in rows[1:]] == pytest.approx([1.5 * 2.5 / 7] * 5)
    assert [row["step"] for row in rows if "eval_reward" in row] == [0, 4, 5]


@pytest.mark.slow
@pytest.mark.parametrize("version", ["0.3.0", "0.5.0"])
def test_another_release_trains_on_the_functions_rewards_for_exactly_its_steps(frozen, version):
    planned = frozen("run.steps=3", version=version)
    steps = trained(planned)
    assert ([step for step, _ in steps], saved_step(planned)) == ([1, 2, 3], 3)
    assert [row["step"] for row in untimed_rows(planned.directory) if "reward" in row] == [1, 2, 3]


@each_version
def test_an_epoch_is_of_the_prompts_that_skyrl_keeps(frozen, version):
    write_problems("train.jsonl", ["ab", "cd", "ef", "long " * 20 + "gh"])
    planned = frozen("run.epochs=2", "run.eval_every=null", version=version)
    assert (len(trained(planned)), saved_step(planned), planned.facts.steps) == (2, 2, 2)


def test_a_failing_reward_is_counted(frozen):
    reward = """
        def score(response, answer):
            words = len(response.split())
            return float("nan") if words == 2 else 1 / (words - 3)
    """
    write("reward.py", reward)
    planned = frozen("run.steps=1", "run.eval_every=null", "env.failed_reward=-5")
    ((_, samples),) = trained(planned)
    assert {len(response.split()): reward for response, reward in samples} == {1: -0.5, 2: -5, 3: -5, 4: 1}
    assert read_failures(planned.directory).counts == {"raised": 2, "not_a_number": 2}


def test_text_that_looks_like_a_date_or_json_stays_text(frozen):
    texts = ["2024-01-01", "2024-01-02"]
    write("train.jsonl", "".join(json.dumps({"prompt": text, "answer": text}) + "\n" for text in texts))
    write("eval.jsonl", json.dumps({"prompt": "[1]", "answer": "[1]"}) + "\n")
    write("reward.py", "def score(response, answer): return response == answer")
    planned = frozen("run.steps=1")
    ((_, samples),) = trained(planned)
    assert sorted(response for response, reward in samples if reward) == texts
    assert untimed_rows(planned.directory)[0]["eval_reward"] == 1


def own_rows(*numbers):
    rows = (
        {"prompt": [{"role": "user", "content": f"Say Answer:{number}"}], "reward_model": {"ground_truth": "1"}}
        for number in numbers
    )
    write("own.jsonl", "".join(json.dumps(row) + "\n" for row in rows))
    return "env=native", "env.train_data=own.jsonl", "native.skyrl.environment.env_class=aime"


def test_skyrls_own_env_keeps_its_grader_and_gets_the_metrics(frozen):
    planned = frozen("run.steps=1", "run.eval_every=null", "algorithm.group_size=1", env=own_rows(1, 2))
    ((_, samples),) = trained(planned)
    assert sorted(samples) == [["Answer:1", 1], ["Answer:2", -1]]
    assert [(row["step"], row["reward"], row["lr"]) for row in untimed_rows(planned.directory)] == [(1, 0, 2e-5)]


FORK = """
    import sys

    import ray
    from skyrl.train.config import SkyRLTrainConfig
    from skyrl.train.entrypoints.main_base import BasePPOExp
    from skyrl.train.trainer import RayPPOTrainer
    from skyrl.train.utils import validate_cfg

    class Doubling(RayPPOTrainer):
        async def generate(self, batch):
            output = await super().generate(batch)
            return output | {"rewards": [[2 * reward for reward in rewards] for rewards in output["rewards"]]}

    class Experiment(BasePPOExp):
        def get_trainer(self, **parts):
            return Doubling(**parts)

        def get_generator(self, *parts):
            generator = super().get_generator(*parts)
            if GRADES_ITSELF:
                async def generate(batch):
                    return {"rewards": [1.0] * len(batch["prompts"])}
                generator.generate = generate
            return generator

    @ray.remote
    def train(config):
        Experiment(config).run()

    config = SkyRLTrainConfig.from_cli_overrides(sys.argv[1:])
    validate_cfg(config)
    ray.get(train.remote(config))
"""


def test_a_forks_entry_point_trains_with_its_own_trainer_and_the_runs_reward(frozen):
    fork = write("fork.py", FORK.replace("GRADES_ITSELF", "False"))
    planned = frozen("run.steps=1", f"backend.entrypoint={fork}")
    ((_, samples),) = trained(planned)
    assert [reward for _, reward in samples] == pytest.approx([2 * expected_score(text) for text, _ in samples])
    assert [row["step"] for row in untimed_rows(planned.directory)] == [0, 1]


def test_a_fork_that_would_ignore_the_reward_is_stopped(frozen):
    fork = write("fork.py", FORK.replace("GRADES_ITSELF", "True"))
    planned = frozen("run.steps=1", f"backend.entrypoint={fork}")
    status, log = attempt(planned)
    assert (status, saved_step(planned)) == (1, 0)
    assert "env.reward would be ignored" in log


@pytest.mark.parametrize(
    ("version", "key", "length"), [(CURRENT, "epochs", 1), (LEGACY, "epochs", 1), (LEGACY, "steps", 2)]
)
def test_a_finished_run_is_extended(frozen, version, key, length):
    options = {"version": version, "env": own_rows(1, 2, 3, 4)}
    short = frozen(f"run.{key}={length}", "run.eval_every=null", **options)
    assert ([step for step, _ in trained(short)], saved_step(short)) == ([1, 2], 2)
    long = frozen(f"run.{key}={2 * length}", "run.eval_every=null", **options)
    assert ([step for step, _ in trained(long)], saved_step(long)) == ([1, 2, 3, 4], 4)
    assert [row["step"] for row in untimed_rows(short.directory)] == [1, 2, 3, 4]


def test_no_steps_only_evaluates(frozen):
    planned = frozen("run.steps=0", "run.eval_every=null", version=LEGACY)
    status, log = attempt(planned)
    assert status == 0, log
    (row,) = untimed_rows(planned.directory)
    assert (row["step"], row["eval_reward"]) == (0, pytest.approx(expected_score("ij")))
    assert not (planned.directory / SEEN_FILE).exists()
    assert list(planned.directory.glob("checkpoints/*")) == []


def test_a_kill_that_left_the_marker_empty_loses_no_checkpoint(frozen):
    planned = frozen("run.steps=3", "run.eval_every=null")
    assert attempt(planned, SKYRL_RIG_DIE_AFTER_SAVING="2")[0] != 0
    (planned.directory / planned.command.marker.file).write_text("")
    assert [step for step, _ in trained(planned)] == [1, 2, 3]
