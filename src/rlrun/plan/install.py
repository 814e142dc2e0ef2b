"""The user's own install of a framework: where its source is, what keys it has, and which version that makes it."""

from __future__ import annotations

import contextlib
import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

from rlrun import backends
from rlrun.backends.base import Backend, Facts
from rlrun.backends.framework import SHARED_ADAPTER_FOLDER
from rlrun.backends.native.version import numbers
from rlrun.config.compose import Composed
from rlrun.config.installed import Installed
from rlrun.config.layers import Rank
from rlrun.config.overrides import assignment
from rlrun.config.schema import Run
from rlrun.findings import Finding, Level, finding, note, warning
from rlrun.plan import install_cache
from rlrun.plan.install_cache import Install, Source
from rlrun.runtime import inspection
from rlrun.runtime.reward import one_safe_line
from rlrun.store import image

DIGEST_KEY = "backend.defaults"
_SECONDS = 120
_FIND = """
import importlib.util, os, sys
sys.path = [folder for folder in sys.path if folder]
for name in sys.argv[1:]:
    spec = importlib.util.find_spec(name.partition(".")[0])
    for folder in spec and spec.submodule_search_locations or ():
        print(os.path.dirname(folder))
"""


class UnreadError(Exception):
    """A failure to read a framework's source. Its text is a sentence."""


class Found(NamedTuple):
    """What is known of a run's install."""

    installed: Installed | None = None
    from_source: Installed | None = None
    """The part that every plan on this machine reads for itself. Only that may go into an id."""
    findings: Sequence[Finding] = ()


class InstallProbe:
    """Finds and reads each install once for a whole sweep."""

    def __init__(self) -> None:
        self._found, self._from_job = cache(_find), cache(install_cache.recall_from_job)

    def find(self, composed: Composed) -> Found:
        run = composed.run
        install = install_of(run, asked_version(composed))
        config = backends.get(run.backend.name).config_choice(run)
        found = self._found(install, run.variables.get("PYTHONPATH"), run.backend.entrypoint, config)
        file = image.tables_file(run)
        if file is None:
            return found
        from_job = None if found.from_source else self._from_job(file)
        installed, findings = from_job or found.installed, [*found.findings]
        if image.is_checked_in_job(run.with_installed(installed)):
            findings.append(_note_check_in_job(run, file if from_job else None))
        return found._replace(installed=installed, findings=findings)


def _note_check_in_job(run: Run, kept: Path | None) -> Finding:
    message = f"The job checks that {run.backend.container} has the command's keys, before the trainer starts."
    if kept:  # Keys that are out of date may refuse the very job that would read them again.
        message += f" This plan uses those that an earlier job read. If the tag has moved since, delete {kept}."
    return note("checked-in-job", message, "backend.container")


def install_of(run: Run, version: str | None) -> Install:
    backend = run.backend
    return Install(backend.name, version, backend.python, backend.checkout, backend.container)


def asked_version(composed: Composed) -> str | None:
    """Return `backend.version`, unless it is only the packaged default."""
    origin = composed.settings.origins.get("backend.version")
    return composed.run.backend.version if origin and origin.rank > Rank.PACKAGED else None


def with_install_in_id(composed: Composed, backend: Backend, facts: Facts, source: Installed) -> tuple[Composed, Facts]:
    """Give a run its install's version, and a digest of the defaults if they are not just that release's."""
    run = composed.run
    if not asked_version(composed):
        run = run.with_values({"backend.version": number_of(source) or run.backend.version})
    digest = backend.install_digest(run.with_installed(source))
    digests = {**facts.digests, DIGEST_KEY: digest} if digest else facts.digests
    return replace(composed, run=run), replace(facts, digests=digests, id_covers_install=True)


def number_of(installed: Installed) -> str | None:
    return re.sub(r"\.post\d+$", "", installed.version) if installed.version else installed.release


def is_other_version(asked: str, installed: Installed) -> bool:
    wanted, own = numbers(asked)[:2], numbers(number_of(installed))[:2]
    return bool(wanted and own) and wanted != own and asked != installed.release


