"""What the runs that already exist have to say about a plan."""

from __future__ import annotations

import contextlib
import json
import re
import shlex
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from rlrun import backends
from rlrun.backends.base import Facts
from rlrun.config.compose import Composed
from rlrun.config.keys import flatten
from rlrun.config.overrides import spell
from rlrun.config.replay import Replay
from rlrun.findings import Finding, error, note, warning
from rlrun.plan.identity import deciding_values, run_id
from rlrun.plan.standing import Standing
from rlrun.store.code import Checkouts
from rlrun.store.folder import find_runs
from rlrun.store.job import Job
from rlrun.store.layout import RECORD_FILE, is_set_aside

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

    def check(self, job: Job, composed: Composed, standing: Standing) -> Iterator[Finding]:
        if standing.state is None:
            yield from self._other_contents(job, composed)
        elif not self._fresh:
            will_train = standing.action != "skip"
            yield from self._checkouts.check(job, will_train=will_train, allowed=self._allow_changed_code)
        if self._replay:
            yield from _departures(job, composed, self._replay)
            if self._fresh and str(job.run.env.reward).startswith(f"{job.directory}/"):
                folder = shlex.quote(str(job.directory))
                message = (
                    f"--fresh would set {job.directory} aside, which has the only copy of the reward. "
                    f"Use --from with a copy of it, as made by `cp -r {folder} original`."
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
            if not changed or not all(map(_is_digest, changed.values())):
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
        for rank, folder in enumerate(find_runs(root)):
            if folder.path.name in self._planned or is_set_aside(folder.path):
                continue
            with contextlib.suppress(OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
                saved = json.loads((folder.path / RECORD_FILE).read_bytes())
                config = saved["config"]
                kind = config["backend"]["name"], config["model"]["name"], config["run"]["seed"], config["optim"]["lr"]
                existing = _Existing(str(saved["name"]), int(saved["steps"]), rank)
                found[kind][_contents(saved["digests"])][folder.path.name] = existing
        return found


def _departures(job: Job, composed: Composed, replay: Replay) -> Iterator[Finding]:
    """Why the run that `--from` plans does not have the original's id."""
    if job.id == replay.id or any(finding.level == "needs" for finding in composed.findings):
        return
    backend = backends.get(job.run.backend.name)
    theirs, ours = (dict(flatten(run.model_dump())) for run in (replay.run, job.run))
    deciding = {
        f"native.{run.backend.name}.{key.removeprefix('native.')}" if key.startswith("native.") else key
        for run, facts in ((job.run, job.facts), (replay.run, Facts(replay.steps, None, replay.digests)))
        for key in deciding_values(run, backend, facts, {})
    }
    on_a_site = {*composed.before_site, *replay.from_site}
    differences = {
        key: f"{key} ({spell(theirs.get(key))} there, {spell(ours.get(key))} here)"
        for key in sorted(deciding - on_a_site)
        if _without_folder(theirs.get(key), replay.home) != _without_folder(ours.get(key), job.directory)
    }
    digests = job.facts.digests
    contents = [key for key, digest in digests.items() if _is_digest(digest) and digest != replay.digests.get(key)]
    differences |= {key: f"the contents of {key}" for key in contents}
    if not differences:  # An input is missing here, which has its own finding.
        return
    message = f"This is another experiment than {replay.id}: it differs in {', '.join(differences.values())}."
    asked = {override.key.partition(".")[0] for override in composed.overrides if override.where != replay.where}
    asked -= {"launcher", "wandb"}
    if asked and all(key.partition(".")[0] in asked or "backend" in asked for key in contents):
        yield note("not-the-original", message, *differences)
    else:
        fixes = (f"{key}=ORIGINAL" if key in contents else f"{key}={spell(theirs.get(key))}" for key in differences)
        yield warning("not-the-original", f"{message} Add {shlex.join(fixes)} for the same one.", *differences)


def _without_folder(value: Any, run_dir: Path) -> Any:
    return value.replace(str(run_dir), "") if isinstance(value, str) else value


def _contents(digests: Mapping[str, str | None]) -> _Contents:
    """Of the data and the reward, which a native key may name too."""
    return frozenset(pair for pair in digests.items() if not pair[0].startswith(("model.", "run.")))


def _is_digest(text: str | None) -> bool:
    """And not a stand-in for a file that cannot be read yet."""
    return re.fullmatch(r"[0-9a-f]{32,}", text or "") is not None
