"""Sending a run's metrics elsewhere, from a process beside its trainer."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from pathlib import Path

from rlrun.config.schema import Run
from rlrun.probe.needs import Extra, Need


def companion(run: Run, run_dir: Path) -> list[str]:
    return [sys.executable, "-m", "rlrun.tracking", str(run_dir)] if run.wandb.project else []


def needs(run: Run) -> Iterator[Need]:
    if run.wandb.project:
        yield Extra("wandb", ("wandb",))
