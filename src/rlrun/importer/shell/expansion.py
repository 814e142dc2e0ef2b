"""Expand words into arguments: braces, `~`, `$` forms, word splitting and globs."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

from rlrun.importer.shell import patterns
from rlrun.importer.shell.arithmetic import calculate
from rlrun.importer.shell.source import unreadable
from rlrun.importer.shell.state import Context, Field
from rlrun.importer.shell.words import Arithmetic, Parameter, Part, Substitution, Text, Token, Word

BLANKS = " \t\n"
_DYNAMIC = re.compile(r"RANDOM|SECONDS|HOSTNAME|EPOCHSECONDS|UID|PPID|BASHPID|PIPESTATUS|FUNCNAME|LINENO|[$!-]")
"""Parameters that have a value only while the script runs."""


class Piece(NamedTuple):
    """Part of an expanded word, before word splitting."""

    text: str
    mode: Literal["quoted", "written", "split", "break"]
    """What is written without quotes may name files; an expansion without quotes is also split."""


class Expander(Context, ABC):
    """The layer of the shell that expands words."""

    @abstractmethod
    def output_of(self, tokens: Sequence[Token]) -> str:
        """Run commands in a subshell, and return what they print."""

    def spend(self, steps: float) -> None:
        self.budget.spend(self.place, steps)

    def fields(self, words: Iterable[Word]) -> list[Field]:
        found = []
        for word in words:
            self.place = word.place
            for parts in patterns.expand_braces(word.parts, self.spend):
                for pieces in self._split(self._pieces(self._expand_tilde(parts))):
                    found += [Field(text, word.place) for text in self._file_names(pieces)]
        return found

    def text(self, word: Word) -> str:
        """Expand a word without splitting it, as in an assignment."""
        return "".join(piece.text for piece in self._pieces(self._expand_tilde(word.parts, is_value=True)))

    def split(self, text: str) -> list[str]:
        return ["".join(piece.text for piece in pieces) for pieces in self._split([Piece(text, "split")])]

    def pattern(self, word: Word, *, is_regex: bool = False) -> str:
        return _as_pattern(self._pieces(word.parts), is_regex=is_regex)

    def index(self, name: str, word: Word) -> int | str:
        if name in self.state.associative:
            return self.text(word)
        number = calculate(self.text(word), self)
        if "\0" in number:
            return number
        last = max((key for key in self.array(name) if isinstance(key, int)), default=0)
        return int(number) + (last + 1 if int(number) < 0 else 0)

    @property
    def separators(self) -> str:
        separators = self.scalar("IFS")
        return BLANKS if separators is None or re.search(r"[\0\d]", separators) else separators

    def _expand_tilde(self, parts: Sequence[Part], *, is_value: bool = False) -> Sequence[Part]:
        first = parts[0] if parts else None
        if not isinstance(first, Text) or first.quoted or "~" not in first.text:
            return parts
        if is_value:
            start = r"(?:^|(?<=:))"
        elif re.match(r"\w+=", first.text):
            start = r"(?:^|(?<==)|(?<=:))"
        else:
            start = "^"
        end = "/|$" if len(parts) == 1 else "/"
        before, *rest = re.split(rf"{start}~(?={end})", first.text)
        after: list[Part] = [part for text in rest for part in (Parameter("HOME", True, self.place), Text(text, False))]
        return [Text(before, False), *after, *parts[1:]]

    def _pieces(self, parts: Iterable[Part]) -> list[Piece]:
        pieces, size = [], 0
        for part in parts:
            match part:
                case Text(text, quoted):
                    new = [Piece(text, "quoted" if quoted else "written")]
                case Substitution(tokens, quoted):
                    new = [_expanded(self.output_of(tokens).rstrip("\n"), quoted)]
                case Arithmetic(expression, quoted):
                    new = [_expanded(calculate(self.text(expression), self), quoted)]
                case Parameter():
                    new = self._parameter(part)
            pieces += new
            size += sum(len(piece.text) for piece in new)
            self.budget.spend(self.place, 0.2 + len(new) / 10, characters=size if size > 10_000 else 0)
        return pieces

    def _split(self, pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
        blanks = "".join(letter for letter in self.separators if letter in BLANKS)
        others = "".join(letter for letter in self.separators if letter not in BLANKS)
        soft, hard = (f"[{re.escape(letters)}]" if letters else "(?!)" for letters in (blanks, others))
        current: list[Piece] = []
        for piece in pieces:
            chunks = re.split(f"({soft}*{hard}{soft}*|{soft}+)", piece.text) if piece.mode == "split" else [piece.text]
            self.spend(len(chunks) / 10)
            for at, chunk in enumerate(chunks):
                if at % 2 or piece.mode == "break":
                    if current or (at % 2 and chunk.strip(blanks)):
                        yield current
                    current = []
                elif chunk or piece.mode == "quoted":
                    current.append(Piece(chunk, piece.mode))
        if current:
            yield current

    def _file_names(self, pieces: Sequence[Piece]) -> list[str]:
        text = "".join(piece.text for piece in pieces)
        is_pattern = any(piece.mode != "quoted" and re.search(r"[*?[]", piece.text) for piece in pieces)
        if not is_pattern or text in ("[", "[[") or "f" in self.state.options or "\0" in text + self.state.directory:
            return [text]
        names = patterns.file_names(_as_pattern(pieces), self.state.directory, self.spend)
        if not names and "nullglob" in self.state.options:
            return [self.unknown("files", "matches no file here", is_list=True)]
        return names or [text]

    def _parameter(self, part: Parameter) -> list[Piece]:
        name, operator, self.place = part.name, part.operator, part.place
        if operator == "bad":
            raise unreadable(self.place, "bash cannot read this ${...}. If it is meant for Hydra, put it in '...'.")
        subscript = part.index.plain if part.index else None
        spread = next((symbol for symbol in (name, subscript) if symbol in ("@", "*")), None)
        if operator in ("@", "*"):
            return [_expanded(self.unknown(name, "is in a form of ${...} that is not read"), part.quoted)]
        if part.prefix == "!" and not spread:
            name = self.scalar(name) or self.absent(name)
            name = self.unknown(part.name, "names a part of an array, which is not read") if "[" in name else name
        values = [self.derived_from(name)] if "\0" in name else self._values(name, part, is_spread=bool(spread))

        if values == [""] or (values is None and operator[-1:] == "-" and not part.operands[0].parts):
            self.note_empty(name)
        if operator[-1:] in ("-", "=", "+", "?"):
            text = " ".join(values or ())
            is_null = values is None or (self.is_empty(text) if ":" in operator or "\0" in text else False)
            if is_null is None and operator[-1] != "?":
                return [_expanded(text if operator[-1] != "+" else self.derived_from(text), part.quoted)]
            if operator[-1] == "+" and is_null:
                return [_expanded("", part.quoted)]
            if operator[-1] == "+" or (operator[-1] == "-" and is_null):
                parts = part.operands[0].parts
                operand = self._pieces(parts if part.quoted else self._expand_tilde(parts))
                pieces = [Piece(one.text, "split") if one.mode == "written" else one for one in operand]
                return pieces or [_expanded("", part.quoted)]
            if is_null and operator[-1] == "=":
                self.assign(name, self.text(part.operands[0]))
            elif is_null:
                name = f"ARG{name}" if name.isdigit() else name
                self.require(name)
            values = [self.scalar(name) or ""] if is_null else values
        elif values is None:
            absent = self.absent(name, is_array=bool(spread))
            values = [absent] if absent or not spread else []
        values = [self.seen(value) for value in values or ()]

        if part.prefix == "#":
            values, spread = [self._length(values, is_spread=bool(spread))], None
        elif operator == ":" and spread:
            values = self._sliced([self.state.script, *values] if name == spread else values, part)
        elif operator[-1:] not in ("", "-", "=", "+", "?"):
            values = [self._changed(value, part) for value in values]
        if spread == "*" and part.quoted:
            return [Piece(self.separators[:1].join(values), "quoted")]
        between = Piece(self.separators[:1] if spread == "*" else " ", "break")
        return [piece for value in values for piece in (between, _expanded(value, part.quoted))][1:]

    def _values(self, name: str, part: Parameter, *, is_spread: bool) -> list[str] | None:
        """Return a parameter's values, or None if it is not set."""
        state = self.state
        if name in ("@", "*"):
            return list(state.arguments) or (None if part.operator[-1:] in ("-", "+") else [])
        if name.isdecimal():
            return [state.script, *state.arguments][int(name[:9]) :][:1] or None
        if _DYNAMIC.fullmatch(name) or (name == "?" and state.status is None):
            return [self.unknown(name if name.isalpha() else "status", "is known only while the script runs")]
        own = {"#": len(state.arguments), "?": int(not state.status), "PWD": state.directory, "OSTYPE": "linux-gnu"}
        if name in own or name == "BASH_SOURCE":
            return [str(own.get(name, self.place.file))]
        if name not in state.variables:
            return None
        array = self.array(name)
        if is_spread:
            found = list(map(str, array)) if part.prefix == "!" else list(array.values())
            return found or (None if part.operator[-1:] in ("-", "+") else [])
        index = self.index(name, part.index) if part.index else 0
        if "\0" in str(index):
            return [self.derived_from(str(index))]
        if lists := [text for text in array.values() if part.index and self._is_list(text)]:
            return [self.derived_from(*lists)]
        if index in array:
            return [array[index]]
        return None if part.operator else [""]

    def _is_list(self, text: str) -> bool:
        return any(unknown.is_list for unknown in self.unknowns.within(text))

    def _length(self, values: Sequence[str], *, is_spread: bool) -> str:
        if any(self._is_list(value) if is_spread else "\0" in value for value in values):
            return self.derived_from(*values)
        return str(len(values) if is_spread else len("".join(values)))

    def _sliced(self, items: Sequence[str], part: Parameter) -> list[str]:
        numbers = [calculate(self.text(operand), self) for operand in part.operands]
        if "\0" in "".join(numbers):
            return [self.derived_from(*numbers)]
        start, *length = map(int, numbers)
        end = length[0] if length else None
        return [] if start < -len(items) else list(items[start:][:end])

    def _changed(self, value: str, part: Parameter) -> str:
        operator = part.operator
        if operator == ":":
            return self.derived_from(value) if "\0" in value else "".join(self._sliced(value, part))
        written = self.pattern(part.operands[0])
        if "\0" in value + written:
            # Only a slash at the end goes, so the path stays the same.
            return value if (operator, written) == ("%", "/") else self.derived_from(value, written)
        if operator[0] in "^,":
            count = len(value) if len(operator) == 2 else 1
            head = value[:count].upper() if operator[0] == "^" else value[:count].lower()
            return head + value[count:]
        pattern = patterns.Pattern(written, self.spend)
        new = self.text(part.operands[1]) if len(part.operands) > 1 else ""
        if "&" in new:
            return self.unknown(part.name, "has `&` in a replacement, which versions of bash read differently")
        if operator not in ("/", "//"):
            from_end = "%" in operator
            ends = pattern.backwards().ends(value[::-1]) if from_end else pattern.ends(value)
            if not ends:
                return value
            size = ends[0] if len(operator) == 1 else ends[-1]
            return value[: len(value) - size] + new if from_end else new + value[size:]
        result, at = "", 0
        while at < len(value):
            end = max(pattern.ends(value, at), default=at)
            if end > at and operator == "/":
                return result + new + value[end:]
            result, at = (result + new, end) if end > at else (result + value[at], at + 1)
            self.budget.spend(self.place, 0, characters=len(result) if len(result) > 10_000 else 0)
        return result


def _expanded(text: str, quoted: bool) -> Piece:
    return Piece(text, "quoted" if quoted else "split")


def _as_pattern(pieces: Iterable[Piece], *, is_regex: bool = False) -> str:
    escape = re.escape if is_regex else patterns.escaped
    return "".join(escape(piece.text) if piece.mode == "quoted" else piece.text for piece in pieces)
