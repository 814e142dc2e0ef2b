"""A run's samples as one HTML file that needs no network. Its script shows them only as text."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from string import Template
from typing import Any

from rlrun.findings import Finding
from rlrun.report.samples import Sample, after_prompt, groups_of

MOST_STEPS = 40
"""Of training, and of evaluations."""
_MOST_CHARACTERS = 15_000_000
"""Of each of the two. A browser slows down beyond this."""
_FOLDER = Path(__file__).parent


def spread(steps: Sequence[int]) -> list[int]:
    """Choose the steps to show: evenly, with the first and the last."""
    if len(steps) <= MOST_STEPS:
        return list(steps)
    return [steps[index * (len(steps) - 1) // (MOST_STEPS - 1)] for index in range(MOST_STEPS)]


def groups_within_room(samples: Iterable[Sample], steps: int | None) -> tuple[list[dict[str, Any]], int]:
    """Return the first groups that fit, and how many are left out. With `steps`, each gets an equal share."""
    kept, left_out, used = [], 0, dict[int, int]()
    for group in groups_of(samples):
        first = group[0]
        share = first["step"] if steps else 0
        if used.get(share, 0) > _MOST_CHARACTERS / (steps or 1):
            left_out += 1
            continue
        shared = {name: first[name] for name in ("step", "source", "group", "prompt", "answer")}
        kept.append(shared | {"samples": list(map(_own_fields, group))})
        used[share] = used.get(share, 0) + len(json.dumps(kept[-1], ensure_ascii=False))
    return kept, left_out


def _own_fields(sample: Sample) -> dict[str, Any]:
    own = {name: sample[name] for name in ("response", "score", "parts", "tokens", "finish", "failure")}
    return own | ({"messages": after_prompt(sample)} if "messages" in sample else {})


def render(title: str, groups: Mapping[str, Sequence[Any]], notes: Sequence[str], findings: Sequence[Finding]) -> str:
    data = {"title": title, "groups": groups, "notes": notes, "warnings": [finding.message for finding in findings]}
    files = {name: (_FOLDER / f"samples.{name}").read_text(encoding="utf-8") for name in ("html", "css", "js")}
    # With no `<` in it, no text can end the element that holds the data.
    return Template(files["html"]).substitute(files, data=json.dumps(data, ensure_ascii=False).replace("<", "\\u003c"))
