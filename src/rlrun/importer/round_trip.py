"""Compare a script's arguments with those that its experiment plans."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

from rlrun import backends
from rlrun.importer.arguments import map_strings, same
from rlrun.importer.draft import Draft
from rlrun.store.job import Job

Verdict = Literal[
    "same", "default", "lost", "changed", "open", "secret", "null", "restated", "unread", "run-folder", "added"
]
DIFFERENCES: dict[Verdict, str] = {
    "lost": "Lost",
    "changed": "Changed",
    "open": "To fill in",
    "secret": "Secrets, to be taken from the environment",
    "null": "Null in the script, and so left to the framework's default",
    "restated": "Written otherwise, with the same meaning",
    "unread": "Left out, as this run does not read them",
    "run-folder": "Moved into the run's folder",
    "added": "Added",
}
"""Headings, most serious first. Not listed: `same`, and `default`, an added argument with the framework's default."""
_SAME: tuple[Verdict, str] = ("same", "")


class Line(NamedTuple):
    """One argument, as the script gives it and as the experiment plans it."""

    name: str
    verdict: Verdict
    script: Any
    planned: Any
    """None where it is not given."""
    place: str | None
    reason: str = ""


def compare(draft: Draft, job: Job, shown: Callable[[str], str]) -> Iterator[Line]:
    """Yield a line for each argument. `shown` formats the unknowns in a script's text as a plan would."""
    given, reader, places = draft.state.args, draft.reader, draft.arguments.places
    planned, owners = {}, {setting.name: setting.keys for setting in reader.managed(job.run)}
    for argument in job.command.arguments:
        for name, value in draft.parsed([argument.words]):
            planned[name], owners[name] = value, argument.keys
    for name in dict.fromkeys([*given, *planned]):
        value, keys = map_strings(given.get(name), shown), owners.get(name, ())
        if name in given and name in planned and same(value, planned[name]):
            verdict, reason = _SAME
        elif not draft.unknown.keys().isdisjoint([*keys, draft.native_key(name)]):
            verdict, reason = "open", ""
        elif name in given:
            verdict, reason = _judge_given(draft, name, planned.get(name), keys)
        else:
            verdict, reason = _judge_added(draft, name, planned.get(name), keys)
        place = str(places[name]) if name in places else None
        yield Line(reader.as_written(name), verdict, value, planned.get(name), place, reason)
    for name, variable in draft.arguments.secrets.items():
        reason = "the argument is left out, so the trainer must read this variable of run.secrets"
        yield Line(reader.as_written(name), "secret", f"${variable}", None, str(places[name]), reason)


def _judge_given(draft: Draft, name: str, planned: Any, keys: Sequence[str]) -> tuple[Verdict, str]:
    state = draft.state
    is_null = state.args[name] is None and planned is None
    if is_null and (state.defaults[name] is None if name in state.defaults else keys):
        return _SAME
    if remark := state.remarks.get(name):
        return "changed" if remark.changes_run else "restated", remark.reason
    if "run.root" in keys:
        return "run-folder", ""
    if planned is not None:
        return "changed", f"it follows from {keys[0]}"
    if keys or name in state.used:
        return "unread", f"by {keys[0]}" if keys else ""
    if is_null and name not in state.defaults:
        return "null", ""
    return "lost", "a native key cannot be infinite, an empty mapping or a list of lists"


def _judge_added(draft: Draft, name: str, planned: Any, keys: Sequence[str]) -> tuple[Verdict, str]:
    state, backend = draft.state, backends.get(draft.launch.backend)
    default = state.defaults.get(name)
    if same(default, planned) or name in state.implicit:
        return "default", ""
    if remark := state.remarks.get(name):
        return "changed" if remark.changes_run else "added", remark.reason
    is_managed = default is not None and not keys[0].startswith(("native.", "run.root"))
    if is_managed and not backend.leaves_maths_alone(name):
        return "changed", f"{backend.title}'s default is {default}"
    return "added", ""
