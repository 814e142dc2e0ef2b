"""What the backends of all four frameworks share: versions, native keys, and how an entry point is started."""

from __future__ import annotations

import hashlib
import json
import os
import re
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path

from rlrun.backends.base import NO_SUPPORT, Argument, Backend, Facts, Setting
from rlrun.backends.mapping import native_settings, required
from rlrun.backends.native.algorithm import check_native_algorithm, deciding_keys
from rlrun.backends.native.check import NativeSpec, check_native_keys
from rlrun.backends.native.conditions import EffectiveConfig
from rlrun.backends.native.fixes import ManagedKeys
from rlrun.backends.native.missing import Missing, check_missing, find_missing
from rlrun.backends.native.table import KeyTable
from rlrun.backends.native.version import NativeKeys, Version, choose, numbers
from rlrun.backends.support import Support, with_evidence
from rlrun.backends.weights import Converter
from rlrun.config.schema import Run
from rlrun.config.types import NativeValue
from rlrun.findings import Finding
from rlrun.probe.needs import File, Need, SitePath

SHARED_ADAPTER_FOLDER = Path(__file__).with_name("native") / "adapter"
"""Modules that any backend's inspector may import."""
_UPKEEP = re.compile(r"[._-](dir|freq|interval|to_keep|resume_\w+|(train|val)_(files|data))$")
"""Folders, intervals and data files, whose defaults no run relies on."""


class FrameworkBackend(Backend):
    """A backend whose trainer is another project's, with releases and keys of its own."""

    versions: Sequence[Version]
    """The default one first."""
    cells: Mapping[str, Support]
    """The support table, which each version may override."""
    native: NativeSpec
    writes_metrics = True

    def __init__(self) -> None:
        self.support = {one.name: {**with_evidence(self.cells, one.evidence), **one.support} for one in self.versions}

    @abstractmethod
    def managed_settings(self, run: Run, steps: int, run_dir: Path) -> Iterable[Setting]:
        """List every key that the Run's own keys decide, by its newest name. `steps` is 0 if it is not known."""

    def default_settings(self, run: Run, run_dir: Path) -> Iterable[Setting]:
        """List the keys that rlrun writes unless a Run key or a native key does, by their newest names."""
        return ()

    @abstractmethod
    def check_run(self, run: Run, facts: Facts) -> Iterable[Finding]:
        """Check everything except the native keys."""

    def version_of(self, run: Run) -> Version:
        return choose(self.versions, run.backend.version, run.installed)

    def table(self, run: Run) -> KeyTable:
        version = self.version_of(run)
        return version.table(version.engine_of(run))

    def support_of(self, run: Run) -> Mapping[str, Support]:
        return _support(self, self.version_of(run))

    def config_choice(self, run: Run) -> tuple[str | None, ...]:
        return self.version_of(run).syntax.config_choice(run.native_args)

    def install_digest(self, run: Run) -> str | None:
        version, release = self.version_of(run), choose(self.versions, run.backend.version)
        engine = version.engine_of(run)
        own = _digest(self, version.table(engine))
        is_named = numbers(release.name) == numbers(run.backend.version) and engine in release.engines
        return None if is_named and own == _digest(self, release.table(engine)) else own

    def entrypoint(self, run: Run) -> str:
        return run.backend.entrypoint or self.version_of(run).entrypoint

    def native_algorithm(self, run: Run, key: str) -> Mapping[str, NativeValue]:
        return deciding_keys(NativeKeys(run, self.version_of(run)), key, self.native.algorithm_keys.get(key, ()))

    def handed_over(self, run: Run) -> set[str]:
        """Return the native keys that take the place of Run keys, under a native algorithm."""
        return {name for key in self.native.algorithm_keys for name in self.native_algorithm(run, key)}

    def managed(self, run: Run, steps: int, run_dir: Path) -> list[Setting]:
        """List the keys that the Run's own keys decide and that its version has, by that version's names."""
        return self._known(run, self._wanted(run, steps, run_dir))

    def _wanted(self, run: Run, steps: int, run_dir: Path) -> list[Setting]:
        settings = self.version_of(run).own_settings(self.managed_settings(run, steps, run_dir))
        handed_over = self.handed_over(run)
        return [setting for setting in settings if setting.name not in handed_over] if handed_over else settings

    def _defaults(self, run: Run, run_dir: Path) -> list[Setting]:
        return self._known(run, self.version_of(run).own_settings(self.default_settings(run, run_dir)))

    def _known(self, run: Run, settings: Iterable[Setting]) -> list[Setting]:
        table = self.table(run)
        return [setting for setting in settings if table.has(setting.name)]

    def settings(self, run: Run, steps: int, run_dir: Path) -> list[Setting]:
        """List all that rlrun writes, by the names of the run's version."""
        managed, table = self.managed(run, steps, run_dir), self.table(run)
        nulls = self.version_of(run).syntax.nulls(run.native_args)
        taken = {*run.native_args, *nulls} | {setting.name for setting in managed}
        settings = [*managed, *(setting for setting in self._defaults(run, run_dir) if setting.name not in taken)]
        # A key that the config lacks is added only to change what the code takes for it.
        return [one for one in settings if table.is_in_config(one.name) or one.value != table.default(one.name)]

    def arguments(self, run: Run, facts: Facts, run_dir: Path) -> list[Argument]:
        return self.version_of(run).arguments(run, [*self.settings(run, facts.steps, run_dir), *native_settings(run)])

    def effective_config(self, run: Run, facts: Facts, wanted: Sequence[Setting] = ()) -> EffectiveConfig:
        """Pass `wanted` if the run has just been translated."""
        version = self.version_of(run)

        def translate(other: Run) -> list[Setting]:
            return self._known(run, wanted) if wanted and other is run else self.managed(other, facts.steps, Path())

        conflicting = version.with_own_names(self.native.conflicting(run))
        if handed_over := self.handed_over(run):
            conflicting = {name: key for name, key in conflicting.items() if name not in handed_over}
        managed = ManagedKeys(run, translate, conflicting, version.with_own_names(self.native.aliases))
        defaults = {setting.name: setting for setting in self._defaults(run, Path())}
        return EffectiveConfig(run, version, self.table(run), managed, run.native_args, defaults, self.native.implied)

    def check(self, run: Run, facts: Facts) -> Iterator[Finding]:
        wanted = self._wanted(run, facts.steps, Path())
        config = self.effective_config(run, facts, wanted)

        def missing(other: Run) -> Iterator[Missing]:
            settings = wanted if other is run else self._wanted(other, facts.steps, Path())
            return find_missing(other, self.version_of(other), settings)

        yield from check_native_keys(self.native, self.versions, config)
        yield from check_missing(run, config.version, self.versions, missing)
        yield from check_native_algorithm(config.native, config.table, self.native.algorithm_keys, self.title)
        yield from self.check_run(run, facts)

    def deciding_native(self, run: Run) -> Mapping[str, NativeValue]:
        omits = self.version_of(run).syntax.omits
        return {name: value for name, value in run.native_args.items() if not (omits(value) or _logs(self, name))}

    def only_logs(self, native_key: str) -> bool:
        return _logs(self, native_key)

    def leaves_maths_alone(self, native_key: str) -> bool:
        return _logs(self, native_key) or bool(self.native.memory_and_speed.fullmatch(native_key))

    def why_not_evaluate(self, run: Run) -> str | None:
        return None


