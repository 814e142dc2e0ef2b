"""What SkyRL would refuse, fail on later, or ignore."""

from __future__ import annotations

import math
from collections.abc import Iterator
from pathlib import Path

from rlrun.backends.mapping import next_fitting_prompts, taken_native_keys
from rlrun.backends.skyrl import settings, sizes
from rlrun.backends.skyrl.dialects import dialect_of
from rlrun.config import keys
from rlrun.config.overrides import spell
from rlrun.config.schema import Run
from rlrun.findings import Finding, count, did_you_mean, error, note, warning

ENV_CLASS = "environment.env_class"
_NATIVE = "native.skyrl."


def check(run: Run) -> Iterator[Finding]:
    yield from _native_keys(run)
    yield from _native_values(run)
    yield from _lengths(run)
    yield from _training_engine(run)
    yield from _kl(run)
    yield from _adapter(run)
    if dialect_of(run).is_legacy:
        yield from _legacy(run)
    if run.hardware.device != "cuda":
        message = f"SkyRL needs CUDA GPUs, and hardware={run.hardware.name} has none. Try hardware=1x8h100."
        yield error("needs-cuda", message, "hardware.gpus_per_node")
    elif run.training_gpus > 0:
        yield from _gpus(run)
        yield from _model_shape(run)
        yield from _batch(run)


def _native_keys(run: Run) -> Iterator[Finding]:
    taken = list(taken_native_keys(run, settings.decided(run, Path()), settings.RIVALS))
    yield from taken
    dialect = dialect_of(run)
    for name in run.own_native:
        key = _NATIVE + name
        if dialect.knows(name) or any(key in finding.keys for finding in taken):
            continue
        if run.backend.entrypoint or run.backend.checkout:
            message = f"SkyRL {dialect.version} has no key {name}, so your own code must declare it."
            yield note("unverified-key", message + did_you_mean(name, dialect.keys, _NATIVE), key)
        else:
            hint = did_you_mean(name, dialect.keys, _NATIVE) or " Remove it, or add backend.entrypoint=MODULE."
            yield error("unknown-key", f"SkyRL {dialect.version} has no key {name}.{hint}", key)


def _native_values(run: Run) -> Iterator[Finding]:
    native = run.own_native
    if ENV_CLASS not in native and not run.env.is_portable:
        message = f"SkyRL grades a row that has no env_class as GSM8K. Add {_NATIVE}{ENV_CLASS}=NAME."
        yield warning("no-env-class", message, _NATIVE + ENV_CLASS)
    has_template_options = any(name.startswith("generator.chat_template_kwargs.") for name in native)
    if native.get("generator.batched") and (run.rollout.max_turns > 1 or has_template_options):
        key = f"{_NATIVE}generator.batched"
        message = f"Batched generation has one turn, and takes no chat_template_kwargs. Use {key}=false."
        yield error("conflict", message, key, "rollout.max_turns")

    packing = "trainer.remove_microbatch_padding"
    packing = dialect_of(run).names.get(packing, packing)
    is_packed = native.get(packing, True)
    if is_packed and native.get("trainer.flash_attn") is False and run.training_engine == "fsdp":
        message = f"SkyRL packs samples, which fails without flash attention. Add {_NATIVE}{packing}=false."
        yield error("conflict", message, f"{_NATIVE}trainer.flash_attn", _NATIVE + packing)
    if not is_packed and run.model.parallel.context > 1:
        message = f"model.parallel.context={run.model.parallel.context} needs packing. Use {_NATIVE}{packing}=true."
        yield error("conflict", message, "model.parallel.context", _NATIVE + packing)


def _adapter(run: Run) -> Iterator[Finding]:
    turns, entrypoint = run.rollout.max_turns, run.backend.entrypoint
    if turns > 1 and run.overlong_buffer_tokens:
        message = (
            f"The overlong penalty is measured against one turn's limit, and SkyRL rewards a whole episode of up to "
            f"rollout.max_turns={turns}. Use algorithm.overlong_fraction=0."
        )
        yield error("conflict", message, "algorithm.overlong_fraction", "rollout.max_turns")
    additions = {
        "env.reward": run.env.is_portable,
        "algorithm.overlong_fraction": run.overlong_buffer_tokens,
        "run.steps": run.run.steps and dialect_of(run).is_legacy,
    }
    if entrypoint and (added := [key for key, is_used in additions.items() if is_used]):
        own_penalty = " A length penalty of its own would come on top." if run.overlong_buffer_tokens else ""
        message = (
            f"rlrun adds {' and '.join(added)} to the RayPPOTrainer that {entrypoint} builds. It must do so itself or "
            f"in a Ray task, as SkyRL's entry points do, and not in an actor.{own_penalty}"
        )
        yield note("adapted-entrypoint", message, "backend.entrypoint", *added)


