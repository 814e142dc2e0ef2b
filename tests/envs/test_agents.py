"""Envs with an interaction or tools, from the config to the plan, `rlrun try` and `rlrun samples`."""

import csv
import io
import json
import os
import pty
import random
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from rlrun.backends.base import Backend
from rlrun.envs.agents.calculator import calculate
from rlrun.store.freeze import freeze
from tests.helpers import TINY, findings, fixed, job, the_error, write
from tests.rigs.chat_model import save_tokenizer

GAME = """
    class Game:
        def reset(self, seed):
            self.left = int(seed) % 3 + 1
            return f"Count to {self.left}"

        def step(self, reply):
            self.left -= 1
            return f"\\x1b[31m{10 // int(reply)}", 0.5, not self.left
"""
TOOLS = '''
    def double(number: int) -> int:
        """Double a number."""
        return 2 * number

    def score(response, answer):
        return answer in response

    class Box:
        def shake(self) -> str:
            return "rattle"

        def get_reward(self):
            return 0.25
'''
TOOL_TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}"
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}</s>{% endfor %}"
    "<s>assistant\n"
)
PLAYED = ("model=tiny", "env.interaction=game.py:Game")
CALLED = ("model=hf", "model.path=./model", "env.train_data=sums.csv", "env.tools=[tools.py:double]")
GRADED = (*CALLED, "env.reward=tools.py:score")
FRAMEWORKS = ("verl", "skyrl", "slime", "megatron")


@pytest.fixture(autouse=True)
def files():
    write("game.py", GAME)
    write("tools.py", TOOLS)
    write("sums.csv", "question,answer\n" + "".join(f"Twice {number}?,{2 * number}\n" for number in range(21, 61)))
    save_tokenizer(Path("model"), TOOL_TEMPLATE)


def on(backend, *overrides):
    return ("model=qwen3_4b", "hardware=1x8h100", f"backend={backend}", "env.interaction=game.py:Game", *overrides)


def test_an_interaction_needs_no_data_reward_or_turns():
    run = job(*PLAYED).run
    assert (run.env.name, run.env.train_data, run.env.reward, run.rollout.max_turns) == ("custom", "seeds", None, 8)
    assert job(*PLAYED, "rollout.max_turns=1").run.rollout.max_turns == 1
    assert job("model=tiny", "env=copy", "env.interaction=game.py:Game").run.env.reward is None


def test_the_id_follows_the_envs_code_and_limits_but_not_its_path_or_its_deadline():
    first = job(*PLAYED).id
    shutil.copytree(".", "moved")
    assert (
        job("model=tiny", "env.interaction=moved/game.py:Game", "env.episode_timeout=9", "env.max_episodes=2").id
        == first
    )
    others = {
        job(*PLAYED, one).id for one in ("rollout.max_turns=2", "env.include=[tools.py]", "env.interaction=guess")
    }
    write("game.py", GAME + "    # Changed.")
    assert len({first, job(*PLAYED).id, *others}) == 5


@pytest.mark.parametrize("rows", ["seed\n" + "\n".join(map(str, range(40))), "prompt\n" + "Play.\n" * 40])
def test_rows_need_no_prompt_and_rows_with_one_prompt_are_still_split(rows):
    write("rows.csv", rows)
    data = job(*PLAYED, "env.train_data=rows.csv").facts.env.data
    assert (data.train_rows, data.eval_rows) == (36, 4)


def test_each_set_of_a_mix_has_its_own_env():
    sets = "{play:{data:seeds,interaction:game.py:Game},call:{data:sums.csv,tools:[tools.py:double]},plain:sums.csv}"
    planned = job(*CALLED[:2], f"env.train_data={sets}", "env.reward=tools.py:score")
    freeze(planned, fresh=False)
    rows = map(json.loads, (planned.directory / "env/train.jsonl").read_text().splitlines())
    tags = {tuple(json.loads(row["problem"])[3].values()) for row in rows}
    assert tags == {("call", 0, 0), ("plain", 0), ("play", None, 1)}


