"""Which of a script's arguments stay native: all that its Run keys do not give back by `translate`."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rlrun import backends
from rlrun.backends.base import Facts
from rlrun.backends.mapping import Setting
from rlrun.config import keys
from rlrun.config.layers import Settings
from rlrun.config.overrides import format_value, literal
from rlrun.config.resolve import resolve
from rlrun.config.schema import Run
from rlrun.findings import Finding, RlrunError, error
from rlrun.importer.draft import Draft
from rlrun.importer.shell.source import unreadable
from rlrun.importer.shell.unknowns import Unknowns
from rlrun.importer.values import is_plain, mapped, same

_TAKES_TEXT = re.compile(
    r"(path|dir|file|name|project|group|team|url|checkpoint|data|config|load|save|model|key|type|mode|id|host)s?$"
)
"""Only such a key can read a site value, which is text."""


def add_native_keys(draft: Draft, unknowns: Unknowns) -> None:
    def placeheld(value: Any) -> Any:
        return mapped(value, lambda text: unknowns.replaced(text, lambda _: "<site.open>"))

    reading = draft.reading
    given = {name: value for name, value in reading.given.items() if not name.startswith("--") and is_plain(value)}
    values = {key: placeheld(value) for key, value in (draft.values | draft.stand_ins).items()}
    every = values | {draft.native_key(name): placeheld(value) for name, value in given.items()}
    decided = {setting.name: setting for setting in draft.reader.managed(_run(draft, every))}
    written = _translated(draft, _run(draft, values))

    native: dict[str, Any] = {}
    for name, value in given.items():
        is_beyond = name in reading.unmapped - reading.used
        is_written = name in written and same(placeheld(value), written[name])
        if (is_written and name not in decided) or (not is_beyond and (is_written or name in reading.remarks)):
            continue
        if name not in decided:
            native[name] = value
        elif is_beyond or (name in written and _is_settled(decided[name], draft)):
            native[name] = value
            draft.refused.add(name)
    # A default that no Run gives, such as a critic, must not turn into another in silence.
    for name in sorted((reading.unmapped - reading.used - reading.given.keys()) & decided.keys()):
        if is_plain(default := reading.defaults.get(name)) and not same(default, written.get(name)):
            native[name] = default
            draft.refused.add(name)
    # What rlrun proposes may depend on the native keys, so those that it was to stand in for are checked again.
    own = {draft.native_key(name): placeheld(value) for name, value in native.items()}
    rewritten = _translated(draft, _run(draft, values | own))
    for name in [name for name in given if name in written and name not in (*decided, *native)]:
        native |= {} if same(written[name], rewritten.get(name)) else {name: given[name]}
    draft.findings += (_refusal(draft, decided[name], native[name]) for name in native if name in draft.refused)
    if not draft.launch.is_partial:
        native |= _defaults_kept(draft, {name: value for name, value in written.items() if name not in decided})

    for name, value in (native | reading.companions).items():
        is_open = isinstance(value, str) and unknowns.whole(value) and not _TAKES_TEXT.search(name)
        (draft.unsettled if is_open else draft.values)[draft.native_key(name)] = value
    for unknown in draft.launch.open_lists:
        if unknown.name != draft.reader.shape_list:
            draft.unsettled[draft.native_key(unknown.name)] = unknowns.mark(unknown)


def _is_settled(setting: Setting, draft: Draft) -> bool:
    return draft.unsettled.keys().isdisjoint(setting.keys) and "run.root" not in setting.keys


def _defaults_kept(draft: Draft, proposed: Mapping[str, Any]) -> dict[str, Any]:
    """Where rlrun would choose otherwise than the framework, the script relied on the framework."""
    kept, backend = {}, backends.get(draft.launch.backend)
    for name, value in proposed.items():
        default, is_a_presets = draft.reading.defaults.get(name), draft.native_key(name) in draft.base
        if name in draft.reading.given or same(default, value):
            continue
        if is_a_presets or (is_plain(default) and not backend.leaves_maths_alone(name)):
            kept[name] = None if is_a_presets else default
            draft.defaulted.add(draft.native_key(name))
    return kept


def _run(draft: Draft, values: Mapping[str, Any]) -> Run:
    merged = {**draft.base, **{key: mapped(value, literal) for key, value in values.items()}}
    settings = Settings({key: value for key, value in merged.items() if value is not None or key in keys.FIELDS})
    try:
        return resolve(settings, Settings(dict(draft.base)))
    except RlrunError as problem:
        raise unreadable(draft.launch.place, f"the trainer's arguments make no Run. {problem}") from problem


def _translated(draft: Draft, run: Run) -> dict[str, Any]:
    command = backends.get(run.backend.name).translate(run, Facts(run.run.steps or 0, None, {}), Path("/"))
    return dict(draft.parsed(argument.words for argument in command.arguments))


def _refusal(draft: Draft, setting: Setting, value: Any) -> Finding:
    key, place = draft.native_key(setting.name), draft.arguments.places.get(setting.name, "the framework's default")
    message = (
        f"{draft.reader.as_written(setting.name)} is {format_value(value)} ({place}), and no value of "
        f"{setting.keys[0]} gives that. It is kept as a native key, and `train` refuses the experiment while it is "
        f"there. To train with {format_value(setting.value)} instead, add '~{key}'."
    )
    return error("cannot-be-expressed", message, key)
