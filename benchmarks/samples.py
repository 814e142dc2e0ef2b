"""What the sample log costs a step, and how `rlrun samples` fares on a large one.

python benchmarks/samples.py [GIGABYTES]
"""

import os
import random
import subprocess
import sys
import tempfile
import time

from rlrun.embedded.trainer import Trainer
from rlrun.plan.planner import Request, make_plan
from rlrun.runtime.sample_log import SampleLog, path_of
from rlrun.runtime.sample_metrics import Sample
from rlrun.store.folder import RunFolder
from rlrun.store.freeze import freeze

PROMPTS, GROUP, CHARACTERS = 256, 16, 24_000


def frozen(root, *overrides):
    (run,) = make_plan(Request(overrides=(*overrides, f"run.root={root}"))).runs
    freeze(run.job, fresh=False)
    return run.job.directory


def share_of_a_step(root, *overrides, steps):
    """The wall time that the log's writer takes, metrics included, as a share of the steps'."""
    trainer, spent = Trainer(RunFolder(frozen(root, *overrides))), []
    add = trainer.sample_log.add

    def timed_add(*arguments):
        started = time.perf_counter()
        row = add(*arguments)
        spent.append(time.perf_counter() - started)
        return row

    trainer.sample_log.add, started = timed_add, time.perf_counter()
    for step in range(1, steps + 1):
        trainer.train_step(step)
    whole = time.perf_counter() - started
    trainer.grader.close()
    return f"{1000 * sum(spent) / steps:.2f} ms of {1000 * whole / steps:,.0f} ms a step, {sum(spent) / whole:.2%}"


def large_log(root, gigabytes):
    folder, rng = frozen(root, "model=tiny", "run.save_samples=all", "run.seed=1"), random.Random(0)
    text = " ".join(rng.choices(["let", "x", "=", "\\frac{1}{2}", "so\n", "wait"], k=CHARACTERS))[:CHARACTERS]
    groups = [
        [Sample(f"Problem {at}", text, rng.random(), 6000, "stop") for _ in range(GROUP)] for at in range(PROMPTS)
    ]
    step, size = 0, 0
    while size < gigabytes * 1e9:
        step += 1
        SampleLog(folder).add(step, "train", groups)
        size += path_of(folder, "train", step).stat().st_size
    print(f"{size / 1e9:.1f} GB in {step} steps of {PROMPTS * GROUP:,} samples")
    return folder


def measure(folder, *flags):
    # Through a fresh interpreter, or the peak would start from this process's own.
    script = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True); "
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    command, started = [sys.executable, "-m", "rlrun", "samples", os.fspath(folder), *flags], time.monotonic()
    peak = int(subprocess.run([sys.executable, "-c", script, *command], capture_output=True, check=True).stdout)
    return f"{time.monotonic() - started:.1f} s, {peak / 1024:.0f} MiB"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as root:
        print("train:", share_of_a_step(root, steps=6))
        print("train model=tiny:", share_of_a_step(root, "model=tiny", steps=100))
        folder = large_log(root, float(sys.argv[1]) if sys.argv[1:] else 10)
        for flags in ("--step 5", "--step 5 --json", "--step 5 --worst 10", "--worst 10", f"--html {root}/page.html"):
            print(f"samples {flags.split(' /')[0]}:", measure(folder, *flags.split()), flush=True)
