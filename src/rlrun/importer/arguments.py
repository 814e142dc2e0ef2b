"""Parse a launch's native arguments as its framework would, keep the place of each, and compare their values."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rlrun.backends.importing import Reader
from rlrun.backends.native.syntax import BadArgumentError, NativeArg, flattened
from rlrun.config import secrets
from rlrun.config.installed import Installed
from rlrun.config.overrides import format_value
from rlrun.config.yaml_file import read_yaml
from rlrun.findings import Finding, note, warning
from rlrun.importer.launch import Launch, Script
from rlrun.importer.shell.source import Place, unreadable
from rlrun.importer.shell.state import is_placeholder
from rlrun.importer.shell.unknowns import Unknown
from rlrun.runtime.secrets import is_secret, names_a_credential

_VARIABLE = re.compile(r"\$\{oc\.env:(\w+)(?:,\s*([\w./-]+))?\}")


@dataclass
class Arguments:
    """A launch's native arguments by name, with secrets set apart."""

    values: dict[str, Any] = field(default_factory=dict)
    places: dict[str, Place] = field(default_factory=dict)
    secrets: dict[str, str] = field(default_factory=dict)
    """For each argument that holds a secret, the variable that replaces it. These are not in `values`."""
    secret_values: set[str] = field(default_factory=set)
    findings: list[Finding] = field(default_factory=list)

    def add(self, name: str, value: Any, place: Place, launch: Launch, script: Script) -> None:
        def variable(match: re.Match[str]) -> str:
            """Resolve `${oc.env:...}` as OmegaConf would in the trainer's environment."""
            own = {"HOME": os.environ.get("HOME"), "USER": os.environ.get("USER"), **launch.variables}.get(match[1])
            return own or match[2] or script.unknowns.mark(Unknown(match[1], "unset", place, "is not set"))

        value = map_strings(value, lambda text: _VARIABLE.sub(variable, text))
        self.places[name] = place
        if secret := _secret_in(name, value, script):
            self.secrets[name] = secret
            if not is_placeholder(str(value)):
                self.secret_values.add(str(value))
        else:
            self.values[name] = value


def parse(
    launch: Launch, script: Script, reader: Reader, version: str, installed: Installed | None = None
) -> Arguments:
    try:
        given = reader.parse(launch.words, version, installed)
    except BadArgumentError as problem:
        at, reason = problem.args
        raise unreadable(launch.arguments[at].place, f"the trainer's argument number {at + 1} {reason}.") from problem
    found = Arguments()
    by_name: dict[str, list[NativeArg]] = {}
    for one in given:
        by_name.setdefault(one.name, []).append(one)
    for name, repeats in by_name.items():
        value, label = repeats[-1].value, reader.as_written(name)
        places = _places(repeats, launch, script, label)
        found.add(name, value, places[-1], launch, script)
        if name in found.secrets:
            continue
        if any(one.value != value for one in repeats):
            texts = (f"{format_value(one.value)} ({place})" for one, place in zip(repeats, places, strict=True))
            message = f"{label} is given as {', then as '.join(texts)}. The last one counts."
            found.findings.append(warning("given-twice", message))
        elif len(repeats) > 1:
            found.findings.append(note("given-twice", f"{label} is given twice, with one value ({places[-1]})."))
    return found


def add_config_file(found: Arguments, launch: Launch, script: Script, own_configs: Collection[str]) -> None:
    """Add the keys of the user's files that Hydra's --config-name names, if they only extend the framework's config."""
    name, folder = (found.values.get(f"--config-{part}") for part in ("name", "path"))
    if not name or str(name).removesuffix(".yaml") in own_configs:
        return
    for file in _config_files(str(name), folder, launch):
        bases: list[object] = []
        added = list(_config_keys(file, own_configs, bases))
        if len(bases) != 1 or not isinstance(bases[0], str):
            continue
        for key, (value, origin) in {key: (value, origin) for key, value, origin in added}.items():
            if key not in found.places:
                found.add(key, value, Place(str(origin), 1), launch, script)
        found.values["--config-name"] = bases[0]
        message = f"The keys of {file}, which {found.places['--config-name']} names, were imported too."
        found.findings.append(note("config-file-read", message))
        return


