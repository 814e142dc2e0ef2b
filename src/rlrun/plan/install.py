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
from rlrun.findings import Finding, Level, error, finding, note, warning
from rlrun.plan import install_cache
from rlrun.plan.install_cache import Install, Source
from rlrun.runtime import inspection
from rlrun.store import image
from rlrun.store.job import Job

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
    """Give a run its install's own version, and a digest of the defaults if they are not just that release's."""
    run = composed.run.with_values({"backend.version": number_of(source) or composed.run.backend.version})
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
    if not (asked and run.installed):
        return
    is_no_version = not numbers(asked) and asked not in (*backend.support, number_of(run.installed))
    if is_other_version(asked, run.installed) or (is_no_version and len(backend.support) > 1):
        own = str(number_of(run.installed))
        # A fork's number says little, and a tree between two releases is a little of both.
        is_release = not run.backend.checkout and "dev" not in own
        place = run.backend.container or run.backend.checkout or run.backend.python
        message = f"backend.version is {asked}, but {place} has {backend.title} {own}, whose keys are the ones written."
        otherwise = f"an install of {asked} under backends.{run.backend.name}.versions in the site file"
        level: Level = "error" if is_release or is_no_version else "note"
        fix = [assignment("backend.version", own)]
        yield finding(level, "other-dialect", message, "backend.version", fix=fix, otherwise=otherwise)


def check_checkouts(jobs: Sequence[Job]) -> Iterator[Finding]:
    """Refuse a sweep over checkouts that differ only in their code, of which only the first would be trained."""
    by_id: dict[str, str | None] = {}
    for job in jobs:
        first = by_id.setdefault(job.id, job.run.backend.checkout)
        if first != job.run.backend.checkout:
            message = (
                f"The points with {first} and with {job.run.backend.checkout} are one run, since code is not in a "
                "run's id. Under `points:` in a sweep file, give each checkout a label too, as env.variables.FORK."
            )
            yield error("conflict", message, "backend.checkout")
            return


def holds_package(folder: str, packages: Sequence[str]) -> bool:
    return any(os.path.isfile(os.path.join(folder, *name.split("."), "__init__.py")) for name in packages)


def read_source(source: Source) -> Installed:
    """Read a framework's keys from its files, in a process of their own, or recall them."""
    source = source._replace(folders=tuple(map(os.path.realpath, source.folders)))  # A link may be pointed elsewhere.
    if kept := install_cache.recall(source):
        return kept
    backend = backends.get(source.backend)
    assert backend.inspector is not None
    with tempfile.TemporaryDirectory(prefix="rlrun-") as folder:
        question, answered = Path(folder, "question.json"), Path(folder, "answer.json")
        question.write_text(json.dumps(source._asdict()))
        command = [sys.executable, inspection.__file__, str(backend.inspector), str(question), str(answered)]
        path = os.pathsep.join(filter(None, [str(SHARED_ADAPTER_FOLDER), os.environ.get("PYTHONPATH")]))
        _output(command, path)
        answer = json.loads(answered.read_bytes()) if answered.exists() else {"problem": "its reader gave no answer"}
    if "problem" in answer:
        from rlrun.runtime.reward import one_safe_line  # It imports asyncio, for which a plan has no other use.

        home = next((one for one in source.folders if holds_package(one, backend.packages)), source.folders[-1])
        problem = one_safe_line(answer["problem"], ()).rstrip(".")
        raise UnreadError(f"The keys of the {backend.title} in {home} could not be read: {problem}.")
    installed = install_cache.from_answer(answer, *image.inspector_files(backend.inspector))
    with contextlib.suppress(OSError):  # Without a cache, the next plan reads them again.
        install_cache.keep(source, installed)
    return installed


def _find(install: Install, python_path: str | None, entrypoint: str | None, config: tuple[str | None, ...]) -> Found:
    doctors = install_cache.recall(install) or install_cache.recall(install._replace(version=None))
    folders = _source_folders(install, python_path)
    if not folders:
        return Found(doctors)
    try:
        read = read_source(Source(install.backend, install.version, folders, entrypoint, config))
    except UnreadError as problem:
        return Found(doctors, findings=[] if doctors and not any(config[:2]) else [_unread(problem, install, config)])
    # The doctor has also read what needs an import, but only of this very source, and for its own entry point.
    homes = tuple(os.path.join(os.path.realpath(folder), "") for folder in folders)
    is_same = doctors and any(os.path.realpath(path).startswith(homes) for path in doctors.sources)
    has_own_keys = any(config) or (entrypoint and read.entrypoint)
    return Found(doctors if is_same and not has_own_keys else read, read)


def _unread(problem: UnreadError, install: Install, config: tuple[str | None, ...]) -> Finding:
    if any(config[:2]):
        return error("install-not-read", f"{problem} Check config-name and config-path.", f"native.{install.backend}")
    if install.version:
        return warning("install-not-read", f"{problem} Those of {install.version} stand in.", "backend.version")
    message = f"{problem} Mend that, or add backend.version=VERSION to plan for a release's keys."
    return error("install-not-read", message, "backend.version")


def _source_folders(install: Install, python_path: str | None) -> tuple[str, ...]:
    """List the trainer's search path, up to the folder that holds the framework. It is empty if that is not here."""
    backend = backends.get(install.backend)
    packages, preferred = backend.packages, backend.packages_of(install.version)
    if not packages:
        return ()
    if install.checkout and holds_package(install.checkout, packages):
        preferred = packages
    # The trainer starts in its checkout, or else in the run's folder, where a relative entry finds nothing.
    entries = (install.checkout, *(python_path or "").split(os.pathsep))
    folders = list(filter(os.path.isabs, (os.path.join(install.checkout or "", entry) for entry in entries if entry)))
    if install.python and not install.container and not any(holds_package(folder, preferred) for folder in folders):
        # The run's PYTHONPATH replaces the shell's. It has been searched, and Python would run its `sitecustomize`.
        inherited = "" if python_path or install.checkout else os.environ.get("PYTHONPATH", "")
        folders += _output([install.python, "-B", "-c", _FIND, *packages], inherited).splitlines()
    holding = (at for names in (preferred, packages) for at, one in enumerate(folders) if holds_package(one, names))
    at = next(holding, None)
    if at is None:
        return ()
    libraries = [folder for folder in folders[at + 1 :] if holds_package(folder, backend.libraries)]
    return tuple(dict.fromkeys(folders[: at + 1] + libraries))


def _output(command: Sequence[str], python_path: str) -> str:
    variables = {**os.environ, "PYTHONPATH": python_path}
    try:
        ran = subprocess.run(command, env=variables, stdin=subprocess.DEVNULL, capture_output=True, timeout=_SECONDS)
    except (OSError, ValueError, subprocess.TimeoutExpired):
        return ""  # The interpreter is a need of its own.
    return os.fsdecode(ran.stdout)