@cache
def _support(backend: FrameworkBackend, version: Version) -> Mapping[str, Support]:
    return {**NO_SUPPORT, **with_evidence(backend.cells, version.evidence), **version.support}


@cache
def _digest(backend: FrameworkBackend, table: KeyTable) -> str:
    """Hash the defaults that may decide a result."""
    every = table.defaults | table.references
    defaults = {name: every[name] for name in every if not (backend.leaves_maths_alone(name) or _UPKEEP.search(name))}
    return hashlib.sha256(json.dumps(defaults, sort_keys=True).encode()).hexdigest()[:16]


@cache  # Each point of a sweep asks again.
def _logs(backend: FrameworkBackend, name: str) -> bool:
    return bool(backend.native.logging.fullmatch(name))


def script_of(entrypoint: str) -> str | None:
    return entrypoint if entrypoint.endswith(".py") else None


def runner(run: Run, entrypoint: str) -> list[str]:
    """Return the words that precede an entry point, which is a script or a module."""
    python = required(run, "backend.python")
    return [python] if script_of(entrypoint) else [python, "-m"]


def variables_with_checkout(run: Run, checkout: str | None = None) -> dict[str, str]:
    """Return the run's variables, with the checkout ahead of any installed copy of the framework."""
    path = os.pathsep.join(filter(None, [checkout or run.backend.checkout, run.variables.get("PYTHONPATH")]))
    return run.variables | ({"PYTHONPATH": path} if path else {})


def script_converter(run: Run, script: Path, *args: str) -> Converter:
    """Run one of rlrun's scripts in the framework's interpreter."""
    return Converter([required(run, "backend.python")], script, args, variables_with_checkout(run))


def checkout_need(run: Run, what: str, holding: str | None) -> Need:
    site_key = f"backends.{run.backend.name}.checkout"
    return SitePath("backend.checkout", run.backend.checkout, what, site_key, holding=holding)


def source_needs(run: Run, entrypoint: str) -> Iterator[Need]:
    """List what the entry point needs of a framework that is usually installed, so that a checkout is optional."""
    checkout, script = run.backend.checkout, script_of(entrypoint)
    if script and os.path.isabs(script):
        yield File("backend.entrypoint", script, "the script")
        script = None
    if checkout or script:
        # A custom module may be installed elsewhere; without the framework's own, the checkout would go unused.
        holding = script if run.backend.entrypoint else f"{entrypoint.replace('.', '/')}.py"
        yield checkout_need(run, "the source tree", holding)
