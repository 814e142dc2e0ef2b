"""Control flow: lists, pipelines, subshells, `if`, `case` and loops. An undecided condition follows both branches."""

from __future__ import annotations

import contextlib
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

from rlrun.importer.shell import conditions
from rlrun.importer.shell.arithmetic import calculate
from rlrun.importer.shell.expansion import Expander
from rlrun.importer.shell.patterns import Pattern
from rlrun.importer.shell.source import MAX_DEPTH, Budget, Place, too_large, unreadable
from rlrun.importer.shell.state import State, Truth
from rlrun.importer.shell.syntax import Node, parse
from rlrun.importer.shell.unknowns import Unknowns
from rlrun.importer.shell.words import Redirect, Text, Token, Word

Action = Callable[[], object]
_MAX_WAITS = 100


@dataclass
class Jump(Exception):  # noqa: N818
    """`exit`, `return`, `break` or `continue`."""

    kind: str
    place: Place
    levels: int = 1


class Branching(Expander):
    """The layer of the shell that handles subshells, redirections, jumps and branches."""

    def __init__(self, state: State, given: Mapping[str, str], budget: Budget, unknowns: Unknowns) -> None:
        super().__init__(state, given, budget, unknowns)
        self.stdout: list[str] = []
        self.undecided: list[Place] = []
        """The undecided conditions around the present command."""
        self.loops = 0
        self._depth = 0
        self.jumped: list[tuple[Jump, State, Place]] = []
        """Branches of undecided conditions that ended in a jump. Each is merged back at its jump's target."""

    @property
    @abstractmethod
    def progress(self) -> int:
        """Count the trainers that have been started."""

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
    def jump_target(self, kind: str) -> Iterator[None]:
        """Catch the jumps of one kind, and merge the branches that ended in them."""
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
                newline = "\n" if redirect.operator == "<<<" else ""
                self.stdin, is_fed = self.text(redirect.target) + newline, True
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
            self.run_both(place, then, otherwise)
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
            # It was a guard: the script continues only where the variable is set, or the file is there.
            self.state, self.place = before, place
            del self.assumptions[start:]
            for name in dict.fromkeys(assumption.variable for assumption in assumed if assumption.variable):
                self.require(name)
            self.state.status = not truth
            other()

    def run_both(self, condition: Place, then: Action, otherwise: Action) -> None:
        before, stdout, branches = self.state, self.stdout, []
        self.undecided.append(condition)
        for status, action in ((True, then), (False, otherwise)):
            self.state, self.stdout, jump = before.copy(), [], None
            self.state.status = status
            try:
                action()
            except Jump as made:
                jump = made
            branches.append((jump, self.state, self.stdout))
        self.undecided.pop()
        # The branch that continues comes first, and one that exits last: it is taken for a guard.
        branches.sort(key=lambda one: (one[0] is not None, one[0] is not None and one[0].kind == "exit"))
        (jump, self.state, printed), (other_jump, other, other_printed) = branches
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


