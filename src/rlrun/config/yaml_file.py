"""The one place that reads a user's YAML, however their editor saved it."""

from __future__ import annotations

import codecs
import io
import re
from pathlib import Path
from typing import NamedTuple

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from rlrun.findings import RlrunError, error


class YamlFile(NamedTuple):
    content: DictConfig
    package: str | None
    """From a `# @package` line."""


def read_yaml(path: Path) -> YamlFile:
    def refuse(problem: str) -> RlrunError:
        return RlrunError(error("bad-yaml", f"{path} {problem}"))

    try:
        text = _decode(path.read_bytes())
    except OSError as problem:
        raise refuse(f"cannot be read: {problem.strerror}.") from problem
    # Indentation pasted from a web page: YAML would take these spaces as part of the key.
    text = re.sub(r"(?m)^[ \xa0]+|(?<=[:-])\xa0", lambda spaces: " " * len(spaces[0]), text)
    text = re.sub(r"(?m)(?<![ \t])[ \t]+$", "", text)  # PyYAML refuses a tab even at the end of a line.
    try:
        root = yaml.compose(text, yaml.SafeLoader)
        if not (root is None or isinstance(root, yaml.MappingNode) or root.tag.endswith(":null")):
            raise refuse("must hold `key: value` lines, with a space after each colon.")
        content = OmegaConf.load(io.StringIO(text))
    except yaml.MarkedYAMLError as problem:
        raise refuse(_describe(problem, text)) from problem
    except (yaml.YAMLError, OmegaConfBaseException, ValueError, RecursionError) as problem:
        key = getattr(problem, "full_key", None)
        cause = str(problem).partition("\n")[0]
        raise refuse(f"is not valid YAML{f' at {key}' if key else ''}: {cause}") from problem
    assert isinstance(content, DictConfig)
    return YamlFile(content, _package(text))


def _decode(data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        text = data.decode("utf-16", errors="replace")
    else:
        try:
            text = data.decode("utf-8-sig")
        except UnicodeDecodeError:
            text = data.decode("cp1252", errors="replace")
    return re.sub(r"\r\n?", "\n", text)


def _package(text: str) -> str | None:
    """Hydra overlooks the line if a comment or `---` precedes it, and then misplaces every key."""
    for line in map(str.strip, text.splitlines()):
        if directive := re.match(r"#\s*@package\s+(\S+)", line):
            return directive[1]
        if line and not line.startswith(("#", "---", "%")):
            break
    return None


def _describe(problem: yaml.MarkedYAMLError, text: str) -> str:
    mark = problem.problem_mark or problem.context_mark
    if mark is None:
        return f"is not valid YAML: {problem.problem}."
    # The line itself is not quoted: it may hold a secret.
    where = f"line {mark.line + 1}, column {mark.column + 1}"
    if "\t" in "".join(text.split("\n")[mark.line : mark.line + 1]):
        return f"has a tab at {where}. YAML is indented with spaces."
    opened = problem.context_mark
    context = f" ({problem.context} on line {opened.line + 1})" if opened and opened.line != mark.line else ""
    return f"is not valid YAML at {where}: {problem.problem}{context}."