def check_version(composed: Composed, backend: Backend) -> Iterator[Finding]:
    """Report a version that was asked for, and is not the one that would run."""
    asked, run = asked_version(composed), composed.run
    if asked and run.installed and is_other_version(asked, run.installed):
        own = str(number_of(run.installed))
        # A fork's number says little, and a tree between two releases is a little of both.
        is_release = not run.backend.checkout and "dev" not in own
        place = run.backend.container or run.backend.checkout or run.backend.python
        message = f"backend.version is {asked}, but {place} has {backend.title} {own}, whose keys are the ones written."
        otherwise = f"an install of {asked} under backends.{run.backend.name}.versions in the site file"
        level: Level = "error" if is_release else "note"
        fix = [assignment("backend.version", own)]
        yield finding(level, "other-dialect", message, "backend.version", fix=fix, otherwise=otherwise)


def holds_package(folder: str, packages: Sequence[str]) -> bool:
    return any(os.path.isfile(os.path.join(folder, *name.split("."), "__init__.py")) for name in packages)


def read_source(source: Source) -> Installed:
    """Read a framework's keys from its files, in a process of their own, or recall them."""
    if kept := install_cache.recall(source):
        return kept
    backend = backends.get(source.backend)
    assert backend.inspector is not None
    with tempfile.TemporaryDirectory(prefix="rlrun-") as folder:
        asked, answered = Path(folder, "question.json"), Path(folder, "answer.json")
        asked.write_text(json.dumps(source._asdict()))
        command = [sys.executable, inspection.__file__, str(backend.inspector), str(asked), str(answered)]
        path = os.pathsep.join(filter(None, [str(SHARED_ADAPTER_FOLDER), os.environ.get("PYTHONPATH")]))
        _output(command, path)
        answer = json.loads(answered.read_bytes()) if answered.exists() else {"problem": "its reader gave no answer"}
    if "problem" in answer:
        home = next((one for one in source.folders if holds_package(one, backend.packages)), source.folders[-1])
        problem = one_safe_line(answer["problem"], ()).rstrip(".")
        raise UnreadError(f"The keys of the {backend.title} in {home} could not be read: {problem}.")
    installed = install_cache.from_answer(answer, *image.inspector_files(backend.inspector))
    with contextlib.suppress(OSError):  # Without a cache, the next plan reads them again.
        install_cache.keep(source, installed)
    return installed


def _find(install: Install, python_path: str | None, entrypoint: str | None, config: tuple[str | None, ...]) -> Found:
    asked = install_cache.recall(install) or install_cache.recall(install._replace(version=None))
    folders = _source_folders(install, python_path)
    if not folders:
        return Found(asked)
    try:
        read = read_source(Source(install.backend, install.version, folders, entrypoint, config))
    except UnreadError as problem:
        message = f"{problem} Those of backend.version stand in."
        return Found(asked, findings=[] if asked else [warning("install-not-read", message, "backend.version")])
    # The doctor has also read what needs an import, but only for the framework's own entry point.
    has_own_keys = any(config) or (entrypoint and read.entrypoint)
    return Found(asked if asked and not has_own_keys else read, read)


def _source_folders(install: Install, python_path: str | None) -> tuple[str, ...]:
    """List the trainer's search path, up to the folder that holds the framework. It is empty if that is not here."""
    backend = backends.get(install.backend)
    packages, asked = backend.packages, backend.packages_of(install.version)
    if not packages:
        return ()
    if install.checkout and holds_package(install.checkout, packages):
        asked = packages
    folders = [folder for folder in (install.checkout, *(python_path or "").split(os.pathsep)) if folder]
    folders = [os.path.join(install.checkout or "", folder) for folder in folders]
    if install.python and not install.container and not any(holds_package(folder, asked) for folder in folders):
        folders += _output([install.python, "-B", "-c", _FIND, *packages], python_path).splitlines()
    holding = (at for names in (asked, packages) for at, folder in enumerate(folders) if holds_package(folder, names))
    at = next(holding, None)
    if at is None:
        return ()
    libraries = [folder for folder in folders[at + 1 :] if holds_package(folder, backend.libraries)]
    return tuple(dict.fromkeys(folders[: at + 1] + libraries))


def _output(command: Sequence[str], python_path: str | None) -> str:
    variables = {**os.environ, **({"PYTHONPATH": python_path} if python_path else {})}
    try:
        ran = subprocess.run(command, env=variables, stdin=subprocess.DEVNULL, capture_output=True, timeout=_SECONDS)
    except (OSError, ValueError, subprocess.TimeoutExpired):
        return ""  # The interpreter is a need of its own.
    return os.fsdecode(ran.stdout)
