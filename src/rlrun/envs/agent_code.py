"""The source of an interaction or of a set of tools. Nothing here runs it."""

from __future__ import annotations

import ast
import hashlib
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from rlrun import envs
from rlrun.envs.reward_code import CodeFile, Imports, copied_files, follow_imports
from rlrun.findings import RlrunError, did_you_mean, error

OPENENV_CLASS, CAPACITY_CLASS = "OpenEnv", "Capacity"
_OPENENV = envs.BuiltIn(envs.AGENTS_FOLDER / "openenv_client.py", OPENENV_CLASS, 1)


class Entry(NamedTuple):
    """One class or function that `env.interaction` or `env.tools` names."""

    file: CodeFile
    name: str
    version: int
    """A built-in's version; 0 for a user's."""


@dataclass(frozen=True)
class AgentCode:
    """An interaction or a set of tools, and the files that are copied with it."""

    key: str
    entries: tuple[Entry, ...]
    files: tuple[CodeFile, ...]
    """The first entry's comes first."""
    imports: Imports
    url: str = ""

    @property
    def is_interaction(self) -> bool:
        return self.key == "env.interaction"

    @property
    def is_built_in(self) -> bool:
        return all(one.version for one in self.entries)

    @property
    def digest(self) -> str:
        entries = [f"{one.name} {one.version or one.file.digest}" for one in self.entries]
        named = {one.file for one in self.entries}
        others = sorted(f"{file.name} {file.digest}" for file in self.files if file not in named)
        return hashlib.sha256(os.fsencode("\0".join([self.key, self.url, *entries, *others]))).hexdigest()

    def may_give_reward(self) -> bool:
        """Tell whether the env grades its episodes. It is taken to, unless its definitions show otherwise."""
        return self.is_interaction or any(map(_may_have_get_reward, self.entries))


def find_agent(
    interaction: str | None, url: str, tools: Sequence[str], include: Sequence[str], run_root: str
) -> AgentCode:
    """Find and hash an env's files. `run_root` is never copied, though it may be in an included folder."""
    key, texts = ("env.interaction", [interaction]) if interaction else ("env.tools", tools)
    named = [_OPENENV] if url else [_named(text, key) for text in texts]
    # The user's files keep their places around one another, and a built-in goes beside them.
    paths = list(dict.fromkeys(one.file for one in sorted(named, key=lambda one: one.version)))
    include = () if all(one.version for one in named) else include
    files = copied_files(paths[0], [*map(str, paths[1:]), *include], run_root, key)
    by_path = {file.path: file for file in files}
    entries = tuple(Entry(by_path[one.file], one.name, one.version) for one in named)
    return AgentCode(key, entries, files, follow_imports(files), url)


def _named(text: str, key: str) -> envs.BuiltIn:
    built_in = envs.INTERACTIONS if key == "env.interaction" else envs.TOOLS
    if text in built_in:
        return built_in[text]
    if found := re.fullmatch(r"(.+\.py):(\w+)", text):
        return envs.BuiltIn(Path(found[1]), found[2], 0)
    forms = "FILE.py:CLASS, an OpenEnv server's URL" if key == "env.interaction" else "FILE.py:NAME"
    message = f"{key} has {text}, which is not {forms} or built in; rlrun has {', '.join(built_in)}."
    raise RlrunError(error("bad-value", message + did_you_mean(text, built_in), key))


def _may_have_get_reward(entry: Entry) -> bool:
    try:
        body = ast.parse(entry.file.path.read_bytes()).body
    except (OSError, SyntaxError, ValueError, RecursionError):
        return True
    for node in body:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and node.name == entry.name:
            return False
        if isinstance(node, ast.ClassDef) and node.name == entry.name:
            return bool(node.bases) or "get_reward" in ast.dump(node)
    return True
