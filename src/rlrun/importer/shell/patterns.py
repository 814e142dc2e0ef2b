"""Bash's patterns, braces and file names."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence

from rlrun.importer.shell.words import Part, Text, joined

Spend = Callable[[float], None]
_CLASSES = {
    "alnum": "a-zA-Z0-9",
    "alpha": "a-zA-Z",
    "blank": r" \t",
    "digit": "0-9",
    "lower": "a-z",
    "space": r"\s",
    "upper": "A-Z",
}
_ELEMENT = re.compile(r"\\(.)|\[([!^]?)(\]?(?:\[:\w+:\]|\\.|[^]\\]){0,200})\]|(.)", re.DOTALL)
_RANGE = re.compile(r"(-?\d{1,18}|[A-Za-z])\.\.(-?\d{1,18}|[A-Za-z])(?:\.\.-?(\d{1,18}))?")


def escaped(text: str) -> str:
    """Return a pattern that matches only this text."""
    return re.sub(r"([][*?\\])", r"\\\1", text)


def with_classes(regex: str) -> str:
    return re.sub(r"\[:(\w+):\]", lambda name: _CLASSES.get(name[1], name[0]), regex)


class Pattern:
    """A glob pattern. It is matched a character at a time, since a regex with many stars can take forever."""

    def __init__(self, pattern: str, spend: Spend) -> None:
        self._spend = spend
        self._elements = [_element(match) for match in _ELEMENT.finditer(pattern)]

    def ends(self, text: str, start: int = 0) -> list[int]:
        """Return where the matches that begin at `start` end, in ascending order."""
        elements, ends = self._elements, []
        live = self._past_stars([0])
        for at in range(start, len(text) + 1):
            self._spend(len(live) / 20)
            if len(elements) in live:
                ends.append(at)
            if at == len(text) or not live:
                break
            tests = ((index, elements[index]) for index in live if index < len(elements))
            live = self._past_stars(index + bool(test) for index, test in tests if not test or test(text[at]))
        return ends

    def matches(self, text: str) -> bool:
        return len(text) in self.ends(text)

    def backwards(self) -> Pattern:
        mirror = Pattern("", self._spend)
        mirror._elements = self._elements[::-1]
        return mirror

    def _past_stars(self, indices: Iterable[int]) -> set[int]:
        live: set[int] = set()
        for index in indices:
            while index not in live:
                live.add(index)
                index += index < len(self._elements) and self._elements[index] is None
        return live


def _element(match: re.Match[str]) -> Callable[[str], object] | None:
    """Return a test of one character, or None for a star."""
    if match[4] == "*":
        return None
    if match[4] == "?":
        return bool
    if match[3] is None:
        return (match[1] or match[4]).__eq__
    members = re.sub(r"\\?([][&~|^])", r"\\\1", with_classes(match[3]))
    negation = "^" if match[2] else ""
    try:
        return re.compile(f"[{negation}{re.sub('--+', '-', members)}]").match
    except re.error:
        return lambda _: False


def file_names(pattern: str, directory: str, spend: Spend) -> list[str]:
    found = [""]
    for at, part in enumerate(pattern.split("/")):
        matcher, slash = Pattern(part, spend), "/" if at else ""
        if not re.search(r"[*?[]", re.sub(r"\\.", "", part)):
            found = [path + slash + re.sub(r"\\(.)", r"\1", part) for path in found]
            continue
        found = [
            path + slash + name
            for path in found
            for name in _listing(os.path.join(directory, path + slash))
            if (part.startswith(".") or not name.startswith(".")) and matcher.matches(name)
        ]
    return [path for path in found if os.path.lexists(os.path.join(directory, path))]


def _listing(folder: str) -> list[str]:
    try:
        return sorted(os.listdir(folder))
    except (OSError, ValueError):
        return []


def expand_braces(parts: Sequence[Part], spend: Spend) -> Iterator[tuple[Part, ...]]:
    """Expand braces, as in `a{b,c}` and `{1..3}`, into the words that they stand for."""
    if not any(isinstance(part, Text) and not part.quoted and "{" in part.text for part in parts):
        yield tuple(parts)
        return
    atoms: list[Part] = []
    for part in parts:
        if isinstance(part, Text) and not part.quoted:
            atoms += [Text(text, False) for text in re.findall(r"[{},]|[^{},]+", part.text)]
        else:
            atoms.append(part)
    for start in (at for at, atom in enumerate(atoms) if atom == Text("{", False)):
        spend(len(atoms) / 10)
        if found := _choices(atoms, start, spend):
            for choice in found[0]:
                spend(1 + len(atoms) / 10)
                yield from expand_braces(joined([*atoms[:start], *choice, *atoms[found[1] + 1 :]]), spend)
            return
    yield tuple(parts)


def _choices(atoms: Sequence[Part], start: int, spend: Spend) -> tuple[Sequence[Sequence[Part]], int] | None:
    """Return the alternatives of the brace at `start`, and where it is closed."""
    choices: list[list[Part]] = [[]]
    depth = 0
    for at, atom in enumerate(atoms[start + 1 :], start + 1):
        depth += (atom == Text("{", False)) - (atom == Text("}", False))
        if depth < 0:
            only = choices[0][0] if len(choices[0]) == 1 else None
            if len(choices) > 1:
                return choices, at
            limits = _RANGE.fullmatch(only.text) if isinstance(only, Text) and not only.quoted else None
            counted = _counted(limits[1], limits[2], int(limits[3] or 1) or 1, spend) if limits else []
            return ([[Text(text, False)] for text in counted], at) if counted else None
        if depth == 0 and atom == Text(",", False):
            choices.append([])
        else:
            choices[-1].append(atom)
    return None


def _counted(first: str, last: str, step: int, spend: Spend) -> list[str]:
    if first.isalpha() != last.isalpha():
        return []
    start, end = (ord(first), ord(last)) if first.isalpha() else (int(first), int(last))
    spend(abs(end - start) / step)
    numbers = range(start, end + 1, step) if start <= end else range(start, end - 1, -step)
    width = max(len(first), len(last)) if any(re.match(r"-?0\d", text) for text in (first, last)) else 0
    return [chr(number) if first.isalpha() else str(number).zfill(width) for number in numbers]
