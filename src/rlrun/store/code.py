"""Whether the code that a run would resume with is the code that trained it."""

from __future__ import annotations

import shlex
from functools import cache
from pathlib import Path

from rlrun.findings import Finding, error, note, warning
from rlrun.runtime import code
from rlrun.runtime.state import read_state
from rlrun.store.job import Job
from rlrun.store.submissions import writing_to


class Checkouts:
    """Compares checkouts with runs' records. Each is read once, and only for a run with a checkpoint or a result."""

    def __init__(self) -> None:
        self._code_in = cache(code.code_in)

    def check(self, job: Job, *, will_train: bool, allowed: bool) -> list[Finding]:
        if (change := self._change(job)) is None:
            return []
        before, present = change
        message = f"Run {job.id} was trained with {before} of {job.run.backend.checkout}, which now has {present}."
        start_over = "--fresh" if not job.is_frozen else f"`train --from {shlex.quote(str(job.directory))} --fresh`"
        if not will_train:
            fix = f"Nothing is started. Use {start_over} to train it anew with this code, once it has ended."
            return [warning("trained-with-other-code", f"{message} {fix}", "backend.checkout")]
        if allowed or code.is_allowed(job.directory, present):
            return [note("goes-on-with-other-code", f"{message} It resumes with that.", "backend.checkout")]
        fix = f"Add --allow-changed-code to resume with the new code, or {start_over} to start over."
        return [error("code-changed", f"{message} {fix}", "backend.checkout")]

    def compare(self, job: Job, original: Path) -> list[Finding]:
        """Warn if the original run had other code. The id says nothing of the code, which may differ between sites."""
        present = self._code_in(job.run.backend.checkout) if (original / code.CODE_FILE).exists() else None
        if (before := code.replaced_code(original, present)) is None:
            return []
        message = (
            f"The original was trained with {before}, and {job.run.backend.checkout} has {present}. "
            "Use backend.checkout=PATH to name a checkout of that commit."
        )
        return [warning("trained-with-other-code", message, "backend.checkout")]

    def allow(self, job: Job) -> None:
        """Allow resuming with the code as it is now. An edit while the run is queued stops it again."""
        if change := self._change(job):
            with writing_to(job.directory):
                code.allow(job.directory, change[1])

    def _change(self, job: Job) -> tuple[code.Code, code.Code] | None:
        has_evaluated = job.run.evaluates_only and read_state(job.directory).state == "done"
        if job.run.backend.checkout is None or not (has_evaluated or job.command.marker.saved_step(job.directory)):
            return None
        present = self._code_in(job.run.backend.checkout)
        before = code.replaced_code(job.directory, present)
        return (before, present) if before and present else None
