"""The Run's three token limits as verl's two."""

from __future__ import annotations

from typing import NamedTuple

from rlrun.config.schema import Run


class Lengths(NamedTuple):
    """verl's two limits, in tokens."""

    prompt: int
    response: int
    """All turns together, and the tools' output."""

    @property
    def total(self) -> int:
        return self.prompt + self.response


def lengths(run: Run) -> Lengths | None:
    """Work out verl's two limits, or return None if the Run's do not determine them."""
    rollout, total = run.rollout, run.rollout.max_total_tokens
    prompt, turn = rollout.max_prompt_tokens, rollout.max_response_tokens
    response = turn and turn * rollout.max_turns
    if total and prompt:
        response = min(response or total, total - prompt)
    elif total and response:
        prompt = total - response
    return Lengths(prompt, response) if prompt and response and min(prompt, response) > 0 else None
