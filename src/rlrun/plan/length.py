"""What a run's length means: only evaluating, going on from a shorter run, or starting anew beside it."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from rlrun.backends.base import Backend, Facts
from rlrun.config.compose import Composed
from rlrun.config.schema import Run
from rlrun.findings import Finding, RlrunError, error, note, warning
from rlrun.plan.identity import run_id, why_length_decides
from rlrun.store.checkpoints import whole_checkpoints
from rlrun.store.folder import RunFolder
from rlrun.store.freeze import finished_lengths
from rlrun.store.job import Job
from rlrun.store.layout import RECORD_FILE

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
        message = f"run.steps=0 only evaluates, which {backend.title} cannot do here: {why}. Use run.steps=1."
        yield error("cannot-evaluate", message, "run.steps")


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
