"""The fixes in findings about native keys, as they are pasted into a shell."""

from __future__ import annotations

import difflib
import re
import shlex
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

from rlrun.config.overrides import format_value, literal
from rlrun.config.types import NativeScalar, NativeValue

_SWITCH_WORDS = {"yes": True, "on": True, "1": True, "no": False, "off": False, "0": False}


def removal(key: str) -> str:
    """Unquoted, zsh would look for a user of that name."""
    return shlex.quote(f"~{key}")


def assignment(key: str, value: NativeValue | None) -> str:
    """None removes the key."""
    if value is None:
        return removal(key)
    text = f"{key}={format_value(literal(value))}"
    is_quoted_once = "'" in text and not re.search(r'["$`\\!]', text)
    return f'"{text}"' if is_quoted_once else shlex.quote(text)


def meant(value: NativeValue, suits: Callable[[NativeValue], bool], choices: Sequence[str] = ()) -> NativeValue | None:
    """The value that suits a key and was plainly meant by one that does not, if there is one."""
    if isinstance(value, list):
        mended = [next((one for one in _guesses(item, choices) if suits([one])), None) for item in value]
        items = [item for item in mended if item is not None]
        # Cutting a list short would lose the rest in silence, but among choices the message lists them.
        firsts = value[:1] if len(value) == 1 or choices else []
        guesses: list[NativeValue] = [*([items] if len(items) == len(value) or (choices and items) else []), *firsts]
    else:
        scalars = list(_guesses(value, choices))
        guesses = [*scalars, *([one] for one in scalars if not isinstance(one, bool))]
    return next(filter(suits, guesses), None)


def _guesses(value: NativeScalar, choices: Sequence[str]) -> Iterator[NativeScalar]:
    yield value
    text = str(value).casefold()
    words: dict[str, NativeScalar] = {"true": True, "false": False, **{choice.casefold(): choice for choice in choices}}
    yield from (words[word] for word in difflib.get_close_matches(text, words))
    with suppress(ValueError, OverflowError):
        number = float(text)
        yield int(number) if number == int(number) else number
    if text in _SWITCH_WORDS:
        yield _SWITCH_WORDS[text]
