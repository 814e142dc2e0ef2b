"""`env.prompt_template`: text that names columns in braces. Any other brace is text, as in `\\boxed{}`."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from itertools import count, product
from string import ascii_uppercase
from typing import Any

from rlrun.envs.data import as_text

PROMPT = "prompt"
CHOICES = ("choices", "options", "answer_choices", "endings")
_NAME = re.compile(r"(\\(?![nrt]\{)[A-Za-z]+)?\{([^\W\d][\w. -]*)\}")


def names_in(template: str | None) -> list[str]:
    """List the names in braces, in lower case. LaTeX's arguments are left out: `\\boxed{answer}` is an instruction."""
    found = _NAME.findall(template or "")
    return list(dict.fromkeys(name.lower() for command, name in found if not command or name == PROMPT))


def fill(template: str, texts: Mapping[str, str]) -> str:
    """Fill in all names in one pass, so that braces in the data stay as they are."""

    def text_of(match: re.Match[str]) -> str:
        command, name = match[1] or "", match[2]
        return command + texts[name.lower()] if name.lower() in texts and (not command or name == PROMPT) else match[0]

    return _NAME.sub(text_of, template)


def show(column: str, value: Any, *, are_numbered: bool) -> str:
    """Write a value for the model. Choices get a line each, under a letter, or under a number from 0."""
    if column not in CHOICES or not isinstance(value, list | dict):
        return "" if value is None else as_text(value)
    if isinstance(value, list):
        labelled = list(zip(count() if are_numbered else _letters(), value, strict=False))
    elif value.keys() == {"label", "text"}:  # As in ARC and CommonsenseQA.
        labelled = list(zip(value["label"], value["text"], strict=False))
    else:
        labelled = [pair for pair in value.items() if pair[1] is not None]
    return "\n".join(f"{label}. {as_text(choice)}" for label, choice in labelled)


def _letters() -> Iterator[str]:
    return ("".join(letters) for size in count(1) for letters in product(ascii_uppercase, repeat=size))