def map_strings(value: Any, change: Callable[[str], Any]) -> Any:
    """Apply `change` to a string, or to each string in a list."""
    if isinstance(value, list):
        return [map_strings(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def is_plain(value: Any) -> bool:
    """Tell whether a native key can hold a value: not null, a mapping, a nested list, infinity or NaN."""
    items = value if isinstance(value, list) else [value]
    return all(isinstance(item, str | int) or (isinstance(item, float) and math.isfinite(item)) for item in items)


def same(first: Any, second: Any) -> bool:
    """Compare native values: 1e-6 is 0.000001, a list of one is its item, and a relative path is its absolute one."""
    first, second = (value[0] if isinstance(value, list) and len(value) == 1 else value for value in (first, second))
    if isinstance(first, list) and isinstance(second, list):
        return len(first) == len(second) and all(map(same, first, second))
    if isinstance(first, str) and isinstance(second, str):
        given, planned = first.replace("\\${", "${"), second.replace("\\${", "${")
        return given == planned or (planned.startswith("/") and os.path.abspath(os.path.expanduser(given)) == planned)
    return bool(first == second) and isinstance(first, bool) == isinstance(second, bool)


def variable_for(argument: str) -> str:
    """Name the environment variable that replaces a secret's flag or dotted key."""
    return "WANDB_API_KEY" if argument == "wandb-key" else re.sub(r"\W", "_", argument.rpartition(".")[2]).upper()


def _places(repeats: Sequence[NativeArg], launch: Launch, script: Script, label: str) -> list[Place]:
    """Find where each repeat is written. Variables may be used in another order than they are set in."""
    own, written = [launch.arguments[one.at].place for one in repeats], script.places_of(label)
    if len(written) != len(own):
        return own
    found = {at: place for at, place in enumerate(own) if place in written}
    for at, one in enumerate(repeats):
        _, equals, value = launch.words[one.at].partition("=")
        value = value if equals else "".join(launch.words[one.at + 1 : one.at + 2])
        given = re.compile(rf"""{re.escape(label)}[\s="']+{re.escape(value)}(?![\w./-])""")
        free = (place for place in written if place not in found.values())
        if at not in found and (match := next((place for place in free if given.search(script.line(place))), None)):
            found[at] = match
    left = [place for place in written if place not in found.values()]
    return [found.get(at) or (left[0] if len(left) == 1 else place) for at, place in enumerate(own)]


def _secret_in(name: str, value: Any, script: Script) -> str | None:
    texts = [item for item in (value if isinstance(value, list) else [value]) if not isinstance(item, bool | None)]
    marks = [unknown for text in texts for unknown in script.unknowns.within(str(text)) if unknown.is_secret]
    is_named = texts and (names_a_credential(name) or is_secret(name, str(texts[0])))
    if not (marks or is_named or secrets.refusal(name, value, "")):
        return None
    if marks and marks[0].name and not is_named:
        return marks[0].name.upper()
    return variable_for(name)


def _config_keys(
    file: Path, own_configs: Collection[str], bases: list[object], depth: int = 0
) -> Iterator[tuple[str, Any, Path]]:
    """Yield a config's keys in the order that they apply. Append to `bases` the `defaults` that are not user files."""
    content = read_yaml(file).content
    listed = content.pop("defaults", None)
    entries = listed[:10] if isinstance(listed, list) else []
    if "_self_" not in entries:
        entries.append("_self_")
    for entry in entries:
        other = f"{file.parent}/{entry}.yaml"
        if entry == "_self_":
            own = (pair for pair in flattened("", content) if pair[0] and not re.search(r"^hydra\b|_target_$", pair[0]))
            yield from ((key, value, file) for key, value in own)
        elif depth < 2 and str(entry) not in own_configs and os.path.isfile(other):
            yield from _config_keys(Path(other), own_configs, bases, depth + 1)
        else:
            bases.append(entry)


def _config_files(name: str, folder: object, launch: Launch) -> Iterator[Path]:
    program = launch.entrypoint if launch.entrypoint.endswith(".py") else launch.entrypoint.replace(".", "/")
    for start in (os.path.join(launch.directory, os.path.dirname(program)), os.path.dirname(launch.place.file)):
        path = os.path.join(start, str(folder or "config"), f"{name.removesuffix('.yaml')}.yaml")
        if "\0" not in path and os.path.isfile(path):
            yield Path(os.path.normpath(path))
