"""Where a run means something a little different on verl."""

from __future__ import annotations

from collections.abc import Iterator

from rlrun.backends.verl import layout, trainer_hook
from rlrun.config.schema import Run
from rlrun.findings import Finding, difference, note, warning


def check(run: Run) -> Iterator[Finding]:
    yield from _lengths(run)
    yield from _legacy(run) if layout.is_legacy(run) else _current(run)
    yield from _minibatches(run)
    yield from _checkpoints(run)
    if run.algorithm.group_size == 1:
        message = "verl gives a group of one no baseline, so its advantage is its reward, not 0."
        yield difference("advantage-differs", message, "algorithm.group_size")


def _minibatches(run: Run) -> Iterator[Finding]:
    if run.algorithm.minibatches == 1 or run.rollout.separate_gpus or trainer_hook.is_used(run):
        return
    if not layout.is_legacy(run):
        message = (
            "verl fills mini-batches with samples as they finish, so the first has the short ones. rlrun sorts them "
            "into whole groups only on verl's own entry point and sampler."
        )
        yield difference("update-differs", message, "algorithm.minibatches")
    elif run.training_gpus > 1:
        message = "verl deals the samples to the GPUs before it cuts mini-batches, so a group can span two."
        yield difference("update-differs", message, "algorithm.minibatches")


def _lengths(run: Run) -> Iterator[Finding]:
    rollout, limits = run.rollout, layout.lengths(run)
    if limits is None:
        return
    penalty_start = (rollout.max_response_tokens or 0) * rollout.max_turns - run.overlong_buffer_tokens
    if run.overlong_buffer_tokens and penalty_start >= limits.response:
        message = (
            f"The overlong penalty starts after {penalty_start} tokens, but responses are cut off at "
            f"{limits.response}. "
            "Use rollout.max_total_tokens=null, or algorithm.overlong_fraction=0."
        )
        yield warning("no-effect", message, "algorithm.overlong_fraction", "rollout.max_total_tokens")
    if rollout.max_turns > 1:
        penalty = " The overlong penalty counts all of these too." if run.overlong_buffer_tokens else ""
        message = (
            f"verl has no limit for one turn: all turns and the tools' output share {limits.response} tokens.{penalty}"
        )
        yield difference("length-differs", message, "rollout.max_turns", "rollout.max_response_tokens")
    elif limits != (rollout.max_prompt_tokens, rollout.max_response_tokens):
        message = (
            f"verl has no limit for the sum, so it leaves out prompts of over {limits.prompt} tokens, and cuts "
            f"responses off at {limits.response} however short their prompt."
        )
        yield difference("length-differs", message, "rollout.max_total_tokens")


def _current(run: Run) -> Iterator[Finding]:
    algorithm, optim = run.algorithm, run.optim
    if algorithm.dynamic_sampling:
        message = "verl draws new prompts until the batch is full, with no limit: a constant reward never ends a step."
        yield difference("dynamic-sampling-differs", message, "algorithm.dynamic_sampling")
    if algorithm.tis_cap and run.rollout.top_p < 1:
        message = (
            f"vLLM reports probabilities after the top-p cut, so the importance weights are up to "
            f"{1 - run.rollout.top_p:.0%} too small."
        )
        yield difference("tis-differs", message, "algorithm.tis_cap", "rollout.top_p")
    if run.rollout.separate_gpus:
        message = (
            "With separate GPUs, verl takes each mini-batch as its samples arrive, makes all passes over it at once, "
            "and moves the learning rate after each; the schedule ends at the same place."
        )
        yield difference(
            "update-differs", message, "rollout.separate_gpus", "algorithm.minibatches", "algorithm.passes"
        )
    if layout.on_megatron(run) and optim.weight_decay:
        message = "Megatron's optimiser does not decay biases or normalisation weights; the embedded trainer does."
        yield difference("weight-decay-differs", message, "optim.weight_decay")
    if layout.inference_engine(run) == "sglang":
        yield difference(
            "seed-differs", "verl does not pass run.seed to SGLang, so sampling is not seeded.", "run.seed"
        )
    elif run.run.seed and run.hardware.gpus > run.rollout.engine_gpus:
        message = "verl gives each vLLM engine run.seed + its number, so runs with nearby seeds share random streams."
        yield difference("seed-differs", message, "run.seed")


def _legacy(run: Run) -> Iterator[Finding]:
    algorithm, verl = run.algorithm, f"verl {layout.LEGACY}"
    if algorithm.loss_aggregation == "token_mean":
        message = (
            f"{verl} averages over the tokens of each micro-batch, and then over those, so a long response counts "
            "for less than in token_mean; at one sample a micro-batch it is sequence_mean."
        )
        yield difference("aggregation-differs", message, "algorithm.loss_aggregation")
    elif algorithm.loss_aggregation == "constant" and algorithm.loss_divisor != 1 and run.optim.micro_batch_size != 1:
        message = (
            f"{verl} sums over a micro-batch's samples, so the loss is as many times larger as that has samples. "
            "With optim.micro_batch_size=1 it is exact."
        )
        yield difference("aggregation-differs", message, "algorithm.loss_aggregation", "algorithm.loss_divisor")
    if not run.env.shuffle and layout.inference_engine(run) == "vllm":
        message = f"On {verl}, run.seed only orders the data, which is not shuffled. Use env.shuffle=true."
        yield note("no-effect", message, "run.seed", "env.shuffle")
    elif run.run.seed:
        message = f"{verl} seeds its sampling with each GPU's rank; run.seed only orders the data, under env.shuffle."
        yield difference("seed-differs", message, "run.seed")


def _checkpoints(run: Run) -> Iterator[Finding]:
    settings = run.run
    if settings.exit_every:
        message = f"verl cannot exit every {settings.exit_every} steps: it trains to the end in one go."
        yield difference("exit-differs", message, "run.exit_every")
