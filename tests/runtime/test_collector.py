import json
import pprint
import random
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

from rlrun.runtime import sample_log
from rlrun.runtime.collector import Collector
from rlrun.runtime.feed import Feed
from rlrun.runtime.metrics import append_row, read_rows
from rlrun.runtime.reward_failures import Tally
from rlrun.runtime.state import log_path, read_state
from rlrun.store.freeze import freeze
from tests.helpers import TINY, alive, job, untimed_rows, wait_until, write

NAMES = {"reward": "score", "eval_reward": "eval/.*"}
FILE = Feed(NAMES, file="feed.jsonl", ends_step=True)
LOG = Feed(NAMES, line=r"step (?P<step>\d+): (?P<values>.*)")


def report(step, **data):
    with open(FILE.file, "a") as file:
        print(json.dumps({"step": step, "data": data}), file=file)


def log(text, attempt=1):
    with log_path(Path(), attempt).open("a") as file:
        file.write(text)


def rows():
    return untimed_rows(Path())


def test_a_printed_number_reads_back_as_itself(samples):
    rng = random.Random(0)
    for _ in range(samples(200, 5000)):
        value = rng.choice([rng.uniform(-1, 1) * 10.0 ** rng.randint(-30, 30), rng.randint(-9, 9)])
        text = rng.choice(["{}", "np.float32({})", "tensor({}, device='cuda:0')", "'{}'"]).format(pprint.pformat(value))
        line = f"\x1b[36m(Actor pid=1)\x1b[0m step 7: {{'a': [1, 2], 'score': {text}}}\x1b[0m"
        assert LOG.read(line.encode()) == (7, {"reward": value})


@pytest.mark.parametrize(
    ("text", "name"),
    [("nan", "NaN"), ("inf", "Infinity"), ("-inf", "-Infinity"), ("1e999", "Infinity"), ("np.float32(nan)", "NaN")],
)
def test_what_is_not_finite_is_recorded_as_such_in_valid_json(text, name):
    collector = Collector.begin(Path(), [LOG], 1, 0)
    log(f"step 1: score: {text}, eval/a: inf, eval/b: -inf\n")
    collector.finish()
    row = json.loads(Path("metrics.jsonl").read_text(), parse_constant=pytest.fail)
    assert (row["reward"], row["eval_reward"]) == (name, "NaN")
    assert repr(rows()[0]["reward"]) == repr(float(name))


def test_a_steps_seconds_run_from_the_last_report_of_the_step_before(monkeypatch):
    clock = [100]
    monkeypatch.setattr("time.monotonic", lambda: clock[-1])
    collector = Collector.begin(Path(), [LOG], 1, 0)
    for now, line in {130: "0: eval/a: 0", 134: "1: score: 1", 137: "1: eval/a: 1", 139: "2: score: 1"}.items():
        clock.append(now)
        log(f"step {line}\n")
        collector.poll()
    collector.finish()
    assert [row.get("seconds") for row in read_rows(Path())] == [None, 7, 2]


def test_the_metrics_of_the_samples_win_and_wait_for_their_step():
    collector = Collector.begin(Path(), [FILE], 1, 0)
    for step in (1, 2):  # An asynchronous trainer has drawn the next step already.
        append_row(Path(), {"step": step, "reward": step / 4, "truncated": 0}, sample_log.METRICS_FILE)
    collector.poll()
    assert (rows(), collector.has_reported(1)) == ([], False)
    report(1, score=-1)
    collector.finish()
    assert rows() == [{"step": 1, "reward": 0.25, "truncated": 0}]


@pytest.mark.parametrize("text", ["None", "1.2.3", "3x", "", "info", "nano"])
def test_what_is_no_number_is_left_out(text):
    assert LOG.read(f"step 1: score: {text}, eval/a: 2.5E-01".encode()) == (1, {"eval_reward": 0.25})


@pytest.mark.parametrize(
    "line", [b"", b"\xff\0", b"[1]", b'{"step": "1"}', b"[" * 10**5, b"step " + b"9" * 5000 + b": "]
)
def test_what_is_no_record_is_passed_over(line):
    assert (FILE.read(line), LOG.read(line)) == (None, None)


def test_several_names_are_averaged_or_summed():
    line = b'{"step": 0, "eval/a": 1, "eval/b": 0.5, "eval/c": null, "eval/d": "1", "eval/e": true}'
    assert FILE.read(line) == (0, {"eval_reward": 0.75})
    assert replace(FILE, summed=["eval_reward"]).read(line) == (0, {"eval_reward": 1.5})


def test_a_rollouts_updates_make_one_row_which_waits_for_the_next_rollout():
    collector = Collector.begin(Path(), [replace(LOG, offset=1, units_per_step=2)], 1, 0)
    log("step 0: score: 1\nstep 1: score: 2\n")
    collector.poll()
    assert (rows(), collector.has_reported(1)) == ([], False)
    log("step 2: score: 5\n")
    collector.poll()
    assert (rows(), collector.has_reported(1)) == ([{"step": 1, "reward": 1.5}], True)
    log("step 1: eval/a: 3\nstep 3: score: 0.12")  # A late value, and a line that a kill has torn.
    collector.finish()
    assert rows() == [{"step": 1, "reward": 1.5, "eval_reward": 3}, {"step": 2, "reward": 5}]


