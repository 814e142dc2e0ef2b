"""`python -m rlrun.tracking RUN_DIR` follows the run until standard input closes."""

from __future__ import annotations

import os
import sys
from pathlib import Path

from rlrun.findings import RlrunError
from rlrun.probe import extras
from rlrun.store.folder import RunFolder


def main(arguments: list[str]) -> str | None:
    """Mirror the run, and return an error message if that fails."""
    if len(arguments) != 1:
        return "usage: python -m rlrun.tracking RUN_DIR < /dev/null"
    if missing := extras.WANDB.check(use_network=False):
        return missing.message
    from rlrun.tracking.mirror import mirror

    try:
        mirror(RunFolder(Path(os.path.abspath(arguments[0]))), until_closed=sys.stdin.fileno())
    except RlrunError as problem:
        return str(problem)
    return None


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
