"""Settings, and axes of a sweep, that cannot change the result."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from rlrun import backends
from rlrun.backends.base import Facts
from rlrun.config import keys
from rlrun.config.overrides import format_value
from rlrun.config.schema import Run
from rlrun.findings import Finding, count, note, warning
from rlrun.plan import costs
from rlrun.plan.types import PlannedRun

_CLAMPS = ("algorithm.clamp_eps_lower", "algorithm.clamp_eps_upper")
_PAIRS = (_CLAMPS, ("optim.adam_beta1", "optim.adam_beta2"), ("rollout.eval_samples", "rollout.eval_top_p"))
"""A finding's first key is the one without effect, and so is the other of its pair if the finding names that too."""
_LIMITS_OF_CODE = {
    **dict.fromkeys(("env.reward_timeout", "env.reward_workers"), ("rewards", "env.reward")),
    **dict.fromkeys(("env.episode_timeout", "env.max_episodes"), ("agents", "env.interaction or env.tools")),
}
_ONE_UPDATE = "With one update a rollout the ratio is always 1"


def check(run: Run, facts: Facts) -> Iterator[Finding]:
    yield from _unused_settings(run)
    yield from token_limits(run)
    if run.evaluates_only:
        return
    if run.algorithm.group_size == 1 and run.algorithm.compares_within_groups:
        support = backends.get(run.backend.name).support_of(run).get("algorithm.group_size")
        # A backend that treats it otherwise has a note of its own.
        is_zero = support is None or support.level != "differs"
        outcome = "every advantage is 0, so nothing is learnt" if is_zero else "no sample has others to compare with"
        message = f"With algorithm.group_size=1 {outcome}."
        yield warning("group-of-one", message, "algorithm.group_size", fix=["algorithm.group_size=8"])
    if _ratio_is_one(run):
        message = f"{_ONE_UPDATE}, so the clamp eps has no effect."
        yield note("clamp-has-no-effect", message, *_CLAMPS, "algorithm.minibatches", fix=_more_updates(run))
    if run.optim.warmup_steps >= facts.steps > 0:
        message = (
            f"optim.warmup_steps={run.optim.warmup_steps} outlasts the run's {facts.steps} steps, so optim.lr is never "
            "reached."
        )
        fix = [f"optim.warmup_steps={facts.steps // 10}"]
        yield warning("warmup-too-long", message, "optim.warmup_steps", "run.steps", fix=fix)


def check_axes(points: Sequence[PlannedRun]) -> Iterator[Finding]:
    """Warn of swept keys that cannot change the result. Points may share a folder, and are then trained once."""
    if len(points) < 2:
        return
    groups, reasons = _equivalent_points(points)
    unused = [key for key in reasons if any(_varies(key, group) for group in groups)]
    repeats = [cost for group in groups for cost in list({one.job.id: one.cost for one in group}.values())[1:]]
    affected = sum(map(len, groups))
    if not unused or not (repeats or affected == len(points)):
        return
    where = "" if affected == len(points) else f" at {affected:,} of its {len(points):,} points"
    if repeats:
        waste = f"{count(len(repeats), 'run')} would only repeat another, wasting {costs.in_words(repeats)}"
    else:
        waste = "such points are one run, and are trained once"
    causes = [reasons[key] for key in unused]
    why = " ".join(dict.fromkeys(cause.message for cause in causes))
    message = f"The sweep varies {' and '.join(unused)}, which cannot change the result{where}: {waste}. {why}"
    found = warning("inert-axis", message, *dict.fromkeys([*unused, *(cause.keys[-1] for cause in causes)]))
    # The causes' messages propose these already.
    yield replace(found, fix=tuple(dict.fromkeys(override for cause in causes for override in cause.fix)))


def _unused_settings(run: Run) -> Iterator[Finding]:
    algorithm, rollout, lora = run.algorithm, run.rollout, run.model.lora
    if algorithm.loss_divisor is not None and algorithm.loss_aggregation != "constant":
        key, fix = "algorithm.loss_divisor", ["algorithm.loss_aggregation=constant"]
        message = f"{key} has no effect under {algorithm.loss_aggregation}."
        yield warning("no-effect", message, key, fix=fix, otherwise=f"{key}=null")
    if lora.rank == 0 and lora.alpha != keys.DEFAULTS["model.lora.alpha"]:
        message = "model.lora.alpha has no effect while model.lora.rank=0."
        yield warning("no-effect", message, "model.lora.alpha", fix=["model.lora.rank=16"])
    if algorithm.overlong_fraction and rollout.max_response_tokens and not run.overlong_buffer_tokens:
        message = (
            f"{algorithm.overlong_fraction:g} of {rollout.max_response_tokens} tokens is less than one, so no response "
            "is penalised."
        )
        yield note("no-effect", message, "algorithm.overlong_fraction", fix=["algorithm.overlong_fraction=0"])
    for key, (needed, lack) in _LIMITS_OF_CODE.items():
        if run.value(key) != keys.DEFAULTS[key] and run.env.is_portable and not getattr(run.env, needed):
            yield warning("no-effect", f"{key} has no effect without {lack}.", key)
    if rollout.eval_temperature == 0 and (rollout.eval_samples > 1 or rollout.eval_top_p < 1):
        message = "Greedy evaluation has no use for rollout.eval_samples or rollout.eval_top_p."
        about = ("rollout.eval_samples", "rollout.eval_top_p", "rollout.eval_temperature")
        yield warning("no-effect", message, *about, fix=["rollout.eval_temperature=1"])


