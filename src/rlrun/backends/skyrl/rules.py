"""What SkyRL would refuse, fail on later, or ignore."""

from __future__ import annotations

import difflib
from collections.abc import Iterator

from rlrun.backends import checks, mcore
from rlrun.backends.base import Facts
from rlrun.backends.skyrl import combinations, idle, layout, native, sizes
from rlrun.backends.skyrl.conditions import NATIVE, Config, override
from rlrun.backends.skyrl.dialects import dialect_of
from rlrun.backends.skyrl.key_table import table_for
from rlrun.config import keys
from rlrun.config.overrides import format_value
from rlrun.config.schema import Run
from rlrun.findings import Finding, error, note, warning

ENV_CLASS = "environment.env_class"
CRITIC = "trainer.critic.model.path"
_OWN_ENVS = ("gsm8k", "gsm8k_multi_turn", "aime", "text2sql", "search", "lcb", "searchcode")

_SINGLE_TURN_ENVS = ("gsm8k", "aime", "lcb")


def check(run: Run, facts: Facts) -> Iterator[Finding]:
    yield from _native_keys(run, facts)
    yield from _env_class(run)
    yield from _lengths(run)
    yield from _training_engine(run, facts)
    yield from _kl(run)
    yield from _adapter(run)
    if dialect_of(run).is_legacy:
        yield from _legacy(run)
    else:
        yield from _temperatures(run)
    yield from checks.needs_cuda(run, "SkyRL")
    if run.hardware.device == "cuda" and run.training_gpus > 0:
        yield from layout.check(run)


def _native_keys(run: Run, facts: Facts) -> Iterator[Finding]:
    table = table_for(dialect_of(run).version, facts.installed)
    found = list(native.check(run, table))
    if CRITIC in run.native_args:
        # In trainer.py, build_models fails on its GPUs after the engines start, and only GAE uses its values.
        message = (
            f"algorithm.baseline={run.algorithm.baseline} takes the baseline from the group, so a critic would be "
            f"trained and never used. Use {override(CRITIC, None)}."
        )
        found.append(error("unsupported", message, NATIVE + CRITIC, "algorithm.baseline"))
    yield from found
    refused = {key for finding in found if finding.level == "error" for key in finding.keys}
    config = Config(
        run, table, {name: value for name, value in run.native_args.items() if NATIVE + name not in refused}
    )
    yield from combinations.check(config)
    yield from idle.check(config)


def _temperatures(run: Run) -> Iterator[Finding]:
    for key in ("rollout.temperature", "rollout.eval_temperature"):
        if run.value(key) > 2:  # vLLM 0.30.0, SamplingParams._verify_args
            message = f"{key} is {run.value(key):g}, but SkyRL's vLLM refuses any over 2. Use {key}=2."
            yield error("bad-value", message, key)


def _env_class(run: Run) -> Iterator[Finding]:
    name = run.native_args.get(ENV_CLASS)
    if run.env.is_portable:
        return
    if name is None:
        message = f"SkyRL grades a row that has no env_class as GSM8K. Add {NATIVE}{ENV_CLASS}=NAME."
        yield warning("no-env-class", message, NATIVE + ENV_CLASS)
    elif name not in _OWN_ENVS and not (run.backend.entrypoint or run.backend.checkout):
        # skyrl_gym/envs/__init__.py registers these.
        (nearest,) = difflib.get_close_matches(str(name), _OWN_ENVS, n=1, cutoff=0)
        message = (
            f"SkyRL has no env {format_value(name)}, so a row without an env_class of its own fails the first rollout. "
            f"Use {override(ENV_CLASS, nearest)}, or backend.entrypoint=MODULE with one that registers it."
        )
        yield warning("unknown-env", message, NATIVE + ENV_CLASS)


def _adapter(run: Run) -> Iterator[Finding]:
    turns, entrypoint = run.rollout.max_turns, run.backend.entrypoint
    if turns > 1 and (run.env.is_portable or run.native_args.get(ENV_CLASS) in _SINGLE_TURN_ENVS):
        message = (
            f"rollout.max_turns={turns}, but env={run.env.name} ends after one turn. Use rollout.max_turns=1, or "
            f"env=native with an env of SkyRL's that has more, in {NATIVE}{ENV_CLASS}."
        )
        yield error("unsupported", message, "rollout.max_turns")
    elif turns > 1 and run.overlong_buffer_tokens:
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


def _training_engine(run: Run, facts: Facts) -> Iterator[Finding]:
    if run.training_engine == "fsdp":
        for key in ("model.parallel.tensor", "model.parallel.pipeline", "model.parallel.expert", "optim.adam_eps"):
            if run.value(key) != keys.DEFAULTS[key]:
                message = (
                    f"SkyRL's FSDP engine would ignore {key}={format_value(run.value(key))}. "
                    f"Use {key}={format_value(keys.DEFAULTS[key])}, or backend.engine=megatron."
                )
                yield error("unsupported", message, key, "backend.engine")
        return
    # distributed/megatron/optimizer.py, get_megatron_optimizer_param_scheduler, for both.
    yield from mcore.check_warmup(run, facts.steps)
    if run.optim.schedule != "constant":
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
