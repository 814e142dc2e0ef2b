"""verl's keys as a Run: the inverse of `translate`."""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import partial
from typing import Any

from rlrun.backends.importing import ImportState, Reader, whole
from rlrun.backends.native.syntax import followed_defaults, resolve_references
from rlrun.backends.native.version import choose
from rlrun.backends.verl import placement, translate
from rlrun.backends.verl.backend import BACKEND
from rlrun.backends.verl.versions import ACTOR, ADAM_DEFAULTS, MODEL, REF, ROLLOUT, VERSIONS, VerlVersion, variant

_OWN_SECTIONS = re.compile(r"\+*(actor_rollout_ref\.|algorithm\.adv_estimator=)")
_CONFIGS = {"ppo_trainer": "fsdp", "ppo_megatron_trainer": "megatron"}
_CHOOSES_ENGINE = re.compile(r"-|model_engine|ppo_|.*actor\.strategy=")
_OLDER_FSDP_NAMES = {
    f"{ACTOR}.ulysses_sequence_parallel_size": "model.parallel.context",
    f"{ACTOR}.optim.warmup_style": "optim.schedule",
}
_CORRECTION = "algorithm.rollout_correction.rollout_is"
_OUTSIDE_THE_CONFIG = {
    f"{ACTOR}.optim.betas": [0.9, 0.999],
    **ADAM_DEFAULTS,
    f"{ROLLOUT}.name": "vllm",
}
"""The optimisers' own defaults, and the engine of every release that had a default one."""
_OF_OLD_RELEASES = re.compile(r"fsdp_config\.grad_offload$|micro_batch_size$")


class VerlReader(Reader):
    """Reads a call of `main_ppo`, or of a fork's module that takes its keys."""

    backend = BACKEND
    own_configs = tuple(_CONFIGS)

    def recognises(self, entrypoint: str, words: Sequence[str]) -> bool:
        if re.search(r"main_(generation|eval)|sft_trainer", entrypoint):
            return False
        return entrypoint == VERSIONS[0].entrypoint or any(map(_OWN_SECTIONS.match, words))

    def version(self, entrypoint: str, words: Sequence[str]) -> str:
        return self.fitting(entrypoint, words)[0]

    def fitting(self, entrypoint: str, words: Sequence[str]) -> Sequence[str]:
        names = [word.partition("=")[0] for word in words if "=" in word and not word.startswith("-")]
        on_megatron = any("megatron" in word for word in words if _CHOOSES_ENGINE.match(word))
        engine = "megatron" if on_megatron else "fsdp"

        def misfits(version: VerlVersion) -> int:
            older = [name for name in names if _is_from_older_release(name, version)]
            # Hydra refuses a `+` before a key that the config has, and its lack before any other.
            plain, table = (name for name in names if not name.startswith("++")), version.table(engine)
            refused = [name for name in plain if table.is_in_config(name.lstrip("+")) == name.startswith("+")]
            return len(older) + len(refused)

        counts = {version.name: misfits(version) for version in VERSIONS if engine in version.engines}
        return [name for name, count in counts.items() if count == min(counts.values())]

    def read(self, state: ImportState, version: str) -> None:
        release = choose(VERSIONS, version, state.installed)
        state.begin(release, {})  # The defaults depend on the engine.
        engine = "megatron" if _on_megatron(state) else "fsdp"
        release = variant(release, engine if engine in release.engines else release.engine, state.args)
        state.begin(release, _defaults(release))
        resolve_references(state.args, state.defaults)
        if state.installed:
            followed = followed_defaults(release.keys, state.args)
            state.defaults |= {name: value for name, value in followed.items() if value is not None}
            unknown = release.keys.references.keys() - followed.keys() - state.args.keys()
            state.mark_changed("its default in this tree needs more than the config to work out", *unknown)
        if state.entrypoint != release.entrypoint:
            state.values["backend.entrypoint"] = state.entrypoint
        # A key that the tree lacks means nothing to verl's own code, and stays as it is for the fork's.
        forks_own = {
            name: value for name, value in state.args.items() if state.installed and not release.keys.has(name)
        }
        for name in forks_own:
            del state.args[name]
        gone = (name for name in state.args if name.endswith("fsdp_config.grad_offload") and not release.has(name))
        state.mark_equivalent("since verl 0.3, gradients are offloaded with the parameters", *gone)
        state.rename(translate.RENAMES)
        _loggers(state)
        _inputs(state, release)
        _placement(state)
        if release.engine == "megatron":
            _megatron(state)
        else:
            _fsdp(state, release)
        _advantages(state, release)
        _loss(state, release)
        _native_algorithm(state, release)
        _batches(state, release)
        _generation(state, release)
        _overlong_penalty(state, release)
        _steps(state, release)
        state.args |= forks_own
        state.remarks = {name: remark for name, remark in state.remarks.items() if name not in forks_own}