def token_limits(run: Run) -> Iterator[Finding]:
    total_key, total = "rollout.max_total_tokens", run.rollout.max_total_tokens
    for key in ("rollout.max_prompt_tokens", "rollout.max_response_tokens"):
        if total and (run.value(key) or 0) >= total:
            message = f"{key}={run.value(key)} is never reached under {total_key}={total}."
            yield warning("no-effect", message, key, total_key, fix=[f"{key}=null"], otherwise="a higher total")


def _switched_off_settings(run: Run) -> Iterator[Finding]:
    """Yield the unused settings that presets give in advance, which are reported only if a sweep varies them."""
    if run.algorithm.kl_beta == 0:
        message = "With algorithm.kl_beta=0 there is no KL in the loss."
        yield note("no-effect", message, "algorithm.kl_estimator", "algorithm.kl_beta", fix=["algorithm.kl_beta=0.01"])
    if run.algorithm.overlong_fraction == 0:
        message = "With algorithm.overlong_fraction=0 no response is penalised."
        about = ("algorithm.overlong_penalty", "algorithm.overlong_fraction")
        yield note("no-effect", message, *about, fix=["algorithm.overlong_fraction=0.2"])
    if _ratio_is_one(run):
        message = f"{_ONE_UPDATE}, and is never capped."
        yield note("no-effect", message, "algorithm.dual_clip", "algorithm.minibatches", fix=_more_updates(run))


def _ratio_is_one(run: Run) -> bool:
    return run.algorithm.updates_per_step == 1 and not backends.get(run.backend.name).ratio_moves_at_once(run)


def _more_updates(run: Run) -> list[str]:
    """Propose smaller updates where the GPUs can still share one, and otherwise more of the same size."""
    algorithm = run.algorithm
    replicas = max(1, run.training_gpus // run.model.parallel.gpus_per_replica)
    unit = replicas * (run.optim.micro_batch_size or 1)
    for parts in (4, 2):
        if algorithm.prompts_per_step % parts == 0 and algorithm.samples_per_step % (parts * unit) == 0:
            return [f"algorithm.minibatches={parts}"]
    return ["algorithm.minibatches=4", f"algorithm.prompts_per_step={4 * algorithm.prompts_per_step}"]


def _equivalent_points(points: Sequence[PlannedRun]) -> tuple[list[list[PlannedRun]], dict[str, Finding]]:
    """Return the groups of points that differ only in unused keys, and the finding that says why each is unused."""
    groups = defaultdict(list)
    reasons: dict[str, Finding] = {}
    unused_at = [(point, _unused_axes(point)) for point in points]
    # A key at its neutral value has no finding, so that is what the others are the same as. Only the framework knows a
    # native key's, but one that it ignores at a point is ignored at any value.
    ignored = {_line(point, key) for point, unused in unused_at for key in unused if key.startswith("native.")}
    for point, unused in unused_at:
        neutral = {*unused, *(axis.key for axis in point.varied if ignored and _line(point, axis.key) in ignored)}
        values = (keys.DEFAULTS.get(axis.key) if axis.key in neutral else axis.value for axis in point.varied)
        groups[tuple(map(_comparable, values))].append(point)
        reasons = unused | reasons
    return [group for group in groups.values() if len(group) > 1], reasons


def _unused_axes(point: PlannedRun) -> dict[str, Finding]:
    swept, unused = {axis.key for axis in point.varied}, dict[str, Finding]()
    for finding in (*_switched_off_settings(point.job.run), *point.findings):
        if finding.is_no_effect and finding.keys:
            first = finding.keys[0]
            affected = next((pair for pair in _PAIRS if first in pair), (first,))
            unused |= {key: finding for key in affected if key in swept and key in finding.keys}
    return unused


def _line(point: PlannedRun, key: str) -> tuple[object, ...]:
    """Identify the line through this point along `key`: the points that differ from it in that key alone."""
    return key, *(_comparable(axis.value) for axis in point.varied if axis.key != key)


def _varies(key: str, points: Sequence[PlannedRun]) -> bool:
    return len({format_value(axis.value) for point in points for axis in point.varied if axis.key == key}) > 1


def _comparable(value: object) -> object:
    """Make a value hashable, with 16 equal to 16.0."""
    return value if isinstance(value, int | float) else format_value(value)
