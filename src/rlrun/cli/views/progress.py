"""A launch as text: its live progress, then how it ended, or the state of its jobs if they are on a cluster."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Iterator, Sequence
from typing import Any, TextIO

from rlrun import health, launch
from rlrun.cli import output
from rlrun.cli.views.status import print_health
from rlrun.findings import Finding, count
from rlrun.launch import Progress, Watcher
from rlrun.plan.planner import run_root
from rlrun.runtime import reward_failures
from rlrun.runtime.metrics import for_json
from rlrun.runtime.reward_failures import read_failures
from rlrun.store.folder import RunFolder

SECONDS_BETWEEN_LINES = 2.0
LOG_LINES = 5
FAILURES_SHOWN = 5


@contextlib.contextmanager
def watching(runs: int, stream: TextIO) -> Iterator[Watcher]:
    """Show progress as bars on a terminal, and as plain lines elsewhere."""
    if stream.isatty() and os.environ.get("TERM") != "dumb":
        with _bars(runs, stream) as watcher:
            yield watcher
    else:
        yield _lines(stream)


def print_summary(results: Sequence[Progress], labels: Sequence[Sequence[str]], stream: TextIO, *, fresh: bool) -> None:
    print(file=stream)
    if len(results) == 1:
        output.print_table(list(_summary(results[0])), stream)
    else:
        _print_table(results, labels, stream)
    _print_reward_failures(results, stream)
    for result in [result for result in results if result.caveat][:FAILURES_SHOWN]:
        print(f"\n{result.job.id} reached its end, but {output.printable(str(result.caveat))}.", file=stream)
    print_health({result.job.id: _health(result) for result in results}, stream)
    failed = [result for result in results if result.state == "failed"]
    for result in failed[:FAILURES_SHOWN]:
        _print_failure(result, stream)
    if len(failed) > FAILURES_SHOWN:
        print(f"\n`rlrun status` says why the other {len(failed) - FAILURES_SHOWN:,} failed.", file=stream)
    _print_stops(results, stream)
    if any(result.is_left_running for result in results):
        reference = _reference(results)
        print("\nYou can log out. To follow it, or to stop it:", file=stream)
        for command in ("status", "logs -f", "cancel"):
            print(f"  rlrun {command} {reference}".rstrip(), file=stream)
    without, cancelled = ", without --fresh," if fresh else "", sum(one.state == "cancelled" for one in results)
    if launch.was_interrupted([result for result in results if not result.is_left_running]):
        print(f"\nInterrupted. The same command{without} resumes from the last checkpoint.", file=stream)
    elif cancelled:
        print(f"\nThe same command{without} resumes the {count(cancelled, 'cancelled run')}.", file=stream)


def result_json(result: Progress) -> dict[str, Any]:
    latest = result.rows[-1] if result.rows else {}
    return {
        "state": result.state,
        "step": result.step,
        "remark": result.remark or result.caveat,
        "metrics": for_json(latest),
        "reward_failures": read_failures(result.job.directory).counts,
        "job": result.job_id,
        "findings": [finding.to_json() for finding in _health(result)],
    }


def _health(progress: Progress) -> list[Finding]:
    job = progress.job
    return health.remarks(job.run, progress.rows, job.directory, job.id)


def _news(progress: Progress, said: set[tuple[Progress, str]]) -> Iterator[str]:
    """Yield each remark on a live run's health once. The summary has those that hold at its end."""
    for remark in _health(progress) if progress.state == "running" else ():
        if (progress, remark.code) not in said:
            said.add((progress, remark.code))
            yield output.printable(f"{progress.job.name}  {remark.code}  {remark.message}")


def _lines(stream: TextIO) -> Watcher:
    last_line: dict[Progress, tuple[object, float]] = {}
    said: set[tuple[Progress, str]] = set()

    def watch(progress: Progress) -> None:
        status, when = last_line.get(progress, (None, 0.0))
        if status != (progress.state, progress.remark) or time.monotonic() - when >= SECONDS_BETWEEN_LINES:
            last_line[progress] = (progress.state, progress.remark), time.monotonic()
            # A reader that has gone, such as `head`, must not stop the training.
            with contextlib.suppress(OSError):
                print(_line(progress), *_news(progress, said), sep="\n", file=stream, flush=True)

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
    said: set[tuple[Progress, str]] = set()

    def say(line: str) -> None:
        bars.console.print(line, markup=False, highlight=False, emoji=False, soft_wrap=True)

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
        for line in _news(progress, said):
            say(line)
        if not progress.is_live:
            bars.remove_task(tasks.pop(progress))
            bars.advance(whole, 0 if progress.is_waiting else 1)
            if runs > 1:
                say(_line(progress))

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


