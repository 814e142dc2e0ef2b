"""What each finding's code means. A package keeps those of its own in a `codes.toml`."""

from __future__ import annotations

import tomllib
from functools import cache
from pathlib import Path


@cache
def by_heading() -> dict[str, dict[str, str]]:
    headings: dict[str, dict[str, str]] = {}
    for file in sorted(Path(__file__).parent.rglob("codes.toml"), key=lambda file: (len(file.parts), file)):
        for heading, meanings in tomllib.loads(file.read_text(encoding="utf-8")).items():
            headings.setdefault(heading, {}).update(meanings)
    return headings


def known() -> set[str]:
    return {code for meanings in by_heading().values() for code in meanings}
