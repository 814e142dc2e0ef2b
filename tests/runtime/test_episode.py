"""The episode loop and an env's processes, with a scripted model whose tokens are characters."""

import asyncio
import contextlib
import itertools
import os
import random
import signal
import sys
from pathlib import Path

import psutil
import pytest

from rlrun.runtime.chat import Chat, Tokenizer
from rlrun.runtime.episode import Episode, Limits, Turn
from rlrun.runtime.episode_pool import Agent, Pool
from rlrun.runtime.reward_pool import RewardNotLoadedError
from rlrun.runtime.tool_calls import bare_json
from tests.helpers import alive, wait_until, write

END = ord("$")
CHAT = Chat(
    Tokenizer(
        render=lambda messages, tools: "".join(f"{one['role'][0]}:{one['content']}$" for one in messages) + "a:",
        encode=lambda text: list(text.encode()),
        decode=lambda tokens, skips: bytes(one for one in tokens if not (skips and one == END)).decode(
            errors="replace"
        ),
        special={"$": END},
        eos=END,
    ),
    bare_json,
)
ROOMY = Limits(4, 200, 1000)
GAME = """
    import asyncio, os, random, signal, subprocess, time

    class Game:
        def reset(self, Name):
            self.name = Name
            random.seed(Name)
            return "go"

        def step(self, reply):
            if reply == "child":
                return str(subprocess.Popen(["sleep", "600"]).pid), 0, False
            if reply == "deaf":
                signal.signal(signal.SIGALRM, signal.SIG_IGN)
            acts = {"raise": lambda: 1 / 0, "exit": lambda: os._exit(3), "nap": lambda: time.sleep(0.4)}
            acts |= dict.fromkeys(("hang", "deaf"), lambda: time.sleep(600))
            acts.get(reply, list)()
            odd = {"pair": ("a", 1), "nan": ("a", float("nan"), False), "dice": (random.random(), 0, False)}
            odd |= {"pid": (os.getpid(), 0, False), "half": ("\\ud83d", 0, False)}
            return odd.get(reply, (reply[::-1], {"score": 1, "letters": len(reply)}, reply == "bye"))

        def close(self):
            print(self.name, file=open("closed", "a"), flush=True)

    class Later(Game):
        async def step(self, reply):
            await asyncio.sleep(600 * (reply == "hang"))
            return super().step(reply)
"""


@pytest.fixture
def pool_of():
    with contextlib.ExitStack() as pools:

        def make(interaction="Game", timeout=30.0, source=GAME, tools=()):
            write("game.py", source)
            agent = Agent("game.py", interaction=interaction, tools=[("game.py", name) for name in tools])
            return pools.enter_context(contextlib.closing(Pool(sys.executable, Path.cwd(), agent, timeout, 10_000)))

        yield make


async def play(pool, *replies, limits=ROOMY, name="x"):
    episode, left = Episode([{"role": "user", "content": "hi"}], CHAT, limits), iter(replies)

    async def generate(tokens, limit):
        turn = list(f"{next(left, 'bye')}$".encode())[:limit]
        return Turn(turn, [-1.0] * len(turn))

    await episode.play(generate, pool, {"name": name, "unused": 1})
    return episode


def together(*episodes):
    async def gathered():
        return await asyncio.gather(*episodes)

    return asyncio.run(gathered())


def said(episode):
    return [one["content"] for one in episode.messages[1:] if one["role"] != "assistant"]


@pytest.mark.parametrize("kind", ["Game", "Later"])
def test_an_episode_is_one_sequence_whose_mask_covers_the_models_turns(pool_of, kind):
    (episode,) = together(play(pool_of(kind), "ab", "bye"))
    assert bytes(episode.prompt) == b"u:hi\n\ngo$a:"
    assert bytes(episode.response) == b"ab$u:ba$a:bye$"
    assert "".join(map(str, episode.mask)) == "11100000001111"
    assert episode.log_probs == [-flag for flag in episode.mask]
    assert (episode.outcome, episode.finish) == ({"score": 2, "extras": {"letters": 5}}, "stop")
    assert Path("closed").read_text() == "x\n"


