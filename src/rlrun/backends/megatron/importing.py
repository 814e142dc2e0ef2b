"""Megatron-RL's flags as a Run: the inverse of `flags`."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from rlrun.backends.importing import ImportState, NativeArg, NotSettledError, Reader, whole
from rlrun.backends.mapping import Setting
from rlrun.backends.mcore import importing as mcore
from rlrun.backends.megatron import flags, native
from rlrun.backends.megatron.backend import ENTRYPOINT
from rlrun.backends.native import syntax
from rlrun.config.schema import Run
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
_OPTION_STRINGS = ("MODEL_OPTIONS", "COMMON_OPTIONS", "ENV_DEPENDENT")
"""What the files of examples/rl/model_configs set, in the order of its README's command."""
_CAP = "rl-importance-sampling-truncation-coef"


class MegatronReader(Reader):
    starts_in_checkout = True

    def recognises(self, entrypoint: str, words: Sequence[str]) -> bool:
        is_own = os.path.basename(entrypoint) == ENTRYPOINT and any(word.startswith("--grpo-") for word in words)
        return is_own or any(word.startswith(("--perform-rl-step", f"--{flags.ENV_CONFIG}")) for word in words)

    def version(self, entrypoint: str, words: Sequence[str]) -> str:
        return native.RECORDED

    def parse(self, words: Sequence[str], version: str) -> list[NativeArg]:
        return syntax.flags(words, native.known_flags(None))

    def managed(self, run: Run) -> Iterable[Setting]:
        return flags.run_flags(run, run.run.steps or 1, Path())

    def as_written(self, name: str) -> str:
        return f"--{name}"

    def without_command(self, variables: Mapping[str, str]) -> tuple[str, Sequence[str], Mapping[str, Any]] | None:
        if _OPTION_STRINGS[0] not in variables:
            return None
        nodes = variables.get("NODES_REQUIRED", "")
        hints = {"hardware.nodes": int(nodes)} if nodes.isdecimal() and len(nodes) < 7 and int(nodes) else {}
        return ENTRYPOINT, [name for name in _OPTION_STRINGS if name in variables], hints

    def read(self, reading: ImportState, version: str) -> None:
        reading.defaults = mcore.DEFAULTS | DEFAULTS
        folder, script = os.path.split(reading.entrypoint)
        if script == ENTRYPOINT and folder.startswith(("/", "\0")):
            reading.values["backend.checkout"] = folder
        elif reading.entrypoint != ENTRYPOINT:
            reading.values["backend.entrypoint"] = reading.entrypoint
        is_corrected = "rl-inference-logprobs-is-correction" in reading
        reading.rename({name: key for name, key in flags.RENAMES.items() if name != _CAP or is_corrected})
        if is_corrected and _CAP not in reading:
            reading.unmapped.add("rl-inference-logprobs-is-correction")
        reading.rename({"pretrained-checkpoint": "model.megatron_checkpoint", "tokenizer-model": "model.tokenizer"})
        reading.rename(
            {"micro-batch-size": "optim.micro_batch_size", "grpo-entropy-term-weight": "algorithm.entropy_bonus"}
        )
        reading.derive("algorithm.minibatches", partial(_minibatches, reading))
        reading.implied("perform-rl-step", "global-batch-size")
        mcore.training(reading)
        mcore.architecture(reading)
        reading.rename(
            {"padded-vocab-size": "model.architecture.vocab_size"}
            if "model.architecture.family" in reading.values
            else {}
        )
        _generation(reading)
        _intervals(reading)


def _minibatches(given: ImportState) -> int:
    if "global-batch-size" not in given:
        raise NotSettledError("is the updates a pass, which the script leaves to the number of GPUs")
    return whole(mcore.samples_per_step(given), given["global-batch-size"])


def _generation(given: ImportState) -> None:
    for name, key in flags.RIVALS.items():
        if key == "rollout.temperature" and name in given and "rl-default-temperature" not in given:
            given.rename({name: key})
            given.mark_changed("rlrun writes it as --rl-default-temperature", name, "rl-default-temperature")
            message = (
                f"--{name} is not a flag that Megatron-RL reads: it samples at --rl-default-temperature, which is 1 "
                f"unless given. The experiment has the script's value. To sample at 1, add {key}=1."
            )
            given.findings.append(warning("not-a-flag", message, key))
    given.derive("rollout.top_p", lambda: given["rl-default-top-p"] or 1.0)
    given.mark_equivalent("0 and 1 both turn it off", "rl-default-top-p")
    given.rename({"seq-length": "rollout.max_total_tokens"})
    given.mark_changed(
        "a Run has one limit, which is --seq-length", "inference-max-seq-length", "max-position-embeddings"
    )
    if given.text("seq-length") not in (None, given.text("inference-max-seq-length")):
        generated, trained = given.text("inference-max-seq-length"), given.text("seq-length")
        message = (
            f"The script generates up to {generated} tokens (--inference-max-seq-length), but trains on {trained} "
            f"(--seq-length), and Megatron fails on a rollout between the two. The experiment has {trained} for both. "
            f"For the other, add rollout.max_total_tokens={generated}."
        )
        given.findings.append(warning("two-sequence-lengths", message, "rollout.max_total_tokens"))
    given.rename(
        {"rl-partial-rollouts": "rollout.partial", "rl-inference-tensor-model-parallel-size": "rollout.engine_gpus"}
    )


def _intervals(given: ImportState) -> None:
    if "train-samples" in given:
        given.derive(
            "run.steps",
            lambda: given["train-samples"] // (mcore.samples_per_step(given) * given.known("algorithm.passes")),
        )
        given.mark_equivalent("rlrun writes it as --train-iters", "train-samples", "train-iters")
    counted = {
        "train-iters": "run.steps",
        "save-interval": "run.save_every",
        "exit-interval": "run.exit_every",
        "eval-interval": "run.eval_every",
        "save-retain-interval": "run.keep_every",
    }
    for name, key in counted.items():
        if name in given and not (key == "run.eval_every" and given.text("eval-iters") == 0):
            given.derive(key, partial(mcore.in_rollouts, given, name))
    given.values["run.keep_checkpoints"] = 1 if "save-retain-interval" in given else None
    given.mark_equivalent("an RL evaluation goes by --rl-prompts-per-eval", "eval-iters")
    mcore.warmup(given)


READER = MegatronReader()
