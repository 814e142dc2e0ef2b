"""Checks of a `train --from`: whether it is the recorded experiment, and what else the record brings."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rlrun import backends
from rlrun.backends.base import Facts
from rlrun.config.compose import Composed
from rlrun.config.keys import flatten
from rlrun.config.overrides import assignment, format_value, removal
from rlrun.config.replay import Replay
from rlrun.findings import Finding, note, shell_words, warning
from rlrun.plan.identity import deciding_values
from rlrun.store.job import Job

_OF_THE_PROCESS = ("backend.variables.", "env.variables.", "backend.entrypoint", "run.secrets")
_KNOWN_BY_CONTENTS = ("model.path", "model.tokenizer", "env.train_data", "env.eval_data", "env.reward", "env.include")
_OF_A_MACHINE = re.compile(r"""(?:^|[\s'"\[=,:])(?:~/|/[\w.-])|^\w+://|oc\.env""")
"""A path, an address, or the reading of a variable."""


def check_foreign_values(job: Job, composed: Composed, replay: Replay) -> Iterator[Finding]:
    """Warn of the record's paths, variables and entry point. A launch prints no command, so they would go unseen."""
    if replay.folder == replay.home == job.directory.with_name(replay.id):
        return  # It was planned for this very root.

    def is_in_effect(key: str, value: Any) -> bool:
        origin = composed.settings.origins.get(key)
        leads_search_path = str(composed.settings.get(key)).startswith(f"{value}{os.pathsep}")
        return origin is not None and (origin.where == replay.where or leads_search_path)

    foreign = {
        key: value
        for key, value in replay.unfamiliar.items()
        if key.startswith(_OF_THE_PROCESS) or (key not in _KNOWN_BY_CONTENTS and _OF_A_MACHINE.search(str(value)))
        if is_in_effect(key, value)
    }
    if foreign:
        listed = ", ".join(f"{key}={format_value(value)}" for key, value in foreign.items())
        message = f"The record brings its author's paths, variables or entry point: {listed}."
        fix = map(removal, foreign)
        yield warning("from-another-machine", message, *foreign, fix=fix, otherwise="the values that you want")


def check_differences(job: Job, composed: Composed, replay: Replay) -> Iterator[Finding]:
    """Report where the run that `--from` plans is not the one that its record describes."""
    digests = job.facts.digests
    contents = [key for key, digest in digests.items() if digest != replay.digests.get(key)]
    if not all(is_digest(digests[key]) for key in contents):
        return  # An input that cannot be read here has its own finding.
    typed = {override.key for override in composed.overrides if override.where != replay.where}
    values = _other_values(job, composed, replay)
    if job.id == replay.id:
        edited = {key: theirs for key, (theirs, _) in values.items() if not typed & {key, "run.epochs"}}
        if edited:
            message = f"The `config` {replay.where} has been edited, which changes nothing: only overrides do."
            fix = [assignment(key, value) for key, value in edited.items()]
            yield warning("not-the-original", message, *edited, fix=fix)
        return
    fixes = {key: assignment(key, theirs) for key, (theirs, _) in values.items()}
    fixes |= {key: f"{key}=PATH" for key in contents}
    if not fixes:
        return
    listed = [
        f"{key} ({format_value(theirs)} there, {format_value(ours)} here)" for key, (theirs, ours) in values.items()
    ]
    listed += (f"the contents of {key}" for key in contents)
    message = f"This is another experiment than {replay.id}: it differs in {', '.join(listed)}."
    asked = {key.partition(".")[0] for key in typed} - {"launcher", "wandb"}
    if asked and all(asked & {key.partition(".")[0], "backend"} for key in contents):
        yield note("not-the-original", message, *fixes)
    elif contents:  # Only the user knows each PATH.
        yield warning("not-the-original", message, *fixes, otherwise=f"{shell_words(fixes.values())} for the same one")
    else:
        yield warning("not-the-original", message, *fixes, fix=fixes.values())


def is_digest(text: str | None) -> bool:
    """Tell a digest from the placeholder of a file that cannot be read yet."""
    return re.fullmatch(r"[0-9a-f]{32,}", text or "") is not None


def _other_values(job: Job, composed: Composed, replay: Replay) -> dict[str, tuple[Any, Any]]:
    """Return the recorded and the planned value of each key that decides the result, and that no site gave."""
    deciding = {"run.steps"}
    for run, facts in ((job.run, job.facts), (replay.run, Facts(replay.steps, None, replay.digests))):
        found = deciding_values(run, backends.get(job.run.backend.name), facts, {})
        deciding |= {re.sub(r"^native\.", f"native.{run.backend.name}.", key) for key in found}
    theirs, ours = (dict(flatten(run.model_dump())) for run in (replay.run, job.run))
    return {
        key: (theirs.get(key), ours.get(key))
        for key in sorted(deciding - {*composed.before_site, *replay.from_site})
        if _without_folder(theirs.get(key), replay.home) != _without_folder(ours.get(key), job.directory)
    }


def _without_folder(value: Any, run_dir: Path) -> Any:
    return value.replace(str(run_dir), "") if isinstance(value, str) else value
