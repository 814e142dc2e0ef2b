"""Telling a secret in a script from a setting with a similar name, such as INPUT_KEY=prompt."""

from __future__ import annotations

import re

from rlrun.runtime.secrets import SECRET_NAME

_CREDENTIAL = re.compile(
    r"(API|ACCESS|WANDB|SWANLAB|PRIVATE|OPENAI)_?KEY|(HF|HUB|API|AUTH|ACCESS|WANDB|GITHUB)_?TOKEN$|SECRET|PASSW",
    re.IGNORECASE,
)
SHAPED = re.compile(
    r"\b(?:hf_|sk-|ghp_|wandb_v1_)(?=[\w-]{0,99}[A-Z\d])(?=[\w-]{0,99}[A-Za-z\d]{20})[\w-]+|\b\w{2,10}://[^/\s:@]*:[^/\s@]+@\S+"
)
"""A well-known token, or a URL with a password."""


def names_a_credential(name: str) -> bool:
    """`name` is a variable's, a flag's or a dotted key's."""
    last = name.rpartition(".")[2].replace("-", "_")
    return bool(_CREDENTIAL.search(last)) and not re.search(r"_(FILE|PATH|DIR|VAR|ENV|NAME)$", last, re.IGNORECASE)


def is_secret(name: str, value: str) -> bool:
    if not value or value.lower() in ("true", "false", "none", "null"):
        return False
    looks_random = "/" not in value and any(not run.isalpha() for run in re.findall(r"[A-Za-z\d]{12,}", value))
    is_named = SECRET_NAME.search(name.rpartition(".")[2].replace("-", "_"))
    return names_a_credential(name) or bool(SHAPED.fullmatch(value) or (is_named and looks_random))
