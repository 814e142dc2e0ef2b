"""What reading a script yields: the trainers that it starts, and the Python program inside each command."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from rlrun.config.yaml_file import read_yaml
from rlrun.findings import Finding
from rlrun.importer.shell.source import Place
from rlrun.importer.shell.state import Field
from rlrun.importer.shell.unknowns import Unknown, Unknowns

_PYTHON = re.compile(r"(^|[/\0])python[\d.]*$|^\0\d+\0$")
_STARTERS = ("torchrun", "uv", "accelerate", "deepspeed")
_STARTER_MODULES = ("torch.distributed.run", "torch.distributed.launch", "debugpy")


@dataclass(frozen=True)
class Launch:
    """One start of a trainer by the script."""

    backend: str
    entrypoint: str
    arguments: Sequence[Field]
    unknown_lists: Sequence[Unknown]
    """Further arguments, which cannot be known."""
    variables: Mapping[str, str]
    hints: Mapping[str, Any]
    directory: str
    place: Place
    is_partial: bool = False
    """Whether the script only sets option strings, for another script to start the trainer with."""

    @property
    def words(self) -> list[str]:
        return [argument.text for argument in self.arguments]


@dataclass
class Script:
    """A launch script after evaluation: its launches, its unknowns, and the text of each file that it read."""

    path: str
    directory: str | None = None
    """Where it is started, if not in the working folder."""
    unknowns: Unknowns = field(default_factory=Unknowns)
    launches: list[Launch] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    texts: dict[str, str] = field(default_factory=dict)
    missing_sources: list[str] = field(default_factory=list)

    def line(self, place: Place) -> str:
        return self.texts[place.file].split("\n")[place.line - 1]

    def places_of(self, name: str) -> list[Place]:
        """Find the lines that mention a native key. An argument from a variable has only its command's place."""
        written = re.compile(rf"^[^#]*(?<![\w.-]){re.escape(name)}(?![\w.-])")
        texts = {path: text for path, text in self.texts.items() if name in text}
        lines = ((Place(path, at), line) for path, text in texts.items() for at, line in enumerate(text.split("\n"), 1))
        return [place for place, line in lines if name in line and written.match(line)]


class Program(NamedTuple):
    """The Python program inside a command."""

    wrappers: Sequence[str]
    """All the words before the entry point."""
    entrypoint: str
    arguments: Sequence[Field]

    @property
    def words(self) -> list[str]:
        return [field.text for field in self.arguments]

    @property
    def python(self) -> str | None:
        return next((word for word in reversed(self.wrappers) if re.search(r"(^|/)python[\d.]*$", word)), None)

    def option(self, wrapper: str, *names: str) -> str | None:
        """Return the value of a wrapper's option. In its name, `-` and `_` are the same."""
        start = next((at for at, word in enumerate(self.wrappers) if word.endswith(wrapper)), len(self.wrappers))
        found = None
        for word, following in zip(self.wrappers[start:], [*self.wrappers[start + 1 :], None], strict=False):
            name, equals, value = word.partition("=")
            if name.replace("_", "-") in names:
                found = value if equals else following
        return found

    def variables(self, directory: str) -> dict[str, str]:
        """Return the variables that `env` or a Ray job's runtime env set. Raise ValueError if that is unreadable."""
        found = dict(word.split("=", 1) for word in self.wrappers if re.match(r"[A-Z_][A-Z\d_]*=", word))
        text = self.option("ray", "--runtime-env-json")
        runtime = json.loads(text, strict=False) if text else {}
        if file := self.option("ray", "--runtime-env"):
            path = os.path.join(directory, file)
            if "\0" in path or not os.path.isfile(path):
                raise ValueError
            runtime = read_yaml(Path(path)).content
        listed = runtime.get("env_vars") if isinstance(runtime, dict) else None
        return found | ({name: str(value) for name, value in listed.items()} if isinstance(listed, dict) else {})


def program_in(fields: Sequence[Field]) -> Program | None:
    """Find the Python program in a command, behind srun, nohup, `ray job submit`, `uv run`, a container or the like."""
    words, is_started = [field.text for field in fields], False
    for at, word in enumerate(words):
        is_module = at and words[at - 1] in ("-m", "--module") and word not in _STARTER_MODULES
        if word == "-c" and at and _PYTHON.search(words[at - 1]):
            return None
        if (is_started and is_module) or ((is_started or not at) and word.endswith(".py") and not word.startswith("-")):
            return Program(words[:at], word.removeprefix("./"), fields[at + 1 :])
        is_started = is_started or bool(_PYTHON.search(word)) or os.path.basename(word) in _STARTERS
    return None
