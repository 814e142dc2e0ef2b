"""What the doctor's checks share."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rlrun.config.compose import Composer
from rlrun.config.schema import Run
from rlrun.config.sweep.expand import expand
from rlrun.findings import Finding
from rlrun.plan.planner import PlannedRun, Request, open_catalog, plan_one

_MINIMAL_RUN = ("model=tiny", "env=copy")


@dataclass(frozen=True)
class Check:
    """One line of `rlrun doctor`, with its findings."""

    subject: str
    summary: str
    findings: Sequence[Finding] = ()

    @property
    def is_ok(self) -> bool:
        return all(finding.level in ("warning", "note") for finding in self.findings)

    def to_json(self) -> dict[str, Any]:
        findings = [finding.to_json() for finding in self.findings]
        return {"subject": self.subject, "summary": self.summary, "ok": self.is_ok, "findings": findings}


class Checkup:
    """The site, examined through small plans so that the doctor sees each value as a launch would."""

    def __init__(self, config_dirs: Sequence[str]) -> None:
        self._config_dirs, self._catalog = config_dirs, open_catalog(config_dirs)
        self._composer = Composer(self._catalog)
        self.site, self.site_findings = self._composer.site, self._composer.findings

    def plan(self, *overrides: str) -> PlannedRun:
        return plan_one(Request(overrides=[*_MINIMAL_RUN, *overrides], config_dirs=self._config_dirs))

    def compose(self, *overrides: str) -> Run:
        (point,) = expand([*_MINIMAL_RUN, *overrides], self._catalog).points()
        return self._composer.compose(point).run


def about(planned: PlannedRun, *prefixes: str) -> list[Finding]:
    """Return the findings whose first key starts with one of `prefixes`."""
    return [found for found in planned.findings if found.keys and found.keys[0].startswith(prefixes)]