def _is_from_older_release(name: str, release: VerlVersion) -> bool:
    is_stale = re.fullmatch(release.stale_keys, name.lstrip("+"))
    return bool(is_stale or (release.has_model_engine and _OF_OLD_RELEASES.search(name)))


def _defaults(release: VerlVersion) -> dict[str, Any]:
    # The table does not tell a default of null from a reference. Many scripts restate this one.
    recorded = release.keys.defaults
    known = {name: value for name, value in recorded.items() if value is not None or name == "trainer.default_hdfs_dir"}
    implied = {name: value for name, value in release.without_key.items() if not (release.has(name) or callable(value))}
    return {release.key_name(name): value for name, value in (_OUTSIDE_THE_CONFIG | implied).items()} | known


def _on_megatron(state: ImportState) -> bool:
    config = str(state.typed("--config-name")).removesuffix(".yaml")
    if config in _CONFIGS:
        state.mark_equivalent("rlrun chooses verl's own config by backend.engine", "--config-name", "--config-path")
    return "megatron" in (_CONFIGS.get(config), state["model_engine"], state[f"{ACTOR}.strategy"])


def _loggers(state: ImportState) -> None:
    name, given = "trainer.logger", state.typed("trainer.logger")
    loggers = given if isinstance(given, list) else [given]
    if given is None:
        state.mark_equivalent("verl's default also logs to W&B; for that, set wandb.project", name)
    elif not {"console", "file"} & set(map(str, loggers)):
        state.companions[name] = [*loggers, "console"]
        state.mark_equivalent("rlrun reads the metrics from the console", name)


def _inputs(state: ImportState, release: VerlVersion) -> None:
    state.derive("model.path", lambda: state.text(f"{MODEL}.path"))
    for key, name in translate.DATA.items():
        state.one_file(key, name)
    state.derive("rollout.max_prompt_tokens", lambda: state["data.max_prompt_length"])
    if f"{ROLLOUT}.response_length" in state:  # It is this one that limits a response.
        state.assume("data.max_response_length", state.text(f"{ROLLOUT}.response_length"))
    state.derive("rollout.max_response_tokens", lambda: state["data.max_response_length"])
    for name, twin in (("prompt_length", "data.max_prompt_length"), ("response_length", "data.max_response_length")):
        if state.typed(f"{ROLLOUT}.{name}") == state.text(twin):
            state.mark_equivalent(f"verl takes it from {twin}", f"{ROLLOUT}.{name}")
    if state.text("data.truncation") == "error" and not state.installed:
        reason = "a prompt that is too long is left out, where verl would fail"
        state.assume("data.filter_overlong_prompts", True)
        state.mark_equivalent(reason, "data.filter_overlong_prompts")
        if state.entrypoint == release.entrypoint:
            state.mark_equivalent("it is verl's default, and no prompt is left for it to refuse", "data.truncation")
    # Where the data's order is left to chance, the Run takes the seed of the sampling.
    state.assume("data.seed", release.keys.default("data.seed") or state.text(f"{ROLLOUT}.seed"))
    state.derive("run.seed", lambda: state.first("data.seed", f"{ACTOR}.megatron.seed", "data.seed") or 0)
    if "data.seed" in state.unmapped:
        state.unmapped.discard("data.seed")
        state.mark_changed("run.seed cannot have this value, so the data come in another order", "data.seed")
    elif state.text("data.seed") is None:
        state.mark_equivalent(
            "the script leaves the data's order to torch, and the run takes it from run.seed", "data.seed"
        )


