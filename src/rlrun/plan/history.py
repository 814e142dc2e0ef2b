"""What the runs that already exist have to say about a plan."""

from __future__ import annotations

import contextlib
import json
import shlex
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

from rlrun import backends
from rlrun.config.compose import Composed
from rlrun.config.replay import Replay
from rlrun.findings import Finding, error, note
from rlrun.plan import going_on
from rlrun.plan.departures import brought_along, departures, is_digest
from rlrun.plan.identity import run_id
from rlrun.plan.standing import Standing
from rlrun.store.base_model import read_digests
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
        self._digests = cache(read_digests)

    def check(self, job: Job, composed: Composed, standing: Standing) -> Iterator[Finding]:
        if standing.state is None:
            yield from self._other_contents(job, composed)
        elif not self._fresh:
            will_train = standing.action != "skip"
            yield from self._checkouts.check(job, will_train=will_train, allowed=self._allow_changed_code)
            yield from going_on.check_model(job, self._digests)
            yield from going_on.check(job, composed) if will_train else ()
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
