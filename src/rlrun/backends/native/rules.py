"""Rules among keys, and fixes for them that break no other rule.

    when("fp16-lm-cross-entropy").requires("fp16")
    when("fp16").excludes("bf16")
    when("min-lr").unused_unless(one_of("optim.schedule", "cosine", "linear"))
    when("fp8-interval").ignored("Transformer Engine has ignored it since 1.8")
    when("yaml-cfg").refused("it would replace every other argument")

The first condition is the key that a finding is about, and that a fix would give up.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

from rlrun.backends.native.conditions import Changes, Condition, EffectiveConfig, Pattern, is_set
from rlrun.backends.native.version import Version
from rlrun.config.keys import FIELDS
from rlrun.config.overrides import assignment, removal
from rlrun.config.types import NativeValue
from rlrun.findings import Finding, Level, error, finding, shell_words, warning

_Step = Callable[["Requirement", EffectiveConfig], Changes | None]


class When(NamedTuple):
    """The conditions under which a rule applies."""

    subject: Condition | Pattern
    others: tuple[Condition, ...]

    def requires(self, *needed: Condition | str, fix: Sequence[str] = ()) -> Requirement:
        """Require all of these. Pass `fix` if it takes Run keys; one of native keys is worked out."""
        return Requirement(self, _conditions(needed), fix)

    def excludes(self, *excluded: Condition | str) -> Exclusion:
        return Exclusion(self, _conditions(excluded))

    def unused_unless(self, *switches: Condition | str) -> Unused:
        """Warn unless one of the switches holds. A fix proposes the first."""
        return Unused(self, _conditions(switches))

    def ignored(self, reason: str = "", *, instead: str | None = None, level: Level = "warning") -> Ignored:
        """Report a key that is never read. `instead` names the one that is, and may refer to a pattern's groups."""
        return Ignored(self, reason, instead, level)

    def refused(self, reason: str, *, instead: str | None = None, code: str = "unsupported") -> Refusal:
        return Refusal(self, reason, instead, code)

    def subjects(self, config: EffectiveConfig) -> list[Condition]:
        """List what the rule is about in this run: nothing, its one subject, or each key that matches."""
        subject = self.subject
        if isinstance(subject, Pattern):
            matches = _matching(subject.regex, tuple(config.user_keys), config.version)
            found = [is_set(newest) for own, newest in matches.items() if subject.applies(config, own)]
        elif subject.test(config[subject.key]):
            found = [subject]
        else:
            return []
        return found if found and all(other.holds(config) for other in self.others) else []


def when(subject: Condition | Pattern | str, *others: Condition | str) -> When:
    return When(is_set(subject) if isinstance(subject, str) else subject, _conditions(others))


class Requirement(NamedTuple):
    """Conditions that must all hold, or the framework fails."""

    when: When
    needed: tuple[Condition, ...]
    fix: Sequence[str]

    def unmet(self, config: EffectiveConfig) -> list[Condition]:
        if not self.when.subjects(config):
            return []
        return [condition for condition in self.needed if not condition.holds(config)]

    def check(self, subject: Condition, config: EffectiveConfig, rules: Sequence[Rule]) -> Finding | None:
        unmet = self.unmet(config)
        if not unmet:
            return None
        fixes = [self.fix or _solve(_meet, self, config, rules), _solve(_give_up, self, config, rules)]
        fix, *alternatives = [one for one in fixes if one] or [config.undo(subject.key)]
        advice = [shell_words(one) for one in alternatives]
        if chosen := [condition.key for condition in unmet if condition.key in FIELDS]:
            advice.append(f"another {' and '.join(chosen)}")
        causes = (subject, *self.when.others)
        message = (
            f"With {' and '.join(config.shown(cause.key) for cause in causes)}, {config.table.title} needs "
            f"{' and '.join(condition.describe(config) for condition in unmet)}."
        )
        return error("conflict", message, *_keys([*causes, *unmet], config), fix=fix, otherwise=", or ".join(advice))


class Exclusion(NamedTuple):
    """Conditions of which none may hold, or the framework fails."""

    when: When
    excluded: tuple[Condition, ...]

    def check(self, subject: Condition, config: EffectiveConfig, rules: Sequence[Rule]) -> Finding | None:
        clashing = [condition for condition in self.excluded if condition.holds(config)]
        if not clashing:
            return None
        beside = " and ".join(config.shown(condition.key) for condition in clashing)
        message = f"{config.table.title} refuses {config.shown(subject.key)} beside {beside}."
        undone = {} if config.run_key(subject.key) else config.undone(subject.key)
        fix = config.overrides(_with_consequences(_give_up, undone, config, rules) or {}) or config.undo(subject.key)
        other_fix = [word for condition in clashing for word in config.undo(condition.key)]
        keys, otherwise = _keys([subject, *clashing], config), shell_words(other_fix) if fix else ""
        return error("conflict", message, *keys, fix=fix or other_fix, otherwise=otherwise)


