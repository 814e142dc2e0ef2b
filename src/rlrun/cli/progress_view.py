"""A launch as it happens, and its closing summary."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Iterator, Sequence
from typing import Any, TextIO

from rlrun.cli import output
from rlrun.cli.plan_view import varied_cells, varied_headings
from rlrun.findings import count
from rlrun.launch.base import Progress, Watcher
from rlrun.plan.planner import PlannedRun
from rlrun.store.folder import RunFolder

SECONDS_BETWEEN_LINES = 2.0
LOG_LINES = 5


@contextlib.contextmanager
def watching(runs: int, stream: TextIO) -> Iterator[Watcher]:
    """Bars on a terminal, and plain lines elsewhere."""
    if stream.isatty() and os.environ.get("TERM") != "dumb":
        with _bars(runs, stream) as watcher:
            yield watcher
    else:
        yield _lines(stream)


def _lines(stream: TextIO) -> Watcher:
    last_line: dict[Progress, tuple[str, float]] = {}

    def watch(progress: Progress) -> None:
        state, when = last_line.get(progress, ("", 0.0))
        if state != progress.state or time.monotonic() - when >= SECONDS_BETWEEN_LINES:
            last_line[progress] = progress.state, time.monotonic()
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
        if progress not in tasks:
            label = progress.job.id if runs > 1 else output.printable(progress.job.name)
            tasks[progress] = bars.add_task(label, total=progress.job.facts.steps or None, figures="")
        bars.update(
            tasks[progress], completed=progress.step, figures=progress.remark or _figures(progress) or "starting"
        )
        if progress.state not in ("pending", "running"):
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
        f"step {output.fraction(progress.step, job.facts.steps)}",
        _figures(progress),
        progress.remark,
    ]
    return output.printable("  ".join(filter(None, parts)))


def _figures(progress: Progress) -> str:
    latest = {"reward": _values(progress, "reward"), "held-out": _values(progress, "eval_reward")}
    return "  ".join(f"{name} {values[-1]:.2f}" for name, values in latest.items() if values)


def _values(progress: Progress, metric: str) -> list[float]:
    return [row[metric] for row in progress.rows if metric in row]


def _change(progress: Progress, metric: str) -> str:
    values = _values(progress, metric)
    if progress.state == "done" and values and metric not in progress.rows[-1]:
        return ""  # An earlier step's figure would pass for the result.
    return " -> ".join(f"{value:.2f}" for value in values[:1] + values[1:][-1:])


def print_summary(runs: Sequence[PlannedRun], results: Sequence[Progress], stream: TextIO, *, fresh: bool) -> None:
    print(file=stream)
    if len(results) == 1:
        output.print_table(list(_summary(results[0])), stream)
    else:
        heading = ["id", *varied_headings(runs), "state", "steps", "reward", "held-out", "time"]
        rows = [
            [run.job.id, *varied_cells(run), *_result_cells(result)] for run, result in zip(runs, results, strict=True)
        ]
        output.print_table([heading, *rows], stream)
        states = [result.state for result in results]
        tally = ", ".join(f"{states.count(state)} {state}" for state in dict.fromkeys(states))
        print(f"\n{count(len(results), 'run')}: {tally}.", file=stream)
    for result in results:
        if result.state == "failed":
            folder = RunFolder(result.job.directory)
            print(f"\n{result.job.id} failed: {result.remark}.", file=stream)
            if lines := folder.last_log_lines(LOG_LINES):
                print(f"The end of {output.short_path(folder.log())}:", file=stream)
                print(*(f"  {output.printable(line)}" for line in lines), sep="\n", file=stream)
    if any(result.state in ("cancelled", "pending") for result in results):
        without = ", without --fresh," if fresh else ""
        print(f"\nInterrupted. The same command{without} goes on from the last checkpoint.", file=stream)


def _summary(result: Progress) -> Iterator[tuple[str, str]]:
    job = result.job
    reached = f"step {result.step}" + (f" of {job.facts.steps}" if job.facts.steps else "")
    if result.state == "done" and result.remark:
        yield result.state, f"{result.remark}; --fresh starts over"
    else:
        resumed = f", resumed after step {result.first_step}" if result.first_step else ""
        yield result.state, f"{reached} in {output.duration(result.seconds)}{resumed}"
    for label, metric in (("reward", "reward"), ("held-out", "eval_reward")):
        if change := _change(result, metric):
            yield label, change
    yield "folder", output.short_path(job.directory)
    if (job.directory / "model").exists() and job.command.marker.saved_step(job.directory) == result.step:
        yield "model", output.short_path(job.directory / "model")


def _result_cells(result: Progress) -> list[str]:
    spent = output.duration(result.seconds) if result.seconds else "-"
    steps = output.fraction(result.step, result.job.facts.steps)
    return [result.state, steps, _change(result, "reward"), _change(result, "eval_reward"), spent]


def result_json(result: Progress) -> dict[str, Any]:
    latest = result.rows[-1] if result.rows else {}
    return {"state": result.state, "step": result.step, "remark": result.remark, "metrics": latest}
