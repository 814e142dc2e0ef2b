"""Checks of a plan against the runs that already exist: resuming, extending, or starting anew beside one."""

from __future__ import annotations

import contextlib
import json
import os
import shlex
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

from rlrun import backends
from rlrun.backends.base import Backend, Facts
from rlrun.config.compose import Composed
from rlrun.config.overrides import format_value
from rlrun.config.replay import Replay
from rlrun.config.schema import Run, RunSettings
from rlrun.findings import Finding, RlrunError, error, note, warning
from rlrun.plan.checks.replay import brought_along, departures, is_digest
from rlrun.plan.identity import run_id, why_length_decides
from rlrun.plan.resume_state import ResumeState
from rlrun.runtime.checkpoints import Checkpoint
from rlrun.runtime.retention import surplus
from rlrun.store import base_model
from rlrun.store.base_model import read_digests
from rlrun.store.checkpoints import listed_steps, whole_checkpoints
from rlrun.store.code import Checkouts
from rlrun.store.folder import Record, RunFolder, find_runs
from rlrun.store.freeze import finished_lengths
from rlrun.store.job import Job
from rlrun.store.layout import RECORD_FILE, is_set_aside
from rlrun.store.parent import as_trained

_Contents = frozenset[tuple[str, str | None]]
_Kind = tuple[str, str, int, float]
"""A few deciding values, so that a sweep's points need not each be held against every run."""


class _Existing(NamedTuple):
    name: str
    steps: int
    age_rank: int


