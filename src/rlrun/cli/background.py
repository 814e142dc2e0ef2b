"""What `train --detach` leaves running, and what starts a halving's next round: see `launch/background.py`."""

from __future__ import annotations

import argparse
import os
import sys
from pathlib import Path

from rlrun import launch
from rlrun.cli import output
from rlrun.cli.views import progress
from rlrun.findings import RlrunError
from rlrun.runtime.limits import SweepLimits
from rlrun.store.folder import RunFolder
from rlrun.store.freeze import load_jobs


def main() -> int:
    parser = argparse.ArgumentParser()
    parser.add_argument("paths", nargs="+", type=Path)
    for flag in ("--wait", "--in-a-job"):
        parser.add_argument(flag, action="store_true")
    options = parser.parse_args()
    try:
        jobs = load_jobs(RunFolder(path) for path in options.paths if path.is_dir())
        sweeps = filter(None, (SweepLimits.read(str(path)) for path in options.paths if path.is_file()))
        with progress.watching(len(jobs), sys.stdout) as watcher:
            launch.carry_on(jobs, sweeps, watcher, wait=options.wait, is_in_a_job=options.in_a_job)
    except RlrunError as problem:
        output.print_findings(problem.findings, sys.stderr)
        return os.EX_TEMPFAIL if problem.findings[0].code == "slurm-failed" else output.FAILED
    return 0


if __name__ == "__main__":
    sys.exit(main())
