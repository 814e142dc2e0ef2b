"""What verl would refuse, or fail on after it has loaded the model."""

from __future__ import annotations

import re
from collections.abc import Iterator

from rlrun.backends import checks
from rlrun.backends.base import Facts
from rlrun.backends.checks import Part, check_split, data_parallel
from rlrun.backends.mapping import LENGTH_KEYS
from rlrun.backends.mcore import checks as mcore_checks
from rlrun.backends.verl import placement, translate
from rlrun.backends.verl.lengths import lengths
from rlrun.backends.verl.versions import (
    ACTOR,
    MEGATRON_SPLITS,
    MODEL,
    REF,
    ROLLOUT,
    inference_engine,
    is_fork,
    native_keys,
    on_megatron,
    version_of,
)
from rlrun.config.overrides import assignment, removal
from rlrun.config.schema import Run
from rlrun.findings import Finding, Level, error, finding, warning

MAX_VLLM_LORA_RANK = 512
"""verl/workers/rollout/vllm_rollout/utils.py, get_vllm_max_lora_rank."""
_PARTNERS = (
    *("multi_turn.tool_config_path", "multi_turn.function_tool_path", "multi_turn.interaction_config_path"),
    *("agent.default_agent_loop", "agent.agent_loop_config_path"),
)
"""The keys that give the model something to take turns with."""
_WHOLE_CHECKPOINT = ("model", "optimizer", "extra")


def check(run: Run, facts: Facts) -> Iterator[Finding]:
    yield from _lengths(run)
    yield from _native_lengths(run)
    yield from _native_batches(run)
    yield from _checkpoint_contents(run)
    yield from _training(run, facts)
    yield from _lora(run)
    yield from _turns(run)
    yield from _asynchrony(run)
    yield from _ray(run)
    yield from checks.check_cuda(run, "verl")
    if run.hardware.device == "cuda" and run.training_gpus > 0:
        # verl's `validate_config` checks a part of this, and none of it under a token budget.
        yield from _placement(run)
        yield from _megatron_splits(run) if on_megatron(run) else _fsdp_splits(run)
        if not translate.has_larger_minibatch(run):
            yield from _batches(run)


