"""The checks of a launch that need no cluster, and what it needs on this machine."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace

from rlrun.backends.base import Command
from rlrun.config import keys
from rlrun.config.overrides import format_value, removal
from rlrun.config.schema import Run
from rlrun.findings import Finding, error, warning
from rlrun.findings import needs as lacks
from rlrun.launch import registry
from rlrun.probe.hub import Cache
from rlrun.probe.needs import File, HubDataset, Need, Pretrained, Program, Secret, SitePath, WritableRoot
from rlrun.store.base_model import placed_by_setup
from rlrun.store.launch_spec import container_runtime, shared_paths


def check(run: Run, command: Command) -> Iterator[Finding]:
    yield from registry.get(run.launcher.name).check(run, command)
    yield from _keys_of_other_launchers(run)
    yield from _container(run)
    yield from _cache_in_setup(run)


def needs(run: Run, of_backend: Iterable[Need]) -> Iterator[Need]:
    """Yield all that must be on this machine. An install inside an image, or on a remote cluster, need not be."""
    is_elsewhere = run.backend.container or run.launcher.properties.install_is_remote
    for need in of_backend:
        if not (is_elsewhere and _belongs_to_install(need, run)):
            yield _with_run_cache(need, run)
    yield from registry.get(run.launcher.name).needs(run)
    yield WritableRoot(run.run.root)
    yield from map(Secret, run.run.secrets)
    if (image := run.backend.container) and image.startswith("/"):
        yield SitePath("backend.container", image, "the image", f"backends.{run.backend.name}.container")
    if container_runtime(run) == "apptainer" and not run.launcher.properties.is_multi_node:
        yield Program("apptainer", "backend.container", "Install it, or use backend.container=null.")


def _with_run_cache(need: Need, run: Run) -> Need:
    own = run.backend.variables
    if isinstance(need, Pretrained) and need.is_on_the_hub:
        return replace(need, cache=Cache.of(own), endpoint=own.get("HF_ENDPOINT"))
    return replace(need, cache=Cache.of(own)) if isinstance(need, HubDataset) else need


def _belongs_to_install(need: Need, run: Run) -> bool:
    if isinstance(need, File) and need.path.startswith(f"{run.backend.checkout}/"):
        return True
    return getattr(need, "key", "").startswith("backend.") and getattr(need, "value", "") is not None


def _keys_of_other_launchers(run: Run) -> Iterator[Finding]:
    own = run.launcher.name
    for name, launcher in registry.LAUNCHERS.items():
        if name == own:
            continue
        for key in (f"launcher.{key}" for key in launcher.own_keys):
            value = run.value(key)
            if value and value != keys.DEFAULTS.get(key):
                message = f"{key} is for launcher={name}, so launcher={own} would ignore it."
                fix, otherwise = [f"launcher={name}"], f"'{removal(key)}'"
                yield error("key-of-another-launcher", message, key, fix=fix, otherwise=otherwise)


def _container(run: Run) -> Iterator[Finding]:
    backend, runtime = run.backend, container_runtime(run)
    if runtime is None:
        return
    if runtime == "pyxis" and not run.launcher.properties.has_slurm_allocation:
        blamed, otherwise = ("backend.container_runtime", "launcher.name"), "backend.container_runtime=apptainer"
        yield error("conflict", "pyxis is a part of SLURM.", *blamed, fix=["launcher=slurm"], otherwise=otherwise)
    if backend.python is None:
        message = "backend.python, the interpreter in the image, is not set."
        otherwise = f"backends.{backend.name}.python in the site file"
        yield lacks("missing-path", message, "backend.python", fix=["backend.python=python3"], otherwise=otherwise)
    for path in shared_paths(run):
        if re.search(r'[,:"\n]', path):
            message = f"{format_value(path)} cannot be mounted: {runtime} reads its punctuation as syntax."
            yield error("cannot-mount", f"{message} Rename or link it.", "backend.container")


def _cache_in_setup(run: Run) -> Iterator[Finding]:
    if name := placed_by_setup(run):
        message = (
            f"launcher.setup sets {name}, so a launch cannot tell where to download to, and leaves that to the job. "
            f"Export it in your shell instead, or set backend.variables.{name}."
        )
        yield warning("cache-in-setup", message, "launcher.setup")
