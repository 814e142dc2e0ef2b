"""Emulate the programs whose output follows from their arguments and their input alone."""

from __future__ import annotations

import math
import os
import re
import string
from collections.abc import Callable, Sequence
from decimal import Decimal

from rlrun.importer.shell.arithmetic import calculate
from rlrun.importer.shell.expansion import Expander
from rlrun.importer.shell.words import unescape

Utility = Callable[[list[str], str, Expander], str | None]
"""Maps arguments and input to output. For a use that is not emulated, it returns None or raises ValueError."""

_FORMAT = re.compile(r"%([-0]?\d{0,3}(?:\.\d{1,2})?)(.?)", re.DOTALL)
_FILTERS = ("tr", "cut", "sed", "awk", "wc")
_SETS = {"[:upper:]": string.ascii_uppercase, "[:lower:]": string.ascii_lowercase, "[:space:]": string.whitespace}


def _echo(arguments: list[str], stdin: str, shell: Expander) -> str:
    options = ""
    while arguments and re.fullmatch(r"-[neE]+", arguments[0]):
        options += arguments.pop(0)
    text = " ".join(arguments)
    text = unescape(text) if "e" in options else text
    return text if "n" in options else f"{text}\n"


def _printf(arguments: list[str], stdin: str, shell: Expander) -> str:
    template, *values = arguments[1:] if arguments[:1] == ["--"] else arguments

    def filled(match: re.Match[str]) -> str:
        if match[0] == "%%":
            return "%"
        value = values.pop(0) if values else ""
        if match[2] not in ("s", "d", "f", "e", "g") or ("\0" in value and match[0] != "%s"):
            raise ValueError
        if match[2] == "d" and re.match(r"0\d", value):  # Octal, to bash.
            raise ValueError
        if match[2] == "s":
            return match[0] % value
        return match[0] % (int(value or "0") if match[2] == "d" else float(value or "0"))

    lines = []
    while True:
        left = len(values)
        lines.append(_FORMAT.sub(filled, unescape(template)))
        shell.budget.spend(shell.place, characters=len(lines[-1]))
        if len(values) in (0, left):
            return "".join(lines)


def _operands(arguments: Sequence[str], *options: str) -> list[str]:
    operands = [word for word in arguments if word not in ("--", *options)]
    if any(word.startswith("-") for word in operands):
        raise ValueError
    return operands


def _basename(arguments: list[str], stdin: str, shell: Expander) -> str | None:
    path, *suffix = _operands(arguments)
    name = os.path.basename(path.rstrip("/")) or path[:1]
    return None if "\0" in name + "".join(suffix) else f"{name.removesuffix(''.join(suffix)) or name}\n"


def _dirname(arguments: list[str], stdin: str, shell: Expander) -> str | None:
    (path,) = _operands(arguments)
    folder, name = os.path.split(path.rstrip("/") or path[:1])
    return None if "\0" in name else f"{folder or '.'}\n"


def _realpath(arguments: list[str], stdin: str, shell: Expander) -> str:
    (path,) = _operands(arguments, "-f", "-m", "-e")
    return f"{os.path.realpath(shell.path(path))}\n"


def _seq(arguments: list[str], stdin: str, shell: Expander) -> str:
    separator = "\n"
    if arguments and arguments[0].startswith("-s"):
        separator = arguments.pop(0)[2:] or arguments.pop(0)
    if not (0 < len(arguments) < 4 and all(re.fullmatch(r"-?\d{1,18}(\.\d{1,9})?", word) for word in arguments)):
        raise ValueError
    *start, last = map(Decimal, arguments)
    first, step = [*start, Decimal(1), Decimal(1)][:2]
    count = max(0, math.floor((last - first) / step) + 1)
    shell.spend(count * (1 + len(separator) / 200))
    return separator.join(str(first + at * step) for at in range(count)) + "\n" if count else ""


def _expr(arguments: list[str], stdin: str, shell: Expander) -> str | None:
    is_sum = all(re.fullmatch(r"[1-9]\d*|0|[-+*/%()]", word) for word in arguments)
    return f"{calculate(' '.join(arguments), shell)}\n" if is_sum else None


def _tr(arguments: list[str], stdin: str, shell: Expander) -> str | None:
    def members(text: str) -> str:
        ranges = re.compile(r"([!-~])-([!-~])")
        expanded = ranges.sub(lambda ends: "".join(map(chr, range(ord(ends[1]), ord(ends[2]) + 1))), unescape(text))
        return _SETS.get(text, expanded)

    first, second = arguments
    if re.match(r"-[^d]|-d.", first) or any("[:" in word and word not in _SETS for word in arguments):
        return None
    if first == "-d":
        return stdin.translate(dict.fromkeys(map(ord, members(second))))
    old, new = members(first), members(second)
    return stdin.translate(str.maketrans(old, new.ljust(len(old), new[-1])[: len(old)]))


def _cut(arguments: list[str], stdin: str, shell: Expander) -> str | None:
    match = re.fullmatch(r"-d ?(.) -f ?([1-9]\d?)", " ".join(arguments))
    if not match:
        return None
    cells = (
        line.split(match[1])[int(match[2]) - 1 :][:1] if match[1] in line else [line] for line in stdin.splitlines()
    )
    return "".join(f"{''.join(cell)}\n" for cell in cells)


def _sed(arguments: list[str], stdin: str, shell: Expander) -> str | None:
    """Emulate one substitution of plain text, in which a dot is any character."""
    match = re.fullmatch(r"s([/|#@])((?:\\[./]|(?!\1)[\w./ :,-])+)\1((?:(?!\1)[\w./ :,-])*)\1(g?)", " ".join(arguments))
    if not match:
        return None
    return "".join(re.sub(match[2], match[3], line, count=not match[4]) for line in stdin.splitlines(keepends=True))


def _awk(arguments: list[str], stdin: str, shell: Expander) -> str | None:
    """Emulate printing the number of fields, or one of them."""
    match = re.fullmatch(r"-F ?([^ \\]) \{ ?print (NF|\$NF|\$[1-9]) ?\}", " ".join(arguments))
    if not match:
        return None
    rows = [line.split(match[1]) for line in stdin.splitlines() if line]
    column = -1 if "NF" in match[2] else int(match[2][1]) - 1
    return "".join(f"{len(row) if match[2] == 'NF' else row[column]}\n" for row in rows)


def _wc(arguments: list[str], stdin: str, shell: Expander) -> str | None:
    counts = {"-l": stdin.count("\n"), "-w": len(stdin.split())}
    return f"{counts[arguments[0]]}\n" if len(arguments) == 1 else None


UTILITIES: dict[str, Utility] = {
    "echo": _echo,
    "printf": _printf,
    "basename": _basename,
    "dirname": _dirname,
    "realpath": _realpath,
    "readlink": lambda arguments, stdin, shell: _realpath(arguments, stdin, shell) if "-f" in arguments else None,
    "pwd": lambda arguments, stdin, shell: f"{shell.state.directory}\n",
    "cat": lambda arguments, stdin, shell: None if arguments else stdin,
    "seq": _seq,
    "expr": _expr,
    "tr": _tr,
    "cut": _cut,
    "sed": _sed,
    "awk": _awk,
    "wc": _wc,
}


def output(name: str, arguments: Sequence[str], stdin: str, shell: Expander) -> str | None:
    if name not in UTILITIES or (name in _FILTERS and "\0" in stdin + "".join(arguments)):
        return None
    try:
        return UTILITIES[name](list(arguments), stdin, shell)
    except (ValueError, LookupError, ArithmeticError):
        return None
