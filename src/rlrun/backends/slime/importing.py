"""slime's flags as a Run: the inverse of `translate`."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from rlrun.backends.importing import USUAL_NODE_GPUS, ImportState, Reader, UnknownValueError
from rlrun.backends.mcore import importing as mcore_importing
from rlrun.backends.native.version import choose
from rlrun.backends.slime import translate
from rlrun.backends.slime.backend import BACKEND
from rlrun.backends.slime.versions import ENTRYPOINT, STEP_AHEAD_ENTRYPOINT, VERSIONS, SlimeVersion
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
_OTHER_GPUS = re.compile(r".+-num-gpus")
"""How forks name the GPUs of a reward model or a teacher."""
_ARGUMENTS = "slime/utils/arguments.py"
_DERIVED = ("num-gpus-per-node", "num-epoch")


class SlimeReader(Reader):
    """Reads a call of any script that takes slime's flags."""

    backend = BACKEND
    starts_in_checkout = True
    counts_rays_gpus = True
    shape_list = "MODEL_ARGS"

    def recognises(self, entrypoint: str, words: Sequence[str]) -> bool:
        return not {"--rollout-batch-size", "--n-samples-per-prompt"}.isdisjoint(word.split("=")[0] for word in words)

    def version(self, entrypoint: str, words: Sequence[str]) -> str:
        names = {word.split("=")[0].removeprefix("--") for word in words}
        return next((one.name for one in VERSIONS if not names.isdisjoint(one.known_keys)), VERSIONS[0].name)

    def read(self, state: ImportState, version: str) -> None:
        chosen = choose(VERSIONS, version, state.installed)
        state.begin(chosen, {**mcore_importing.DEFAULTS, **DEFAULTS, **chosen.defaults})
        state.assume("eps-clip-high", chosen.defaults.get("eps-clip-high", state.text("eps-clip")))
        folder, script = os.path.split(state.entrypoint)
        is_own = script in (ENTRYPOINT, STEP_AHEAD_ENTRYPOINT) and mcore_importing.is_checkout(
            state, folder, _ARGUMENTS
        )
        if is_own:
            state.values["backend.checkout"] = folder
        entrypoint = script if is_own else state.entrypoint
        if entrypoint != ENTRYPOINT:
            state.values["backend.entrypoint"] = entrypoint
        unused = [name for name, switch in _SWITCHED.items() if switch not in state]
        state.rename({name: key for name, key in translate.RENAMES.items() if name not in (*unused, *_DERIVED)})
        for name in unused:
            state.mark_equivalent(f"slime does not read it without --{_SWITCHED[name]}", name)
            if state.typed(name):
                message = f"--{name} does nothing without --{_SWITCHED[name]}."
                state.suggest("ignored-key", message, {translate.RENAMES[name]: state.text(name)})
        mcore_importing.training(state)
        mcore_importing.architecture(state)
        _loss(state, chosen)
        _batches(state)
        _generation(state)
        _placement(state, chosen)
        _evaluation(state)
        _checkpoints(state)


def _baseline(state: ImportState) -> str:
    estimator = state[translate.ESTIMATOR]
    if "custom-advantage-function-path" in state:
        return "native"
    if estimator in translate.ADVANTAGE_ESTIMATORS.values():
        return "group_mean"
    has_other_kl = state["kl-coef"] and state["kl-loss-type"] not in ("k1", "kl")
    if has_other_kl or estimator not in translate.BASELINES.values():
        return "native"
    return state.key_for(translate.BASELINES, translate.ESTIMATOR)


def _policy_loss(state: ImportState) -> str:
    if state[translate.ESTIMATOR] in ("gspo", "cispo"):
        return state.key_for(translate.ADVANTAGE_ESTIMATORS, translate.ESTIMATOR)
    return "ppo" if state["loss-type"] in (None, "policy_loss") else "native"


def _loss(state: ImportState, version: SlimeVersion) -> None:
    state.derive("algorithm.baseline", lambda: _baseline(state))
    state.derive("algorithm.policy_loss", lambda: _policy_loss(state))
    if state.values.get("algorithm.baseline") in translate.BASELINES:
        state.derive("algorithm.normalize_by_std", lambda: bool(state["normalize-advantages"]))
    else:
        state.derive("algorithm.normalize_by_std", lambda: not state["disable-grpo-std-normalization"])
    if state.text(translate.ESTIMATOR) == translate.BASELINES["critic"]:
        state.mark_equivalent("it keeps the critic's checkpoints from overwriting the policy's", translate.INIT_HOOK)
    if state.known_is("algorithm.kl_beta", 0):
        reason = "with a coefficient of 0, the reference model is not loaded and its KL not logged"
        if not state.known_is("algorithm.policy_loss", "native"):  # A loss of one's own may read the reference.
            state.mark_equivalent(reason, "use-kl-loss")
    elif state.text("kl-loss-type") == "k3":
        state.values["algorithm.kl_estimator"] = "k3"
        state.mark_changed("low_var_kl is k3 with a cap at 10", "kl-loss-type")
    else:
        state.derive("algorithm.kl_estimator", lambda: state.key_for(translate.kl_types(version), "kl-loss-type"))


