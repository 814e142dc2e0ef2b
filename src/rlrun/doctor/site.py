"""Checks of this machine, of the paths that the site file lists, and of its clusters."""

from __future__ import annotations

import os
import platform
import shutil
from collections.abc import Iterator
from pathlib import Path

from rlrun import __version__, launch
from rlrun.config.overrides import assignment
from rlrun.config.schema import Run
from rlrun.doctor.checkup import Check, Checkup, about
from rlrun.findings import Finding, RlrunError, count, warning
from rlrun.launch.base import Scheduler
from rlrun.plan.offline import without_downloads
from rlrun.probe import extras, hub, machine
from rlrun.probe.needs import Need, Pretrained, SitePath


def check_machine(checkup: Checkup) -> Iterator[Check]:
    site, planned = checkup.site, checkup.plan()
    present = [extra.name for extra in extras.ALL if extra.check(use_network=False) is None]
    yield Check("rlrun", f"{__version__} on Python {platform.python_version()}; extras: {', '.join(present) or 'none'}")
    hardware = f"{count(len(machine.core_ids()), 'core')}, {machine.memory_gib():.0f} GiB"
    yield Check("machine", f"{hardware}, {count(machine.cuda_gpus(), 'CUDA GPU')}")
    state = ", offline" if site.content.offline else ""
    if not site.path.exists():
        state = ", not written yet: `rlrun init`"
    yield Check("site file", f"{site.path}{state}", checkup.site_findings)
    yield Check("run root", _with_free_space(Path(planned.job.run.run.root)), about(planned, "run.root"))
    yield Check("downloads", _with_free_space(hub.cache()))
    secrets = ", ".join(planned.job.run.run.secrets) or "none"
    yield Check("variables", f"secrets: {secrets}", [*about(planned, "run.secrets"), *_surprising_variables(checkup)])


def check_paths(checkup: Checkup) -> Iterator[Check]:
    content = checkup.site.content
    for name, paths in content.models.items():
        keys = [f"model.{key}" for key in paths.model_dump(exclude_none=True)]
        yield from _check_entry(checkup, f"models.{name}", keys, assignment("model.name", name))
    for backend, installs in content.backends.items():
        for env, files in installs.data.items():
            keys = [f"env.{key}" for key in files.model_dump(exclude_none=True)]
            choices = (f"backend={backend}", "env=native", assignment("env.name", env))
            yield from _check_entry(checkup, f"backends.{backend}.data.{env}", keys, *choices)
    for name, value in content.values.items():
        if value.startswith(("/", "~")) and "${" not in value:
            need = SitePath(f"site.{name}", os.path.expanduser(value), "a value for presets", f"values.{name}")
            yield Check(f"values.{name}", value, list(filter(None, [need.check(use_network=False)])))


def check_schedulers(checkup: Checkup) -> Iterator[Check]:
    for name, scheduler in launch.SCHEDULERS.items():
        try:
            check = _check_scheduler(checkup, name, scheduler)
        except RlrunError as problem:
            check = Check(scheduler.title, "takes no job", problem.findings)
        if check.is_ok or checkup.site.content.launchers.get(name):
            yield check
        else:
            yield Check(scheduler.title, f"{check.summary}, and is not in the site file")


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


def _check_entry(checkup: Checkup, heading: str, keys: list[str], *overrides: str) -> Iterator[Check]:
    if not keys:
        return
    try:
        run = checkup.compose(*overrides)
    except RlrunError as problem:
        yield Check(heading, "cannot be read", problem.findings)
        return
    found = list(filter(None, (_need(run, key, heading).check(use_network=False) for key in keys)))
    if checkup.site.content.offline:
        found = [without_downloads(finding, run) for finding in found]
    yield Check(heading, ", ".join(str(run.value(key)) for key in keys), found)


def _need(run: Run, key: str, heading: str) -> Need:
    value = run.value(key)
    if key == "model.path":
        return Pretrained(key, value, weights=True, tokenizer=run.model.tokenizer is None)
    if key == "model.tokenizer" and not os.path.isabs(value):
        return Pretrained(key, value, weights=False, tokenizer=True)
    return SitePath(key, value, f"under {heading}", f"{heading}.{key.partition('.')[2]}")


def _check_scheduler(checkup: Checkup, name: str, scheduler: Scheduler) -> Check:
    planned = checkup.plan(f"launcher={name}")
    findings = about(planned, "launcher.")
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