def _lengths(run: Run) -> Iterator[Finding]:
    rollout, limits = run.rollout, lengths(run)
    prompt_key, response_key, total_key = LENGTH_KEYS
    if limits is None:
        prompt, response = rollout.max_prompt_tokens or 1024, rollout.max_response_tokens or 4096
        message = "verl needs one limit for prompts and another for responses, and these do not follow from the run's."
        fix = [f"{prompt_key}={prompt}", f"{response_key}={response}"]
        if rollout.max_total_tokens:
            fix.append(f"{total_key}=null")
        yield error("no-length-limit", message, *LENGTH_KEYS, fix=fix)
    elif run.optim.micro_batch_tokens and run.optim.micro_batch_tokens < translate.least_token_budget(run):
        # verl/utils/seqlen_balancing.py, rearrange_micro_batches.
        message = (
            f"A sample may have {limits.total} tokens, which do not fit in "
            f"optim.micro_batch_tokens={run.optim.micro_batch_tokens}; verl would fail when a long one turns up."
        )
        fix = [f"optim.micro_batch_tokens={translate.least_token_budget(run)}"]
        yield error("budget-too-small", message, "optim.micro_batch_tokens", prompt_key, response_key, fix=fix)
    context = run.model.architecture and run.model.architecture.context_tokens
    if limits and context and limits.total > context:
        prompt = min(limits.prompt, context // 2)
        message = (
            f"A sample may have {limits.total} tokens, but the model was made for {context}, where the engine stops or "
            "refuses to start."
        )
        fix = [f"{prompt_key}={prompt}", f"{response_key}={(context - prompt) // rollout.max_turns}"]
        yield warning("longer-than-context", message, prompt_key, response_key, fix=fix)


def _training(run: Run, facts: Facts) -> Iterator[Finding]:
    algorithm, optim, version = run.algorithm, run.optim, version_of(run)
    if optim.schedule == "linear" and not on_megatron(run) and not version.keys.choices(f"{ACTOR}.optim.warmup_style"):
        message = "verl's FSDP engine has no linear schedule."
        keys = ("optim.schedule", "backend.engine")
        yield error("unsupported", message, *keys, fix=["optim.schedule=cosine"], otherwise="backend.engine=megatron")
    if on_megatron(run):
        yield from mcore_checks.check_warmup(run, facts.steps)
    if algorithm.baseline == "critic" and not algorithm.normalize_by_std:
        message = "verl always divides a critic's advantages by their standard deviation."
        keys = ("algorithm.normalize_by_std", "algorithm.baseline")
        yield error("unsupported", message, *keys, fix=["algorithm.normalize_by_std=true"])
    if optim.warmup_steps and not (run.run.steps or version.has(f"{ACTOR}.optim.lr_warmup_steps")):
        message = f"{version.title} counts its warm-up as a share of the steps, which a run in epochs does not give."
        otherwise = f"{native_keys(run).key(translate.WARMUP_SHARE)}=SHARE with it"
        yield error("unsupported", message, "optim.warmup_steps", fix=["optim.warmup_steps=0"], otherwise=otherwise)
    if translate.may_end_early(run):
        key = native_keys(run).key(translate.EPOCHS)
        message = f"If {key} ends before run.steps, verl stops there, and does not save or evaluate its last step."
        yield warning("partial-checkpoint", message, key, "run.steps", fix=[removal(key)], otherwise="run.epochs alone")
    if not version.has("@marks_checkpoints"):
        message = f"{version.title} cannot resume: a run that is stopped or requeued starts over, and is not exported."
        yield warning("partial-checkpoint", message, "run.save_every")


def _lora(run: Run) -> Iterator[Finding]:
    rank, engine, version = run.model.lora.rank, inference_engine(run), version_of(run)
    if engine == "vllm" and rank > MAX_VLLM_LORA_RANK:
        message = f"model.lora.rank={rank} is more than vLLM serves."
        yield error("bad-value", message, "model.lora.rank", fix=[f"model.lora.rank={MAX_VLLM_LORA_RANK}"])
    elif engine == "sglang" and rank and not (version.has_agent_loop or is_fork(run)):
        message = f"{version.title} sends LoRA adapters to vLLM only."
        yield error("unsupported", message, "model.lora.rank", "rollout.engine", fix=["rollout.engine=vllm"])


def _turns(run: Run) -> Iterator[Finding]:
    turns, version = run.rollout.max_turns, version_of(run)
    if turns == 1 or run.backend.entrypoint or (run.installed and is_fork(run)):
        return
    if not any(f"{ROLLOUT}.{name}" in native_keys(run) for name in _PARTNERS):
        message = f"rollout.max_turns={turns}, but nothing would answer the model's first turn."
        tools = native_keys(run).key(f"{ROLLOUT}.{_PARTNERS[0]}")
        fix = ["rollout.max_turns=1"]
        yield error("no-tools", message, "rollout.max_turns", fix=fix, otherwise=f"name the tools' file in {tools}")
    if not version.has_agent_loop and (run.rollout.engine != "sglang" or run.algorithm.baseline != "group_mean"):
        message = f"{version.title} takes several turns only with SGLang and the group's mean."
        keys = ("rollout.max_turns", "rollout.engine", "algorithm.baseline")
        yield error("unsupported", message, *keys, fix=["rollout.engine=sglang", "algorithm.baseline=group_mean"])


def _asynchrony(run: Run) -> Iterator[Finding]:
    rollout = run.rollout
    wanted = rollout.asynchronous or rollout.partial or rollout.separate_gpus
    off = [key for key in ("rollout.asynchronous", "rollout.partial") if not run.value(key)]
    if wanted and off and version_of(run).has_v1_trainer:
        message = "On verl, asynchronous and partial rollouts come together, and separate GPUs need both."
        keys = ("rollout.asynchronous", "rollout.partial", "rollout.separate_gpus")
        yield error("unsupported", message, *keys, fix=[f"{key}=true" for key in off])


def _native_lengths(run: Run) -> Iterator[Finding]:
    limits, native = lengths(run), native_keys(run)
    if limits is None:
        return
    longest, context = limits.total, run.model.architecture and run.model.architecture.context_tokens

    def at_least(name: str, tokens: int, why: str, level: Level = "error") -> Iterator[Finding]:
        if 0 < native.count(name) < tokens:
            message, fix = f"{native.key(name)} is {native.get(name)}, but {why}.", [native.assignment(name, tokens)]
            yield finding(level, "budget-too-small", message, native.key(name), "rollout.max_response_tokens", fix=fix)

    if translate.token_budget(run):  # verl/utils/seqlen_balancing.py, rearrange_micro_batches.
        why = f"a sample may have {longest} tokens, and verl would fail when a long one turns up"
        for role in translate.scoring_roles(run):
            yield from at_least(f"{role}.log_prob_max_token_len_per_gpu", translate.least_token_budget(run), why)
    window = f"{ROLLOUT}.max_model_len"
    if not context or longest <= context:
        why = f"a sample may have {longest} tokens, so responses would be cut short"
        yield from at_least(window, longest, why, "warning" if run.backend.checkout else "error")
    # verl/workers/rollout/vllm_rollout/vllm_async_server.py, _validate_configs.
    is_stretched = any("override_config" in name or "hf_overrides" in name for name in run.native_args)
    if context and native.count(window) > context and not is_stretched:
        message = f"{native.key(window)} is more than the model's {context} tokens, so the engine would not start."
        yield error("bad-value", message, native.key(window), fix=[native.assignment(window, context)])
    version, is_chunked = version_of(run), native.get(f"{ROLLOUT}.enable_chunked_prefill", True)
    is_checked = version.has("@batches_whole_samples") and not version.has_agent_loop
    if is_checked and inference_engine(run) == "vllm" and is_chunked:
        why = f"{version.title} wants room in vLLM for a sample of {longest} tokens"
        yield from at_least(f"{ROLLOUT}.max_num_batched_tokens", longest, why)


def _native_batches(run: Run) -> Iterator[Finding]:
    prompts, native = run.algorithm.prompts_per_step, native_keys(run)
    # verl/trainer/ppo/v1/trainer_base.py, fit, divides by the steps of an epoch.
    name = "data.train_max_samples"
    if native.count(name, prompts) < prompts:
        message = f"A step takes {prompts} prompts, but {native.key(name)} leaves {native.get(name)}."
        yield error("too-few-prompts", message, native.key(name), fix=[native.assignment(name, prompts)])
    # The same file submits prompts in whole fetches. To refill a batch exactly, it sets their size to 1.
    name = "data.gen_batch_size"
    refills = run.algorithm.dynamic_sampling or run.rollout.asynchronous
    refills = refills or native.get("trainer.v1.sampler.sync_refill_failed_groups")
    if version_of(run).has_v1_trainer and not (run.backend.entrypoint or refills) and prompts % native.count(name, 1):
        message = f"{native.key(name)}={native.get(name)} must divide the {prompts} prompts of a step."
        yield error("batch-not-divisible", message, native.key(name), fix=[native.removal(name)])


def _checkpoint_contents(run: Run) -> Iterator[Finding]:
    native = native_keys(run)
    for name in (f"{ACTOR}.checkpoint.{action}_contents" for action in ("save", "load")):
        parts = native.get(name)
        missing = [part for part in _WHOLE_CHECKPOINT if isinstance(parts, list) and part not in parts]
        if missing:
            message = f"{native.key(name)} lacks {' and '.join(missing)}, so the run could not resume as it was."
            fix = [native.assignment(name, [*parts, *missing])]
            yield warning("partial-checkpoint", message, native.key(name), fix=fix)


def _ray(run: Run) -> Iterator[Finding]:
    """Check what verl asks of Ray. verl checks only the total of GPUs, and waits for ever for anything else."""
    native, gpus, has_cluster = native_keys(run), run.hardware.gpus, run.launcher.properties.has_ray_cluster
    name = f"{placement.RAY_INIT}.num_gpus"
    if run.hardware.nodes > 1 or has_cluster:
        yield from _joining_ray(run)
    elif 0 < native.count(name) < gpus:
        message = f"{native.key(name)}={native.get(name)} gives Ray fewer GPUs than the run's {gpus}."
        fix = [native.assignment(name, gpus)]
        yield error("ray-too-small", message, native.key(name), "hardware.gpus_per_node", fix=fix)
    if not has_cluster:
        yield from _ray_cpus(run)
        yield from _own_pools(run)


def _own_pools(run: Run) -> Iterator[Finding]:
    # verl/trainer/ppo/v1/trainer_base.py, _init_resource_pool_mgr.
    native, key, reserved = native_keys(run), "hardware.reserved_gpus", run.hardware.reserved_gpus
    sizes = {native.key(switch): placement.pool_gpus(run, name) for switch, name in placement.own_pools(run).items()}
    asking, gpus = " and ".join(sizes), sum(sizes.values())
    if reserved and len(sizes) > 1 and not all(sizes.values()):
        message = f"{asking} share {key}={reserved}. Give each its nnodes and n_gpus_per_node."
        yield error("ray-too-small", message, *sizes, key)
    elif sizes and not 0 < gpus <= reserved:
        wanted = gpus or (run.hardware.gpus_per_node if run.hardware.nodes > 1 else run.hardware.gpus // 2)
        message = f"{asking} must have {gpus or 'some'} GPUs apart from the policy's, and {key} leaves {reserved}."
        otherwise = "launcher=ray on a cluster with GPUs to spare"
        yield error("ray-too-small", message, *sizes, key, fix=[f"{key}={wanted}"], otherwise=otherwise)
    elif reserved and not (sizes or is_fork(run)):
        message = f"No native key starts a teacher or a reward model on the {reserved} GPUs of {key}."
        yield warning("no-effect", message, key, fix=[f"{key}=0"])


def _joining_ray(run: Run) -> Iterator[Finding]:
    # ray/_private/worker.py, init.
    for key in (f"native.verl.{name}" for name in placement.ray_sizing_keys(run)):
        message = f"verl joins a cluster here, so ray.init would refuse {key}."
        yield error("ray-already-sized", message, key, fix=[removal(key)])
    native, name = native_keys(run), f"{placement.RAY_INIT}.address"
    if run.hardware.nodes > 1 and native.get(name) == "local":
        message = (
            f"With {native.key(name)}=local, verl starts a Ray of its own, and sees one of the {run.hardware.nodes} "
            "nodes."
        )
        yield error("ray-too-small", message, native.key(name), "hardware.nodes", fix=[native.removal(name)])


def _ray_cpus(run: Run) -> Iterator[Finding]:
    least, ample = placement.least_cpus(run), placement.ample_cpus(run)
    if placement.starts_its_own_ray(run):
        native, name = native_keys(run), f"{placement.RAY_INIT}.num_cpus"
        key, cpus, fix = native.key(name), native.count(name), native.assignment(name, ample)
    else:
        key, words = "launcher.ray_start", run.launcher.ray_start
        sizing = [word for word in words if re.fullmatch(r"--num-cpus=\d{1,9}", word)]
        cpus = int(sizing[-1].partition("=")[2]) if sizing else 0
        fix = assignment(key, [*(word for word in words if word not in sizing), f"--num-cpus={ample}"])
    if 0 < cpus < least:
        message = (
            f"{key} gives Ray {cpus} CPUs a node, but verl reserves {least}, and would wait for them for ever. "
            "They are only a count, and may be more than the cores."
        )
        yield error("ray-too-small", message, key, fix=[fix])


def _placement(run: Run) -> Iterator[Finding]:
    if split_node := list(checks.check_whole_nodes(run, "verl")):
        yield from split_node
        return
    # verl/workers/engine_workers.py, init_model. The training GPUs hold engines too, even where others are set apart.
    yield from checks.check_engine_size(run, [Part(run.training_gpus, "GPUs that train"), *checks.heads(run)])
    pools, width = (run.training_gpus, run.generating_gpus), run.rollout.engine_gpus
    if not any(gpus % width for gpus in pools):
        parts = [Part(gpus // width, f"engines of a pool of {gpus} GPUs") for gpus in pools]
        yield from _native_split(run, f"{ROLLOUT}.data_parallel_size", *parts)


def _fsdp_splits(run: Run) -> Iterator[Finding]:
    context, gpus, native = run.model.parallel.context, Part(run.training_gpus, "GPUs that train"), native_keys(run)
    if split := [key for key in MEGATRON_SPLITS if run.value(key) > 1]:
        if "megatron" in version_of(run).engines:
            message = f"verl's FSDP engine would ignore {' and '.join(split)}."
            yield error("unsupported", message, "backend.engine", *split, fix=["backend.engine=megatron"])
        return
    # verl/models/transformers/monkey_patch.py, apply_monkey_patch.
    yield from check_split("model.parallel.context", context, [gpus, *checks.heads(run)])
    # verl/workers/engine/fsdp/utils.py, create_device_mesh.
    for name in (f"{role}.fsdp_config.fsdp_size" for role in (ACTOR, REF)):
        if native.count(name) < gpus.number:
            yield from _native_split(run, name, gpus)
    # verl/workers/config/actor.py, FSDPActorConfig.validate, which looks only at the size's older name.
    packing = f"{MODEL}.use_remove_padding"
    if context > 1 and not native.get(packing, True):
        message, fix = "GPUs share a sequence only once its padding is removed.", [native.assignment(packing, True)]
        yield error("conflict", message, native.key(packing), "model.parallel.context", fix=fix)


def _megatron_splits(run: Run) -> Iterator[Finding]:
    shape, parallel, native = run.model.architecture, run.model.parallel, native_keys(run)
    if data_parallel(run) is None:
        yield from checks.check_replicas(run, tensor_parts=mcore_checks.tensor_parts(run))
        return
    # megatron/core/parallel_state.py, initialize_model_parallel.
    name, stage_gpus = f"{ACTOR}.megatron.expert_tensor_parallel_size", run.training_gpus // parallel.pipeline
    yield from _native_split(run, name, Part(stage_gpus, "GPUs of a pipeline stage"))
    groups = stage_gpus // native.count(name, parallel.tensor)
    yield from checks.check_experts(run, Part(groups, "tensor-parallel groups of a pipeline stage"))
    chunks = f"{ACTOR}.megatron.virtual_pipeline_model_parallel_size"
    if native.count(chunks) and parallel.pipeline == 1:
        message = f"{native.key(chunks)} interleaves stages, and there is only one."
        yield error("conflict", message, native.key(chunks), "model.parallel.pipeline", fix=[native.removal(chunks)])
    yield from mcore_checks.check_tensor_split(run)
    if shape and not mcore_checks.has_own_stages(run):
        yield from checks.check_layers(run)
        if parallel.pipeline > 1 and shape.layers % parallel.pipeline == 0:
            yield from _native_split(run, chunks, Part(shape.layers // parallel.pipeline, "layers of a stage"))


def _native_split(run: Run, name: str, *parts: Part) -> Iterator[Finding]:
    native = native_keys(run)
    return check_split(native.key(name), native.count(name, 1), parts)


def _batches(run: Run) -> Iterator[Finding]:
    # verl/workers/engine_workers.py, train_mini_batch, and engine/utils.py, prepare_micro_batches.
    micro = run.optim.micro_batch_size
    # verl checks a whole step against all GPUs, also where several share each sample.
    checks_step = not version_of(run).has_model_engine or (micro and not on_megatron(run))
    step_unit = run.training_gpus if checks_step else 1
    whole_groups = version_of(run).has("@minibatch_in_prompts")
    return checks.check_batch(run, "verl", micro or 1, whole_groups=whole_groups, step_unit=step_unit)