def test_whatever_the_model_writes_is_kept_and_no_limit_is_passed(pool_of, samples):
    pool, rng, finishes = pool_of(), random.Random(0), set()
    for _ in range(samples(150, 2000)):
        limits, asked = Limits(rng.randint(1, 4), rng.randint(1, 8), rng.randint(12, 60)), []

        async def generate(tokens, limit, asked=asked):
            # Bytes that are no text would not survive being encoded again.
            asked.append((tokens, [*rng.choices([0xFF, 0xC3, 65, 66], k=rng.randint(0, 6)), END][:limit]))
            return Turn(asked[-1][1])

        episode = Episode([{"role": "user", "content": "hi"}], CHAT, limits)
        asyncio.run(episode.play(generate, pool, {"name": "x"}))
        whole, turns = episode.prompt + episode.response, [turn for _, turn in asked]
        assert all(whole[: len(seen) + len(turn)] == seen + turn for seen, turn in asked)
        assert [token for token, flag in zip(episode.response, episode.mask, strict=True) if flag] == list(
            itertools.chain(*turns)
        )
        assert (len(whole) <= limits.total_tokens, len(turns) <= limits.turns, episode.mask[-1]) == (True, True, 1)
        assert episode.outcome["score"] == sum(turn[-1] == END for turn in turns)
        assert (episode.finish == "turns") == (episode.outcome["score"] == limits.turns)
        finishes.add(episode.finish)
    assert finishes == {"turns", "length"}


def test_each_failure_costs_its_own_episode_and_its_env_is_closed_where_it_can_be(pool_of):
    pool, faults = pool_of(timeout=3.0), ["raise", "hang", "exit", "pair", "nan"]
    episodes = together(*(play(pool, "ab", reply, name=reply) for reply in [*faults, "half", *"cd"]))
    failures = [(one.outcome.get("failure"), one.outcome.get("message", "")) for one in episodes]
    assert [kind for kind, _ in failures] == ["raised", "timed_out", "died", *["not_a_number"] * 2, *[None] * 3]
    assert failures[0][1] == "raised ZeroDivisionError at game.py, line 14: division by zero"
    assert failures[1][1] == "took over env.episode_timeout=3 seconds at game.py, line 15"
    assert [(one.finish, len(one.turns)) for one in episodes[:5]] == [("error", 2)] * 5
    assert sorted(Path("closed").read_text().split()) == ["c", "d", "half", "hang", "nan", "pair", "raise"]


@pytest.mark.heavy
@pytest.mark.parametrize(("kind", "replies"), [("Game", ["deaf"]), ("Later", ["hang"]), ("Game", ["nap"] * 4)])
def test_the_deadline_holds_for_any_hang_and_for_all_turns_together(pool_of, kind, replies):
    (episode,) = together(play(pool_of(kind, timeout=1.0), *replies))
    assert episode.outcome["failure"] == "timed_out"


def test_an_env_that_fails_to_start_still_gives_the_trainer_a_turn(pool_of):
    (episode,) = together(play(pool_of(source=GAME.replace('return "go"', "1 / 0")), "ab"))
    assert (bytes(episode.prompt), bytes(episode.response), episode.finish) == (b"u:hi$a:", b"ab$", "error")


def test_episodes_share_no_random_state_and_stay_in_their_process(pool_of):
    pool = pool_of()
    episodes = together(*(play(pool, "dice", "dice", "pid", "pid", name=name) for name in "abcd"))
    for name, (*drawn, first, last) in zip("abcd", map(said, episodes), strict=True):
        rng = random.Random(name)
        assert (first, drawn) == (last, [str(rng.random()), str(rng.random())])


@pytest.mark.parametrize(
    "maker", ["random.Random(0)", "numpy.random.default_rng()", "numpy.random.RandomState(1)", "numpy.random"]
)
def test_workers_draw_different_numbers_from_a_generator_that_the_import_made(pool_of, maker):
    source = f"""
        import random, numpy.random

        class Game:
            rng = {maker}

            def step(self, reply):
                return self.rng.random(), 0, True
    """
    pool = pool_of(source=source)
    assert len({said(episode)[0] for episode in together(*(play(pool) for _ in range(6)))}) == 6


def test_a_fork_that_fails_costs_one_episode(pool_of):
    failing = """
    fork, forks = os.fork, []
    os.fork = lambda: forks.append(1) or (fork() if len(forks) != 3 else os.stat("no process"))
    """
    pool = pool_of(source=GAME + failing)
    assert sorted(one.finish for one in together(*(play(pool, "nap") for _ in range(5)))) == ["error", *["stop"] * 4]


