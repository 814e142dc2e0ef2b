"""What `train --detach` leaves running, and what starts a halving's next round: see `launch/background.py`."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

from rlrun import launch
from rlrun.cli import output
from rlrun.cli.views import progress
from rlrun.findings import RlrunError
from rlrun.store.folder import RunFolder
from rlrun.store.freeze import load_jobs


def main() -> int:
    parser = argparse.ArgumentParser()
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--wait", action="store_true")
    options = parser.parse_args()
    try:
        jobs = load_jobs([RunFolder(path) for path in options.folders])
        with progress.watching(len(jobs), sys.stdout) as watcher:
            launch.carry_on(jobs, watcher, wait=options.wait)
    except RlrunError as problem:
        output.print_findings(problem.findings, sys.stderr)
        return output.FAILED
    return 0


if __name__ == "__main__":
    sys.exit(main())