def _print_table(results: Sequence[Progress], labels: Sequence[Sequence[str]], stream: TextIO) -> None:
    heading = ["id", *labels[0], "state", "steps", "reward", "held-out", "time"]
    rows = [[result.job.id, *cells, *_result_cells(result)] for result, cells in zip(results, labels[1:], strict=True)]
    if any(result.job_id for result in results):
        heading += ["job", ""]
        for row, result in zip(rows, results, strict=True):
            row += [result.job_id or "", (result.remark or "") if result.is_live else ""]
    output.print_table([heading, *rows], stream)
    states = [row[len(labels[0]) + 1] for row in rows]
    tally = ", ".join(f"{states.count(state)} {state}" for state in dict.fromkeys(states))
    if {"done", "stopped"} & set(states) and results[0].job.sweep:
        print(f"\nTo compare them: rlrun report {_reference(results)}", end="", file=stream)
    print(f"\n{count(len(results), 'run')}: {tally}.", file=stream)


def _print_reward_failures(results: Sequence[Progress], stream: TextIO) -> None:
    by_run = ((result.job.id, read_failures(result.job.directory)) for result in results)
    found = [(run_id, failures) for run_id, failures in by_run if failures.total]
    for run_id, failures in found[:FAILURES_SHOWN]:
        prefix = f"{run_id}: " if len(results) > 1 else ""
        print(f"\n{prefix}{output.printable(failures.describe())}", file=stream)
    if len(found) > FAILURES_SHOWN:
        print(f"\nThe reward also failed in {count(len(found) - FAILURES_SHOWN, 'other run')}.", file=stream)


def _print_stops(results: Sequence[Progress], stream: TextIO) -> None:
    stopped = [result for result in results if result.state == "stopped" and not result.is_waiting]
    stopped.sort(key=lambda result: result.stopped_by == "halving")  # Of those, the table says enough.
    if stopped:
        first, others = stopped[0], "" if len(stopped) == 1 else " `rlrun status` has the others' reasons."
        print(f"\n{first.job.id} is stopped: {output.printable(str(first.remark))}.{others}", file=stream)
        print(f"To train {'one' if others else 'it'} to its end: rlrun resume {_reference([first])}", file=stream)
    if any(result.stopped_by == "budget" for result in stopped):
        print("To go on with all that the budget stopped, repeat the command with a higher one.", file=stream)


def _print_failure(result: Progress, stream: TextIO) -> None:
    folder = RunFolder(result.job.directory)
    print(f"\n{result.job.id} failed: {output.printable(str(result.remark))}.", file=stream)
    if cause := folder.likely_cause():
        print(output.printable(f"Likely cause: {cause}"), file=stream)
    if lines := folder.last_log_lines(LOG_LINES):
        print(f"The end of {output.short_path(folder.log())}:", file=stream)
        print(*(f"  {output.printable(line)}" for line in lines), sep="\n", file=stream)


def _reference(results: Sequence[Progress]) -> str:
    """Return the arguments that select these runs in other commands."""
    first = results[0].job
    names = first.sweep.id if first.sweep and len(results) > 1 else " ".join(result.job.id for result in results)
    root = first.directory.parent
    return names if root == run_root(None, ()) else f"{names} --root {output.short_path(root)}"


def _summary(result: Progress) -> Iterator[tuple[str, str]]:
    job = result.job
    reached = f"step {result.step}" + (f" of {job.facts.steps}" if job.facts.steps else "")
    if result.state == "done" and result.remark:
        yield result.state, f"{result.remark}; --fresh starts over"
    elif result.is_left_running:
        yield result.state, "; ".join(filter(None, [f"at {reached}", result.remark]))
    else:
        resumed = f", resumed after step {result.first_step}" if result.first_step else ""
        yield result.state, f"{reached} in {output.duration(result.seconds)}{resumed}"
    if result.job_id:
        yield "job", result.job_id
    for label, metric in (("reward", "reward"), ("held-out", "eval_reward")):
        if change := _change(result, metric):
            yield label, change
    yield "folder", output.short_path(job.directory)
    if (job.directory / "model").exists() and job.command.marker.saved_step(job.directory) == result.step:
        yield "model", output.short_path(job.directory / "model")


def _result_cells(result: Progress) -> list[str]:
    spent = output.duration(result.seconds) if result.seconds else "-"
    steps = output.fraction(result.step, result.job.facts.steps)
    return [
        "waiting" if result.is_waiting else result.state,
        steps,
        _change(result, "reward"),
        _change(result, "eval_reward"),
        spent,
    ]


def _change(result: Progress, metric: str) -> str:
    values = result.values(metric)
    if result.state == "done" and values and metric not in result.rows[-1]:
        return ""  # An earlier step's figure would pass for the result.
    return " -> ".join(f"{value:.2f}" for value in values[:1] + values[1:][-1:])
