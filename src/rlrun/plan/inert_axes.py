"""Axes of a sweep that cannot change the result, and what training them anyway would cost."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence

from rlrun.config import keys
from rlrun.config.overrides import spell
from rlrun.findings import Finding, count, warning
from rlrun.plan import limits, no_effect
from rlrun.plan.types import PlannedRun

_TWINS = (
    no_effect.CLAMPS,
    ("optim.adam_beta1", "optim.adam_beta2"),
    ("rollout.eval_samples", "rollout.eval_top_p"),
)
"""A finding's first key is the one without effect, and so is its twin if the finding names that too."""


def check(points: Sequence[PlannedRun]) -> Iterator[Finding]:
    """`points` may share a folder, and are then trained once."""
    alike = defaultdict(list)
    reasons: dict[str, Finding] = {}
    idle_at = [(point, _idle_keys(point)) for point in points] if len(points) > 1 else []
    # A key at its neutral value has no finding, so that is what the others are the same as. Only the framework knows a
    # native key's, but one that it leaves unread at a point is unread at any value.
    unread = {_line(point, key) for point, idle in idle_at for key in idle if key.startswith("native.")}
    for point, idle in idle_at:
        neutral = {*idle, *(axis.key for axis in point.varied if unread and _line(point, axis.key) in unread)}
        place = (keys.DEFAULTS.get(axis.key) if axis.key in neutral else axis.value for axis in point.varied)
        alike[tuple(map(_comparable, place))].append(point)
        reasons = idle | reasons
    twins = [group for group in alike.values() if len(group) > 1]
    inert = [key for key in reasons if any(_varies(key, group) for group in twins)]
    spare = [cost for group in twins for cost in list({one.job.id: one.cost for one in group}.values())[1:]]
    affected = sum(map(len, twins))
    if not inert or not (spare or affected == len(points)):
        return
    where = "" if affected == len(points) else f" at {affected:,} of its {len(points):,} points"
    if spare:
        waste = f"{count(len(spare), 'run')} would only repeat another, wasting {limits.in_words(spare)}"
    else:
        waste = "such points are one run, and are trained once"
    why = " ".join(dict.fromkeys(reasons[key].message for key in inert))
    message = f"The sweep varies {' and '.join(inert)}, which cannot change the result{where}: {waste}. {why}"
    yield warning("inert-axis", message, *dict.fromkeys([*inert, *(reasons[key].keys[-1] for key in inert)]))


def _idle_keys(point: PlannedRun) -> dict[str, Finding]:
    swept, idle = {axis.key for axis in point.varied}, dict[str, Finding]()
    for finding in (*no_effect.dormant(point.job.run), *point.findings):
        if finding.code.endswith(("no-effect", "ignored-key")) and finding.keys:
            first = finding.keys[0]
            twins = next((pair for pair in _TWINS if first in pair), (first,))
            idle |= {key: finding for key in twins if key in swept and key in finding.keys}
    return idle


def _line(point: PlannedRun, key: str) -> tuple[object, ...]:
    """What the points have in common that differ from this one in `key` alone."""
    return key, *(_comparable(axis.value) for axis in point.varied if axis.key != key)


def _varies(key: str, points: Sequence[PlannedRun]) -> bool:
    return len({spell(axis.value) for point in points for axis in point.varied if axis.key == key}) > 1


def _comparable(value: object) -> object:
    """16 is 16.0, and a list can be no key."""
    return value if isinstance(value, int | float) else spell(value)
