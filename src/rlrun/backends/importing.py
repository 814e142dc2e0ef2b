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
from typing import Annotated, Any, NamedTuple

from pydantic import ConfigDict, TypeAdapter

from rlrun import backends
from rlrun.backends.mapping import Setting
from rlrun.config import keys
from rlrun.config.schema import Run
from rlrun.findings import Finding

UNKNOWN = re.compile(r"\0(\d+)\0")
"""Inside a text, a part that the script does not settle."""
USUAL_NODE_GPUS = 8


class NativeArg(NamedTuple):
    """One native argument."""

    name: str
    value: Any
    at: int
    """Which word of the command it starts at."""


class BadArgumentError(Exception):
    """Its arguments are the word's position, and a clause that says what is wrong with it."""


class NotSettledError(Exception):
    """Its argument is a text with a hole, or a clause that says what the user must work out."""


class Remark(NamedTuple):
    reason: str
    changes_run: bool


@dataclass
class ImportState:
    """A script's arguments, and the Run keys that have been derived from them so far."""

    given: dict[str, Any]
    entrypoint: str
    hints: Mapping[str, Any] = field(default_factory=dict)
    """The Run keys that the script's wrappers and #SBATCH lines give."""
    defaults: dict[str, Any] = field(default_factory=dict)
    """The framework's, for the native keys that rlrun writes."""
    values: dict[str, Any] = field(default_factory=dict)
    unsettled: dict[str, str] = field(default_factory=dict)
    defaulted: set[str] = field(default_factory=set)
    """The Run keys that come from the framework's defaults alone."""
    used: set[str] = field(default_factory=set)
    unmapped: set[str] = field(default_factory=set)
    """Native keys that went into a value which its Run key cannot have."""
    remarks: dict[str, Remark] = field(default_factory=dict)
    """Why rlrun writes a native key otherwise, or not at all."""
    implicit: set[str] = field(default_factory=set)
    companions: dict[str, Any] = field(default_factory=dict)
    """Native keys that the script's need, once the run saves and resumes as rlrun's do."""
    findings: list[Finding] = field(default_factory=list)
    _touched: set[str] = field(default_factory=set)

    def __contains__(self, name: str) -> bool:
        return self.given.get(name) is not None

    def __getitem__(self, name: str) -> Any:
        """The script's value, or else the framework's default."""
        if "\0" in "".join(map(str, value if isinstance(value := self.text(name), list) else [value])):
            raise NotSettledError("".join(map(str, value)) if isinstance(value, list) else value)
        return value

    def text(self, name: str) -> Any:
        """The same, for a key that takes text, where a hole can stay."""
        self._touched.add(name)
        return self.given[name] if name in self.given else self.defaults.get(name)

    def first(self, *names: str) -> Any:
        """Of the first spelling that the script gives, or else of the last."""
        return self[next((name for name in names if name in self), names[-1])]

    def positive(self, name: str) -> Any:
        """None for the 0, -1 or infinity that turns a key off."""
        value = self[name]
        return value if value is not None and 0 < value < math.inf else None

    def key_for(self, table: Mapping[str, str], name: str) -> str:
        """The Run's word for a native key's value, from the table that translates it."""
        return {native: own for own, native in table.items()}[self[name]]

    def known(self, key: str) -> Any:
        """A Run key that was derived before."""
        if key in self.unsettled:
            raise NotSettledError(self.unsettled[key])
        return self.values.get(key, keys.DEFAULTS[key])

    def known_is(self, key: str, value: object) -> bool:
        return key not in self.unsettled and self.known(key) == value

    def derive(self, key: str, value: Callable[[], Any]) -> None:
        """If the Run's key cannot have the value, the native keys that `value` read stay native."""
        self._touched = set()
        self.defaulted.discard(key)
        try:
            if (found := value()) == "":
                raise NotSettledError("is empty in the script")
            self.values[key] = _checker(key).validate_python(found)
        except NotSettledError as unsettled:
            self.unsettled[key] = unsettled.args[0]
        except (ValueError, TypeError, LookupError, ArithmeticError):
            self.unmapped |= self._touched
            return
        self.used |= self._touched
        if self._touched & self.defaults.keys() and not self._touched & self.given.keys():
            self.defaulted.add(key)

    def rename(self, table: Mapping[str, str]) -> None:
        """A table of native key to Run key, as `mapping.renamed` reads it."""
        for name, key in table.items():
            is_set = name in self.given or self.defaults.get(name) is not None
            if is_set and (key not in self.values or (key in self.defaulted and name in self)):
                self.derive(key, partial(self.text if keys.takes_text(key) else self.__getitem__, name))

    def mark_equivalent(self, reason: str, *names: str) -> None:
        """rlrun writes these otherwise, or leaves them out, and the run stays the same."""
        self.remarks |= dict.fromkeys(names, Remark(reason, changes_run=False))

    def mark_changed(self, reason: str, *names: str) -> None:
        """The same, but the run changes a little."""
        self.remarks |= dict.fromkeys(names, Remark(reason, changes_run=True))

    def implied(self, *names: str) -> None:
        """Where the script leaves these out, the framework derives what rlrun writes."""
        self.implicit.update(names)

    def length_by_steps(self, steps: str, epochs: str) -> None:
        """For a framework that stops at the nearer of two limits."""
        most_steps, passes = self.text(steps), self.text(epochs)
        rows = "too few"
        if isinstance(most_steps, int) and isinstance(passes, int):
            if passes >= most_steps:
                self.mark_equivalent(f"{steps} is reached first", epochs)
                return
            if passes > 0 and isinstance(prompts := self.values.get("algorithm.prompts_per_step"), int):
                rows = f"under {math.ceil(most_steps / passes) * prompts:,}"
        self.mark_changed(f"on {rows} prompts, the script would stop before {steps}, and the run goes on", epochs)

    def resumes_itself(self, mode: str, path: str) -> None:
        self.mark_equivalent("a run resumes only from its own folder, and `train --fresh` starts over", mode)
        if self.text(mode) in ("resume_path", "from_path"):
            self.mark_changed("the run starts from model.path; see run.init_from", mode, path)
        else:
            self.mark_equivalent(f"it is not read with this {mode}", path)

    def relocated(self, path: str, absolute: str) -> str:
        """A relative path, once it is known what it counts from."""
        self.given |= {name: absolute for name, value in self.given.items() if value == path}
        return absolute

    def one_file(self, key: str, name: str) -> None:
        """A list of several files stays native."""
        files = self.text(name)
        if not isinstance(files, list) or len(files) == 1:
            self.derive(key, lambda: self.text(name)[0] if isinstance(files, list) else self.text(name))

    def place(
        self, nodes: Callable[[], int], gpus: Callable[[], int], separate: Callable[[], int], width: int = 0
    ) -> None:
        """The hardware, from the nodes that train, the GPUs of each, and the further GPUs that only generate."""
        width = width or self.hints.get("hardware.gpus_per_node") or USUAL_NODE_GPUS

        def share_a_node() -> bool:
            return bool(separate()) and nodes() == 1 and gpus() + separate() <= width

        def gpus_per_node() -> int:
            if share_a_node():
                return gpus() + separate()
            return width if separate() and nodes() == 1 and (gpus() + separate()) % width == 0 else gpus()

        self.derive("rollout.separate_gpus", separate)
        self.derive("hardware.gpus_per_node", gpus_per_node)
        self.derive(
            "hardware.nodes", lambda: whole(nodes() * gpus() + separate(), gpus_per_node()) if separate() else nodes()
        )


