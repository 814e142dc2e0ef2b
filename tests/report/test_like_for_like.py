"""A winner is named only among runs that were scored alike, and that all went well."""

import pytest

from tests.helpers import write
from tests.report.planting import plant, rewrite

CUSTOM = ("model=tiny", "env.train_data=train.csv", "env.eval_data=eval.csv", "env.reward=reward.py")
SEEDS = "run.seed=0,1,2,3"


def rows(name, first):
    write(name, "question,answer\n" + "".join(f"{n}?,{n}\n" for n in range(first, first + 20)))


def setting(level, *overrides):
    return plant(SEEDS, *overrides, base=CUSTOM, score=lambda run: level + run.run.seed / 1000)


@pytest.fixture(autouse=True)
def env():
    rows("train.csv", 0)
    rows("eval.csv", 100)
    write("reward.py", "def score(response, answer): return 1")


@pytest.mark.parametrize(
    ("change", "override", "outcome"),
    [
        (lambda: write("reward.py", "def score(response, answer): return 2"), "optim.lr=0.1", "different_tasks"),
        (lambda: rows("eval.csv", 200), "optim.lr=0.1", "different_tasks"),
        (lambda: rows("train.csv", 50), "optim.lr=0.1", "winner"),
        (lambda: None, "env.system_prompt=Careful", "winner"),
    ],
    ids=["reward", "held-out rows", "training rows", "wording"],
)
def test_what_changed_in_between(rlrun, change, override, outcome):
    setting(0.2)
    change()
    setting(0.9, override)
    report = rlrun("report", "--json").json
    assert report["verdict"]["outcome"] == outcome
    assert ("different-tasks" in [finding["code"] for finding in report["findings"]]) == (outcome != "winner")
    assert ("A clear winner" in rlrun("report").out) == (outcome == "winner")


@pytest.mark.parametrize("state", ["failed", "done"])
def test_a_setting_that_diverged_on_half_of_its_seeds(rlrun, state):
    setting(0.2)
    for folder in setting(0.9, "optim.lr=0.1")[:2]:
        rewrite(folder, [{"step": 0, "eval_reward": 0}, {"step": 4}], state)
    assert rlrun("report", "--json").json["verdict"]["outcome"] == "lost_seeds"
    assert "2 of its 4 seeds failed or have no score" in " ".join(rlrun("report").out.split())


def test_a_cancelled_run_holds_no_other_back(rlrun):
    _, cancelled = plant("optim.lr=0.1,0.2")
    rewrite(cancelled, [{"step": step, "eval_reward": 0.5} for step in (0, 1)], "cancelled")
    assert rlrun("report", "--json").json["measure"]["step"] == 4
