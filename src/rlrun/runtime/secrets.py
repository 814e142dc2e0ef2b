"""Values that must reach the trainer, and no log."""

from __future__ import annotations

import contextlib
import json
import os
import re
from collections.abc import Collection, Iterable
from pathlib import Path
from urllib.parse import quote, quote_plus

from .secret_detection import is_secret

SECRETS_FILE = "secrets.sh"
MASK = b"[secret]"
_SHORTEST_NAMED, _SHORTEST_GUESSED = 4, 12
"""A shorter value would be found in text that has nothing to do with it."""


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


def _forms(secret: str) -> list[str]:
    """Return a secret as it is, and as it is written in a URL or in JSON."""
    raw = os.fsencode(secret)
    return [secret, quote(raw), quote(raw, safe=""), quote_plus(raw), json.dumps(secret)[1:-1]]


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

    def _start_of_unfinished(self, data: bytes) -> int:
        longest = len(self._secrets[0]) if self._secrets else 0
        starts = range(max(0, len(data) - longest), len(data))
        cut = next((at for at in starts if any(s.startswith(data[at:]) for s in self._secrets)), len(data))
        return next((match.start() for match in self._pattern.finditer(data) if match.start() < cut < match.end()), cut)
