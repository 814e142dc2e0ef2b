import asyncio
import json
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

import psutil
import pytest

from rlrun.runtime.reward import SPEC_FILE, Grader, Result, Spec
from rlrun.runtime.reward_failures import read_failures, why_stop
from rlrun.runtime.reward_pool import RewardNotLoadedError
from tests.helpers import alive, wait_until, write

PROBLEM = json.dumps(["42", {"level": 3}, "Why?"])


@pytest.fixture
def grader():
    made = []

    def build(source, timeout=60, **settings):
        write("env/code/reward.py", source)
        write(f"env/{SPEC_FILE}", json.dumps(asdict(Spec("code/reward.py", "score", timeout, 3, **settings))))
        made.append(Grader(Path("env").absolute()))
        return made[-1]

    yield build
    for one in made:
        one.close()


@pytest.mark.parametrize(
    ("source", "result"),
    [
        ("def score(response, answer): print('{}'); return response == answer", Result(1, 1)),
        ("def score(response, answer, tolerance=0.5): return tolerance", Result(0.5, 0.5)),
        ("def score(response, answer, extra): return extra['Level']", Result(3, 3)),
        ("def score(response, answer, *, row=None): return row.get('LEVEL')", Result(3, 3)),
        ("async def score(response, answer): return {'score': -1, 'ok': True, 'why': 'x'}", Result(-1, -1, {"ok": 1})),
        ("async def judge(): return 2\nscore = lambda response, answer: judge()", Result(2, 2)),
        (
            "def score(data_source, solution_str, ground_truth, extra_info=None): return int(ground_truth)",
            Result(42, 42),
        ),
        ("def score(prompt, response, answer): return (prompt, response) == ('Why?', answer)", Result(1, 1)),
        ("def score(row, *, completion, question): return row['level'] + len(completion + question)", Result(9, 9)),
        ("def score(response, answer, prompt='Grade', label=None): return len(prompt) + bool(label)", Result(5, 5)),
        ("def score(response): return len(response)", Result(2, 2)),
        ("def score(*arguments): return len(arguments)", Result(2, 2)),
    ],
)
def test_the_forms_of_a_reward(grader, source, result):
    assert grader(source).score("42", PROBLEM) == result
    assert read_failures(Path()).total == 0


@pytest.mark.parametrize("parameters", ["prompt, text, answer", "answer, guess", "prompt, answer", "a, b, c, d", ""])
def test_names_that_contradict_their_places_are_refused(grader, parameters):
    with pytest.raises(RewardNotLoadedError, match="cannot tell what score"):
        grader(f"def score({parameters}): return 1").score("", PROBLEM)


@pytest.mark.parametrize("kind", ["def", "async def"])
def test_each_failure_is_counted_and_spares_the_other_samples(grader, capfd, kind):
    outcomes = {
        "1 / 0": "raised",
        "sys.exit(1)": "raised",
        "os._exit(1)": "raised",
        "re.match('(a+)+b', 'a' * 99)": "timed_out",  # It holds the GIL.
        "float('nan')": "not_a_number",
        "{'score': float('inf')}": "not_a_number",
        "'1'": "not_a_number",
        **dict.fromkeys(map(str, range(20))),
    }
    one = grader(f"import os, re, sys\n{kind} score(response, answer): return eval(response)", 1, failed_reward=-7)
    results = one.score_all(list(outcomes), [PROBLEM] * len(outcomes))
    assert [result.failure and result.failure.kind for result in results] == list(outcomes.values())
    assert [result.score for result in results] == [-7] * 7 + list(range(20))
    assert read_failures(Path()).counts == {"raised": 3, "timed_out": 1, "not_a_number": 3}
    assert "the reward raised ZeroDivisionError at reward.py, line 2" in capfd.readouterr().err


@pytest.mark.parametrize("kind", ["def", "async def"])
@pytest.mark.parametrize("when", ["loading", "scoring"])
def test_a_schedulers_signal_costs_no_sample(grader, kind, when):
    one = grader(f"""
        import os, signal
        def reach(moment):
            if moment == {when!r} and not os.path.exists("signalled"):
                os.makedirs("signalled", exist_ok=True)
                os.kill(os.getpid(), signal.SIGTERM)
        reach("loading")
        {kind} score(response, answer):
            reach("scoring")
            return int(response)
    """)
    assert one.score_all(["1", "2", "3"], [PROBLEM] * 3) == [Result(1, 1), Result(2, 2), Result(3, 3)]
    assert (Path("env/code/signalled").exists(), read_failures(Path()).total) == (True, 0)


def test_a_reward_that_always_terminates_itself_is_a_failure(grader):
    assert grader("import os\ndef score(response, answer): os.kill(os.getpid(), 15)").score("", PROBLEM).failure


def test_async_calls_overlap_beyond_the_number_of_workers(grader):
    one = grader("""
        import asyncio
        everyone = asyncio.Barrier(20)
        async def score(response, answer):
            return await everyone.wait()
    """)

    async def all_at_once():
        return await asyncio.gather(*(one.score_async("", PROBLEM) for _ in range(20)))

    assert sorted(result.score for result in asyncio.run(all_at_once())) == list(range(20))


def test_an_await_that_never_ends_times_out(grader):
    one = grader("import asyncio\nasync def score(response, answer): await asyncio.Event().wait()", timeout=0.1)
    assert one.score("", PROBLEM).failure.kind == "timed_out"


def test_what_a_hung_reward_started_is_ended(grader):
    source = """
        import subprocess
        def score(response, answer):
            child = subprocess.Popen(["sleep", "600"])
            with open("pid", "w") as file:
                file.write(str(child.pid))
            child.wait()
    """
    assert grader(source, timeout=1).score("", PROBLEM).failure.kind == "timed_out"
    pid = int(Path("env/code/pid").read_text())
    wait_until(lambda: not alive(process for process in psutil.process_iter() if process.pid == pid))


def test_the_failures_of_many_processes_add_up_and_hold_no_secret(grader, monkeypatch):
    monkeypatch.setenv("JUDGE", "hunter2hunter2")
    grader(
        "import os\ndef score(response, answer): raise OSError(os.environ['JUDGE'])",
        secrets=["JUDGE"],
        max_failure_rate=1,
    )
    node = "import sys, pathlib, rlrun.runtime.reward as r\n"
    node += "r.Grader(pathlib.Path('env').absolute()).score_all([''] * 50, [sys.argv[1]] * 50)"
    nodes = [subprocess.Popen([sys.executable, "-c", node, PROBLEM], stderr=subprocess.PIPE) for _ in range(3)]
    assert not any(b"hunter2" in process.communicate()[1] for process in nodes)
    assert read_failures(Path()).describe() == (
        "The reward failed on 150 samples (150 raised). For example, it raised OSError at reward.py, line 2: [secret]"
    )


def test_a_reward_that_cannot_be_loaded_is_an_error_and_not_a_score(grader):
    with pytest.raises(RewardNotLoadedError, match=r"ModuleNotFoundError at reward\.py, line 1"):
        grader("import absent").score("", PROBLEM)
    assert "No module named 'absent'" in why_stop(Path())
    assert read_failures(Path()).total == 0
