"""The rules of `run.stop_if`, such as `entropy < 0.05 for 5`."""

from __future__ import annotations

import operator
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from rlrun.runtime.metrics import Row

_COMPARISONS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_OF_SUCCESS = re.compile(r"(eval_)?(reward|pass@[0-9]+)|eval/[^/]+(/pass@[0-9]+)?")
_RULE = re.compile(
    r"(?P<metric>[^\s<>=]+)\s*(?P<comparison>[<>]=?)\s*(?P<bound>[-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?)"
    r"(?:\s+for\s+(?P<times>[1-9][0-9]{0,8}))?(?:\s+after\s+(?P<after>[0-9]{1,9}))?"
)


class Rule(NamedTuple):
    """A bound on a metric, which must be passed in `times` of its values in a row, all after step `after`."""

    metric: str
    comparison: str
    bound: float
    times: int
    after: int

    @classmethod
    def parse(cls, text: str) -> Rule | None:
        if (found := _RULE.fullmatch(text.strip())) is None:
            return None
        counts = int(found["times"] or 1), int(found["after"] or 0)
        return cls(found["metric"], found["comparison"], float(found["bound"]), *counts)

    @property
    def marks_success(self) -> bool:
        return self.comparison.startswith(">") and bool(_OF_SUCCESS.fullmatch(self.metric))

    def first_met(self, rows: Iterable[Row], since: int = 0) -> Row | None:
        """Return the first row, from step `since` on, that completes the rule."""
        in_a_row = 0
        for row in rows:
            if row["step"] > self.after and isinstance(row.get(self.metric), int | float):
                in_a_row = in_a_row + 1 if _COMPARISONS[self.comparison](row[self.metric], self.bound) else 0
                if in_a_row >= self.times and row["step"] >= since:
                    return row
        return None


def why_met(texts: Iterable[str], rows: Sequence[Row], since: int = 0) -> str | None:
    """Say which of the rules the metrics meet, if any."""
    for text in texts:
        if (rule := Rule.parse(text)) and (row := rule.first_met(rows, since)):
            return f'it met "{text}" at step {row["step"]:.0f}, where {rule.metric} was {row[rule.metric]:.3g}'
    return None