class History:
    def __init__(self, jobs: Sequence[Job], replay: Replay | None, *, fresh: bool, allow_changed_code: bool) -> None:
        self._planned, self._replay = {job.id for job in jobs}, replay
        self._fresh, self._allow_changed_code = fresh, allow_changed_code
        self._checkouts, self._under = Checkouts(), cache(self._read_root)
        self._digests = cache(read_digests)

    def check(self, job: Job, composed: Composed, resume_state: ResumeState) -> Iterator[Finding]:
        if resume_state.state is None:
            yield from self._other_contents(job, composed)
        elif not self._fresh:
            will_train = resume_state.action != "skip"
            yield from self._checkouts.check(job, will_train=will_train, allowed=self._allow_changed_code)
            yield from check_model(job, self._digests)
            yield from check_stored_run(job, composed) if will_train else ()
        if self._replay:
            yield from self._of_replay(job, composed, self._replay)

    def _of_replay(self, job: Job, composed: Composed, replay: Replay) -> Iterator[Finding]:
        yield from departures(job, composed, replay)
        yield from brought_along(job, composed, replay)
        if replay.folder != job.directory:
            yield from self._checkouts.compare(job, replay.folder)
        elif self._fresh and str(job.run.env.reward).startswith(f"{job.directory}/"):
            message = (
                f"--fresh would set {job.directory} aside, which has the only copy of the reward. "
                f"Use --from with a copy of it, as made by `cp -r {shlex.quote(str(job.directory))} original`."
            )
            yield error("reward-set-aside", message, "env.reward")

    def _other_contents(self, job: Job, composed: Composed) -> Iterator[Finding]:
        """With another run's contents in place of its own, a run that differs in nothing else has that run's id."""
        run, own = composed.run, _contents(job.facts.digests)
        backend, others = backends.get(run.backend.name), self._under(job.directory.parent)
        weights = {key: digest for key, digest in job.facts.digests.items() if key not in dict(own)}
        twins = []
        for contents, runs in others.get((run.backend.name, run.model.name, run.run.seed, run.optim.lr), {}).items():
            changed = dict(own - contents)
            if not changed or not all(map(is_digest, changed.values())):
                continue
            for steps in {one.steps for one in runs.values()} if run.run.epochs else {job.facts.steps}:
                facts = replace(job.facts, steps=steps, digests=weights | dict(contents))
                if (twin := run_id(run, backend, facts, composed.before_site)) in runs:
                    twins.append((runs[twin].age_rank, twin, runs[twin].name, sorted(changed)))
        if twins:
            _, twin, name, changed_keys = max(twins)
            reference = shlex.quote(str(job.directory.with_name(twin)))
            message = (
                f"This is a new run: it differs from {twin} ({name}) only in the contents of "
                f"{' and '.join(changed_keys)}. Use `rlrun resume {reference}` to go on with that one."
            )
            yield note("contents-changed", message, *changed_keys)

    def _read_root(self, root: Path) -> Mapping[_Kind, Mapping[_Contents, Mapping[str, _Existing]]]:
        """As plain JSON, since validating a thousand configs would slow every plan."""
        found: dict[_Kind, dict[_Contents, dict[str, _Existing]]] = defaultdict(lambda: defaultdict(dict))
        try:
            folders = find_runs(root)
        except OSError:  # A launch says what is wrong with the root.
            return found
        for rank, folder in enumerate(folders):
            if folder.path.name in self._planned or is_set_aside(folder.path):
                continue
            with contextlib.suppress(OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
                saved = json.loads((folder.path / RECORD_FILE).read_bytes())
                config = saved["config"]
                kind = config["backend"]["name"], config["model"]["name"], config["run"]["seed"], config["optim"]["lr"]
                existing = _Existing(str(saved["name"]), int(saved["steps"]), rank)
                found[kind][_contents(saved["digests"])][folder.path.name] = existing
        return found


def _contents(digests: Mapping[str, str | None]) -> _Contents:
    """Of the data and the reward, which a native key may name too."""
    return frozenset(pair for pair in digests.items() if not pair[0].startswith(("model.", "run.")))


def check_stored_run(job: Job, composed: Composed) -> Iterator[Finding]:
    folder = RunFolder(job.directory)
    try:
        record = folder.read()
    except RlrunError as problem:  # A damaged record is written again, but a newer one must not be.
        yield from (finding for finding in problem.findings if finding.code == "newer-run-folder")
    else:
        yield from _forgotten_retention(folder, record, composed)


def check_model(job: Job, read: base_model.Digests = base_model.read_digests) -> Iterator[Finding]:
    """A site's path and a folder's lesser files are not in the id, so other weights can find the same folder."""
    try:
        record = RunFolder(job.directory).read()
    except RlrunError:
        return
    if record.marker.saved_step(job.directory) or finished_lengths(job.directory) or record.run.evaluates_only:
        advice = "Put the earlier ones back, or start over with `train --fresh`."
        yield from base_model.check(as_trained(job.run, job.parent, job.directory), record, advice, read)


def _forgotten_retention(folder: RunFolder, record: Record, composed: Composed) -> Iterator[Finding]:
    """These keys are not in the id, so a command that leaves them out finds the same folder."""
    typed, now = {override.key for override in composed.overrides}, composed.run.run
    forgotten = {
        name: before
        for name in ("keep_checkpoints", "keep_every")
        if (before := getattr(record.run.run, name)) != getattr(now, name) and f"run.{name}" not in typed
    }
    whole = whole_checkpoints(folder, record) if forgotten else []
    fates = zip(_pruned(whole, now), _pruned(whole, now.model_copy(update=forgotten)), strict=True)
    if lost := sorted({one for pruned, anyway in fates for one in pruned if one not in anyway}):
        keeping = " ".join(f"run.{name}={format_value(value)}" for name, value in forgotten.items())
        pruning = " ".join(f"run.{name}={format_value(getattr(now, name))}" for name in forgotten)
        message = (
            f"Going on would delete checkpoints that {record.id} has kept so far, at {listed_steps(lost)}. "
            f"Add {keeping} to keep them, or {pruning} to let them go."
        )
        yield error("would-prune", message, *(f"run.{name}" for name in forgotten))


def _pruned(whole: Sequence[Checkpoint], settings: RunSettings) -> tuple[list[Checkpoint], list[Checkpoint]]:
    """At once, and when none of them is among the newest any more."""
    keep, every = settings.keep_checkpoints, settings.keep_every
    return surplus(whole, keep, every), [one for one in whole if keep and not (every and one.step % every == 0)]


Length = tuple[int, int]
"""Steps, or else epochs; the other is 0."""


def stored_lengths(root: str) -> list[Length]:
    """Those of the runs under a root, longest first."""
    found = set()
    for file in Path(root).glob(f"*/{RECORD_FILE}"):
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
            saved = json.loads(file.read_bytes())
            found.add((int(saved["steps"]), 0 if saved["steps"] else int(saved["config"]["run"]["epochs"])))
    return sorted(found, reverse=True)


def check_evaluation(run: Run, backend: Backend) -> Iterator[Finding]:
    if run.evaluates_only and (why := backend.why_not_evaluate(run)):
        message = f"run.steps=0 only evaluates, which {backend.title} cannot do here: {why}."
        yield error("cannot-evaluate", message, "run.steps", fix=["run.steps=1"])


def check_checkpoint(job: Job, backend: Backend) -> Iterator[Finding]:
    """A run that is to go on needs the checkpoint that its marker names."""
    marker, run_dir = job.command.marker, job.directory
    saved = marker.saved_step(run_dir)
    if not (saved or os.path.exists(run_dir)) or saved >= job.facts.steps:
        return
    layout, finished = backend.checkpoint_layout(job.run), max(finished_lengths(run_dir), default=0)
    whole = [one.step for one in layout.whole(run_dir, marker)] if layout else [saved] * bool(saved)
    if job.facts.steps <= finished or saved in whole:
        return
    if whole:
        message = f"The checkpoint of step {saved} is damaged or gone, so {run_dir.name} goes on from step {whole[-1]}."
        yield warning("missing-checkpoint", message, "run.steps")
    elif saved or finished:
        message = (
            f"{run_dir.name} would go on from step {saved or finished}, but that checkpoint is damaged or gone. "
            "Add --fresh, which keeps the present folder beside the new one."
        )
        # With a marker, a fork may have laid its checkpoints out in its own way.
        yield (warning if saved else error)("missing-checkpoint", message, "run.steps")


def check_shorter_twin(
    composed: Composed, backend: Backend, facts: Facts, stored: Iterable[Length]
) -> Iterator[Finding]:
    """Where the length is part of the id, raising it does not do what it does elsewhere."""
    run = composed.run
    for steps, epochs in stored:
        if not (0 < steps < facts.steps if facts.steps else 0 < epochs < (run.run.epochs or 0)):
            continue
        settings = run.run.model_copy(update={"steps": steps or None, "epochs": epochs or None})
        twin = run.model_copy(update={"run": settings})
        identity = run_id(twin, backend, replace(facts, steps=steps), composed.before_site)
        if saved := _newest_step(RunFolder(Path(run.run.root, identity))):
            rest = f"run.steps={facts.steps - saved}" if steps else f"run.epochs={(run.run.epochs or 0) - epochs}"
            message = (
                f"This starts a new run, and does not extend {identity}, which saved step {saved}: "
                f"{why_length_decides(run, backend)}. Use run.init_from={identity}@{saved} {rest} "
                "to go on from its weights."
            )
            yield note("starts-anew", message, "run.steps" if steps else "run.epochs", "run.init_from")
            return


def _newest_step(folder: RunFolder) -> int:
    try:
        return max((one.step for one in whole_checkpoints(folder, folder.read())), default=0)
    except RlrunError:
        return 0
