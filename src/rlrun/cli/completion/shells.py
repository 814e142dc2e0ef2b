"""Each shell's script, the completions of a half-typed line, and the form in which each shell expects them."""

from __future__ import annotations

import contextlib
import os
import re
import shlex
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from rlrun.cli.completion.vocabulary import Parameter, parameters_of, run_references, vocabulary
from rlrun.cli.main import COMMANDS
from rlrun.findings import RlrunError

_CURSOR = "\0"
_SPECIAL_INSIDE = {"'": "'", '"': '"$`\\!'}


class Line(NamedTuple):
    """A command line up to the cursor, split into words."""

    before: list[str]
    word: str
    """What is typed of the last word, without its quotes."""
    open_quote: str
    ends_in_backslash: bool


def script(shell: str) -> str:
    # -P keeps the files of the working folder from being imported.
    rlrun = shlex.join([sys.executable, "-P", "-m", "rlrun"])
    return Path(__file__).with_name(f"script.{shell}").read_text().replace("@RLRUN@", rlrun)


def split_line(text: str) -> Line:
    """Split the text before the cursor as a shell would, but expand nothing."""
    for quote in ("", "'", '"'):
        with contextlib.suppress(ValueError):
            *before, word = shlex.split(text + _CURSOR + quote)
            is_escaping = not quote and (len(text) - len(text.rstrip("\\"))) % 2 == 1
            return Line(before, word.removesuffix(_CURSOR), quote, is_escaping)
    raise AssertionError("one of the two quotes closes any line")


def bash_replies(text: str, replaced: str) -> list[str]:
    """Format completions for bash, which replaces only what follows the last `=`, `:` or quote, and quotes nothing."""
    line = split_line(text)
    found = candidates(line.before, line.word)
    endings = [candidate.text.removeprefix(line.word) for candidate in found]
    if line.open_quote:
        return [replaced + ending for ending in endings if set(ending).isdisjoint(_SPECIAL_INSIDE[line.open_quote])]
    if line.ends_in_backslash:  # An earlier Tab stopped inside the escapes that its matches share.
        return [replaced + ending[0] + _escaped(ending[1:]) for ending in endings if ending]
    space = " " if len(found) == 1 and found[0].ends_word else ""
    return [replaced + _escaped(ending) + space for ending in endings]


def zsh_replies(text: str, replaced: str) -> list[str]:
    """Format completions for zsh, which quotes them itself. Its script keeps all up to the last `=`, `,` or `/`."""
    line = split_line(text)
    start = max(map(line.word.rfind, "=,/")) + 1
    return [text[start:] + (" " if ends_word else "") for text, ends_word in candidates(line.before, line.word)]


ANSWERS = {"bash": bash_replies, "zsh": zsh_replies}


class Candidate(NamedTuple):
    """One completion of the word under the cursor."""

    text: str
    ends_word: bool = True
    """Whether a space should follow."""


def candidates(before: Sequence[str], word: str) -> list[Candidate]:
    """List the completions that start with `word`. `before` has the earlier words, starting with the program."""
    found: set[Candidate] = set()
    with contextlib.suppress(RlrunError):  # A broken config is reported when the command is run.
        found.update(_for_line(before, word))
    # A control character would act on the terminal, or split a reply in two.
    return sorted(one for one in found if one.text.startswith(word) and one.text.isprintable())


