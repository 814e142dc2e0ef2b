"""1 if math-verify finds that the response's final answer equals the answer."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

from math_verify import parse, verify


def score(response: str, answer: str | list[str]) -> float:
    """A list holds the answers that are all right."""
    # What a model tried while it was thinking is not its answer, even if the length limit cut the thought short.
    given = parse(response.rpartition("</think>")[2].partition("<think>")[0])
    return float(any(verify(_gold(str(one)), given) for one in (answer if isinstance(answer, list) else [answer])))


@lru_cache(maxsize=4096)
def _gold(answer: str) -> Any:
    """GSM8K's worked solutions end in `#### 72`, and MATH's hold a box."""
    final = answer.rpartition("####")[2].strip()
    is_marked = "\\boxed" in final or (final.startswith("$") and final.endswith("$"))
    if gold := parse(final if is_marked else f"\\boxed{{{final}}}"):
        return gold
    raise ValueError(f"math-verify cannot read the answer {final!r}")
