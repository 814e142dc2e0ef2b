"""`status` and `report` on 1,000 and 10,000 run folders: CPU seconds, start-up included, and peak memory.

python benchmarks/many_runs.py [STEPS]
"""

import json
import os
import random
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from rlrun.plan.planner import Request, make_plan
from rlrun.runtime.metrics import METRICS_FILE
from rlrun.runtime.state import State, write_state
from rlrun.store.freeze import freeze

SIZES = (1_000, 10_000)
METRICS = ("reward", "eval_reward", "kl", "entropy", "clip_fraction", "response_tokens", "loss", "grad_norm", "lr")
COMMANDS = ("status", "report", "report --json", "report --csv", "report --html page.html")


def plant(root, runs, steps):
    """Freeze a real sweep over three axes and five seeds as finished, with random metrics."""
    rates = ",".join(f"{number}e-6" for number in range(1, runs // 100 + 1))
    axes = ["algorithm.group_size=4,8,16,32", "algorithm.kl_beta=0,0.001,0.01,0.1,1", "run.seed=range(5)"]
    overrides = ["model=tiny", "env=copy", f"optim.lr={rates}", *axes, f"run.steps={steps}", f"run.root={root}"]
    plan, draw = make_plan(Request(overrides=overrides, multirun=True)), random.Random(0)
    assert len(plan.runs) == runs
    for run in plan.runs:
        freeze(run.job, fresh=False)
        rows = ({"step": step} | {metric: draw.random() for metric in METRICS} for step in range(1, steps + 1))
        (run.job.directory / METRICS_FILE).write_text("".join(json.dumps(row) + "\n" for row in rows))
        write_state(run.job.directory, State("done", 1))


def measure(command, root):
    arguments = [sys.executable, "-m", "rlrun", *command.split(), "--root", root]
    process = subprocess.Popen(arguments, cwd=root, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"`rlrun {command}` failed.")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 2**10


def main(steps):
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1) as builder:
        roots = [Path(folder, str(size)) for size in SIZES]
        # In another process, since a child's peak memory starts from its parent's.
        list(builder.map(plant, roots, SIZES, [steps] * len(SIZES)))
        print(f"{steps} steps a run{'':12}{SIZES[0]:>9,}{SIZES[1]:>9,}  ratio   memory")
        for command in COMMANDS:
            (few, _), (many, mib) = (measure(command, root) for root in roots)
            print(f"{command:26}{few:7.1f} s{many:7.1f} s{many / few:7.1f}{mib:5.0f} MiB", flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 24)
