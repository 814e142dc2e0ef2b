"""Planning and submitting, beside Hydra: CPU seconds and peak memory of whole processes, in alternation.

python benchmarks/planning.py [headline] [sweep] [submit]

`submit` starts a SLURM of its own, so it needs root, SLURM's packages and `make peers`.
"""

import contextlib
import itertools
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
TRAIN = (sys.executable, Path(sys.executable).with_name("train"))
PEER = (sys.executable, Path(__file__).resolve().with_name("hydra_peer.py"))
HEADLINE = ("model=nemotron5_56b", "env=dapo", "hardware=2x8h100")
HEADLINE_ROUNDS, SWEEP_ROUNDS = 21, 5
NOT_YET = "now+1day"
"""When the submitted jobs may begin."""


class Cost(NamedTuple):
    """A command's CPU seconds, wall seconds and peak memory."""

    cpu: float
    wall: float
    mib: float


def measure(*command):
    """Run a command. Its CPU time includes that of the processes which it waits for, such as sbatch."""
    start = time.monotonic()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"This failed: {' '.join(map(str, command))[:500]}")
    return Cost(usage.ru_utime + usage.ru_stime, time.monotonic() - start, usage.ru_maxrss / 2**10)


def typical(costs):
    cpu, wall, mib = zip(*costs, strict=True)
    return Cost(statistics.median(cpu), statistics.median(wall), max(mib))


def show(label, cost, remark=""):
    print(f"{label:48}{cost.cpu:8.3f} CPU s{cost.mib:6.0f} MiB  {remark}".rstrip(), flush=True)


