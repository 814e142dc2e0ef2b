"""The command line of `runtime.pyz`, which only `run.sh` calls."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

from rlrun.runtime import ray_cluster
from rlrun.runtime.node import Node
from rlrun.runtime.supervisor import Supervisor


def main() -> None:
    parser = argparse.ArgumentParser("run.sh", description="Trains this run, resuming from its last checkpoint.")
    parser.add_argument("--parent", type=int, help="cancel the run if this process dies")
    for internal in ("--run-dir", "--ticket", "--attempt", "--save-every"):
        parser.add_argument(internal, help=argparse.SUPPRESS)
    for internal in ("--node", "--under-srun", "--worker"):
        parser.add_argument(internal, action="store_true", help=argparse.SUPPRESS)
    # argparse would read a `--` inside the trainer's own arguments.
    split = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    own, command = parser.parse_args(sys.argv[1:split]), sys.argv[split + 1 :]
    run_dir = Path(own.run_dir)
    try:
        if own.worker:
            ray_cluster.exec_worker(run_dir, int(own.attempt), command)
        elif own.node:
            Node(run_dir, int(own.attempt), command, under_srun=own.under_srun).run(int(own.save_every or 0))
        else:
            sys.exit(Supervisor(run_dir, parent=own.parent, ticket=own.ticket).run())
    except OSError as problem:
        sys.exit(f"{problem.filename or run_dir}: {problem.strerror}")
