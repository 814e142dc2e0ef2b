"""Settings, and axes of a sweep, that cannot change the result."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence

from rlrun import backends
from rlrun.backends.base import Facts
from rlrun.config import keys
from rlrun.config.overrides import format_value
from rlrun.config.schema import Run
from rlrun.findings import Finding, count, note, warning
from rlrun.plan.checks import site
from rlrun.plan.types import PlannedRun

CLAMPS = ("algorithm.clamp_eps_lower", "algorithm.clamp_eps_upper")
_ONE_UPDATE = "With one update a rollout the ratio is always 1"


def check(run: Run, facts: Facts) -> Iterator[Finding]:
    yield from _changed_in_vain(run)
    yield from _token_limits(run)
    if run.evaluates_only:
        return
    if run.algorithm.group_size == 1:
        support = backends.get(run.backend.name).support_for(run.backend.version).get("algorithm.group_size")
        # A backend that treats it otherwise has a note of its own.
        is_zero = support is None or support.level != "differs"
        outcome = "every advantage is 0, so nothing is learnt" if is_zero else "no sample has others to compare with"
        message = f"With algorithm.group_size=1 {outcome}."
        yield warning("group-of-one", message, "algorithm.group_size", fix=["algorithm.group_size=8"])
    if _ratio_is_one(run):
        message = f"{_ONE_UPDATE}, so the clamp eps has no effect. Add {_more_updates(run)}."
        yield note("clamp-has-no-effect", message, *CLAMPS, "algorithm.minibatches")
    if run.optim.warmup_steps >= facts.steps > 0:
        message = (
            f"optim.warmup_steps={run.optim.warmup_steps} outlasts the run's {facts.steps} steps, so optim.lr is never "
            "reached."
        )
        yield warning(
            "warmup-too-long",
            message,
            "optim.warmup_steps",
            "run.steps",
            fix=[f"optim.warmup_steps={facts.steps // 10}"],
        )


def dormant(run: Run) -> Iterator[Finding]:
    """Presets set these for the day that they are switched on, so only a sweep over one is worth a word."""
    algorithm = run.algorithm
    if algorithm.kl_beta == 0:
        message = "With algorithm.kl_beta=0 there is no KL in the loss."
        yield note("no-effect", message, "algorithm.kl_estimator", "algorithm.kl_beta", fix=["algorithm.kl_beta=0.01"])
    if algorithm.overlong_fraction == 0:
        message = "With algorithm.overlong_fraction=0 no response is penalised."
        yield note(
            "no-effect",
            message,
            "algorithm.overlong_penalty",
            "algorithm.overlong_fraction",
            fix=["algorithm.overlong_fraction=0.2"],
        )
    if _ratio_is_one(run):
        message = f"{_ONE_UPDATE}, and is never capped. Add {_more_updates(run)}."
        yield note("no-effect", message, "algorithm.dual_clip", "algorithm.minibatches")


def _ratio_is_one(run: Run) -> bool:
    return run.algorithm.updates_per_step == 1 and not backends.get(run.backend.name).ratio_moves_at_once(run)


def _more_updates(run: Run) -> str:
    """Smaller updates where the GPUs can still share one, and otherwise more of the same size."""
    algorithm = run.algorithm
    replicas = max(1, run.training_gpus // run.model.parallel.gpus_per_replica)
    unit = replicas * (run.optim.micro_batch_size or 1)
    for parts in (4, 2):
        if algorithm.prompts_per_step % parts == 0 and algorithm.samples_per_step % (parts * unit) == 0:
            return f"algorithm.minibatches={parts}"
    return f"algorithm.minibatches=4 algorithm.prompts_per_step={4 * algorithm.prompts_per_step}"


def _changed_in_vain(run: Run) -> Iterator[Finding]:
    algorithm, rollout, lora = run.algorithm, run.rollout, run.model.lora
    if algorithm.loss_divisor is not None and algorithm.loss_aggregation != "constant":
        message = f"algorithm.loss_divisor has no effect under {algorithm.loss_aggregation}."
        yield warning(
            "no-effect",
            message,
            "algorithm.loss_divisor",
            fix=["algorithm.loss_aggregation=constant"],
            otherwise="algorithm.loss_divisor=null",
        )
    if lora.rank == 0 and lora.alpha != keys.DEFAULTS["model.lora.alpha"]:
        message = "model.lora.alpha has no effect while model.lora.rank=0."
        yield warning("no-effect", message, "model.lora.alpha", fix=["model.lora.rank=16"])
    if algorithm.overlong_fraction and rollout.max_response_tokens and not run.overlong_buffer_tokens:
        message = (
            f"{algorithm.overlong_fraction:g} of {rollout.max_response_tokens} tokens is less than one, so no response "
            "is penalised."
        )
        yield note("no-effect", message, "algorithm.overlong_fraction", fix=["algorithm.overlong_fraction=0"])
    if rollout.eval_temperature == 0 and (rollout.eval_samples > 1 or rollout.eval_top_p < 1):
        message = "Greedy evaluation has no use for rollout.eval_samples or rollout.eval_top_p."
        yield warning(
            "no-effect",
            message,
            "rollout.eval_samples",
            "rollout.eval_top_p",
            "rollout.eval_temperature",
            fix=["rollout.eval_temperature=1"],
        )


def _token_limits(run: Run) -> Iterator[Finding]:
    total = run.rollout.max_total_tokens
    for key in ("rollout.max_prompt_tokens", "rollout.max_response_tokens"):
        if total and (run.value(key) or 0) >= total:
            message = f"{key}={run.value(key)} is never reached under rollout.max_total_tokens={total}."
            yield warning(
                "no-effect", message, key, "rollout.max_total_tokens", fix=[f"{key}=null"], otherwise="raise that"
            )


_TWINS = (
    CLAMPS,
    ("optim.adam_beta1", "optim.adam_beta2"),
    ("rollout.eval_samples", "rollout.eval_top_p"),
)
"""A finding's first key is the one without effect, and so is its twin if the finding names that too."""


