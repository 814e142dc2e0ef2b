"""Telling a secret in a script from a setting with a similar name, such as INPUT_KEY=prompt."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from rlrun.runtime.secrets import SECRET_NAME

_CREDENTIAL = re.compile(
    r"(API|ACCESS|WANDB|SWANLAB|PRIVATE|OPENAI)_?KEY|(HF|HUB|API|AUTH|ACCESS|WANDB|GITHUB)_?TOKEN$|SECRET|PASSW",
    re.IGNORECASE,
)
_MAY_BE_ONE = re.compile(r"(^|_)(AUTH|AUTHORIZATION|PASS|PWD|PAT|KEYS|TOKENS)$", re.IGNORECASE)
_RANDOM = r"(?=[\w.+-]{0,99}\d)(?=[\w.+-]{0,99}[A-Za-z\d]{12})[\w.+/=-]+"
_SHAPES = (
    r"\b(?:hf_|sk-|gh[pos]_|github_pat_|glpat-|xox[bp]-|wandb_v1_)"
    r"(?=[\w-]{0,99}[A-Z\d])(?=[\w-]{0,99}[A-Za-z\d]{20})[\w-]+",
    r"\b\w{2,10}://(?:[^/\s:@]*:[^/\s@]+|\w{16,200})@\S+",
    r"https://(?:hooks\.slack\.com|discord\.com/api/webhooks|open\.feishu\.cn/open-apis/bot)/\S+",
    rf"(?i:\bBearer|(?:api.?key|(?:hf|auth|access).token|secret|password)\\?[\"']?)"
    rf"[ :=]{{1,3}}\\?[\"']?(?P<value>{_RANDOM})",
)
_SHAPED = re.compile("|".join(_SHAPES))
"""A well-known token, a URL with a password, a webhook, or a labelled credential inside a text, such as JSON."""
_LOGINS = {"wandb": "WANDB_API_KEY", "swanlab": "SWANLAB_API_KEY", "hf": "HF_TOKEN", "huggingface-cli": "HF_TOKEN"}


def masked(text: str, mark: str) -> str:
    """With the mark in place of each secret that its shape gives away. A label stays."""
    return _SHAPED.sub(lambda found: found[0].removesuffix(found["value"] or found[0]) + mark, text)


def logins(words: Sequence[str]) -> Iterator[tuple[str, str]]:
    """The variable and the value of the secret in a command such as `wandb login KEY`."""
    if (name := _LOGINS.get(words[0].rpartition("/")[2])) and "login" in words:
        yield from ((name, word) for word in words[1:] if re.fullmatch(r"\w[\w-]{15,}", word))


def names_a_credential(name: str) -> bool:
    """`name` is a variable's, a flag's or a dotted key's."""
    last = name.rpartition(".")[2].replace("-", "_")
    return bool(_CREDENTIAL.search(last)) and not re.search(r"_(FILE|PATH|DIR|VAR|ENV|NAME)$", last, re.IGNORECASE)


def variable_for(argument: str) -> str:
    """The variable that takes the place of a flag or a dotted key."""
    return "WANDB_API_KEY" if argument == "wandb-key" else re.sub(r"\W", "_", argument.rpartition(".")[2]).upper()


def is_secret(name: str, value: str) -> bool:
    if not value or value.lower() in ("true", "false", "none", "null"):
        return False
    looks_random = "/" not in value and any(not run.isalpha() for run in re.findall(r"[A-Za-z\d]{12,}", value))
    last = name.rpartition(".")[2].replace("-", "_")
    is_named = SECRET_NAME.search(last) or _MAY_BE_ONE.search(last)
    return names_a_credential(name) or bool(_SHAPED.fullmatch(value) or (is_named and looks_random))
