"""A launch's native arguments, parsed as its framework would, with the place of each."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from rlrun.backends.parsing import flattened
from rlrun.backends.reading import BadArgumentError, Given, Reader
from rlrun.config import secrets
from rlrun.config.overrides import spell
from rlrun.config.yaml_file import read_yaml
from rlrun.findings import Finding, note, warning
from rlrun.importer.script import Launch, Script
from rlrun.importer.secrets import is_secret, names_a_credential
from rlrun.importer.shell.source import Place, unreadable

_READ_AS = {"wandb-key": "WANDB_API_KEY"}
"""The variable that does what a flag does."""


@dataclass
class Arguments:
    values: dict[str, Any] = field(default_factory=dict)
    places: dict[str, Place] = field(default_factory=dict)
    secrets: dict[str, str] = field(default_factory=dict)
    """For each argument that holds one, the variable that replaces it. These are not among the values."""
    secret_values: set[str] = field(default_factory=set)
    findings: list[Finding] = field(default_factory=list)


def parse(launch: Launch, script: Script, reader: Reader, version: str) -> Arguments:
    try:
        given = reader.parse(launch.words, version)
    except BadArgumentError as problem:
        at, reason = problem.args
        raise unreadable(launch.arguments[at].place, f"the trainer's argument number {at + 1} {reason}.") from problem
    found = Arguments()
    by_name: dict[str, list[Given]] = {}
    for one in given:
        by_name.setdefault(one.name, []).append(one)
    for name, repeats in by_name.items():
        value, places = repeats[-1].value, _places(repeats, launch, script.places_of(reader.spelt(name)))
        found.places[name] = places[-1]
        if variable := _secret_in(name, value, script):
            found.secrets[name] = variable
            found.secret_values.add(str(value))
            continue
        found.values[name] = value
        if any(one.value != value for one in repeats):
            texts = (f"{spell(one.value)} ({place})" for one, place in zip(repeats, places, strict=True))
            message = f"{reader.spelt(name)} is given as {', then as '.join(texts)}. The last one counts."
            found.findings.append(warning("given-twice", message))
        elif repeats[1:]:
            found.findings.append(
                note("given-twice", f"{reader.spelt(name)} is given twice, with one value ({places[-1]}).")
            )
    return found


def _places(repeats: Sequence[Given], launch: Launch, written: Sequence[Place]) -> list[Place]:
    own = [launch.arguments[one.at].place for one in repeats]
    return list(written) if len(written) == len(own) and not set(own) <= set(written) else own


def _secret_in(name: str, value: Any, script: Script) -> str | None:
    texts = [item for item in (value if isinstance(value, list) else [value]) if not isinstance(item, bool | None)]
    marks = [unknown for text in texts for unknown in script.unknowns.within(str(text)) if unknown.kind == "secret"]
    is_named = texts and (names_a_credential(name) or is_secret(name, str(texts[0])))
    if not (marks or is_named or secrets.refusal(name, value, "")):
        return None
    own = re.sub(r"\W", "_", name.rpartition(".")[2]).upper()
    return _READ_AS.get(name) or (own if is_named or not marks else marks[0].name.upper() or own)


def add_config_file(found: Arguments, launch: Launch, script: Script) -> None:
    """Hydra's --config-name, where it names a file of the user's that only adds keys to the framework's config."""
    name, folder = (found.values.get(f"--config-{part}") for part in ("name", "path"))
    place = found.places.get("--config-name", launch.place)
    for file in _config_files(str(name), folder, launch) if name else ():
        content = OmegaConf.to_container(read_yaml(file).content)
        assert isinstance(content, dict)
        bases = [base for base in content.pop("defaults", None) or () if base != "_self_"]
        content.pop("hydra", None)
        if len(bases) == 1 and isinstance(bases[0], str):
            for key, value in flattened("", content):
                if key in found.places or not key or key.endswith("_target_"):
                    continue
                found.places[key] = Place(str(file), 1)
                if variable := _secret_in(key, value, script):
                    found.secrets[key] = variable
                else:
                    found.values[key] = value
            found.values["--config-name"] = bases[0]
            found.findings.append(
                note("config-file-read", f"The keys of {file}, which {place} names, were imported too.")
            )
            return


def _config_files(name: str, folder: object, launch: Launch) -> Iterator[Path]:
    package = os.path.dirname(
        launch.entrypoint if launch.entrypoint.endswith(".py") else launch.entrypoint.replace(".", "/")
    )
    for start in (os.path.join(launch.directory, package), os.path.dirname(launch.place.file)):
        path = os.path.join(start, str(folder or "config"), f"{name.removesuffix('.yaml')}.yaml")
        if "\0" not in path and os.path.isfile(path):
            yield Path(os.path.normpath(path))
