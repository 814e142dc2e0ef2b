"""A packaged env may have a twin in a framework, with that framework's grader. This chooses between the two."""

from __future__ import annotations

from dataclasses import replace

from rlrun.backends.base import Backend
from rlrun.config import keys
from rlrun.config.compose import Composed
from rlrun.config.layers import Layer, Rank
from rlrun.config.types import Mark
from rlrun.findings import difference, note

PORTABLE_KEYS = keys.marked(Mark.PORTABLE)
"""Those that mean nothing to a framework's own env."""
_REPLACED = ("env.train_data", "env.eval_data", "env.reward", *PORTABLE_KEYS)


def choose_env(composed: Composed, backend: Backend) -> Composed:
    """Keep either the preset's data and reward, or its native keys."""
    run, origins = composed.run, composed.settings.origins
    preset = next(filter(_has_twins, origins.values()), None)
    if preset is None:
        return composed
    from_preset = {key for key, origin in origins.items() if origin is preset}
    prefix = f"native.{run.backend.name}."
    twin = {key for key in preset.values if key.startswith(prefix)}
    brings_no_data = "env.train_data" in from_preset or run.env.train_data is None
    has_adapter = backend.layout_for(run) is not None
    if backend.reads_data_files:
        twin_can_run = not brings_no_data or not has_adapter
    else:
        twin_can_run = bool(twin) and (brings_no_data or not has_adapter)

    settings, findings = composed.settings.copy(), list(composed.findings)
    if run.env.reward is None or ("env.reward" in from_preset and twin_can_run):
        dropped = from_preset.intersection(_REPLACED)
        env = run.env.model_copy(update={key.removeprefix("env."): keys.DEFAULTS[key] for key in dropped})
        if run.env.reward and has_adapter:
            message = (
                f"env={run.env.name} is {backend.title}'s own here: its prompts and its grader, whose scores differ "
                f"from other backends'. env.reward={run.env.reward} makes it the same on all of them."
            )
            findings.append(note("own-env", message, "env.reward"))
        run = run.model_copy(update={"env": env})
    else:
        dropped = from_preset & twin
        native = {name: value for name, value in run.native_args.items() if prefix + name not in dropped}
        run = run.model_copy(update={"native": {**run.native, run.backend.name: native}} if dropped else {})
        if "env.reward" in from_preset and _was_moved(composed):
            message = (
                f"On {backend.title}, env={run.env.name} has rlrun's prompts and env.reward={run.env.reward}. A "
                "framework's own env of that name words and grades them otherwise, so the rewards will not compare."
            )
            findings.append(difference("env-differs", message, "env.reward"))
    for key in dropped:
        settings.remove(key)
    return replace(composed, run=run, settings=settings, findings=findings)


def _has_twins(layer: Layer) -> bool:
    is_packaged_env = layer.group == "env" and layer.rank == Rank.PACKAGED
    return is_packaged_env and "env.reward" in layer.values and any(key.startswith("native.") for key in layer.values)


def _was_moved(composed: Composed) -> bool:
    return bool(composed.settings.left_behind or composed.run.native.keys() - {composed.run.backend.name})
