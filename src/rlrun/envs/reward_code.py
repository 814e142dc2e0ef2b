"""A reward's source: its file, its function, and the files that it includes or imports. Nothing here runs it."""

from __future__ import annotations

import ast
import hashlib
import inspect
import os
import re
import symtable
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from rlrun import envs
from rlrun.findings import Finding, RlrunError, did_you_mean, error, needs

DEFAULT_FUNCTION = "score"
_NEVER_COPIED = re.compile(
    r"__pycache__|\.(git|ipynb_checkpoints|DS_Store|venv)"
    r"|.*\.env|\.env[._-].*|\.(envrc|netrc|git-credentials|pypirc|ssh|aws)"  # These hold secrets.
)
_UNNAMED_PACKAGE = "_reward_package"
_INIT = "__init__.py"


class CodeFile(NamedTuple):
    """One file of a reward's copy."""

    name: str
    """Its path in the copy."""
    path: Path
    digest: str


class Imports(NamedTuple):
    """What a reward imports from its own folder."""

    package: str = ""
    """The name under which the reward's folder must be importable, if the reward takes it for a package."""
    left_out: tuple[Path, ...] = ()
    """The files and folders beside the reward that it imports, and that its copy lacks."""


@dataclass(frozen=True)
class RewardCode:
    """A reward function and the files that are copied with it."""

    function: str
    files: tuple[CodeFile, ...]
    """The one with the function comes first."""
    imports: Imports
    version: int = 0
    """A built-in reward's version; 0 for a user's."""
    name: str = ""
    """A built-in reward's name."""

    @property
    def is_built_in(self) -> bool:
        return self.version > 0

    @property
    def digest(self) -> str:
        main, *others = self.files
        if self.is_built_in:
            return hashlib.sha256(f"{main.name} {self.version}".encode()).hexdigest()
        parts = [self.function, main.digest, *sorted(f"{file.name} {file.digest}" for file in others)]
        return hashlib.sha256(os.fsencode("\0".join(parts))).hexdigest()


def find_reward(reward: str, include: Sequence[str], run_root: str) -> RewardCode:
    """Find and hash a reward's files. `run_root` is never copied, though it may be in an included folder."""
    if reward in envs.REWARDS:
        if include:
            message = f"env.reward={reward} is built in, so env.include would be ignored."
            raise RlrunError(error("conflict", message, "env.include", "env.reward", fix=["env.include=[]"]))
        path = envs.REWARDS[reward]
        built_in = (_file(path.name, path, "env.reward"),)
        return RewardCode(DEFAULT_FUNCTION, built_in, Imports(), envs.REWARD_VERSIONS[reward], reward)
    file, _, function = (f"{reward}:{DEFAULT_FUNCTION}" if reward.endswith(".py") else reward).rpartition(":")
    if not (file.endswith(".py") and function.isidentifier()):
        message = (
            f"env.reward is {reward}, which is neither FILE.py:FUNCTION nor built in; rlrun has "
            f"{', '.join(envs.REWARDS)}.{did_you_mean(reward, envs.REWARDS)}"
        )
        raise RlrunError(error("bad-value", message, "env.reward"))
    files = copied_files(Path(file), include, run_root, "env.reward")
    return RewardCode(function, files, follow_imports(files))


def copied_files(main: Path, include: Sequence[str], run_root: str, key: str) -> tuple[CodeFile, ...]:
    """Hash a file and those that go with it, each under its name in the copy."""
    files = {main.name: _file(main.name, main, key)}
    for name, path in _included(map(Path, include), main.parent, run_root):
        if files.setdefault(name, _file(name, path, "env.include")).path != path:
            message = f"{path} and {files[name].path} would both be copied as {name}. Rename one."
            raise RlrunError(error("conflict", message, "env.include"))
    return tuple(files.values())


def check_source(path: Path, name: str, key: str, runs_in_this_python: bool) -> list[Finding]:
    """Check the syntax of the file that `key` names, and that it defines `name`, without running it."""
    code = "bad-reward" if key == "env.reward" else "bad-env"
    try:
        source = path.read_text(encoding="utf-8-sig", errors="replace")
        table = symtable.symtable(source, str(path), "exec")
    except (SyntaxError, ValueError) as problem:
        if not runs_in_this_python:  # Another interpreter may accept newer syntax.
            return []
        where, why = getattr(problem, "lineno", None) or 1, getattr(problem, "msg", problem)
        return [error(code, f"{path}, line {where}, is not Python: {why}.", key)]
    if name in table.get_identifiers() or "import *" in source:
        return []
    functions = [symbol.get_name() for symbol in table.get_symbols() if symbol.is_namespace()]
    hint = did_you_mean(name, functions) or f" It has {', '.join(functions) or 'none'}."
    if key != "env.reward":
        return [error(code, f"{path} defines no {name}.{hint}", key)]
    fix = f"Name one after the colon, or write `def {name}(response, answer):`."
    return [error(code, f"{path} has no function {name}.{hint} {fix}", key)]


