"""Config is printed and saved, so it must hold no secret."""

from __future__ import annotations

import re

from rlrun.findings import Finding, error
from rlrun.runtime.secrets import SECRET_NAME

_SECRET_KEY = re.compile(r"((api|wandb|access)[-_.]?key|(hf|auth|access)[-_.]?token|secret|password)$", re.IGNORECASE)
_VARIABLE_READ = re.compile(r"\$\{\s*oc\.env\s*:\s*['\"]?(\w+)")
_VARIABLE_NAMED = re.compile(r"""(?:^|[.\s{,"'])([A-Z][A-Z0-9_]*)\\?["']?\s*[:=]""")
"""A variable's name at the end of a native key, or inside a value that is JSON."""
_URL_PASSWORD = re.compile(r"://[^/\s:@]*:[^/\s@]+@")


def refusal(key: str, value: object, where: str) -> Finding | None:
    """The error for a setting that looks like a secret. It never repeats the value."""
    if value is None or isinstance(value, bool):
        return None
    if key == "run.secrets":
        return _names_only(value, where)
    if key == "launcher.setup":
        value = re.sub(r"""\w+=\\?"?\$""", "", str(value))  # TOKEN=$(cat FILE) holds none.
    names = _VARIABLE_READ.findall(str(value)) + re.findall(r"\bvariables\.(.+)", key)
    names += _VARIABLE_NAMED.findall(f"{key}={value}")
    if not (_SECRET_KEY.search(key) or _URL_PASSWORD.search(str(value)) or any(map(SECRET_NAME.search, names))):
        return None
    message = (
        f"{key} would put a secret in the plan and the run folder{where}. "
        "Remove it, export the variable in your shell, and name it in run.secrets."
    )
    return error("secret-in-config", message, key)


def _names_only(value: object, where: str) -> Finding | None:
    if all(re.fullmatch(r"[A-Z_][A-Z0-9_]*", word) for word in re.findall(r"""[^][,'"\s]+""", str(value))):
        return None
    message = f"run.secrets{where} takes the names of variables, in capitals, and never their values."
    return error("secret-in-config", f"{message} Try run.secrets=[HF_TOKEN].", "run.secrets")
