"""Read a script, write its experiment, plan that, and compare."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from rlrun import backends
from rlrun.backends.importing import readers
from rlrun.config import keys
from rlrun.config.catalog import SUFFIXES, SWEEP
from rlrun.config.overrides import format_value
from rlrun.config.types import Mark
from rlrun.findings import Finding, RlrunError, by_severity, count, error, needs, note, warning
from rlrun.importer import checkout, presets, round_trip, script
from rlrun.importer.checkout import Tree
from rlrun.importer.document import Document, MissingValue
from rlrun.importer.draft import Draft, make_draft
from rlrun.importer.launch import Script
from rlrun.importer.shell.source import unreadable
from rlrun.plan.planner import make_plan, open_catalog
from rlrun.plan.types import Plan, PlannedRun, Request

_MATHS = [key for key in keys.unmarked(Mark.NO_MATHS) if key.startswith(("algorithm.", "rollout.", "optim."))]


@dataclass(frozen=True, kw_only=True)
class Import:
    """A request to import one script: the options of `rlrun import`."""

    script: str
    arguments: Sequence[str] = ()
    variables: Mapping[str, str] = field(default_factory=dict)
    name: str | None = None
    config_dir: str = "conf"
    version: str | None = None
    checkout: str | None = None
    line: int | None = None
    overwrite: bool = False


@dataclass(frozen=True)
class Imported:
    """The result of an import: the files written, their plan, and how it compares with the script."""

    name: str
    files: Sequence[Path]
    backend: str
    version: str
    checkout: str | None
    """The tree that the keys and defaults were read from."""
    overrides: Sequence[str]
    """The arguments that `train` needs to run it."""
    script_args: Sequence[Sequence[str]]
    plan: Plan
    lines: Sequence[round_trip.Line]
    """The first run's comparison, and the lines of other runs that have another verdict."""
    to_fill: Sequence[MissingValue]
    findings: Sequence[Finding]

    def to_json(self) -> dict[str, Any]:
        differences = [line._asdict() for line in self.lines if line.verdict in round_trip.DIFFERENCES]
        return {
            "experiment": self.name,
            "files": list(map(str, self.files)),
            "backend": self.backend,
            "version": self.version,
            "checkout": self.checkout,
            "command": ["train", *self.overrides],
            "script_args": self.script_args,
            "same": [line.name for line in self.lines if line.verdict == "same"],
            "differences": differences,
            "to_fill": [value._asdict() for value in self.to_fill],
            "runs": [run.job.to_json() for run in self.plan.runs],
            "findings": [finding.to_json() for finding in self.findings],
        }


def import_script(request: Import) -> Imported:
    """Import a script as an experiment. If this raises RlrunError, nothing was written."""
    name = request.name
    if name is None:
        name = presets.slug(Path(request.script).stem) or "imported"
    if not re.fullmatch(r"\w[\w.-]{0,99}", name, re.ASCII) or name.endswith(SUFFIXES) or name == "null":
        message = f"{format_value(name)} cannot name an experiment. Add --name with letters, digits and `_`."
        raise RlrunError(error("usage", message))
    read, tree = _read(request)
    drafts = _drafts(read, name, tree or request.version)
    document = Document(name, drafts, read)
    folder, sweep = Path(os.path.expanduser(request.config_dir)), document.sweep()
    texts = {folder / "experiment" / f"{name}.yaml": document.experiment()}
    if sweep:
        texts[folder / SWEEP / f"{name}.yaml"] = sweep
    _write(texts, overwrite=request.overwrite)

    choice = f"{SWEEP if sweep else 'experiment'}={name}"
    dummy_values = {key: value for draft in drafts for key, value in draft.dummy_values.items()}
    fills = [
        f"~{key}" if key.startswith("native.") else f"{key}={format_value(value)}"
        for key, value in dummy_values.items()
    ]
    plan = make_plan(Request(overrides=[choice, *fills], config_dirs=[str(folder)]))
    lines: dict[tuple[str, str], round_trip.Line] = {}
    for draft, point in zip(drafts, document.points, strict=True):
        known = {key: value for key, value in point.items() if key not in dummy_values}
        run = next((run for run in plan.runs if _has_values(run, known)), None)
        if run is not None:
            compared = round_trip.compare(draft, run.job, document.shown)
            lines = {(line.name, line.verdict): line for line in compared} | lines
    found = [
        *read.findings,
        *(finding for draft in drafts for finding in draft.findings),
        *_import_findings(drafts[0], list(lines.values()), document),
        *_plan_findings(plan, drafts, document),
    ]
    return Imported(
        name,
        list(texts),
        drafts[0].launch.backend,
        drafts[0].version,
        tree.checkout if tree else None,
        [choice, *([] if folder.absolute() == Path("conf").absolute() else ["--config-dir", str(folder)])],
        [_script_args(draft, read) for draft in drafts],
        plan,
        list(lines.values()),
        list(document.to_fill.values()),
        by_severity(replace(finding, message=read.unknowns.shown(finding.message)) for finding in found),
    )


