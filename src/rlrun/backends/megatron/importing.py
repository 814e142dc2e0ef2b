"""Megatron-RL's flags as a Run: the inverse of `translate`."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from rlrun.backends.importing import ImportState, Reader
from rlrun.backends.mcore import importing as mcore_importing
from rlrun.backends.mcore.translate import SHAPE_RENAMES
from rlrun.backends.megatron import translate
from rlrun.backends.megatron.backend import BACKEND
from rlrun.backends.megatron.versions import ENV_CONFIG, VERSIONS
from rlrun.backends.native.version import choose
from rlrun.findings import warning

DEFAULTS: dict[str, Any] = {
    "grpo-group-size": 2,
    "grpo-prompts-per-step": 32,
    "grpo-iterations": 2,
    "grpo-clamp-eps-lower": 0.01,
    "grpo-clamp-eps-upper": 0.01,
    "grpo-kl-beta": 0.001,
    "grpo-entropy-term-weight": 0.0,
    "rl-default-temperature": 1.0,
    "rl-default-top-p": 0,
    "inference-max-seq-length": 2560,
}
_ENTRYPOINT = VERSIONS[0].entrypoint
_OPTION_STRINGS = ("MODEL_OPTIONS", "COMMON_OPTIONS", "ENV_DEPENDENT")
"""What the files of examples/rl/model_configs set, in the order of its README's command."""
_CAP = "rl-importance-sampling-truncation-coef"


class MegatronReader(Reader):
    """Reads a call of `train_rl.py`, or one of Megatron's files of model options."""

    backend = BACKEND
    starts_in_checkout = True

    def recognises(self, entrypoint: str, words: Sequence[str]) -> bool:
        is_own = os.path.basename(entrypoint) == _ENTRYPOINT and any(word.startswith("--grpo-") for word in words)
        return is_own or any(word.startswith(("--perform-rl-step", f"--{ENV_CONFIG}")) for word in words)

    def version(self, entrypoint: str, words: Sequence[str]) -> str:
        return VERSIONS[0].name

    def without_command(self, variables: Mapping[str, str]) -> tuple[str, Sequence[str], Mapping[str, Any]] | None:
        if _OPTION_STRINGS[0] not in variables:
            return None
        nodes = variables.get("NODES_REQUIRED", "")
        hints = {"hardware.nodes": int(nodes)} if nodes.isdecimal() and len(nodes) < 7 and int(nodes) else {}
        return _ENTRYPOINT, [name for name in _OPTION_STRINGS if name in variables], hints

    def read(self, state: ImportState, version: str) -> None:
        chosen = choose(VERSIONS, version, state.installed)
        # A dense model has no use for the defaults of experts, and a size that is left out keeps the tree's own.
        own = {name: value for name, value in chosen.defaults.items() if name not in SHAPE_RENAMES}
        state.begin(chosen, mcore_importing.DEFAULTS | DEFAULTS | own)
        folder, script = os.path.split(state.entrypoint)
        if script == _ENTRYPOINT and mcore_importing.is_checkout(state, folder, "megatron/training/arguments.py"):
            state.values["backend.checkout"] = folder
        elif state.entrypoint != _ENTRYPOINT:
            state.values["backend.entrypoint"] = state.entrypoint
        is_corrected = "rl-inference-logprobs-is-correction" in state
        state.rename({name: key for name, key in translate.RENAMES.items() if name != _CAP or is_corrected})
        if is_corrected and _CAP not in state:
            state.unmapped.add("rl-inference-logprobs-is-correction")
        state.rename({"pretrained-checkpoint": "model.megatron_checkpoint", "tokenizer-model": "model.tokenizer"})
        state.rename(
            {"micro-batch-size": "optim.micro_batch_size", "grpo-entropy-term-weight": "algorithm.entropy_bonus"}
        )
        state.derive("algorithm.minibatches", partial(mcore_importing.minibatches, state))
        state.implied("perform-rl-step", "global-batch-size")
        mcore_importing.training(state)
        mcore_importing.architecture(state)
        if "model.architecture.family" in state.values:
            state.rename({"padded-vocab-size": "model.architecture.vocab_size"})
        _generation(state)
        _intervals(state)


def _generation(state: ImportState) -> None:
    for name, key in translate.CONFLICTING.items():
        if key == "rollout.temperature" and name in state and "rl-default-temperature" not in state:
            state.rename({name: key})
            state.mark_changed("rlrun writes it as --rl-default-temperature", name, "rl-default-temperature")
            message = (
                f"--{name} is not a flag that Megatron-RL reads: it samples at --rl-default-temperature, which is 1 "
                "unless given. The experiment has the script's value."
            )
            state.findings.append(warning("not-a-flag", message, key, fix=[f"{key}=1"], otherwise="leave it as it is"))
    state.derive("rollout.top_p", lambda: state["rl-default-top-p"] or 1.0)
    state.mark_equivalent("0 and 1 both turn it off", "rl-default-top-p")
    state.rename({"seq-length": "rollout.max_total_tokens"})
    reason = "a Run has one limit, which is --seq-length"
    state.mark_changed(reason, "inference-max-seq-length", "max-position-embeddings")
    if state.text("seq-length") not in (None, state.text("inference-max-seq-length")):
        generated, trained = state.text("inference-max-seq-length"), state.text("seq-length")
        message = (
            f"The script generates up to {generated} tokens (--inference-max-seq-length), but trains on {trained} "
            f"(--seq-length), and Megatron fails on a rollout between the two. The experiment has {trained} for both."
        )
        key, fix = "rollout.max_total_tokens", [f"rollout.max_total_tokens={generated}"]
        state.findings.append(warning("two-sequence-lengths", message, key, fix=fix, otherwise="leave it as it is"))
    state.rename(
        {"rl-partial-rollouts": "rollout.partial", "rl-inference-tensor-model-parallel-size": "rollout.engine_gpus"}
    )


def _intervals(state: ImportState) -> None:
    if "train-samples" in state:
        state.derive(
            "run.steps",
            lambda: (
                state["train-samples"] // (mcore_importing.samples_per_step(state) * state.known("algorithm.passes"))
            ),
        )
        state.mark_equivalent("rlrun writes it as --train-iters", "train-samples", "train-iters")
    counted = {
        "train-iters": "run.steps",
        "save-interval": "run.save_every",
        "exit-interval": "run.exit_every",
        "eval-interval": "run.eval_every",
        "save-retain-interval": "run.keep_every",
    }
    for name, key in counted.items():
        if name in state and not (key == "run.eval_every" and state.text("eval-iters") == 0):
            state.derive(key, partial(state.in_rollouts, name))
    state.values["run.keep_checkpoints"] = 1 if "save-retain-interval" in state else None
    state.mark_equivalent("an RL evaluation goes by --rl-prompts-per-eval", "eval-iters")
    mcore_importing.warmup(state)


READER = MegatronReader()
