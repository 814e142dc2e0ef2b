"""The releases of verl whose keys rlrun writes."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from rlrun.backends.native.check import Limit
from rlrun.backends.native.syntax import HydraOverrides
from rlrun.backends.native.version import NativeKeys, Version, choose
from rlrun.backends.support import differs, exact, unsupported
from rlrun.config.schema import Run

ACTOR, MODEL, REF, ROLLOUT = (f"actor_rollout_ref.{role}" for role in ("actor", "model", "ref", "rollout"))
MEGATRON_SPLITS = ("model.parallel.tensor", "model.parallel.pipeline", "model.parallel.expert")


@dataclass(frozen=True, kw_only=True, eq=False)
class VerlVersion(Version):
    """A release of verl, and the features in which its releases differ."""

    has_v1_trainer: bool
    """The trainer that queues samples. It has the hook for rlrun's adapter, and `native.py` has its rules."""
    has_agent_loop: bool
    """Whether it generates through servers, which take turns, a seed and a window; or in its training workers."""
    has_model_engine: bool
    """Whether the loss is averaged over a whole mini-batch, with any divisor; or within each micro-batch."""
    has_file_logger: bool
    reads_jsonl: bool
    awaits_reward: bool
    """Whether a reward function may be async. Otherwise the adapter wraps its reward manager."""
    data_seed: int | None
    """What orders the data by default, if that is not left to chance."""
    reward_sources: tuple[str, ...]
    """verl/utils/reward_score/__init__.py, default_compute_score, which also takes any that starts with `aime`."""
    limits: Sequence[Limit]
    """The choices that verl's own code has for a key."""
    registered: Sequence[Limit] = ()
    """The choices to which a user's code may add."""


