"""Planning a run that starts from another's weights."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from rlrun import backends
from rlrun.backends.base import Backend, Facts
from rlrun.backends.weights import WeightsKey
from rlrun.config.architecture import differing_size
from rlrun.config.compose import Composed
from rlrun.config.layers import Rank
from rlrun.config.overrides import assignment
from rlrun.config.schema import Run
from rlrun.findings import Finding, RlrunError, error, needs, note, warning
from rlrun.plan.identity import ID_LENGTH
from rlrun.probe.needs import Need
from rlrun.runtime import inheritance
from rlrun.store.checkpoints import Parent, Source, choose_checkpoint, read_parent, split_reference
from rlrun.store.folder import Record, RunFolder
from rlrun.store.inheritance import can_convert, has_inherited
from rlrun.store.layout import shown_id
from rlrun.store.select import select_run

KEY = "run.init_from"
_FULL_ID = re.compile(rf"[0-9a-f]{{{ID_LENGTH}}}(\.old[0-9]+)?")


@dataclass(frozen=True)
class Origin:
    """The run and the step that `run.init_from` names."""

    id: str
    step: int
    found: tuple[RunFolder, Record] | None
    """None if it is not under this root. An id and a step still give the branch its id."""
    chosen_as: str | None = None
    """`newest` or `best`, where no step was given."""

    @property
    def reference(self) -> str:
        return f"{self.id}@{self.step}"


@dataclass(frozen=True)
class Start:
    """The weights that a run starts from. For a run that is no branch, it changes nothing."""

    parent: Parent | None = None
    source: Source | None = None
    """The checkpoint to take, unless the branch has it already."""
    findings: Sequence[Finding] = ()

    def needs(self, of_backend: Iterable[Need]) -> Iterator[Need]:
        """Return the backend's needs but for the weights, which the launch puts in place."""
        return (need for need in of_backend if not (self.parent and getattr(need, "key", "") == self.parent.key))


def find_origin(reference: str, root: str) -> Origin:
    name, step = split_reference(os.path.expanduser(reference))
    is_here = os.path.exists(name) or os.path.exists(Path(root, name))
    if isinstance(step, int) and step and _FULL_ID.fullmatch(name) and not is_here:
        return Origin(name, step, None)
    try:
        folder = select_run(name, lambda: Path(root))
        record = folder.read()
        saved = step if step and isinstance(step, int) else choose_checkpoint(folder, record, step, KEY).step
    except RlrunError as problem:
        raise RlrunError(*(replace(finding, keys=(KEY,)) for finding in problem.findings)) from problem
    chosen_as = None if isinstance(step, int) else step or "newest"
    return Origin(shown_id(folder.path, record.id), saved, (folder, record), chosen_as)


def labels(run: Run, axes: Sequence[str]) -> Iterator[str]:
    """Yield the labels that keep a default name apart from the parent's, by which the parent may be referred to."""
    if run.run.init_from and KEY not in axes:
        yield f"from-{run.run.init_from.replace('@', '-')}"
    if run.evaluates_only and "run.steps" not in axes:
        yield "eval"


def plan_start(origin: Origin | None, composed: Composed, facts: Facts, run_dir: Path, *, fresh: bool) -> Start:
    if origin is None:
        return Start()
    run, backend = composed.run, backends.get(composed.run.backend.name)
    findings = [*_check_model(origin, composed, facts), *_notes(origin, run)]
    recorded = read_parent(run_dir) if has_inherited(run_dir) and not fresh else None
    findings += _check_retrained(origin, recorded)
    if recorded and recorded.weights(run_dir).exists():
        return Start(recorded, None, findings)
    try:
        parent, source = _parent_checkpoint(origin, run, backend, run_dir)
    except RlrunError as problem:
        if recorded and can_convert(run_dir):
            return Start(recorded, None, findings)
        placeholder = Parent(origin.id, origin.step, origin.id, "", backend.starts_from[0])
        return Start(placeholder, None, [*findings, *problem.findings])
    return Start(replace(parent, training=recorded.training) if recorded else parent, source, findings)


def _check_retrained(origin: Origin, recorded: Parent | None) -> Iterator[Finding]:
    """Warn if the parent was retrained, as by --fresh, so that the same id and step stand for other weights."""
    trainings = {recorded.training, origin.found[1].training} if recorded and origin.found else set()
    if len(trainings - {None}) > 1:
        message = (
            f"{origin.id} has been retrained since this run took its weights, which are still the earlier ones. "
            "Add --fresh to start from the new ones."
        )
        yield warning("parent-started-over", message, KEY)


