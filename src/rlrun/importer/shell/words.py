"""Bash's words: quotes, escapes and `$` forms, read into parts."""

from __future__ import annotations

import bisect
import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from rlrun.findings import RlrunError
from rlrun.importer.shell.source import MAX_DEPTH, Place, too_large, unreadable


class Text(NamedTuple):
    """Literal text in a word."""

    text: str
    quoted: bool


@dataclass(frozen=True)
class Parameter:
    """A parameter expansion: `$name` or `${...}`."""

    name: str
    quoted: bool
    place: Place
    prefix: str = ""
    """`#` for a length, `!` for an indirection."""
    index: Word | None = None
    operator: str = ""
    operands: tuple[Word, ...] = ()


@dataclass(frozen=True)
class Substitution:
    """A command substitution: `$(...)` or backticks."""

    tokens: tuple[Token, ...]
    quoted: bool


@dataclass(frozen=True)
class Arithmetic:
    """An arithmetic expansion: `$((...))`."""

    expression: Word
    quoted: bool


Part = Text | Parameter | Substitution | Arithmetic


@dataclass(frozen=True)
class Word:
    """One shell word, before expansion."""

    parts: tuple[Part, ...]
    place: Place
    items: tuple[Word, ...] | None = None
    """In `NAME=(...)`, what is between the parentheses."""

    @property
    def plain(self) -> str | None:
        """Return the word's text, if nothing in it is quoted or expanded."""
        part = self.parts[0] if len(self.parts) == 1 else None
        return part.text if isinstance(part, Text) and not part.quoted else None


@dataclass
class Redirect:
    """A redirection of a command's input or output."""

    operator: str
    """With its file descriptor, as in `2>`."""
    target: Word
    """For a here-document, its body."""


@dataclass(frozen=True, eq=False)
class Token:
    """A keyword, an operator, or a whole simple command."""

    kind: str
    """A keyword or an operator as it is written, or one of the kinds in `syntax.LEAVES`."""
    place: Place
    words: Sequence[Word] = ()
    redirects: Sequence[Redirect] = ()


WORD_END = " \t\n;&|<>()"
_ORDINARY = re.compile(r"[\w.,=+@%^-]+")
_NAME = re.compile(r"[A-Za-z_]\w*|[\d@*#?$!-]", re.ASCII)
_BRACED = re.compile(r"([#!](?=[\w@*]))?([A-Za-z_]\w*|\d+|[@*#?$!-])", re.ASCII)
_OPERATOR = re.compile(r":?[-=+?]|##?|%%?|/[/#%]?|\^\^?|,,?|:|[@*]")
_ANSI_C = re.compile(r"\$'((?:[^'\\]|\\.)*)'", re.DOTALL)
_BACKTICKS = re.compile(r"`((?:[^`\\]|\\.)*)`", re.DOTALL)
_ESCAPE = re.compile(r"\\(x[0-9a-fA-F]{1,2}|u[0-9a-fA-F]{1,4}|[0-7]{1,3}|.)", re.DOTALL)
_ESCAPED = dict(zip("abefnrtv\\'\"", "\a\b\x1b\f\n\r\t\v\\'\"", strict=True))


def unescape(text: str) -> str:
    """Resolve backslash escapes, as `$'...'` and printf do."""

    def character(match: re.Match[str]) -> str:
        code = match[1]
        if code[0] in "01234567" or len(code) > 1:
            return chr(int(code[1:], 16) if code[0] in "xu" else int(code, 8)).strip("\0")
        return _ESCAPED.get(code, match[0])

    return _ESCAPE.sub(character, text)


