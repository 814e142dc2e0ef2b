"""The releases of verl, and the user's own: what follows from each one's key table."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from rlrun.backends.native.syntax import HydraOverrides
from rlrun.backends.native.table import KeyTable
from rlrun.backends.native.version import Implied, NativeKeys, Version, choose, numbers
from rlrun.backends.support import Support, differs, exact, unsupported
from rlrun.backends.verl.lengths import lengths
from rlrun.config.installed import Installed
from rlrun.config.schema import Run

ACTOR, MODEL, REF, ROLLOUT = (f"actor_rollout_ref.{role}" for role in ("actor", "model", "ref", "rollout"))
MEGATRON_SPLITS = ("model.parallel.tensor", "model.parallel.pipeline", "model.parallel.expert")
ADAM_DEFAULTS = {
    f"{ACTOR}.optim.override_optimizer_config.{name}": value
    for name, value in {"eps": 1e-8, "adam_beta1": 0.9, "adam_beta2": 0.999, "adam_eps": 1e-8}.items()
}
_KEYS_FOLDER = Path(__file__).with_name("keys")
_TRAINED = "0.9.1"
_MODE, _WORKERS = f"{ROLLOUT}.mode", "trainer.use_legacy_worker_impl"


@dataclass(frozen=True, kw_only=True, eq=False)
class VerlVersion(Version):
    """A tree of verl. `has` tells of its keys, and of these features, which `rlrun_verl_keys.py` finds in its code:

    `@minibatch_in_prompts`: a mini-batch is counted in prompts, and not in samples.
    `@takes_last_step`: it takes `total_training_steps` steps, and not one fewer.
    `@marks_checkpoints`: it saves whole checkpoints, from which it can resume.
    `@file_logger`, `@jsonl`, `@model_merger`: it has that logger, reads that format, and has that converter.
    `@reward_dicts`, `@async_reward`: a reward function may return a dict, and in the agent loop be async.
    `@migrates_reward_keys`: it still reads the older names of the keys under `reward`.
    `@megatron_config`: Megatron is chosen by a config file, and not by `model_engine`.
    `@batches_whole_samples`: it starts vLLM only with room for the longest sample in one batch.
    `@trainer_hooks`: its trainer has the parts that rlrun's adapter extends.
    `@reward_sources`: its choices are the data sources that it can grade.
    """

    engine: str
    """The training engine that the other fields describe."""
    has_v1_trainer: bool = False
    """The trainer that queues samples. `native.py` has its rules."""
    has_agent_loop: bool = False
    """Whether it generates through servers, which take turns and a window; or in its training workers."""
    has_model_engine: bool = False
    """Whether the loss is averaged over a whole mini-batch, with any divisor; or within each micro-batch."""

    @property
    def keys(self) -> KeyTable:
        return self.table(self.engine)

    @property
    def title(self) -> str:
        return self.keys.title

    def has(self, name: str) -> bool:
        return self.keys.has(self.key_name(name))

    def fitted(self, installed: Installed) -> VerlVersion:
        engines = tuple(installed.tables)
        return _described(replace(self, installed=installed, engines=engines), engines[0])


_OTHER_NAMES = {
    "reward.custom_reward_function.path": ["custom_reward_function.path"],
    "reward.custom_reward_function.name": ["custom_reward_function.name"],
    "reward.reward_manager.name": ["reward_manager.name", "reward_model.reward_manager"],
    "reward.reward_kwargs.*": ["reward_model.reward_kwargs.*"],
    **{
        f"reward.reward_model.{name}": [f"reward_model.{name}"]
        for name in ("enable", "enable_resource_pool", "nnodes", "n_gpus_per_node")
    },
    f"{ACTOR}.optim.lr_scheduler_type": [f"{ACTOR}.optim.warmup_style"],
    f"{ACTOR}.clip_ratio_low": [f"{ACTOR}.clip_ratio"],
    f"{ROLLOUT}.multi_turn.max_assistant_turns": [f"{ROLLOUT}.multi_turn.max_turns"],
}
"""Keys, and sections, that other releases name otherwise. A tree has the first name that is in its table."""
_OWN_WORKERS_READ = {
    f"{ACTOR}.fsdp_config.ulysses_sequence_parallel_size": f"{ACTOR}.ulysses_sequence_parallel_size",
    f"{ACTOR}.optim.clip_grad": f"{ACTOR}.grad_clip",
}
"""verl/workers/fsdp_workers.py reads the older name, also in the releases that have both."""
_WITHOUT_KEY: Mapping[str, Implied] = {
    # The loss.
    f"{ACTOR}.policy_loss.loss_mode": "vanilla",
    f"{ACTOR}.clip_ratio_high": lambda run: run.algorithm.clamp_eps_lower,
    f"{ACTOR}.clip_ratio_c": math.inf,
    f"{ACTOR}.loss_agg_mode": "token-mean",
    f"{ACTOR}.loss_scale_factor": lambda run: limits.response if (limits := lengths(run)) else None,
    f"{ACTOR}.use_kl_loss": False,
    # The advantages. The KL was in the reward, with its coefficient, whenever it was not in the loss.
    "algorithm.use_kl_in_reward": lambda run: False if run.algorithm.kl_beta else None,
    "algorithm.norm_adv_by_std_in_grpo": True,
    "algorithm.filter_groups.enable": False,
    # The optimiser.
    f"{ACTOR}.optim.betas": [0.9, 0.999],
    f"{ACTOR}.optim.lr_warmup_steps": None,
    f"{ACTOR}.optim.lr_scheduler_type": "constant",
    **ADAM_DEFAULTS,
    # The model and its split.
    f"{MODEL}.lora_rank": 0,
    f"{MODEL}.lora.rank": 0,
    f"{ACTOR}.use_dynamic_bsz": False,
    f"{ACTOR}.fsdp_config.ulysses_sequence_parallel_size": 1,
    # Sampling. Evaluations were greedy.
    f"{ROLLOUT}.n": 1,
    f"{ROLLOUT}.val_kwargs.n": 1,
    f"{ROLLOUT}.val_kwargs.top_p": 1.0,
    f"{ROLLOUT}.val_kwargs.do_sample": False,
    f"{ROLLOUT}.multi_turn.enable": False,
    f"{ROLLOUT}.multi_turn.max_assistant_turns": 1,
    # What the run can do without. `support.py` has the notes.
    "data.shuffle": True,
    "data.filter_overlong_prompts": None,
    "data.seed": None,
    f"{ROLLOUT}.seed": None,
    "trainer.resume_mode": None,
    "trainer.max_actor_ckpt_to_keep": None,
}
_NEEDED_BY = {
    "algorithm.dual_clip": f"{ACTOR}.clip_ratio_c",
    "algorithm.tis_cap": "algorithm.rollout_correction.rollout_is",
    "algorithm.dynamic_sampling": "algorithm.filter_groups.enable",
    "algorithm.overlong_fraction": "reward.reward_kwargs.max_resp_len",
    "optim.adam_eps": f"{ACTOR}.optim.override_optimizer_config.eps",
    "model.tokenizer": f"{MODEL}.tokenizer_path",
    "model.lora.rank": f"{MODEL}.lora_rank",
    "rollout.max_turns": f"{ROLLOUT}.multi_turn.enable",
    **dict.fromkeys(("rollout.thinking", "rollout.chat_template_kwargs"), "data.apply_chat_template_kwargs"),
    **dict.fromkeys(
        ("rollout.eval_temperature", "rollout.eval_top_p", "rollout.eval_samples"), f"{ROLLOUT}.val_kwargs.n"
    ),
    **dict.fromkeys(("rollout.separate_gpus", "rollout.asynchronous", "rollout.partial"), "trainer.v1.trainer_mode"),
}
"""Run keys that can have only their default in an FSDP tree without this key."""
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
_METRICS = {
    "reward": "critic/score/mean",
    "entropy": "actor/entropy(_loss)?",
    "clip_fraction": "actor/pg_clipfrac",
    "response_tokens": "response_length/mean",
    "truncated": "response_length/clip_ratio",
    "grad_norm": "actor/grad_norm",
    "logprob_gap": "rlrun/logprob_gap",
}


def _release(name: str) -> VerlVersion:
    engines = tuple(engine for engine in ("fsdp", "megatron") if (_KEYS_FOLDER / f"{name}-{engine}.txt").exists())
    release = VerlVersion(
        framework="verl",
        name=name,
        entrypoint="verl.trainer.main_ppo",
        syntax=HydraOverrides(),
        keys_folder=_KEYS_FOLDER,
        engines=engines,
        engine=engines[0],
        undeclared_keys=_UNDECLARED,
        without_key=_WITHOUT_KEY,
        moved_keys=[*_MOVES.items(), *((new, old) for old, new in _MOVES.items())],  # Those that its table has count.
        evidence="trained" if name == _TRAINED else "parsed",
    )
    return _described(release, release.engine)


@cache
def _described(version: VerlVersion, engine: str, mode: str = "", workers: str = "") -> VerlVersion:
    """Work out a tree's names and features. `mode` and `workers` are the native keys that choose between its parts."""
    table = version.table(engine)
    names = dict(_own_names(table))
    own_name = replace(version, key_names=dict(names)).key_name
    is_v1 = table.has(own_name("trainer.v1.trainer_mode"))
    has_model_engine = not table.has("@own_workers") or (workers or table.default(_WORKERS)) == "disable"
    if engine == "fsdp" and not has_model_engine:
        names |= _OWN_WORKERS_READ
    ignores_old_names = table.has("reward.custom_reward_function.path") and not table.has("@migrates_reward_keys")
    # Without the adapter, the learning rate is that of the next step, and on the console any usual one reads 0.
    metrics = _METRICS | ({"loss": "actor/loss", "lr": "actor/lr"} if is_v1 else {"loss": "actor/pg_loss"})
    described = replace(
        version,
        engine=engine,
        key_names=names,
        removed_keys={_GONE: "it has nothing in its place"} if is_v1 else {},
        stale_keys=r"(custom_reward_function|sandbox_fusion|reward_model)\..*" if ignores_old_names and is_v1 else "",
        metrics=metrics,
        has_v1_trainer=is_v1,
        has_agent_loop=(mode or table.default(own_name(_MODE))) == "async",
        has_model_engine=has_model_engine,
    )
    return replace(described, support=dict(_cells(described)))


