"""Subshells, jumps and branches. Where a condition cannot be known, both ways are followed."""

from __future__ import annotations

import contextlib
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from rlrun.importer.shell.expansion import Expander
from rlrun.importer.shell.source import MAX_DEPTH, Budget, Place, too_large
from rlrun.importer.shell.state import State, Truth
from rlrun.importer.shell.unknowns import Unknowns
from rlrun.importer.shell.words import Redirect

Action = Callable[[], object]


@dataclass
class Jump(Exception):  # noqa: N818
    """`exit`, `return`, `break` or `continue`."""

    kind: str
    place: Place
    levels: int = 1


class Ways(Expander):
    def __init__(self, state: State, given: Mapping[str, str], budget: Budget, unknowns: Unknowns) -> None:
        super().__init__(state, given, budget, unknowns)
        self.stdout: list[str] = []
        self.doubts: list[Place] = []
        """The undecided conditions around the present command."""
        self.loops = 0
        self._depth = 0
        self.jumped: list[tuple[Jump, State, Place]] = []
        """Ways that left by an undecided condition, and will join again where their jump lands."""

    @property
    @abstractmethod
    def progress(self) -> int:
        """How many trainers have been started."""

    @contextlib.contextmanager
    def deeper(self) -> Iterator[None]:
        if self._depth >= MAX_DEPTH:
            raise too_large(self.place, f"functions or sourced files call one another {MAX_DEPTH} deep")
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1

    @contextlib.contextmanager
    def subshell(self) -> Iterator[None]:
        outer, self.state, waiting = self.state, self.state.copy(), len(self.jumped)
        self.spend(len(outer.variables) / 500)
        try:
            with contextlib.suppress(Jump):
                yield
        finally:
            outer.status, self.state = self.state.status, outer
            del self.jumped[waiting:]

    @contextlib.contextmanager
    def landing(self, kind: str) -> Iterator[None]:
        """Where jumps of a kind end."""
        start = len(self.jumped)
        try:
            yield
        except Jump as jump:
            if jump.levels > 1 and kind == "break":
                jump.levels -= 1
                raise
            if jump.kind != kind or jump.levels > 1:
                raise
        finally:
            for jump_made, state, condition in self.jumped[start:]:
                if jump_made.kind == kind:
                    self.merge(state, condition)
            self.jumped[start:] = [waiting for waiting in self.jumped[start:] if waiting[0].kind != kind]

    @contextlib.contextmanager
    def redirected(self, redirects: Sequence[Redirect]) -> Iterator[None]:
        stdin, stdout, is_fed = self.stdin, self.stdout, False
        for redirect in redirects:
            if redirect.operator in ("<<", "<<-", "<<<"):
                self.stdin, is_fed = self.text(redirect.target) + "\n" * (redirect.operator == "<<<"), True
            elif redirect.operator == "<":
                self.stdin, is_fed = self.unknown("input", "is read from a file while the script runs"), True
            elif redirect.operator.lstrip("1&").startswith(">"):
                self.stdout = []
        try:
            yield
        finally:
            self.stdin, self.stdout = stdin if is_fed else self.stdin, stdout

    @contextlib.contextmanager
    def capturing(self) -> Iterator[list[str]]:
        outer, self.stdout = self.stdout, []
        try:
            yield self.stdout
        finally:
            self.stdout = outer

    def branch(self, condition: Callable[[], Truth], then: Action, otherwise: Action) -> None:
        place, start = self.place, len(self.assumptions)
        truth = condition()
        if truth is None:
            self.both_ways(place, then, otherwise)
            return
        chosen, other = (then, otherwise) if truth else (otherwise, then)
        assumed = self.assumptions[start:]
        if not assumed:
            chosen()
            return
        before, progress = self.state.copy(), self.progress
        try:
            chosen()
        except Jump as jump:
            if jump.kind != "exit" or self.progress > progress:
                raise
            # It was a guard: the script goes on only where the variable is set, or the file is there.
            self.state, self.place = before, place
            del self.assumptions[start:]
            for name in dict.fromkeys(assumption.variable for assumption in assumed if assumption.variable):
                self.require(name)
            self.state.status = not truth
            other()

    def both_ways(self, condition: Place, then: Action, otherwise: Action) -> None:
        before, stdout, ways = self.state, self.stdout, []
        self.doubts.append(condition)
        for status, action in ((True, then), (False, otherwise)):
            self.state, self.stdout, jump = before.copy(), [], None
            self.state.status = status
            try:
                action()
            except Jump as made:
                jump = made
            ways.append((jump, self.state, self.stdout))
        self.doubts.pop()
        # The way that goes on comes first, and one that exits last: it is taken for a guard.
        ways.sort(key=lambda way: (way[0] is not None, way[0] is not None and way[0].kind == "exit"))
        (jump, self.state, printed), (other_jump, other, other_printed) = ways
        self.stdout = stdout
        if other_jump is None:
            self.merge(other, condition)
        elif other_jump.kind != "exit":
            self.jumped.append((other_jump, other, condition))
        if printed != other_printed and not (other_jump and other_jump.kind == "exit"):
            printed = [self.unknown("output", f"depends on the condition at {condition}")]
        stdout += printed
        if jump:
            raise jump
