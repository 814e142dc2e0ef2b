"""Each shell's script, and the replies that it expects for a half-typed line."""

from __future__ import annotations

import contextlib
import re
import shlex
import sys
from pathlib import Path
from typing import NamedTuple

from rlrun.cli.completion.candidates import candidates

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


def _escaped(text: str) -> str:
    return re.sub(r"[^\w.,/=:+@%-]", r"\\\g<0>", text)


ANSWERS = {"bash": bash_replies, "zsh": zsh_replies}