def _kl(run: Run) -> Iterator[Finding]:
    if run.algorithm.kl_beta and run.algorithm.kl_reward_beta:
        message = "SkyRL has the KL in the loss or in the reward, not both. Use algorithm.kl_reward_beta=0."
        yield error("conflict", message, "algorithm.kl_beta", "algorithm.kl_reward_beta")


def _lengths(run: Run) -> Iterator[Finding]:
    prompt, response, context = sizes.lengths(run)
    turns, total = run.rollout.max_turns, run.rollout.max_total_tokens
    if prompt is None or response is None:
        prompt = prompt or (total or 4096) // 4
        response = response or (total or 4096) * 3 // 4
        message = (
            "SkyRL needs one limit for a prompt and one for a response. "
            f"Add rollout.max_prompt_tokens={prompt} rollout.max_response_tokens={response}."
        )
        yield error("no-length-limit", message, "rollout.max_prompt_tokens", "rollout.max_response_tokens")
    elif total and total < prompt + response:
        message = (
            f"SkyRL cannot cut a turn short at rollout.max_total_tokens={total}, which is less than a prompt's "
            f"{prompt} + a response's {response}. Use rollout.max_total_tokens={prompt + response}."
        )
        yield error("conflict", message, "rollout.max_total_tokens", "rollout.max_response_tokens")
    elif context is None:
        message = (
            f"With rollout.max_turns={turns}, SkyRL needs a limit for the whole conversation. "
            f"Add rollout.max_total_tokens={prompt + turns * response}."
        )
        yield error("no-length-limit", message, "rollout.max_total_tokens", "rollout.max_turns")


def _training_engine(run: Run) -> Iterator[Finding]:
    if run.training_engine == "fsdp":
        for key in ("model.parallel.tensor", "model.parallel.pipeline", "model.parallel.expert", "optim.adam_eps"):
            if run.value(key) != keys.DEFAULTS[key]:
                message = (
                    f"SkyRL's FSDP engine would ignore {key}={spell(run.value(key))}. "
                    f"Use {key}={spell(keys.DEFAULTS[key])}, or backend.engine=megatron."
                )
                yield error("unsupported", message, key, "backend.engine")
    elif run.optim.schedule != "constant":
        message = (
            f"SkyRL's Megatron engine fails at start-up on optim.schedule={run.optim.schedule}. "
            "Use optim.schedule=constant."
        )
        yield error("unsupported", message, "optim.schedule", "backend.engine")


def _legacy(run: Run) -> Iterator[Finding]:
    algorithm, is_megatron = run.algorithm, run.training_engine == "megatron"
    if algorithm.updates_per_step > 1 and run.optim.schedule != "constant" and not is_megatron:
        message = (
            f"SkyRL 0.3.1 sizes its schedule in rollouts but moves it in each of a rollout's "
            f"{algorithm.updates_per_step} updates, so the rate would reach 0 early. Use optim.schedule=constant."
        )
        yield error("unsupported", message, "optim.schedule", "algorithm.minibatches")
    if algorithm.tis_cap and algorithm.policy_loss != "ppo":
        message = f"SkyRL 0.3.1 has no importance weights for {algorithm.policy_loss}. Use algorithm.tis_cap=null."
        yield error("unsupported", message, "algorithm.tis_cap", "algorithm.policy_loss")
    if run.rollout.engine == "sglang" and (
        is_megatron or run.rollout.engine_gpus > 1 or run.model.lora.rank or algorithm.tis_cap
    ):
        message = (
            "SkyRL 0.3.1 runs SGLang only on one GPU an engine, with FSDP, and without LoRA or importance weights. "
            "Use rollout.engine=vllm."
        )
        yield error("unsupported", message, "rollout.engine")


