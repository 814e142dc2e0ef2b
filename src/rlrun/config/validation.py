"""pydantic's errors as findings: the key, the value, the rule and a fix."""

from __future__ import annotations

import re
from collections.abc import Callable

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from rlrun.config.overrides import format_value
from rlrun.findings import Finding, did_you_mean, error

_RULES = {
    "int_type": "a whole number",
    "float_type": "a number",
    "finite_number": "a finite number",
    "bool_type": "true or false",
    "string_type": "text",
    "string_too_short": "some text",
    "too_short": "at least one source",
    "list_type": "text, or a list of texts",
    "dict_type": "a section of `key: value` lines",
    "model_type": "a section of `key: value` lines",
    "greater_than": "more than {gt:g}",
    "greater_than_equal": "at least {ge:g}",
    "less_than": "less than {lt:.10g}",
    "less_than_equal": "at most {le:g}",
    "literal_error": "{expected}",
}


def describe(
    problem: ValidationError,
    *,
    where: Callable[[str], str],
    fix: Callable[[str], list[str]] = lambda key: [],
    siblings: Callable[[str], list[str]] = lambda key: [],
    prefix: str = "",
) -> list[Finding]:
    """Convert a validation error to findings.

    The callables give a key's origin, the overrides that repair it, and the names beside it.
    """
    findings = {}
    for details in problem.errors():
        path = tuple(part for part in details["loc"] if not str(part).startswith("<"))  # A union's tags.
        path = path[:3] if _is_native(details) else path
        key = prefix + ".".join(map(str, path))
        if details["type"] == "extra_forbidden":
            section, dot, name = key.rpartition(".")
            hint = did_you_mean(name, siblings(key), section + dot)
            listing = f" The keys there are {', '.join(siblings(key))}."
            findings[key] = error("unknown-key", f"{key} is not a key{where(key)}.{hint or listing}", key)
        elif details["type"] == "missing":
            findings[key] = error("missing-value", f"{key} has no value. Give it one: {key}=...", key)
        elif key not in findings:
            rule, hint = _rule(details)
            shown = "a section" if isinstance(details["input"], dict) else format_value(details["input"])
            message = f"{key} is {shown}{where(key)}, but must be {rule}.{hint}"
            findings[key] = error("bad-value", message, key, fix=() if hint else fix(key))
    return list(findings.values())


def _is_native(details: ErrorDetails) -> bool:
    return details["loc"][0] == "native" or "chat_template_kwargs" in details["loc"][:-1]


def _rule(details: ErrorDetails) -> tuple[str, str]:
    kind, value = details["type"], details["input"]
    if _is_native(details):
        return "true, false, a finite number, text, or a list of those", ""
    rule = _RULES[kind].format(**details.get("ctx", {})) if kind in _RULES else details["msg"]
    if kind == "literal_error":
        return rule.replace("'", ""), did_you_mean(str(value), re.findall(r"'(\w+)'", rule))
    if kind == "string_type" and isinstance(value, float | bool):
        return rule, " Put it in quotes."
    return rule, ""
