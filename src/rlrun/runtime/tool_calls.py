"""Reading the tool calls in a reply, in the format that the model's chat template writes them in."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

Message = dict[str, Any]
Schema = dict[str, Any]
Render = Callable[[Sequence[Message], Sequence[Schema]], str]
"""From messages and tools, the text that the model continues."""


class Call(NamedTuple):
    """One call of a tool."""

    name: str
    arguments: dict[str, Any]
    fault: str = ""
    """Why it could not be read, in words for the model."""


Reader = Callable[[str, Sequence[Schema]], list[Call]]

_OPEN, _CLOSE = "<tool_call>", "</tool_call>"
_DECODER = json.JSONDecoder(strict=False)  # Models write real line breaks in code.
_FUNCTION = re.compile(r"\s*<function=([^>\n]*)>(.*)</function>", re.DOTALL)
_PARAMETER = re.compile(r"\s*<parameter=([^>\n]*)>\n?(.*?)\n?</parameter>", re.DOTALL)
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_TRIAL = Call("look_up", {"word": "x y", "count": 2})
_TRIAL_TOOL: Schema = {
    "type": "function",
    "function": {
        "name": _TRIAL.name,
        "description": "RLRUN0TOOL",
        "parameters": {
            "type": "object",
            "properties": {
                "word": {"type": "string", "description": "?"},
                "count": {"type": "integer", "description": "?"},
            },
            "required": ["word", "count"],
        },
    },
}


class NoToolsError(ValueError):
    """A chat template cannot be used with tools. Its text completes "The chat template ..."."""


def json_in_tags(text: str, tools: Sequence[Schema]) -> list[Call]:
    """Read Qwen2.5's and Qwen3's calls."""
    calls = []
    while _OPEN in text:
        call, text = _json_call(text.partition(_OPEN)[2])
        calls.append(call)
    return calls


def xml_in_tags(text: str, tools: Sequence[Schema]) -> list[Call]:
    """Read the calls of Qwen3.5, Qwen3-Coder and Nemotron 3."""
    return [_xml_call(block.partition(_CLOSE)[0], tools) for block in text.split(_OPEN)[1:]]


def bare_json(text: str, tools: Sequence[Schema]) -> list[Call]:
    """Read Llama 3's calls, which are the whole reply. JSON that does not start with a name is an answer."""
    calls, text = [], text.strip().removeprefix("<|python_tag|>")
    while re.match(r"""\s*\{\s*(["']type["']\s*:\s*["']function["']\s*,\s*)?["']name["']""", text):
        call, text = _json_call(text)
        calls.append(call)
        text = "" if call.fault else text.lstrip("; \n")
    return calls


def reader_for(render: Render) -> Reader:
    """Choose the reader that gets a call back from what the template makes of it."""
    question = {"role": "user", "content": "?"}
    function = {"name": _TRIAL.name, "arguments": _TRIAL.arguments}
    reply = {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": function}]}
    result = {"role": "tool", "name": _TRIAL.name, "content": "RLRUN0RESULT"}
    try:
        shown, history = render([question], [_TRIAL_TOOL]), render([question, reply, result], ())
    except Exception as problem:  # A template is a program.
        raise NoToolsError("fails on tools or their calls") from problem
    if _TRIAL_TOOL["function"]["description"] not in shown:
        raise NoToolsError("ignores tools, so the model would never see them")
    if result["content"] not in history:
        raise NoToolsError("leaves out a tool's result")
    readers: list[Reader] = [json_in_tags, xml_in_tags]
    for reader in readers:
        if _TRIAL in reader(history, [_TRIAL_TOOL]):
            return reader
    if _OPEN not in history and _TRIAL in bare_json(history[history.rfind('{"name"') :], ()):
        return bare_json
    raise NoToolsError("writes tool calls in a format that rlrun does not read")


def _json_call(text: str) -> tuple[Call, str]:
    """Read the call with which a text starts, and return the rest too."""
    text = text.lstrip()
    try:
        found, end = _DECODER.raw_decode(text)
    except (ValueError, RecursionError) as problem:
        return Call("", {}, f"the call is not valid JSON: {problem}"), text
    given: Mapping[str, Any] = found if isinstance(found, dict) else {}
    name, arguments = given.get("name"), given.get("arguments", given.get("parameters", {}))
    if isinstance(arguments, str):  # OpenAI's form.
        arguments = _from_json(arguments)
    if not (isinstance(name, str) and isinstance(arguments, dict)):
        return Call("", {}, "a call is a JSON object with a name, and an object of arguments"), text[end:]
    return Call(name, arguments), text[end:]


def _xml_call(block: str, tools: Sequence[Schema]) -> Call:
    function = _FUNCTION.match(block)
    if not function or _PARAMETER.sub("", function[2]).strip():
        return Call("", {}, "a call is <function=NAME> <parameter=NAME>VALUE</parameter> ... </function>")
    name = function[1].strip()
    own: Schema = next(
        (one["function"]["parameters"]["properties"] for one in tools if one["function"]["name"] == name), {}
    )
    return Call(name, {key: _typed(value, own.get(key, {})) for key, value in _PARAMETER.findall(function[2])})


def _typed(text: str, schema: Schema) -> Any:
    """Give a value of the XML format, which is always text, the type that the tool takes."""
    value = _from_json(_PYTHON_WORDS.get(text.strip(), text))
    is_text = schema.get("type") == "string" and not (value is None and schema.get("nullable"))
    return text if is_text else value


def _from_json(text: str) -> Any:
    with contextlib.suppress(ValueError, RecursionError):
        return _DECODER.decode(text)
    return text
