"""slime's flags that need, exclude or depend on another.

A rule without a source is from `slime_validate_args`, in slime's utils/arguments.py.
"""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from rlrun.backends import mcore
from rlrun.backends.fixes import removal
from rlrun.backends.mcore.given import Clash, Given, Needs, clashing, idle, unmet
from rlrun.backends.slime import flags
from rlrun.config.schema import Run
from rlrun.findings import Finding, error

IMPLIED = {"use-distributed-optimizer": True}
"""megatron_utils/arguments.py, _set_default_megatron_args"""

_DETERMINISTIC_REDUCTIONS = ("Tree", "Ring", "CollnetDirect", "CollnetChain", "^NVLS")
_ON_DISK = "update-weight-transport=disk"
_USE_DISK = "{}update-weight-transport=disk {}update-weight-disk-dir=FOLDER"


def _needs_value(flag: str, other: str, value: str) -> Needs:
    return Needs(flag, (other,), f"{{}}{other}={value}")


NEEDS = (
    # model.py, setup_model_and_optimizer
    Needs("use-stateless-adam", ("no-save-optim",), "{}no-save-optim=true {}no-load-optim=true"),
    _needs_value("no-save-optim", "no-load-optim", "true"),  # Megatron's load_checkpoint, at the first restart
    _needs_value("use-wandb", "wandb-group", "NAME"),  # wandb_utils.py, init_wandb_primary
    _needs_value("loss-type=custom_loss", "custom-loss-function-path", "MODULE.FUNCTION"),  # loss.py, loss_function
    _needs_value("memory-recorder=memray", "memory-snapshot-num-steps", "1"),  # profile_utils.py
    Needs("use-rollout-routing-replay", ("num-experts",)),  # actor.py, fill_routing_replay
    Needs(
        "balance-by-flops", ("use-dynamic-batch-size",), "optim.micro_batch_size=null optim.micro_batch_tokens=16384"
    ),
    _needs_value("get-mismatch-metrics", "custom-tis-function-path", "MODULE.FUNCTION"),
    _needs_value("enable-mtp-training", "mtp-num-layers", "1"),
    Needs("use-opd", ("opd-type",), "{}opd-type=megatron {}opd-teacher-load=FOLDER"),
    Needs("opd-teacher-load", ("use-opd", "opd-type=megatron"), "{}use-opd=true {}opd-type=megatron"),
    _needs_value(_ON_DISK, "update-weight-disk-dir", "FOLDER"),
    Needs("release-train", (_ON_DISK,), _USE_DISK),
    Needs("update-weight-mode=delta", (_ON_DISK,), _USE_DISK),
    _needs_value("update-weight-mode=delta", "update-weight-local-checkpoint-dir", "FOLDER"),
    # Megatron's validate_args
    *(Needs(f"{end}-weight-decay", ("weight-decay-incr-style=linear|cosine",)) for end in ("start", "end")),
)

CLASHES = (
    Clash("use-rollout-logprobs", ("use-tis",)),
    Clash("use-stateless-adam", ("optimizer=sgd",)),  # model.py, setup_model_and_optimizer
    # As a newer slime's own test has it.
    Clash("use-score-centering", ("advantage-estimator=gspo|cispo", "use-opsm", "use-opd", "use-unbiased-kl")),
    Clash("only-train-params-name-list", ("freeze-params-name-list",)),
    Clash("debug-rollout-only", ("debug-train-only", "load-debug-rollout-data")),
    Clash("release-train", ("keep-old-actor", "update-weight-mode=delta")),
    Clash("update-weight-mode=delta", ("colocate",)),
    Clash("disable-rollout-global-dataset", ("num-epoch",)),
    Clash("allgather-cp", ("context-parallel-size",)),  # _validate_allgather_cp_supported, for rlrun's families
    # sglang_utils/arguments.py, validate_args
    Clash("sglang-config", ("prefill-num-servers", "rollout-external-engine-addrs")),
    Clash("prefill-num-servers", ("rollout-external-engine-addrs",)),
    Clash("deterministic-mode", ("use-flash-attn", "cross-entropy-loss-fusion")),  # Megatron's validate_args
)

