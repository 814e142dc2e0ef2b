"""An episode's messages as tokens. Only what the env adds is ever encoded: the model's own tokens stay as they are."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from . import tool_calls
from .tool_calls import Call, Message, Render, Schema

_MARK = "RLRUN0MARK"
_CUT = "\ufdd0"
"""A code point that Unicode leaves to programs. The texts on its two sides are encoded apart."""
QUESTION: Message = {"role": "user", "content": "?"}
_TAG = re.compile(r"<.+>|\[.+\]")


@dataclass(frozen=True)
class Tokenizer:
    """What an episode needs of a tokenizer."""

    render: Render
    encode: Callable[[str], list[int]]
    decode: Callable[[Sequence[int], bool], str]
    """The flag says whether to leave special tokens out."""
    special: Mapping[str, int] = field(default_factory=dict)
    added: Collection[str] = ()
    """The texts that are one token wherever they stand. Qwen's `<tool_response>` is one, and is not special."""
    eos: int | None = None
    start: Sequence[int] = ()
    """What precedes a prompt, where there is no chat template to add it."""

    @classmethod
    def of(cls, tokenizer: Any, variables: Mapping[str, Any]) -> Tokenizer:
        """Wrap a tokenizer of transformers. `variables` go to its chat template."""
        added = tokenizer.added_tokens_decoder
        return cls(
            render=lambda messages, tools: render_with(tokenizer, messages, {**variables, "tools": tools or None}),
            encode=lambda text: list(tokenizer(text, add_special_tokens=False).input_ids),
            decode=lambda tokens, skips: str(tokenizer.decode(tokens, skip_special_tokens=skips)),
            special={token.content: number for number, token in added.items() if token.special},
            added=[token.content for token in added.values()],
            eos=tokenizer.eos_token_id,
            start=() if tokenizer.chat_template else tokenizer("").input_ids,
        )


def render_with(tokenizer: Any, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
    template = partial(tokenizer.apply_chat_template, add_generation_prompt=True, tokenize=False, **variables)
    return rendered(template if tokenizer.chat_template else None, messages)


def rendered(
    template: Callable[[Sequence[Mapping[str, Any]]], Any] | None, messages: Sequence[Mapping[str, Any]]
) -> str:
    """Return the text that the model continues. Without a template, the turns are plain lines."""
    if template is None:
        return "".join(f"{message['content']}\n" for message in messages)
    try:
        return str(template(messages))
    except Exception:  # A template is a program.
        if len(messages) < 2 or messages[0]["role"] != "system":
            raise
    # Some templates, such as Gemma's, refuse a system turn.
    system, user, *rest = messages
    return rendered(template, [{**user, "content": f"{system['content']}\n\n{user['content']}"}, *rest])


def ends_in_thought(prompt: str) -> bool:
    """Tell whether a thought is open after `QUESTION`. A default system turn before it may mention the tag."""
    ending = prompt.rpartition(QUESTION["content"])[2]
    return ending.rfind("<think>") > ending.rfind("</think>")


class Chat:
    """Writes prompts and observations in a model's chat format, and reads its replies."""

    def __init__(self, tokenizer: Tokenizer, reader: tool_calls.Reader | None = None) -> None:
        """Without a `reader`, calls are read in the template's own format."""
        self._tokenizer, self._reader, self._special = tokenizer, reader, set(tokenizer.special.values())
        controls = {*tokenizer.special, *filter(_TAG.fullmatch, tokenizer.added)}
        self._control = re.compile(f"(?={'|'.join(map(re.escape, sorted(controls))) or '(?!)'})(.)", re.DOTALL)
        after = self._after_reply([QUESTION])
        self._end = min((text for text in tokenizer.special if text in after), key=after.index, default="")
        """The token with which the template ends the model's turn."""
        self.ends = {tokenizer.eos, tokenizer.special.get(self._end)}
        self._starts_in_thought = ends_in_thought(after)

    def prompt(self, messages: Sequence[Message], addition: str = "", tools: Sequence[Schema] = ()) -> list[int]:
        text = self._tokenizer.render(with_addition(messages, self._harmless(addition)), tools)
        # An engine needs a token to start from.
        return [*self._tokenizer.start, *self._encode(text)] or [self._tokenizer.eos or 0]

    def between(self, turn: Sequence[int], observations: Sequence[Message]) -> list[int]:
        """Return the tokens from the end of the model's turn to the start of its next one."""
        text = self._after_reply([one | {"content": self._harmless(one["content"])} for one in observations])
        if not self._end or self._end not in text:
            return self._encode(text)
        tokens = self._encode(text[text.index(self._end) :])
        return tokens[1:] if turn[-1] in self._special else tokens  # A stop text leaves the turn open.

    def text(self, turn: Sequence[int]) -> str:
        return self._tokenizer.decode(turn, True)

    def spoken(self, text: str) -> str:
        """Return a reply without its thinking. A thought that is never closed leaves nothing."""
        if "</think>" in text:
            return text.rpartition("</think>")[2].lstrip()
        return "" if self._starts_in_thought or text.lstrip().startswith("<think>") else text

    def calls(self, turn: Sequence[int], tools: Sequence[Schema]) -> list[Call]:
        written = turn[:-1] if turn[-1] in self.ends else turn
        self._reader = self._reader or tool_calls.reader_for(self._tokenizer.render)
        return self._reader(self.spoken(self._tokenizer.decode(written, False)), tools)

    def _after_reply(self, messages: Sequence[Message]) -> str:
        """Render messages after a made-up history. Alone, most templates would give them a system turn or a BOS."""
        history = [QUESTION, {"role": "assistant", "content": _MARK}]
        return self._tokenizer.render([*history, *messages], ()).partition(_MARK)[2]

    def _harmless(self, text: str) -> str:
        """Have the control tokens in an env's text encoded as plain characters, so that it cannot forge a turn."""
        return self._control.sub(rf"\1{_CUT}", text.replace(_CUT, ""))

    def _encode(self, text: str) -> list[int]:
        return [token for part in text.split(_CUT) for token in self._tokenizer.encode(part)]


def with_addition(messages: Sequence[Message], addition: str) -> list[Message]:
    """Add the text of an env's `reset` to the prompt's last turn, as a paragraph unless it brings its own spacing."""
    *earlier, last = messages
    gap = "\n\n" if last["content"][-1:].strip() and addition[:1].strip() else ""
    return [*earlier, last | {"content": last["content"] + gap + addition}]
