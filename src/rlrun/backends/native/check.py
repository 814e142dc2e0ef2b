"""The one check of native keys. Each key must be the user's to set, known, and of a value that the framework takes."""

from __future__ import annotations

import difflib
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Literal, NamedTuple

from rlrun.backends.native.conditions import EffectiveConfig
from rlrun.backends.native.fixes import guess_value
from rlrun.backends.native.rules import Ignored, Rule, check_rules, replace_key
from rlrun.backends.native.syntax import CONFIG_FLAGS, NULL_KEYS
from rlrun.backends.native.table import Key, KeyTable
from rlrun.backends.native.version import Version
from rlrun.config.overrides import assignment, format_value, removal
from rlrun.config.schema import Run
from rlrun.config.types import NativeValue
from rlrun.findings import Finding, Level, error, finding, is_placeholder, note, shell_words, warning

_DOCTOR = "Given backend.checkout or backend.python, rlrun reads the keys of a fork or another version."


class Limit(NamedTuple):
    """What the keys that match a pattern take, where their table says too little or too much."""

    pattern: str
    types: tuple[str, ...] = ()
    choices: tuple[str, ...] = ()
    bounds: tuple[float, float] | None = None
    may_be_empty: bool = True
    is_open: bool = False
    """Whether the user's code may add to the choices."""


@dataclass(frozen=True, kw_only=True)
class NativeSpec:
    """All that is particular to one framework's native keys. A pattern must match a whole name."""

    logging: re.Pattern[str]
    """Keys that stay out of a run's id."""
    memory_and_speed: re.Pattern[str]
    """Keys that leave the maths alone, so that a move to another backend may drop them."""
    conflicting: Callable[[Run], Mapping[str, str]]
    """Keys that rlrun does not write, but that would restate or undo a Run key."""
    aliases: Mapping[str, str] = field(default_factory=dict)
    """Keys whose value means the same under one Run key, or under several with spaces between them."""
    algorithm_keys: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """The keys that `algorithm.baseline=native` and `algorithm.policy_loss=native` each hand to the user, the chief one
    first. Any that the user leaves out is still written from its Run key."""
    read_by_forks: Callable[[Run], str] = lambda run: ""
    """A pattern of managed keys that the framework does not read while rlrun leaves them out, and a fork may."""
    look_alikes: Mapping[str, str] = field(default_factory=dict)
    """Keys that one would expect the framework to have, each with the Run key for that."""
    prefix: str = ""
    """What the framework puts before another library's keys, and users forget."""
    implied: Mapping[str, NativeValue] = field(default_factory=dict)
    """What the framework sets by itself, whatever it is given."""
    limits: Callable[[Run], Iterable[Limit]] = lambda run: ()
    """The first that matches a key's newest name counts."""
    rules: Callable[[EffectiveConfig], Iterable[Rule]]
    first_check: Callable[[EffectiveConfig, str], Finding | None] = lambda config, name: None
    """For a key that is refused only with certain values. A finding ends that key's checks."""
    extra_checks: Sequence[Callable[[EffectiveConfig], Iterable[Finding]]] = ()
    """For what the rules cannot say."""
    other_reader: Callable[[Run, str], str | None] = lambda run, name: None
    """Names the user's code, besides an entry point, that is handed a key."""
    checkout_may: Literal["declare", "look-up"] | None = None
    """When `backend.checkout` turns an unknown key's error into a warning. `declare`: for any key, until the checkout
    has been read. `look-up`: for any key that the config does not refuse."""
    drops_unknown_keys: bool = False
    """Whether its parser ignores unknown keys. A fork then gets a note of all that it may drop, rlrun's keys too."""
    is_loosely_typed: bool = False
    """Whether it works with 0 or 1 for a switch, a list for text, and a reference to another key for anything."""
    rules_skip_refused: bool = False
    """Whether the rules are kept from keys that have an error already, as they rely on the types."""


