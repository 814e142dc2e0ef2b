"""What SkyRL would refuse, fail on later, or ignore."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass

from rlrun.backends import checks
from rlrun.backends.base import Facts
from rlrun.backends.checks import check_split, data_parallel
from rlrun.backends.mapping import micro_batch_size
from rlrun.backends.mcore import checks as mcore_checks
from rlrun.backends.skyrl import translate
from rlrun.backends.skyrl.versions import native_keys, version_of
from rlrun.config.keys import DEFAULTS
from rlrun.config.overrides import format_value
from rlrun.config.schema import Run
from rlrun.findings import Finding, count, error, needs, note, warning
from rlrun.probe.needs import Need

_WANDB_KEY = "WANDB_API_KEY"


def check(run: Run, facts: Facts) -> Iterator[Finding]:
    yield from _lengths(run)
    yield from _training_engine(run, facts)
    yield from checks.check_one_kl(run, "SkyRL")
    yield from _critic(run)
    yield from _missing_features(run)
    if version_of(run).has_inference_servers:
        yield from _temperatures(run)
    yield from checks.check_cuda(run, "SkyRL")
    if run.hardware.device == "cuda" and run.training_gpus > 0:
        yield from _layout(run)
        yield from checks.check_batch(run, "SkyRL", micro_batch_size(run), whole_groups=True)
        yield from _reserved_gpus(run)
        yield from _critic_batch(run)


def logger_needs(run: Run) -> Iterator[Need]:
    native = native_keys(run)
    is_provided = _WANDB_KEY in run.run.secrets or any(_WANDB_KEY in line for line in run.launcher.setup)
    if native.get("trainer.logger") == "wandb" and not is_provided:
        yield _WandbKey(native.key("trainer.logger"))


@dataclass(frozen=True)
class _WandbKey:
    """A need: the key that SkyRL's own W&B logger insists on."""

    logger_key: str

    def check(self, *, use_network: bool) -> Finding | None:
        if os.environ.get(_WANDB_KEY):
            return None
        message = f"SkyRL refuses {self.logger_key}=wandb without ${_WANDB_KEY}, even offline or after `wandb login`."
        fix = [f"{self.logger_key}=console", "wandb.project=skyrl"]  # rlrun then sends the metrics.
        return needs("missing-secret", message, self.logger_key, fix=fix, otherwise="export it")


def _layout(run: Run) -> Iterator[Finding]:
    parallel, heads = run.model.parallel, checks.heads(run)
    if run.training_gpus > run.hardware.gpus_per_node:  # It also trains inside one node.
        yield from checks.check_whole_nodes(run, "SkyRL")
    yield from checks.check_engine_size(run, heads)
    # Megatron lays the experts out over the same GPUs as the other layers, with their own third factor.
    yield from checks.check_replicas(run, "expert" if data_parallel(run) else "context", heads)
    if run.training_engine == "fsdp":  # apply_monkey_patch in ulysses/monkey_patch.py
        yield from check_split("model.parallel.context", parallel.context, heads, gpus=run.training_gpus)
        return
    yield from check_split("model.parallel.tensor", parallel.tensor, heads, gpus=run.training_gpus)
    yield from checks.check_experts(run)
    if not mcore_checks.has_own_stages(run):
        yield from checks.check_layers(run)


def _critic(run: Run) -> Iterator[Finding]:
    native, baseline = native_keys(run), run.algorithm.baseline
    if not translate.has_critic(run):
        if native.get(translate.CRITIC):  # trainer.py would train it, though only GAE uses its values.
            key, fix = native.key(translate.CRITIC), [native.removal(translate.CRITIC)]
            message = f"algorithm.baseline={baseline} would never use the critic that {key} adds."
            yield error("conflict", message, key, "algorithm.baseline", fix=fix, otherwise="algorithm.baseline=critic")
        return
    if run.training_engine == "megatron":  # utils/utils.py, validate_megatron_cfg
        message = "SkyRL's Megatron engine has no critic."
        yield error("unsupported", message, "algorithm.baseline", "backend.engine", fix=["backend.engine=fsdp"])
    if baseline == "critic" and not run.algorithm.normalize_by_std:  # ppo_utils.py, compute_gae_advantage_return
        key, message = "algorithm.normalize_by_std", "SkyRL always normalises the advantages that a critic gives."
        yield error("unsupported", message, key, "algorithm.baseline", fix=[f"{key}=true"])


