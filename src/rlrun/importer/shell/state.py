"""The state of a shell, and what is recorded about the script while it is evaluated."""

from __future__ import annotations

import contextlib
import os
import re
import shlex
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from rlrun.findings import Finding, warning
from rlrun.importer.shell.source import Budget, Place
from rlrun.importer.shell.syntax import Node
from rlrun.importer.shell.unknowns import Kind, Unknown, Unknowns
from rlrun.runtime.secrets import is_secret

Array = Mapping[int | str, str]
Value = str | Array
Truth = bool | None
"""None where it cannot be known."""

_LISTS = re.compile(r"(ARGS|OPTS|OPTIONS|FLAGS|PARAMS|OVERRIDES)$", re.IGNORECASE)
_ASKS_FOR_A_VALUE = r"your|fill|filled|todo|tbd|here|change|replace|insert|placeholder|dummy|empty|example|xxx"
_PLACEHOLDER = re.compile(
    rf"(?=.*({_ASKS_FOR_A_VALUE}))({_ASKS_FOR_A_VALUE}|to|be|me|my|in|this|with|own|put|enter|api|access|key|token"
    r"|secret|password|wandb|swanlab|openai|huggingface|hf|sk|[-_ .<>\[\]])+",
    re.IGNORECASE,
)
"""Only these words: a text with any other may be a real password."""


def is_placeholder(text: str) -> bool:
    """Tell whether a text, such as TO_BE_FILLED, only shows where a secret goes."""
    return len(text) < 60 and bool(_PLACEHOLDER.fullmatch(re.sub("(?i)x{3,}", "xxx", text)))


class Field(NamedTuple):
    """One argument of a command."""

    text: str
    place: Place


@dataclass
class State:
    """A shell's variables and options. Values are replaced, never mutated, so a shallow copy is a subshell."""

    directory: str
    script: str
    """`$0`"""
    arguments: Sequence[str] = ()
    variables: dict[str, Value] = field(default_factory=dict)
    exported: frozenset[str] = frozenset()
    associative: frozenset[str] = frozenset()
    attributes: Mapping[str, str] = field(default_factory=dict)
    """The letters of `declare` that change what is assigned to a variable."""
    references: Mapping[str, str] = field(default_factory=dict)
    """For each name of `declare -n`, the variable that it stands for."""
    options: frozenset[str] = frozenset()
    """The letters of `set`, and the names of `set -o` and `shopt`."""
    functions: Mapping[str, Node] = field(default_factory=dict)
    hidden: tuple[Mapping[str, Value | None], ...] = ()
    """For each active function call, the outer values of its local variables."""
    status: Truth = True

    def copy(self) -> State:
        return replace(self, variables=dict(self.variables))

    def forget_declarations(self, names: Collection[str]) -> None:
        self.attributes = {name: letters for name, letters in self.attributes.items() if name not in names}
        self.references = {name: target for name, target in self.references.items() if name not in names}


class Assumption(NamedTuple):
    """A condition that was decided by the import's environment, or by this machine's files."""

    place: Place
    variable: str | None
    is_given: bool = False
    """Whether the script itself leaves the variable empty."""


