"""slime's flags as a Run: the inverse of `flags`."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from rlrun.backends.importing import ImportState, NativeArg, NotSettledError, Reader, whole
from rlrun.backends.mapping import Setting
from rlrun.backends.mcore import importing as mcore
from rlrun.backends.native import syntax
from rlrun.backends.slime import dialects, flags, native
from rlrun.config.schema import Run
from rlrun.findings import warning

DEFAULTS: dict[str, Any] = {
    "actor-num-nodes": 1,
    "actor-num-gpus-per-node": 8,
    "num-gpus-per-node": 8,
    "rollout-num-gpus-per-engine": 1,
    "n-samples-per-prompt": 1,
    "n-samples-per-eval-prompt": 1,
    "advantage-estimator": "grpo",
    "eps-clip": 0.2,
    "kl-coef": 0.0,
    "kl-loss-coef": 0.0,
    "kl-loss-type": "k1",
    "entropy-coef": 0.0,
    "tis-clip": 2.0,
    "tis-clip-low": 0.0,
    "lr": 1e-6,
    "rollout-temperature": 1.0,
    "rollout-top-p": 1.0,
    "rollout-top-k": -1,
    "rollout-seed": 42,
    "rollout-shuffle": False,
}
_SWITCHED = {"kl-loss-coef": "use-kl-loss", "tis-clip": "use-tis", "max-tokens-per-gpu": "use-dynamic-batch-size"}
"""Flags that slime reads only with a switch."""
_DERIVED = ("num-gpus-per-node", "num-epoch")


class SlimeReader(Reader):
    starts_in_checkout = True
    shape_list = "MODEL_ARGS"

    def recognises(self, entrypoint: str, words: Sequence[str]) -> bool:
        return not {"--rollout-batch-size", "--n-samples-per-prompt"}.isdisjoint(word.split("=")[0] for word in words)

    def version(self, entrypoint: str, words: Sequence[str]) -> str:
        is_newer = any(word.split("=")[0].removeprefix("--") in native.NEWER_FLAGS for word in words)
        return dialects.UNVERIFIED if is_newer else dialects.RECORDED

    def parse(self, words: Sequence[str], version: str) -> list[NativeArg]:
        return syntax.flags(words, native.recorded_flags())

    def managed(self, run: Run) -> Iterable[Setting]:
        return flags.run_flags(run, Path())

    def as_written(self, name: str) -> str:
        return f"--{name}"

    def read(self, reading: ImportState, version: str) -> None:
        reading.defaults = mcore.DEFAULTS | DEFAULTS
        reading.defaults["eps-clip-high"] = reading.text("eps-clip")
        folder, script = os.path.split(reading.entrypoint)
        is_own = script in (flags.ENTRY_POINT, flags.STEP_AHEAD_ENTRY_POINT) and folder.startswith(("/", "\0"))
        if is_own:
            reading.values["backend.checkout"] = folder
        if (entrypoint := script if is_own else reading.entrypoint) != flags.ENTRY_POINT:
            reading.values["backend.entrypoint"] = entrypoint
        idle = [name for name, switch in _SWITCHED.items() if switch not in reading]
        reading.rename({name: key for name, key in flags.RENAMES.items() if name not in (*idle, *_DERIVED)})
        for name in idle:
            reading.mark_equivalent(f"slime does not read it without --{_SWITCHED[name]}", name)
            if reading.given.get(name):
                fix = f"If it is meant, add {flags.RENAMES[name]}={reading.text(name)}."
                message = f"--{name} does nothing without --{_SWITCHED[name]}. {fix}"
                reading.findings.append(warning("ignored-key", message, flags.RENAMES[name]))
        mcore.training(reading)
        mcore.architecture(reading)
        _loss(reading)
        _batches(reading)
        _generation(reading)
        _placement(reading)
        _evaluation(reading)
        _checkpoints(reading)


def _loss(given: ImportState) -> None:
    given.derive("algorithm.policy_loss", lambda: given.key_for(flags.ADVANTAGE_ESTIMATORS, "advantage-estimator"))
    given.derive("algorithm.normalize_by_std", lambda: not given["disable-grpo-std-normalization"])
    if given.known_is("algorithm.kl_beta", 0):
        given.mark_equivalent(
            "with a coefficient of 0, the reference model is not loaded and its KL not logged", "use-kl-loss"
        )
    elif given.text("kl-loss-type") == "k3":
        given.values["algorithm.kl_estimator"] = "k3"
        given.mark_changed("low_var_kl is k3 with a cap at 10", "kl-loss-type")
    else:
        given.derive("algorithm.kl_estimator", lambda: given.key_for(flags.KL_TYPES, "kl-loss-type"))


def _batches(given: ImportState) -> None:
    def minibatches() -> Any:
        if "num-steps-per-rollout" in given:
            return given["num-steps-per-rollout"]
        if "global-batch-size" not in given:
            raise NotSettledError("is the updates a rollout, which the script leaves to the number of GPUs")
        return whole(mcore.samples_per_step(given), given["global-batch-size"])

    given.derive("algorithm.minibatches", minibatches)
    given.implied("num-steps-per-rollout", "global-batch-size")
    if "use-dynamic-batch-size" in given:
        given.mark_equivalent("slime does not read it with --use-dynamic-batch-size", "micro-batch-size")
    else:
        given.rename({"micro-batch-size": "optim.micro_batch_size"})
    if "num-rollout" not in given:
        given.rename({"num-epoch": "run.epochs"})
    mcore.warmup(given)


def _generation(given: ImportState) -> None:
    given.rename({"rollout-max-response-len": "rollout.max_response_tokens"})
    given.rename({"rollout-max-context-len": "rollout.max_total_tokens"})
    given.values["algorithm.dynamic_sampling"] = (
        given.text("dynamic-sampling-filter-path") == flags.UNEQUAL_REWARDS_FILTER
    )
    given.values["rollout.asynchronous"] = given.text(flags.ROLLOUT_FUNCTION) == flags.ASYNCHRONOUS_ROLLOUT


def _placement(given: ImportState) -> None:
    given.place(
        lambda: given["actor-num-nodes"],
        lambda: given["actor-num-gpus-per-node"],
        lambda: 0 if given["colocate"] else int(given["rollout-num-gpus"]),
        width if isinstance(width := given.given.get("num-gpus-per-node"), int) else 0,
    )
    given.mark_equivalent("rlrun gives slime a Ray with just the GPUs that it uses", "num-gpus-per-node")
    given.implied("rollout-num-gpus")
    if "colocate" in given and "\0" in str(given.text("rollout-num-gpus")):
        given.mark_changed("with --colocate, all of the GPUs generate", "rollout-num-gpus")


def _evaluation(given: ImportState) -> None:
    given.derive("run.eval_every", lambda: given["eval-interval"])
    if "eval-interval" not in given:
        given.mark_equivalent("slime does not evaluate without --eval-interval", *flags.EVALUATION_RENAMES)
        return
    given.defaults |= {f"eval-{name}": given.text(f"rollout-{name}") for name in ("temperature", "top-p")}
    given.rename(flags.EVALUATION_RENAMES)
    sets = given.text("eval-prompt-data")
    if isinstance(sets, str) or (isinstance(sets, list) and len(sets) == 2):
        given.derive("env.eval_data", lambda: sets if isinstance(given.text("eval-prompt-data"), str) else sets[1])
        given.mark_equivalent("rlrun names the one evaluation set held_out", "eval-prompt-data")


def _checkpoints(given: ImportState) -> None:
    given.derive("env.train_data", lambda: given.text("prompt-data"))
    given.derive("model.path", lambda: given.text("hf-checkpoint"))
    weights, reference, load, save = (given.text(name) for name in ("hf-checkpoint", "ref-load", "load", "save"))
    starts_elsewhere = load not in (None, save, weights, reference)
    start = "load" if starts_elsewhere and not reference else "ref-load"
    if given.text(start) not in (None, weights):
        given.derive("model.megatron_checkpoint", lambda: given.text(start))
    if starts_elsewhere and reference:
        given.mark_changed("the run starts from --ref-load, where the script would from a checkpoint here", "load")
    given.implied("ref-load")
    given.derive("run.save_every", lambda: given["save-interval"])
    given.values["run.keep_checkpoints"] = None
    if "no-save-optim" in given and "no-load-optim" not in given:
        given.companions["no-load-optim"] = True
        given.mark_equivalent("a checkpoint without the optimiser's state cannot be resumed otherwise", "no-load-optim")
    if "save-interval" not in given:
        given.mark_equivalent("rlrun saves once, at the end", "save-interval")


READER = SlimeReader()