class Control(Branching):
    """The layer of the shell that runs statements."""

    @cached_property
    def _parsed(self) -> dict[tuple[Token, ...], list[Node]]:
        return {}

    @abstractmethod
    def simple(self, token: Token) -> Truth: ...

    def run_tokens(self, tokens: Sequence[Token]) -> None:
        if (key := tuple(tokens)) not in self._parsed:
            self._parsed[key] = parse(tokens)
        with self.deeper():
            self.run(self._parsed[key])

    def run(self, nodes: Sequence[Node]) -> Truth:
        for node, following in zip(nodes, [*nodes[1:], None], strict=False):
            with self.subshell() if following and following.kind == "&" else contextlib.nullcontext():
                self._statement(node)
        return self.state.status

    def output_of(self, tokens: Sequence[Token]) -> str:
        place = self.place
        with self.capturing() as printed, self.subshell():
            self.run_tokens(tokens)
        self.place = place
        return "".join(printed)

    def _statement(self, node: Node) -> None:
        if node.kind in (";", "&", "\n", ";;"):
            return
        self.place, children = node.place, node.children
        self.spend(1)
        match node.kind:
            case "command":
                is_leaf = len(children) == 1 and node.token.kind in ("simple", "test", "arithmetic")
                self.state.status = self._leaf(node.token) if is_leaf else self._refuse(node)
            case "list":
                first, second = partial(self.run, children[:1]), partial(self.run, children[-1:])
                then, otherwise = (second, _nothing) if children[1].kind == "&&" else (_nothing, second)
                self.branch(first, then, otherwise)
            case "pipeline":
                self._pipeline([child for child in children if child.kind != "|"])
            case "negated_command":
                self.state.status = conditions.negated(self.run(children[1:]))
            case "redirected_statement":
                with self.redirected(children[-1].token.redirects):
                    self.run(children[:1])
            case "compound_statement" | "subshell":
                with self.subshell() if node.kind == "subshell" else contextlib.nullcontext():
                    self.run(children[1:-1])
            case "function_definition":
                body = next(child for child in children[3:] if child.kind != "\n")
                self.state.functions = {**self.state.functions, node.token.words[0].plain or "": body}
            case "if_statement":
                self._if([node, *(child for child in children if child.kind.endswith("_clause"))])
            case "case_statement":
                self._case(node)
            case "for_statement" | "while_statement":
                self._loop(node)
            case _:
                self._refuse(node)

    def _refuse(self, node: Node) -> Truth:
        raise unreadable(node.place, "the syntax here is not bash's, or a block that starts here is not closed.")

    def _leaf(self, token: Token) -> Truth:
        if token.kind == "arithmetic":
            return self._is_nonzero(lambda: self.text(token.words[0]))
        if token.kind == "test":
            with self.testing():
                return conditions.holds(token.words, self)
        return self.simple(token)

    def _is_nonzero(self, expression: Callable[[], str]) -> Truth:
        with self.testing():
            number = calculate(expression(), self)
        return None if "\0" in number else number != "0"

    def _pipeline(self, stages: Sequence[Node]) -> None:
        stdin, statuses = self.stdin, []
        for stage in stages[:-1]:
            with self.capturing() as printed, self.subshell():
                self._statement(stage)
            self.stdin = "".join(printed)
            statuses.append(self.state.status)
        with contextlib.nullcontext() if "lastpipe" in self.state.options else self.subshell():
            self._statement(stages[-1])
        self.stdin = stdin
        if "pipefail" in self.state.options and self.state.status and not all(statuses):
            self.state.status = False if False in statuses else None

    def _if(self, clauses: Sequence[Node]) -> None:
        if not clauses:
            self.state.status = True
            return
        clause = clauses[0]
        if clause.kind == "else_clause":
            self.run(clause.children[1:])
            return
        self.place = clause.place
        condition = clause.between(clause.children[0].kind, "then")
        body = clause.between("then", "elif_clause", "else_clause", "fi")
        self.branch(partial(self.run, condition), partial(self.run, body), partial(self._if, clauses[1:]))

    def _case(self, node: Node) -> None:
        with self.testing():
            subject = self.text(node.children[1].token.words[0])
        self.state.status = True

        def matches(item: Node) -> Truth:
            written = [self.pattern(word) for word in item.token.words]
            if "\0" in subject + "".join(written):
                return True if "*" in written else None
            return any(Pattern(self.folded(one), self.spend).matches(self.folded(subject)) for one in written)

        def enter(items: Sequence[Node]) -> None:
            self.run(items[0].between(")"))
            ending = items[0].children[-1].token.kind
            if items[1:] and ending == ";&":
                enter(items[1:])
            elif ending == ";;&":
                choose(items[1:])

        def choose(items: Sequence[Node]) -> None:
            for at, item in enumerate(items):
                truth = matches(item)
                if truth is None:
                    self.run_both(node.place, partial(enter, items[at:]), partial(choose, items[at + 1 :]))
                elif truth:
                    enter(items[at:])
                if truth is not False:
                    return

        choose([child for child in node.children if child.kind == "case_item"])

    def _loop(self, node: Node) -> None:
        body = node.children[-1].children[1:-1]

        def once() -> None:
            with self.jump_target("continue"):
                self.run(body)

        self.loops += 1
        was_waiting, before, waits = self.is_waiting, self.state.copy(), 0
        try:
            with self.jump_target("break"):
                waiting, progress, last = len(self.jumped), self.progress, None
                for truth in self._iterations(node):
                    self.spend(2)
                    if truth is None:
                        self.run_both(node.place, once, _nothing)
                        break
                    sleeps = self.sleeps
                    once()
                    # A loop that waits or retries tells nothing more.
                    now = (self.state.variables.copy(), self.state.arguments, self.stdin)
                    is_same, last = now == last, now
                    if node.kind != "while_statement":
                        continue
                    has_slept, has_trained = self.sleeps > sleeps, self.progress > progress
                    if len(self.jumped) > waiting + 1 or (is_same and (has_trained or has_slept)):
                        break
                    self.is_waiting = has_slept and not has_trained
                    waits += self.is_waiting
                    if waits > _MAX_WAITS:  # It counts its passes, and so what it has changed is not known.
                        self.merge(before, node.place)
                        break
        finally:
            self.loops, self.is_waiting = self.loops - 1, was_waiting

    def _iterations(self, node: Node) -> Iterator[Truth]:
        """Set up each iteration of a loop. Yield None for one that may not happen."""
        keyword, header = node.children[0].kind, node.children[1].token
        if keyword != "for":
            condition = node.between(keyword, "do_group")
            while (truth := self.run(condition)) is not (keyword == "until"):
                yield None if truth is None else True
        elif header.kind == "counter":
            start, test, step = [*self.text(header.words[0]).split(";"), "", ""][:3]
            calculate(start, self)
            while (truth := self._is_nonzero(lambda: test.strip() or "1")) is not False:
                yield truth
                calculate(step, self)
        elif header.words:
            name, *words = header.words
            values = list(self._items(words[1:])) if words else self.state.arguments
            for value in values:
                self.assign(name.plain or "", value)
                yield True

    def _items(self, words: Sequence[Word]) -> Iterator[str]:
        """Expand a `for` list. A pattern without a match is unknown, since its files may be on another machine."""
        for word in words:
            is_pattern = any(isinstance(part, Text) and not part.quoted and "*" in part.text for part in word.parts)
            for text, _ in self.fields([word]):
                yield self.unknown("files", "matches no file here") if is_pattern and "*" in text else text


def _nothing() -> None:
    pass
