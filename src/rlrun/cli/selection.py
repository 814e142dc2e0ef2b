"""The runs that a command line names."""

from __future__ import annotations

import argparse
from pathlib import Path

from rlrun.plan.planner import run_root
from rlrun.store.folder import RunFolder
from rlrun.store.select import select_runs


def named_root(options: argparse.Namespace) -> Path:
    return run_root(options.root, options.config_dir)


def named_runs(options: argparse.Namespace) -> list[RunFolder]:
    return select_runs(options.runs, lambda: named_root(options))