def takes_answer(code: RewardCode) -> bool:
    """Tell whether the function is given the answer. It is taken to be, unless its definition shows otherwise."""
    from rlrun.runtime.reward_worker import meanings

    try:
        body = ast.parse(code.files[0].path.read_bytes()).body
        functions = {node.name: node for node in body if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)}
        wanted, rest = meanings(_signature(functions[code.function].args), code.function)
    except (OSError, SyntaxError, ValueError, RecursionError, KeyError, TypeError):
        return True
    return "answer" in (*wanted.values(), *rest)


def _signature(given: ast.arguments) -> inspect.Signature:
    kinds, positional = inspect.Parameter, [*given.posonlyargs, *given.args]

    def parameter(node: ast.arg, kind: Any, default: ast.expr | None) -> inspect.Parameter:
        value = kinds.empty if default is None else default.value if isinstance(default, ast.Constant) else None
        return inspect.Parameter(node.arg, kind, default=value)

    defaults = [None] * (len(positional) - len(given.defaults)) + given.defaults
    parameters = [
        parameter(one, kinds.POSITIONAL_OR_KEYWORD, own) for one, own in zip(positional, defaults, strict=True)
    ]
    parameters += [parameter(given.vararg, kinds.VAR_POSITIONAL, None)] if given.vararg else []
    named = zip(given.kwonlyargs, given.kw_defaults, strict=True)
    return inspect.Signature([*parameters, *(parameter(one, kinds.KEYWORD_ONLY, own) for one, own in named)])


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _included(paths: Iterator[Path], home: Path, run_root: str) -> Iterator[tuple[str, Path]]:
    """Yield each included file with its name in the copy: its path below the reward's folder, or beside the reward."""
    for path in paths:
        base = home if path.is_relative_to(home) else path.parent
        if not os.path.isdir(path):
            yield str(path.relative_to(base)), path
        for folder, folders, names in os.walk(path, followlinks=True):
            folders[:] = [one for one in folders if not _NEVER_COPIED.fullmatch(one) and f"{folder}/{one}" != run_root]
            files = (Path(folder, name) for name in names if not _NEVER_COPIED.fullmatch(name))
            yield from ((str(file.relative_to(base)), file) for file in files)


def _file(name: str, path: Path, key: str) -> CodeFile:
    try:
        if path.is_file():
            return CodeFile(name, path, file_digest(path))
        problem = "is not a file" if path.exists() else "does not exist"
    except OSError as failure:
        problem = f"cannot be read: {failure.strerror}"
    raise RlrunError(needs("missing-path", f"{key} names {path}, which {problem}.", key))


def follow_imports(files: Sequence[CodeFile]) -> Imports:
    """Trace the first file's imports from its folder."""
    main, copied = files[0].path, {file.name: file.path for file in files}
    home = main.parent

    def files_of(module: Sequence[str]) -> list[str]:
        stems = ("/".join(module[:end]) for end in range(1, len(module) + 1))
        names = (name for stem in stems for name in (f"{stem}.py", f"{stem}/{_INIT}"))
        return [name for name in names if name in copied or os.path.isfile(home / name)]

    names, left_out, is_named, is_relative = [main.name], set[Path](), False, False
    for name in names:
        folders = name.split("/")[:-1]
        for level, module in _imports(copied.get(name, home / name)):
            if level:
                is_relative |= level == len(folders) + 1
                found = files_of([*folders[: len(folders) + 1 - level], *module]) if level <= len(folders) + 1 else []
            elif module[0] in sys.stdlib_module_names:
                continue
            elif module[0] == home.name and not files_of(module):
                found = files_of(module[1:])
                if _INIT in copied or (not found and os.path.isfile(home / _INIT)):
                    found.insert(0, _INIT)
                is_named |= bool(found)
            else:
                found = files_of(module)
            left_out.update(home / one.partition("/")[0] for one in found if one not in copied)
            # A folder that was left out may be a whole framework's checkout, and is not read.
            names += [one for one in found if one not in names and (one in copied or "/" not in one)]
    # A part of a package would hide the whole of it, where that is installed.
    if is_named and not left_out:
        return Imports(home.name)
    return Imports(_UNNAMED_PACKAGE if is_relative else "", tuple(sorted(left_out)))


def _imports(path: Path) -> Iterator[tuple[int, list[str]]]:
    """Yield the number of leading dots and the dotted name of each import in a file."""
    try:
        tree = ast.parse(path.read_bytes())
    except (OSError, SyntaxError, ValueError, RecursionError):  # The check of its source, or the trial, reports that.
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((0, alias.name.split(".")) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            parents = node.module.split(".") if node.module else []
            yield from ((node.level, [*parents, alias.name]) for alias in node.names)
