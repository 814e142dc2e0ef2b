"""What a launch would destroy or falsify in the folder of a run that it goes on with."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from rlrun.config.compose import Composed
from rlrun.config.overrides import spell
from rlrun.config.schema import RunSettings
from rlrun.findings import Finding, RlrunError, error
from rlrun.runtime.checkpoints import Checkpoint
from rlrun.runtime.retention import surplus
from rlrun.store import base_model
from rlrun.store.checkpoints import listed_steps, whole_checkpoints
from rlrun.store.folder import Record, RunFolder
from rlrun.store.freeze import finished_lengths
from rlrun.store.job import Job
from rlrun.store.parent import as_trained


def check(job: Job, composed: Composed) -> Iterator[Finding]:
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
        keeping = " ".join(f"run.{name}={spell(value)}" for name, value in forgotten.items())
        pruning = " ".join(f"run.{name}={spell(getattr(now, name))}" for name in forgotten)
        message = (
            f"Going on would delete checkpoints that {record.id} has kept so far, at {listed_steps(lost)}. "
            f"Add {keeping} to keep them, or {pruning} to let them go."
        )
        yield error("would-prune", message, *(f"run.{name}" for name in forgotten))


def _pruned(whole: Sequence[Checkpoint], settings: RunSettings) -> tuple[list[Checkpoint], list[Checkpoint]]:
    """At once, and when none of them is among the newest any more."""
    keep, every = settings.keep_checkpoints, settings.keep_every
    return surplus(whole, keep, every), [one for one in whole if keep and not (every and one.step % every == 0)]