def test_the_first_feed_wins_and_the_second_fills_in():
    collector = Collector.begin(Path(), [FILE, LOG], 1, 0)
    log("step 1: score: 0.3\nstep 2: score: 0.7\n")
    collector.poll()
    report(1, score=1 / 3)
    collector.finish()
    assert rows() == [{"step": 1, "reward": 1 / 3}, {"step": 2, "reward": 0.7}]


def test_a_step_that_was_saved_but_never_reported_keeps_its_line():
    first = Collector.begin(Path(), [FILE], 1, 0)
    report(1, score=1)
    first.finish(saved_step=2)
    second = Collector.begin(Path(), [FILE], 2, 2)
    report(2, **{"eval/a": 0.5})
    report(3, score=3)
    second.finish(saved_step=3)
    assert rows() == [{"step": 1, "reward": 1}, {"step": 2, "eval_reward": 0.5}, {"step": 3, "reward": 3}]


def test_each_row_has_the_rewards_failures_up_to_then():
    collector, nodes = Collector.begin(Path(), [FILE], 1, 0), [Tally(Path()), Tally(Path())]
    for step in (1, 2, 3):
        report(step, score=0)
        collector.poll()
        for node in nodes:
            node.add("raised", "raised KeyError")
    report(4, score=0)
    Collector.catch_up(Path(), [FILE], 2)
    assert [row.get("reward_failures") for row in rows()] == [None, 2, 4, 6]
    second = Collector.begin(Path(), [FILE], 2, 2)
    report(3, score=0)
    second.finish()
    assert [row.get("reward_failures") for row in rows()] == [None, 2, 6]


def test_a_failed_write_is_made_good():
    collector = Collector.begin(Path(), [FILE], 1, 0)
    Path("metrics.jsonl").unlink()
    Path("metrics.jsonl").symlink_to("missing/file")
    report(1, score=1)
    collector.poll()
    collector.poll()
    assert rows() == [{"step": 1, "reward": 1}]


def test_whenever_the_trainer_or_its_supervisor_dies_each_step_has_its_last_line(tmp_path, samples):
    for seed in range(samples(60, 1000)):
        rng, folder = random.Random(seed), tmp_path / str(seed)
        folder.mkdir()
        feed = replace(rng.choice([FILE, LOG]), ends_step=rng.random() < 0.5)
        saved, attempt, expected = 0, 0, {}
        while saved < 8:
            attempt += 1
            Collector.catch_up(folder, [feed], saved)
            collector = Collector.begin(folder, [feed], attempt, saved)
            assert untimed_rows(folder) == [expected[step] for step in range(saved + 1) if saved]
            with (folder / feed.file if feed.file else log_path(folder, attempt)).open("wb", buffering=0) as file:
                for step in range(saved, 9):
                    name, value = "eval/a" if step == saved == 0 else "score", rng.random()
                    record = json.dumps({"step": step, name: value}) if feed.file else f"step {step}: {name}: {value}"
                    cut = rng.randrange(len(record))
                    file.write(record[:cut].encode())
                    if rng.random() < 0.5:
                        collector.poll()
                    if rng.random() < 0.2:
                        break
                    file.write(f"{record[cut:]}\n".encode())
                    if step > saved or not saved:
                        expected[step] = {"step": step, "reward" if step else "eval_reward": value}
                    saved = step if step % 2 == 0 else saved
            if rng.random() < 0.5:
                collector.finish(saved)
        Collector.catch_up(folder, [feed], saved)
        assert untimed_rows(folder) == [expected[step] for step in range(9)], seed


TRAINER = """
    import json, os, pathlib, time

    marker = pathlib.Path("checkpoints/latest")
    marker.parent.mkdir(exist_ok=True)
    saved = int(marker.read_text()) if marker.exists() else 0
    with open("feed.jsonl", "w", buffering=1) as feed:
        for step in range(saved + 1, 5):
            while step == 2 and not os.path.exists("go"):
                time.sleep(0.01)
            print(json.dumps({"step": step, "score": step + saved / 10}), file=feed)
            if step % 2 == 0:
                marker.write_text(str(step))
            if step == 3 and not saved:
                pathlib.Path("held").touch()
                time.sleep(600)
"""


def test_the_supervisor_collects_while_it_trains_and_after_its_own_death():
    planned = job(*TINY, "run.steps=4")
    trainer = {"runner": [sys.executable], "entrypoint": str(write("trainer.py", TRAINER)), "arguments": []}
    freeze(replace(planned, command=replace(planned.command, **trainer, metrics=[FILE])), fresh=False)
    folder = planned.directory
    supervisor = psutil.Popen([folder / "run.sh"])
    try:
        wait_until(lambda: untimed_rows(folder) == [{"step": 1, "reward": 1}])
        supervisor.send_signal(signal.SIGSTOP)
        (folder / "go").touch()
        wait_until((folder / "held").exists)
    finally:
        processes = [supervisor, *supervisor.children(recursive=True)]
        for process in reversed(processes):
            process.kill()
    wait_until(lambda: not alive(processes))
    assert subprocess.run([folder / "run.sh"]).returncode == 0
    assert (read_state(folder).state, [row["reward"] for row in untimed_rows(folder)]) == ("done", [1, 2, 3.2, 4.2])
    assert len((folder / "logs" / "attempt-001.feed.jsonl").read_text().splitlines()) == 3


def test_a_feed_whose_line_lacks_a_group_is_refused_as_it_is_made():
    with pytest.raises(ValueError, match="`step` and `values`"):
        Feed({"reward": "score"}, line=r"step (?P<step>\d+)")