def _critic_batch(run: Run) -> Iterator[Finding]:
    # utils/utils.py, validate_batch_sizes
    native, algorithm, apart = native_keys(run), run.algorithm, translate.own_gpus(run)
    is_as_policy = not ("critic" in apart or translate.CRITIC_BATCH in native or translate.CRITIC_SPLIT in native)
    if is_as_policy or not translate.has_critic(run):
        return
    gpus = apart.get("critic", translate.placement(run)).gpus
    split = native.count(translate.CRITIC_SPLIT, run.model.parallel.context)
    if gpus % split:
        key = native.key(translate.CRITIC_SPLIT)
        message = f"The critic's sequences are split {split} ways, which does not divide its {count(gpus, 'GPU')}."
        yield error("layout-not-divisible", message, key, fix=[f"{key}={math.gcd(gpus, split)}"])
        return
    key, step = native.key(translate.CRITIC_BATCH), algorithm.prompts_per_step
    prompts = native.count(translate.CRITIC_BATCH, max(translate.prompts_per_update(run), 1))
    unit = gpus // split * micro_batch_size(run)
    if step % prompts or prompts * algorithm.group_size % unit:
        message = (
            f"The critic's mini-batch of {count(prompts, 'prompt')} must divide algorithm.prompts_per_step={step}, and "
            f"its samples be a multiple of {unit}, which is a micro-batch for each of the critic's replicas."
        )
        fitting = step * unit // math.gcd(algorithm.samples_per_step, unit)
        fix = [f"{key}={fitting}", *([f"algorithm.prompts_per_step={fitting}"] if fitting != step else [])]
        yield error("batch-not-divisible", message, key, "algorithm.prompts_per_step", fix=fix)


def _reserved_gpus(run: Run) -> Iterator[Finding]:
    key, reserved, apart = "hardware.reserved_gpus", run.hardware.reserved_gpus, translate.own_gpus(run)
    needed = sum(one.gpus for one in apart.values())
    if needed > reserved:  # Ray would wait for them until SkyRL's time-out.
        models = " and ".join({"ref": "the reference"}.get(role, f"the {role}") for role in apart)
        message = (
            f"With rollout.separate_gpus={run.rollout.separate_gpus}, SkyRL puts {models} on other GPUs than the "
            f"policy's, and {key}={reserved} leaves too few."
        )
        is_sized = any(name in native_keys(run) for role in apart for name in translate.placement_keys(role))
        equal_shares = (run.training_gpus + reserved) // (len(apart) + 1) * len(apart)
        wanted = needed if is_sized else equal_shares
        is_possible = 0 < wanted < run.training_gpus + reserved
        shared = "rollout.separate_gpus=0"
        fix, otherwise = ([f"{key}={wanted}"], shared) if is_possible else ([shared], "")
        yield error("conflict", message, key, "rollout.separate_gpus", fix=fix, otherwise=otherwise)
    elif needed < reserved and not run.backend.entrypoint:
        message = f"SkyRL puts no model on {reserved - needed} of {key}={reserved}."
        yield warning("no-effect", message, key, fix=[f"{key}={needed}"])


def _temperatures(run: Run) -> Iterator[Finding]:
    for key in ("rollout.temperature", "rollout.eval_temperature"):
        if run.value(key) > 2:  # vLLM 0.30.0, SamplingParams._verify_args
            message = f"{key} is {run.value(key):g}, but SkyRL's vLLM refuses any over 2."
            yield error("bad-value", message, key, fix=[f"{key}=2"])


