"""Holds a run to the requirements, and works out a fix that breaks none of the others."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from rlrun.backends.skyrl.conditions import Changes, Config, as_overrides, is_native, listed
from rlrun.backends.skyrl.requirements import Requirement, requirements
from rlrun.findings import Finding, error

_Step = Callable[[Requirement, Config], Changes | None]


def check(config: Config) -> Iterator[Finding]:
    if not config.native:
        return
    rules = requirements(config)
    for rule in rules:
        if unmet := rule.unmet(config):
            fixes = [as_overrides(fix) for step in (_meet, _give_up) if (fix := _followed(step, rule, rules, config))]
            own = [condition for condition in unmet if not is_native(condition.key)]
            fixes += [f"change {' and '.join(condition.key for condition in own)}"] if own else []
            message = (
                f"With {listed(rule.when, config)}, {config.table.title.replace('Your', 'your')} needs "
                f"{listed(unmet, config)}. Use {', or '.join(dict.fromkeys(fixes))}."
            )
            keys = (key for condition in (*rule.when, *unmet) for key in condition.keys(config))
            yield error("conflict", message, *dict.fromkeys(keys))


def settled(changes: Changes, config: Config) -> Changes | None:
    """The changes, with all that they require in turn; None if native keys cannot give that."""
    return _with_consequences(_meet, changes, requirements(config), config)


def _followed(step: _Step, rule: Requirement, rules: Sequence[Requirement], config: Config) -> Changes | None:
    changes = step(rule, config)
    return changes and _with_consequences(step, changes, rules, config)


def _with_consequences(step: _Step, changes: Changes, rules: Sequence[Requirement], config: Config) -> Changes | None:
    """Repeat the step on each requirement that the changes break."""
    after = config.changed(changes)
    for rule in rules:
        if {*rule.unmet(after)} - {*rule.unmet(config)}:
            more = step(rule, after)
            if not more or more.keys() & changes.keys():
                return None
            return _with_consequences(step, {**changes, **more}, rules, config)
    return changes


def _meet(rule: Requirement, config: Config) -> Changes | None:
    changes = [condition.met(config) for condition in rule.unmet(config)]
    return {name: value for change in changes for name, value in (change or {}).items()} if all(changes) else None


def _give_up(rule: Requirement, config: Config) -> Changes | None:
    return rule.when[0].undone(config)
