"""Bash's arithmetic: C's, on 64-bit integers."""

from __future__ import annotations

import functools
import operator
import re
from collections.abc import Callable

from rlrun.importer.shell.source import unreadable
from rlrun.importer.shell.state import Context

_TOKEN = re.compile(r"\d+#\w+|\w+|\*\*|\+\+|--|(?:<<|>>|[-+*/%&|^<>=!])=|<<|>>|&&|\|\||\S")
_NAME = re.compile(r"[A-Za-z_]\w*", re.ASCII)
_LEVELS = ("||", "&&", "|", "^", "&", "== !=", "< > <= >=", "<< >>", "+ -", "* / %", "**")
_BINDING = {symbol: level for level, symbols in enumerate(_LEVELS) for symbol in symbols.split()}


def _quotient(first: int, second: int) -> int:
    return abs(first) // abs(second) * (1 if (first < 0) == (second < 0) else -1)


def _power(base: int, exponent: int) -> int:
    if exponent < 0:
        raise ValueError
    return pow(base, exponent, 2**64)


_BINARY: dict[str, Callable[[int, int], int]] = {
    "||": lambda first, second: bool(first or second),
    "&&": lambda first, second: bool(first and second),
    "|": operator.or_,
    "^": operator.xor,
    "&": operator.and_,
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    ">": operator.gt,
    "<=": operator.le,
    ">=": operator.ge,
    "<<": lambda first, second: first << second % 64,
    ">>": lambda first, second: first >> second % 64,
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": _quotient,
    "%": lambda first, second: first - second * _quotient(first, second),
    "**": _power,
}
_UNARY: dict[str, Callable[[int], int]] = {"-": operator.neg, "+": operator.pos, "!": operator.not_, "~": operator.inv}


class _UnknownError(Exception):
    """An operand is unknown. The argument is its text."""


def calculate(expression: str, context: Context) -> str:
    """Evaluate an expression to a number, or to an unknown."""
    try:
        return str(_Calculation(expression, context).result())
    except _UnknownError as unknown:
        result = context.derived_from(*unknown.args)
        changes = r"([A-Za-z_]\w*)\s*(?:\+\+|--|(?:<<|>>|[-+*/%&|^])?=(?!=))|(?:\+\+|--)([A-Za-z_]\w*)"
        for before, after in re.findall(changes, expression):
            context.assign(before or after, result)
        return result
    except (ValueError, IndexError, ZeroDivisionError) as problem:
        reason = "it divides by 0" if isinstance(problem, ZeroDivisionError) else "it takes only whole numbers"
        raise unreadable(context.place, f"bash cannot do this arithmetic: {reason}.") from problem


def _wrapped(number: int) -> int:
    return (number + 2**63) % 2**64 - 2**63


class _Calculation:
    """A recursive-descent parser that evaluates one expression as it reads it."""

    def __init__(self, expression: str, context: Context) -> None:
        if "\0" in expression:
            raise _UnknownError(expression)
        self._tokens, self._context = _TOKEN.findall(expression)[::-1], context
        self._is_skipping = False
        context.budget.spend(context.place, len(self._tokens) / 5)

    def result(self) -> int:
        value = self._sequence() if self._tokens else 0
        if self._tokens:
            raise ValueError
        return value

    def _take(self, *symbols: str) -> str | None:
        return self._tokens.pop() if self._tokens and self._tokens[-1] in symbols else None

    def _expect(self, symbol: str) -> None:
        if not self._take(symbol):
            raise ValueError

    def _sequence(self) -> int:
        value = self._assignment()
        while self._take(","):
            value = self._assignment()
        return value

    def _assignment(self) -> int:
        name, symbol = self._tokens[-1], self._tokens[-2] if len(self._tokens) > 1 else ""
        if _NAME.fullmatch(name) and symbol.endswith("=") and symbol not in _BINDING:
            del self._tokens[-2:]
            value = self._assignment()
            return self._store(name, self._apply(symbol[:-1], self._load(name), value) if symbol[:-1] else value)
        condition = self._binary(0)
        if not self._take("?"):
            return condition
        if_true = self._unless(not condition, self._sequence)
        self._expect(":")
        if_false = self._unless(bool(condition), self._assignment)
        return if_true if condition else if_false

    def _binary(self, least: int) -> int:
        value = self._unary()
        while self._tokens:
            if self._tokens[-1] in ("++", "--"):  # As in `1--2`.
                self._tokens[-1:] = list(self._tokens[-1])
            if _BINDING.get(self._tokens[-1], -1) < least:
                break
            symbol = self._tokens.pop()
            short_circuits = symbol == ("||" if value else "&&")
            level = _BINDING[symbol] + (symbol != "**")
            value = self._apply(symbol, value, self._unless(short_circuits, functools.partial(self._binary, level)))
        return value

    def _unary(self) -> int:
        token = self._tokens.pop()
        if token in ("++", "--"):
            if not _NAME.fullmatch(self._tokens[-1]):
                return self._unary()
            name = self._tokens.pop()
            return self._store(name, self._load(name) + int(f"{token[0]}1"))
        if token in _UNARY:
            return _wrapped(_UNARY[token](self._unary()))
        if token == "(":
            value = self._sequence()
            self._expect(")")
            return value
        if not _NAME.fullmatch(token):
            base, _, digits = token.rpartition("#")
            implied_base = 8 if re.fullmatch(r"0\d+", token) else 0
            return _wrapped(int(digits, int(base or implied_base)))
        if self._take("["):
            index = self._sequence()
            self._expect("]")
            return self._number(self._context.array(token).get(index, ""))
        value = self._load(token)
        if step := self._take("++", "--"):
            self._store(token, value + int(f"{step[0]}1"))
        return value

    def _unless(self, is_skipped: bool, read: Callable[[], int]) -> int:
        before, self._is_skipping = self._is_skipping, self._is_skipping or is_skipped
        value = read()
        self._is_skipping = before
        return value

    def _apply(self, symbol: str, first: int, second: int) -> int:
        return 0 if self._is_skipping else _wrapped(_BINARY[symbol](first, second))

    def _load(self, name: str) -> int:
        text = self._context.scalar(name)
        return self._number(self._context.absent(name) if text is None else self._context.seen(text))

    def _number(self, text: str) -> int:
        return 0 if self._is_skipping else _Calculation(text, self._context).result()

    def _store(self, name: str, value: int) -> int:
        if not self._is_skipping:
            self._context.assign(name, str(value))
        return value