def _parent_checkpoint(origin: Origin, run: Run, backend: Backend, run_dir: Path) -> tuple[Parent, Source]:
    if origin.found is None:
        message = (
            f"{KEY} is {origin.reference}, but {run.run.root} has no run {origin.id}. Copy its folder there, "
            f"or use {KEY}=FOLDER@{origin.step}."
        )
        raise RlrunError(needs("missing-parent", message, KEY))
    folder, record = origin.found
    source = Source.of(folder, origin.step, KEY)
    key = _weights_key(origin, backends.get(record.run.backend.name), backend)
    if key == "model.path":
        source = _convertible(source, run, run_dir)
    return Parent(origin.id, origin.step, record.name, str(folder.path), key, record.training), source


def _weights_key(origin: Origin, theirs: Backend, ours: Backend) -> WeightsKey:
    if theirs.saves_as and theirs.saves_as in ours.starts_from:
        return theirs.saves_as
    if "model.path" in ours.starts_from:
        return "model.path"
    key = ours.starts_from[0]
    message = (
        f"{origin.id} was trained by {theirs.title}, but {ours.title} starts only from {key}. Write its weights out "
        f"with `rlrun export {origin.reference} DIR`, convert those with the framework's tools, and use "
        f"{KEY}=null {key}=FOLDER."
    )
    raise RlrunError(error("cannot-branch", message, KEY, "backend.name"))


def _convertible(source: Source, run: Run, run_dir: Path) -> Source:
    """Find an install that converts the checkpoint: the parent's, or else the branch's if of the same framework."""
    theirs = source.run.backend
    if not source.has_its_interpreter() and not run.launcher.properties.install_is_remote:
        if theirs.name != run.backend.name:
            message = (
                f"Converting the checkpoint of {source.run_dir.name} takes its backend's install, "
                f"{theirs.container or theirs.python}, which is not on this machine. Write its weights out with "
                f"`rlrun export`, and use {KEY}=null model.path=DIR."
            )
            raise RlrunError(needs("missing-path", message, KEY))
        install = {"backend": run.backend, "backend.version": theirs.version, "backend.engine": theirs.engine}
        source = replace(source, run=source.run.with_values(install))
    try:
        source.converter(run_dir / inheritance.MODEL)
    except RlrunError as problem:
        message = f"A branch of {source.run_dir.name} needs its weights as a Hugging Face model. {problem}"
        raise RlrunError(error("cannot-branch", message, KEY)) from problem
    return source


def _check_model(origin: Origin, composed: Composed, facts: Facts) -> Iterator[Finding]:
    """Check that the branch describes its parent's model, since the checks and some frameworks go by that."""
    if origin.found is None:
        return
    record = origin.found[1]
    ours, theirs = composed.run.model, record.run.model
    digest, layer = facts.digests.get("model.path"), composed.settings.origins.get("model.path")
    has_same_path = ours.path and ours.path == theirs.path
    has_same_digest = digest and digest == record.digests.get("model.path")
    is_same_preset = ours.name == theirs.name and (layer is None or layer.rank in (Rank.PACKAGED, Rank.SITE))
    if not (has_same_path or has_same_digest or is_same_preset):
        fix = [f"model={theirs.name}"]
        if theirs.path:
            fix.append(assignment("model.path", theirs.path))
        message = f"{origin.id} trained {theirs.path or theirs.name}, but this run describes {ours.path or ours.name}."
        yield error("parent-is-another-model", message, KEY, "model.name", "model.path", fix=fix)
    elif size := differing_size(ours.architecture, theirs.architecture):
        key, value = f"model.architecture.{size}", getattr(theirs.architecture, size)
        message = f"{key} is {composed.run.value(key)}, but {value} in the weights of {origin.id}."
        yield error("parent-is-another-model", message, KEY, key, fix=[f"{key}={value}"])
    elif theirs.from_scratch and facts.digests.get("env.train_data") != record.digests.get("env.train_data"):
        message = f"The tokenizer of {origin.id} was made from its data's words, and knows no others."
        yield warning("parent-has-other-words", message, KEY, "env.train_data")


def _notes(origin: Origin, run: Run) -> Iterator[Finding]:
    if origin.chosen_as:
        message = (
            f"The {origin.chosen_as} checkpoint of {origin.id} is at step {origin.step}; once that is another, this "
            "command starts another run."
        )
        yield note("newest-checkpoint", message, KEY, fix=[f"{KEY}={origin.reference}"])
    if run.algorithm.uses_reference and not run.evaluates_only:
        message = (
            f"The KL reference is {origin.id} at step {origin.step}, where this run starts, and not "
            f"{run.model.path or run.model.name}."
        )
        yield note("kl-reference", message, KEY, "algorithm.kl_beta")
