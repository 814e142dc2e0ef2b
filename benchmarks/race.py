"""Bare `train` against TRL's GRPOTrainer on the same task and recipe: CPU seconds until held-out accuracy is 0.9.

python benchmarks/race.py [SEED]

Each side has one thread, and is charged from its process's start. It needs `make peers`.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from step import BEST

from rlrun.backends.embedded import options
from rlrun.runtime.metrics import read_rows
from rlrun.store.folder import RunFolder

GOAL = 0.9


def run(*command):
    """Return what a command printed, and the CPU seconds of it and of the processes that it waited for."""
    process = subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | {"OMP_NUM_THREADS": "1"}, text=True)
    printed = process.stdout.read()
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"This failed: {' '.join(map(str, command))}")
    return printed, usage.ru_utime + usage.ru_stime


def train(*overrides):
    printed, seconds = run(sys.executable, "-m", "rlrun", "train", "--json", *overrides)
    return Path(json.loads(printed)["runs"][0]["dir"]), seconds


def main(seed=0):
    with tempfile.TemporaryDirectory() as root:
        # `train` does not stop at a score, so a first run finds the step, and a second, which ends there, is timed.
        folder, _ = train(f"run.seed={seed}", f"run.root={root}/whole")
        reached = next((row for row in read_rows(folder) if row.get("eval_reward", 0) >= GOAL), None)
        if reached is None:
            sys.exit(f"rlrun did not reach {GOAL}.")
        _, ours = train(f"run.seed={seed}", f"run.root={root}/timed", f"run.steps={reached['step']}")
        print(f"rlrun  {reached['eval_reward']:.2f} at step {reached['step']}, in {ours:.0f} CPU s", flush=True)

        settings = json.dumps({"bf16": options.uses_bf16(RunFolder(folder).read().run), **BEST})
        printed, theirs = run(sys.executable, Path(__file__).with_name("trl_peer.py"), folder, str(GOAL), settings)
        last = json.loads(printed.splitlines()[-1])
        print(f"TRL    {last['accuracy']:.2f} at step {last['step']}, in {theirs:.0f} CPU s")
        bound = "over " if last["accuracy"] < GOAL else ""
        print(f"rlrun is {bound}{theirs / ours:.0f} times faster")


if __name__ == "__main__":
    main(*sys.argv[1:])
