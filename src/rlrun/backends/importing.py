"""The inverse of a backend's mapping: a script's native arguments as a Run's keys.

A backend that can be imported has a module `importing` beside its `backend`, which defines `READER`.
"""

from __future__ import annotations

import importlib
import importlib.util
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import ConfigDict, TypeAdapter

from rlrun import backends
from rlrun.backends.base import Setting
from rlrun.backends.framework import FrameworkBackend
from rlrun.backends.native.syntax import NativeArg
from rlrun.backends.native.version import Version, choose
from rlrun.config import keys
from rlrun.config.installed import Installed
from rlrun.config.overrides import assignment
from rlrun.config.schema import Run
from rlrun.findings import Finding, warning

USUAL_NODE_GPUS = 8
_PLACEHOLDER = re.compile(r"[A-Z]+(_[A-Z]+)+|<.*>|\?\?\?|TODO|[xX]{3,}")


class UnknownValueError(Exception):
    """A value that the script does not determine. The argument is text with an unknown part, or a clause."""


class Remark(NamedTuple):
    """Why rlrun writes a native key differently from the script, or not at all."""

    reason: str
    changes_run: bool


@dataclass
class ImportState:
    """A script's arguments, and the Run keys that have been derived from them so far."""

    args: dict[str, Any]
    entrypoint: str
    hints: Mapping[str, Any] = field(default_factory=dict)
    """The Run keys that the script's wrappers and #SBATCH lines give."""
    installed: Installed | None = None
    """The script's own copy of the framework, if it was found."""
    defaults: dict[str, Any] = field(default_factory=dict)
    """The framework's own values."""
    values: dict[str, Any] = field(default_factory=dict)
    unknown: dict[str, str] = field(default_factory=dict)
    defaulted: set[str] = field(default_factory=set)
    """The Run keys that come from the framework's defaults alone."""
    used: set[str] = field(default_factory=set)
    unmapped: set[str] = field(default_factory=set)
    """Native keys that went into a value which its Run key cannot have."""
    remarks: dict[str, Remark] = field(default_factory=dict)
    implicit: set[str] = field(default_factory=set)
    companions: dict[str, Any] = field(default_factory=dict)
    """Extra native keys to add so that the imported run can save and resume."""
    findings: list[Finding] = field(default_factory=list)
    key_name: Callable[[str], str] = str
    """The script's version's name for a key. Methods take the newest names, and fields hold the script's."""
    _touched: set[str] = field(default_factory=set)

    def begin(self, version: Version, defaults: Mapping[str, Any]) -> None:
        self.key_name, self.defaults = version.key_name, dict(defaults)

    def __contains__(self, name: str) -> bool:
        return self.typed(name) is not None

    def __getitem__(self, name: str) -> Any:
        """Return the script's value, or else the framework's default."""
        value = self.text(name)
        text = "".join(map(str, value)) if isinstance(value, list) else str(value)
        if "\0" in text:
            raise UnknownValueError(text)
        if _PLACEHOLDER.fullmatch(text):
            raise UnknownValueError(f"is {text} in the script")
        return value

    def typed(self, name: str) -> Any:
        """Return the script's own value, or None if it gives none."""
        return self.args.get(self.key_name(name))

    def assume(self, name: str, value: Any) -> None:
        """Set what the framework takes for a key that the script leaves out."""
        self.defaults[self.key_name(name)] = value

    def text(self, name: str) -> Any:
        """Return the script's value or the default, for a key that takes text, in which an unknown part can stay."""
        name = self.key_name(name)
        self._touched.add(name)
        return self.args[name] if name in self.args else self.defaults.get(name)

    def first(self, *names: str) -> Any:
        """Return the value of the first of these keys that the script gives, or else of the last."""
        return self[next((name for name in names if name in self), names[-1])]

    def positive(self, name: str) -> Any:
        """Return a number, or None for the 0, -1 or infinity that turns a key off."""
        value = self[name]
        return value if value is not None and 0 < value < math.inf else None

    def key_for(self, table: Mapping[str, str], name: str) -> str:
        """Look up the Run's word for a native key's value, in the table that translates it."""
        return {native: own for own, native in table.items()}[self[name]]

    def known(self, key: str) -> Any:
        """Return a Run key that was derived before."""
        if key in self.unknown:
            raise UnknownValueError(self.unknown[key])
        return self.values.get(key, keys.DEFAULTS[key])

    def known_is(self, key: str, value: object) -> bool:
        return key not in self.unknown and self.known(key) == value

    def derive(self, key: str, value: Callable[[], Any]) -> None:
        """Set a Run key. If it cannot have the value, the native keys that `value` read stay native."""
        self._touched = set()
        self.defaulted.discard(key)
        try:
            found = value()
            if found == "":
                raise UnknownValueError("is empty in the script")
            self.values[key] = _checker(key).validate_python(found)
        except UnknownValueError as problem:
            self.unknown[key] = problem.args[0]
        except (ValueError, TypeError, LookupError, ArithmeticError):
            self.unmapped |= self._touched
            return
        self.used |= self._touched
        if self._touched & self.defaults.keys() and not self._touched & self.args.keys():
            self.defaulted.add(key)

    def rename(self, table: Mapping[str, str]) -> None:
        """Copy values to the Run, by a table of native key to Run key."""
        for name, key in table.items():
            is_set = self.key_name(name) in self.args or self.defaults.get(self.key_name(name)) is not None
            if is_set and (key not in self.values or (key in self.defaulted and name in self)):
                self.derive(key, partial(self.text if keys.takes_text(key) else self.__getitem__, name))

    def mark_equivalent(self, reason: str, *names: str) -> None:
        """Record that rlrun writes these keys differently, or leaves them out, and that the run stays the same."""
        self.remarks |= dict.fromkeys(map(self.key_name, names), Remark(reason, changes_run=False))

    def mark_changed(self, reason: str, *names: str) -> None:
        """Record that rlrun writes these keys differently, or leaves them out, and that this changes the run."""
        self.remarks |= dict.fromkeys(map(self.key_name, names), Remark(reason, changes_run=True))

    def suggest(self, code: str, problem: str, meant: Mapping[str, Any]) -> None:
        """Warn that the script does not do what it seems to, and give the Run's values for what it may mean."""
        fix = [assignment(key, value) for key, value in meant.items()]
        message = f"{problem} The experiment does the same, which may not be meant."
        self.findings.append(warning(code, message, *meant, fix=fix, otherwise="leave it as it is"))

    def implied(self, *names: str) -> None:
        """Record that the framework derives what rlrun writes for these keys, where the script leaves them out."""
        self.implicit.update(map(self.key_name, names))

    def in_rollouts(self, name: str) -> int:
        """Return a key's count of optimiser updates, rounded up to whole rollouts."""
        count = self[name]
        each = self.known("algorithm.minibatches") * self.known("algorithm.passes") if count else 1
        if count % each:
            self.mark_changed(f"rlrun counts whole rollouts, of {each} updates each", name)
        return int(-(-count // each))

    def lora_alpha(self, name: str) -> None:
        if self.values.get("model.lora.rank") != 0:
            self.derive("model.lora.alpha", lambda: self[name])

    def length_by_steps(self, steps: str, epochs: str) -> None:
        """Drop the limit in epochs, for a framework that stops at the nearer of two limits."""
        most_steps, passes = self.text(steps), self.text(epochs)
        rows = "too few"
        if isinstance(most_steps, int) and isinstance(passes, int):
            if passes >= most_steps:
                self.mark_equivalent(f"{steps} is reached first", epochs)
                return
            prompts = self.values.get("algorithm.prompts_per_step")
            if passes > 0 and isinstance(prompts, int):
                rows = f"under {math.ceil(most_steps / passes) * prompts:,}"
        self.mark_changed(f"on {rows} prompts, the script would stop before {steps}, and the run does not", epochs)

    def resumes_itself(self, mode: str, path: str) -> None:
        self.mark_equivalent("a run resumes only from its own folder, and `train --fresh` starts over", mode)
        if self.text(mode) in ("resume_path", "from_path"):
            self.mark_changed("the run starts from model.path; see run.init_from", mode, path)
        else:
            self.mark_equivalent(f"it is not read with this {mode}", path)

    def relocated(self, path: str, absolute: str) -> str:
        """Replace a relative path in the script's arguments with its absolute form."""
        self.args |= {name: absolute for name, value in self.args.items() if value in (path, [path])}
        return absolute

    def one_file(self, key: str, name: str) -> None:
        """Derive the Run key of a data file. A list of several files stays native."""
        files = self.text(name)
        if not isinstance(files, list) or len(files) == 1:
            self.derive(key, lambda: self.text(name)[0] if isinstance(files, list) else self.text(name))

    def place(
        self,
        nodes: Callable[[], int],
        gpus: Callable[[], int],
        separate: Callable[[], int],
        width: int = 0,
        reserved: Callable[[], int] = lambda: 0,
    ) -> None:
        """Derive the hardware from the nodes that train, the GPUs of each, and the GPUs that are set apart."""
        width = width or self.hints.get("hardware.gpus_per_node") or USUAL_NODE_GPUS

        def apart() -> int:
            return separate() + reserved()

        def gpus_per_node() -> int:
            if not apart() or nodes() > 1:
                return gpus()
            together = gpus() + apart()
            return min(together, width) if together <= width or together % width == 0 else gpus()

        self.derive("rollout.separate_gpus", separate)
        self.derive("hardware.reserved_gpus", reserved)
        self.derive("hardware.gpus_per_node", gpus_per_node)
        self.derive(
            "hardware.nodes", lambda: whole(nodes() * gpus() + apart(), gpus_per_node()) if apart() else nodes()
        )


def whole(dividend: int, divisor: int) -> int:
    """Divide exactly, or raise ValueError."""
    if dividend % divisor:
        raise ValueError
    return dividend // divisor


@cache
def _checker(key: str) -> TypeAdapter[Any]:
    kind: Any = keys.FIELDS[key].annotation
    return TypeAdapter(
        Annotated[kind, *keys.FIELDS[key].metadata, ""], config=ConfigDict(strict=True, allow_inf_nan=False)
    )


class Reader(ABC):
    """Recognises one framework's command in a script, and derives a Run from its arguments."""

    backend: FrameworkBackend
    starts_in_checkout: bool = False
    """Whether a relative path counts from the framework's source tree."""
    own_configs: Sequence[str] = ()
    """The names that Hydra's --config-name may have."""
    counts_rays_gpus: bool = False
    """Whether `ray start --num-gpus` gives the size of a node, where no #SBATCH line does."""
    shape_list: str | None = None
    """The array in which the framework's own files give a model's shape, which a config.json gives too."""

    @abstractmethod
    def recognises(self, entrypoint: str, words: Sequence[str]) -> bool:
        """Tell whether a Python program with these arguments is this framework's trainer, or a fork's."""

    @abstractmethod
    def version(self, entrypoint: str, words: Sequence[str]) -> str:
        """Choose the version that fits best."""

    @abstractmethod
    def read(self, state: ImportState, version: str) -> None:
        """Derive every Run key that the arguments or the framework's defaults decide."""

    def fitting(self, entrypoint: str, words: Sequence[str]) -> Sequence[str]:
        """List the versions that fit equally well, with the chosen one first."""
        return [self.version(entrypoint, words)]

    def parse(self, words: Sequence[str], version: str, installed: Installed | None = None) -> list[NativeArg]:
        """Read the arguments as the framework's parser would, with any repeats."""
        chosen = choose(self.backend.versions, version, installed)
        return chosen.syntax.parse(words, chosen.table())

    def managed(self, run: Run) -> Iterable[Setting]:
        """List the native keys that the Run's own decide."""
        return self.backend.managed(run, run.run.steps or 1, Path())

    def as_written(self, name: str) -> str:
        """Return a native key as a script has it."""
        return self.backend.versions[0].syntax.as_written(name)

    def without_command(self, variables: Mapping[str, str]) -> tuple[str, Sequence[str], Mapping[str, Any]] | None:
        """Read a file that only sets variables. Return its entry point, the variables with arguments, and hints."""
        return None


@cache
def readers() -> Mapping[str, Reader]:
    found = {}
    for name in backends.names():
        package = type(backends.get(name)).__module__.rpartition(".")[0]
        if package and importlib.util.find_spec(f"{package}.importing"):
            found[name] = importlib.import_module(f"{package}.importing").READER
    return found
