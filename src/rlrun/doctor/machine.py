"""rlrun's own install, the site file, the run root and this shell's variables."""

from __future__ import annotations

import os
import platform
import shutil
from collections.abc import Iterator
from pathlib import Path

from rlrun import __version__
from rlrun.doctor.checkup import Check, Checkup, about
from rlrun.findings import Finding, count, warning
from rlrun.probe import extras, hub, machine


def checks(checkup: Checkup) -> Iterator[Check]:
    site, planned = checkup.site, checkup.plan()
    present = [extra.name for extra in extras.ALL if extra.check(use_network=False) is None]
    yield Check("rlrun", f"{__version__} on Python {platform.python_version()}; extras: {', '.join(present) or 'none'}")
    hardware = f"{count(len(machine.core_ids()), 'core')}, {machine.memory_gib():.0f} GiB"
    yield Check("machine", f"{hardware}, {count(machine.cuda_gpus(), 'CUDA GPU')}")
    state = ", offline" * site.content.offline if site.path.exists() else ", not written yet: `rlrun init`"
    yield Check("site file", f"{site.path}{state}", checkup.site_findings)
    yield Check("run root", _with_room(Path(planned.job.run.run.root)), about(planned, "run.root"))
    yield Check("downloads", _with_room(hub.cache()))
    secrets = ", ".join(planned.job.run.run.secrets) or "none"
    yield Check("variables", f"secrets: {secrets}", [*about(planned, "run.secrets"), *_surprising_variables(checkup)])


def _with_room(folder: Path) -> str:
    nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.exists(path))
    return f"{folder} ({shutil.disk_usage(nearest).free / 2**30:,.0f} GiB free)"


def _surprising_variables(checkup: Checkup) -> Iterator[Finding]:
    if address := os.environ.get("RAY_ADDRESS"):
        message = f"RAY_ADDRESS is {address}, so a local run joins that cluster, and starts none of its own."
        yield warning("surprising-variable", f"{message} If that is not meant, run: unset RAY_ADDRESS")
    if os.environ.get("HF_HUB_OFFLINE", "0") not in ("", "0") and not checkup.site.content.offline:
        message = "HF_HUB_OFFLINE is set, but a dry run still counts on downloads."
        yield warning("surprising-variable", f"{message} Write `offline: true` in the site file.")
