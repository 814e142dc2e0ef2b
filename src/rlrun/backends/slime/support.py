"""How slime treats each setting, and the notes for runs on which it differs from the embedded trainer."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping

from rlrun.backends.checks import note_schedule_by_update
from rlrun.backends.mapping import eval_interval
from rlrun.backends.mcore.checks import note_weight_decay
from rlrun.backends.slime import translate
from rlrun.backends.slime.versions import VERSIONS, key_of, version_of
from rlrun.backends.support import Support, differs, exact, unsupported
from rlrun.config.keys import DEFAULTS
from rlrun.config.overrides import assignment, removal
from rlrun.config.schema import Run
from rlrun.findings import Finding, difference, note

_EXACT = (
    *("algorithm.clamp_eps_lower", "algorithm.clamp_eps_upper", "algorithm.dual_clip"),
    *("algorithm.group_size", "algorithm.prompts_per_step", "algorithm.minibatches", "algorithm.normalize_by_std"),
    *("algorithm.kl_beta", "algorithm.entropy_bonus", "algorithm.tis_cap"),
    *("rollout.temperature", "rollout.max_response_tokens", "rollout.partial"),
    *("rollout.top_k", "rollout.stop", "rollout.thinking", "rollout.chat_template_kwargs"),
    *("rollout.eval_temperature", "rollout.eval_top_p", "rollout.eval_samples"),
    *("rollout.engine_gpus", "rollout.engine_memory_fraction", "rollout.separate_gpus"),
    *("optim.lr", "optim.grad_clip", "optim.adam_beta1", "optim.adam_beta2", "optim.adam_eps"),
    *("optim.micro_batch_size", "optim.micro_batch_tokens", "optim.offload"),
    *("model.parallel.tensor", "model.parallel.pipeline", "model.parallel.context", "model.parallel.expert"),
    *("model.recompute", "env.shuffle", "run.seed", "run.steps", "run.epochs"),
)
CELLS: Mapping[str, Support] = {
    **dict.fromkeys(_EXACT, exact("read")),
    "algorithm.policy_loss": exact("read", only=(*translate.ADVANTAGE_ESTIMATORS, "native")),
    "algorithm.kl_estimator": exact("read", only=tuple(translate.KL_TYPES)),
    "algorithm.passes": unsupported("Always one"),
    "algorithm.kl_reward_beta": exact("read", "Not with `group_mean`"),
    "algorithm.dynamic_sampling": differs("read", "No retry limit"),
    "algorithm.overlong_fraction": exact("read", "Needs `env.reward`"),
    "algorithm.overlong_penalty": exact("read", "Needs `env.reward`"),
    "algorithm.baseline": exact(
        "read", "`batch_mean` and `critic` with PPO's loss only", only=("group_mean", *translate.BASELINES, "native")
    ),
    "algorithm.loss_aggregation": exact("read", only=("token_mean", "sequence_mean")),
    "algorithm.loss_divisor": unsupported("Needs a custom reducer"),
    "rollout.top_p": differs("read", "Also renormalises training"),
    "rollout.max_prompt_tokens": differs("read", "Text prompts only"),
    "rollout.max_total_tokens": differs("read", "Custom generators only"),
    "rollout.max_turns": unsupported("Only in episodes, or up to a custom generator"),
    "rollout.engine": exact("read", only=(None, "sglang")),
    "rollout.asynchronous": differs("read", "No bound on staleness"),
    "optim.schedule": differs("read", "The rate moves after each update"),
    "optim.warmup_steps": differs("read", "The rate moves after each update"),
    "optim.weight_decay": differs("read", "Not on biases or norms"),
    "model.lora.rank": unsupported(),
    "model.lora.alpha": unsupported(),
    "model.from_scratch": unsupported(),
    "model.tokenizer": unsupported("Comes with model.path"),
    "backend.engine": exact("read", only=(None, "megatron")),
    "hardware.reserved_gpus": exact("read", "For a model that a fork places"),
    "run.exit_every": unsupported(),
}


def differences(run: Run) -> Iterator[Finding]:
    yield from _sampling(run)
    yield from _lengths(run)
    yield from note_schedule_by_update(run, "slime")
    yield from note_weight_decay(run)
    yield from _without_effect(run)
    yield from _overriding_the_run(run)


def _sampling(run: Run) -> Iterator[Finding]:
    rollout, native = run.rollout, run.native_args
    if rollout.top_p < 1 and not version_of(run).has("@plain_top_p"):
        message = (
            f"slime also trains on probabilities renormalised over the top {rollout.top_p:g}, which raises a token's "
            f"log-probability by up to {-math.log(rollout.top_p):.3f}. This needs its patched SGLang."
        )
        yield difference("top-p-differs", message, "rollout.top_p")
    if run.algorithm.dynamic_sampling:
        message = (
            "slime draws new prompts without limit, and keeps the groups that finish first. If no group's rewards "
            "ever differ, the rollout never ends."
        )
        yield difference("dynamic-sampling-differs", message, "algorithm.dynamic_sampling")
    if translate.is_asynchronous(run):
        message = (
            "slime trains on whichever groups finish first, with no bound on how many updates old their weights are. "
            "A sample that an update interrupts is taken up again, whatever rollout.partial says."
        )
        yield difference("staleness-differs", message, "rollout.asynchronous")
    has_groups = run.algorithm.baseline not in translate.BASELINES
    if has_groups and native.get(translate.GENERATOR) and not native.get("custom-reward-post-process-path"):
        message = (
            f"slime {VERSIONS[0].name} finds groups by position. If {native[translate.GENERATOR]} returns other than "
            f"{run.algorithm.samples_per_step} samples for a rollout, they are all normalised as one group. "
            f"{key_of('custom-reward-post-process-path')} can group them."
        )
        yield note("groups-by-position", message, key_of(translate.GENERATOR), "algorithm.group_size")


def _lengths(run: Run) -> Iterator[Finding]:
    prompt, total = run.rollout.max_prompt_tokens, run.rollout.max_total_tokens
    response = translate.response_tokens(run)
    if prompt and not run.native_args.get("apply-chat-template"):
        message = (
            f"Without --apply-chat-template, slime keeps a prompt of over {prompt} tokens if it is a list of messages."
        )
        yield difference("prompt-limit-differs", message, "rollout.max_prompt_tokens")
    if not (total and response):
        return
    longest = (prompt or total - 1) + response
    if run.rollout.max_response_tokens is None:
        message = f"slime cuts every response at {total} - {prompt} = {response} tokens, however short its prompt is."
        yield difference("length-differs", message, "rollout.max_total_tokens")
    elif longest > total and not translate.has_custom_generator(run):
        message = (
            f"slime's generator limits a prompt and its response separately, so together they can reach {longest} "
            f"tokens, not {total}."
        )
        yield difference("length-differs", message, "rollout.max_total_tokens")


def _without_effect(run: Run) -> Iterator[Finding]:
    native = run.native_args
    if native.get("use-score-centering"):
        switch = key_of("use-score-centering")
        fix = [removal(switch)]
        if run.algorithm.minibatches == 1:
            fix.append("algorithm.minibatches=4")
        message = (
            "--use-score-centering replaces the clamped loss with REINFORCE, so the clamp eps has no effect at any "
            "algorithm.minibatches."
        )
        clamps = ("algorithm.clamp_eps_lower", "algorithm.clamp_eps_upper")
        yield note("clamp-has-no-effect", message, *clamps, switch, fix=fix)
        if run.algorithm.dual_clip:
            message = "With --use-score-centering the dual clip has no ratio to cap."
            yield note("no-effect", message, "algorithm.dual_clip", switch, fix=fix)
    if native.get("use-stateless-adam"):
        switch = key_of("use-stateless-adam")
        message = "--use-stateless-adam follows the gradient's sign, so Adam's betas have no effect."
        yield note("no-effect", message, "optim.adam_beta1", "optim.adam_beta2", switch, fix=[removal(switch)])
    if eval_interval(run):
        return
    for key in translate.EVALUATION_RENAMES.values():
        if run.value(key) != DEFAULTS[key]:
            is_stuck = run.rollout.asynchronous and translate.evaluates_with_slimes_rollout(run)
            fix = [assignment(key, DEFAULTS[key]) if is_stuck else "run.eval_every=20"]
            message = f"Without run.eval_every, slime has no use for {key}."
            yield note("no-effect", message, key, "run.eval_every", fix=fix)


def _overriding_the_run(run: Run) -> Iterator[Finding]:
    native = run.native_args
    if "rollout-seed" in native:
        key = key_of("rollout-seed")
        message = f"{key}={native['rollout-seed']} fixes the order of the prompts, whatever run.seed is."
        yield note("fixed-prompt-order", message, "run.seed", key, fix=[removal(key)])
    if path := native.get("custom-config-path"):  # utils/arguments.py, slime_validate_args
        message = f"Each key in {path} replaces the flag of its name, after rlrun's checks and slime's."
        yield note("unchecked-settings", message, key_of("custom-config-path"))
