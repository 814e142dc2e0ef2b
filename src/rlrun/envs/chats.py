"""A prompt that is given as a list of messages, in OpenAI's form or in ShareGPT's."""

from __future__ import annotations

import ast
import contextlib
import json
import re
from typing import Any

from rlrun.envs.data import Message
from rlrun.envs.files import BadDataError

_ROLES = ("system", "user", "assistant", "tool", "developer")
_SHAREGPT_KEYS = {"from": "role", "value": "content"}
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}
_LABELS = ("name", "weight")
"""What OpenAI's form adds to a message. Chat templates show neither, and the reward finds both in `row`."""
_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from)["']\s*:""")


def is_chat(value: Any) -> bool:
    return isinstance(value, list | dict) or (isinstance(value, str) and _AS_TEXT.match(value) is not None)


def read_chat(value: Any, place: str) -> tuple[tuple[Message, ...], str | None]:
    """Return the prompt, and the assistant's turn that follows it in data for supervised training."""
    if isinstance(value, str) and (value := parse_cell(value)) is None:
        raise BadDataError(place, "has a prompt that starts as a list of messages, but is not JSON. Fix or remove it")
    messages = [_message(item, place) for item in (value if isinstance(value, list) else [value])]
    reply = messages.pop().content if messages and messages[-1].role == "assistant" else None
    if not messages or messages[-1].role == "assistant" or (reply is not None and messages[-1].role == "system"):
        raise BadDataError(place, "has a chat that leaves the model nothing to answer. End it with the user's turn")
    return tuple(messages), reply


def parse_cell(text: str) -> Any:
    """Parse a list from a table's cell, which holds it as JSON or as pandas prints it. Return None if it is neither."""
    for parse in (json.loads, ast.literal_eval):
        with contextlib.suppress(ValueError, TypeError, SyntaxError, RecursionError):
            return parse(text.strip())
    return None


def _message(item: Any, place: str) -> Message:
    given = item.items() if isinstance(item, dict) else ()
    parts = {_SHAREGPT_KEYS.get(name, name): part for name, part in given if part is not None and name not in _LABELS}
    role, content = str(parts.get("role")).lower(), parts.get("content")
    role = _SHAREGPT_ROLES.get(role, role)
    if isinstance(content, list) and all(isinstance(one, dict) and isinstance(one.get("text"), str) for one in content):
        content = "".join(one["text"] for one in content)
    if len(parts) != 2 or role not in _ROLES or not isinstance(content, str):
        rule = f'Each is {{"role": ROLE, "content": TEXT}}, and the roles are {", ".join(_ROLES)}'
        raise BadDataError(place, f"has a prompt with the message {str(item)[:80]}. {rule}")
    return Message(role, content)
