"""A typed function as the JSON schema that chat templates show, and the check of a call against it.

The schema is the one that transformers makes, which an env's interpreter need not have.
"""

from __future__ import annotations

import contextlib
import enum
import inspect
import json
import re
import types
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

Schema = dict[str, Any]

_TYPES: dict[Any, str] = {
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    type(None): "null",
    list: "array",
    tuple: "array",
    dict: "object",
}
_HEADING = re.compile(r"^\s*(Args|Returns|Raises):[ \t]*$", re.MULTILINE)


def schema_of(name: str, function: Callable[..., Any], *, is_method: bool = False) -> Schema:
    """Describe a tool by its type hints and its docstring, which is in Google's style."""
    description, *rest = _HEADING.split(inspect.getdoc(function) or "")
    sections, hints = dict(zip(rest[::2], rest[1::2], strict=True)), typing.get_type_hints(function)
    described, properties, required = _arguments(sections.get("Args", "")), {}, []
    for one in list(inspect.signature(function).parameters.values())[is_method:]:
        if one.name not in hints or one.kind not in (one.POSITIONAL_OR_KEYWORD, one.KEYWORD_ONLY):
            raise TypeError(f"a tool takes named parameters with type hints, and {name} has `{one}`")
        try:
            properties[one.name] = _of_type(hints[one.name]) | _of_text(described.get(one.name, ""))
        except LookupError:
            raise TypeError(f"a tool takes the types that JSON has, and {name} has `{one}`") from None
        required += [one.name] * (one.default is one.empty)
    parameters = {"type": "object", "properties": properties} | ({"required": required} if required else {})
    schema: Schema = {"name": name, "description": description.strip(), "parameters": parameters}
    with contextlib.suppress(LookupError):
        returns = {"description": sections["Returns"].strip()} if "Returns" in sections else {}
        schema["return"] = _of_type(hints["return"]) | returns
    return {"type": "function", "function": schema}


def fault_in(arguments: Mapping[str, Any], tool: Schema) -> str:
    """Say, for the model, what is wrong with a call's arguments, if anything."""
    name, parameters = tool["function"]["name"], tool["function"]["parameters"]
    known = parameters["properties"]
    if unknown := [key for key in arguments if key not in known]:
        return f"{name} has no parameter {unknown[0]}. It has {', '.join(known) or 'none'}"
    if missing := [key for key in parameters.get("required", ()) if key not in arguments]:
        return f"{name} needs {' and '.join(missing)}"
    for key, value in arguments.items():
        if not _fits(value, known[key]):
            return f"{key} does not fit {json.dumps({k: v for k, v in known[key].items() if k != 'description'})}"
    return ""


def _fits(value: Any, schema: Schema) -> bool:
    if value is None and schema.get("nullable"):
        return True
    if "anyOf" in schema:
        return any(_fits(value, one) for one in schema["anyOf"])
    kind, wanted = _TYPES[type(value)], schema.get("type", ())
    is_of_type = not wanted or kind in wanted or (kind == "integer" and "number" in wanted)
    items = value if isinstance(value, list) and "items" in schema else ()
    return is_of_type and value in schema.get("enum", [value]) and all(_fits(one, schema["items"]) for one in items)


def _arguments(section: str) -> dict[str, str]:
    indent = min((len(line) - len(line.lstrip()) for line in section.splitlines() if line.strip()), default=0)
    _, *parts = re.split(rf"(?m)^[ \t]{{{indent}}}(\w+)(?: *\(.*?\))?:", section)
    return {name: re.sub(r"\s*\n\s*", " ", text.strip()) for name, text in zip(parts[::2], parts[1::2], strict=True)}


def _of_text(description: str) -> Schema:
    if listed := re.fullmatch(r"(.*)\(choices:(.*)\)", description, re.IGNORECASE):
        return {"enum": json.loads(listed[2]), "description": listed[1].strip()}
    return {"description": description}


def _of_type(hint: Any) -> Schema:
    origin, inner = typing.get_origin(hint) or hint, typing.get_args(hint)
    if hint is Any:
        return {}
    if origin is Literal:
        return _one_of(inner)
    if isinstance(hint, enum.EnumMeta):
        return _one_of([member.value for member in hint.__members__.values()])  # type: ignore[var-annotated]
    if origin in (typing.Union, types.UnionType):
        return _any_of([_of_type(one) for one in inner if one is not type(None)]) | (
            {"nullable": True} if type(None) in inner else {}
        )
    schema: Schema = {"type": _TYPES[origin]}
    if inner and origin is dict:
        schema["additionalProperties"] = _of_type(inner[1])
    elif inner and origin is tuple and ... not in inner:
        schema["prefixItems"] = list(map(_of_type, inner))
    elif inner:
        schema["items"] = _of_type(inner[0])
    return schema


def _one_of(values: Sequence[Any]) -> Schema:
    kinds = list(dict.fromkeys(_TYPES[type(value)] for value in values))
    return {"type": kinds if kinds[1:] else kinds[0], "enum": list(values)}


def _any_of(schemas: Sequence[Schema]) -> Schema:
    if len(schemas) == 1:
        return schemas[0]
    if all(list(one) == ["type"] for one in schemas):
        return {"type": sorted({one["type"] for one in schemas})}
    return {"anyOf": list(schemas)}
