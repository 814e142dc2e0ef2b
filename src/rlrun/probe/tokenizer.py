"""A model's chat template and vocabulary, read without transformers, which would import torch."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import Any

from rlrun.probe import hub
from rlrun.runtime.chat import QUESTION, ends_in_thought, rendered

Chat = Sequence[Mapping[str, Any]]

_CONFIG, _TEMPLATE, _VOCABULARY = "tokenizer_config.json", "chat_template.jinja", "tokenizer.json"
_SPECIAL_TOKENS = ("bos_token", "eos_token", "unk_token", "pad_token")


class UnreadableError(Exception):
    """The tokenizer's files are broken, or need more than a plan has. The check is then left to the trainer."""


class Tokenizer:
    """A chat template and a vocabulary, each loaded on first use: a vocabulary takes as long as a whole plan."""

    def __init__(self, folder: Path | None, template_kwargs: Mapping[str, Any] | None = None) -> None:
        """Use the files in `folder`. Without one, each word is a token, as with `model.from_scratch`."""
        self._folder, self.template_kwargs = folder, dict(template_kwargs or {})

    @property
    def files(self) -> list[Path]:
        names = (_CONFIG, _TEMPLATE, _VOCABULARY) if self._folder else ()
        return [file for name in names if (file := Path(self._folder or "", name)).exists()]

    @cached_property
    def variables(self) -> frozenset[str] | None:
        """The names that the chat template reads, or None if there is no template."""
        from jinja2 import meta

        try:
            return frozenset(meta.find_undeclared_variables(_parse(self._source))) if self._source else None
        except Exception as problem:  # Any of the files may be broken.
            raise UnreadableError from problem

    def changes_with(self, name: str, value: Any) -> bool:
        """Tell whether a value of one of the template's variables gives another prompt than its default does."""
        if name not in (self.variables or ()) or self._template is None:
            return False
        try:
            return self._template([QUESTION]) != self._template([QUESTION], **{name: value})
        except Exception as problem:  # A template is a program.
            raise UnreadableError from problem

    def render(self, chat: Chat, tools: Sequence[Mapping[str, Any]] = ()) -> str:
        try:
            return rendered(self._template and partial(self._template, tools=tools or None), chat)
        except Exception as problem:  # Any of the files may be broken.
            raise UnreadableError from problem

    def lengths(self, chats: Sequence[Chat]) -> list[int]:
        """Count the tokens in each prompt."""
        return self.lengths_of([self.render(chat) for chat in chats])

    def lengths_of(self, texts: Sequence[str]) -> list[int]:
        try:
            encodings = self._vocabulary.encode_batch_fast(texts, add_special_tokens=self._template is None)
        except Exception as problem:  # The library raises no narrower kind.
            raise UnreadableError from problem
        return [len(encoding) for encoding in encodings]

    @cached_property
    def opens_thought(self) -> bool:
        try:
            prompt = self.render([QUESTION])
        except UnreadableError:
            return False
        return ends_in_thought(prompt) and self._shows("</think>")

    def _shows(self, text: str) -> bool:
        """Tell whether a reward would see `text` in a response. It sees no special token."""
        try:
            return text in self._vocabulary.decode(self._vocabulary.encode(text).ids).replace(" ", "")
        except Exception:  # The library raises no narrower kind.
            return False

    @cached_property
    def _source(self) -> str | None:
        if self._folder is None:
            return None
        source = _read_json(self._folder / _CONFIG).get("chat_template")
        if (self._folder / _TEMPLATE).exists():
            source = (self._folder / _TEMPLATE).read_text(encoding="utf-8")
        if isinstance(source, list):
            source = {one["name"]: one["template"] for one in source}["default"]
        return source or None

    @cached_property
    def _template(self) -> Callable[..., str] | None:
        if not (self._folder and self._source):
            return None
        given = _read_json(self._folder / "special_tokens_map.json") | _read_json(self._folder / _CONFIG)
        tokens = {name: given[name] for name in _SPECIAL_TOKENS if given.get(name)}
        variables = {name: token["content"] if isinstance(token, dict) else token for name, token in tokens.items()}
        variables |= {"tools": None, "documents": None, "add_generation_prompt": True, **self.template_kwargs}
        parsed = _parse(self._source)
        template = parsed.environment.from_string(parsed)
        return lambda chat, **others: template.render(messages=chat, **variables | others)

    @cached_property
    def _vocabulary(self) -> Any:
        import tokenizers

        if self._folder is None:
            words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0}, unk_token="?"))
            words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
            return words
        vocabulary = tokenizers.Tokenizer.from_file(str(self._folder / _VOCABULARY))
        vocabulary.no_truncation()
        vocabulary.no_padding()
        return vocabulary


WORDS = Tokenizer(None)


def find(source: str | None, cache: hub.Cache, template_kwargs: Mapping[str, Any] | None = None) -> Tokenizer | None:
    """Return the tokenizer of a folder or a cached hub name. It is the same object while its files are unchanged."""
    if not source:
        return None
    folder = Path(source) if os.path.isabs(source) else cache.model(source)
    if folder is None:
        return None
    changed = tuple(_changed_at(folder / name) for name in (_CONFIG, _TEMPLATE, _VOCABULARY))
    return _open(folder, changed, json.dumps(template_kwargs or {})) if any(changed) else None


def opens_thought(source: str | None, cache: hub.Cache, template_kwargs: Mapping[str, Any] | None = None) -> bool:
    """Tell whether the generation prompt ends inside an open `<think>`. False if the tokenizer is not here."""
    tokenizer = find(source, cache, template_kwargs)
    return tokenizer is not None and tokenizer.opens_thought


@lru_cache(maxsize=32)
def _open(folder: Path, changed: tuple[int | None, ...], template_kwargs: str) -> Tokenizer:
    return Tokenizer(folder, json.loads(template_kwargs))


def _changed_at(file: Path) -> int | None:
    try:
        return file.stat().st_ctime_ns
    except OSError:
        return None


def _read_json(file: Path) -> dict[str, Any]:
    return dict(json.loads(file.read_bytes())) if file.exists() else {}


def _parse(source: str) -> Any:
    """Parse a chat template in the environment that transformers gives it: utils/chat_template_utils.py."""
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    def raise_exception(message: str) -> None:
        raise ValueError(message)

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False, **options})
    environment.globals.update(raise_exception=raise_exception, strftime_now=datetime.now().strftime)
    # `{% generation %}` only marks the assistant's tokens.
    source = re.sub(r"(\{%[-+]?\s*)generation\b", r"\1if true", source)
    return environment.parse(re.sub(r"(\{%[-+]?\s*)endgeneration\b", r"\1endif", source))