class WordReader(ABC):
    """A cursor over a script's text that reads words."""

    def __init__(self, text: str, start: Place) -> None:
        self.text, self.at, self._start = text, 0, start
        self._line_ends = [match.start() for match in re.finditer("\n", text)]

    @abstractmethod
    def tokens(self, opened: Place | None = None) -> tuple[Token, ...]:
        """Read the commands up to the end, or up to the `)` that closes what was `opened`."""

    @property
    def place(self) -> Place:
        return Place(self._start.file, self._start.line + bisect.bisect_left(self._line_ends, self.at))

    def sees(self, *texts: str) -> bool:
        return self.text.startswith(texts, self.at)

    def take(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if match := pattern.match(self.text, self.at):
            self.at = match.end()
        return match

    def close(self, closer: str, what: str, opened: Place) -> None:
        if not self.sees(closer):
            raise self.unclosed(what, opened)
        self.at += len(closer)

    def unclosed(self, what: str, opened: Place) -> RlrunError:
        return unreadable(opened, f"this {what} is never closed, so bash would stop here too.")

    def word(self, ends: str = WORD_END, *, quoted: bool = False, nesting: str = "", quotes: bool = True) -> Word:
        """Read a word up to any of `ends`, outside the brackets in `nesting`. A here-document has no `quotes`."""
        place, parts, depth = self.place, list[Part](), 0
        while self.at < len(self.text) and (self.text[self.at] not in ends or depth):
            letter = self.text[self.at]
            if letter == "\\":
                parts += self._escaped(quoted, f'{ends}"' if quotes else ends)
            elif letter == "'" and not quoted:
                end = self.text.find("'", self.at + 1)
                if end < 0:
                    raise self.unclosed("quote", self.place)
                parts.append(Text(self.text[self.at + 1 : end], True))
                self.at = end + 1
            elif letter == '"' and quotes:
                opened, self.at = self.place, self.at + 1
                parts += self.word('"', quoted=True).parts or [Text("", True)]
                self.close('"', "quote", opened)
            elif letter == "`":
                parts.append(self._backticks(quoted))
            elif letter == "$":
                parts += self._dollar(quoted)
            elif run := self.take(_ORDINARY):
                parts.append(Text(run[0], quoted))
            else:
                depth += (letter == nesting[:1]) - (letter == nesting[1:] and depth > 0)
                parts.append(Text(letter, quoted))
                self.at += 1
        return Word(joined(parts), place)

    def arithmetic(self) -> Word | None:
        """Read the expression at `((`. Return None, and consume nothing, if it opens two subshells instead."""
        depth, opened = 0, self.place
        for bracket in re.compile(r"[()]").finditer(self.text, self.at + 1):
            depth += 1 if bracket[0] == "(" else -1
            if depth > MAX_DEPTH:
                raise too_large(opened, "the nesting is too deep")
            if depth == 0:
                if not self.text.startswith("))", bracket.start()):
                    return None
                self.at += 2
                expression = self.word(")", quoted=True, nesting="()")
                self.close("))", "((", opened)
                return expression
        raise self.unclosed("((", opened)

    def _escaped(self, quoted: bool, special: str) -> list[Part]:
        letter = self.text[self.at + 1 : self.at + 2]
        self.at = min(self.at + 2, len(self.text))
        if letter in ("\n", ""):
            return []
        return [Text(f"\\{letter}" if quoted and letter not in f"$`\\{special}" else letter, True)]

    def _backticks(self, quoted: bool) -> Substitution:
        place = self.place
        if not (match := self.take(_BACKTICKS)):
            raise self.unclosed("backtick", place)
        inner = re.sub(r'\\([$`\\"])' if quoted else r"\\([$`\\])", r"\1", match[1])
        return Substitution(type(self)(inner, place).tokens(), quoted)

    def _dollar(self, quoted: bool) -> list[Part]:
        opened = self.place
        if not quoted and (match := self.take(_ANSI_C)):
            return [Text(unescape(match[1]), True)]
        self.at += 1
        if self.sees("((") and (expression := self.arithmetic()):
            return [Arithmetic(expression, quoted)]
        if self.sees("(", "{", "["):
            bracket, self.at = self.text[self.at], self.at + 1
            if bracket == "(":
                return [Substitution(self.tokens(opened), quoted)]
            if bracket == "{":
                return [self._braced(quoted, opened)]
            expression = self.word("]", quoted=True, nesting="[]")
            self.close("]", "$[", opened)
            return [Arithmetic(expression, quoted)]
        if name := self.take(_NAME):
            return [Parameter(name[0], quoted, opened)]
        return [] if self.sees('"') and not quoted else [Text("$", quoted)]

    def _braced(self, quoted: bool, opened: Place) -> Parameter:
        head, index = self.take(_BRACED), None
        if head and self.sees("["):
            self.at += 1
            index = self.word("]", nesting="[]")
            self.close("]", "[", opened)
        found = self.take(_OPERATOR)
        operator = found[0] if found else ""
        if not head or not (operator or self.sees("}")):
            operator = "bad"  # Bash complains only if it gets there.
        separator = operator[0] if operator[:1] == "/" or operator == ":" else ""
        # Quotes around the whole do not quote a pattern.
        operands = [self.word(f"}}{separator}", quoted=quoted and operator[-1:] in ("-", "=", "+", "?"))]
        if separator and self.sees(separator):
            self.at += 1
            operands.append(self.word("}"))
        self.close("}", "${", opened)
        prefix, name = head.groups("") if head else ("", "")
        return Parameter(name, quoted, opened, prefix, index, operator, tuple(operands))


def joined(parts: Sequence[Part]) -> tuple[Part, ...]:
    """Join neighbouring texts that are quoted alike."""
    merged: list[Part] = []
    run: list[str] = []
    for part, following in zip(parts, [*parts[1:], None], strict=False):
        if not isinstance(part, Text):
            merged.append(part)
            continue
        run.append(part.text)
        if not (isinstance(following, Text) and following.quoted == part.quoted):
            merged.append(Text("".join(run), part.quoted))
            run = []
    return tuple(merged)
