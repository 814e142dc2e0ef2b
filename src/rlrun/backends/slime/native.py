"""slime's own flags: which the Run decides, which do nothing, and which need or exclude another.

A rule without a source is from `slime_validate_args`, in slime's utils/arguments.py.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence

from rlrun.backends.mcore import native as mcore_native
from rlrun.backends.mcore.translate import TRAINING_RENAMES
from rlrun.backends.native.check import NativeSpec
from rlrun.backends.native.conditions import EffectiveConfig, above, among, any_known, is_set, on, one_of
from rlrun.backends.native.rules import Rule, when
from rlrun.backends.slime import translate
from rlrun.backends.slime.versions import ENTRYPOINT, VERSIONS, entrypoint_of, is_recorded, key_of, version_of
from rlrun.findings import Finding, error, note

_LOGGING = re.compile(
    r"((use-|disable-)?wandb|use-tensorboard|tb-|tensorboard-|(sglang-|router-)?log-(?!probs)|timing-log-"
    r"|custom-(eval-)?rollout-log-|save-debug-|dump-details|profile|memory-(snapshot|recorder)|record-memory-).*"
)
_MEMORY_AND_SPEED = re.compile(
    r"((no-)?offload|recompute-|overlap-|optimizer-offload-|use-(distributed|precision-aware)-optimizer"
    r"|sequence-parallel|decoder-(first|last)-pipeline-|expert-tensor-parallel-|attention-backend|qwen-gdn-"
    r"|log-probs-chunk-size|balance-(data|by-flops)|update-weight-|distributed-|async-save|no-(save|load)-optim"
    r"|rollout-(data-(transport|dir)|queue-|storage-|health-check-)|use-fault-tolerance|router-"
    r"|sglang-(router-|server-concurrency|max-running-|speculative-|mamba-(radix|full-memory)-|cuda-graph-"
    r"|enable-hierarchical-cache|hicache-)).*"
)
_CONFLICTING = {
    "train-iters": "run.steps",
    "train-samples": "run.steps",
    "lr-warmup-samples": "optim.warmup_steps",
    "lr-warmup-fraction": "optim.warmup_steps",
    "persistent-save-interval": "run.save_every",
    "save-retain-interval": "run.keep_every",
    "pretrained-checkpoint": "model.megatron_checkpoint",
    "finetune": "model.megatron_checkpoint",
    **translate.EVALUATION_RENAMES,
}
_RETIRED = {
    "batch-size": "optim.micro_batch_size",
    "checkpoint-activations": "model.recompute",
    "model-parallel-size": "model.parallel.tensor",
    "warmup": "optim.warmup_steps",
}
"""Flags that slime's Megatron still parses, only to refuse them in `validate_args`, and the Run's key for each."""
_LOOK_ALIKES = {
    "eps-clip-low": "algorithm.clamp_eps_lower",
    "lora-rank": "model.lora.rank",
    "lora-alpha": "model.lora.alpha",
    "ppo-epochs": "algorithm.passes",
    "sglang-tp-size": "rollout.engine_gpus",
    "sglang-tensor-parallel-size": "rollout.engine_gpus",
    "sglang-random-seed": "run.seed",
    "sglang-model-path": "model.path",
}
_MEGATRON_RL = {
    "grpo-clamp-eps-lower": "algorithm.clamp_eps_lower",
    "grpo-clamp-eps-upper": "algorithm.clamp_eps_upper",
    "grpo-entropy-term-weight": "algorithm.entropy_bonus",
    "grpo-filter-groups-with-same-reward": "algorithm.dynamic_sampling",
    "grpo-group-size": "algorithm.group_size",
    "grpo-kl-beta": "algorithm.kl_beta",
    "grpo-prompts-per-step": "algorithm.prompts_per_step",
    "rl-default-temperature": "rollout.temperature",
    "rl-default-top-p": "rollout.top_p",
    "rl-importance-sampling-truncation-coef": "algorithm.tis_cap",
    "rl-partial-rollouts": "rollout.partial",
}
_ALIASES = {
    **translate.RENAMES,
    **translate.EVALUATION_RENAMES,
    **TRAINING_RENAMES,
    "eval-interval": "run.eval_every",
    translate.MEMORY_FRACTION: "rollout.engine_memory_fraction",
    **_MEGATRON_RL,
    **{name: _LOOK_ALIKES[name] for name in ("eps-clip-low", "sglang-tp-size", "sglang-tensor-parallel-size")},
    **{name: _RETIRED[name] for name in ("checkpoint-activations", "model-parallel-size")},
}
_NEVER_READ: Mapping[str, str | None] = {
    **_MEGATRON_RL,
    "rl-default-top-k": "rollout-top-k",
    "grpo-iterations": "algorithm.passes",
    "skip-train": "run.steps",
    **dict.fromkeys(("data-path", "train-data-path", "mock-data"), "env.train_data"),
    **dict.fromkeys(("valid-data-path", "test-data-path"), "env.eval_data"),
    "wandb-entity": "wandb-team",
    "wandb-exp-name": "wandb-group",
    "wandb-save-dir": "wandb-dir",
    **dict.fromkeys(("log-probs-max-tokens-per-gpu", "http-proxy", "eval-iters", "perform-rl-step")),
    **dict.fromkeys(("exit-interval", "exit-duration-in-mins", "exit-signal", "exit-signal-handler")),
}
"""Each with the Run's key or the flag that does its job, if any does. Most are for Megatron's own training loop."""
_OF_MEGATRONS_OWN_LOOP = r"(no-)?(grpo|rl|langrl|inprocess|one-logger|inference-dynamic-batching)-.*"
_DETERMINISTIC_REDUCTIONS = ("Tree", "Ring", "CollnetDirect", "CollnetChain", "^NVLS")
_ON_DISK = among("update-weight-transport", "disk")
_DELTA = among("update-weight-mode", "delta")
_KL_LOSS = above("algorithm.kl_beta", 0, 0.001)
_CRITIC = (one_of("algorithm.baseline", "critic"), one_of("algorithm.baseline", "native"))

RULES: Sequence[Rule] = (
    *mcore_native.RULES,
    when("use-stateless-adam").requires(on("no-save-optim")),  # model.py, setup_model_and_optimizer
    when("use-wandb").requires(is_set("wandb-group", "rlrun")),  # wandb_utils.py, init_wandb_primary
    when(among("loss-type", "custom_loss")).requires("custom-loss-function-path"),  # loss.py, loss_function
    when(among("memory-recorder", "memray")).requires(is_set("memory-snapshot-num-steps", 1)),  # profile_utils.py
    when("use-rollout-routing-replay").requires("num-experts"),  # actor.py, fill_routing_replay
    when("balance-by-flops").requires(
        "use-dynamic-batch-size", fix=["optim.micro_batch_size=null", "optim.micro_batch_tokens=16384"]
    ),
    when("get-mismatch-metrics").requires("custom-tis-function-path"),
    when("enable-mtp-training").requires(is_set("mtp-num-layers", 1)),
    when("use-opd").requires("opd-type"),
    when("opd-teacher-load").requires(on("use-opd"), one_of("opd-type", "megatron")),
    when(among("opd-type", "megatron"), "use-opd").requires("opd-teacher-load"),
    when(_ON_DISK).requires("update-weight-disk-dir"),
    when("release-train").requires(_ON_DISK),
    when(_DELTA).requires(_ON_DISK, "update-weight-local-checkpoint-dir"),
    # Megatron's validate_args
    *(
        when(f"{end}-weight-decay").requires(among("weight-decay-incr-style", "linear", "cosine"))
        for end in ("start", "end")
    ),
    when("deterministic-mode").excludes("use-flash-attn", "cross-entropy-loss-fusion"),
    when("use-rollout-logprobs").excludes("use-tis"),
    when("use-stateless-adam").excludes(among("optimizer", "sgd")),  # model.py, setup_model_and_optimizer
    # As a newer slime's own test has it.
    when("use-score-centering").excludes(
        among("advantage-estimator", "gspo", "cispo"), "use-opsm", "use-opd", "use-unbiased-kl"
    ),
    when("only-train-params-name-list").excludes("freeze-params-name-list"),
    when("debug-rollout-only").excludes("debug-train-only", "load-debug-rollout-data"),
    when("release-train").excludes("keep-old-actor", _DELTA, among(translate.ESTIMATOR, "ppo")),
    when(_DELTA).excludes("colocate"),
    when("disable-rollout-global-dataset").excludes("num-epoch"),
    # _validate_allgather_cp_supported, for rlrun's families
    when("allgather-cp").excludes(above("model.parallel.context", 1)),
    # sglang_utils/arguments.py, validate_args
    when("sglang-config").excludes("prefill-num-servers", "rollout-external-engine-addrs"),
    when("prefill-num-servers").excludes("rollout-external-engine-addrs"),
    # loss.py: policy_loss_function and loss_function
    when("use-unbiased-kl").unused_unless(_KL_LOSS),
    *(when(name).unused_unless(*_CRITIC) for name in ("lambd", "value-clip", "num-critic-only-steps")),
    when("gamma").unused_unless(*_CRITIC, one_of("algorithm.baseline", "batch_mean")),
    when("opsm-delta").unused_unless(on("use-opsm")),
    when("custom-loss-function-path").unused_unless(one_of("loss-type", "custom_loss")),
    *(when(name).unused_unless("use-opd") for name in ("opd-type", "opd-kl-coef")),
    *(
        when(name).unused_unless(above("algorithm.tis_cap", 0, 2), "get-mismatch-metrics")
        for name in ("tis-clip-low", "custom-tis-function-path")
    ),
    when("ref-update-interval").unused_unless(_KL_LOSS, above("algorithm.kl_reward_beta", 0)),  # actor.py, train_actor
    when("mask-offpolicy-in-partial-rollout").unused_unless(on("rollout.partial")),  # sglang_rollout.py
    when("wandb-project").unused_unless(on("use-wandb")),  # wandb_utils.py
    when("moe-use-upcycling").refused("it is refused as the model is built"),  # model.py, setup_model_and_optimizer
    when(among("optimizer", "muon", "dist_muon")).refused(
        "slime always uses Megatron's distributed optimiser, which Muon excludes"
    ),
    when("overlap-grad-reduce").refused("an assertion fails at the second step"),  # model.py, train
    when("rampup-batch-size").refused("every update gets the same number of samples"),  # utils/dp_schedule.py
)
_OF_ANY_TREE: Sequence[Rule] = (
    when("no-save-optim").requires(on("no-load-optim")),  # Megatron's load_checkpoint, at the first restart
    # placement_group.py, and Megatron's _load_base_checkpoint
    when("start-rollout-id").refused("each restart would go back to that rollout, whatever was saved"),
    when("ckpt-step").refused("each restart would load that checkpoint, and not the newest"),
    *(when(name).refused("Megatron has retired it", instead=key, code="moved-key") for name, key in _RETIRED.items()),
)
_IGNORED: Sequence[Rule] = (
    *(when(name).ignored(instead=other, level="error" if other else "warning") for name, other in _NEVER_READ.items()),
    when(any_known(_OF_MEGATRONS_OWN_LOOP)).ignored("it is for Megatron's own training loop"),
)


def _rules(config: EffectiveConfig) -> Iterator[Rule]:
    if not version_of(config.run).is_other_tree:
        yield from _release_rules(config)
    yield from _OF_ANY_TREE


def _check_other_tree(config: EffectiveConfig) -> Iterator[Finding]:
    if version_of(config.run).is_other_tree:
        yield from mcore_native.check_as_advice(list(_release_rules(config)), config, VERSIONS[0].name)


def _release_rules(config: EffectiveConfig) -> Iterator[Rule]:
    run = config.run
    yield from RULES
    if is_recorded(run):
        yield from _IGNORED
    if run.algorithm.baseline == "native":
        over_rollout = among(translate.ESTIMATOR, "reinforce_plus_plus", "reinforce_plus_plus_baseline")
        yield when(over_rollout).requires(on("normalize-advantages"))
    if "TENSORBOARD_DIR" not in run.variables:  # tensorboard_utils.py
        yield when("use-tensorboard").requires(is_set("tb-project-name", "rlrun"))
    if not run.native_args.get(translate.ROLLOUT_FUNCTION):  # sglang_rollout.py, generate_rollout
        yield when("disable-rollout-global-dataset").requires(translate.ROLLOUT_FUNCTION)
    # train.py sends the weights after every rollout; only train_async.py waits.
    if entrypoint_of(run) == ENTRYPOINT and config.number("update-weights-interval") != 1:
        yield when("update-weights-interval").unused_unless("keep-old-actor")


def _check_fork(config: EffectiveConfig) -> Iterator[Finding]:
    """Note the flags that the recorded slime never reads, in a run whose slime may be another."""
    if is_recorded(config.run) and not config.version.runs_users_code(config.run):
        return
    for name, value in config.user_keys.items():
        is_never_read = name in _NEVER_READ or re.fullmatch(_OF_MEGATRONS_OWN_LOOP, name)
        if is_never_read and value is not False and config.table.find(name):
            message = f"slime {VERSIONS[0].name} accepts --{name}, but never reads it. Check that yours does."
            yield note("unverified-key", message, key_of(name))


def _check_determinism(config: EffectiveConfig) -> Iterator[Finding]:
    name, key = "deterministic-mode", "backend.variables.NCCL_ALGO"
    if is_set(name).holds(config) and config.run.variables.get("NCCL_ALGO") not in _DETERMINISTIC_REDUCTIONS:
        message = f"Megatron refuses {config.shown(name)} unless NCCL's method is fixed."
        yield error("conflict", message, key_of(name), key, fix=[f"{key}=Ring"])


SPEC = NativeSpec(
    logging=_LOGGING,
    memory_and_speed=_MEMORY_AND_SPEED,
    conflicting=lambda run: _CONFLICTING,
    aliases=_ALIASES,
    algorithm_keys={
        "algorithm.baseline": (translate.ESTIMATOR, "kl-loss-type", "custom-advantage-function-path"),
        "algorithm.policy_loss": (
            "loss-type",
            "kl-loss-type",
            "custom-loss-function-path",
            "pg-loss-type",
            "use-kl-loss",
        ),
    },
    look_alikes=_LOOK_ALIKES,
    prefix="sglang-",
    implied={"use-distributed-optimizer": True},  # megatron_utils/arguments.py, _set_default_megatron_args
    rules=_rules,
    extra_checks=(mcore_native.check, _check_other_tree, _check_fork, _check_determinism),
    other_reader=lambda run, name: version_of(run).unread_library(name),
    read_by_forks=lambda run: "tis-clip|max-tokens-per-gpu",
    drops_unknown_keys=True,
)
