"""Choosing between a packaged env's portable form and a framework's native one, which has its own grader."""

from __future__ import annotations

from dataclasses import replace

from rlrun.backends.base import Backend
from rlrun.backends.mapping import EVALUATION_KEYS
from rlrun.config import keys
from rlrun.config.compose import Composed
from rlrun.config.layers import Layer, Rank
from rlrun.config.types import Mark
from rlrun.findings import RlrunError, difference, error, note

PORTABLE_KEYS = keys.marked(Mark.PORTABLE)
"""The keys that mean nothing to a native env."""
_REPLACED = (*keys.DATA, "env.reward", *PORTABLE_KEYS, *EVALUATION_KEYS)
"""A preset's evaluation is for its own held-out set. Frameworks' files of AIME have each problem many times already."""


def choose_env(composed: Composed, backend: Backend) -> Composed:
    """Keep either the preset's data and reward, or its native keys."""
    run, origins = composed.run, composed.settings.origins
    preset = next(filter(_has_native_form, dict.fromkeys(origins.values())), None)
    several = [key for key in keys.DATA if isinstance(run.value(key), list | dict)]
    if several and not run.env.is_portable:
        message = (
            f"{several[0]} has several sources, which rlrun joins only for a reward of its own. Add "
            "env.reward=FILE.py:FUNCTION or env.reward=math; a framework's own env takes its files in native keys."
        )
        raise RlrunError(error("env-not-portable", message, several[0], "env.reward"))
    if preset is None:
        return composed
    from_preset = {key for key, origin in origins.items() if origin is preset}
    prefix = f"native.{run.backend.name}."
    native_keys = {key for key in preset.values if key.startswith(prefix)}
    brings_no_data = "env.train_data" in from_preset or run.env.train_data is None
    has_adapter = backend.layout_for(run) is not None
    if backend.reads_data_files:
        native_can_run = not brings_no_data or not has_adapter
    else:
        native_can_run = bool(native_keys) and (brings_no_data or not has_adapter)

    settings, findings = composed.settings.copy(), list(composed.findings)
    if not run.env.is_portable or ("env.reward" in from_preset and native_can_run and not (several or run.env.agents)):
        dropped = from_preset.intersection(_REPLACED)
        if run.env.reward and has_adapter:
            message = (
                f"env={run.env.name} is {backend.title}'s own here: its prompts and its grader, whose scores differ "
                f"from other backends'. With rlrun's reward it is the same on all of them."
            )
            findings.append(note("own-env", message, "env.reward", fix=[f"env.reward={run.env.reward}"]))
        run = run.with_values({key: keys.DEFAULTS[key] for key in dropped})
    else:
        dropped = from_preset & native_keys
        native = {name: value for name, value in run.native_args.items() if prefix + name not in dropped}
        run = run.model_copy(update={"native": {**run.native, run.backend.name: native}} if dropped else {})
        if "env.reward" in from_preset and _came_from_another_backend(composed):
            message = (
                f"On {backend.title}, env={run.env.name} has rlrun's prompts and env.reward={run.env.reward}. A "
                "framework's own env of that name words and grades them otherwise, so the rewards will not compare."
            )
            findings.append(difference("env-differs", message, "env.reward"))
    for key in dropped:
        settings.remove(key)
    return replace(composed, run=run, settings=settings, findings=findings)


def _has_native_form(layer: Layer) -> bool:
    is_packaged_env = layer.group == "env" and layer.rank == Rank.PACKAGED
    return is_packaged_env and "env.reward" in layer.values and any(key.startswith("native.") for key in layer.values)


def _came_from_another_backend(composed: Composed) -> bool:
    return bool(composed.settings.left_behind or composed.run.native.keys() - {composed.run.backend.name})
