"""`run.silence`: warnings and notes that the user has seen enough of."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence

from rlrun.findings import Finding, did_you_mean, warning


def audible(findings: Sequence[Finding], silenced: Collection[str]) -> Sequence[Finding]:
    """What would stop a launch is always shown."""
    return tuple(found for found in findings if found.level in ("error", "needs") or found.code not in silenced)


def misspelt(silenced: Collection[str], findings: Sequence[Finding]) -> Iterator[Finding]:
    """A backend from another package has codes of its own, so one that was found is known."""
    if not (unmatched := set(silenced).difference(finding.code for finding in findings)):
        return
    from rlrun import codes  # Most plans have no use for these files.

    for code in sorted(unmatched - codes.known()):
        hint = did_you_mean(code, codes.known()) or " A finding's code follows its level."
        yield warning("unknown-code", f"run.silence has {code}, which is no finding's code.{hint}", "run.silence")