def _batches(state: ImportState) -> None:
    if "num-steps-per-rollout" in state:
        state.derive("algorithm.minibatches", lambda: state["num-steps-per-rollout"])
    else:
        state.derive("algorithm.minibatches", lambda: mcore_importing.minibatches(state))
    state.implied("num-steps-per-rollout", "global-batch-size")
    if "use-dynamic-batch-size" in state:
        state.mark_equivalent("slime does not read it with --use-dynamic-batch-size", "micro-batch-size")
    else:
        state.rename({"micro-batch-size": "optim.micro_batch_size"})
    if "num-rollout" not in state:
        state.rename({"num-epoch": "run.epochs"})
    mcore_importing.warmup(state)


def _generation(state: ImportState) -> None:
    state.rename({"rollout-max-response-len": "rollout.max_response_tokens"})
    state.rename({translate.MEMORY_FRACTION: "rollout.engine_memory_fraction"})
    state.rename({"rollout-max-context-len": "rollout.max_total_tokens"})
    group_filter = state.text("dynamic-sampling-filter-path")
    state.values["algorithm.dynamic_sampling"] = group_filter == translate.UNEQUAL_REWARDS_FILTER
    state.values["rollout.asynchronous"] = state.text(translate.ROLLOUT_FUNCTION) == translate.ASYNCHRONOUS_ROLLOUT


def _placement(state: ImportState, version: SlimeVersion) -> None:
    widths = (state.hints.get("hardware.gpus_per_node"), state.typed("num-gpus-per-node"))
    given = next((width for width in widths if type(width) is int and width > 0), 0)
    width = given or USUAL_NODE_GPUS

    def separate() -> int:
        return 0 if state["colocate"] else int(state["rollout-num-gpus"])

    def training() -> int:
        return int(state["actor-num-nodes"] * state["actor-num-gpus-per-node"])

    others = [name for name in state.args if _OTHER_GPUS.fullmatch(name) and not version.recorded_table().has(name)]

    def reserved() -> int:
        gpus = sum(state[name] for name in others if type(state[name]) is int)
        if state[translate.ESTIMATOR] == translate.BASELINES["critic"] and version.has(translate.CRITIC_NODES):
            nodes = state.first(translate.CRITIC_NODES, "actor-num-nodes")
            gpus += nodes * state.first("critic-num-gpus-per-node", "actor-num-gpus-per-node")
        return int(gpus)

    def total() -> int:
        return training() + separate() + reserved()

    state.place(lambda: state["actor-num-nodes"], lambda: state["actor-num-gpus-per-node"], separate, width, reserved)
    # slime asks Ray for a number of GPUs, so the flags of a trainer that fills whole nodes say nothing of their size.
    with suppress(UnknownValueError, TypeError, ValueError):
        if (given or total() > training()) and total() % width == 0:
            state.derive("hardware.gpus_per_node", lambda: width)
            state.derive("hardware.nodes", lambda: total() // width)
    if others and state.values.get("hardware.reserved_gpus"):
        message = (
            f"The experiment reserves {state.values['hardware.reserved_gpus']} GPUs for --{', --'.join(others)}. "
            "Check that your slime places them beside the policy's."
        )
        state.findings.append(warning("allocation-differs", message, "hardware.reserved_gpus"))
    state.mark_equivalent("slime places by the product of the two", "actor-num-nodes", "actor-num-gpus-per-node")
    state.mark_equivalent("rlrun gives slime a Ray with just the GPUs that it uses", "num-gpus-per-node")
    state.implied("rollout-num-gpus")
    if "colocate" in state and "\0" in str(state.text("rollout-num-gpus")):
        state.mark_changed("with --colocate, all of the GPUs generate", "rollout-num-gpus")


def _evaluation(state: ImportState) -> None:
    state.derive("run.eval_every", lambda: state["eval-interval"])
    if "eval-interval" not in state:
        state.mark_equivalent("slime does not evaluate without --eval-interval", *translate.EVALUATION_RENAMES)
        return
    state.defaults |= {f"eval-{name}": state.text(f"rollout-{name}") for name in ("temperature", "top-p")}
    state.rename(translate.EVALUATION_RENAMES)
    sets = state.text("eval-prompt-data")
    if isinstance(sets, str) or (isinstance(sets, list) and len(sets) == 2):
        state.derive("env.eval_data", lambda: sets if isinstance(state.text("eval-prompt-data"), str) else sets[1])
        state.mark_equivalent("rlrun names the one evaluation set held_out", "eval-prompt-data")


def _checkpoints(state: ImportState) -> None:
    state.derive("env.train_data", lambda: state.text("prompt-data"))
    state.derive("model.path", lambda: state.text("hf-checkpoint"))
    weights, reference, load, save = (state.text(name) for name in ("hf-checkpoint", "ref-load", "load", "save"))
    starts_elsewhere = load not in (None, save, weights, reference)
    start = "load" if starts_elsewhere and not reference else "ref-load"
    if state.text(start) not in (None, weights):
        state.derive("model.megatron_checkpoint", lambda: state.text(start))
    if starts_elsewhere and reference:
        state.mark_changed("the run starts from --ref-load, where the script would from a checkpoint here", "load")
    state.implied("ref-load")
    state.derive("run.save_every", lambda: state["save-interval"])
    state.values["run.keep_checkpoints"] = None
    if "no-save-optim" in state and "no-load-optim" not in state:
        state.companions["no-load-optim"] = True
        state.mark_equivalent("a checkpoint without the optimiser's state cannot be resumed otherwise", "no-load-optim")
    if "save-interval" not in state:
        state.mark_equivalent("rlrun saves once, at the end", "save-interval")


READER = SlimeReader()
