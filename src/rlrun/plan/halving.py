"""Planning a halving: its settings, its rounds, and the evaluations and checkpoints that they need."""

from __future__ import annotations

import contextlib
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from rlrun import backends
from rlrun.config.overrides import Override, format_value
from rlrun.config.schema import Run
from rlrun.config.sweep.design import SEED
from rlrun.config.sweep.economy import Economy
from rlrun.findings import Finding, RlrunError, count, error, note
from rlrun.plan.identity import grader
from rlrun.plan.types import PlannedRun
from rlrun.runtime.limits import Halving
from rlrun.store.folder import RunFolder

KEY = "sweep.halving"
_INTERVALS = ("run.eval_every", "run.save_every")
_WHERE = f"for {KEY}"


def halving_of(runs: Sequence[PlannedRun], economy: Economy, *, fresh: bool) -> Halving | None:
    if not (economy.halving and runs):
        return None
    settings = defaultdict(list)
    for run in runs:
        values = (format_value(axis.value) for axis in run.varied if axis.key != SEED)
        settings[tuple(values)].append(str(run.job.directory))
    steps = _shared_length(runs)
    if len(settings) < 2:
        message = f"{KEY} chooses among settings, and there is one. Seeds are no settings: sweep another key too."
        raise RlrunError(error("bad-sweep", message, KEY))
    intervals = [every for run in runs for every in map(run.job.run.value, _INTERVALS) if every]
    first = economy.min_steps or first_round(len(settings), economy.halving, steps, intervals)
    if not fresh:
        first = _where_scored(first, steps, runs, is_chosen=economy.min_steps is not None)
    if first >= steps:
        message = f"A halving's first round must be shorter than the runs, which take {count(steps, 'step')}."
        fix = [f"sweep.min_steps={steps // economy.halving}"] if steps >= economy.halving else []
        raise RlrunError(error("bad-sweep", message, "sweep.min_steps", "run.steps", fix=fix))
    return Halving(economy.halving, rounds_of(len(settings), economy.halving, first, steps), list(settings.values()))


def first_round(settings: int, factor: int, steps: int, intervals: Iterable[int] = ()) -> int:
    """Choose its length so that at least two settings reach the end, where a report can compare them."""
    cuts = 1
    while factor ** (cuts + 1) < settings:
        cuts += 1
    exact: int = -(-steps // factor**cuts)
    interval = max((every for every in intervals if every <= exact), default=1)
    return exact // interval * interval


def rounds_of(settings: int, factor: int, first: int, steps: int) -> list[int]:
    """Return the step at which each round ends. None ends so near the runs' end that stopping there saves little."""
    rounds = [first]
    while factor ** len(rounds) < settings and rounds[-1] * factor * math.sqrt(factor) < steps:
        rounds.append(rounds[-1] * factor)
    return [*rounds, steps]


def intervals_for(run: Run, halving: Halving) -> list[Override]:
    """Return the overrides that give a run an evaluation and a checkpoint at each round's end."""
    first, overrides = halving.rounds[0], []
    for key in _INTERVALS:
        every = run.value(key)
        if not every or first % every:
            small = [number for number in range(1, math.isqrt(first) + 1) if first % number == 0]
            divisors = [*small, *(first // number for number in small)]
            affordable = (number for number in divisors if 2 * number >= min(every or first, first))
            nearest = min(affordable, key=lambda number: abs(math.log(number / (every or first))))
            overrides.append(Override(key, nearest, where=_WHERE))
    return overrides


def note_intervals(overrides: Sequence[Override], halving: Halving) -> Iterator[Finding]:
    if overrides:
        settings = " and ".join(dict.fromkeys(override.text for override in overrides))
        message = f"The first round ends at step {halving.rounds[0]}, so the runs take {settings}."
        yield note("halving-intervals", message, *dict.fromkeys(override.key for override in overrides))


def check(runs: Sequence[PlannedRun]) -> Iterator[Finding]:
    jobs = [run.job for run in runs]
    held_out = {job.facts.env.data.held_out_digest if job.facts.env else job.run.env.name for job in jobs}
    if len(held_out) > 1 or len({grader(job.run, job.facts) for job in jobs}) > 1:
        message = f"{KEY} ranks by eval_reward, but the settings differ in their reward or their held-out rows."
        yield error("different-tasks", message, KEY, fix=[f"{KEY}=null"])
    for job in jobs:
        if not job.command.marks_last_step:
            title = backends.get(job.run.backend.name).title
            message = f"{KEY} pauses runs at their checkpoints, and rlrun cannot follow those of this {title} run."
            yield error("unsupported", message, KEY, fix=[f"{KEY}=null"])
            return


def _where_scored(first: int, steps: int, runs: Sequence[PlannedRun], *, is_chosen: bool) -> int:
    """Move the first round's end to a step at which the runs that are past it were evaluated, so that all compare."""
    intervals = {}
    for job in (run.job for run in runs if run.job.command.marker.saved_step(run.job.directory) > first):
        with contextlib.suppress(RlrunError):
            intervals[job.id] = RunFolder(job.directory).read().run.run.eval_every or steps
    interval = math.lcm(*intervals.values())
    nearest = max(round(first / interval), 1) * interval
    if nearest != first and (is_chosen or nearest >= steps):
        lacking = [run for run, every in intervals.items() if first % every]
        message = (
            f"{count(len(lacking), 'run')}, such as {lacking[0]}, passed step {first} without an evaluation there."
        )
        fix = [f"sweep.min_steps={nearest}" if nearest < steps else f"{KEY}=null"]
        raise RlrunError(error("bad-sweep", message, "sweep.min_steps", fix=fix, otherwise="--fresh"))
    return nearest


def _shared_length(runs: Sequence[PlannedRun]) -> int:
    lengths = sorted({run.job.facts.steps for run in runs})
    if len(lengths) > 1 or not lengths[0]:
        problem = (
            f"they take from {lengths[0]:,} to {lengths[-1]:,} steps" if lengths[0] else "one has no count of steps"
        )
        message = f"{KEY} compares runs at equal steps, but {problem}."
        raise RlrunError(error("bad-sweep", message, KEY, "run.steps", fix=[f"run.steps={lengths[-1] or 100}"]))
    return lengths[0]
