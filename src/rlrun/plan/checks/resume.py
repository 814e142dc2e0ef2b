"""Checks of a plan against the runs that already exist: resuming or extending one, or repeating one with `--from`."""

from __future__ import annotations

import contextlib
import json
import os
import re
import shlex
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any, NamedTuple

from rlrun import backends
from rlrun.backends.base import Facts
from rlrun.config.compose import Composed
from rlrun.config.keys import AGENTS, DATA, flatten, holding, like
from rlrun.config.overrides import assignment, format_value, removal
from rlrun.config.replay import Replay
from rlrun.config.schema import RunSettings
from rlrun.config.schema.env import is_url
from rlrun.envs.layout import ENV_FOLDER
from rlrun.findings import Finding, Level, RlrunError, error, finding, needs, note, shell_words, warning
from rlrun.plan.identity import deciding_values, run_id, why_length_decides
from rlrun.plan.install import DIGEST_KEY
from rlrun.plan.types import ResumeState
from rlrun.runtime.checkpoints import Checkpoint, surplus
from rlrun.store import base_model
from rlrun.store.base_model import read_digests
from rlrun.store.checkpoints import as_trained, listed_steps, whole_checkpoints
from rlrun.store.code import Checkouts
from rlrun.store.folder import Record, RunFolder, find_runs
from rlrun.store.freeze import finished_lengths
from rlrun.store.job import Job
from rlrun.store.layout import RECORD_FILE, is_set_aside, rows_folder

_OF_THE_PROCESS = ("backend.variables.", "env.variables.", "backend.entrypoint", "run.secrets")
_KNOWN_BY_CONTENTS = ("model.path", "model.tokenizer", *DATA, *AGENTS, "env.reward", "env.include")
_OF_A_MACHINE = re.compile(r"""(?:^|[\s'"\[=,:])(?:~/|/[\w.-])|^\w+://|oc\.env""")
"""A path, an address, or the reading of a variable."""

_Contents = frozenset[tuple[str, str | None]]
_Kind = tuple[str, str, int, float]
"""A few deciding values, so that a sweep's points need not each be compared with every run."""
_Length = tuple[int, int]
"""Steps, or else epochs; the other is 0."""


class _Existing(NamedTuple):
    """The little that is read of each other run under the root."""

    name: str
    steps: int
    age_rank: int


class StoredRun:
    """The folder that a job would resume, with its run.json read once for all the checks."""

    def __init__(self, job: Job) -> None:
        self.job, self.folder = job, RunFolder(job.directory)
        self.record: Record | None = None
        self.problems: Sequence[Finding] = ()
        try:
            self.record = self.folder.read()
        except RlrunError as problem:
            self.problems = problem.findings

    @cached_property
    def finished_length(self) -> int:
        """The greatest length at which it has been done, or 0. Only a run without a whole checkpoint needs it."""
        return max(finished_lengths(self.job.directory), default=0)