def test_neither_a_secret_nor_the_info_of_a_reset_reaches_the_model(pool_of, monkeypatch):
    monkeypatch.setenv("SEARCH_API_KEY", "k3y-8f7a6b5c4d3e")
    (episode,) = together(play(pool_of(), "k3y-8f7a6b5c4d3e"[::-1]))
    assert (b"8f7a6b5c4d3e" in bytes(episode.response), len(episode.turns)) == (False, 2)
    (episode,) = together(play(pool_of(source=GAME.replace('return "go"', 'return "go", {"solution": 1}'))))
    assert (bytes(episode.prompt), episode.outcome["message"]) == (b"u:hi$a:", "returned a tuple from reset, not text")


@pytest.mark.parametrize("last", ["exit", "bye"])
def test_nothing_outlasts_the_pool(pool_of, last):
    before = set(psutil.Process().children(recursive=True))
    pool = pool_of()
    (episode,) = together(play(pool, "child", last))
    started = set(psutil.Process().children(recursive=True)) - before
    with contextlib.suppress(psutil.NoSuchProcess):
        started.add(psutil.Process(int(said(episode)[0])))
    pool.close()
    assert wait_until(lambda: not alive(started))


def test_an_engines_error_closes_the_env(pool_of):
    async def generate(*_):
        raise ConnectionError

    with pytest.raises(ConnectionError):
        asyncio.run(Episode([{"role": "user", "content": ""}], CHAT, ROOMY).play(generate, pool_of(), {"name": "x"}))
    assert wait_until(lambda: os.path.exists("closed") and Path("closed").read_text()) == "x\n"


def test_a_preemptions_signal_fails_no_episode_and_killed_processes_are_replaced(pool_of):
    pool = pool_of()
    worker = psutil.Process(int(said(together(play(pool, "pid"))[0])[0]))
    both = [worker, worker.parent()]
    for one in both:
        one.send_signal(signal.SIGTERM)
    assert said(together(play(pool, "pid"))[0])[0] == str(worker.pid)
    for one in both:
        one.kill()
    wait_until(lambda: not alive(both))
    assert together(play(pool))[0].finish == "stop"


TOOLS = '''
    def add(a: int, b: int) -> int:
        """Add."""
        return a + b

    class Box:
        def reset(self, **row):
            self.items = [row["name"]]

        async def put(self, item: str) -> list:
            """Put an item in."""
            if item in self.items:
                raise ValueError("It is there.")
            self.items.append(item)
            return self.items

        def get_reward(self):
            return len(self.items)

        def _hidden(self):
            pass
'''


def test_tools_are_called_and_a_broken_call_is_answered_and_counted(pool_of):
    pool = pool_of("", source=TOOLS, tools=["add", "Box"])
    calls = ['"add", "parameters": {"a": 1, "b": 2}}', '"add", "parameters": {"a": "1", "b": 2}}', '"_hidden"}']
    put = '{"name": "put", "parameters": {"item": "y"}}'
    (episode,) = together(play(pool, "; ".join('{"name": ' + one for one in calls), f'{put}; {put}; {{"name"', "Done."))
    assert [one["function"]["name"] for one in pool.tools] == ["add", "put"]
    assert said(episode) == [
        "3",
        'Error: a does not fit {"type": "integer"}',
        "Error: there is no tool _hidden. The tools are add, put",
        '["x", "y"]',
        "Error: ValueError: It is there.",
        "Error: the call is not valid JSON: Expecting ':' delimiter: line 1 column 8 (char 7)",
    ]
    counts = {name: episode.transcript[name] for name in ("turns", "calls", "failed_calls", "finish")}
    assert (episode.outcome["score"], counts) == (2, {"turns": 3, "calls": 6, "failed_calls": 4, "finish": "stop"})


@pytest.mark.parametrize(
    ("source", "complaint"),
    [
        ("def add(a, b): pass", "type hints, and add has `a`"),
        ("import nowhere", "No module"),
        ("class add: pass", "no public"),
    ],
)
def test_a_tool_that_cannot_be_described_or_loaded_is_named(pool_of, source, complaint):
    with pytest.raises(RewardNotLoadedError, match=complaint):
        together(play(pool_of("", source=source, tools=["add"])))
