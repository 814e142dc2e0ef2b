"""Statements: lists, pipelines, `if`, `case` and loops."""

from __future__ import annotations

import contextlib
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial

from rlrun.importer.shell import conditions
from rlrun.importer.shell.arithmetic import calculate
from rlrun.importer.shell.patterns import Pattern
from rlrun.importer.shell.source import unreadable
from rlrun.importer.shell.state import Truth
from rlrun.importer.shell.syntax import Node, parse
from rlrun.importer.shell.ways import Ways
from rlrun.importer.shell.words import Text, Token, Word


class Control(Ways):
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
                self.branch(first, *((second, _nothing) if children[1].kind == "&&" else (_nothing, second)))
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
            if items[1:] and ending in (";&", ";;&"):
                (enter if ending == ";&" else choose)(items[1:])

        def choose(items: Sequence[Node]) -> None:
            for at, item in enumerate(items):
                if (truth := matches(item)) is None:
                    self.both_ways(node.place, partial(enter, items[at:]), partial(choose, items[at + 1 :]))
                elif truth:
                    enter(items[at:])
                if truth is not False:
                    return

        choose([child for child in node.children if child.kind == "case_item"])

    def _loop(self, node: Node) -> None:
        body = node.children[-1].children[1:-1]

        def once() -> None:
            with self.landing("continue"):
                self.run(body)

        self.loops += 1
        try:
            with self.landing("break"):
                waiting, progress, last = len(self.jumped), self.progress, None
                for truth in self._rounds(node):
                    self.spend(2)
                    if truth is None:
                        self.both_ways(node.place, once, _nothing)
                        break
                    once()
                    # A loop that waits or retries tells nothing more.
                    now = (self.state.variables.copy(), self.state.arguments, self.stdin)
                    is_retry, last = self.progress > progress and now == last, now
                    if node.kind == "while_statement" and (len(self.jumped) > waiting + 1 or is_retry):
                        break
        finally:
            self.loops -= 1

    def _rounds(self, node: Node) -> Iterator[Truth]:
        """Prepares each round of a loop. None is for one that may not happen."""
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
            for value in [*self._items(words[1:])] if words else self.state.arguments:
                self.assign(name.plain or "", value)
                yield True

    def _items(self, words: Sequence[Word]) -> Iterator[str]:
        """The files that a pattern would match may be on another machine."""
        for word in words:
            is_pattern = any(isinstance(part, Text) and not part.quoted and "*" in part.text for part in word.parts)
            for text, _ in self.fields([word]):
                yield self.unknown("files", "matches no file here") if is_pattern and "*" in text else text


def _nothing() -> None:
    pass