class ExistingRuns:
    """Checks the jobs of one plan against their own folders, the other runs under their root, and `--from`."""

    def __init__(self, jobs: Sequence[Job], replay: Replay | None, *, fresh: bool, allow_changed_code: bool) -> None:
        self._planned, self._replay = {job.id for job in jobs}, replay
        self._fresh, self._allow_changed_code = fresh, allow_changed_code
        self._checkouts, self._digests = Checkouts(), cache(read_digests)
        self._runs_under, self._lengths_under = cache(self._read_root), cache(_stored_lengths)

    def check(self, job: Job, composed: Composed, resume_state: ResumeState) -> Iterator[Finding]:
        if resume_state.state is None:
            yield from self._check_shorter_run(job, composed)
            yield from self._check_changed_contents(job, composed)
        elif not self._fresh:
            stored, will_train = StoredRun(job), resume_state.action != "skip"
            yield from _check_checkpoint(stored)
            yield from self._checkouts.check(job, will_train=will_train, allowed=self._allow_changed_code)
            yield from check_model(stored, self._digests)
            if will_train:
                # A damaged record is written again, but a newer one must not be.
                yield from (problem for problem in stored.problems if problem.code == "newer-run-folder")
                yield from _check_retention(stored, composed)
        if self._replay:
            yield from self._check_replay(job, composed, self._replay)

    def _check_replay(self, job: Job, composed: Composed, replay: Replay) -> Iterator[Finding]:
        yield from _check_same_experiment(job, composed, replay)
        yield from _check_foreign_values(job, composed, replay)
        if replay.folder != job.directory:
            yield from self._checkouts.compare(job, replay.folder)
        elif self._fresh and holding(f"{job.directory}/", dict(flatten(job.run.env.model_dump(exclude={"variables"})))):
            message = (
                f"--fresh would set {job.directory} aside, which has the only copy of the reward or the data. "
                f"Use --from with a copy of it, as made by `cp -r {shlex.quote(str(job.directory))} original`."
            )
            yield error("reward-set-aside", message, "env.reward")

    def _check_shorter_run(self, job: Job, composed: Composed) -> Iterator[Finding]:
        """Note that a longer run does not extend a shorter one, where the length is part of the id."""
        run, facts, backend = composed.run, job.facts, backends.get(job.run.backend.name)
        why = why_length_decides(run, backend)
        if not why:
            return
        for steps, epochs in self._lengths_under(run.run.root):
            if not (0 < steps < facts.steps if facts.steps else 0 < epochs < (run.run.epochs or 0)):
                continue
            shorter = run.with_values({"run.steps": steps or None, "run.epochs": epochs or None})
            shorter_id = run_id(shorter, backend, replace(facts, steps=steps), composed.before_site)
            if saved := _newest_step(RunFolder(Path(run.run.root, shorter_id))):
                key = "run.steps" if steps else "run.epochs"
                rest = facts.steps - saved if steps else (run.run.epochs or 0) - epochs
                message = (
                    f"This starts a new run, and does not extend {shorter_id}, which saved step {saved}: {why}. "
                    "A branch would start from its weights."
                )
                fix = [f"run.init_from={shorter_id}@{saved}", f"{key}={rest}"]
                yield note("starts-anew", message, key, "run.init_from", fix=fix)
                return

    def _check_changed_contents(self, job: Job, composed: Composed) -> Iterator[Finding]:
        """Note an existing run that differs only in its data or reward: with its digests, this run has its id."""
        run, own = composed.run, _contents(job.facts.digests)
        backend, others = backends.get(run.backend.name), self._runs_under(job.directory.parent)
        weights = {key: digest for key, digest in job.facts.digests.items() if key not in dict(own)}
        matches = []
        for contents, runs in others.get((run.backend.name, run.model.name, run.run.seed, run.optim.lr), {}).items():
            changed = dict(own - contents)
            if not changed or not all(map(_is_digest, changed.values())):
                continue
            lengths = {one.steps for one in runs.values()} if run.run.epochs else {job.facts.steps}
            for steps in lengths:
                facts = replace(job.facts, steps=steps, digests=weights | dict(contents))
                other = run_id(run, backend, facts, composed.before_site)
                if other in runs:
                    matches.append((runs[other].age_rank, other, runs[other].name, sorted(changed)))
        if matches:
            _, other, name, changed_keys = max(matches)
            reference = shlex.quote(str(job.directory.with_name(other)))
            message = (
                f"This is a new run: it differs from {other} ({name}) only in the contents of "
                f"{' and '.join(changed_keys)}. Use `rlrun resume {reference}` to resume that one."
            )
            yield note("contents-changed", message, *changed_keys)

    def _read_root(self, root: Path) -> Mapping[_Kind, Mapping[_Contents, Mapping[str, _Existing]]]:
        """Read the root's records as plain JSON, since validating a thousand configs would slow every plan."""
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


def check_model(stored: StoredRun, read: base_model.Digests = read_digests) -> Iterator[Finding]:
    """Refuse to resume a job with other weights or another tokenizer than it began with."""
    # A site's path and a folder's lesser files are not in the id, so other weights can find the same folder.
    job, record = stored.job, stored.record
    if record and (record.marker.saved_step(job.directory) or stored.finished_length or record.run.evaluates_only):
        advice = "Put the earlier ones back, or start over with `train --fresh`."
        yield from base_model.check(as_trained(job.run, job.parent, job.directory), record, advice, read)


def _check_checkpoint(stored: StoredRun) -> Iterator[Finding]:
    """Check that a run that is to be resumed has the checkpoint that its marker names."""
    job = stored.job
    marker, run_dir = job.command.marker, job.directory
    saved = marker.saved_step(run_dir)
    if saved >= job.facts.steps:
        return
    if layout := backends.get(job.run.backend.name).checkpoint_layout(job.run):
        whole = [one.step for one in layout.whole(run_dir, marker)]
    else:
        whole = [saved] if saved else []
    if saved in whole or job.facts.steps <= stored.finished_length:
        return
    if whole:
        message = f"The checkpoint of step {saved} is damaged or gone, so {run_dir.name} resumes from step {whole[-1]}."
        yield warning("missing-checkpoint", message, "run.steps")
    elif step := saved or stored.finished_length:
        message = (
            f"{run_dir.name} would resume from step {step}, but that checkpoint is damaged or gone. "
            "Add --fresh, which keeps the present folder beside the new one."
        )
        # With a marker, a fork may have laid its checkpoints out in its own way.
        level: Level = "warning" if saved else "error"
        yield finding(level, "missing-checkpoint", message, "run.steps")