def _gpus(run: Run) -> Iterator[Finding]:
    rollout, parallel, hardware, gpus = run.rollout, run.model.parallel, run.hardware, run.training_gpus
    if math.prod(sizes.placement(run)) != gpus:
        whole_nodes = rollout.separate_gpus + gpus % hardware.gpus_per_node
        message = (
            f"rollout.separate_gpus={rollout.separate_gpus} leaves {gpus} GPUs to train, but SkyRL trains on whole "
            f"nodes of {hardware.gpus_per_node} or inside one. Try rollout.separate_gpus={whole_nodes}."
        )
        yield error("layout-not-divisible", message, "rollout.separate_gpus", "hardware.gpus_per_node")
    generating = sizes.generating_gpus(run)
    if generating % rollout.engine_gpus:
        message = (
            f"{count(generating, 'generating GPU')} cannot be split into engines of {rollout.engine_gpus}. "
            f"Try rollout.engine_gpus={math.gcd(generating, rollout.engine_gpus)}."
        )
        yield error("layout-not-divisible", message, "rollout.engine_gpus", "rollout.separate_gpus")
    # Megatron lays the experts out over the same GPUs as the other layers, with their own third factor.
    for third in ("context", "expert"):
        factors = {name: getattr(parallel, name) for name in ("tensor", "pipeline", third)}
        if gpus % math.prod(factors.values()):
            left, fixes = gpus, []
            for name, size in factors.items():
                fitting = math.gcd(left, size)
                left //= fitting
                fixes += [f"model.parallel.{name}={fitting}"] if fitting != size else []
            product = " x ".join(f"{name} {size}" for name, size in factors.items())
            message = f"{product.capitalize()} does not divide {count(gpus, 'training GPU')}. Try {' '.join(fixes)}."
            yield error("layout-not-divisible", message, *(f"model.parallel.{name}" for name in factors))
            break


def _model_shape(run: Run) -> Iterator[Finding]:
    shape, is_megatron = run.model.architecture, run.training_engine == "megatron"
    if shape is None:
        return
    heads = f"the model's {shape.attention_heads} query and {shape.kv_heads} key-value heads"
    for key in ("rollout.engine_gpus", "model.parallel.tensor" if is_megatron else "model.parallel.context"):
        size = run.value(key)
        # Key-value heads are either split or copied.
        if shape.attention_heads % size or (shape.kv_heads % size and size % shape.kv_heads):
            message = f"{key}={size} cannot split {heads}. Try {key}={math.gcd(size, shape.kv_heads)}."
            yield error("layout-not-divisible", message, key)
    experts, shares = shape.experts or 1, run.model.parallel.expert
    if is_megatron and experts % shares:
        message = (
            f"model.parallel.expert={shares} does not divide the model's {shape.experts or 0} experts. "
            f"Try model.parallel.expert={math.gcd(experts, shares)}."
        )
        yield error("layout-not-divisible", message, "model.parallel.expert")
    stages = run.model.parallel.pipeline
    is_uneven = any("pipeline_stage" in name or "pipeline_model_parallel_layout" in name for name in run.own_native)
    if is_megatron and shape.layers % stages and not is_uneven:
        message = (
            f"model.parallel.pipeline={stages} does not divide the model's {shape.layers} layers. "
            f"Try model.parallel.pipeline={math.gcd(shape.layers, stages)}."
        )
        yield error("layout-not-divisible", message, "model.parallel.pipeline")


def _batch(run: Run) -> Iterator[Finding]:
    algorithm, micro = run.algorithm, sizes.micro_batch_size(run)
    replicas, spare_gpus = divmod(run.training_gpus, run.model.parallel.gpus_per_replica)
    if spare_gpus or algorithm.samples_per_step % algorithm.minibatches:
        return  # Another rule reports each of these.
    prompts, spare_prompts = divmod(algorithm.prompts_per_step, algorithm.minibatches)
    fix = f"Try algorithm.prompts_per_step={next_fitting_prompts(run, replicas * micro, algorithm.minibatches)}."
    if spare_prompts:
        message = (
            f"SkyRL keeps a prompt's samples together, and {count(algorithm.prompts_per_step, 'prompt')} cannot be "
            f"cut into {algorithm.minibatches} equal mini-batches. {fix}"
        )
        yield error("batch-not-divisible", message, "algorithm.prompts_per_step", "algorithm.minibatches")
    elif algorithm.samples_per_update % (replicas * micro):
        message = (
            f"A mini-batch of {count(prompts, 'prompt')} x {algorithm.group_size} samples = "
            f"{algorithm.samples_per_update} cannot be split over {count(replicas, 'data-parallel replica')} in "
            f"micro-batches of {micro}. SkyRL would refuse it, or crash after the first rollout. {fix}"
        )
        involved = ("algorithm.prompts_per_step", "algorithm.group_size", "optim.micro_batch_size")
        yield error("batch-not-divisible", message, *involved)
