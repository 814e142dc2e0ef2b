"""Where a run that slime accepts means something else than on the embedded trainer, or less than it says."""

from __future__ import annotations

import math
from collections.abc import Iterator

from rlrun.backends.fixes import removal
from rlrun.backends.mapping import eval_interval
from rlrun.backends.slime import flags
from rlrun.backends.slime.dialects import RECORDED
from rlrun.backends.slime.native import key_of
from rlrun.config.keys import DEFAULTS
from rlrun.config.schema import Run
from rlrun.findings import Finding, difference, note


def check(run: Run) -> Iterator[Finding]:
    yield from _sampling(run)
    yield from _lengths(run)
    yield from _optimizer(run)
    yield from _without_effect(run)
    yield from _overriding_the_run(run)


def _sampling(run: Run) -> Iterator[Finding]:
    rollout, native = run.rollout, run.native_args
    if rollout.top_p < 1:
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
    if flags.is_asynchronous(run):
        message = (
            "slime trains on whichever groups finish first, with no bound on how many updates old their weights are. "
            "A sample that an update interrupts is taken up again, whatever rollout.partial says."
        )
        yield difference("staleness-differs", message, "rollout.asynchronous")
    if native.get(flags.GENERATOR) and not native.get("custom-reward-post-process-path"):
        message = (
            f"slime {RECORDED} finds groups by position. If {native[flags.GENERATOR]} returns other than "
            f"{run.algorithm.samples_per_step} samples for a rollout, they are all normalised as one group. "
            f"{key_of('custom-reward-post-process-path')} can group them."
        )
        yield note("groups-by-position", message, key_of(flags.GENERATOR), "algorithm.group_size")


def _lengths(run: Run) -> Iterator[Finding]:
    prompt, total, response = run.rollout.max_prompt_tokens, run.rollout.max_total_tokens, flags.response_tokens(run)
    if prompt and not run.native_args.get("apply-chat-template"):
        message = (
            f"Without --apply-chat-template, slime keeps a prompt of over {prompt} tokens if it is a list of messages."
        )
        yield difference("prompt-limit-differs", message, "rollout.max_prompt_tokens")
    if not (total and response):
        return
    if run.rollout.max_response_tokens is None:
        message = f"slime cuts every response at {total} - {prompt} = {response} tokens, however short its prompt is."
        yield difference("length-differs", message, "rollout.max_total_tokens")
    elif (longest := (prompt or total - 1) + response) > total and not flags.has_custom_generator(run):
        message = (
            f"slime's generator limits a prompt and its response separately, so together they can reach {longest} "
            f"tokens, not {total}."
        )
        yield difference("length-differs", message, "rollout.max_total_tokens")


def _optimizer(run: Run) -> Iterator[Finding]:
    optim, updates = run.optim, run.algorithm.minibatches
    if updates > 1 and (optim.warmup_steps or optim.schedule != "constant"):
        message = (
            f"slime moves the learning rate after each of a rollout's {updates} updates, so it is less than one "
            "rollout ahead of the embedded trainer's."
        )
        yield difference("schedule-differs", message, "optim.schedule", "optim.warmup_steps")
    if optim.weight_decay:
        message = (
            "slime does not decay biases or the weights of norms; the embedded trainer shrinks those too, by "
            f"{optim.lr * optim.weight_decay:.1g} of their size an update."
        )
        yield difference("weight-decay-differs", message, "optim.weight_decay")


def _without_effect(run: Run) -> Iterator[Finding]:
    native = run.native_args
    if native.get("use-score-centering"):
        switch = key_of("use-score-centering")
        updates = " algorithm.minibatches=4" if run.algorithm.minibatches == 1 else ""
        message = (
            "--use-score-centering replaces the clamped loss with REINFORCE, so the clamp eps has no effect at any "
            f"algorithm.minibatches. Use {removal(switch)}{updates}."
        )
        yield note("clamp-has-no-effect", message, "algorithm.clamp_eps_lower", "algorithm.clamp_eps_upper", switch)
        if run.algorithm.dual_clip:
            message = f"With --use-score-centering the dual clip has no ratio to cap. Use {removal(switch)}{updates}."
            yield note("no-effect", message, "algorithm.dual_clip", switch)
    if native.get("use-stateless-adam"):
        switch = key_of("use-stateless-adam")
        message = (
            f"--use-stateless-adam follows the gradient's sign, so Adam's betas have no effect. Use {removal(switch)}."
        )
        yield note("no-effect", message, "optim.adam_beta1", "optim.adam_beta2", switch)
    for key in () if eval_interval(run) else flags.EVALUATION_RENAMES.values():
        if run.value(key) != DEFAULTS[key]:
            is_stuck = run.rollout.asynchronous and flags.evaluates_with_slimes_rollout(run)
            fix = f"Use {key}={DEFAULTS[key]}." if is_stuck else "Add run.eval_every=20."
            yield note("no-effect", f"Without run.eval_every, slime has no use for {key}. {fix}", key, "run.eval_every")


def _overriding_the_run(run: Run) -> Iterator[Finding]:
    native = run.native_args
    if "rollout-seed" in native:
        key = key_of("rollout-seed")
        message = (
            f"{key}={native['rollout-seed']} fixes the order of the prompts, whatever run.seed is. Use {removal(key)}."
        )
        yield note("fixed-prompt-order", message, "run.seed", key)
    if path := native.get("custom-config-path"):  # utils/arguments.py, slime_validate_args
        message = f"Each key in {path} replaces the flag of its name, after rlrun's checks and slime's."
        yield note("unchecked-settings", message, key_of("custom-config-path"))
