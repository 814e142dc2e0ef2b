"""Assignments, and the commands that change the shell itself."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from rlrun.importer.shell.arithmetic import calculate
from rlrun.importer.shell.expansion import BLANKS, Expander
from rlrun.importer.shell.patterns import expand_braces
from rlrun.importer.shell.source import unreadable
from rlrun.importer.shell.state import Truth
from rlrun.importer.shell.words import Part, Text, Word

DECLARATIONS = ("export", "local", "declare", "typeset", "readonly")
_DECLARATION = re.compile(r"([A-Za-z_]\w*)(?:(\+?)(=)(.*))?", re.ASCII | re.DOTALL)


class Assignment(NamedTuple):
    """A word of the form `NAME=value`, `NAME+=value` or `NAME[subscript]=value`."""

    name: str
    subscript: Word | None
    appends: bool
    value: Word


def as_assignment(word: Word, *, name: str = "") -> Assignment | None:
    """Parse a word as an assignment. With `name`, the word is an item of that array, as in `[key]=value`."""
    first = word.parts[0] if word.parts else None
    if not isinstance(first, Text) or first.quoted:
        return None
    head = re.match(r"()(\[)" if name else r"([A-Za-z_]\w*)(\[|\+?=)", first.text, re.ASCII)
    if not head:
        return None
    rest: list[Part] = [Text(first.text[head.end() :], False), *word.parts[1:]]
    if head[2] != "[":
        return Assignment(head[1], None, head[2] == "+=", replace(word, parts=tuple(rest)))
    for at, part in enumerate(rest):
        if not isinstance(part, Text) or part.quoted:
            continue
        if end := re.search(r"\](\+?)=", part.text):
            index = Word((*rest[:at], Text(part.text[: end.start()], False)), word.place)
            value = Word((Text(part.text[end.end() :], False), *rest[at + 1 :]), word.place)
            return Assignment(name or head[1], index, bool(end[1]), value)
    return None


def assign(assignment: Assignment, shell: Expander, declared: Callable[[str], None] = lambda name: None) -> None:
    """Perform an assignment. Call `declared` once the value is known, before it is stored."""
    name, index, appends, word = assignment
    shell.place = word.place
    if word.items is None:
        key, text = shell.index(name, index) if index else 0, shell.text(word)
        declared(name)
        shell.place = word.place
        before = shell.array(name).get(key, "") if appends else ""
        is_number = "i" in shell.state.attributes.get(name, "")
        text = calculate(f"{before or 0}+({text or 0})", shell) if is_number else before + text
        shell.assign(name, _in_order({**shell.array(name), key: text}) if index else text)
        return
    array = dict(shell.array(name)) if appends else {}
    end = max((key + 1 for key in array if isinstance(key, int)), default=0)
    for item in word.items:
        entry = as_assignment(item, name=name)
        if entry and entry.subscript:
            key = shell.index(name, entry.subscript)
            array[key], end = shell.text(entry.value), key + 1 if isinstance(key, int) else end
        else:
            for field in shell.fields([item]):
                array[end], end = field.text, end + 1
    declared(name)
    shell.place = word.place
    shell.assign(name, _in_order(array))


def _in_order(array: dict[int | str, str]) -> dict[int | str, str]:
    return dict(sorted(array.items())) if all(isinstance(key, int) for key in array) else array


def declare(command: str, words: Sequence[Word], shell: Expander) -> None:
    options = "".join(word.plain or "" for word in words if (word.plain or "").startswith("-"))
    if "f" in options:
        return

    def declared(name: str) -> None:
        state = shell.state
        is_local = command not in ("export", "readonly") and "g" not in options
        if is_local and state.hidden and name not in state.hidden[-1]:
            state.hidden = (*state.hidden[:-1], {**state.hidden[-1], name: state.variables.pop(name, None)})
            state.variables[name] = {} if "a" in options.lower() else ""
        if command == "export" or "x" in options:
            state.exported = state.exported - {name} if "n" in options else state.exported | {name}
        if "a" in options.lower():
            state.variables.setdefault(name, {})
        attribute(name, "".join(letter for letter in options if letter in "ilu"))

    def attribute(name: str, letters: str) -> None:
        if letters:
            attributes = shell.state.attributes
            shell.state.attributes = {**attributes, name: attributes.get(name, "") + letters}

    for word in words:
        # With braces, as in `export A={1,2}`, it is several ordinary words.
        found = as_assignment(word) if next(expand_braces(word.parts, shell.spend)) == word.parts else None
        texts = [] if found else [field.text for field in shell.fields([word])]
        names = [found.name] if found else texts
        shell.state.associative |= frozenset(names if "A" in options else ())
        if found:
            assign(found, shell, declared)
            if "n" in options and command != "export":
                target = shell.scalar(found.name) or ""
                shell.assign(found.name, shell.unknown(found.name, "is a reference, which is not read", is_list=True))
                shell.state.references = {**shell.state.references, found.name: target}
        for text in texts:
            if any(one.kind == "computed" for one in shell.unknowns.within(text.partition("=")[0])):
                shell.not_read("sets variables whose names only a run could tell")
        for name, appends, equals, value in (match.groups() for match in map(_DECLARATION.fullmatch, texts) if match):
            declared(name)
            if equals:
                shell.assign(name, (shell.scalar(name) or "") + value if appends else value)
        if command == "readonly" or "r" in options:
            for name in names:
                attribute(name.partition("=")[0], "r")


def _set(arguments: list[str], stdin: str, shell: Expander) -> Truth:
    while arguments and arguments[0][:1] in ("-", "+") and arguments[0] != "--":
        word = arguments.pop(0)
        letters = set(word[1:])
        if "o" in letters and arguments:
            name = arguments.pop(0)
            letters |= {{"allexport": "a", "noglob": "f"}.get(name, name)}
        shell.state.options = shell.state.options | letters if word[0] == "-" else shell.state.options - letters
    if arguments:
        shell.state.arguments = arguments[1:] if arguments[0] == "--" else arguments[:]
    return True


def _shopt(arguments: list[str], stdin: str, shell: Expander) -> Truth:
    if "-s" in arguments:
        shell.state.options |= set(arguments)
    elif "-u" in arguments:
        shell.state.options -= set(arguments)
    return True


def _shift(arguments: list[str], stdin: str, shell: Expander) -> Truth:
    count = int(arguments[0][:9]) if arguments and arguments[0].isdecimal() else 1
    if count > len(shell.state.arguments):
        return False
    shell.state.arguments = shell.state.arguments[count:]
    return True


def _unset(arguments: list[str], stdin: str, shell: Expander) -> Truth:
    if "-f" in arguments:
        shell.state.functions = {name: body for name, body in shell.state.functions.items() if name not in arguments}
        return True
    for word in arguments:
        name, _, index = word.removesuffix("]").partition("[")
        if index:
            shell.assign(name, {key: text for key, text in shell.array(name).items() if str(key) != index})
        else:
            shell.state.variables.pop(name, None)
            shell.state.exported -= {name}
            shell.state.forget_declarations([name])
    return True


def _cd(arguments: list[str], stdin: str, shell: Expander) -> Truth:
    target = next((word for word in arguments if word not in ("--", "-P", "-L")), shell.scalar("HOME") or "/")
    before = shell.state.directory
    shell.state.directory = (shell.scalar("OLDPWD") or before) if target == "-" else shell.path(target)
    shell.state.variables["OLDPWD"] = before
    return True


def _pushd(arguments: list[str], stdin: str, shell: Expander) -> Truth:
    shell.assign("DIRSTACK", dict(enumerate([*shell.array("DIRSTACK").values(), shell.state.directory])))
    return _cd(arguments, stdin, shell)


def _popd(arguments: list[str], stdin: str, shell: Expander) -> Truth:
    *rest, last = list(shell.array("DIRSTACK").values()) or [shell.state.directory]
    shell.assign("DIRSTACK", dict(enumerate(rest)))
    return _cd([last], stdin, shell)


def _let(arguments: list[str], stdin: str, shell: Expander) -> Truth:
    result = calculate(",".join(arguments), shell)
    return None if "\0" in result else result != "0"


def _read(arguments: list[str], stdin: str, shell: Expander) -> Truth:
    """Emulate `read` on input that is wholly known, as in `read -ra GPUS <<< "$LIST"`."""
    options, names, delimiter = "", [], "\n"
    while arguments:
        word = arguments.pop(0)
        if not word.startswith("-"):
            names.append(word)
            continue
        options += word
        if word[-1] in "dptnu" and arguments:
            operand = arguments.pop(0)
            delimiter = operand if word[-1] == "d" else delimiter
    line, found, rest = stdin.partition(delimiter) if delimiter else (stdin, "", "")
    is_unknown = "\0" in line and (shell.unknowns.whole(line) or len(names) > 1 or "a" in options)
    if is_unknown or "n" in options.lower() or "u" in options:
        for name in names:
            shell.assign(name, shell.unknown(name, "is read while the script runs", is_list="a" in options))
        return None
    shell.stdin = rest
    line = line if "r" in options else re.sub(r"(?s)\\(?:\n|(.))", lambda escape: escape[1] or "", line)
    blanks = "".join(letter for letter in shell.separators if letter in BLANKS)
    if "a" in options:
        for name in names[:1]:
            shell.assign(name, dict(enumerate(shell.split(line))))
        return bool(found)
    *firsts, last = names or ["REPLY"]
    line = line.strip(blanks)
    for name in firsts:
        head = "".join(shell.split(line)[:1])
        shell.assign(name, head)
        line = line[len(head) :].lstrip(blanks)
        if line[:1] in shell.separators:
            line = line[1:].lstrip(blanks)
    shell.assign(last, line)
    return bool(found)


def _mapfile(arguments: list[str], stdin: str, shell: Expander) -> Truth:
    name = arguments[-1] if arguments else "MAPFILE"
    is_read = "\0" not in stdin and arguments[:-1] == ["-t"]
    lines = stdin.splitlines() if is_read else [shell.unknown(name, "is read while the script runs", is_list=True)]
    shell.assign(name, dict(enumerate(lines)))
    return True


def _getopts(arguments: list[str], stdin: str, shell: Expander) -> Truth:
    letters, name, *given = [*arguments, "", ""][: max(2, len(arguments))]
    position = shell.scalar("OPTIND") or "1"
    at = int(position[:9]) if position.isdecimal() else 1
    word, *rest = (given or list(shell.state.arguments))[at - 1 :] or [""]
    if not re.match(r"-[^-\0]", word):
        shell.assign("OPTIND", str(at + (word == "--")))
        return False
    takes_value = f"{word[1]}:" in letters
    if len(word) > 2 and not takes_value:
        raise unreadable(shell.place, "options that are joined, as in -ab, are not read. Give them one by one.")
    shell.assign(name, word[1] if word[1] in letters else "?")
    shell.assign("OPTARG", (word[2:] or "".join(rest[:1])) if takes_value else "")
    shell.assign("OPTIND", str(at + 1 + (takes_value and not word[2:])))
    return True


BUILTINS: dict[str, Callable[[list[str], str, Expander], Truth]] = {
    **dict.fromkeys((":", "true", "trap", "umask", "ulimit"), lambda arguments, stdin, shell: True),
    "false": lambda arguments, stdin, shell: False,
    "set": _set,
    "shopt": _shopt,
    "shift": _shift,
    "unset": _unset,
    "cd": _cd,
    "pushd": _pushd,
    "popd": _popd,
    "let": _let,
    "read": _read,
    "mapfile": _mapfile,
    "readarray": _mapfile,
    "getopts": _getopts,
}