def _lengths(run: Run) -> Iterator[Finding]:
    prompt, response, context = translate.lengths(run)
    turns, total = run.rollout.max_turns, run.rollout.max_total_tokens
    if prompt is None or response is None:
        prompt = prompt or (total or 4096) // 4
        response = response or (total or 4096) * 3 // 4
        message = "SkyRL needs one limit for a prompt and one for a response."
        fix = [f"rollout.max_prompt_tokens={prompt}", f"rollout.max_response_tokens={response}"]
        yield error("no-length-limit", message, "rollout.max_prompt_tokens", "rollout.max_response_tokens", fix=fix)
    elif total and total < prompt + response:
        message = (
            f"SkyRL cannot cut a turn short at rollout.max_total_tokens={total}, which is less than a prompt's "
            f"{prompt} + a response's {response}."
        )
        fix = [f"rollout.max_total_tokens={prompt + response}"]
        yield error("conflict", message, "rollout.max_total_tokens", "rollout.max_response_tokens", fix=fix)
    elif context is None:
        message = f"With rollout.max_turns={turns}, SkyRL needs a limit for the whole conversation."
        fix = [f"rollout.max_total_tokens={prompt + turns * response}"]
        yield error("no-length-limit", message, "rollout.max_total_tokens", "rollout.max_turns", fix=fix)


def _training_engine(run: Run, facts: Facts) -> Iterator[Finding]:
    if run.training_engine == "fsdp":
        for key in ("model.parallel.tensor", "model.parallel.pipeline", "model.parallel.expert", "optim.adam_eps"):
            if run.value(key) != DEFAULTS[key]:
                message = f"SkyRL's FSDP engine would ignore {key}={format_value(run.value(key))}."
                fix = [f"{key}={format_value(DEFAULTS[key])}"]
                yield error("unsupported", message, key, "backend.engine", fix=fix, otherwise="backend.engine=megatron")
        return
    native = native_keys(run)
    if not run.evaluates_only and not native.count("trainer.hf_save_interval"):
        message = "SkyRL's Megatron checkpoints cannot be exported later: only training writes Hugging Face weights."
        fix = [native.assignment("trainer.hf_save_interval", translate.RARELY)]
        yield note("cannot-export", message, "backend.engine", fix=fix)
    # distributed/megatron/optimizer.py, get_megatron_optimizer_param_scheduler, for both.
    yield from mcore_checks.check_warmup(run, facts.steps)
    if run.optim.schedule != "constant":
        message = f"SkyRL's Megatron engine fails at start-up on optim.schedule={run.optim.schedule}."
        yield error("unsupported", message, "optim.schedule", "backend.engine", fix=["optim.schedule=constant"])


def _missing_features(run: Run) -> Iterator[Finding]:
    algorithm, is_megatron, version = run.algorithm, run.training_engine == "megatron", version_of(run)
    decays = run.optim.schedule != "constant" and not is_megatron
    if decays and algorithm.updates_per_step > 1 and not version.has("@schedules_by_update"):
        message = (
            f"{version.subject} sizes its schedule in rollouts but moves it in each of a rollout's "
            f"{algorithm.updates_per_step} updates, so the rate would reach 0 early."
        )
        yield error("unsupported", message, "optim.schedule", "algorithm.minibatches", fix=["optim.schedule=constant"])
    if algorithm.tis_cap and algorithm.policy_loss not in ("ppo", "native") and not version.has_off_policy_correction:
        message = f"{version.subject} has no importance weights for {algorithm.policy_loss}."
        fix = ["algorithm.tis_cap=null"]
        yield error("unsupported", message, "algorithm.tis_cap", "algorithm.policy_loss", fix=fix)
    needs_vllm = is_megatron or run.rollout.engine_gpus > 1 or run.model.lora.rank or algorithm.tis_cap
    if run.rollout.engine == "sglang" and needs_vllm and version.has("@sglang"):
        message = (
            f"{version.subject} runs SGLang only on one GPU an engine, with FSDP, and without LoRA or importance "
            "weights."
        )
        yield error("unsupported", message, "rollout.engine", fix=["rollout.engine=vllm"])
