"""Turns a framework's feeds, and the metrics of its samples, into `metrics.jsonl`, across restarts."""

from __future__ import annotations

import contextlib
import json
import time
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from rlrun.runtime import metrics, reward_failures, sample_log
from rlrun.runtime.feed import Feed
from rlrun.runtime.files import Tail, write_atomically
from rlrun.runtime.metrics import Row
from rlrun.runtime.state import log_path

_BOOKMARK_FILE = ".collecting.json"
"""Names the attempt whose feeds may not have been read to their end."""
_FAILURES = reward_failures.METRIC


class Collector:
    """Builds one attempt's metric rows. They follow from its feeds alone, so reading those twice doubles nothing."""

    def __init__(self, run_dir: Path, feeds: Sequence[Feed], attempt: int, from_step: int, *, is_begun: bool) -> None:
        self._run_dir, self._feeds, self._attempt, self._from_step = run_dir, feeds, attempt, from_step
        self._tails = {feed.file: Tail(self._path_of(feed)) for feed in feeds}
        earlier = metrics.read_rows(run_dir) if feeds else []
        self._kept = {int(row["step"]): row for row in earlier if from_step and row["step"] <= from_step}
        self._failures = {int(row["step"]): row.get(_FAILURES, 0) for row in earlier if is_begun}
        """The reward's failures up to when each row was first written."""
        self._values: dict[int, dict[str, dict[int, list[float]]]] = defaultdict(dict)
        """By step, metric and feed."""
        self._of_samples: dict[int, Row] = defaultdict(dict)
        self._samples_tail = Tail(run_dir / sample_log.METRICS_FILE)
        self._seconds = {int(row["step"]): row["seconds"] for row in earlier if is_begun and "seconds" in row}
        self._reported_at = {} if is_begun else {-1: time.monotonic()}
        """When each step was last reported on. What a killed supervisor left unread has no time."""
        self._complete_up_to = from_step or -1
        self._rows, self._unmerged = dict(self._kept), set[int]()
        self._written: list[Row] | None = None
        self._has_changes = bool(feeds)

    @classmethod
    def begin(cls, run_dir: Path, feeds: Sequence[Feed], attempt: int, from_step: int) -> Collector:
        """Start collecting before the trainer starts, and drop the steps that it will train again."""
        collector = cls(run_dir, feeds, attempt, from_step, is_begun=False)
        if feeds:
            collector._archive_feeds()
            write_atomically(run_dir / _BOOKMARK_FILE, json.dumps([attempt, from_step]))
            collector.poll()
        return collector

    @classmethod
    def catch_up(cls, run_dir: Path, feeds: Sequence[Feed], saved_step: int) -> None:
        """Read what the last attempt reported, if its supervisor was killed before it could."""
        try:
            attempt, from_step = json.loads((run_dir / _BOOKMARK_FILE).read_bytes())
        except (OSError, ValueError):
            return
        cls(run_dir, feeds, attempt, from_step, is_begun=True).finish(saved_step)

    def poll(self) -> None:
        with contextlib.suppress(OSError):  # A full disk must not stop training, and the next poll tries again.
            self._read()
            self._write()

    def finish(self, saved_step: int = 0) -> None:
        """Write the remaining rows, once the trainer has exited."""
        if not self._feeds:
            return
        with contextlib.suppress(OSError):  # The bookmark then stays, for `catch_up`.
            self._read()
            if saved_step > self._from_step:  # It will not be trained again, even if it was never reported.
                self._rows.setdefault(saved_step, {"step": saved_step, **self._of_samples[saved_step]})
            self._complete_up_to, self._has_changes = max([self._complete_up_to, saved_step, *self._values]), True
            self._write()
            (self._run_dir / _BOOKMARK_FILE).unlink(missing_ok=True)
            self._archive_feeds()

    def has_reported(self, step: int) -> bool:
        """Return whether a step's row is complete. Frameworks save first, so a stop before the report leaves a gap."""
        return not self._feeds or step <= self._complete_up_to

    def newest_step(self) -> int:
        """Return the newest step for which anything has been reported."""
        if self._feeds:
            return max(self._values, default=0)
        return int((metrics.last_row(self._run_dir) or {}).get("step", 0))

    def _path_of(self, feed: Feed) -> Path:
        return self._run_dir / feed.file if feed.file else log_path(self._run_dir, self._attempt)

    def _archive_feeds(self) -> None:
        """Move the feeds beside the log, or the next attempt would truncate or extend them. They hold much else."""
        log = log_path(self._run_dir, self._attempt)
        log.parent.mkdir(exist_ok=True)
        for path in {self._samples_tail.path, *(self._path_of(feed) for feed in self._feeds if feed.file)}:
            path.parent.mkdir(parents=True, exist_ok=True)
            with contextlib.suppress(FileNotFoundError):
                path.replace(log.with_name(f"{log.stem}.{path.name}"))

    def _read(self) -> None:
        for file, tail in self._tails.items():
            feeds = [(rank, feed) for rank, feed in enumerate(self._feeds) if feed.file == file]
            for line in tail.new_lines():
                for rank, feed in feeds:
                    record = feed.read(line)
                    if record and record[1]:
                        self._take(*record, rank)
        # These are written before the framework's, so they are read after. An asynchronous trainer's are a step ahead.
        for row in filter(None, map(metrics.parse, self._samples_tail.new_lines())):
            step = int(row.pop("step"))
            self._of_samples[step] |= row
            if step in self._values or step in self._rows:
                self._unmerged.add(step)
                self._has_changes = True

    def _take(self, step: int, row: Row, rank: int) -> None:
        step = step or self._from_step  # A trainer that only evaluates its checkpoint may count from 0.
        for metric, value in row.items():
            self._values[step].setdefault(metric, {}).setdefault(rank, []).append(value)
        self._complete_up_to = max(self._complete_up_to, step if self._feeds[rank].ends_step else step - 1)
        if self._reported_at:
            self._reported_at[step] = time.monotonic()
        self._unmerged.add(step)
        self._has_changes = True

    def _merged(self, step: int) -> Row:
        # The first feed that has a metric gives it. A resumed trainer evaluates its checkpoint a second time.
        row = {metric: metrics.mean(by_feed[min(by_feed)]) for metric, by_feed in self._values.get(step, {}).items()}
        return {"step": step, **row, **self._of_samples[step], **self._kept.get(step, {})}

    def _as_written(self, step: int, failures_so_far: int) -> Row:
        """Return a complete row, with the figures that are fixed as it is first written."""
        if step in self._kept:
            return self._rows[step]
        if step and step in self._reported_at and step not in self._seconds:
            before = self._reported_at[max(earlier for earlier in self._reported_at if earlier < step)]
            self._seconds[step] = round(max(0.0, self._reported_at[step] - before), 3)
        seconds = {"seconds": self._seconds[step]} if step in self._seconds else {}
        failures = self._failures.setdefault(step, failures_so_far)
        return {**self._rows[step], **seconds, **({_FAILURES: failures} if failures else {})}

    def _write(self) -> None:
        if not self._has_changes:
            return
        while self._unmerged:
            step = self._unmerged.pop()
            self._rows[step] = self._merged(step)
        failures = reward_failures.read_failures(self._run_dir).total
        steps = [step for step in sorted(self._rows) if step <= self._complete_up_to]
        rows = [self._as_written(step, failures) for step in steps]
        written, self._written = self._written, None  # If writing fails half way, the whole file is written next.
        if written is not None and rows[: len(written)] == written:
            for row in rows[len(written) :]:
                metrics.append_row(self._run_dir, row)
        else:
            metrics.write_rows(self._run_dir, rows)
        self._written, self._has_changes = rows, False