class Context:
    """The lowest layer of the shell: variables, unknowns and secrets."""

    def __init__(self, state: State, given: Mapping[str, str], budget: Budget, unknowns: Unknowns) -> None:
        self.state, self.budget, self.unknowns = state, budget, unknowns
        self.place = Place(state.script, 1)
        self.findings: list[Finding] = []
        self.assumptions: list[Assumption] = []
        self.missing_files: list[Place] = []
        self.assigned: dict[str, Place] = {}
        self.secrets: dict[str, str] = {}
        """Each secret value, with the mark that stands for it."""
        self.stdin = self.unknown("input", "is read while the script runs")
        self.sleeps = 0
        self.is_waiting = False
        """Whether the present loop has slept, and started no trainer."""
        self._is_testing = False
        self.given: dict[str, Value] = {name: self._as_given(name, value) for name, value in given.items()}
        state.variables |= self.given

    def unknown(self, name: str, reason: str, kind: Kind = "computed", *, is_list: bool = False) -> str:
        return self.unknowns.mark(Unknown(name, kind, self.place, reason, is_list))

    def secret(self, name: str, text: str) -> str:
        mark = self.unknown(name, "is a secret", "secret")
        if not is_placeholder(text):  # The same placeholder may stand for a path or a name elsewhere.
            self.secrets[text] = mark
        return mark

    def may_appear(self, path: str) -> bool:
        """Tell whether a file may come to be while the script runs, so that this machine cannot answer for it."""
        return self.is_waiting

    def derived_from(self, *texts: str) -> str:
        return self.unknowns.derived_from("".join(texts), self.place)

    @contextlib.contextmanager
    def testing(self) -> Iterator[None]:
        """Enter a condition, in which an unset variable is empty, as it is to bash."""
        before, self._is_testing = self._is_testing, True
        try:
            yield
        finally:
            self._is_testing = before

    def absent(self, name: str, *, is_array: bool = False) -> str:
        """Return what an unset variable expands to."""
        name = f"ARG{name}" if name.isdigit() else name
        is_list = is_array or bool(_LISTS.search(name))
        if is_list and self.missing_files and not self._is_testing:
            return self.unknown(name, f"may be set by the file that {self.missing_files[-1]} sources", is_list=True)
        return self.seen(self.unknown(name, "is not set", "unset", is_list=is_list))

    def seen(self, text: str) -> str:
        """Return a variable's text as the current command sees it."""
        if not self._is_testing:
            return text
        unset = [unknown for unknown in self.unknowns.within(text) if unknown.kind in ("unset", "inherited")]
        self.assumptions += [Assumption(self.place, unknown.name) for unknown in unset]
        return self.without_unset(text)

    def note_empty(self, name: str) -> None:
        """Record that a condition reads an empty variable, perhaps as a guard."""
        if self._is_testing and re.fullmatch(r"[A-Za-z_]\w*", name):
            self.assumptions.append(Assumption(self.place, name, name in self.state.variables))

    def without_unset(self, text: str) -> str:
        return self.unknowns.replaced(text, lambda unknown: "" if unknown.kind in ("unset", "inherited") else None)

    def is_empty(self, text: str) -> Truth:
        rest = self.unknowns.replaced(text, lambda unknown: "x" if unknown.kind in ("required", "secret") else "")
        if rest:
            return False
        return None if self.without_unset(text) else True

    def require(self, name: str) -> None:
        """Treat a variable as set from here on, since the script would stop without it."""
        mark = self.unknown(name, "must be set, as the script checks", "required")

        def filled(text: str) -> str:
            return self.unknowns.replaced(text, lambda one: mark if (one.name, one.kind) == (name, "unset") else None)

        variables = self.state.variables
        self.budget.spend(self.place, len(variables) / 20)
        variables |= {other: filled(value) for other, value in variables.items() if isinstance(value, str)}
        if not variables.get(name):
            variables[name] = mark

    def scalar(self, name: str) -> str | None:
        value = self.state.variables.get(name)
        return value if value is None or isinstance(value, str) else value.get(0)

    def array(self, name: str) -> Array:
        value = self.state.variables.get(name, {})
        return {0: value} if isinstance(value, str) else value

    def assign(self, name: str, value: Value) -> None:
        texts = [value] if isinstance(value, str) else value.values()
        self.budget.spend(self.place, len(texts) / 10, characters=sum(map(len, texts)))
        attributes = self.state.attributes.get(name, "")
        if "r" in attributes:
            return
        if target := self.state.references.get(name):
            reason = "is set by a reference, which is not read"
            self.state.variables[target] = self.unknown(target, reason, is_list=True)
        if isinstance(value, str):
            if "l" in attributes:
                value = value.lower()
            elif "u" in attributes:
                value = value.upper()
            if name in self.given and any(unknown.kind == "computed" for unknown in self.unknowns.within(value)):
                self.state.variables[name] = self.given[name]
                return
            value = self._without_secret(name, self._named(name, value))
            if not isinstance(self.state.variables.get(name, ""), str):
                value = {**self.array(name), 0: value}
        else:
            value = {key: self._without_secret(name, text) for key, text in value.items()}
        self.state.variables[name], self.assigned[name] = value, self.place
        if "a" in self.state.options:
            self.state.exported |= {name}

    def not_read(self, what: str) -> None:
        """Warn of something that was not evaluated, and that may set any variable."""
        self.missing_files.append(self.place)
        message = f"{self.place} {what}. Whatever that would set is missing here, and defaults apply instead."
        self.findings.append(warning("missing-source", message))

    def folded(self, text: str) -> str:
        """Fold a text's case as `case` and `[[` would."""
        return text.lower() if "nocasematch" in self.state.options else text

    def merge(self, other: State, condition: Place) -> None:
        """Merge the other branch of an undecided condition into this state. What differs becomes unknown."""
        state, reason = self.state, f"depends on the condition at {condition}, which only a run could decide"
        self.budget.spend(condition, len(state.variables) / 20)

        def unknown_value(name: str, *, is_list: bool = False) -> str:
            place = self.assigned.get(name, condition)
            return self.unknowns.mark(Unknown(name, "computed", place, reason, is_list))

        for name in sorted(state.variables.keys() | other.variables.keys()):
            first, second = state.variables.get(name), other.variables.get(name)
            if first == second:
                continue
            if name in self.given:
                state.variables[name] = self.given[name]
            elif isinstance(first, Mapping) or isinstance(second, Mapping):
                arrays = [list(one.values()) if isinstance(one, Mapping) else [] for one in (first, second)]
                shared = _shared_start(*arrays)
                state.variables[name] = dict(enumerate([*shared, unknown_value(name, is_list=True)]))
            elif any(re.search(r"(^|\s)(--\w|\+*\w+\.[\w.]+=)", one or "") for one in (first, second)):
                shared = _shared_start((first or "").split(), (second or "").split())
                state.variables[name] = " ".join([*shared, unknown_value(name, is_list=True)])
            else:
                state.variables[name] = unknown_value(name)
        if state.arguments != other.arguments:
            state.arguments = [unknown_value("ARGS", is_list=True)]
        if state.directory != other.directory:
            state.directory = unknown_value("PWD")
        state.exported |= other.exported
        state.functions = {**other.functions, **state.functions}
        state.status = state.status if state.status == other.status else None

    def path(self, text: str) -> str:
        """Make a path absolute, as far as it is known."""
        return text if text.startswith("\0") else os.path.normpath(os.path.join(self.state.directory, text))

    def _named(self, name: str, text: str) -> str:
        """Name an unknown after the first variable that holds it, which is also the name that `--env` takes."""
        whole = self.unknowns.whole(text)
        if whole and whole.kind == "computed" and whole.name not in self.state.variables:
            return self.unknowns.mark(replace(whole, name=name))

        def inherited(unknown: Unknown) -> str | None:
            extends_itself = (unknown.name, unknown.kind) == (name, "unset") and not whole
            return self.unknowns.mark(replace(unknown, kind="inherited")) if extends_itself else None

        return self.unknowns.replaced(text, inherited)

    def _as_given(self, name: str, text: str) -> Value:
        """Parse a value of `--env`, in which `(a b)` is an array."""
        is_array = text.startswith("(") and text.endswith(")")
        try:
            return dict(enumerate(shlex.split(text[1:-1]))) if is_array else self._without_secret(name, text)
        except ValueError:
            return text

    def _without_secret(self, name: str, text: str) -> str:
        return self.secret(name, text) if "\0" not in text and is_secret(name, text) else text


def _shared_start(first: Sequence[str], second: Sequence[str]) -> list[str]:
    """Return the common prefix of two argument lists, without a last flag whose values differ."""
    shared = next((at for at, pair in enumerate(zip(first, second, strict=False)) if pair[0] != pair[1]), None)
    words = list(first[: min(len(first), len(second)) if shared is None else shared])
    is_cut = shared is not None and words and words[-1].startswith("--") and not first[shared].startswith("--")
    return words[:-1] if is_cut else words
