"""The script's arguments against those that its experiment plans."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple

from rlrun import backends
from rlrun.importer.draft import Draft
from rlrun.importer.values import mapped, same
from rlrun.store.job import Job

Verdict = Literal["same", "default", "restated", "unread", "added", "run-folder", "secret", "open", "changed", "lost"]
VERDICTS: dict[Verdict, str] = {
    "lost": "Lost",
    "changed": "Changed",
    "open": "To fill in",
    "secret": "Secrets, taken from the environment instead",
    "restated": "Written otherwise, with the same meaning",
    "unread": "Left out, as this run does not read them",
    "run-folder": "Moved into the run's folder",
    "added": "Added",
}
"""Those that are differences, the weightiest first. `default` is an added argument with the framework's own value."""


class Line(NamedTuple):
    name: str
    verdict: Verdict
    script: Any
    planned: Any
    """None where it is not given."""
    place: str | None
    reason: str = ""


def compare(draft: Draft, job: Job, shown: Callable[[str], str]) -> Iterator[Line]:
    reading, reader = draft.reading, draft.reader
    backend = backends.get(draft.launch.backend)
    title = backend.title
    planned, owners = {}, {setting.name: setting.keys for setting in reader.decided(job.run)}
    for argument in job.command.arguments:
        for name, value in draft.parsed([argument.words]):
            planned[name], owners[name] = value, argument.keys

    def judged(name: str, value: Any) -> tuple[Verdict, str]:
        own, remark, default = owners.get(name, ()), reading.remarks.get(name), reading.defaults.get(name)
        is_given = name in reading.given
        if is_given and (same(value, planned.get(name)) or (value is None and default is None and name not in planned)):
            is_unknown_null = value is None and name not in reading.defaults and name not in owners
            return (
                ("unread", f"a native key cannot be null, so {title}'s default applies")
                if is_unknown_null
                else ("same", "")
            )
        if not draft.unsettled.keys().isdisjoint([*own, draft.native_key(name)]):
            return "open", ""
        if not is_given and (same(default, planned[name]) or name in reading.implicit):
            return "default", ""
        if remark:
            return "changed" if remark.changes_run else "restated", remark.reason
        if "run.root" in own:
            return "run-folder" if is_given else "added", ""
        if not is_given:
            is_decided = own and not own[0].startswith("native.") and default is not None
            matters = is_decided and not backend.leaves_maths_alone(name)
            return ("changed", f"{title}'s default is {default}") if matters else ("added", "")
        if name in planned:
            return "changed", f"it follows from {own[0]}"
        if own or name in reading.used:
            return "unread", f"by {own[0]}" if own else ""
        return "lost", "a native key cannot be null, a mapping or a list of lists"

    for name in dict.fromkeys([*reading.given, *planned]):
        value, place = mapped(reading.given.get(name), shown), draft.arguments.places.get(name)
        verdict, reason = judged(name, value)
        yield Line(reader.spelt(name), verdict, value, planned.get(name), str(place) if place else None, reason)
    for name, variable in draft.arguments.secrets.items():
        yield Line(
            reader.spelt(name),
            "secret",
            f"${variable}",
            None,
            str(draft.arguments.places[name]),
            "it is in run.secrets",
        )