def _check_retention(stored: StoredRun, composed: Composed) -> Iterator[Finding]:
    """Refuse a resume that would prune checkpoints that the run has kept.

    The retention keys are not in the id, so a command that leaves them out finds the same folder.
    """
    if stored.record is None:
        return
    before, now = stored.record.run.run, composed.run.run
    typed = {override.key for override in composed.overrides}
    forgotten = {
        name: getattr(before, name)
        for name in ("keep_checkpoints", "keep_every")
        if getattr(before, name) != getattr(now, name) and f"run.{name}" not in typed
    }
    whole = whole_checkpoints(stored.folder, stored.record) if forgotten else []
    outcomes = zip(_pruned(whole, now), _pruned(whole, now.model_copy(update=forgotten)), strict=True)
    if lost := sorted({one for pruned, anyway in outcomes for one in pruned if one not in anyway}):
        message = f"Resuming would delete checkpoints that {stored.record.id} has kept so far, at {listed_steps(lost)}."
        keep = [assignment(f"run.{name}", value) for name, value in forgotten.items()]
        prune = shell_words(assignment(f"run.{name}", getattr(now, name)) for name in forgotten)
        keys = [f"run.{name}" for name in forgotten]
        yield error("would-prune", message, *keys, fix=keep, otherwise=f"{prune} to delete them")


def _pruned(whole: Sequence[Checkpoint], settings: RunSettings) -> tuple[list[Checkpoint], list[Checkpoint]]:
    """Return the checkpoints that are pruned at once, and those pruned when none is among the newest any more."""
    keep, every = settings.keep_checkpoints, settings.keep_every
    return surplus(whole, keep, every), [one for one in whole if keep and not (every and one.step % every == 0)]


def _contents(digests: Mapping[str, str | None]) -> _Contents:
    """Select the digests of the data and the reward, which a native key may name too."""
    return frozenset(pair for pair in digests.items() if not pair[0].startswith(("model.", "run.")))


def _stored_lengths(root: str) -> list[_Length]:
    """Return the lengths of the runs under a root, longest first."""
    found = set()
    for file in Path(root).glob(f"*/{RECORD_FILE}"):
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
            saved = json.loads(file.read_bytes())
            found.add((int(saved["steps"]), 0 if saved["steps"] else int(saved["config"]["run"]["epochs"])))
    return sorted(found, reverse=True)


def _newest_step(folder: RunFolder) -> int:
    try:
        return max((one.step for one in whole_checkpoints(folder, folder.read())), default=0)
    except RlrunError:
        return 0


def _check_foreign_values(job: Job, composed: Composed, replay: Replay) -> Iterator[Finding]:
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
        if key.startswith(_OF_THE_PROCESS)
        or is_url(str(value))
        or (like(key) not in _KNOWN_BY_CONTENTS and _OF_A_MACHINE.search(str(value)))
        if is_in_effect(key, value)
    }
    if foreign:
        listed = ", ".join(f"{key}={format_value(value)}" for key, value in foreign.items())
        message = f"The record brings its author's paths, variables or entry point: {listed}."
        fix = map(removal, foreign)
        yield warning("from-another-machine", message, *foreign, fix=fix, otherwise="the values that you want")


def _check_same_experiment(job: Job, composed: Composed, replay: Replay) -> Iterator[Finding]:
    """Report where the run that `--from` plans is not the one that its record describes."""
    digests = job.facts.digests
    yield from _check_same_fork(job, replay)
    contents = [key for key, digest in digests.items() if key != DIGEST_KEY and digest != replay.digests.get(key)]
    if not all(_is_digest(digests[key]) for key in contents):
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
    fixes |= {key: _original_rows(key, replay) or f"{key}=PATH" for key in contents}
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


def _original_rows(key: str, replay: Replay) -> str | None:
    split, env = key.removeprefix("env.").removesuffix("_data"), replay.run.env
    names = {"train": [*env.training_sets], "eval": [*env.held_out_sets]}.get(split, [])
    folders = {name: replay.folder / ENV_FOLDER / rows_folder(split, name) for name in names}
    kept = {name: str(folder) for name, folder in folders.items() if os.path.isdir(folder)}
    return assignment(key, kept.get("", kept)) if kept else None


def _check_same_fork(job: Job, replay: Replay) -> Iterator[Finding]:
    theirs, ours = replay.run.backend, job.run.backend
    if theirs.name != ours.name or replay.digests.get(DIGEST_KEY) == job.facts.digests.get(DIGEST_KEY):
        return
    if DIGEST_KEY in replay.digests and not job.run.installed:
        message = (
            f"{replay.id} was planned for its author's own {theirs.name} {theirs.version}, in "
            f"{theirs.checkout or theirs.python}. Add backend.checkout=PATH, with a copy of that."
        )
        yield needs("missing-path", message, "backend.checkout")
    else:
        message = f"This {ours.name} has other keys or defaults than the one that {replay.id} was planned for."
        yield warning(
            "not-the-original", message, "backend.checkout", otherwise="backend.checkout=PATH for the same one"
        )


def _is_digest(text: str | None) -> bool:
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
