"""Choosing whether a packaged model's preset turns its thinking off."""

from __future__ import annotations

from dataclasses import replace

from rlrun.backends.base import Backend
from rlrun.config.compose import Composed
from rlrun.config.installed import Installed
from rlrun.config.layers import Rank
from rlrun.config.schema import Run

THINKING, SWITCH = "rollout.thinking", "enable_thinking"
_ROOM_TO_THINK = 8192
"""A response limit up to this cuts most thoughts off: Qwen3's makers ask for four times as much."""
_MODEL = ("model.path", "model.tokenizer")


def choose_thinking(composed: Composed, backend: Backend, installed: Installed | None) -> Composed:
    """Keep a packaged model's `rollout.thinking: false` only under a short limit, and where nothing else decides."""
    run, origins = composed.run, composed.settings.origins
    if not is_the_presets(composed):
        return composed
    is_its_model = all(origins.get(key) in (None, origins[THINKING]) or key in composed.before_site for key in _MODEL)
    # A script's env, or another grader than the preset's, may look for thoughts.
    of_the_env = (key for layer in composed.settings.files if layer.group == "env" for key in layer.values)
    has_own_grader = any(
        key.startswith("native.") and key in origins and origins[key].rank > Rank.PACKAGED for key in of_the_env
    )
    is_scripted = not run.env.is_portable and (has_own_grader or run.env.name == "native" or _has_experiment(composed))
    is_taken = SWITCH in run.rollout.chat_template_kwargs or backend.leaves_template_to_native_keys(run)
    is_supported = backend.support_of(run.with_installed(installed))[THINKING].level == "exact"
    if is_short(run) and is_its_model and is_supported and not (is_scripted or is_taken):
        return composed
    settings = composed.settings.copy()
    settings.remove(THINKING)
    return replace(composed, run=run.with_values({THINKING: None}), settings=settings)


def is_the_presets(composed: Composed) -> bool:
    origin = composed.settings.origins.get(THINKING)
    return origin is not None and (origin.rank, origin.group) == (Rank.PACKAGED, "model")


def is_short(run: Run) -> bool:
    return 0 < (run.rollout.max_response_tokens or run.rollout.max_total_tokens or 0) <= _ROOM_TO_THINK


def _has_experiment(composed: Composed) -> bool:
    return any(layer.group == "experiment" for layer in composed.settings.files)
