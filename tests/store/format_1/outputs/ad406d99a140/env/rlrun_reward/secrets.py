"""Values that must reach the trainer, and no log."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterable

SECRETS_FILE = "secrets.sh"
SECRET_NAME = re.compile(r"(^|_)(TOKEN|KEY|APIKEY|SECRET|PASSWORD|PASSWD|CREDENTIALS?)$", re.IGNORECASE)
MASK = b"[secret]"
_SHORTEST_NAMED, _SHORTEST_GUESSED = 4, 12
"""A shorter value would be found in text that has nothing to do with it."""


def secret_values(named: Collection[str]) -> dict[str, str]:
    """The variables that a run names, and those whose own names give them away."""
    return {
        name: value
        for name, value in os.environ.items()
        if (name in named and len(value) >= _SHORTEST_NAMED)
        or (SECRET_NAME.search(name) and len(value) >= _SHORTEST_GUESSED and not os.path.exists(value))
    }


class Redactor:
    """Masks secrets in a stream, wherever its chunks happen to be cut."""

    def __init__(self, secrets: Iterable[str]) -> None:
        self._secrets = sorted(map(os.fsencode, secrets), key=len, reverse=True)
        self._pattern = re.compile(b"|".join(map(re.escape, self._secrets)) or b"(?!)")
        self._held = b""

    def feed(self, chunk: bytes) -> bytes:
        """An empty chunk ends the stream."""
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