def whole(dividend: int, divisor: int) -> int:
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
    starts_in_checkout: bool = False
    """Whether a relative path counts from the framework's source tree."""
    own_configs: Sequence[str] = ()
    """The names that Hydra's --config-name may have."""
    shape_list: str | None = None
    """The array in which the framework's own files give a model's shape, which a config.json gives too."""

    @abstractmethod
    def recognises(self, entrypoint: str, words: Sequence[str]) -> bool:
        """Whether a Python program with these arguments is this framework's trainer, or a fork's."""

    @abstractmethod
    def version(self, entrypoint: str, words: Sequence[str]) -> str:
        """The dialect that fits best."""

    @abstractmethod
    def parse(self, words: Sequence[str], version: str) -> list[NativeArg]:
        """As the framework's parser would, with any repeats."""

    @abstractmethod
    def read(self, reading: ImportState, version: str) -> None:
        """Derives every Run key that the arguments or the framework's defaults decide."""

    @abstractmethod
    def managed(self, run: Run) -> Iterable[Setting]:
        """The native keys that the Run's own decide."""

    def as_written(self, name: str) -> str:
        """A native key as a script writes it."""
        return name

    def without_command(self, variables: Mapping[str, str]) -> tuple[str, Sequence[str], Mapping[str, Any]] | None:
        """For a file that only sets variables: the entry point, the variables that hold its arguments, and hints."""
        return None


@cache
def readers() -> Mapping[str, Reader]:
    found = {}
    for name in backends.names():
        package = type(backends.get(name)).__module__.rpartition(".")[0]
        if package and importlib.util.find_spec(f"{package}.importing"):
            found[name] = importlib.import_module(f"{package}.importing").READER
    return found
