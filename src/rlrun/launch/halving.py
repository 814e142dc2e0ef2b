"""Successive halving. Its choices follow from the runs' folders alone, so any process can take it on at any point."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from rlrun.launch.status import states
from rlrun.runtime import metrics
from rlrun.runtime.limits import SCORE, Halving, Limits, Stop, has_ended_round
from rlrun.runtime.state import State, read_submission, write_state
from rlrun.runtime.stop_rules import Rule
from rlrun.store.folder import RunFolder
from rlrun.store.layout import RECORD_FILE
from rlrun.store.submissions import writing_to

_PAUSED = ("round", "halving", "halt")


class Score(NamedTuple):
    """A run's standing at the end of a round."""

    held_out: float
    reward: float = 0.0
    """The mean training reward so far, which breaks ties."""


class Drop(NamedTuple):
    """Where a run's setting left the halving."""

    step: int
    place: int
    of: int

    def __str__(self) -> str:
        return f"its halving dropped it at step {self.step}, in place {self.place} of {self.of}"


class Standing(NamedTuple):
    """How far a halving is."""

    step: int
    """Where the current round ends."""
    due: Mapping[Path, State]
    """The runs that have yet to get there. None has, once the halving is over or halted."""
    dropped: Mapping[Path, Drop]
    halt: str | None = None
    """Why it cannot go on."""


def standing(halving: Halving) -> Standing:
    folders = [RunFolder(Path(run)) for setting in halving.settings for run in setting]
    state = {folder.path: found for folder, found in zip(folders, states(folders), strict=True)}
    settings, dropped = [list(map(Path, setting)) for setting in halving.settings], dict[Path, Drop]()
    for step in halving.rounds[:-1]:
        behind = {run: state[run] for setting in settings for run in setting if not _has_reached(run, state[run], step)}
        if (unfinished := _unfinished(step, behind, dropped)) is not None:
            return unfinished
        scores = [[_score(run, state[run], step, is_behind=run in behind) for run in own] for own in settings]
        if 2 * sum(found.state == "cancelled" for found in behind.values()) > sum(map(len, settings)):
            return Standing(step, {}, dropped, "most of its round's runs were cancelled")
        if not any(map(any, scores)):
            return Standing(step, {}, dropped, f"no run has an {SCORE} at step {step}")
        ranked, kept = [settings[index] for index in best_first(scores)], halving.kept(len(settings))
        for place, setting in enumerate(ranked[kept:], kept + 1):
            dropped |= dict.fromkeys(setting, Drop(step, place, len(ranked)))
        settings = [setting for setting in settings if setting[0] not in dropped]
    step = halving.rounds[-1]
    finalists = {run: state[run] for setting in settings for run in setting if state[run].state != "done"}
    return _unfinished(step, finalists, dropped) or Standing(step, {}, dropped)


def best_first(scores: Sequence[Sequence[Score | None]]) -> list[int]:
    """Rank settings by their runs' mean. One that lost runs comes after those that lost fewer."""

    def merit(own: Sequence[Score | None]) -> tuple[float, ...]:
        return own.count(None) / len(own), *(-fmean(part) for part in zip(*filter(None, own), strict=True))

    return sorted(range(len(scores)), key=lambda index: merit(scores[index]))


def score_at(rows: Sequence[metrics.Row], step: int) -> Score | None:
    """Read a run's score. One that an earlier launch evaluated only around this step is interpolated."""
    evaluations = {row["step"]: row[SCORE] for row in rows if isinstance(row.get(SCORE), int | float)}
    held_out = metrics.value_at(evaluations, step)
    if held_out is None or not math.isfinite(held_out):
        return None
    rewards = [row["reward"] for row in rows if row["step"] <= step and isinstance(row.get("reward"), int | float)]
    reward = metrics.mean(rewards or [0])
    return Score(held_out, reward if math.isfinite(reward) else 0)


def record_drops(dropped: Mapping[Path, Drop]) -> None:
    for run, drop in dropped.items():
        if (state := RunFolder(run).state()).stopped_by in _PAUSED and state.reason != str(drop):
            _mark(run, Stop("halving", str(drop)), drop.step)


def record_halt(halving: Halving, why: str) -> None:
    for run in (Path(run) for setting in halving.settings for run in setting):
        if RunFolder(run).state().is_waiting:
            _mark(run, Stop("halt", f"its halving cannot go on: {why}"), None)


def _mark(run: Path, stop: Stop, until: int | None) -> None:
    """Record the halving's decision on a run, unless something else has become of it."""
    with writing_to(run), RunFolder(run).locked() as state:
        if state and state.stopped_by in _PAUSED:
            replace(Limits.read(run), until=until).write(run)
            write_state(run, replace(state, stopped_by=stop.by, reason=stop.reason))


def _score(run: Path, state: State, step: int, *, is_behind: bool) -> Score | None:
    """Return a run's score in a round, or None if it is out. One that was stopped for doing well keeps its last."""
    rows = metrics.read_rows(run)
    rules = filter(None, map(Rule.parse, Limits.read(run).rules if state.stopped_by == "rule" else ()))
    if met := [rule for rule in rules if rule.first_met(row for row in rows if row["step"] <= step)]:
        return score_at(rows, step) if all(rule.marks_success for rule in met) else None
    is_scored = any(row["step"] >= step and SCORE in row for row in rows)
    return score_at(rows, step) if is_scored and not is_behind else None


def _unfinished(step: int, behind: Mapping[Path, State], dropped: Mapping[Path, Drop]) -> Standing | None:
    """Return the standing of a round that these runs keep from ending, if they do."""
    if spent := next((state.reason for state in behind.values() if state.stopped_by == "budget"), None):
        return Standing(step, {}, dropped, spent)
    due = {run: state for run, state in behind.items() if _can_train(run, state)}
    return Standing(step, due, dropped) if due else None


def _has_reached(run: Path, state: State, step: int) -> bool:
    # The checkpoints of a run that was dropped may have been cleaned away since.
    if state.state == "done" or (state.stopped_by == "halving" and (Limits.read(run).until or 0) >= step):
        return True
    return (run / RECORD_FILE).exists() and has_ended_round(run, RunFolder(run).saved_step(), step)


def _can_train(run: Path, state: State) -> bool:
    """A run that failed or was cancelled is out, until the user's command is repeated. One that found no room isn't."""
    submission = read_submission(run)
    was_not_sent = state.state == "failed" and submission is not None and not submission.job_id and not state.tries
    return (run / RECORD_FILE).exists() and (state.is_live or state.stopped_by in _PAUSED or was_not_sent)
