"""Reads the flags that source code gives to argparse, without running it, as the entries of a key table."""

from __future__ import annotations

import ast
import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from rlrun_source_tree import Field, SourceTree, literal

MEGATRON_ARGUMENTS = "megatron.training.arguments"
COMPUTED = "@computed_flags"
"""The feature of a tree that has flags whose names only running it would give."""

Entries = dict[str, list[Any]]
_KINDS = {"int": "int", "float": "float", "json.loads": "json"}
_SWITCHES = ("store_true", "store_false", "store_const", "append_const", "count")
_ADDS_FLAGS = re.compile(r"\w*(add|provide|extra|custom|register)\w*_arg(ument)?s\w*")


def read_flags(tree: SourceTree, *modules: str) -> Entries:
    """Read the flags of these modules or scripts, and of the functions that they import to add more."""
    entries: Entries = {}
    defaults: dict[str, Any] = {}
    for module, scope in _scopes(tree, modules):
        for call in (node for node in ast.walk(scope) if isinstance(node, ast.Call)):
            function = ast.unparse(call.func).rpartition(".")[2]
            options = {word.arg: _constant(tree, module, word.value) for word in call.keywords if word.arg}
            if function in ("add_argument", "reset_arg"):
                names = [literal(name) for name in call.args[function == "reset_arg" :]]
                # What reset_arg itself passes on is read where it is called.
                if None in names and ast.unparse(call) != "parser.add_argument(name, **kwargs)":
                    entries[COMPUTED] = ["feature"]
                entries |= _declared(names, options)
            elif function == "set_defaults":
                defaults |= {name.replace("_", "-"): literal(value) for name, value in options.items()}
            elif function == "ArgumentGroupFactory":
                entries |= _generated(tree, module, scope, call)
    for name in defaults.keys() & entries.keys():
        entries[name][1] = defaults[name]
    return entries


def fingerprint(entries: Entries) -> str:
    """Identify a tree by its flags. A framework's number stays the same between releases, and in its forks."""
    return hashlib.sha256(json.dumps(entries, sort_keys=True).encode()).hexdigest()[:16]


def _scopes(tree: SourceTree, modules: tuple[str, ...]) -> Iterator[tuple[str, ast.AST]]:
    for module in modules:
        for node in _imports(tree, module):
            for alias in node.names:
                is_wanted = _ADDS_FLAGS.fullmatch(alias.name)
                found = _imported(tree, module, node, alias.name) if is_wanted else None
                if found and found[0] not in modules:
                    yield found
        yield module, tree.module(module)


def _imports(tree: SourceTree, module: str) -> list[ast.ImportFrom]:
    return [node for node in ast.walk(tree.module(module)) if isinstance(node, ast.ImportFrom)]


def _imported(tree: SourceTree, module: str, node: ast.ImportFrom, name: str) -> tuple[str, ast.AST] | None:
    if node.level:
        return tree.find(module, name)
    beside = f"{module.rpartition('/')[0]}/{node.module}.py" if "/" in module else None  # A script's own folder.
    return (tree.find(beside, name) if beside else None) or tree.find(str(node.module), name)


def _constant(tree: SourceTree, module: str, value: ast.expr) -> ast.expr:
    """Replace a name by what the module assigns to it."""
    if isinstance(value, ast.Name) and value.id.isupper() and (found := tree.find(module, value.id)):
        return getattr(found.node, "value", value)
    return value


def _declared(names: list[Any], options: Mapping[str, ast.expr]) -> Entries:
    flags = [name[2:] for name in names if isinstance(name, str) and name.startswith("--")]
    action, default = options.get("action"), literal(options.get("default"))
    if action and ast.unparse(action).endswith("BooleanOptionalAction"):
        return {name: ["bool", False, []] for flag in flags for name in (flag, f"no-{flag}")}
    if literal(action) in _SWITCHES:  # A switch's default is whether it acts as given when it is not.
        return {flag: ["bool", literal(action) == "store_true" and default is True, []] for flag in flags}
    kind = _KINDS.get(ast.unparse(options["type"]), "str") if "type" in options else "str"
    count = literal(options.get("nargs"))
    if count == "?" or (action and literal(action) is None):
        kind = "any"
    elif count not in (None, 1):
        kind = f"{kind}|list[{kind}]"
    choices = [str(choice) for choice in literal(options.get("choices")) or ()]
    are_words = all(choice.split() == [choice] for choice in choices)
    return {flag: [kind, default, choices if are_words else []] for flag in flags}


def _generated(tree: SourceTree, module: str, scope: ast.AST, call: ast.Call) -> Entries:
    """Read the flags that Megatron's ArgumentGroupFactory makes of a dataclass."""
    name = ast.unparse(call.args[0])
    excluded = next(iter([*call.args[1:], *(word.value for word in call.keywords if word.arg == "exclude")]), None)
    if isinstance(excluded, ast.Name):
        assigned = (node for node in ast.walk(scope) if isinstance(node, ast.Assign) and node.lineno < call.lineno)
        lists = [node.value for node in assigned if ast.unparse(node.targets[0]) == excluded.id]
        excluded = max(lists, key=lambda node: node.lineno, default=None)
    homes = (node.module for node in _imports(tree, module) if any(alias.name == name for alias in node.names))
    fields = tree.fields(next(homes, None) or module, name)
    entries: Entries = {} if fields else {COMPUTED: ["feature"]}
    for attribute, field in fields.items():
        if attribute not in (literal(excluded) or ()):
            entries |= _of_field(tree, attribute.replace("_", "-"), field)
    return entries


def _of_field(tree: SourceTree, flag: str, field: Field) -> Entries:
    given = {word.arg: word.value for word in getattr(field.default, "keywords", ())}
    if literal(given.get("init")) is False:
        return {}
    options = {"default": field.default or ast.Constant(None), **_of_type(tree, field.module, field.annotation)}
    names = [f"--{flag}"]
    if "type" in options and ast.unparse(options["type"]) == "bool":
        is_off = literal(field.default) is False
        options["action"] = ast.Constant("store_true" if is_off else "store_false")
        names = names if is_off else [f"--no-{flag}", f"--disable-{flag}"]
    options |= _items(_items(given.get("metadata")).get("argparse_meta"))
    return _declared(literal(options.get("arg_names")) or names, options)


def _of_type(tree: SourceTree, module: str, annotation: ast.expr) -> dict[str, ast.expr]:
    if isinstance(annotation, ast.BinOp):
        return _of_type(tree, module, annotation.left)
    if isinstance(annotation, ast.Subscript):
        outer, inner = ast.unparse(annotation.value).rpartition(".")[2].lower(), annotation.slice
        items = inner.elts if isinstance(inner, ast.Tuple) else [inner]
        if outer == "literal":
            return {"type": ast.Name(type(literal(items[0])).__name__), "choices": ast.List(items)}
        return _of_type(tree, module, items[0]) | ({"nargs": ast.Constant("+")} if outer == "list" else {})
    found = tree.find(module, annotation.id) if isinstance(annotation, ast.Name) else None
    if found and isinstance(found.node, ast.ClassDef):  # An enum.
        members = (node.targets[0] for node in found.node.body if isinstance(node, ast.Assign))
        return {"choices": ast.List([ast.Constant(ast.unparse(member)) for member in members])}
    return {"type": annotation}


def _items(mapping: ast.expr | None) -> dict[str, ast.expr]:
    if not isinstance(mapping, ast.Dict):
        return {}
    return {str(literal(key)): value for key, value in zip(mapping.keys, mapping.values, strict=True)}
