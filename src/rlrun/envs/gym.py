"""`reasoning-gym:TASK[:ROWS]`. Its problems are generated once into files, which planning then reads as any other."""

from __future__ import annotations

import json
import os
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rlrun.envs.layout import Split
from rlrun.envs.rewards.gym_task import RUN_THE_RESPONSE, packed
from rlrun.findings import RlrunError, did_you_mean, error
from rlrun.runtime.files import cache_folder, write_atomically

TRAIN_ROWS, EVAL_ROWS = 2000, 200
INSTRUCTION = "Give your final answer between <answer> and </answer>."
_SEEDS: dict[Split, int] = {"train": 1, "eval": 10**9}
"""An item's seed is its set's plus its index, so sets with neighbouring seeds would share nearly all."""


def cached_file(name: str, split: Split, key: str) -> Path:
    task, rows = _parsed(name, split, key)
    return cache_folder() / "data" / f"reasoning-gym-{task}-{split}-{rows}.jsonl"


def generate(name: str, split: Split, key: str) -> None:
    # Some tasks iterate over sets, and so give the same items only under the same hash seed.
    task, rows = _parsed(name, split, key)
    command = [sys.executable, "-P", "-m", __name__, task, split, str(rows), str(cached_file(name, split, key))]
    done = subprocess.run(command, env=os.environ | {"PYTHONHASHSEED": "0"}, capture_output=True, text=True)
    if done.returncode:
        why = done.stderr.strip().rpartition("\n")[2]
        raise RlrunError(error("bad-data", f"{key} is {name}, which could not be generated: {why}", key))


def _parsed(name: str, split: Split, key: str) -> tuple[str, int]:
    match = re.fullmatch(r"reasoning-gym:(\w+)(?::([1-9][0-9]{0,7}))?", name, re.ASCII)
    if not match:
        message = f"{key} is {name}. Write reasoning-gym:TASK or reasoning-gym:TASK:ROWS, as in reasoning-gym:gcd:5000."
        raise RlrunError(error("bad-value", message, key))
    if match[1] in RUN_THE_RESPONSE:
        message = (
            f"{key} is {name}, whose scorer runs the model's text as Python, with your rights. Choose another task."
        )
        raise RlrunError(error("unsafe-scorer", message, key))
    return match[1], int(match[2] or (TRAIN_ROWS if split == "train" else EVAL_ROWS))


def _entries(task: str, split: Split, rows: int) -> dict[str, dict[str, Any]]:
    """Generate by question, since a task with few of them repeats itself."""
    import reasoning_gym

    return {entry["question"]: entry for entry in reasoning_gym.create_dataset(task, size=rows, seed=_SEEDS[split])}


def _lines(task: str, split: Split, rows: int) -> Iterator[bytes]:
    import reasoning_gym

    tasks = reasoning_gym.factory.DATASETS.keys() - {"composite", *RUN_THE_RESPONSE}
    if task not in tasks:
        sys.exit(f"it has no such task.{did_you_mean(task, tasks) or ' It has ' + ', '.join(sorted(tasks)) + '.'}")
    held_out = _entries(task, "eval", EVAL_ROWS) if split == "train" else {}
    for question, entry in _entries(task, split, rows).items():
        if question not in held_out:
            row = {"prompt": f"{question.rstrip()}\n\n{INSTRUCTION}", "answer": entry["answer"], "task": task}
            yield json.dumps(row | {"entry": json.dumps(packed(entry), default=str)}).encode() + b"\n"


if __name__ == "__main__":
    _, own_task, own_split, size, target = sys.argv
    Path(target).parent.mkdir(parents=True, exist_ok=True)
    write_atomically(Path(target), _lines(own_task, "train" if own_split == "train" else "eval", int(size)))
