"""Where slime reports its numbers. Its log has them unrounded, as `KIND N: {a Python dict}`, counted from 0."""

from __future__ import annotations

from collections.abc import Iterator

from rlrun.backends.mapping import rate_changes
from rlrun.backends.slime.versions import version_of
from rlrun.config.schema import Run
from rlrun.runtime.feed import Feed

EVALUATION_HOOK = "custom-eval-rollout-log-function-path"
EVALUATION_MODULE = "rlrun_slime_evaluations"
EVALUATION_FILE = "slime-evaluations.jsonl"
SAMPLE_HOOK = "custom-rollout-log-function-path"
SAMPLE_MODULE = "rlrun_slime_samples"
STEP_HOOK = "rollout-all-samples-process-path"
RATE_HOOK = "custom-megatron-before-train-step-hook-path"
RATE_MODULE = "rlrun_slime_rates"
RATE_FILE = "slime-rates.jsonl"

_ROLLOUT = {"reward": "rollout/raw_reward", "response_tokens": "rollout/response_lengths"}
"""`rollout/rewards` is what is left after normalising each group."""
_EVALUATION = {"eval_reward": r"eval/(?!.*-(truncated_ratio|pass@\d+)$)[^/]+"}


def variables(run: Run) -> dict[str, str]:
    """Keep Ray from dropping a line that differs from another worker's only in its numbers."""
    start = "" if version_of(run).has("@prints_metrics") else " - "
    return {"RAY_DEDUP_LOGS_ALLOW_REGEX": f"{start}(rollout|step|eval) [0-9]+: "}


def records_evaluations(run: Run) -> bool:
    return bool(run.evaluates_only or run.run.eval_every) and _is_free(run, EVALUATION_HOOK)


def records_samples(run: Run) -> bool:
    return _is_free(run, SAMPLE_HOOK)


def notes_dropped_groups(run: Run) -> bool:
    """Tell whether a native env needs the hook that sees them. A portable one always has it."""
    return records_samples(run) and run.algorithm.dynamic_sampling and _is_free(run, STEP_HOOK)


def needs_sample_log(run: Run) -> bool:
    return run.env.is_portable or records_samples(run) or records_evaluations(run)


def records_rates(run: Run) -> bool:
    """Tell whether the adapter records the learning rate. slime logs the next update's, which is fine if constant."""
    return rate_changes(run) and _is_free(run, RATE_HOOK)


def _is_free(run: Run, hook: str) -> bool:
    return version_of(run).has(hook) and not run.native_args.get(hook)


def evaluation_hook(run: Run) -> str:
    return f"{EVALUATION_MODULE}.{'record' if _evaluates_first(run) else 'record_after_rollout'}"


def closing_evaluation(run: Run, steps: int) -> tuple[str, ...] | None:
    # slime evaluates only at multiples of its interval. With no rollouts it needs to be told the schedule's length.
    if version_of(run).has("@always_trains"):
        return None
    is_due = run.run.eval_every and steps % run.run.eval_every == 0 and _evaluates_first(run)
    updates = steps * run.algorithm.minibatches
    return ("--num-rollout", "0", "--no-load-optim", "--lr-decay-iters", str(updates)) if is_due and steps else None


def feeds(run: Run) -> Iterator[Feed]:
    updates = run.algorithm.minibatches
    if records_rates(run):
        yield Feed({"lr": "lr"}, file=RATE_FILE)
    yield Feed(_ROLLOUT, line=_line(run, "rollout"), offset=1)
    is_last = updates == 1 and not run.run.eval_every
    yield Feed(version_of(run).metrics, line=_line(run, "step"), offset=1, units_per_step=updates, ends_step=is_last)
    if records_evaluations(run):
        yield Feed({"eval_reward": "eval/.+"}, file=EVALUATION_FILE)
    elif run.run.eval_every or run.evaluates_only:
        yield Feed(_EVALUATION, line=_line(run, "eval", "0"), offset=0 if _evaluates_first(run) else 1)
        yield Feed(_EVALUATION, line=_line(run, "eval", r"[1-9]\d*"), offset=1)


def _evaluates_first(run: Run) -> bool:
    if run.evaluates_only:
        return True
    return not run.native_args.get("skip-eval-before-train") and "train_async" not in (run.backend.entrypoint or "")


def _line(run: Run, kind: str, number: str = r"\d+") -> str:
    """Match only a line's first message, as slime also logs what the model wrote. A progress bar may precede it."""
    start = r"^(?:(?!\.py:\d+ - ).)*\.py:\d+ - "
    if version_of(run).has("@prints_metrics"):
        start = r"^(?:\S*\(\w+ pid=[^)]*\)\S* )?"  # Ray's name for the worker, in colour.
    return rf"{start}{kind} (?P<step>{number}): (?P<values>\{{.*\}})"
