"""The live progress of a launch."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Iterator
from typing import TextIO

from rlrun.cli import output
from rlrun.launch import Progress, Watcher
from rlrun.runtime import reward_failures

SECONDS_BETWEEN_LINES = 2.0


@contextlib.contextmanager
def watching(runs: int, stream: TextIO) -> Iterator[Watcher]:
    """Show progress as bars on a terminal, and as plain lines elsewhere."""
    if stream.isatty() and os.environ.get("TERM") != "dumb":
        with _bars(runs, stream) as watcher:
            yield watcher
    else:
        yield _lines(stream)


def _lines(stream: TextIO) -> Watcher:
    last_line: dict[Progress, tuple[object, float]] = {}

    def watch(progress: Progress) -> None:
        status, when = last_line.get(progress, (None, 0.0))
        if status != (progress.state, progress.remark) or time.monotonic() - when >= SECONDS_BETWEEN_LINES:
            last_line[progress] = (progress.state, progress.remark), time.monotonic()
            # A reader that has gone, such as `head`, must not stop the training.
            with contextlib.suppress(OSError):
                print(_line(progress), file=stream, flush=True)

    return watch


@contextlib.contextmanager
def _bars(runs: int, stream: TextIO) -> Iterator[Watcher]:
    from rich import progress as rich_progress
    from rich.console import Console
    from rich.table import Column

    bars = rich_progress.Progress(
        rich_progress.TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True, max_width=48)),
        rich_progress.BarColumn(bar_width=20),
        rich_progress.MofNCompleteColumn(),
        rich_progress.TimeElapsedColumn(),
        rich_progress.TextColumn("{task.fields[figures]}", markup=False),
        console=Console(file=stream),
        transient=True,
    )
    whole = bars.add_task("sweep", total=runs, figures="", visible=runs > 1)
    tasks: dict[Progress, rich_progress.TaskID] = {}

    def watch(progress: Progress) -> None:
        if runs > 1 and progress.state == "pending" and progress.job_id:
            # Bars for a whole queue would fill the screen.
            if progress in tasks:
                bars.remove_task(tasks.pop(progress))
            return
        if progress not in tasks:
            label = progress.job.id if runs > 1 else output.printable(progress.job.name)
            tasks[progress] = bars.add_task(label, total=progress.job.facts.steps or None, figures="")
        bars.update(
            tasks[progress], completed=progress.step, figures=progress.remark or _figures(progress) or "starting"
        )
        if not progress.is_live:
            bars.remove_task(tasks.pop(progress))
            bars.advance(whole)
            if runs > 1:
                bars.console.print(_line(progress), markup=False, highlight=False, emoji=False, soft_wrap=True)

    with bars:
        yield watch


def _line(progress: Progress) -> str:
    job = progress.job
    parts = [
        job.name,
        progress.state,
        progress.job_id and f"job {progress.job_id}",
        f"step {output.fraction(progress.step, job.facts.steps)}",
        _figures(progress),
        progress.remark,
    ]
    return output.printable("  ".join(filter(None, parts)))


def _figures(progress: Progress) -> str:
    latest = {"reward": progress.values("reward"), "held-out": progress.values("eval_reward")}
    figures = [f"{name} {values[-1]:.2f}" for name, values in latest.items() if values]
    failures = [f"reward failures {total:,.0f}" for total in progress.values(reward_failures.METRIC)[-1:]]
    return "  ".join(figures + failures)
