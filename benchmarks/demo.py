"""Bare `train` on several seeds, one at a time: held-out accuracy, remarks at any step, wall time and peak memory.

python benchmarks/demo.py [SEED ...]
"""

import contextlib
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from rlrun import health
from rlrun.store.folder import RunFolder


def measure(seed, root):
    """Train one seed. Memory is the resident size of `train`, its supervisor and the trainer, sampled at 20 Hz."""
    command = [sys.executable, "-m", "rlrun", "train", "--json", f"run.seed={seed}", f"run.root={root}"]
    started, peak = time.monotonic(), 0
    process = psutil.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
    while process.poll() is None:
        with contextlib.suppress(psutil.Error):
            peak = max(peak, sum(one.memory_info().rss for one in [process, *process.children(recursive=True)]))
        time.sleep(0.05)
    seconds, report = time.monotonic() - started, json.load(process.stdout)
    if process.returncode:
        sys.exit(f"`train run.seed={seed}` ended with status {process.returncode}; run it to see why.")
    folder = RunFolder(Path(report["runs"][0]["dir"]))
    run, rows = folder.read().run, folder.rows()
    remarks = sum(len(health.remarks(run, rows[:end], folder.path, "")) for end in range(1, len(rows) + 1))
    scores = {"before": rows[0]["eval_reward"], "after": rows[-1]["eval_reward"]}
    return {**scores, "remarks": remarks, "seconds": seconds, "gib": peak / 2**30}


if __name__ == "__main__":
    for seed in sys.argv[1:] or range(5):
        with tempfile.TemporaryDirectory() as root:
            print(f"seed {seed}:", {name: round(value, 2) for name, value in measure(seed, root).items()}, flush=True)