@pytest.mark.parametrize(
    ("overrides", "code", "words"),
    [
        (("model=tiny", "env.interaction=game.py"), "bad-value", "FILE.py:CLASS"),
        (("model=tiny", "env.interaction=gues"), "bad-value", "Did you mean guess?"),
        (("model=tiny", "env.interaction=game.py:Gam"), "bad-env", "Did you mean Game?"),
        ((*PLAYED, "env.reward=exact_match", "env.train_data=sums.csv"), "conflict", "gives its own rewards"),
        ((*PLAYED, "env.tools=[tools.py:double]"), "conflict", "would never be called"),
        (CALLED, "missing-value", "Nothing grades an episode"),
        (("model=tiny", "env=calculator"), "no-tool-template", "ignores tools"),
        (on("verl", "backend.version=0.4.1"), "unsupported", "older than verl 0.9"),
        (on("skyrl", "backend.version=0.3.1"), "unsupported", "older than"),
        (on("skyrl", "native.skyrl.generator.batched=true"), "unsupported", "generator.batched"),
        (on("slime", "rollout.partial=true"), "unsupported", "without its env's state"),
        (on("slime", "native.slime.custom-generate-function-path=a.b"), "native-key-taken", "env.interaction"),
    ],
)
def test_what_cannot_work_is_refused(overrides, code, words):
    assert [one.code for one in findings(*overrides, level="error") if words in one.message] == [code]


def test_a_backend_has_no_episodes_unless_it_says_so():
    assert Backend.why_not_episodes(None, job(*PLAYED).run)


@pytest.mark.parametrize("backend", FRAMEWORKS)
def test_a_framework_makes_room_for_the_whole_episode(backend):
    limits = ("rollout.max_prompt_tokens=100", "rollout.max_response_tokens=50", "rollout.max_turns=6")
    planned = job(*on(backend, *limits, "algorithm.overlong_fraction=0.2"))
    plain = on(backend, limits[0], "rollout.max_response_tokens=300")[:3]
    plain = job(
        *plain, "env.train_data=sums.csv", "env.reward=exact_match", limits[0], "rollout.max_response_tokens=300"
    )

    def lengths(one):
        return [argument.words for argument in one.command.arguments if any("_tokens" in key for key in argument.keys)]

    assert lengths(planned) == lengths(plain) != []
    assert "RLRUN_SKYRL_OVERLONG_TOKENS" not in planned.command.variables  # The loop applies it, by the longest turn.


def test_a_higher_total_never_lowers_the_prompt_limit_and_the_two_limits_make_it_up(samples):
    run, rng = job(*PLAYED).run, random.Random(0)
    for _ in range(samples(200, 2000)):
        given = {
            f"rollout.max_{part}_tokens": rng.choice([None, rng.randint(1, 300)]) for part in ("prompt", "response")
        }
        totals = sorted(rng.sample(range(2, 3000), 8))
        seen = [
            run.with_values(given | {"rollout.max_total_tokens": one}).with_episodes_merged().rollout for one in totals
        ]
        assert [one.max_prompt_tokens + one.max_response_tokens for one in seen] == totals
        assert [one.max_prompt_tokens for one in seen] == sorted(one.max_prompt_tokens for one in seen)


def test_verl_has_no_more_workers_than_episodes_at_once():
    assert "actor_rollout_ref.rollout.agent.num_workers=3" in job(*on("verl", "env.max_episodes=3")).command.args


def test_diff_sees_episodes_as_supported_and_names_the_code_that_changed(rlrun):
    shown = rlrun("diff", *on("slime"), "--", *on("megatron", "env.interaction=guess")).out
    assert ("contents of env.interaction" in shown, "not supported" in shown) == (True, False)


@pytest.mark.parametrize("order", [1, -1])
def test_tools_of_several_files_and_packages_load_in_any_order(rlrun, order):
    write("kit/base.py", "ONE = 1")
    write("kit/more.py", "from .base import ONE\ndef one() -> int:\n    return ONE")
    tools = ",".join(["tools.py:double", "kit/more.py:one"][::order])
    call = '--response=<tool_call>{"name": "one"}</tool_call>'
    tried = rlrun("try", *GRADED, f"env.tools=[{tools}]", "env.include=kit", call, "--json").json
    assert tried["trials"][0]["messages"][-1]["content"] == "1"


def test_try_calls_tools_without_the_tokenizer_and_warns_of_the_limits(rlrun):
    call = '--response=<tool_call>{"name": "double", "arguments": {"number": 4}}</tool_call>'
    tried = rlrun("try", *GRADED, "model.path=./absent", call, "--json").json
    assert tried["trials"][0]["messages"][-1]["content"] == "8"
    for key, limit in (("rollout.max_response_tokens", 40), ("rollout.max_total_tokens", 330)):
        tried = rlrun("try", *GRADED, f"{key}={limit}", call, "--response=" + "x" * 39, "--json").json
        assert [one["keys"] for one in tried["findings"] if one["code"] == "episode-too-long"] == [[key]]


def test_a_limit_of_code_that_the_env_lacks_has_no_effect():
    assert [one.keys for one in findings(*TINY, "env.episode_timeout=9", code="no-effect")] == [
        ("env.episode_timeout",)
    ]
    assert [one.keys for one in findings(*PLAYED, "env.reward_timeout=9", code="no-effect")] == [
        ("env.reward_timeout",)
    ]


