"""What slime would refuse, round down, or fail on later."""

from __future__ import annotations

from collections.abc import Iterator

from rlrun.backends import checks, mcore
from rlrun.backends.base import Facts
from rlrun.backends.fixes import removal
from rlrun.backends.mapping import micro_batch_size
from rlrun.backends.slime import engines, flags, grading, pairs
from rlrun.backends.slime.dialects import RECORDED, is_recorded
from rlrun.backends.slime.native import key_of
from rlrun.config.overrides import format_value
from rlrun.config.schema import Run
from rlrun.findings import Finding, error, warning

FAMILIES = ("llama", "qwen2", "qwen3", "qwen3_moe", "qwen3_5")


def check(run: Run, facts: Facts) -> Iterator[Finding]:
    yield from mcore.check_model(run, FAMILIES, "slime")
    yield from checks.needs_cuda(run, "slime")
    if run.hardware.device == "cuda" and run.training_gpus > 0:
        yield from engines.check(run)
        yield from mcore.check_batch(run, micro_batch_size(run))
    yield from _lengths(run)
    yield from _placeholder_lengths(run)
    yield from grading.check(run)
    yield from _asynchronous(run)
    yield from _schedule(run, facts)
    yield from _oversampling(run)
    yield from _evaluation_data(run)
    yield from pairs.check(run)


def _lengths(run: Run) -> Iterator[Finding]:
    prompt, context = run.rollout.max_prompt_tokens, flags.context_tokens(run)
    if flags.response_tokens(run) is None and not flags.has_custom_generator(run):  # sglang_rollout.py, generate
        message = "slime's generator needs a response limit. Add rollout.max_response_tokens=2048."
        yield error("no-length-limit", message, "rollout.max_response_tokens")
    if prompt and context and prompt >= context:
        message = (
            f"slime refuses rollout.max_prompt_tokens={prompt}, which leaves no response under "
            f"rollout.max_total_tokens={context}. Use rollout.max_prompt_tokens=null."
        )
        yield error("conflict", message, "rollout.max_prompt_tokens", "rollout.max_total_tokens")


def _placeholder_lengths(run: Run) -> Iterator[Finding]:
    """slime has no use for --seq-length, but Megatron's validator checks it."""
    native, ways, key = run.native_args, run.model.parallel.context, key_of("seq-length")
    length, positions = native.get("seq-length") or flags.placeholder_length(run), native.get("max-position-embeddings")
    if not isinstance(length, int):
        return
    if ways > 1 and length % (2 * ways):
        message = (
            f"Megatron checks that 2 x model.parallel.context={ways} divides {key}={length}, which slime does not "
            f"otherwise use. Add {removal(key)}."
        )
        yield error("length-not-divisible", message, "model.parallel.context", key)
    if isinstance(positions, int) and 0 < positions < length:
        limit = key_of("max-position-embeddings")
        message = f"Megatron checks that {limit}={positions} is at least --seq-length {length}. Add {removal(limit)}."
        yield error("conflict", message, limit, key)


def _asynchronous(run: Run) -> Iterator[Finding]:
    key, is_step_ahead = "rollout.asynchronous", flags.entry_point(run) == flags.STEP_AHEAD_ENTRY_POINT
    if (flags.is_asynchronous(run) or is_step_ahead) and not run.rollout.separate_gpus:  # train_async.py, train
        cause = "backend.entrypoint" if is_step_ahead else key
        half = run.hardware.nodes // 2 * run.hardware.gpus_per_node or run.hardware.gpus // 2
        fix = f"rollout.separate_gpus={half}" if half else "hardware=1x8h100 rollout.separate_gpus=4"
        message = (
            f"{cause}={format_value(run.value(cause))} generates while it trains, so it needs its own GPUs. Add {fix}."
        )
        yield error("conflict", message, cause, "rollout.separate_gpus")
    if not flags.is_asynchronous(run):
        return
    # Both are from fully_async_rollout.py.
    if run.run.eval_every and not run.native_args.get("eval-function-path"):
        message = (
            f"slime's asynchronous rollout fails when asked to evaluate, and run.eval_every is {run.run.eval_every}. "
            "Use run.eval_every=null."
        )
        yield error("conflict", message, key, "run.eval_every")
    if run.algorithm.dynamic_sampling and is_recorded(run):
        message = (
            f"In slime {RECORDED} the asynchronous rollout never calls the filter of dynamic sampling. "
            f"Use algorithm.dynamic_sampling=false or {key}=false."
        )
        yield error("conflict", message, key, "algorithm.dynamic_sampling")


def _schedule(run: Run, facts: Facts) -> Iterator[Finding]:
    yield from mcore.check_warmup(run, facts.steps)
    if run.native_args.get("no-load-optim") and (run.optim.warmup_steps or run.optim.schedule != "constant"):
        message = (
            "With --no-load-optim, a restart begins the learning rate's schedule again. "
            "Use optim.schedule=constant optim.warmup_steps=0."
        )
        yield warning("schedule-restarts", message, "optim.schedule", "optim.warmup_steps", key_of("no-load-optim"))


def _oversampling(run: Run) -> Iterator[Finding]:
    key, prompts = key_of("over-sampling-batch-size"), run.algorithm.prompts_per_step
    given = run.native_args.get("over-sampling-batch-size", False)
    drawn = prompts if given is False else given
    if isinstance(drawn, int) and drawn < prompts:
        message = f"{key}={drawn} must be at least algorithm.prompts_per_step={prompts}. Try {key}={2 * prompts}."
        yield error("conflict", message, key, "algorithm.prompts_per_step")
    has_filter = run.algorithm.dynamic_sampling or "dynamic-sampling-filter-path" in run.native_args
    interrupts = drawn != prompts or has_filter or run.rollout.asynchronous or flags.ROLLOUT_FUNCTION in run.native_args
    if run.rollout.partial and not interrupts:  # sglang_rollout.py, generate_rollout_async
        message = (
            f"slime waits for all {prompts} prompts of a rollout, so rollout.partial=true has no unfinished sample "
            f"to carry over. Add {key}={2 * prompts}."
        )
        yield warning("no-effect", message, "rollout.partial", key)


def _evaluation_data(run: Run) -> Iterator[Finding]:
    words, key = run.native_args.get("eval-prompt-data"), key_of("eval-prompt-data")
    if isinstance(words, list) and len(words) > 1 and len(words) % 2:
        message = f"{key} takes a name before each path, but has {len(words)} items. Write {key}=[NAME,PATH]."
        yield error("bad-value", message, key)
