"""Config is printed and saved, so it must hold no secret."""

from __future__ import annotations

import os
import re
from functools import lru_cache

from rlrun.config import keys
from rlrun.findings import Finding, error
from rlrun.runtime.secrets import has_shape, is_secret, logins

_PROSE = ("env.prompt_template", "env.system_prompt")
_VARIABLE_READ = re.compile(r"\$\{\s*oc\.env\s*:\s*['\"]?(\w+)")
_ASSIGNMENT = re.compile(r"""(?<![\w$])(?<!\$\{)([A-Z][A-Z0-9_]*)\\?["']?\s*[:=]\s*\\?["']?([^\s"',}\\]*)""")
"""In a line for the shell, or in a value that is JSON."""


def refusal(key: str, value: object, where: str) -> Finding | None:
    """Return an error if a setting looks like a secret. The error never repeats the value."""
    if value is None or isinstance(value, bool):
        return None
    if key == "run.secrets":
        return _check_secret_names(value, where)
    text = "\n".join(map(str, value)) if isinstance(value, list) else str(value)
    read = _VARIABLE_READ.findall(text)
    if not (_holds_secret(key, text) or any(is_secret(name, os.environ.get(name) or "unset") for name in read)):
        return None
    message = (
        f"{key} would put a secret in the plan and the run folder{where}. "
        "Remove it, export the variable in your shell, and name it in run.secrets."
    )
    return error("secret-in-config", message, key)


@lru_cache(maxsize=4096)
def _holds_secret(key: str, text: str) -> bool:
    if has_shape(text) or is_secret(key, text.strip("'\"")):
        return True
    assigned = _ASSIGNMENT.findall(text) if keys.like(key) not in _PROSE else []
    if key == "launcher.setup":
        commands = (command.split() for command in re.split(r"""[\n;&|,\[\]]""", re.sub("[\"']", "", text)))
        if any(any(logins(words)) for words in commands if words):
            return True
        assigned = [(name, value) for name, value in assigned if not value.startswith(("$", "`"))]
    return any(is_secret(name, value) for name, value in assigned)


def _check_secret_names(value: object, where: str) -> Finding | None:
    if all(re.fullmatch(r"[A-Z_][A-Z0-9_]*", word) for word in re.findall(r"""[^][,'"\s]+""", str(value))):
        return None
    message = f"run.secrets{where} takes variables' names, in capitals, never their values: run.secrets=[HF_TOKEN]."
    return error("secret-in-config", message, "run.secrets")
