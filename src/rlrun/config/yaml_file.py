"""The one place that reads a user's YAML, however their editor saved it."""

from __future__ import annotations

import itertools
import re
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from omegaconf import OmegaConf
from omegaconf._utils import get_yaml_loader
from omegaconf.errors import OmegaConfBaseException

from rlrun.findings import RlrunError, error

MAX_REPEATED_VALUES = 10_000
_Loader = get_yaml_loader()
"""It reads 1e-6 as a number, and refuses a repeated key. `OmegaConf.load` uses it, but would parse the text again."""


class _FastParser(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
    """libyaml's parser, if PyYAML has it. Users' files do without: its errors say less, and deep nesting crashes it."""

    yaml_implicit_resolvers = _Loader.yaml_implicit_resolvers


class YamlFile(NamedTuple):
    """A parsed config file."""

    content: dict[Any, Any]
    """With its interpolations as they were written."""
    package: str | None
    """From a `# @package` line."""


def read_yaml(path: Path, *, is_built_in: bool = False) -> YamlFile:
    """Read and check a file. rlrun's own take a faster way, and the tests hold that it gives the same."""

    def refuse(problem: str) -> RlrunError:
        return RlrunError(error("bad-yaml", f"{path} {problem}"))

    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as problem:
        raise refuse(f"cannot be read: {problem.strerror}.") from problem
    except UnicodeDecodeError as problem:
        raise refuse(not_utf8(problem)) from problem
    # Indentation pasted from a web page: YAML would take these spaces as part of the key.
    text = re.sub(r"(?m)^[ \xa0]+|(?<=[:-])\xa0", lambda spaces: " " * len(spaces[0]), text)
    text = re.sub(r"(?m)(?<![ \t])[ \t]+$", "", text)  # PyYAML refuses a tab even at the end of a line.
    try:
        loader = _Loader(text)
        root = (_FastParser(text) if is_built_in else loader).get_single_node()
        if not (root is None or isinstance(root, yaml.MappingNode) or root.tag.endswith(":null")):
            raise refuse("must hold `key: value` lines, with a space after each colon.")
        if _repeated_by_aliases(root) > MAX_REPEATED_VALUES:
            raise refuse(f"repeats over {MAX_REPEATED_VALUES:,} values through its aliases. Use fewer.")
        _keep_lookalikes_as_text(root)
        content = (root and loader.construct_document(root)) or {}
        if not is_built_in:  # OmegaConf refuses a malformed interpolation, and keys and values of other types.
            content = OmegaConf.to_container(OmegaConf.create(content))
    except yaml.MarkedYAMLError as problem:
        raise refuse(_describe(problem, text)) from problem
    except (yaml.YAMLError, OmegaConfBaseException, ValueError, RecursionError) as problem:
        key = getattr(problem, "full_key", None)
        place, cause = f" at {key}" if key else "", str(problem).partition("\n")[0]
        raise refuse(f"is not valid YAML{place}: {cause}") from problem
    assert isinstance(content, dict)
    return YamlFile(content, _package(text))


def not_utf8(problem: UnicodeDecodeError) -> str:
    """Describe a decoding error, in words that follow the file's name."""
    line = problem.object.count(b"\n", 0, problem.start) + 1
    return f"is not UTF-8, at line {line}. Save it as UTF-8, or convert it with `iconv -f ITS_ENCODING -t utf-8`."


def _repeated_by_aliases(root: yaml.Node | None) -> int:
    sizes: dict[int, int] = {}

    def size(node: yaml.Node) -> int:
        if id(node) not in sizes:
            inner = [] if isinstance(node, yaml.ScalarNode) else node.value
            parts = itertools.chain.from_iterable(inner) if isinstance(node, yaml.MappingNode) else inner
            sizes[id(node)] = 1 + sum(map(size, parts))
        return sizes[id(node)]

    return size(root) - len(sizes) if root else 0


def _keep_lookalikes_as_text(root: yaml.Node | None) -> None:
    """Stop YAML from reading `010` as 8, `4:00:00` as 14400 and the key `0.20` as 0.2."""
    seen, nodes = set(), [(root, False)]
    while nodes:
        node, is_key = nodes.pop()
        if id(node) in seen:
            continue
        seen.add(id(node))
        if isinstance(node, yaml.MappingNode):
            nodes += [pair for key, value in node.value for pair in ((key, True), (value, False))]
        elif isinstance(node, yaml.SequenceNode):
            nodes += [(item, False) for item in node.value]
        elif node and node.tag.endswith((":int", ":float")) and (is_key or re.match(r"[-+]?0\d+$|.*:", node.value)):
            node.tag = yaml.SafeLoader.DEFAULT_SCALAR_TAG


def _package(text: str) -> str | None:
    """Find the `# @package` line. Hydra overlooks it after a comment or `---`, and then misplaces every key."""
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
