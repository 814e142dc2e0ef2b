"""The doctor's checks: of this machine, of the site file's paths and clusters, and of each framework's install."""

from __future__ import annotations

import os
import platform
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlrun import __version__, backends, launch
from rlrun.config.compose import Composer
from rlrun.config.overrides import assignment
from rlrun.config.schema import Run
from rlrun.config.site import Installs
from rlrun.config.sweep.expand import expand
from rlrun.findings import Finding, RlrunError, count, did_you_mean, error, needs, note, warning
from rlrun.launch.base import Scheduler
from rlrun.plan import deep, install, install_cache
from rlrun.plan.planner import PlannedRun, Request, open_catalog, plan_one
from rlrun.plan.probe import without_downloads
from rlrun.probe import extras, hub, machine
from rlrun.probe.needs import Need, Pretrained, SitePath
from rlrun.store.image import is_checked_in_job
from rlrun.store.job import Job
from rlrun.store.launch_spec import container_runtime

_MINIMAL_RUN = ("model=tiny", "env=copy")


@dataclass(frozen=True)
class Check:
    """One line of `rlrun doctor`, with its findings."""

    subject: str
    summary: str
    findings: Sequence[Finding] = ()

    @property
    def is_ok(self) -> bool:
        return all(finding.level in ("warning", "note") for finding in self.findings)

    def to_json(self) -> dict[str, Any]:
        findings = [finding.to_json() for finding in self.findings]
        return {"subject": self.subject, "summary": self.summary, "ok": self.is_ok, "findings": findings}


class Checkup:
    """The site, examined through small plans so that the doctor sees each value as a launch would."""

    def __init__(self, config_dirs: Sequence[str]) -> None:
        self._config_dirs, self._catalog = config_dirs, open_catalog(config_dirs)
        self._composer = Composer(self._catalog)
        self.site, self.site_findings = self._composer.site, self._composer.findings

    def plan(self, *overrides: str) -> PlannedRun:
        return plan_one(Request(overrides=[*_MINIMAL_RUN, *overrides], config_dirs=self._config_dirs))

    def compose(self, *overrides: str) -> Run:
        (point,) = expand([*_MINIMAL_RUN, *overrides], self._catalog).points()
        return self._composer.compose(point).run


def examine(config_dirs: Sequence[str], chosen: Sequence[str] = ()) -> Iterator[Check]:
    """Yield the checks one by one, since a framework is slow to import. If backends are chosen, check only those."""
    checkup = Checkup(config_dirs)
    if not chosen:
        yield from _check_machine(checkup)
        yield from _check_paths(checkup)
        yield from _check_schedulers(checkup)
    yield from _check_installs(checkup, chosen)


def _about(planned: PlannedRun, *prefixes: str) -> list[Finding]:
    """Return the findings whose first key starts with one of `prefixes`."""
    return [found for found in planned.findings if found.keys and found.keys[0].startswith(prefixes)]


def _check_machine(checkup: Checkup) -> Iterator[Check]:
    site, planned = checkup.site, checkup.plan()
    present = [extra.name for extra in extras.ALL if extra.check(use_network=False) is None]
    yield Check("rlrun", f"{__version__} on Python {platform.python_version()}; extras: {', '.join(present) or 'none'}")
    hardware = f"{count(len(machine.core_ids()), 'core')}, {machine.memory_gib():.0f} GiB"
    yield Check("machine", f"{hardware}, {count(machine.cuda_gpus(), 'CUDA GPU')}")
    state = ", offline" if site.content.offline else ""
    if not site.path.exists():
        state = ", not written yet: `rlrun init`"
    yield Check("site file", f"{site.path}{state}", checkup.site_findings)
    yield Check("run root", _with_free_space(Path(planned.job.run.run.root)), _about(planned, "run.root"))
    yield Check("downloads", _with_free_space(hub.Cache.of().models))
    secrets = ", ".join(planned.job.run.run.secrets) or "none"
    yield Check("variables", f"secrets: {secrets}", [*_about(planned, "run.secrets"), *_surprising_variables(checkup)])


def _check_paths(checkup: Checkup) -> Iterator[Check]:
    content = checkup.site.content
    for name, paths in content.models.items():
        if keys := [f"model.{key}" for key in paths.model_dump(exclude_none=True)]:
            yield _check_entry(checkup, f"models.{name}", keys, assignment("model.name", name))
    for backend, entry in content.backends.items():
        for env, files in entry.data.items():
            if keys := [f"env.{key}" for key in files.model_dump(exclude_none=True)]:
                choices = (f"backend={backend}", "env=native", assignment("env.name", env))
                yield _check_entry(checkup, f"backends.{backend}.data.{env}", keys, *choices)
    for name, value in content.values.items():
        if value.startswith(("/", "~")) and "${" not in value:
            need = SitePath(f"site.{name}", os.path.expanduser(value), "a value for presets", f"values.{name}")
            yield Check(f"values.{name}", value, list(filter(None, [need.check(use_network=False)])))


def _check_schedulers(checkup: Checkup) -> Iterator[Check]:
    for name, scheduler in launch.SCHEDULERS.items():
        try:
            check = _check_scheduler(checkup, name, scheduler)
        except RlrunError as problem:
            check = Check(scheduler.title, "takes no job", problem.findings)
        if check.is_ok or checkup.site.content.launchers.get(name):
            yield check
        else:
            yield Check(scheduler.title, f"{check.summary}, and is not in the site file")