def _advantages(state: ImportState, release: VerlVersion) -> None:
    # With one sample a prompt, it is a fork that draws the others, by a key of its own.
    is_alone = state.known_is("algorithm.group_size", 1)
    words = {own: name for own, name in translate.ESTIMATORS.items() if not (is_alone and own == "leave_one_out")}
    state.derive("algorithm.baseline", lambda: state.key_for(words, translate.ESTIMATOR))
    baseline = state.values.get("algorithm.baseline")
    if baseline in ("leave_one_out", "batch_mean", "critic"):
        state.values["algorithm.normalize_by_std"] = baseline != "leave_one_out"
    else:
        state.rename({"algorithm.norm_adv_by_std_in_grpo": "algorithm.normalize_by_std"})
    switch, beta = "algorithm.use_kl_in_reward", "algorithm.kl_ctrl.kl_coef"
    if not release.has(switch):
        state.assume(switch, not state.text(f"{ACTOR}.use_kl_loss"))
    state.derive("algorithm.kl_reward_beta", lambda: state[beta] if state[switch] else 0.0)
    if state.text(beta) == 0:
        state.mark_equivalent("a coefficient of 0 turns it off", switch)
    is_unused = state.text(beta) and not (state.text(switch) or state.text(f"{ACTOR}.use_kl_loss"))
    if beta in state and switch not in state and is_unused:
        message = (
            f"The script sets {beta} without {switch}, so this verl ignores it. Up to 0.3.0, verl took that KL off the "
            "reward."
        )
        state.suggest("ignored-key", message, {"algorithm.kl_reward_beta": state.text(beta)})
    if release.has("algorithm.filter_groups.enable"):
        state.derive("algorithm.dynamic_sampling", lambda: bool(state["algorithm.filter_groups.enable"]))


def _loss(state: ImportState, release: VerlVersion) -> None:
    state.derive("algorithm.policy_loss", lambda: state.key_for(translate.LOSSES, f"{ACTOR}.policy_loss.loss_mode"))
    is_ppo = state.values.get("algorithm.policy_loss", "ppo") == "ppo"  # Or native.
    state.derive("algorithm.dual_clip", lambda: state.positive(f"{ACTOR}.clip_ratio_c") if is_ppo else None)
    both = f"{ACTOR}.clip_ratio"
    for side, key in (("low", "algorithm.clamp_eps_lower"), ("high", "algorithm.clamp_eps_upper")):
        if state.text(f"{both}_{side}") is None:
            state.assume(f"{both}_{side}", state.text(both))
            state.derive(key, lambda: state[both])
    if release.has(f"{both}_high"):
        state.mark_equivalent("verl's config has clip_ratio_low and clip_ratio_high, which replace it", both)
    if both in state and state.text(both) not in (0.2, state.text(f"{both}_low"), state.text(f"{both}_high")):
        message = f"{both} does nothing, as clip_ratio_low and clip_ratio_high have defaults of their own."
        meant = dict.fromkeys(("algorithm.clamp_eps_lower", "algorithm.clamp_eps_upper"), state.text(both))
        state.suggest("ignored-key", message, meant)

    switch, beta, kind = (f"{ACTOR}.{name}" for name in ("use_kl_loss", "kl_loss_coef", "kl_loss_type"))
    state.derive("algorithm.kl_beta", lambda: state[beta] if state[switch] else 0.0)
    if state.text(beta) == 0:
        reason = "with a coefficient of 0, the reference model is not loaded and its KL not logged"
        state.mark_equivalent(reason, switch)
    if state.values.get("algorithm.kl_beta") != 0:
        names = {native: own for own, native in translate.KL_TYPES.items()}
        state.derive(
            "algorithm.kl_estimator", lambda: state[kind] if state[kind] in translate.KL_TYPES else names[state[kind]]
        )
        if state.text(kind) in translate.KL_TYPES:
            state.mark_equivalent("verl has two names for this estimator", kind)

    mode, scale = f"{ACTOR}.loss_agg_mode", f"{ACTOR}.loss_scale_factor"
    is_sum = state.text(mode) == "seq-mean-token-sum"
    state.derive(
        "algorithm.loss_aggregation", lambda: "constant" if is_sum else state.key_for(translate.AGGREGATIONS, mode)
    )
    if state.values.get("algorithm.loss_aggregation") == "constant":
        state.assume(scale, state.text("data.max_response_length"))
        state.derive("algorithm.loss_divisor", lambda: 1 if is_sum else state[scale])
    if release.has(_CORRECTION) and state.text(_CORRECTION):
        state.derive("algorithm.tis_cap", lambda: {"token": state[f"{_CORRECTION}_threshold"]}[state[_CORRECTION]])


