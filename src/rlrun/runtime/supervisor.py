"""The supervisor: it starts the trainer as often as it takes to finish the run, and records the run's state."""

from __future__ import annotations

import contextlib
import math
import os
import sys
import time
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

from rlrun.runtime import inheritance, metrics, processes, sample_log
from rlrun.runtime.attempt import Attempt
from rlrun.runtime.base_model import digests_of
from rlrun.runtime.checkpoints import Pruner
from rlrun.runtime.code import admit
from rlrun.runtime.collector import Collector
from rlrun.runtime.duration import as_slurm_time
from rlrun.runtime.files import try_lock
from rlrun.runtime.job_environment import JobOutcome, job_environment
from rlrun.runtime.launch_spec import read_launch_spec
from rlrun.runtime.limits import LIMITS_FILE, WAITING, Budget, Limits, Stop, has_ended_round
from rlrun.runtime.mailbox import Outcome
from rlrun.runtime.pace import Pace
from rlrun.runtime.processes import accompanied
from rlrun.runtime.recovery import fall_back, has_position, mend_marker, newest_is_whole
from rlrun.runtime.reward_failures import forget_stop, why_stop
from rlrun.runtime.secrets import SECRETS_FILE
from rlrun.runtime.state import (
    CANCEL_FILE,
    HEARTBEAT_SECONDS,
    LOCK_FILE,
    STATE_FILE,
    Phase,
    break_stale_lock,
    log_path,
    read_state,
    read_submission,
    write_state,
    write_submission,
)

EXIT_STATUS = {"done": 0, "failed": 1, "stopped": 0, "pending": 75, "cancelled": 130}
_SMOKE_TEST_STEPS = 4