def check_native_keys(spec: NativeSpec, versions: Sequence[Version], config: EffectiveConfig) -> Iterator[Finding]:
    """Check each native key by itself, and then the rules among them."""
    checker = _Checker(spec, versions, config)
    found = list(checker.check_each_key())
    config = checker.without_refused(config, found)
    rules, explained = list(spec.rules(config)), set[str]()
    found += check_rules([rule for rule in rules if isinstance(rule, Ignored)], config, explained)
    config = checker.without_refused(config, found)
    yield from found
    yield from check_rules([rule for rule in rules if not isinstance(rule, Ignored)], config, explained)
    for check in spec.extra_checks:
        yield from check(config)


class _Checker:
    """Holds one run's native keys against one key table."""

    def __init__(self, spec: NativeSpec, versions: Sequence[Version], config: EffectiveConfig) -> None:
        self.spec, self.versions, self.config = spec, versions, config
        self.run, self.version, self.table, self.managed = config.run, config.version, config.table, config.managed
        self.syntax, self.prefix = self.version.syntax, self.managed.key("")
        self.limits = tuple(spec.limits(self.run))
        self.accepted = _accepted_values(self.version, self.table, self.limits)

    def check_each_key(self) -> Iterator[Finding]:
        unverified, has_fork = [], self.run.backend.checkout and self.table.is_installed
        for_fork = [name for name in self.run.native_args if self._is_for_fork(name)] if has_fork else []
        if for_fork:
            keys = [self.managed.key(name) for name in for_fork]
            message = (
                f"{self.version.framework}'s own code does not read {', '.join(keys)} in this run. Unless your "
                "checkout does, use "
                f"{' or '.join(dict.fromkeys(str(self.managed.owner(name)) for name in for_fork))}."
            )
            yield warning("unverified-key", message, *keys)
        for name, value in self.run.native_args.items():
            if name in for_fork:
                continue
            if name == NULL_KEYS and (nulls := self.syntax.nulls(self.run.native_args)):
                yield from filter(None, map(self._check_null, nulls))
                continue
            refusal = self.spec.first_check(self.config, name) or self._check_owner(name, value)
            if refusal:
                yield refusal
            elif (name, repr(value)) in self.accepted:
                continue
            elif key := self._find(name):
                yield from self._check_value(name, key, value)
            elif self.syntax.omits(value) and self.version.recorded_table().find(name):
                continue  # An older install need not have a flag that a preset leaves out.
            elif self._reader(name) and self.syntax.can_write(name):
                unverified.append(name)
            else:
                yield self._refuse_unknown(name)
        if unverified and self.spec.drops_unknown_keys:
            yield self._note_unverified(unverified)
        else:
            yield from (self._note_unverified([name]) for name in unverified)

    def without_refused(self, config: EffectiveConfig, found: Iterable[Finding]) -> EffectiveConfig:
        if not self.spec.rules_skip_refused:
            return config
        refused = {key for one in found if one.level == "error" for key in one.keys}
        return config.changed({name: None for name in config.user_keys if self.managed.key(name) in refused})

    def _check_null(self, name: str) -> Finding | None:
        key, others = (
            self.managed.key(NULL_KEYS),
            [one for one in self.syntax.nulls(self.run.native_args) if one != name],
        )
        fix = [assignment(key, [*others]) if others else removal(key)]
        if name in CONFIG_FLAGS or not re.fullmatch(r"\w[\w.]*", name):
            return error("bad-value", f"{key} has {format_value(name)}, which cannot be set to null.", key, fix=fix)
        if name in self.config.default_settings and self.spec.logging.fullmatch(name):
            return error("native-key-taken", f"{key} has {name}, which rlrun needs for its own records.", key, fix=fix)
        if owner := self.managed.owner(name) or (name in self.run.native_args and self.managed.key(name)):
            return error("native-key-taken", f"{key} has {name}, which is decided by {owner}.", key, owner, fix=fix)
        if self._find(name) or self._reader(name):
            return None
        level: Level = "warning" if self.run.backend.checkout and not self.table.refuses(name) else "error"
        nearest = self._nearest(name)
        hint = f" Did you mean {nearest}?" if nearest else ""
        return finding(
            level, "unknown-key", f"{key} has {name}, which is not a key of {self.table.title}.{hint}", key, fix=fix
        )

    def _is_for_fork(self, name: str) -> bool:
        if not self.managed.owner(name):
            return False
        is_left_out = name not in self.managed.settings or self.managed.settings[name].value is None
        return is_left_out and bool(re.fullmatch(self.spec.read_by_forks(self.run), name))

    def _check_owner(self, name: str, value: NativeValue) -> Finding | None:
        if refusal := self.syntax.check_name(self.prefix, name):
            return refusal
        # Leaving a flag out undoes nothing, unless rlrun writes that flag.
        if self.syntax.omits(value) and name not in self.managed.written:
            return None
        if (refusal := self.managed.check(name)) is None:
            return None
        for key, (chief, *_) in self.spec.algorithm_keys.items():
            if name == self.version.key_name(chief) and len(refusal.fix) == 1:  # rlrun has no word for it.
                return error(refusal.code, refusal.message, *refusal.keys, fix=[f"{key}=native"])
        return refusal

    def _find(self, name: str) -> Key | None:
        return None if re.fullmatch(self.version.stale_keys, name) else self.table.find(name)

    def _check_value(self, name: str, key: Key, value: NativeValue) -> Iterator[Finding]:
        if self.spec.is_loosely_typed and _passes_loosely(key, value):
            return
        key = self._limited(name, key, value)
        wanted = self.syntax.objection(key, value)
        if not wanted:
            self.accepted.add((name, repr(value)))
            return
        typed = self.managed.key(name)
        message = f"{typed} is {format_value(value)}, but in {self.table.title} it takes {wanted}."
        # Other versions add choices; they do not change types.
        limit = self._limit(name)
        is_open = not self.config.has_exact_table or (limit and limit.is_open)
        if is_open and not self.syntax.objection(key._replace(choices=()), value):
            yield note("unverified-value", f"{message} Check that your version has this choice.", typed)
            return
        if isinstance(value, int | float) and value > key.bounds[1]:
            value = key.bounds[1]

        def suits(guess: NativeValue) -> bool:
            is_left_out = self.syntax.omits(guess) and key.types != ("bool",)
            return not (is_left_out or self.syntax.objection(key, guess))

        meant = guess_value(value, suits, key.choices)
        # A fork's YAML shows a key's type only by its default.
        is_guessed = self.spec.is_loosely_typed and self.table.is_installed and not self._other_version(name)
        fix = [removal(typed) if meant is None else assignment(typed, meant)]
        yield finding("warning" if is_guessed else "error", "bad-value", message, typed, fix=fix)

    def _limited(self, name: str, key: Key, value: NativeValue) -> Key:
        if self.spec.is_loosely_typed and key.types == ("str",) and isinstance(value, list):
            key = key._replace(types=("list",))
        limit = self._limit(name)
        if limit is None:
            return key
        types, choices = limit.types or key.types, limit.choices or key.choices
        return Key(types, key.default, choices, limit.bounds or key.bounds, limit.may_be_empty)

    def _limit(self, name: str) -> Limit | None:
        names = self.version.newest_names(name)
        return next((limit for limit in self.limits if any(re.fullmatch(limit.pattern, one) for one in names)), None)

    def _reader(self, name: str) -> str | None:
        """Name the code that may read a key which the table lacks."""
        if self.version.runs_users_code(self.run):
            return self.run.backend.entrypoint
        if not self.config.has_exact_table:
            return f"your {self.version.framework}"
        return self.spec.other_reader(self.run, name)

    def _note_unverified(self, names: Sequence[str]) -> Finding:
        keys = [self.managed.key(name) for name in names]
        predicate, each = ("is not a key", "it") if len(keys) == 1 else ("are not keys", "each")
        reader = self._reader(names[0])
        message = f"{', '.join(keys)} {predicate} of {self.table.title}. Check that {reader} reads {each}."
        if not self.config.has_exact_table:
            message += f" {_DOCTOR}"
        for name in names:
            if not self._other_version(name) and (nearest := self._moved_to(name) or self._nearest(name)):
                message += f" Did you mean {self.managed.key(nearest)}?"
        return note("unverified-key", message, *keys)

    def _refuse_unknown(self, name: str) -> Finding:
        checkout_may = self.spec.checkout_may if self.run.backend.checkout else None
        if checkout_may == "declare" and not self.table.is_installed:
            return self._unknown(name, "warning")
        may_be_read = checkout_may == "look-up" and not self.table.refuses(name)
        return self._moved(name) or self._unknown(name, "warning" if may_be_read else "error")

    def _moved(self, name: str) -> Finding | None:
        key, title = self.managed.key(name), self.table.title
        if target := self._moved_to(name):
            if self.table.find(name):
                code, message = "ignored-key", f"{title} accepts {key}, but reads only {target}."
            else:
                code, message = "moved-key", f"In {title}, {key} is {target}."
            return replace_key("error", code, message, name, target, self.config)
        for pattern, reason in self.version.removed_keys.items():
            if re.fullmatch(pattern, name):
                return error("moved-key", f"{key} is gone from {title}: {reason}.", key, fix=[removal(key)])
        return None

    def _unknown(self, name: str, level: Level) -> Finding:
        key = self.managed.key(name)
        message = f"{key} is not a key of {self.table.title}."
        if self.table.is_section(name):
            message += " It is a whole section, which takes no single value."
            return finding(level, "unknown-key", message, key, fix=[removal(key)])
        if run_key := self.spec.look_alikes.get(self.syntax.usual_spelling(name)):
            return replace_key(level, "unknown-key", message, name, run_key, self.config)
        for engine in self.version.engines:
            if engine != self.version.engine_of(self.run) and name in self.version.table(engine).entries:
                message += f" Only its {engine} engine has it."
                fix = [removal(key)]
                return finding(level, "unknown-key", message, key, fix=fix, otherwise=f"backend.engine={engine}")

        target, other = self._moved_to(name), self._other_version(name)
        if not (target or other):
            target = self._nearest(name)
        if target:
            message += f" Did you mean {self.managed.key(target)}?"
        if self.table.is_installed and level == "warning":
            message += " It has an effect only if your code looks it up."
            return finding(level, "unknown-key", message, key)
        if self.table.is_installed:
            return replace_key(level, "unknown-key", message, name, target, self.config)
        message += f" {_DOCTOR}"
        other = other or next((version for version in self.versions if version.nearest_recorded), None)
        if target or other is None:
            return replace_key(level, "unknown-key", message, name, target, self.config)
        switch = f"backend.version={other.name}"
        if other.nearest_recorded:
            return finding(level, "unknown-key", message, key, fix=[switch], otherwise=shell_words([removal(key)]))
        return finding(level, "unknown-key", message, key, fix=[removal(key)], otherwise=f"{switch}, which has it")

    def _moved_to(self, name: str) -> str | None:
        names = self.version.moved_to(self.syntax.usual_spelling(name))
        return next((other for other in names if self._find(other)), None)

    def _other_version(self, name: str) -> Version | None:
        """Find a version that is known to have a key which this table lacks."""
        for version in self.versions:
            has_table = version is not self.version and not version.nearest_recorded
            if name in version.known_keys or (has_table and name in version.table().entries):
                return version
        return None

    def _nearest(self, name: str) -> str | None:
        """Guess a misspelt key, chiefly by its last part: a long shared section does not make two keys alike."""
        name = self.syntax.usual_spelling(name)
        for exact in (name, self.spec.prefix + name):
            if self._find(exact):
                return exact
        by_leaf: dict[str, list[str]] = {}
        for known in self.table.names:
            if not re.fullmatch(self.version.stale_keys, known):
                by_leaf.setdefault(known.rpartition(".")[2], []).append(known)
        leaves = difflib.get_close_matches(name.rpartition(".")[2], by_leaf, n=3, cutoff=0.75)
        candidates = [known for leaf in leaves for known in by_leaf[leaf]]
        return next(iter(difflib.get_close_matches(name, candidates, n=1, cutoff=0.4)), None)


@cache
def _accepted_values(version: Version, table: KeyTable, limits: tuple[Limit, ...]) -> set[tuple[str, str]]:
    """Return the set that collects the keys and values which have passed. A sweep's points share most of them."""
    return set()


def _passes_loosely(key: Key, value: NativeValue) -> bool:
    is_reference = is_placeholder(value) or (isinstance(value, str) and "${" in value)
    return is_reference or (key.types == ("bool",) and value in (0, 1))
