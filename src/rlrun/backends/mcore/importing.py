"""Megatron-Core's flags as a Run's keys: the inverse of `translate`."""

from __future__ import annotations

import os
from typing import Any

from rlrun.backends.importing import ImportState, UnknownValueError, whole
from rlrun.backends.mcore.translate import FAMILIES, SHAPE_RENAMES, TRAINING_RENAMES
from rlrun.findings import note

DEFAULTS: dict[str, Any] = {
    "lr-decay-style": "linear",
    "lr-warmup-iters": 0,
    "min-lr": 0.0,
    "optimizer": "adam",
    "weight-decay": 0.01,
    "adam-beta1": 0.9,
    "adam-beta2": 0.999,
    "adam-eps": 1e-8,
    "clip-grad": 1.0,
    "seed": 1234,
    "micro-batch-size": 1,
    "tensor-model-parallel-size": 1,
    "pipeline-model-parallel-size": 1,
    "context-parallel-size": 1,
    "expert-model-parallel-size": 1,
    "sequence-parallel": False,
}
_SHAPE = "model.architecture"
_RECOMPUTE = {"recompute-granularity": "full", "recompute-method": "uniform", "recompute-num-layers": 1}
_OLD_ROPE = "use-rotary-position-embeddings"


def is_checkout(state: ImportState, folder: str, arguments: str) -> bool:
    """Tell whether the folder of the entry point is the framework's. A copy of the script may be outside its tree."""
    if state.installed and folder.startswith("/"):
        return os.path.join(os.path.normpath(folder), arguments) in state.installed.sources
    return folder.startswith(("/", "\0"))


def training(state: ImportState) -> None:
    state.rename(TRAINING_RENAMES)
    state.derive("optim.grad_clip", lambda: state.positive("clip-grad"))
    state.values["model.recompute"] = all(state.text(name) == value for name, value in _RECOMPUTE.items())
    per_token = "calculate-per-token-loss"
    state.derive("algorithm.loss_aggregation", lambda: "token_mean" if state[per_token] else "sequence_mean")
    spellings = ("override-opt-param-scheduler", "override-opt_param-scheduler")
    state.mark_equivalent("under a constant schedule, it lets a run be continued", *spellings)


def samples_per_step(state: ImportState) -> int:
    return int(state.known("algorithm.prompts_per_step") * state.known("algorithm.group_size"))


def minibatches(state: ImportState) -> int:
    if "global-batch-size" not in state:
        raise UnknownValueError("is the updates a pass, which the script leaves to the number of GPUs")
    return whole(samples_per_step(state), state["global-batch-size"])


def warmup(state: ImportState) -> None:
    def rollouts() -> int:
        if "lr-warmup-fraction" in state:
            if state.known("run.steps") is None:
                raise UnknownValueError(
                    f"is {state['lr-warmup-fraction']} of the run's steps, which depend on the data"
                )
            return round(float(state["lr-warmup-fraction"] * state.known("run.steps")))
        if state["lr-warmup-samples"]:
            return -(-int(state["lr-warmup-samples"]) // samples_per_step(state))
        return state.in_rollouts("lr-warmup-iters")

    state.derive("optim.warmup_steps", rollouts)
    state.mark_equivalent("rlrun writes it as --lr-warmup-iters", "lr-warmup-samples", "lr-warmup-fraction")


def architecture(state: ImportState) -> None:
    """Derive the model's shape. Its family is the largest whose flags are all there; other flags stay native."""
    flags = state.args | ({"position-embedding-type": "rope"} if _OLD_ROPE in state else {})
    fitting = [name for name, own in FAMILIES.items() if all(flags.get(flag) == value for flag, value in own.items())]
    if not (fitting and "hidden-size" in state):
        return
    family = max(fitting, key=lambda name: len(FAMILIES[name]))
    state.values[f"{_SHAPE}.family"] = family
    if "spec" in state and "spec" not in FAMILIES[family]:
        message = (
            f"--spec builds a model of its own. model.architecture.family={family} stands only for its other flags."
        )
        state.findings.append(note("family-is-nearest", message, f"{_SHAPE}.family"))
    if _OLD_ROPE in state:
        state.assume("position-embedding-type", "rope")
        state.mark_equivalent("it is an older spelling of --position-embedding-type rope", _OLD_ROPE)
    unused = {"rope-scaling-factor"} if "use-rope-scaling" not in state else set()
    state.rename({name: f"{_SHAPE}.{field}" for name, field in SHAPE_RENAMES.items() if name not in unused})
    pattern = str(state.text("hybrid-layer-pattern") or "")
    state.derive(f"{_SHAPE}.layers", lambda: state["num-layers"] or len(pattern.replace("|", "")))
    state.derive(f"{_SHAPE}.tied_embeddings", lambda: not state["untie-embeddings-and-output-weights"])
    state.derive(f"{_SHAPE}.ffn_hidden_size", lambda: state["ffn-hidden-size"])
    heads = "num-attention-heads"
    state.derive(f"{_SHAPE}.head_dim", lambda: state["kv-channels"] or whole(state["hidden-size"], state[heads]))
    state.derive(f"{_SHAPE}.kv_heads", lambda: state["num-query-groups" if state["group-query-attention"] else heads])
    if "use-rope-scaling" in state:
        state.derive(f"{_SHAPE}.llama3_rope_factor", lambda: state["rope-scaling-factor"] or 8)
    for name in ("kv-channels", "num-query-groups", "rope-scaling-factor"):
        state.assume(name, state.values.get(f"{_SHAPE}.{SHAPE_RENAMES[name]}"))
    state.assume("group-query-attention", True)  # With as many groups as heads, it changes nothing.