def _check_installs(checkup: Checkup, chosen: Sequence[str]) -> Iterator[Check]:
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
            yield _check_install(checkup, name, version)


def _with_free_space(folder: Path) -> str:
    nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.exists(path))
    return f"{folder} ({shutil.disk_usage(nearest).free / 2**30:,.0f} GiB free)"


def _surprising_variables(checkup: Checkup) -> Iterator[Finding]:
    if address := os.environ.get("RAY_ADDRESS"):
        message = f"RAY_ADDRESS is {address}, so a local run joins that cluster, and starts none of its own."
        yield warning("surprising-variable", f"{message} If that is not meant, run: unset RAY_ADDRESS")
    if os.environ.get("HF_HUB_OFFLINE", "0") not in ("", "0") and not checkup.site.content.offline:
        message = "HF_HUB_OFFLINE is set, but a dry run still counts on downloads."
        yield warning("surprising-variable", f"{message} Write `offline: true` in the site file.")


def _check_entry(checkup: Checkup, heading: str, keys: list[str], *overrides: str) -> Check:
    try:
        run = checkup.compose(*overrides)
    except RlrunError as problem:
        return Check(heading, "cannot be read", problem.findings)
    found = list(filter(None, (_need(run, key, heading).check(use_network=False) for key in keys)))
    if checkup.site.content.offline:
        found = [without_downloads(finding, run) for finding in found]
    return Check(heading, ", ".join(str(run.value(key)) for key in keys), found)


def _need(run: Run, key: str, heading: str) -> Need:
    value = run.value(key)
    if key == "model.path":
        return Pretrained(key, value, weights=True, tokenizer=run.model.tokenizer is None)
    if key == "model.tokenizer" and not os.path.isabs(value):
        return Pretrained(key, value, weights=False, tokenizer=True)
    return SitePath(key, value, f"under {heading}", f"{heading}.{key.partition('.')[2]}")


def _check_scheduler(checkup: Checkup, name: str, scheduler: Scheduler) -> Check:
    planned = checkup.plan(f"launcher={name}")
    findings = _about(planned, "launcher.")
    unusable = Check(scheduler.title, "is not set up", findings)
    if not unusable.is_ok:
        return unusable
    # Some partitions take only jobs with GPUs, and some clusters have none.
    try:
        scheduler.batches([checkup.plan(f"launcher={name}", "hardware=1gpu").job])
    except RlrunError:
        scheduler.batches([planned.job])
        return Check(scheduler.title, "would take a job on a CPU, but none with a GPU", findings)
    return Check(scheduler.title, "would take a job", findings)


def _check_install(checkup: Checkup, name: str, version: str | None) -> Check:
    subject = f"{name} {version}" if version else name
    overrides = [assignment("backend.version", version)] if version else []
    try:
        if container_runtime(checkup.compose(f"backend={name}", *overrides, "launcher=slurm")) == "pyxis":
            overrides.append("launcher=slurm")  # The only launcher that can run it.
        planned = checkup.plan(f"backend={name}", *overrides)
    except RlrunError as problem:
        return Check(subject, "cannot be read", problem.findings)
    job, settings = planned.job, planned.job.run.backend
    about = _about(planned, "backend.", "site.")
    findings = [found for found in about if found.level != "note" and found.code != "other-dialect"]
    place = ", ".join(filter(None, [settings.python, settings.checkout, settings.container]))
    inspector = backends.get(name).inspector
    if inspector is None or any(finding.level == "needs" for finding in findings):
        return Check(subject, place or "not in the site file", findings)
    if reason := deep.why_unreachable(job):
        instead = "Planning has its keys already" if job.run.installed else "rlrun's own table stands in"
        if is_checked_in_job(job.run):
            instead += ", and each job checks the image's keys before its trainer starts"
        message = f"{subject} was not asked for its version and keys, as {reason}. {instead}."
        return Check(subject, place, [*findings, note("install-not-read", message)])
    try:
        version_found, more = _read_install(job, inspector, version)
    except deep.NoAnswerError as problem:
        fix = f"Install it there, or change backends.{name} in the site file."
        message = f"{subject} could not be loaded in {settings.python}: {problem}. {fix}"
        return Check(subject, place, [*findings, needs("broken-install", message, "backend.python")])
    return Check(subject, f"{version_found or 'a version with no number'} in {place}", [*findings, *more])


def _read_install(job: Job, inspector: Path, asked: str | None) -> tuple[str | None, list[Finding]]:
    settings = job.run.backend
    backend = backends.get(settings.name)
    answer = deep.ask(job, inspector, {"version": settings.version, "checkout": settings.checkout})
    installed = install_cache.from_answer(answer, *filter(None, [settings.container]))
    own, findings = install.number_of(installed), []
    if asked and own and install.is_other_version(asked, installed):
        message = (
            f"This is {backend.title} {own}, but the site file lists it as {asked}. List it under "
            f'backends.{settings.name}.versions as "{own}".'
        )
        findings.append(warning("other-dialect", message, "backend.version"))
    elif own and own not in backend.support:
        message = (
            f"This is {backend.title} {own}. Runs are planned for its own keys, but its maths has not been checked."
        )
        findings.append(note("unverified-version", message, "backend.version"))
    try:
        install_cache.keep(install.install_of(job.run, asked), installed)
    except OSError as problem:
        message = f"Its keys could not be kept in {problem.filename}: {problem.strerror}. XDG_CACHE_HOME moves that."
        findings.append(warning("install-not-read", message))
    return installed.version, findings