def test_a_fix_of_the_length_is_the_episodes():
    finding = fixed("longer-than-context", *on("verl", "rollout.max_response_tokens=30000"))
    assert [one.partition("=")[0] for one in finding.fix] == ["rollout.max_prompt_tokens", "rollout.max_total_tokens"]


def test_try_plays_the_replies_and_shows_the_envs_text_safely(rlrun):
    (trial,) = rlrun("try", *PLAYED, "--json", "--response=5", "--response=2", "--response=1").json["trials"]
    assert [one["content"] for one in trial["messages"]] == ["Count to 2", "5", "\x1b[31m2", "2", "\x1b[31m5"]
    assert (trial["score"], trial["response"], trial["finish"]) == (1, "2", "stop")
    shown = rlrun("try", *PLAYED, "--response=5").out
    assert ("unfinished after 1 turn" in shown, "\x1b" in shown) == (True, False)
    failed = rlrun("try", *PLAYED, "--json", "--response=0").json
    assert "ZeroDivisionError at game.py, line 8" in failed["trials"][0]["failure"]
    assert [one["code"] for one in failed["findings"]] == ["env-fails"]


def test_try_calls_tools_and_grades_the_last_reply_or_asks_the_class(rlrun):
    replies = (
        '--response=<tool_call>{"name": "double", "arguments": {"number": 21}}</tool_call>',
        "--response=It is 42",
    )
    tried = rlrun("try", *GRADED, "--json", *replies).json
    (trial,) = tried["trials"]
    assert (trial["messages"][2], trial["score"]) == ({"role": "tool", "name": "double", "content": "42"}, 1)
    assert "Double a number." in tried["prompt"]
    boxed = rlrun("try", *GRADED, "env.tools=[tools.py:Box]", "--json", replies[1]).json
    assert (boxed["trials"][0]["score"], [one["code"] for one in boxed["findings"]]) == (0.25, ["no-effect"])


@pytest.mark.heavy
def test_try_is_played_by_hand_on_a_terminal():
    ours, theirs = pty.openpty()
    os.write(ours, b"4\n1\n")
    command = [sys.executable, "-m", "rlrun", "try", "model=tiny", "env=guess"]
    shown = subprocess.run(command, stdin=theirs, capture_output=True, text=True, timeout=120).stdout
    assert shown.index("lower") < shown.index("The episode, of 2 turns")


def test_a_launch_is_refused_if_the_env_cannot_start(train):
    write("game.py", GAME.replace("(self, seed)", "(self, level)"))
    result = train(*PLAYED)
    assert (result.status, "missing 1 required positional argument: 'level'" in result.out + result.err) == (2, True)
    assert not Path("outputs").exists()


@pytest.mark.heavy
def test_samples_shows_transcripts_and_the_run_is_repeated_without_its_source(train, rlrun):
    write("game.py", GAME.replace("10 // int(reply)", "'needle'"))
    (run,) = train(*PLAYED, "rollout.max_response_tokens=16", "run.steps=1", "--json").json["runs"]
    found = rlrun("samples", run["id"], "--grep", "NEEDLE", "--json").json["samples"]
    assert len(found) > 5
    assert all(
        one["score"] == sum("needle" in m["content"] for m in one["messages"] if m["role"] == "user") / 2
        for one in found
    )
    assert all(one["turns"] == sum(m["role"] == "assistant" for m in one["messages"]) for one in found)
    shown = rlrun("samples", run["id"], "--grep", "needle").out
    assert ("needle" in shown, "\x1b" in shown) == (True, False)
    table = list(
        csv.DictReader(io.StringIO(rlrun("samples", run["id"], "--grep", "needle", "--csv").out.lstrip("\ufeff")))
    )
    assert [json.loads(row["messages"]) for row in table] == [one["messages"] for one in found]
    os.remove("game.py")
    assert job(from_run=run["dir"]).id == run["id"]


def test_the_calculator_is_exact_and_runs_no_code():
    assert [calculate(one) for one in ("999999 * 999999 - 1", " -(1 + 2) / 4", "0.1 + 0.2")] == [
        "999998000000",
        "-0.75",
        "0.3",
    ]
    for text in ("9 ** 9 ** 9", "open('x', 'w')", "'a' * 3"):
        with pytest.raises(ValueError, match="only numbers"):
            calculate(text)


def test_one_turn_without_an_env_is_still_refused_more():
    assert the_error(*TINY, "rollout.max_turns=2").code == "unsupported"