def check_axes(points: Sequence[PlannedRun]) -> Iterator[Finding]:
    """`points` may share a folder, and are then trained once."""
    alike = defaultdict(list)
    reasons: dict[str, Finding] = {}
    idle_at = [(point, _idle_keys(point)) for point in points] if len(points) > 1 else []
    # A key at its neutral value has no finding, so that is what the others are the same as. Only the framework knows a
    # native key's, but one that it leaves unread at a point is unread at any value.
    unread = {_line(point, key) for point, idle in idle_at for key in idle if key.startswith("native.")}
    for point, idle in idle_at:
        neutral = {*idle, *(axis.key for axis in point.varied if unread and _line(point, axis.key) in unread)}
        place = (keys.DEFAULTS.get(axis.key) if axis.key in neutral else axis.value for axis in point.varied)
        alike[tuple(map(_comparable, place))].append(point)
        reasons = idle | reasons
    twins = [group for group in alike.values() if len(group) > 1]
    inert = [key for key in reasons if any(_varies(key, group) for group in twins)]
    spare = [cost for group in twins for cost in list({one.job.id: one.cost for one in group}.values())[1:]]
    affected = sum(map(len, twins))
    if not inert or not (spare or affected == len(points)):
        return
    where = "" if affected == len(points) else f" at {affected:,} of its {len(points):,} points"
    if spare:
        waste = f"{count(len(spare), 'run')} would only repeat another, wasting {site.in_words(spare)}"
    else:
        waste = "such points are one run, and are trained once"
    why = " ".join(dict.fromkeys(reasons[key].message for key in inert))
    message = f"The sweep varies {' and '.join(inert)}, which cannot change the result{where}: {waste}. {why}"
    yield warning("inert-axis", message, *dict.fromkeys([*inert, *(reasons[key].keys[-1] for key in inert)]))


def _idle_keys(point: PlannedRun) -> dict[str, Finding]:
    swept, idle = {axis.key for axis in point.varied}, dict[str, Finding]()
    for finding in (*dormant(point.job.run), *point.findings):
        if finding.is_no_effect and finding.keys:
            first = finding.keys[0]
            twins = next((pair for pair in _TWINS if first in pair), (first,))
            idle |= {key: finding for key in twins if key in swept and key in finding.keys}
    return idle


def _line(point: PlannedRun, key: str) -> tuple[object, ...]:
    """What the points have in common that differ from this one in `key` alone."""
    return key, *(_comparable(axis.value) for axis in point.varied if axis.key != key)


def _varies(key: str, points: Sequence[PlannedRun]) -> bool:
    return len({format_value(axis.value) for point in points for axis in point.varied if axis.key == key}) > 1


def _comparable(value: object) -> object:
    """16 is 16.0, and a list can be no key."""
    return value if isinstance(value, int | float) else format_value(value)
