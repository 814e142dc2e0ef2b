"""Starting a framework's entry point, which is a module or a script, installed or in a checkout."""

from __future__ import annotations

import os
from collections.abc import Iterator

from rlrun.backends.mapping import required
from rlrun.config.schema import Run
from rlrun.probe.needs import File, Need, SitePath


def script_of(entrypoint: str) -> str | None:
    return entrypoint if entrypoint.endswith(".py") else None


def runner(run: Run, entrypoint: str) -> list[str]:
    python = required(run, "backend.python")
    return [python] if script_of(entrypoint) else [python, "-m"]


def variables(run: Run, checkout: str | None) -> dict[str, str]:
    """The run's variables, with the checkout ahead of any installed copy of the framework."""
    path = os.pathsep.join(filter(None, [checkout, run.variables.get("PYTHONPATH")]))
    return run.variables | ({"PYTHONPATH": path} if path else {})


def source_needs(run: Run, entrypoint: str) -> Iterator[Need]:
    """For a framework that is usually installed, so that a checkout is optional."""
    checkout, script = run.backend.checkout, script_of(entrypoint)
    if script and os.path.isabs(script):
        yield File("backend.entrypoint", script, "the script")
        script = None
    if checkout or script:
        # A custom module may be installed elsewhere; without the framework's own, the checkout would go unused.
        holding = script if run.backend.entrypoint else f"{entrypoint.replace('.', '/')}.py"
        site_key = f"backends.{run.backend.name}.checkout"
        yield SitePath("backend.checkout", checkout, "the source tree", site_key, holding=holding)
