"""Telling a secret from a setting with a similar name, such as SORT_KEY=length, and keeping it out of logs."""

from __future__ import annotations

import contextlib
import json
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote, quote_plus

SECRETS_FILE = "secrets.sh"
MASK = b"[secret]"
_SHORTEST_NAMED, _SHORTEST_GUESSED = 4, 12
"""A shorter value would be found in text that has nothing to do with it."""
_CREDENTIAL = re.compile(
    r"(API|ACCESS|WANDB|SWANLAB|PRIVATE|OPENAI)_?KEY|(HF|HUB|API|AUTH|ACCESS|WANDB|GITHUB)_?TOKEN(?![A-Z])|SECRET|PASSW",
    re.IGNORECASE,
)
_NAMES_ITS_PLACE = re.compile(r"_(FILE|PATH|DIR|VAR|ENV|NAME)$", re.IGNORECASE)
_LIKELY = re.compile(r"(^|_)(TOKEN|PASS|PWD|PAT|CREDENTIALS?)$")
"""A variable with such a name is a secret whatever its value, unless that is plainly a number, a path or a tag."""
_POSSIBLE = re.compile(r"(^|_)(TOKENS?|KEYS?|PASS|PWD|PAT|CREDENTIALS?|AUTH|AUTHORIZATION|COOKIE)(_|$)", re.IGNORECASE)
_ML_TERMS = re.compile(
    r"(^|_)(EOS|BOS|EOT|PAD|UNK|SEP|CLS|MASK|STOP|END|START|BEGIN|THINK|THINKING|ANSWER|IMAGE|SPECIAL|PER|NEXT|LAST"
    r"|FIRST|SECOND|FORWARD|BACKWARD|SINGLE|MULTI|YES|NO|SORT|INPUT|LABEL|PROMPT|METRIC|CACHE)_(TOKEN|PASS|KEY)$"
)
_RANDOM = r"(?=[\w.+-]{0,99}\d)(?=[\w.+-]{0,99}[A-Za-z\d]{12})[\w.+/=-]+"
_LITERAL = r"[^\s\"'$<{`\\&;-][^\s\"'\\&;]*"
"""Not a variable, a command's output or a placeholder."""
_WHOLE = (
    r"\b(?:hf_|sk-|gh[opsu]_|github_pat_|glpat-|xox[bp]-|wandb_v1_|AIza)"
    r"(?=[\w-]{0,99}[A-Z\d])(?=[\w-]{0,99}[A-Za-z\d]{16})[\w-]+",
    r"\bAKIA[A-Z\d]{16}\b|\beyJ[\w-]{8,}\.eyJ[\w.-]+|-----BEGIN [A-Z ]*PRIVATE KEY[^\"']*",
    r"\b\w{2,10}://(?:[^/\s:@]*:[^/\s@]+|\w{16,200})@\S+",
    r"https://(?:hooks\.slack\.com|discord\.com/api/webhooks|open\.feishu\.cn/open-apis/bot)/\S+",
)
_LABELLED = (
    (r"(?:api.?key|(?:hf|auth|access).token|secret|password)\\?[\"']?[ :=]{1,3}\\?[\"']?", _RANDOM),
    (r"\bBearer ", r"(?=[\w.-]{0,99}\d)[\w.+/=~-]{6,}"),
    (r"\bAuthorization\\?[\"']?[ :=]{1,3}\\?[\"']?(?:Bearer|Basic|Token) ", _LITERAL),
    (r"[?&](?:api.?key|(?:access.|auth.)?token|sig|signature|(?:client.)?secret|password)=", _LITERAL),
    (r"[?&]key=", _RANDOM),
    (r"(?<![\w-])--(?:token|password|api-key)[ =][\"']?", _LITERAL),
)
_SHAPED = re.compile("|".join([*_WHOLE, *(f"(?i:{label})({value})" for label, value in _LABELLED)]))
_LOGINS = {"wandb": "WANDB_API_KEY", "swanlab": "SWANLAB_API_KEY", "hf": "HF_TOKEN", "huggingface-cli": "HF_TOKEN"}


def secret_values(named: Collection[str]) -> dict[str, str]:
    """Return the variables that a run names, and those whose names or shapes give them away."""
    return {
        name: value
        for name, value in os.environ.items()
        if (name in named and len(value) >= _SHORTEST_NAMED)
        or (len(value) >= _SHORTEST_GUESSED and is_secret(name, value) and not os.path.exists(value))
    }