IDLE = (
    # loss.py
    Needs("use-unbiased-kl", ("use-kl-loss",), "algorithm.kl_beta=0.001"),
    Needs("opsm-delta", ("use-opsm",), "{}use-opsm=true"),
    Needs("custom-loss-function-path", ("loss-type=custom_loss",), "{}loss-type=custom_loss"),
    *(Needs(name, ("use-opd",)) for name in ("opd-type", "opd-kl-coef")),
    Needs("ref-update-interval", ("use-kl-loss",), "algorithm.kl_beta=0.001"),  # actor.py, train_actor
    Needs("mask-offpolicy-in-partial-rollout", ("partial-rollout",), "rollout.partial=true"),  # sglang_rollout.py
    Needs("wandb-project", ("use-wandb",), "{}use-wandb=true {}wandb-group=NAME"),  # wandb_utils.py
)

CANNOT_WORK = {
    "moe-use-upcycling": "refuses it as it builds the model",  # model.py, setup_model_and_optimizer
    "optimizer=muon|dist_muon": "always uses Megatron's distributed optimiser, which Muon excludes",
    "overlap-grad-reduce": "fails an assertion of its own at the second step",  # model.py, train
    "rampup-batch-size": "gives every update the same number of samples",  # utils/dp_schedule.py
    "start-rollout-id": "would go back to that rollout at each restart, whatever it had saved",  # placement_group.py
    "ckpt-step": "would load that checkpoint at each restart, and not its newest",  # Megatron's _load_base_checkpoint
}


def check(run: Run) -> Iterator[Finding]:
    settings = list(flags.decided_flags(run, Path()))
    yield from mcore.check_flags(run, settings, IMPLIED)
    given = Given(run, settings, title="slime")
    yield from unmet(given, [*NEEDS, *_needs_of_this_run(given)])
    yield from clashing(given, CLASHES)
    yield from idle(given, [*IDLE, *_idle_in_this_run(given)])
    for condition in filter(given.holds, CANNOT_WORK):
        key = given.key(condition)
        message = f"{given.shown(condition)} cannot work: slime {CANNOT_WORK[condition]}. Add {removal(key)}."
        yield error("unsupported", message, key)
    if given.holds("deterministic-mode") and run.variables.get("NCCL_ALGO") not in _DETERMINISTIC_REDUCTIONS:
        key = "backend.variables.NCCL_ALGO"
        message = f"Megatron refuses {given.shown('deterministic-mode')} unless NCCL's method is fixed. Add {key}=Ring."
        yield error("conflict", message, given.key("deterministic-mode"), key)


def _needs_of_this_run(given: Given) -> Iterator[Needs]:
    if given.holds("use-opd"):
        yield _needs_value("opd-type=megatron", "opd-teacher-load", "FOLDER")
    if "TENSORBOARD_DIR" not in given.run.variables:
        yield _needs_value("use-tensorboard", "tb-project-name", "NAME")  # tensorboard_utils.py
    if not given.run.native_args.get(flags.ROLLOUT_FUNCTION):  # sglang_rollout.py, generate_rollout
        yield Needs("disable-rollout-global-dataset", (flags.ROLLOUT_FUNCTION,))


def _idle_in_this_run(given: Given) -> Iterator[Needs]:
    if not given.holds("get-mismatch-metrics"):  # loss.py, policy_loss_function
        for name in ("tis-clip-low", "custom-tis-function-path"):
            yield Needs(name, ("use-tis",), "algorithm.tis_cap=2")
    # train.py sends the weights after every rollout; only train_async.py waits.
    if flags.entry_point(given.run) == flags.ENTRY_POINT and given.number("update-weights-interval") != 1:
        yield Needs("update-weights-interval", ("keep-old-actor",))