def _read(request: Import) -> tuple[Script, Tree | None]:
    """Evaluate the script where its author would start it, and find its framework."""
    if request.checkout and request.version:
        raise RlrunError(
            error("usage", "--checkout and --backend-version both say what the script was written for. Give one.")
        )
    given = Path(os.path.abspath(os.path.expanduser(request.checkout))) if request.checkout else None
    if given and not os.path.isdir(given):
        raise RlrunError(error("usage", f"--checkout is {given}, which is not a folder."))
    root = given or checkout.repository_of(request.script)

    def read_in(directory: Path | str | None) -> tuple[Script, Tree | None]:
        start = str(directory) if directory else None
        read = script.read(request.script, request.arguments, request.variables, line=request.line, directory=start)
        if request.version:
            return read, None
        return read, checkout.find_tree(read.launches[0], request.script, root, is_given=bool(given))

    # From outside its repository, a script's relative paths would lead nowhere.
    is_outside = (
        root and Path(os.path.abspath(request.script)).is_relative_to(root) and not Path.cwd().is_relative_to(root)
    )
    read, tree = read_in(root if is_outside else None)
    if is_outside and tree and read.launches[0].directory == str(root) != tree.checkout:
        read, tree = read_in(tree.checkout)
    if given and tree is None:
        title = backends.get(read.launches[0].backend).title
        message = (
            f"--checkout is {given}, which holds no copy of {title}. Name the fork's folder, or add --backend-version."
        )
        raise RlrunError(error("usage", message))
    return read, tree


def _drafts(read: Script, name: str, origin: Tree | str | None) -> list[Draft]:
    catalog, first = open_catalog(), read.launches[0]
    versions = backends.get(first.backend).support
    if isinstance(origin, str) and origin not in versions:
        message = f"--backend-version is {origin}, but {first.backend} has {', '.join(map(str, versions))}."
        raise RlrunError(error("usage", message))
    if any(launch.backend != first.backend for launch in read.launches):
        raise unreadable(first.place, "this command starts different frameworks in turn. Import a copy with one.")
    fitting = [] if origin else readers()[first.backend].fitting(first.entrypoint, first.words)
    origin = origin or fitting[0]
    drafts = [make_draft(launch, read, name, catalog, origin) for launch in read.launches]
    if any(draft.options["model"] != drafts[0].options["model"] for draft in drafts):
        drafts = [make_draft(draft.launch, read, name, catalog, origin, any_model=True) for draft in drafts]
    if fitting and len(versions) > 1:
        others = [make_draft(first, read, name, catalog, version) for version in fitting[1:]]
        _ask_where_versions_differ(drafts, others)
    return drafts