def _native_algorithm(state: ImportState, release: VerlVersion) -> None:
    """Hand the advantages or the loss to native keys, if any of their keys has a value that no Run key gives."""
    if state.values.get("algorithm.kl_reward_beta"):
        usual = {"algorithm.kl_ctrl.type": ("fixed",), "algorithm.kl_penalty": ("kl", "k1")}
        state.unmapped |= {name for name, values in usual.items() if state.text(name) not in values}
        state.mark_equivalent("verl has two names for this estimator", "algorithm.kl_penalty")
    if state.text("critic.enable") and state.values.get("algorithm.baseline") != "critic":
        state.unmapped.add(translate.ESTIMATOR)
    for key, (chief, *others) in BACKEND.native.algorithm_keys.items():
        unusual = [name for name in (chief, *others) if name in state.unmapped and state.text(name) is not None]
        if unusual:
            state.values[key] = "native"
            state.companions |= {name: state.text(name) for name in (chief, *unusual) if release.has(name)}


def _overlong_penalty(state: ImportState, release: VerlVersion) -> None:
    buffer, limit = "reward.reward_kwargs.overlong_buffer_cfg", "reward.reward_kwargs.max_resp_len"
    is_on = state.text("reward.reward_manager.name") == "dapo" and state.text(f"{buffer}.enable") is True
    has_one_turn = state.values.get("rollout.max_turns") == 1
    is_plain = has_one_turn and state.text(limit) == state.text("data.max_response_length")
    if release.has(limit) and is_on and is_plain and state.text(f"{buffer}.penalty_factor"):
        state.derive("algorithm.overlong_fraction", lambda: state[f"{buffer}.len"] / state[limit])
        state.derive("algorithm.overlong_penalty", lambda: state[f"{buffer}.penalty_factor"])
        state.mark_equivalent("it only logs", f"{buffer}.log")