class Supervisor:
    """The owner of a run: it holds the lock, starts each attempt, and decides whether to retry or requeue."""

    def __init__(self, run_dir: Path, *, parent: int | None, ticket: str | None) -> None:
        # The death of `parent` cancels the run. A cluster job has a `ticket`.
        self._run_dir, self._parent, self._ticket = run_dir, parent, ticket
        self._signals = processes.StopSignals()
        self._poll_seconds = 0.5 if ticket else 0.1
        self._spec, self._state = read_launch_spec(run_dir), read_state(run_dir)
        self._job = job_environment(self._spec, is_submitted=bool(ticket))
        self._job_outcome: JobOutcome = "running"
        self._failure_status = 1
        self._last_beat = self._counted_until = time.monotonic()
        self._has_whole_allocation = True
        self._notices: list[str] = []
        self._limits, self._budget = Limits(), Budget(run_dir)
        self._stop: Stop | None = None
        self._judged: object = None

    def run(self) -> int:
        if self._spec.nodes > 1 and not self._job.node_runner and not self._ticket:
            sys.exit(f"This run takes {self._spec.nodes} nodes. Use `rlrun resume`, or start it inside `salloc`.")
        if (lock := self._await_lock()) is None:
            return EXIT_STATUS["cancelled"] if self._holds_ticket() else 0
        with lock:
            self._spec, self._state = read_launch_spec(self._run_dir), read_state(self._run_dir)
            self._counted_until = time.monotonic()
            if not self._ticket and not self._parent:
                self._take_over_by_hand()
            self._limits = Limits.read(self._run_dir)
            mend_marker(self._run_dir, self._spec)
            Collector.catch_up(self._run_dir, self._spec.feeds, self._saved())
            self._train_or_requeue(lock)
            if self._state.state != "pending":
                (self._run_dir / SECRETS_FILE).unlink(missing_ok=True)
        has_failed_on_cluster = self._ticket and self._state.state == "failed"
        return self._failure_status if has_failed_on_cluster else EXIT_STATUS[self._state.state]

    def _await_lock(self) -> BinaryIO | None:
        since, has_warned = time.monotonic(), False
        while not (self._signals.received or self._is_orphaned()):
            lock = try_lock(self._run_dir / LOCK_FILE)
            if not self._holds_ticket():
                print("This run has been handed to another job since.", file=sys.stderr)
                return None
            if lock:
                return lock
            if time.monotonic() - since > 2 * HEARTBEAT_SECONDS:
                if not has_warned:
                    has_warned = True
                    print(f"Waiting for whoever holds {self._run_dir / LOCK_FILE}.", file=sys.stderr)
                if self._ticket:
                    break_stale_lock(self._run_dir)
            time.sleep(self._poll_seconds)
        return None

    def _take_over_by_hand(self) -> None:
        (self._run_dir / CANCEL_FILE).unlink(missing_ok=True)
        write_submission(self._run_dir, None)
        if self._state.state == "stopped":  # As `rlrun resume` does.
            Limits.read(self._run_dir).lifted(self._run_dir).write(self._run_dir)
        self._state = replace(self._state, tries=0)

    def _train_or_requeue(self, lock: BinaryIO) -> None:
        while True:
            with accompanied(self._run_dir, self._spec) as companions:
                while (ending := self._next_attempt(lock, companions)) is None:
                    pass
                self._record(*ending)
            if self._state.state != "pending" or not self._job.is_allocation or self._job.requeue():
                return
            # Where requeueing is forbidden, the job's remaining time is still good for training.
            if not self._is_cancelled() and self._is_leaving():
                self._record("failed", f"{self._state.reason}, and {self._job.why_not_requeued()}")
                return

    def _next_attempt(self, lock: BinaryIO, companions: Collection[int]) -> tuple[Phase, str | None] | None:
        """Run an attempt, and return the state to end in, or None to start another. `pending` asks for a requeue."""
        spec = self._spec
        is_trained = 0 < spec.steps <= self._saved() and newest_is_whole(self._run_dir, spec)
        if is_trained and not self._lacks_closing_evaluation():
            return _final_state(self._run_dir)
        if self._is_cancelled():
            return "cancelled", None
        if not is_trained and (stop := self._find_stop(self._saved())):
            return "stopped", stop.reason
        if refusal := self._changed_model():
            return "failed", refusal
        if is_trained:
            self._notify("The last step was saved but not evaluated, so it is evaluated now.")
        elif notice := fall_back(self._run_dir, spec, self._next_save(0, steps=0)):
            self._notify(notice)
        before = self._saved()
        tries = self._state.tries if self._state.from_step == before else 0
        if tries > spec.retries:
            return self._give_up("the last was cut short")
        if refusal := admit(self._run_dir, self._state.attempt + 1, spec.checkout, has_trained=before > 0):
            print(f"Not resuming: {refusal}.", file=sys.stderr)
            return "failed", refusal
        self._state = replace(self._state, attempt=self._state.attempt + 1, from_step=before, tries=tries + 1)
        self._record("running")
        is_typical, self._has_whole_allocation = self._has_whole_allocation, False
        preparation = inheritance.preparation(self._run_dir)
        try:
            outcome, pace, is_too_slow = self._attempt(lock, companions)
        except OSError as problem:
            return "failed", f"the trainer could not be started: {problem}"
        why = why_stop(self._run_dir)
        if why and not self._is_cancelled():
            return "failed", why.rstrip(".")
        is_whole = outcome.status == 0 and self._saved() >= spec.steps
        is_crash = outcome.status != 0 and self._stop is None
        if not (is_whole or is_crash or self._is_cancelled()) and (stop := self._find_stop(before)):
            return "stopped", stop.reason
        if outcome.status and self._job.is_allocation and self._job_outcome == "running":
            job_outcome = self._job.outcome()  # SLURM's signal may reach the trainer first, or only the trainer.
            self._job_outcome = "running" if job_outcome == "unknown" else job_outcome
        if is_too_slow and not self._is_cancelled():
            is_typical &= preparation == inheritance.preparation(self._run_dir)  # Weights are converted only once.
            if is_typical and self._job_outcome != "requeued" and self._job.limit and self._saved() == before:
                return self._save_sooner(self._job.limit, pace)
            self._job.close()
        return self._next_state(outcome, before)

    def _find_stop(self, since: int, *, is_settled: bool = True) -> Stop | None:
        """Return what ends the run early, if anything. Rules are judged from step `since` on."""
        saved, until = self._saved(), self._limits.until
        until = None if until == self._spec.steps else until  # The last round ends as any run does.
        now = metrics.version(self._run_dir), saved, since, is_settled
        if self._stop is None and now != self._judged:
            self._judged, self._stop = now, self._limits.rule_met(self._run_dir, since)
            if not self._stop and until and is_settled and has_ended_round(self._run_dir, saved, until):
                self._stop = WAITING if has_position(self._run_dir, self._spec, saved) else None
        self._stop = self._stop or self._budget.stop()
        return self._stop

    def _lacks_closing_evaluation(self) -> bool:
        last = metrics.last_row(self._run_dir) or {}
        return self._spec.closing_evaluation is not None and "eval_reward" not in last

    def _changed_model(self) -> str | None:
        for pin in self._spec.pins:
            now = digests_of(Path(pin.path), weights="weights" in pin.digests) if pin.digests else {}
            if parts := pin.changed_parts(now):
                return f"the {parts} files in {pin.path} changed after the launch. Put them back, or use --fresh"
        return None

    def _save_sooner(self, limit: int, pace: Pace) -> tuple[Phase, str] | None:
        """Shorten the save interval, after a whole allocation was too short to reach a checkpoint."""
        spec, before, allowed = self._spec, self._state.from_step, f"a time limit of {as_slurm_time(limit)}"
        if pace.step is None:
            fix = "If it did not hang, raise launcher.time, or lower run.save_every"
            return "failed", f"the trainer reported no step and saved nothing within {allowed}. {fix}"
        every = self._state.save_every or spec.saving.every or spec.steps
        fitting = pace.interval_for(limit, every, is_spent=self._job.is_over())
        speed = f" at {as_slurm_time(round(pace.step_seconds))} a step" if pace.step_seconds else ""
        problem = f"no checkpoint can be reached within {allowed}{speed}"
        if self._next_save(before, spec.steps) == before + 1:
            return "failed", f"{problem}. Raise launcher.time"
        if not (spec.saving.flag and every):
            return "failed", f"{problem}. Use run.save_every={fitting}, or raise launcher.time"
        self._notify(f"With run.save_every={every}, {problem}, so the run continues with run.save_every={fitting}.")
        # The interval only ever shrinks, so this try need not count.
        self._state = replace(self._state, save_every=fitting, tries=0)
        first_save = time.monotonic() + pace.start_up + fitting * (pace.step_seconds or 0)
        if self._is_leaving() or self._job.ends_before(first_save):
            self._job.close()
            return "pending", f"it resumes with run.save_every={fitting}, which fits its time limit"
        return None

    def _next_state(self, outcome: Outcome, before: int) -> tuple[Phase, str | None] | None:
        spec, saved = self._spec, self._saved()
        has_progressed, is_clean = saved > before, outcome.status == 0
        is_exhausted = not has_progressed and self._state.tries > spec.retries
        if is_clean and saved >= spec.steps:
            return _final_state(self._run_dir)
        if self._is_cancelled():
            return "cancelled", None
        if outcome.is_final:
            return "failed", outcome.reason
        if self._is_leaving():
            why = "it was preempted or requeued" if self._job_outcome == "requeued" else "its allocation ended"
            return self._give_up(f"{why} before a checkpoint") if is_exhausted else ("pending", why)
        if is_clean and not has_progressed:
            return "failed", f"the trainer exited at step {before} of {spec.steps} without saving a checkpoint"
        if is_clean:
            return ("pending", f"the trainer left after step {saved}") if self._job.is_allocation else None
        # An error in a run that has never saved would only come again.
        if spec.retries and not is_exhausted and (saved or outcome.lost_a_process):
            print(f"Starting again: {outcome.reason}.", file=sys.stderr)
            return None
        self._failure_status = outcome.status if outcome.status > 0 else 128 - outcome.status
        return "failed", outcome.reason

    def _give_up(self, why: str) -> tuple[Phase, str]:
        tries, step = self._state.tries, self._state.from_step
        return "failed", f"it saved nothing after step {step} in {tries} {'try' if tries == 1 else 'tries'}: {why}"

    def _attempt(self, lock: BinaryIO, companions: Collection[int]) -> tuple[Outcome, Pace, bool]:
        """Run the trainer once. The last result is whether it was stopped as too slow for its allocation."""
        log = log_path(self._run_dir, self._state.attempt)
        if self._parent is None:
            print(f"Logging to {log}", file=sys.stderr)
        log.parent.mkdir(exist_ok=True)
        metrics.set_aside_after(self._run_dir, self._state.from_step, log.with_suffix(".retrained.jsonl"))
        sample_log.drop_after(self._run_dir, self._state.from_step)
        collector = Collector.begin(self._run_dir, self._spec.feeds, self._state.attempt, self._state.from_step)
        forget_stop(self._run_dir)
        pace = Pace(time.monotonic(), self._state.from_step, collector.newest_step())
        self._log_notices(log)
        pruner = Pruner(self._run_dir, self._spec.marker, self._spec.retention)
        pruner.poll()
        attempt = Attempt(self._run_dir, self._state, self._spec, self._job, lock)
        try:
            is_too_slow = self._watch(attempt, collector, pruner, pace)
        finally:
            outcome = attempt.finish(companions)
            mend_marker(self._run_dir, self._spec)
            collector.finish(self._saved())
        pruner.finish()
        return outcome, pace, is_too_slow

    def _watch(self, attempt: Attempt, collector: Collector, pruner: Pruner, pace: Pace) -> bool:
        """Follow an attempt, and return whether the allocation would end before its next checkpoint."""
        spec, saved_at_warning, patience = self._spec, None, math.inf
        while not attempt.has_ended(self._poll_seconds):
            self._heartbeat()
            collector.poll()
            pruner.poll()
            if self._is_cancelled():
                if self._job.is_allocation:
                    self._record("cancelled")  # SLURM's SIGKILL may come before the clean-up is over.
                return False
            if why_stop(self._run_dir):
                return False
            if not self._job.is_allocation and not (self._run_dir / LIMITS_FILE).exists():
                continue
            saved, now = self._saved(), time.monotonic()
            pace.observe(now, collector.newest_step(), saved)
            has_finished_save = (pace.step or 0) > saved or has_position(self._run_dir, spec, saved)
            is_settled = has_finished_save and collector.has_reported(saved)
            if stop := self._find_stop(self._state.from_step, is_settled=is_settled):
                # A trainer that hangs gets as long as a start-up may take, beyond its step.
                patience = min(patience, now + 2 * (pace.step_seconds or 0) + spec.startup_seconds)
                if now > patience or self._can_end_now(attempt, stop, pace, saved, is_settled=is_settled):
                    return False
            if not self._job.is_allocation:
                continue
            if spec.saves_on_sigterm:
                self._job.is_closing(pace.notice(now))
            elif is_settled and self._job.ends_before(pace.soonest(self._next_save(saved, spec.steps) or 0)):
                return True
            if not self._is_leaving():
                continue
            if self._job_outcome == "evicted" and self._job.requeue():
                self._job_outcome = "requeued"
            attempt.ask_to_save()
            # A trainer that cannot be asked is left to reach its next checkpoint, if it can.
            saved_at_warning = saved if saved_at_warning is None else saved_at_warning
            if saved_at_warning < saved < spec.steps and is_settled and not spec.saves_on_sigterm:
                return False
            if self._job.is_over():
                return True
        return False

    def _can_end_now(self, attempt: Attempt, stop: Stop, pace: Pace, saved: int, *, is_settled: bool) -> bool:
        """Tell whether a trainer that is to stop has nothing left to save. One that can be asked to save is asked."""
        spec = self._spec
        if 0 < spec.steps <= max(saved, pace.step or 0):
            return False
        if spec.saves_on_sigterm and stop != WAITING:
            attempt.ask_to_save()
            return False
        is_saving = pace.step is not None and pace.step == self._next_save(saved, spec.steps)
        return (is_settled or saved == self._state.from_step) and not is_saving

    def _next_save(self, step: int, steps: int) -> int | None:
        saving = self._spec.saving
        return replace(saving, every=self._state.save_every or saving.every).next_after(step, steps)

    def _notify(self, notice: str) -> None:
        print(notice, file=sys.stderr)
        self._notices.append(notice)

    def _log_notices(self, log: Path) -> None:
        """Write the notices at the head of the attempt's log, which is where people look."""
        with log.open("a") as file:
            file.writelines(f"rlrun: {notice}\n" for notice in self._notices)
        self._notices.clear()

    def _holds_ticket(self) -> bool:
        if self._ticket is None:
            return True
        for _ in range(10):  # A network file system may fail a read, or be late.
            if submission := read_submission(self._run_dir):
                return submission.ticket == self._ticket
            time.sleep(1)
        return False

    def _is_cancelled(self) -> bool:
        if self._signals.received and self._job_outcome == "running":
            job_outcome = self._job.outcome() if self._job.is_allocation else "cancelled"
            # scancel changes the job's state first, so this signal is the node's: it is shutting down, perhaps.
            self._job_outcome = "evicted" if job_outcome == "running" else job_outcome
        with contextlib.suppress(OSError):
            if CANCEL_FILE in os.listdir(self._run_dir):
                return True
        return self._job_outcome == "cancelled" or self._is_orphaned()

    def _is_orphaned(self) -> bool:
        return self._parent not in (None, os.getppid())

    def _is_leaving(self) -> bool:
        return self._job.is_allocation and (self._job_outcome != "running" or self._job.is_closing())

    def _saved(self) -> int:
        return self._spec.marker.saved_step(self._run_dir)

    def _record(self, phase: Phase, reason: str | None = None) -> None:
        since, self._counted_until = self._counted_until, time.monotonic()
        seconds = round((self._state.seconds or 0) + self._counted_until - since, 3)
        by = self._stop.by if self._stop and phase == "stopped" else None
        self._state = replace(self._state, state=phase, reason=reason, seconds=seconds, stopped_by=by)
        write_state(self._run_dir, self._state)

    def _heartbeat(self) -> None:
        if time.monotonic() - self._last_beat > HEARTBEAT_SECONDS:
            self._last_beat = time.monotonic()
            with contextlib.suppress(OSError):
                os.utime(self._run_dir / STATE_FILE)  # This works on a full disk too.
                self._record(self._state.state, self._state.reason)


def _final_state(run_dir: Path) -> tuple[Phase, str | None]:
    """Return the state of a run that reached its end, which is failed if it never had anything to learn from.

    A few steps may lack a gradient by chance, and are mostly a test of the set-up.
    """
    rows = [row for row in metrics.read_rows(run_dir) if row["step"] > 0]

    def is_always_zero(metric: str) -> bool:
        return {row[metric] for row in rows if metric in row} == {0}

    if is_always_zero("reward"):
        cause = "the reward was 0 at every step"
    elif is_always_zero("grad_norm"):
        cause = "all samples of each prompt had the same reward"
    else:
        return "done", None
    reason = f"it learnt nothing, as no step had a gradient from the reward: {cause}. Check the reward and the limits"
    return "failed" if len(rows) > _SMOKE_TEST_STEPS else "done", reason