def _ask_where_versions_differ(drafts: Sequence[Draft], others: Sequence[Draft]) -> None:
    """Say which versions fit. Where their defaults give other maths, leave the key to the user."""
    first, every = drafts[0], [drafts[0], *others]
    title, listed = backends.get(first.launch.backend).title, ", ".join(draft.version for draft in every)
    message = (
        f"The arguments fit {title} {listed}, and the experiment is for {first.version}. If the script is for another, "
        "import it with --checkout DIR or --backend-version VERSION."
    )
    first.findings.append(note("dialect-recognised", message, "backend.version"))
    for key in _MATHS:
        by_value = defaultdict(list)
        for draft in every:
            if key not in draft.unknown:
                by_value[format_value(draft.values.get(key, keys.DEFAULTS[key]))].append(draft.version)
        if len(by_value) > 1 and key not in first.unknown:
            answers = ", and ".join(f"{value} on {title} {' or '.join(names)}" for value, names in by_value.items())
            for draft in drafts:
                draft.leave_open(key, f"is {answers}")


def _write(texts: Mapping[Path, str], *, overwrite: bool) -> None:
    for path in (path.with_suffix(suffix) for path in texts for suffix in SUFFIXES):
        if not overwrite and os.path.lexists(path):
            message = f"{path} exists, and is left as it is. Add --force, or another --name."
            raise RlrunError(error("file-exists", message))
    for path, text in texts.items():
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(text.encode(errors="replace"))
        except OSError as problem:
            raise RlrunError(error("not-written", f"{path} was not written: {problem.strerror}.")) from problem


def _has_values(run: PlannedRun, values: Mapping[str, Any]) -> bool:
    return all(run.composed.settings.values.get(key) == value for key, value in values.items())


def _script_args(draft: Draft, read: Script) -> list[str]:
    """Return the trainer's arguments as bash would pass them, with variables in place of secrets."""
    words, hidden, flag = [], draft.arguments.secrets, ""
    for word in draft.launch.words:
        name, equals, _ = word.partition("=")
        flag = word[2:] if word.startswith("--") else flag
        nested = (hidden[key] for key in hidden if key.startswith(f"{name.lstrip('+')}."))
        variable = hidden.get(name.lstrip("+-")) or next(nested, None)
        if equals and variable:
            word = f"{name}=${variable}"
        elif flag in hidden and not word.startswith("--"):
            word = f"${hidden[flag]}"
        words.append(read.unknowns.shown(word))
    return words


def _import_findings(draft: Draft, lines: Sequence[round_trip.Line], document: Document) -> Iterator[Finding]:
    backend = backends.get(draft.launch.backend)
    for value in document.to_fill.values():
        yield needs("to-fill-in", f"{value.key} is unknown. {value.place}: {value.reason}. {value.fix}", value.key)
    if names := [line.name for line in lines if line.verdict in ("lost", "changed")]:
        message = f"The experiment differs from the script in {count(len(names), 'argument')}: {', '.join(names)}."
        yield warning("import-differs", message)
    entrypoint, installed = draft.values.get("backend.entrypoint"), draft.state.installed
    if entrypoint and not (installed and installed.entrypoint):
        message = f"The defaults are those of {backend.title} {draft.version}. Check that {entrypoint} has no others."
        yield note("fork-defaults", message, "backend.entrypoint")


def _plan_findings(plan: Plan, drafts: Sequence[Draft], document: Document) -> Iterator[Finding]:
    """Yield the plan's findings, except those about dummy values, each with the script's line if it has one."""
    draft = drafts[0]
    reported = {*document.to_fill, *(one.native_key(name) for one in drafts for name in one.refused)}
    places = {draft.native_key(name): place for name, place in draft.arguments.places.items()}
    for finding in plan.all_findings():
        if plan.runs and not reported.isdisjoint(finding.keys):
            continue
        if finding.code == "layout-not-divisible" and reported & {"hardware.nodes", "hardware.gpus_per_node"}:
            continue
        place = next((places[key] for key in finding.keys[:1] if key in places), None)
        yield replace(finding, message=f"{place}: {finding.message}") if place else finding