_MOVES = {
    "custom_reward_function.": "reward.custom_reward_function.",
    "sandbox_fusion.": "reward.sandbox_fusion.",
    "reward_manager.": "reward.reward_manager.",
    "reward_model.reward_manager": "reward.reward_manager.name",
    "reward_model.reward_loop_source": "reward.reward_manager.source",
    "reward_model.reward_loop_module_path": "reward.reward_manager.module.path",
    "reward_model.reward_loop_class_name": "reward.reward_manager.module.name",
    "reward_model.reward_kwargs.": "reward.reward_kwargs.",
    "reward_model.sandbox_fusion.": "reward.sandbox_fusion.",
    "reward_model.num_workers": "reward.num_workers",
    "reward_model.model.path": "reward.reward_model.model_path",
    "reward_model.": "reward.reward_model.",
    "ray_init.timeline_json_file": "ray_kwargs.timeline_json_file",
    "ray_init.": "ray_kwargs.ray_init.",
    "trainer.val_generations_to_log_to_wandb": "trainer.log_val_generations",
    "trainer.profile_steps": "global_profiler.steps",
    "trainer.controller_nsight_options.": "global_profiler.global_tool_config.nsys.controller_nsight_options.",
    "trainer.worker_nsight_options.": "global_profiler.global_tool_config.nsys.worker_nsight_options.",
    "trainer.npu_profile.options.": f"{ACTOR}.profiler.tool_config.npu.",
    "actor_rollout_ref.profiler.": f"{ACTOR}.profiler.",
    "algorithm.rollout_is": "algorithm.rollout_correction.rollout_is",
    "algorithm.rollout_is_threshold": "algorithm.rollout_correction.rollout_is_threshold",
    "critic.model.fsdp_config.": "critic.fsdp.",
    f"{ACTOR}.checkpoint.contents": f"{ACTOR}.checkpoint.save_contents",
    f"{ACTOR}.router_replay.": f"{ACTOR}.megatron.router_replay.",
    f"{REF}.router_replay.": f"{REF}.megatron.router_replay.",
    f"{ROLLOUT}.multi_turn.max_turns": f"{ROLLOUT}.multi_turn.max_assistant_turns",
    f"{ROLLOUT}.update_weights_bucket_megabytes": f"{ROLLOUT}.checkpoint_engine.update_weights_bucket_megabytes",
}
"""Where the keys of older releases, and so of most scripts and advice, are now."""
_REMOVED = (
    *(f"{role}.{name}" for role in (ACTOR, REF) for name in ("load_weight", "megatron.grad_offload")),
    *(f"algorithm.rollout_is_{name}" for name in ("threshold_lower", "mode", "level", "veto_threshold")),
    "algorithm.rollout_correction.rollout_rs_threshold_lower",
    "algorithm.rollout_correction.rollout_token_veto_threshold",
    f"{MODEL}.gradient_checkpointing_kwargs.",
    f"{ROLLOUT}.multi_turn.interaction_config_path",
    "trainer.use_legacy_worker_impl",
    "data.sampler.",
    "data.datagen.",
)
_GONE = "|".join(f"{re.escape(name)}.*" if name.endswith(".") else re.escape(name) for name in (*_MOVES, *_REMOVED))
_UNDECLARED = (
    # Sections that are passed on to another library, whatever they hold.
    r"(?P<parent>.+?)\.((?!val_)\w+_kwargs|ray_init|override_\w+|\w+_nsight_options)\..*|hydra\..*"
    # Keys that one of the releases leaves out of its config, and yet looks up.
    r"|data\.(cache_dir|chat_template_func|filter_prompts|need_tools_kwargs|dataloader_num_workers|gen_batch_size)"
    r"|algorithm\.gdpo_reward_.*|.*\.rollout\.(seed|limit_images)|.*\.fsdp_config\.(model_dtype|mixed_precision\..*)"
)
_NUMINA_SETS = ("aops_forum", "synthetic_math", "amc_aime", "synthetic_amc", "cn_k12", "olympiads")
_SEARCH_SETS = ("nq", "triviaqa", "popqa", "hotpotqa", "2wikimultihopqa", "musique", "bamboogle")
_REWARD_SOURCES = (
    *("openai/gsm8k", "lighteval/MATH", "DigitalLearningGmbH/MATH-lighteval", "math_dapo", "hiyouga/geometry3k"),
    *("codecontests", "apps", "codeforces", "taco"),
    *(f"numina_{name}" for name in _NUMINA_SETS),
    *(f"searchR1_{name}" for name in _SEARCH_SETS),
)
_LOGGERS = ("console", "wandb", "mlflow", "swanlab", "vemlp_wandb", "tensorboard", "clearml", "tracking")
_OPTIMIZER_DTYPES = ("fp32", "float32", "bf16", "bfloat16", "32")
_METRICS = {
    "reward": "critic/score/mean",
    "entropy": "actor/entropy",
    "clip_fraction": "actor/pg_clipfrac",
    "response_tokens": "response_length/mean",
    "grad_norm": "actor/grad_norm",
    "logprob_gap": "rlrun/logprob_gap",
}
_ROLE = r"actor_rollout_ref\.(actor|ref)"

V0_9_1 = VerlVersion(
    framework="verl",
    name="0.9.1",
    entrypoint="verl.trainer.main_ppo",
    syntax=HydraOverrides(),
    keys_folder=Path(__file__).with_name("keys"),
    engines=("fsdp", "megatron"),
    undeclared_keys=_UNDECLARED,
    moved_keys=list(_MOVES.items()),
    removed_keys={_GONE: "it has nothing in its place"},
    # `main_ppo` no longer calls `migrate_legacy_reward_impl` on these.
    stale_keys=r"(custom_reward_function|sandbox_fusion|reward_model)\..*",
    evidence="trained",
    metrics=_METRICS | {"loss": "actor/loss", "lr": "actor/lr"},
    has_v1_trainer=True,
    has_agent_loop=True,
    has_model_engine=True,
    has_file_logger=True,
    reads_jsonl=True,
    awaits_reward=True,
    data_seed=None,
    reward_sources=(*_REWARD_SOURCES, "HuggingFaceH4/MATH-500", "math", "math_dapo_reasoning"),
    limits=(
        # verl/utils/tracking.py, Tracking.supported_backend.
        Limit("trainer.logger", ("any",), (*_LOGGERS, "file", "trackio", "rl_insight")),
        # verl/workers/config, each dataclass's __post_init__.
        Limit(f"{_ROLE}.strategy", choices=("fsdp", "fsdp2", "fsdp_turbo", "megatron")),
        Limit(f"{_ROLE}.megatron.dtype", choices=("bfloat16", "float16")),
        Limit(f"{_ROLE}.megatron.router_replay.mode", choices=("disabled", "R2", "R3")),
        Limit(f"{ACTOR}.optim.(main_grads|exp_avg|exp_avg_sq)_dtype", ("any",), _OPTIMIZER_DTYPES),
        Limit(f"{ROLLOUT}.mode", choices=("async",)),
        Limit(f"{ROLLOUT}.(pipeline_model|moe_tensor)_parallel_size", ("int",), bounds=(1, 1)),
        Limit(f"{ACTOR}.checkpoint.(save|load)_contents", choices=("model", "optimizer", "extra", "hf_model")),
    ),
    registered=(
        # verl/experimental, the @register of each.
        Limit("reward.reward_manager.name", choices=("naive", "dapo", "gdpo", "remote")),
        Limit(f"{ROLLOUT}.agent.default_agent_loop", choices=("single_turn_agent", "tool_agent")),
    ),
)

