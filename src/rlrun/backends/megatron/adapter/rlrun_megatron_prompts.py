"""Tokenises prompts as the engine's server does."""

from __future__ import annotations

from typing import Any

from rlrun_megatron_engine import request_fields
from rlrun_megatron_hooks import LOOP, Hook, around


@around(f"{LOOP}:MegatronLocal.launch")
def _begin_as_the_template_does(launch: Hook, *args: Any, **kwargs: Any) -> Any:
    """Add no BOS token if the chat template has none. Megatron would, and so change the prompt that the model sees."""
    from megatron.training import get_args, get_tokenizer

    tokens = _templated([{"role": "user", "content": "?"}])
    if tokens and tokens[0] != get_tokenizer().bos:
        get_args().rl_skip_bos_token = True
    return launch(*args, **kwargs)


def length(messages: list[dict[str, str]]) -> int:
    from megatron.training import get_args, get_tokenizer

    tokenizer = get_tokenizer()
    tokens = _templated(messages) or tokenizer.tokenize("\n".join(message["content"] for message in messages))
    adds_bos = tokenizer.bos is not None and not get_args().rl_skip_bos_token
    return len(tokens) + adds_bos - (tokens[:1] == [tokenizer.bos])


def _templated(messages: list[dict[str, str]]) -> list[int] | None:
    from megatron.training import get_tokenizer

    own: Any = getattr(get_tokenizer()._tokenizer, "tokenizer", None)
    if getattr(own, "chat_template", None) is None:
        return None
    variables = request_fields().get("chat_template_kwargs", {})
    return list(own.apply_chat_template(messages, add_generation_prompt=True, return_dict=False, **variables))
