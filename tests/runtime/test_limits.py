import random
import time

import pytest

from rlrun.runtime.limits import Budget, Limits, SweepLimits, has_ended_round
from rlrun.runtime.metrics import write_rows
from rlrun.runtime.state import State, write_state
from rlrun.runtime.stop_rules import Rule, why_met


@pytest.mark.parametrize(
    ("text", "rule"),
    [
        ("entropy < 0.05 for 5", ("entropy", "<", 0.05, 5, 0)),
        (" eval/aime/pass@8>=.9  after 10 ", ("eval/aime/pass@8", ">=", 0.9, 1, 10)),
        ("loss <= -1e-3 for 2 after 7", ("loss", "<=", -0.001, 2, 7)),
        *((text, None) for text in ("", "kl", "kl = 1", "kl > nan", "kl > 1 for 0", "kl > 1,5", "kl > 1 or loss > 1")),
    ],
)
def test_a_rule_is_read_or_refused(text, rule):
    assert Rule.parse(text) == rule


def test_a_rule_is_met_at_the_end_of_the_first_window_of_values_beyond_its_bound(samples):
    draw = random.Random(0)
    for _ in range(samples(300, 3_000)):
        times, after, since = draw.randint(1, 4), draw.randint(0, 5), draw.randint(0, 12)
        rows = [{"step": step} | ({"kl": draw.random()} if draw.random() < 0.7 else {}) for step in range(20)]
        logged = [row for row in rows if "kl" in row and row["step"] > after]
        windows = (logged[end - times : end] for end in range(times, len(logged) + 1))
        ends = [own[-1] for own in windows if own[-1]["step"] >= since and min(row["kl"] for row in own) > 0.4]
        assert Rule.parse(f"kl > 0.4 for {times} after {after}").first_met(rows, since) == next(iter(ends), None)


def test_no_rule_is_met_before_training_or_by_what_is_no_number():
    rows = [{"step": 0, "eval_reward": 0}, {"step": 1, "eval_reward": float("nan")}, {"step": 2, "eval_reward": "low"}]
    assert why_met(["eval_reward < 0.1"], rows) is None


def test_a_round_whose_score_was_lost_ends_at_the_next_one(tmp_path):
    write_rows(tmp_path, [{"step": 2, "eval_reward": 0}, {"step": 4}])
    assert [has_ended_round(tmp_path, saved, 4) for saved in (2, 4, 6, 8)] == [False, False, False, True]
    write_rows(tmp_path, [{"step": 6, "eval_reward": 0}])
    assert [has_ended_round(tmp_path, saved, 4) for saved in (2, 4, 6)] == [False, True, True]


def test_a_budget_is_never_looked_at_later_than_it_can_run_out(tmp_path, monkeypatch):
    """Three runs spend at random on a made-up clock, which one of them watches every second."""
    draw, now = random.Random(0), [0]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    gpus = {str(tmp_path / name): count for name, count in (("a", 8), ("b", 16), ("c", 1))}
    sweep, seconds = SweepLimits(str(tmp_path / "sweep.json"), gpus, gpu_hours=1), dict.fromkeys(gpus, 0)
    sweep.write()
    for folder in gpus:
        (tmp_path / folder).mkdir()
    Limits(sweep=sweep.file).write(tmp_path / "a")
    budget = Budget(tmp_path / "a")
    while budget.stop() is None:
        assert sum(gpus[run] * seconds[run] for run in gpus) < 3600
        now[0] += 1
        for run in draw.sample(list(gpus), draw.randint(1, 3)):
            seconds[run] += 1
            write_state(tmp_path / run, State("pending", 1, seconds=seconds[run]))
    assert 3600 <= sum(gpus[run] * seconds[run] for run in gpus) < 3600 + 25
