"""Reads the keys of a config that is a tree of dataclasses, without running any of it."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from rlrun_source_tree import SourceTree, literal

_SCALARS = ("bool", "int", "float", "str")
_MAPPINGS = ("dict", "Dict", "Mapping", "DictConfig")
_BASE = ("skyrl.train.config", "SkyRLTrainConfig")
_PLACES = {"algorithm_cls": "trainer.algorithm", "trainer_cls": "trainer", "generator_cls": "generator"}
"""The section that each argument of `make_config` replaces, in their order."""


@dataclass
class Section:
    """An instance of a dataclass."""

    kinds: dict[str, str] = field(default_factory=dict)
    values: dict[str, Any] = field(default_factory=dict)

    def entries(self, prefix: str = "") -> Iterator[tuple[str, str, Any]]:
        """List each key with its type and default."""
        for name, value in self.values.items():
            if isinstance(value, Section):
                yield from value.entries(f"{prefix}{name}.")
            elif self.kinds[name] == "dict":
                yield f"{prefix}{name}.*", "any", None
            else:
                yield prefix + name, self.kinds[name], value

    def at(self, path: str) -> Any:
        found: Any = self
        for name in filter(None, path.split(".")):
            found = found.values.get(name) if isinstance(found, Section) else None
        return found

    def put(self, path: str, value: Any) -> None:
        parent, _, name = path.rpartition(".")
        if isinstance(section := self.at(parent), Section) and name in section.values:
            section.values[name] = value


def config_of(tree: SourceTree, entrypoint: str) -> tuple[Section, bool]:
    """Build the config that an entry point parses, or else SkyRL's. Also tell whether it is the entry point's."""
    calls = (node.func for node in ast.walk(tree.module(entrypoint)) if isinstance(node, ast.Call))
    parsers = (call.value for call in calls if isinstance(call, ast.Attribute) and call.attr == "from_cli_overrides")
    own = next(filter(None, (_built(tree, entrypoint, ast.unparse(parser)) for parser in parsers)), None)
    config = own or _built(tree, *_BASE)
    if config is None:
        raise LookupError(f"{'.'.join(_BASE)} is not there")
    return config, own is not None


def _built(tree: SourceTree, module: str, name: str, given: Mapping[str, Any] | None = None) -> Section | None:
    """Build a class's instance. There is none if the class is no dataclass, or if a part of it is not in the tree."""
    found = tree.find(module, name)
    if found and isinstance(found.node, ast.Assign):
        call = found.node.value
        if not (isinstance(call, ast.Call) and ast.unparse(call.func) == "make_config"):
            return None
        classes = dict(zip(_PLACES, call.args, strict=False)) | {str(word.arg): word.value for word in call.keywords}
        places = {_PLACES.get(one, one.removesuffix("_cls")): ast.unparse(value) for one, value in classes.items()}
        parts = {place: _built(tree, found.module, places[place]) for place in sorted(places)}
        return _built(tree, *_BASE, parts) if all(parts.values()) else None
    section = Section()
    for key, (home, annotation, default) in tree.fields(module, name).items():
        options = _options(annotation)
        inner = next(filter(None, (_built(tree, home, ast.unparse(option)) for option in options)), None)
        is_mapping = any(_head(option) in _MAPPINGS for option in options)
        # A class from another package may have any key.
        is_unknown = any(_head(option).endswith("Config") for option in options)
        section.kinds[key] = "dict" if is_mapping or is_unknown else "|".join(map(_kind, options)) or "any"
        value = _value(tree, home, default, section)
        section.values[key] = value if inner is None or isinstance(value, Section) else _unset(inner)
    if not section.values:
        return None
    for path, value in (given or {}).items():
        section.put(path, value)
    for home, statement in _post_init(tree, module, name):
        # As in `if self.a.b is None: self.a.b = ...`.
        if isinstance(statement, ast.If) and isinstance(first := statement.body[0], ast.Assign):
            target = ast.unparse(first.targets[0])
            path, is_default = target.removeprefix("self."), ast.unparse(statement.test) == f"{target} is None"
            if is_default and section.at(path) in (None, _unset(section.at(path))):
                section.put(path, _value(tree, home, first.value, section) or section.at(path))
    return section


def _unset(value: Any) -> Any:
    """Return a section as it is until one of its keys is given."""
    if isinstance(value, Section):
        return Section(value.kinds, {name: _unset(inner) for name, inner in value.values.items()})
    return None


def _post_init(tree: SourceTree, module: str, name: str) -> Iterator[tuple[str, ast.stmt]]:
    found = tree.find(module, name)
    if found is None or not isinstance(found.node, ast.ClassDef):
        return
    for base in map(ast.unparse, found.node.bases):
        if (found.module, base) != (module, name):
            yield from _post_init(tree, found.module, base)
    for node in found.node.body:
        if isinstance(node, ast.FunctionDef) and node.name == "__post_init__":
            yield from ((found.module, statement) for statement in node.body)


def _value(tree: SourceTree, module: str, node: ast.expr | None, own: Section) -> Any:
    """Work out a default. It is None if that would need running."""
    if isinstance(node, ast.Lambda):
        return _value(tree, module, node.body, own)
    if isinstance(node, ast.Attribute) and ast.unparse(node).startswith("self."):
        return own.at(ast.unparse(node).removeprefix("self."))
    if isinstance(node, ast.Name):
        found = tree.find(module, node.id)
        is_constant = found and isinstance(found.node, ast.Assign)
        return literal(getattr(found and found.node, "value", None)) if is_constant else _built(tree, module, node.id)
    if not isinstance(node, ast.Call):
        return literal(node)
    given = {str(word.arg): _value(tree, module, word.value, own) for word in node.keywords}
    if _head(node.func) == "field":
        return given.get("default", given.get("default_factory"))
    if _head(node.func) == "deepcopy":
        return _value(tree, module, node.args[0], own)
    return _built(tree, module, ast.unparse(node.func), given)


def _head(node: ast.expr) -> str:
    """Return `List` for `typing.List[str]`."""
    return ast.unparse(node).partition("[")[0].rpartition(".")[2]


def _inside(node: ast.expr) -> list[ast.expr]:
    inner = node.slice if isinstance(node, ast.Subscript) else ast.Tuple([])
    return inner.elts if isinstance(inner, ast.Tuple) else [inner]


def _options(annotation: ast.expr) -> list[ast.expr]:
    """List the types of a union, other than None."""
    if isinstance(annotation, ast.BinOp):
        return [*_options(annotation.left), *_options(annotation.right)]
    if _head(annotation) in ("Optional", "Union"):
        return [option for inner in _inside(annotation) for option in _options(inner)]
    return [] if _head(annotation) == "None" else [annotation]


def _kind(annotation: ast.expr) -> str:
    head, inner = _head(annotation), _inside(annotation)
    if head in ("list", "List"):
        return f"list[{_kind(inner[0]) if inner else 'any'}]"
    if head == "Literal":
        head = type(literal(inner[0])).__name__
    return head if head in _SCALARS else "any"
