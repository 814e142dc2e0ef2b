"""`[ ... ]` and `[[ ... ]]`, with a third answer for what cannot be known."""

from __future__ import annotations

import operator
import os
import re
from collections.abc import Callable, Sequence

from rlrun.importer.shell import patterns
from rlrun.importer.shell.arithmetic import calculate
from rlrun.importer.shell.expansion import Expander
from rlrun.importer.shell.state import Assumption, Truth
from rlrun.importer.shell.words import Word

_FILE_TESTS: dict[str, Callable[[str], bool]] = {
    **dict.fromkeys(("-e", "-r", "-w"), os.path.exists),
    **dict.fromkeys(("-L", "-h"), os.path.islink),
    "-f": os.path.isfile,
    "-d": os.path.isdir,
    "-s": lambda path: os.path.exists(path) and os.path.getsize(path) > 0,
    "-x": lambda path: os.access(path, os.X_OK),
}
_NUMBER_TESTS = {f"-{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_BINARY = {"=", "==", "!=", "=~", "<", ">", "-nt", "-ot", "-ef", *_NUMBER_TESTS}


def negated(truth: Truth) -> Truth:
    return None if truth is None else not truth


def holds(operands: Sequence[Word | str], shell: Expander) -> Truth:
    """Evaluate a test. `[[` passes words, which are expanded only as needed, and `[` passes strings."""
    try:
        test = _Test(operands, shell)
        truth = test.either(is_live=True)
    except (IndexError, ValueError):  # Bash complains, and continues as if it were false.
        return None if any("\0" in operand for operand in operands if isinstance(operand, str)) else False
    return False if test.rest else truth


class _Test:
    """A parser that evaluates one test as it reads it. `is_live` is false in a short-circuited operand."""

    def __init__(self, operands: Sequence[Word | str], shell: Expander) -> None:
        self.rest, self._shell = list(operands), shell

    def either(self, *, is_live: bool) -> Truth:
        truths = [self._both(is_live=is_live)]
        while self._take("||", "-o"):
            truths.append(self._both(is_live=is_live and True not in truths))
        if True in truths:
            return True
        return None if None in truths else False

    def _both(self, *, is_live: bool) -> Truth:
        truths = [self._one(is_live=is_live)]
        while self._take("&&", "-a"):
            truths.append(self._one(is_live=is_live and False not in truths))
        if False in truths:
            return False
        return None if None in truths else True

    def _symbol(self, at: int) -> str:
        operand = self.rest[at] if at < len(self.rest) else ""
        return operand if isinstance(operand, str) else operand.plain or ""

    def _take(self, *symbols: str) -> bool:
        return self._symbol(0) in symbols and bool(self.rest.pop(0))

    def _text(self, operand: Word | str) -> str:
        return operand if isinstance(operand, str) else self._shell.text(operand)

    def _one(self, *, is_live: bool) -> Truth:
        if self._symbol(1) in _BINARY and len(self.rest) > 2:
            symbol, (first, _, second), self.rest = self._symbol(1), self.rest[:3], self.rest[3:]
            return self._compare(self._text(first), symbol, second) if is_live else None
        if len(self.rest) > 1:
            if self._take("!"):
                return negated(self._one(is_live=is_live))
            if self._take("("):
                truth = self.either(is_live=is_live)
                self.rest.pop(0)
                return truth
            symbol = self._symbol(0)
            if re.fullmatch(r"-[A-Za-z]", symbol):
                (_, operand), self.rest = self.rest[:2], self.rest[2:]
                return self._ask(symbol, self._text(operand)) if is_live else None
        operand = self.rest.pop(0)
        return self._ask("-n", self._text(operand)) if is_live else None

    def _ask(self, symbol: str, text: str) -> Truth:
        shell = self._shell
        if symbol in ("-z", "-n"):
            return shell.is_empty(text) if symbol == "-z" else negated(shell.is_empty(text))
        if symbol == "-v":
            return None if "\0" in text else text in shell.state.variables or bool(shell.absent(text))
        if symbol not in _FILE_TESTS or shell.may_appear(shell.path(text)):
            return None
        shell.assumptions.append(Assumption(shell.place, None))
        return bool(text) and "\0" not in shell.path(text) and _FILE_TESTS[symbol](shell.path(text))

    def _compare(self, first: str, symbol: str, operand: Word | str) -> Truth:
        shell = self._shell
        if isinstance(operand, Word) and symbol in ("=", "==", "!=", "=~"):
            first, second = shell.folded(first), shell.folded(shell.pattern(operand, is_regex=symbol == "=~"))
        else:
            second = self._text(operand)
        if isinstance(operand, Word) and symbol in _NUMBER_TESTS:
            first, second = calculate(first, shell), calculate(second, shell)
        if "\0" in first + second:
            if symbol in ("=", "==", "!=") and {shell.is_empty(first), shell.is_empty(second)} == {True, False}:
                return symbol == "!="
            return None
        if symbol in _NUMBER_TESTS:
            return bool(_NUMBER_TESTS[symbol](int(first), int(second)))
        if symbol == "=~":
            return self._search(second, first)
        if symbol in ("=", "==", "!="):
            same = first == second if isinstance(operand, str) else patterns.Pattern(second, shell.spend).matches(first)
            return same == (symbol != "!=")
        return {"<": first < second, ">": first > second}.get(symbol)

    def _search(self, regex: str, text: str) -> Truth:
        """Evaluate `=~`. Return None if matching could be slow: a repeated group, or many repeats over a long text."""
        repeats = len(re.findall(r"[*+?{|]", regex))
        if re.search(r"\)[*+{]|\[\[(?!:)|--|&&|\|\||~~", regex) or (len(text) + 2) ** (repeats + 1) > 10**8:
            return None
        self._shell.spend((len(text) + 2) ** (repeats + 1) / 10**5)
        try:
            match = re.search(patterns.with_classes(regex), text)
        except (re.error, OverflowError):
            return False
        self._shell.assign("BASH_REMATCH", dict(enumerate([match[0], *match.groups("")] if match else [])))
        return bool(match)