class Unused(NamedTuple):
    """A key that the framework reads only under another setting."""

    when: When
    switches: tuple[Condition, ...]

    def check(self, subject: Condition, config: EffectiveConfig, rules: Sequence[Rule]) -> Finding | None:
        if any(switch.holds(config) for switch in self.switches):
            return None
        switch, key = self.switches[0], config.native.key(subject.key)
        if switch.key in FIELDS:
            fix = [assignment(switch.key, switch.example)]
        else:
            changes = switch.changes_to_meet(config)
            settled = _with_consequences(_meet, changes, config, rules) if changes else None
            fix = config.overrides(settled or {})
        message, keys = f"{key} has no effect without {switch.describe(config)}.", (key, *switch.keys(config))
        if not fix:
            return warning("no-effect", message, *keys, fix=[removal(key)])
        return warning("no-effect", message, *keys, fix=fix, otherwise=shell_words([removal(key)]))


class Ignored(NamedTuple):
    """A key that the framework accepts and never reads. A fork's entry point may read it."""

    when: When
    reason: str
    instead: str | None
    level: Level

    def check(self, subject: Condition, config: EffectiveConfig, rules: Sequence[Rule]) -> Finding | None:
        if config.version.runs_users_code(config.run):
            return None
        instead = self.instead
        if instead and isinstance(self.when.subject, Pattern):
            instead = config.version.key_name(re.sub(f"^(?:{self.when.subject.regex})$", instead, subject.key))
        problem = f"{config.table.title} accepts {config.native.key(subject.key)}, but never reads it"
        message = f"{problem}: {self.reason}." if self.reason else f"{problem}."
        return replace_key(self.level, "ignored-key", message, config.version.key_name(subject.key), instead, config)


class Refusal(NamedTuple):
    """A key, or a value, that cannot work."""

    when: When
    reason: str
    instead: str | None
    code: str

    def check(self, subject: Condition, config: EffectiveConfig, rules: Sequence[Rule]) -> Finding | None:
        message = f"{config.shown(subject.key)} cannot work in {config.table.title}: {self.reason}."
        return replace_key("error", self.code, message, config.version.key_name(subject.key), self.instead, config)


Rule = Requirement | Exclusion | Unused | Ignored | Refusal


def check_rules(rules: Sequence[Rule], config: EffectiveConfig, explained: set[str]) -> Iterator[Finding]:
    """Hold a run to the rules. `explained` collects the keys that have no effect, so that each gets one reason."""
    for rule in rules:
        for subject in rule.when.subjects(config):
            found = rule.check(subject, config, rules)
            if found is None or (found.is_no_effect and subject.key in explained):
                continue
            if found.is_no_effect:
                explained.add(subject.key)
            yield found


def replace_key(
    level: Level, code: str, message: str, name: str, target: str | None, config: EffectiveConfig
) -> Finding:
    """Build a finding whose fix removes a native key, and gives its value to `target` if that can take it.

    `target` is a Run key or a native key.
    """
    managed, key = config.managed, config.managed.key(name)
    if target in FIELDS:
        fix = managed.replace(name, str(target), config.version.syntax.usual_spelling(name))
        return finding(level, code, f"{message} {target} does that job.", key, str(target), fix=fix)
    fix = [removal(key)]
    known = config.table.find(target) if target else None
    if target and (owner := managed.owner(target)):
        fix = managed.move(name, target)
        if len(fix) == 1:
            message += f" {owner} decides that."
    elif target and known and not config.version.syntax.objection(known, config.run.native_args[name]):
        fix = managed.move(name, target)
    return finding(level, code, message, key, fix=fix)


def _solve(step: _Step, rule: Requirement, config: EffectiveConfig, rules: Sequence[Rule]) -> list[str]:
    changes = step(rule, config)
    if not changes:
        return []
    return config.overrides(_with_consequences(step, changes, config, rules) or {})


def _with_consequences(step: _Step, changes: Changes, config: EffectiveConfig, rules: Sequence[Rule]) -> Changes | None:
    """Repeat the step on each requirement that the changes break. Return None if they cannot all be met."""
    after = config.changed(changes)
    for rule in rules:
        if isinstance(rule, Requirement) and {*rule.unmet(after)} - {*rule.unmet(config)}:
            more = step(rule, after)
            if not more or more.keys() & changes.keys():
                return None
            return _with_consequences(step, {**changes, **more}, config, rules)
    return changes


def _meet(rule: Requirement, config: EffectiveConfig) -> Changes | None:
    together: dict[str, NativeValue | None] = {}
    for condition in rule.unmet(config):
        changes = condition.changes_to_meet(config)
        if not changes:
            return None
        together.update(changes)
    return together


def _give_up(rule: Requirement, config: EffectiveConfig) -> Changes | None:
    changes = config.undone(rule.when.subjects(config)[0].key)
    return None if rule.when.subjects(config.changed(changes)) else changes


@lru_cache(maxsize=1024)  # The points of a sweep have the same native keys.
def _matching(regex: str, own_names: tuple[str, ...], version: Version) -> Mapping[str, str]:
    """Return the newest name of each key that matches by it."""
    names = ((own, newest) for own in own_names for newest in version.newest_names(own))
    return {own: newest for own, newest in names if re.fullmatch(regex, newest)}


def _conditions(conditions: Iterable[Condition | str]) -> tuple[Condition, ...]:
    return tuple(is_set(one) if isinstance(one, str) else one for one in conditions)


def _keys(conditions: Iterable[Condition], config: EffectiveConfig) -> list[str]:
    return list(dict.fromkeys(key for condition in conditions for key in condition.keys(config)))