def hub_token() -> list[str]:
    """Return the token of `hf auth login`, if there is one. The trainer reads it from the same file."""
    with contextlib.suppress(KeyError, OSError, ValueError):
        token = Path(os.environ["HF_TOKEN_PATH"]).read_text().strip()
        if len(token) >= _SHORTEST_GUESSED:
            return [token]
    return []


class Redactor:
    """Masks secrets in a stream, wherever its chunks happen to be cut."""

    def __init__(self, secrets: Iterable[str]) -> None:
        self._secrets = sorted({os.fsencode(form) for one in secrets for form in _forms(one)}, key=len, reverse=True)
        self._pattern = re.compile(b"|".join(map(re.escape, self._secrets)) or b"(?!)")
        self._held = b""

    def feed(self, chunk: bytes) -> bytes:
        """Return the masked text that is safe to write so far. An empty chunk ends the stream."""
        data = self._held + chunk
        cut = self._start_of_unfinished(data) if chunk else len(data)
        self._held = data[cut:]
        return self.masked(data[:cut])

    def masked(self, whole: bytes) -> bytes:
        return self._pattern.sub(MASK, whole)

    def masked_in(self, value: Any) -> Any:
        """Mask each text within lists and dicts."""
        if not self._secrets:
            return value
        if isinstance(value, str):
            return self.masked(value.encode(errors="replace")).decode(errors="replace")
        if isinstance(value, dict):
            return {self.masked_in(name): self.masked_in(inner) for name, inner in value.items()}
        return [self.masked_in(inner) for inner in value] if isinstance(value, list) else value

    def _start_of_unfinished(self, data: bytes) -> int:
        longest = len(self._secrets[0]) if self._secrets else 0
        starts = range(max(0, len(data) - longest), len(data))
        cut = next((at for at in starts if any(s.startswith(data[at:]) for s in self._secrets)), len(data))
        return next((match.start() for match in self._pattern.finditer(data) if match.start() < cut < match.end()), cut)


def has_shape(text: str) -> bool:
    """Return whether a text holds a well-known token, a URL with a password, a webhook, or a labelled credential."""
    return _SHAPED.search(text) is not None


def masked(text: str, mark: str) -> str:
    """Replace each secret that is recognisable by its shape with `mark`. A label stays."""
    return _SHAPED.sub(lambda found: found[0].removesuffix(found[found.lastindex or 0]) + mark, text)


def logins(words: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Yield the variable and the value of the secret in a command such as `wandb login KEY`."""
    name = _LOGINS.get(words[0].rpartition("/")[2])
    if name and "login" in words:
        yield from ((name, word) for word in words[1:] if re.fullmatch(r"\w[\w-]{15,}", word))


def names_a_credential(name: str) -> bool:
    """Return whether the name of a variable, a flag or a dotted key is that of a credential."""
    return bool(_CREDENTIAL.search(_last(name))) and not _NAMES_ITS_PLACE.search(_last(name))


def is_secret(name: str, value: str) -> bool:
    if not value or value.lower() in ("true", "false", "none", "null"):
        return False
    if names_a_credential(name) or _SHAPED.fullmatch(value):
        return True
    last = _last(name)
    if _ML_TERMS.search(last.upper()) or _NAMES_ITS_PLACE.search(last):
        return False
    if _LIKELY.search(last):
        return not re.fullmatch(r"\d{1,5}|[~.]*/.*|<.*>|\[.*\]", value)
    return bool(_POSSIBLE.search(last)) and _looks_random(value)


def _forms(secret: str) -> list[str]:
    """Return a secret as it is, and as it is written in a URL or in JSON."""
    raw = os.fsencode(secret)
    return [secret, quote(raw), quote(raw, safe=""), quote_plus(raw), json.dumps(secret)[1:-1]]


def _looks_random(value: str) -> bool:
    runs = re.findall(r"[A-Za-z\d]{12,}", value) if "/" not in value else []
    return any(not run.isalpha() or len(re.findall(r"[a-z][A-Z]", run)) > 3 for run in runs)


def _last(name: str) -> str:
    return name.rpartition(".")[2].replace("-", "_")


def without_secret_defaults(tables: Mapping[str, Mapping[str, Any]]) -> dict[str, dict[str, Any]]:
    """Keep only the type of each key whose default in a framework's config is a secret."""

    def cleaned(name: str, entry: Any) -> Any:
        texts = [part for part in entry[1:] if isinstance(part, str)] if isinstance(entry, list) else []
        return entry[:1] if any(is_secret(name, text) or masked(text, "") != text for text in texts) else entry

    return {engine: {name: cleaned(name, entry) for name, entry in table.items()} for engine, table in tables.items()}
