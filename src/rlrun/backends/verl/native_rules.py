"""Native keys that do not go with the rest of the run."""

from __future__ import annotations

from collections.abc import Iterator

from rlrun.backends.verl import layout, native
from rlrun.backends.verl.settings import ACTOR, REF, ROLLOUT
from rlrun.config.overrides import format_value
from rlrun.config.schema import Run
from rlrun.findings import Finding, error, warning

_WHOLE_CHECKPOINT = ("model", "optimizer", "extra")


def check(run: Run) -> Iterator[Finding]:
    for name, reason in _conflicts(run):
        message = f"{native.key(name)}={format_value(run.native_args[name])} {reason}. Use {native.removal(name)}."
        yield error("conflict", message, native.key(name))
    yield from _lengths(run)
    yield from _batches(run)
    yield from _checkpoints(run)


def _conflicts(run: Run) -> Iterator[tuple[str, str]]:
    """Each key that must go, and why."""
    given, rollout = run.native_args, run.rollout
    # verl/trainer/ppo/v1/trainer_base.py, _load_checkpoint.
    if given.get(name := "trainer.del_local_ckpt_after_load"):
        yield name, "deletes the checkpoint that a run resumes from, which may be its only one"
    # https://github.com/verl-project/verl/issues/7493
    is_fsdp1 = given.get(f"{ACTOR}.strategy", "fsdp") == "fsdp" and not layout.on_megatron(run)
    if is_fsdp1 and run.training_gpus > 1 and native.count(run, name := f"{ACTOR}.fsdp_config.fsdp_size") == 1:
        yield name, "keeps FSDP 1 from averaging gradients, so each GPU would train a model of its own"
    if layout.is_legacy(run):
        return
    if (run.algorithm.dynamic_sampling or rollout.asynchronous) and not given.get(name := "trainer.use_v1", True):
        yield name, "chooses a trainer that neither filters groups nor runs asynchronously"
    if given.get(name := "critic.enable") and not run.backend.entrypoint:
        yield name, "trains a critic, but the advantages come from each group's rewards"
    # verl/trainer/ppo/v1/trainer_base.py, _save_checkpoint: only Megatron's manager marks such a checkpoint as whole.
    if given.get(name := f"{ACTOR}.checkpoint.async_save") and not layout.on_megatron(run):
        yield name, "keeps FSDP's checkpoints from being marked as whole, so the run could never resume"
    # verl/trainer/ppo/v1/trainer_separate_async.py, __init__.
    if rollout.separate_gpus and given.get(name := f"{ROLLOUT}.checkpoint_engine.backend") == "naive":
        yield name, "cannot send weights to separate GPUs"
    has_pool = given.get("reward.reward_model.enable_resource_pool")
    if rollout.separate_gpus and given.get(name := "reward.reward_model.enable") and not has_pool:
        yield name, "shares the engines' GPUs, which separate ones never free"
    # verl/workers/config/rollout.py, RolloutConfig.__post_init__.
    gpus = rollout.engine_gpus * native.count(run, f"{ROLLOUT}.data_parallel_size", 1)
    if native.count(run, name := f"{ROLLOUT}.expert_parallel_size", 1) not in (1, gpus):
        yield name, f"must be 1 or {gpus}, which is rollout.engine_gpus x the engine's data_parallel_size"
    # verl/workers/config/engine.py, McoreEngineConfig.__post_init__.
    for engine in (f"{ACTOR}.megatron", f"{REF}.megatron"):
        limit = native.count(run, f"{engine}.max_seqlen_per_dp_cp_rank")
        if given.get(name := f"{engine}.dynamic_context_parallel") and not limit:
            yield name, "needs max_seqlen_per_dp_cp_rank beside it"
    # verl/utils/config.py, _validate_router_replay_config.
    is_recorded = given.get(f"{ACTOR}.megatron.router_replay.mode") == "R2"
    if is_recorded and given.get(name := "algorithm.rollout_correction.bypass_mode"):
        yield name, "skips the pass in which router_replay.mode=R2 records the routes"


def _lengths(run: Run) -> Iterator[Finding]:
    limits = layout.lengths(run)
    if limits is None:
        return
    longest, context = limits.total, run.model.architecture and run.model.architecture.context_tokens

    def at_least(name: str, tokens: int, why: str) -> Iterator[Finding]:
        if 0 < (given := native.count(run, name)) < tokens:
            message = f"{native.key(name)} is {given}, but {why}. Try {native.setting(name, tokens)}."
            yield error("budget-too-small", message, native.key(name), "rollout.max_response_tokens")

    # verl/utils/seqlen_balancing.py, rearrange_micro_batches.
    for role in (ROLLOUT, REF) if run.algorithm.uses_reference else (ROLLOUT,):
        if layout.token_budget(run):
            why = f"a sample may have {longest} tokens, and verl would fail when a long one turns up"
            yield from at_least(f"{role}.log_prob_max_token_len_per_gpu", layout.least_token_budget(run), why)
    window = f"{ROLLOUT}.max_model_len"
    if not context or longest <= context:
        yield from at_least(window, longest, f"a sample may have {longest} tokens, so responses would be cut short")
    # verl/workers/rollout/vllm_rollout/vllm_async_server.py, _validate_configs.
    is_stretched = any("override_config" in name or "hf_overrides" in name for name in run.native_args)
    if context and native.count(run, window) > context and not is_stretched:
        message = f"{native.key(window)} is more than the model's {context} tokens, so the engine would not start."
        yield error("bad-value", f"{message} Try {native.setting(window, context)}.", native.key(window))
    # In 0.4.1, verl/workers/rollout/vllm_rollout/vllm_rollout_spmd.py, vLLMRollout.__init__.
    is_chunked = run.native_args.get(f"{ROLLOUT}.enable_chunked_prefill", True)
    if layout.is_legacy(run) and layout.inference_engine(run) == "vllm" and is_chunked:
        why = f"verl {layout.LEGACY} wants room in vLLM for a sample of {longest} tokens"
        yield from at_least(f"{ROLLOUT}.max_num_batched_tokens", longest, why)


def _batches(run: Run) -> Iterator[Finding]:
    prompts = run.algorithm.prompts_per_step
    # verl/trainer/ppo/v1/trainer_base.py, fit, divides by the steps of an epoch.
    if native.count(run, name := "data.train_max_samples", prompts) < prompts:
        message = f"A step takes {prompts} prompts, but {native.key(name)} leaves {run.native_args[name]}."
        yield error("too-few-prompts", f"{message} Try {native.setting(name, prompts)}.", native.key(name))
    # The same file: prompts are submitted in whole fetches.
    is_read = not (layout.is_legacy(run) or run.backend.entrypoint or layout.fetches_prompts_singly(run))
    if is_read and prompts % native.count(run, name := "data.gen_batch_size", 1):
        message = f"{native.key(name)}={run.native_args[name]} must divide the {prompts} prompts of a step."
        yield error("batch-not-divisible", f"{message} Use {native.removal(name)}.", native.key(name))


def _checkpoints(run: Run) -> Iterator[Finding]:
    for name in (f"{ACTOR}.checkpoint.{action}_contents" for action in ("save", "load")):
        parts = run.native_args.get(name)
        if isinstance(parts, list) and (missing := [part for part in _WHOLE_CHECKPOINT if part not in parts]):
            message = (
                f"{native.key(name)} lacks {' and '.join(missing)}, so a run that is resumed or extended would not go "
                f"on as it was. Use {native.setting(name, [*parts, *missing])}."
            )
            yield warning("partial-checkpoint", message, native.key(name))
