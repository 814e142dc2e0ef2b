"""Checks of each framework's install: its interpreter, checkout, container and version. Its keys are cached."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from rlrun import backends
from rlrun.config.overrides import assignment
from rlrun.config.site import Installs
from rlrun.doctor.checkup import Check, Checkup, about
from rlrun.findings import Finding, RlrunError, did_you_mean, error, needs, note, warning
from rlrun.plan import deep
from rlrun.plan.probe import install_of
from rlrun.probe import installs
from rlrun.runtime.files import stamp
from rlrun.store.job import Job


def check_installs(checkup: Checkup, chosen: Sequence[str]) -> Iterator[Check]:
    in_site = checkup.site.content.backends
    askable = [name for name in backends.names() if backends.get(name).inspector or name in in_site]
    if unknown := next((name for name in chosen if name not in askable), None):
        hint = did_you_mean(unknown, askable) or f" Those with installs are {', '.join(askable)}."
        raise RlrunError(error("usage", f"{unknown} is no backend that has an install to check.{hint}"))
    for name in chosen or askable:
        listed = in_site.get(name) or Installs()
        versions: list[str | None] = [*listed.versions]
        has_main_install = listed.python or listed.checkout or listed.container or (chosen and not versions)
        if has_main_install and next(iter(backends.get(name).support)) not in versions:
            versions.insert(0, None)
        if not versions:
            yield Check(name, "not in the site file")
        for version in versions:
            yield _check(checkup, name, version)


def _check(checkup: Checkup, name: str, version: str | None) -> Check:
    subject = f"{name} {version}" if version else name
    overrides = [assignment("backend.version", version)] if version else []
    try:
        planned = checkup.plan(f"backend={name}", *overrides)
    except RlrunError as problem:
        return Check(subject, "cannot be read", problem.findings)
    job, settings = planned.job, planned.job.run.backend
    findings = [found for found in about(planned, "backend.", "site.") if found.level != "note"]
    place = ", ".join(filter(None, [settings.python, settings.checkout, settings.container]))
    inspector = backends.get(name).inspector
    if inspector is None or any(finding.level == "needs" for finding in findings):
        return Check(subject, place or "not in the site file", findings)
    if reason := deep.why_unreachable(job):
        message = f"{subject} was not asked for its version and keys, as {reason}. rlrun's own table stands in."
        return Check(subject, place, [*findings, note("install-not-read", message)])
    try:
        version_found, more = _read(job, inspector)
    except deep.NoAnswerError as problem:
        fix = f"Install it there, or change backends.{name} in the site file."
        message = f"{subject} could not be loaded in {settings.python}: {problem}. {fix}"
        return Check(subject, place, [*findings, needs("broken-install", message, "backend.python")])
    return Check(subject, f"{version_found or 'a version with no number'} in {place}", [*findings, *more])


def _read(job: Job, inspector: Path) -> tuple[str | None, list[Finding]]:
    settings = job.run.backend
    backend = backends.get(settings.name)
    answer = deep.ask(job, inspector, {"version": settings.version, "checkout": settings.checkout})
    version = answer.get("version")
    sources = {path: stamp(path) for path in filter(None, [*answer.get("sources", ()), settings.container])}
    key_version = answer.get("keys_version") or _nearest(version, list(filter(None, backend.support)))
    if key_version and key_version != settings.version and settings.version in backend.support:
        message = (
            f"This is {backend.title} {version}, whose keys are those of {key_version}, but runs are planned for "
            f'{settings.version}. List it under backends.{settings.name}.versions as "{key_version}", and add '
            f"backend.version={key_version} to its runs."
        )
        findings = [warning("other-dialect", message, "backend.version")]
    elif version and _numbers(version) != _numbers(settings.version or ""):
        message = (
            f"This is {backend.title} {version}. Native keys are now checked against its own table, but the maths was "
            f"checked on {key_version}."
        )
        findings = [note("unverified-version", message, "backend.version")]
    else:
        findings = []
    try:
        installs.keep(install_of(job.run), installs.Installed(version, answer["tables"], sources))
    except OSError as problem:
        message = f"Its keys could not be kept in {problem.filename}: {problem.strerror}. XDG_CACHE_HOME moves that."
        findings.append(warning("install-not-read", message))
    return version, findings


def _nearest(version: str | None, known: Sequence[str]) -> str | None:
    """Return the newest known version that is not newer than `version`, or else the oldest."""
    if not version or not known:
        return None
    in_order = sorted(known, key=_numbers)
    return next((one for one in reversed(in_order) if _numbers(one) <= _numbers(version)), in_order[0])


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:3]]