def _own_names(table: KeyTable) -> Iterator[tuple[str, str]]:
    for newest, others in _OTHER_NAMES.items():
        found = (name for name in (newest, *others) if table.has(name) or table.is_section(name.removesuffix(".*")))
        own = next(found, newest)
        if own != newest:
            yield newest.removesuffix("*"), own.removesuffix("*")
    if not table.has("ray_kwargs.ray_init.num_cpus"):
        yield "ray_kwargs.ray_init.", "ray_init."


def _cells(version: VerlVersion) -> Iterator[tuple[str, Support]]:
    """List the cells in which a tree differs from the newest release."""
    if "megatron" not in version.engines:
        yield from dict.fromkeys(MEGATRON_SPLITS, unsupported("FSDP only")).items()
        yield "backend.engine", exact("parsed", only=(None, "fsdp"))
        yield "optim.weight_decay", exact("parsed")
    if not version.has_model_engine:
        yield "algorithm.loss_aggregation", differs("read", "Averaged within each micro-batch")
        yield "algorithm.loss_divisor", differs("read", "Each micro-batch is summed")
    if not version.has_v1_trainer:
        yield "algorithm.minibatches", differs("read", "On several GPUs, a group can span two mini-batches")
        yield "algorithm.dynamic_sampling", differs("parsed", "By the entry point's own limit on redraws")
    if not version.has(f"{ROLLOUT}.seed"):
        yield "run.seed", differs("parsed", "Seeds only the data order")
    for key, name in _NEEDED_BY.items():
        is_fsdps = key in ("optim.adam_eps", "model.lora.rank")
        if not (version.has(name) or (is_fsdps and version.engine != "fsdp")):
            yield key, unsupported(f"It has no {name.removeprefix('actor_rollout_ref.')}")