def _batches(state: ImportState, release: VerlVersion) -> None:
    def minibatches() -> int:
        each = 1 if release.has("@minibatch_in_prompts") else state.known("algorithm.group_size")
        return whole(state["data.train_batch_size"] * each, state[translate.MINIBATCH])

    state.derive("algorithm.minibatches", minibatches)
    if translate.MINIBATCH in state.unmapped:
        state.values["algorithm.minibatches"] = 1  # Otherwise a preset's would count.
        state.companions[translate.MINIBATCH] = state.text(translate.MINIBATCH)
    dynamic, micro = f"{ACTOR}.use_dynamic_bsz", f"{ACTOR}.ppo_micro_batch_size"

    def on_each_gpu(name: str) -> Any:
        """Return the samples on one GPU. The older spelling counts those of all."""
        if state.text(name) is None:
            return state[f"{name}_per_gpu"]
        gpus = state["trainer.nnodes"] * state["trainer.n_gpus_per_node"]
        return max(1, state[name] * state.known("model.parallel.context") // gpus)

    state.derive(
        "optim.micro_batch_tokens", lambda: state[f"{ACTOR}.ppo_max_token_len_per_gpu"] if state[dynamic] else None
    )
    state.derive("optim.micro_batch_size", lambda: None if state[dynamic] else on_each_gpu(micro))
    state.mark_equivalent("rlrun writes the size for each GPU, which verl derives from it", micro)
    if not state.installed:
        names = (f"{role}.log_prob_use_dynamic_bsz" for role in (ROLLOUT, REF))
        state.mark_equivalent("it only sizes a forward pass, and follows the actor's", *names)


def _fsdp(state: ImportState, release: VerlVersion) -> None:
    renames = {name: key for name, key in translate.FSDP_RENAMES.items() if release.has(name)}
    state.rename(renames)
    if release.has_model_engine:  # It still reads the older spellings.
        state.rename(_OLDER_FSDP_NAMES)
        state.mark_equivalent("this verl has a newer name for it", *_OLDER_FSDP_NAMES, f"{ACTOR}.grad_clip")
        for name, key in (*renames.items(), (translate.REFERENCE_SPLIT, "model.parallel.context")):
            if key in (*_OLDER_FSDP_NAMES.values(), "optim.adam_eps"):
                state.assume(name, state.values.get(key))
        state.mark_equivalent("the reference model is split as the actor is", f"{REF}.ulysses_sequence_parallel_size")
    else:
        state.mark_equivalent("this verl has a newer name for it", f"{ACTOR}.optim.warmup_style")
        if f"{ACTOR}.optim.warmup_style" in state:
            state.rename({f"{ACTOR}.optim.warmup_style": "optim.schedule"})
            state.assume(f"{ACTOR}.optim.lr_scheduler_type", state.values.get("optim.schedule"))
    state.lora_alpha(f"{MODEL}.lora_alpha")
    state.derive("optim.adam_beta1", lambda: state[f"{ACTOR}.optim.betas"][0])
    state.derive("optim.adam_beta2", lambda: state[f"{ACTOR}.optim.betas"][1])
    clip = f"{ACTOR}.grad_clip" if f"{ACTOR}.grad_clip" in state else f"{ACTOR}.optim.clip_grad"
    state.derive("optim.grad_clip", lambda: state.positive(clip) if state[clip] else 0)
    state.assume(f"{ACTOR}.optim.clip_grad", state.text(clip))


def _megatron(state: ImportState) -> None:
    state.values["backend.engine"] = "megatron"
    state.assume("model_engine", "megatron")
    state.rename(translate.MEGATRON_RENAMES)
    state.lora_alpha(f"{MODEL}.lora.alpha")
    state.derive("optim.grad_clip", lambda: state.positive(f"{ACTOR}.optim.clip_grad"))
    recompute = f"{ACTOR}.megatron.override_transformer_config.recompute"
    parts = [state.text(f"{recompute}_{part}") for part in ("granularity", "method", "num_layers")]
    state.values["model.recompute"] = parts == ["full", "uniform", 1]
    ignored = (f"{ACTOR}.grad_clip", f"{ACTOR}.optim.betas", f"{ACTOR}.ulysses_sequence_parallel_size")
    state.mark_equivalent("the Megatron engine does not read it", f"{MODEL}.enable_gradient_checkpointing", *ignored)


def _generation(state: ImportState, release: VerlVersion) -> None:
    has_loop = release.has_agent_loop
    state.derive("rollout.engine", lambda: {"vllm": None, "sglang": "sglang"}[state[translate.ENGINE]])
    if translate.ENGINE in state.unmapped:
        state.companions[translate.ENGINE] = state.text(translate.ENGINE)
    samples, temperature = f"{ROLLOUT}.val_kwargs.do_sample", f"{ROLLOUT}.val_kwargs.temperature"
    state.derive("rollout.eval_temperature", lambda: state[temperature] if state[samples] or has_loop else 0.0)
    if has_loop or not state.text(temperature):
        state.mark_equivalent("the temperature alone decides whether an evaluation samples", samples)
    elif state.text(samples) is False:
        message = f"{temperature} does nothing without val_kwargs.do_sample=True: evaluations are greedy."
        state.suggest("ignored-key", message, {"rollout.eval_temperature": state.text(temperature)})

    switch, limit = f"{ROLLOUT}.multi_turn.enable", f"{ROLLOUT}.multi_turn.max_assistant_turns"
    loop = state.text(f"{ROLLOUT}.agent.default_agent_loop")

    has_limit = state.text(limit) not in (None, 1)
    has_turns = state.text(switch) or (has_loop and (loop not in (None, "single_turn_agent") or has_limit))
    is_limited = has_limit and (state.text(switch) or release.has_v1_trainer)
    if has_turns and is_limited:
        state.derive("rollout.max_turns", lambda: state[limit])
        state.derive(
            "rollout.max_total_tokens", lambda: state["data.max_prompt_length"] + state["data.max_response_length"]
        )
    elif release.has(switch) and (has_turns or (has_loop and state.installed)):
        # In an agent loop a row can choose its own agent, so only a script with no tree is taken for one turn.
        state.companions[switch] = bool(state.text(switch))
    else:
        state.assume(limit, 1)
    if release.has_v1_trainer and switch not in state.companions:
        state.mark_equivalent("the agent loop and its limit decide on the turns", switch)


def _placement(state: ImportState) -> None:
    mode = "trainer.v1.trainer_mode"

    def separate() -> Any:
        is_separate = state[mode] == "separate_async"
        return state[f"{ROLLOUT}.nnodes"] * state[f"{ROLLOUT}.n_gpus_per_node"] if is_separate else 0

    pools = [section for switch, section in placement.OWN_POOLS.items() if state.text(switch) is True]

    def reserved() -> int:
        return sum(state[f"{pool}.nnodes"] * state[f"{pool}.n_gpus_per_node"] for pool in pools)

    state.place(lambda: state["trainer.nnodes"], lambda: state["trainer.n_gpus_per_node"], separate, reserved=reserved)
    for name in (f"{pool}.{size}" for pool in pools for size in ("nnodes", "n_gpus_per_node")):
        state.companions[state.key_name(name)] = state.text(name)
    for key in ("rollout.asynchronous", "rollout.partial"):
        state.derive(key, lambda: state[mode] in ("colocate_async", "separate_async"))


def _steps(state: ImportState, release: VerlVersion) -> None:
    steps, epochs = "trainer.total_training_steps", "trainer.total_epochs"
    if state.text("trainer.val_only") is True:
        state.derive("run.steps", lambda: int(not state["trainer.val_only"]))
        state.mark_equivalent("the run only evaluates", steps, epochs, "trainer.save_freq")
    elif state.text(steps) is not None:
        state.derive("run.steps", lambda: state[steps] - (not release.has("@takes_last_step")))
        passes, total = state.text(epochs), state.text(steps)
        if isinstance(passes, int) and (state.installed or (isinstance(total, int) and passes < total)):
            state.companions[epochs] = passes  # verl stops at the nearer of the two.
        else:
            state.length_by_steps(steps, epochs)
    else:
        state.derive("run.epochs", lambda: state[epochs])
    ratio, count = f"{ACTOR}.optim.lr_warmup_steps_ratio", f"{ACTOR}.optim.lr_warmup_steps"

    def warmup() -> Any:
        if state.positive(count) or not state[ratio]:
            updates = state.known("algorithm.minibatches") if state.known("rollout.separate_gpus") else 1
            return whole(state.positive(count) or 0, updates)
        return int(state[ratio] * state[steps])

    is_share = state.text(ratio) and not (isinstance(state.text(count), int) and state.text(count) > 0)
    if is_share and (state.installed or state.text(steps) is None):
        state.values["optim.warmup_steps"], state.companions[ratio] = 0, state.text(ratio)
    else:
        state.derive("optim.warmup_steps", warmup)
        state.mark_equivalent("rlrun writes the warm-up in steps", ratio, count)
    for name, key in (("test_freq", "run.eval_every"), ("save_freq", "run.save_every")):
        state.derive(key, partial(state.positive, f"trainer.{name}"))
    kept, only_newest = "trainer.max_actor_ckpt_to_keep", "trainer.remove_previous_ckpt_in_save"
    state.derive("run.keep_checkpoints", lambda: 1 if state[only_newest] else state.positive(kept))
    if state.values.get("run.eval_every", 1) is None:
        state.mark_equivalent("0 and -1 both mean never", "trainer.test_freq")
    if state.values.get("run.save_every", 1) is None:
        state.mark_equivalent("rlrun saves once, at the end", "trainer.save_freq")
    state.resumes_itself("trainer.resume_mode", "trainer.resume_from_path")
    state.mark_equivalent("rlrun removes the older checkpoints itself", kept, only_newest)


READER = VerlReader()