class _Command:
    """A command's parameters, and the arguments typed so far."""

    def __init__(self, parameters: Sequence[Parameter], arguments: Sequence[str]) -> None:
        self._parameters, self._arguments = parameters, arguments
        self._by_flag = {flag: parameter for parameter in parameters for flag in parameter.flags}

    def complete(self, word: str) -> Iterator[Candidate]:
        waiting = self._by_flag.get(self._arguments[-1]) if self._arguments else None
        flag, equals, value = word.partition("=")
        if waiting and waiting.takes_value:
            yield from self._values(waiting, word)
        elif equals and flag in self._by_flag:
            yield from _after(flag + equals, self._values(self._by_flag[flag], value))
        elif word.startswith("-"):
            yield from (Candidate(flag) for flag in self._by_flag if flag.startswith("--") or flag == word)
        else:
            for parameter in self._parameters:
                if not parameter.flags:
                    yield from self._values(parameter, word)

    def _values(self, parameter: Parameter, word: str) -> Iterator[Candidate]:
        if parameter.choices:
            yield from map(Candidate, parameter.choices)
        elif parameter.metavar == "OVERRIDE":
            yield from self._overrides(word)
        elif parameter.metavar == "GROUP":
            yield from map(Candidate, vocabulary(self._given("config_dir")).groups)
        elif parameter.metavar == "RUN":
            # A command that composes takes overrides in place of a run.
            overrides = list(self._overrides(word)) if "--from-env" in self._by_flag else []
            yield from overrides
            if not (overrides and "=" in word):
                yield from self._runs(word)
        elif parameter.metavar in ("DIR", "FILE", "RUN_JSON"):
            yield from _paths(word, folders_only=parameter.metavar == "DIR")

    def _overrides(self, word: str) -> Iterator[Candidate]:
        known = vocabulary(self._given("config_dir"))
        name, equals, typed = word.partition("=")
        key = name.lstrip("+~")
        if not equals:
            marks, ending = name.removesuffix(key), "" if name.startswith("~") else "="
            names = [*(one + ending for one in known.values), *(f"{section}." for section in known.open_sections)]
            yield from _after(marks, (_next_level(one, key) for one in names))
            return
        *earlier, last = typed.split(",")
        is_list = bool(earlier or self._given("multirun"))
        values = [Candidate(value) for value in known.values.get(key, ()) if value not in earlier]
        if key in known.text_keys or key.startswith(tuple(known.open_sections)):
            values += _paths(last)
        yield from _after(word.removesuffix(last), (Candidate(text, ends and not is_list) for text, ends in values))

    def _runs(self, word: str) -> Iterable[Candidate]:
        if "/" in word or word.startswith((".", "~")):
            return _paths(word, folders_only=True)
        references = run_references(next(reversed(self._given("root")), None), self._given("config_dir"))
        matching = [Candidate(reference) for reference in references if reference.startswith(word)]
        return matching or (_paths(word, folders_only=True) if word else [])

    def _given(self, name: str) -> list[str]:
        """List the values typed so far for the flag with this name; for a switch, the switch itself."""
        given = []
        for word, following in zip(self._arguments, [*self._arguments[1:], ""], strict=False):
            flag, equals, value = word.partition("=")
            parameter = self._by_flag.get(flag)
            if parameter and parameter.name == name:
                value = value if equals else following
                given.append(os.path.expandvars(value) if parameter.takes_value else flag)
        return given


def _escaped(text: str) -> str:
    return re.sub(r"[^\w.,/=:+@%-]", r"\\\g<0>", text)


def _for_line(before: Sequence[str], word: str) -> Iterable[Candidate]:
    if not before:
        return []
    if re.fullmatch(r"[\d&]?[<>]+", before[-1]):
        return _paths(word)
    words = ["train", *before[1:]] if os.path.basename(before[0]) == "train" else before[1:]
    command, *arguments = words or [""]
    if not command:
        return map(Candidate, ["--help", "--version"] if word.startswith("-") else COMMANDS)
    return _Command(parameters_of(command), arguments).complete(word) if command in COMMANDS else []


def _after(start: str, found: Iterable[Candidate]) -> Iterator[Candidate]:
    return (Candidate(start + text, ends_word) for text, ends_word in found)


def _next_level(name: str, typed: str) -> Candidate:
    """Complete a key up to its next dot, as a path is completed one folder at a time."""
    text = name[: name.find(".", len(typed)) + 1] or name
    return Candidate(text, not text.endswith((".", "=")))


def _paths(word: str, *, folders_only: bool = False) -> Iterator[Candidate]:
    start = word.rpartition("/")[2]
    folder = word.removesuffix(start)
    with contextlib.suppress(OSError), os.scandir(os.path.expanduser(os.path.expandvars(folder)) or ".") as entries:
        for entry in entries:
            if entry.name.startswith(start) and (start or not entry.name.startswith(".")):
                if os.path.isdir(entry):
                    yield Candidate(f"{folder}{entry.name}/", ends_word=False)
                elif not folders_only:
                    yield Candidate(folder + entry.name)