def axes(points):
    return {
        "algorithm.group_size": [8, 16],
        "algorithm.kl_beta": [0, 0.001, 0.01, 0.05, 0.1],
        "optim.lr": [f"{number}e-7" for number in range(1, points // 50 + 1)],
        "run.seed": [1, 2, 3, 4, 5],
    }


def grid(points, prefix=""):
    return [f"{prefix}{key}={','.join(map(str, values))}" for key, values in axes(points).items()]


def each_point(points):
    columns = [[f"++{key}={value}" for value in values] for key, values in axes(points).items()]
    return [" ".join([*HEADLINE, *point]) for point in itertools.product(*columns)]


def dry_run(*overrides):
    return measure(*TRAIN, *HEADLINE, *overrides, "--dry-run", "--json")


def compose(conf, points):
    return measure(*PEER, "compose", conf, *points)


def headline(conf):
    rounds = [(dry_run(), compose(conf, [" ".join(HEADLINE)])) for _ in range(HEADLINE_ROUNDS)]
    ours, theirs = map(typical, zip(*rounds, strict=True))
    low, middle, high = statistics.quantiles(ours.cpu / theirs.cpu for ours, theirs in rounds)
    show("Hydra composes the headline", theirs)
    show("rlrun plans it", ours, f"{middle:.2f} times Hydra's time (quartiles {low:.2f} and {high:.2f})")


def sweep(conf):
    """Time a sweep. Hydra takes a share of the points in each round, and is charged for one start."""
    points = each_point(1_000)
    rounds = [
        (
            measure(*PEER, "compose", conf),
            compose(conf, points[number::SWEEP_ROUNDS]),
            dry_run("-m", *grid(1_000)),
            dry_run("-m", *grid(10_000)),
        )
        for number in range(SWEEP_ROUNDS)
    ]
    start, share, small, large = map(typical, zip(*rounds, strict=True))
    theirs = share._replace(cpu=start.cpu + SWEEP_ROUNDS * (share.cpu - start.cpu))
    show("Hydra composes 1,000 points", theirs)
    show("rlrun plans 1,000", small, f"{theirs.cpu / small.cpu:.0f} times faster")
    show("rlrun plans 10,000", large, f"{large.cpu / small.cpu:.1f} times the time of 1,000")


def submit(conf):
    write_site()
    ours = (*TRAIN, *HEADLINE, "-m", *grid(1_000), f"launcher.sbatch.begin={NOT_YET}")
    shape = ("nodes=2", "gpus_per_node=8", f"additional_parameters={{begin:{NOT_YET}}}")
    theirs = (*PEER, "submit", conf, *HEADLINE, *grid(1_000, "++"), *(f"++hydra.launcher.{key}" for key in shape))
    with slurm() as login:
        for label, command in (("rlrun", ours), ("hydra-submitit-launcher", theirs), ("rlrun", ours)):
            cost = measure(*login, *command)
            arrays = subprocess.check_output([*login, "squeue", "--noheader", "--array", "--format=%F"]).split()
            assert len(arrays) == 1_000
            calls = Path("sbatch.log").read_text().splitlines()
            tests = sum("--test-only" in call for call in calls)
            counts = f"arrays: {len(set(arrays))}; sbatch calls: {len(calls) - tests}, and {tests} with --test-only"
            show(f"{label} queues 1,000 points", cost, f"{cost.wall:.1f} s on the clock; {counts}")
            subprocess.run([*login, "scancel", "--me"], check=True)
            Path("sbatch.log").unlink()
            shutil.rmtree("outputs", ignore_errors=True)


def write_site():
    """Write a site file with empty stand-ins for the framework and the model: the jobs never start."""
    checkout = Path("Megatron-LM").absolute()
    for name in ("train_rl.py", "tokenizer.json", "examples/rl/environment_configs/dapo.yaml"):
        (checkout / name).parent.mkdir(parents=True, exist_ok=True)
        (checkout / name).write_text("[]")
    (checkout / "latest_checkpointed_iteration.txt").write_text("release")
    model = {"megatron_checkpoint": str(checkout), "tokenizer": str(checkout / "tokenizer.json")}
    site = {
        "backends": {"megatron": {"python": sys.executable, "checkout": str(checkout)}},
        "models": {"nemotron5_56b": model},
    }
    Path(os.environ["RLRUN_SITE"]).write_text(json.dumps(site))


@contextlib.contextmanager
def slurm():
    """Start the tests' cluster with SLURM's default array limit, and yield the prefix that runs a command on it."""
    rig, state = ROOT / "tests/rigs/slurm", Path("slurm").absolute()
    counter = Path("bin/sbatch").absolute()
    counter.parent.mkdir()
    counter.write_text(f'#!/bin/sh\necho "$*" >>{Path.cwd()}/sbatch.log\nexec {shutil.which("sbatch")} "$@"\n')
    counter.chmod(0o755)
    try:
        subprocess.run([rig / "up.sh", state], check=True)
        settings = state / "slurm.conf"
        settings.write_text(settings.read_text().replace("MaxArraySize=4\n", ""))
        subprocess.run([state / "on", "login", "scontrol", "reconfigure"], check=True)
        yield (state / "on", "login", "env", f"PATH={counter.parent}:{os.environ['PATH']}")
    finally:
        subprocess.run([rig / "down.sh", state], check=True)


def hydras_conf():
    """rlrun's files, in the one folder that Hydra wants."""
    conf = Path("hydra_conf").absolute()
    shutil.copytree(ROOT / "conf", conf)
    shutil.copytree(ROOT / "launchers", conf / "launcher")
    return conf


def main(names):
    benchmarks = {benchmark.__name__: benchmark for benchmark in (headline, sweep, submit)}
    if not set(names) <= set(benchmarks):
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        # Both sides compile into a new cache, in a first run that is not counted.
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
        os.environ.update(PYTHONPYCACHEPREFIX=f"{folder}/bytecode", RLRUN_SITE=f"{folder}/site.yaml")
        Path("site.yaml").touch()
        conf = hydras_conf()
        dry_run()
        compose(conf, [" ".join(HEADLINE)])
        for name in names or benchmarks:
            benchmarks[name](conf)


if __name__ == "__main__":
    main(sys.argv[1:])