V0_4_1 = replace(
    V0_9_1,
    name="0.4.1",
    engines=("fsdp",),
    key_names={
        "ray_kwargs.ray_init.": "ray_init.",
        "reward.custom_reward_function.": "custom_reward_function.",
        "reward.reward_manager.name": "reward_model.reward_manager",
        "reward.reward_kwargs.": "reward_model.reward_kwargs.",
        f"{ACTOR}.fsdp_config.ulysses_sequence_parallel_size": f"{ACTOR}.ulysses_sequence_parallel_size",
        f"{ACTOR}.optim.lr_scheduler_type": f"{ACTOR}.optim.warmup_style",
        f"{ACTOR}.optim.clip_grad": f"{ACTOR}.grad_clip",
    },
    unwritten_keys={
        *("algorithm.filter_groups.enable", "algorithm.filter_groups.metric", f"{ACTOR}.loss_scale_factor"),
        *("algorithm.rollout_correction.rollout_is", "algorithm.rollout_correction.rollout_is_threshold"),
        *(f"{REF}.fsdp_config.ulysses_sequence_parallel_size", f"{ACTOR}.optim.override_optimizer_config.eps"),
        f"{ROLLOUT}.calculate_log_probs",
    },
    moved_keys=[(new, old) for old, new in _MOVES.items()],
    removed_keys={},
    stale_keys="",
    support={
        **dict.fromkeys(MEGATRON_SPLITS, unsupported("FSDP only")),
        **dict.fromkeys(
            ("algorithm.policy_loss", "algorithm.tis_cap", "optim.adam_eps", "model.tokenizer"), unsupported()
        ),
        **dict.fromkeys(("rollout.separate_gpus", "rollout.asynchronous", "rollout.partial"), unsupported()),
        "algorithm.minibatches": differs("read", "On several GPUs, a group can span two mini-batches"),
        "algorithm.loss_aggregation": differs("read", "Averaged within each micro-batch"),
        "algorithm.loss_divisor": differs("read", "Only 1, or the response limit"),
        "algorithm.dynamic_sampling": unsupported("Not in main_ppo"),
        "optim.schedule": exact("parsed", only=("constant", "cosine")),
        "optim.weight_decay": exact("parsed"),
        "backend.engine": exact("parsed", only=(None, "fsdp")),
        "run.seed": differs("parsed", "Seeds only the data order"),
    },
    evidence="parsed",
    # It prints three decimals, so any usual learning rate would read 0.
    metrics=_METRICS | {"loss": "actor/pg_loss"},
    has_v1_trainer=False,
    has_agent_loop=False,
    has_model_engine=False,
    has_file_logger=False,
    reads_jsonl=False,
    awaits_reward=False,
    data_seed=1,
    reward_sources=_REWARD_SOURCES,
    limits=(Limit("trainer.logger", ("any",), _LOGGERS), Limit(f"{ACTOR}.strategy", choices=("fsdp", "fsdp2"))),
    registered=(),
)

VERSIONS = (V0_9_1, V0_4_1)


def version_of(run: Run) -> VerlVersion:
    return choose(VERSIONS, run.backend.version)


def native_keys(run: Run) -> NativeKeys:
    return NativeKeys(run, version_of(run))


def on_megatron(run: Run) -> bool:
    return version_of(run).engine_of(run) == "megatron"


def inference_engine(run: Run) -> str:
    return run.rollout.engine or "vllm"