def _recorded() -> list[str]:
    """List the releases that have a table: the default one, and then the others from the newest."""
    names = (file.name.removesuffix("-fsdp.txt") for file in _KEYS_FOLDER.glob("*-fsdp.txt"))
    return sorted(names, key=lambda name: (name == _TRAINED, numbers(name)), reverse=True)


VERSIONS = tuple(map(_release, _recorded()))


def version_of(run: Run) -> VerlVersion:
    version = choose(VERSIONS, run.backend.version, run.installed)
    return variant(version, version.engine_of(run), run.native_args)


def variant(version: VerlVersion, engine: str, native: Mapping[str, object]) -> VerlVersion:
    """Describe the parts of a tree that an engine and these native keys choose."""
    mode, workers = native.get(version.key_name(_MODE)), native.get(_WORKERS)
    if engine == version.engine and mode is None and workers is None:
        return version
    return _described(version, engine, str(mode or ""), str(workers or ""))


def is_fork(run: Run) -> bool:
    """Tell whether the user's code may have lifted a limit of verl's own."""
    return bool(run.backend.checkout or run.backend.entrypoint)


def native_keys(run: Run) -> NativeKeys:
    return NativeKeys(run, version_of(run))


def on_megatron(run: Run) -> bool:
    return version_of(run).engine == "megatron"


def inference_engine(run: Run) -> str:
    """Name the engine. A native key may name one that rlrun has no word for, if the run has code of its own."""
    own = native_keys(run).get(f"{ROLLOUT}.name") if is_fork(run) else None
    return run.rollout.engine or (own if isinstance(own, str) and own != "sglang" else "vllm")
