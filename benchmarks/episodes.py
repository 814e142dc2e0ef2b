"""Time and memory of many four-turn episodes at once, with a scripted model and a tool that waits a second.

python benchmarks/episodes.py [EPISODES]
"""

import asyncio
import contextlib
import sys
import tempfile
import time
from pathlib import Path

import psutil

from rlrun.runtime import environment, tool_calls
from rlrun.runtime.chat import Chat, Tokenizer
from rlrun.runtime.episode import Episode, Limits, Turn
from rlrun.runtime.episode_pool import Agent, Pool

TURNS = 4
TOOLS = """
import asyncio, time

def plain(text: str) -> str:
    time.sleep(1)
    return text

async def awaited(text: str) -> str:
    await asyncio.sleep(1)
    return text
"""


def characters():
    def render(messages, tools):
        return "".join(f"{one['role']}: {one['content']}\n" for one in messages)

    tokenizer = Tokenizer(render, lambda text: list(text.encode()), lambda tokens, _: bytes(tokens).decode())
    return Chat(tokenizer, tool_calls.bare_json)


async def play_all(pool, tool, count):
    chat, call = characters(), list(f'{{"name": "{tool}", "parameters": {{"text": "pong"}}}}'.encode())

    async def generate(*_):
        return Turn(call)

    episodes = [Episode([{"role": "user", "content": "ping"}], chat, Limits(TURNS, 100, 4000)) for _ in range(count)]
    await asyncio.gather(*(episode.play(generate, pool, {}) for episode in episodes))
    assert all(sum(one["content"] == "pong" for one in episode.messages) == TURNS for episode in episodes)


def main(count):
    environment.allow_open_files()  # As on a run's nodes.
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "tools.py").write_text(TOOLS)
        for tool in ("plain", "awaited"):
            agent, seconds = Agent("tools.py", tools=[("tools.py", tool)]), []
            with contextlib.closing(Pool(sys.executable, Path(folder), agent, 300, 10_000)) as pool:
                for _ in range(2):
                    started = time.perf_counter()
                    asyncio.run(play_all(pool, tool, count))
                    seconds.append(time.perf_counter() - started)
                # Workers stay until the pool is closed. PSS counts a page that they share once.
                processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
                gib = sum(one.memory_full_info().pss for one in processes) / 2**30
            print(
                f"{tool:8} {count:,} episodes: {seconds[0]:.1f} s, and {seconds[1]:.1f} s the next time; {gib:.2f} GiB"
            )


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 1024)
