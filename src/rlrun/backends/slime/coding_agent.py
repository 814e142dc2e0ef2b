"""What slime's coding-agent example needs: the agents that the prompts ask for, and a sandbox to run them in."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from rlrun.backends.slime import translate
from rlrun.config.schema import Run
from rlrun.envs.files import BadDataError, read_json_lines
from rlrun.findings import Finding, RlrunError, did_you_mean, error, is_placeholder, needs
from rlrun.probe.needs import Need

GENERATOR = "examples.coding_agent_rl.generate.generate"
DEFAULT_AGENT = "claude_code"
EXTRA_VARIABLES = "SLIME_AGENT_CC_EXTRA_ENVS"
NODE_ARCHIVE = "SLIME_AGENT_NODE_TARBALL"
SANDBOX_FILES = {"SUNABAKO_CLUSTER": "the list of sandbox nodes", "SUNABAKO_IMAGES": "the list of sandbox images"}


class Archives(NamedTuple):
    """The variables that name an agent's archives. The native one is enough; npm's also takes Node."""

    native: str
    npm: str


AGENTS: Mapping[str, Archives] = {
    "claude_code": Archives("SLIME_AGENT_CC_NATIVE_TARBALL", "SLIME_AGENT_CC_TARBALL"),
    "codex": Archives("SLIME_AGENT_CODEX_NATIVE_TARBALL", "SLIME_AGENT_CODEX_TARBALL"),
}


def needs_of(run: Run) -> Iterator[Need]:
    if run.native_args.get(translate.GENERATOR) != GENERATOR:
        return
    variables = run.variables
    if EXTRA_VARIABLES in variables:
        yield JsonVariable(_key(run, EXTRA_VARIABLES), variables[EXTRA_VARIABLES])
    if variables.get("SWE_SANDBOX_PROVIDER") == "sunabako":
        yield from (_file(run, name, what) for name, what in SANDBOX_FILES.items())
    prompts = None if run.env.is_portable else run.value("env.train_data")
    if not prompts:
        return
    roster = Roster(
        prompts,
        metadata_field=str(run.native_args.get("metadata-key", "metadata")),
        default=variables.get("SWE_AGENT", DEFAULT_AGENT),
        default_key=_key(run, "SWE_AGENT"),
    )
    for agent, archives in AGENTS.items():
        native = _file(run, archives.native, f"the native archive of {agent}")
        node = _file(run, NODE_ARCHIVE, "the archive of Node")
        npm = _file(run, archives.npm, f"the npm archive of {agent}")
        yield Agent(agent, roster, native, (node, npm))


def _key(run: Run, variable: str) -> str:
    return f"{'env' if variable in run.env.variables else 'backend'}.variables.{variable}"


def _file(run: Run, variable: str, what: str) -> FileVariable:
    return FileVariable(_key(run, variable), run.variables.get(variable, ""), what, run.backend.checkout or "")


@dataclass(frozen=True)
class JsonVariable:
    """A variable that holds more variables, as a JSON object."""

    key: str
    text: str

    def check(self, *, use_network: bool) -> Finding | None:
        try:
            problem = None if isinstance(json.loads(self.text), dict) else "is not an object"
        except json.JSONDecodeError as cause:
            problem = f"is not JSON ({cause.msg}: line {cause.lineno}, column {cause.colno})"
        if problem is None:
            return None
        return error("bad-value", f'{self.key} {problem}. Write it like {{"NAME": "value"}}.', self.key)


@dataclass(frozen=True)
class FileVariable:
    """A variable that names a file, which must not be empty."""

    key: str
    path: str
    what: str
    directory: str
    """Where the trainer starts."""

    def check(self, *, use_network: bool) -> Finding | None:
        path = os.path.join(self.directory, self.path)
        if is_placeholder(self.path):
            return None
        if not self.path:
            problem = "is not set"
        elif not os.path.isfile(path):
            problem = f"is {path}, which is not a file"
        elif not os.path.getsize(path):
            problem = f"is {path}, which is empty"
        else:
            return None
        return needs("missing-path", f"{self.key}, {self.what}, {problem}. Add {self.key}=FILE.", self.key)


@dataclass(frozen=True)
class Roster:
    """The agents that a prompt file asks for."""

    path: str
    metadata_field: str
    default: str
    """The agent of a row that names none."""
    default_key: str

    def first_lines(self) -> dict[str, str]:
        """Return the line at which each is first asked for. A bad row is an RlrunError or a BadDataError."""
        found: dict[str, str] = {}
        for line, row in read_json_lines(Path(self.path)):
            where, metadata = f"{self.path}, {line},", row.get(self.metadata_field) or {}
            if not isinstance(metadata, dict):
                message = f'{where} has a {self.metadata_field} that is not an object, such as {{"agent": "codex"}}.'
                raise RlrunError(error("bad-data", message, "env.train_data"))
            agent = str(metadata.get("agent", self.default))
            if agent not in AGENTS:
                asks = "names the agent" if "agent" in metadata else f"leaves its agent to {self.default_key}, which is"
                message = f"{where} {asks} {agent}, but there are only {' and '.join(AGENTS)}."
                raise RlrunError(error("bad-data", message + did_you_mean(agent, AGENTS), "env.train_data"))
            found.setdefault(agent, line)
        return found


@dataclass(frozen=True)
class Agent:
    """An agent's archives, if any prompt asks for it."""

    name: str
    roster: Roster
    native: FileVariable
    from_npm: tuple[FileVariable, ...]

    def check(self, *, use_network: bool) -> Finding | None:
        try:
            line = self.roster.first_lines().get(self.name) if self.roster.path.endswith(".jsonl") else None
        except RlrunError as problem:
            return problem.findings[0]
        except BadDataError:
            return None  # The prompt file's own needs report that.
        if line is None:
            return None
        archives = (self.native,) if self.native.path else self.from_npm
        if not any(archive.path for archive in archives):
            message = (
                f"{self.roster.path}, {line}, asks for the agent {self.name}, which has no archive. Add "
                f"{self.native.key}=FILE, or {' and '.join(f'{archive.key}=FILE' for archive in archives)}. "
                "In the site file they go under backends.slime.variables."
            )
            return needs("missing-path", message, self.native.key)
        return next(filter(None, (archive.check(use_network=use_network) for archive in archives)), None)
