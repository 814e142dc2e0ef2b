"""Checks that several frameworks share: how GPUs divide a model and a batch, and where the frameworks differ."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from rlrun import envs
from rlrun.backends.mapping import rate_changes
from rlrun.config.keys import DEFAULTS
from rlrun.config.overrides import assignment
from rlrun.config.schema import Run
from rlrun.findings import Finding, count, difference, error, note

OVERLONG_KEYS = ("algorithm.overlong_fraction", "algorithm.overlong_penalty")


class Part(NamedTuple):
    """Something that a parallel size must divide."""

    number: int
    description: str
    """Follows the number in a sentence."""
    may_repeat: bool = False
    """Whether a multiple of the number will do too."""

    def fits(self, size: int) -> bool:
        return self.number % size == 0 or (self.may_repeat and size % self.number == 0)


def nearest_size(size: int, parts: Sequence[Part]) -> int:
    """Return the largest size up to this one that fits all the parts."""
    largest = min([size, *(part.number for part in parts if part.number and not part.may_repeat)])
    return next(one for one in range(largest, 0, -1) if all(part.fits(one) for part in parts))


def check_split(key: str, size: int, parts: Sequence[Part], *more_keys: str, gpus: int = 0) -> Iterator[Finding]:
    """Refuse a size that does not divide each part. The fix also divides `gpus`."""
    for part in parts:
        if not part.fits(size):
            rule = "divide, or be a multiple of," if part.may_repeat else "divide"
            message = f"{key}={size} must {rule} the {part.number} {part.description}."
            fix = f"{key}={nearest_size(size, [*parts, Part(gpus, 'GPUs')])}"
            yield error("layout-not-divisible", message, key, *more_keys, fix=[fix])
            return


def heads(run: Run) -> list[Part]:
    """List a model's heads. vLLM, SGLang, Ulysses and Megatron all split the key-value heads, or else copy them."""
    shape = run.model.architecture
    if shape is None:
        return []
    return [
        Part(shape.attention_heads, "attention heads of the model"),
        Part(shape.kv_heads, "key-value heads of the model", may_repeat=True),
    ]


def check_engine_size(run: Run, parts: Sequence[Part], gpus: int | None = None) -> Iterator[Finding]:
    """Refuse an inference engine that does not divide the GPUs that generate, or the other parts."""
    generating = Part(gpus or run.generating_gpus, "GPUs that generate")
    return check_split("rollout.engine_gpus", run.rollout.engine_gpus, [generating, *parts], "rollout.separate_gpus")


def check_layers(run: Run) -> Iterator[Finding]:
    if shape := run.model.architecture:
        parts = [Part(shape.layers, "layers of the model")]
        stages = run.model.parallel.pipeline
        yield from check_split("model.parallel.pipeline", stages, parts, gpus=math.gcd(stages, run.training_gpus))


def check_experts(run: Run, *parts: Part) -> Iterator[Finding]:
    key, size, shape = "model.parallel.expert", run.model.parallel.expert, run.model.architecture
    if shape and not shape.experts and size > 1:
        yield error("layout-not-divisible", f"{key} is {size}, but the model has no experts.", key, fix=[f"{key}=1"])
    else:
        experts = Part((shape and shape.experts) or 0, "experts of the model")
        yield from check_split(key, size, [experts, *parts])


def data_parallel(run: Run) -> int | None:
    """Return the number of replicas, or None if the training GPUs do not make whole ones."""
    replicas, spare = divmod(run.training_gpus, run.model.parallel.gpus_per_replica)
    return None if spare or replicas < 1 else replicas


def check_replicas(run: Run, third: str = "context", tensor_parts: Sequence[Part] = ()) -> Iterator[Finding]:
    """Refuse tensor, pipeline and `third` sizes whose product does not divide the training GPUs."""
    gpus = run.training_gpus
    sizes = {name: getattr(run.model.parallel, name) for name in ("tensor", "pipeline", third)}
    if gpus < 1 or gpus % math.prod(sizes.values()) == 0:
        return
    left, fix = gpus, []
    for name, size in sizes.items():
        fitting = nearest_size(size, [Part(left, "GPUs"), *tensor_parts]) if name == "tensor" else math.gcd(left, size)
        left //= fitting
        if fitting != size:
            fix.append(f"model.parallel.{name}={fitting}")
    product = " x ".join(f"{name} {size}" for name, size in sizes.items()).capitalize()
    message = f"{product} = {math.prod(sizes.values())} GPUs a replica does not divide the {gpus} that train."
    yield error("layout-not-divisible", message, *(f"model.parallel.{name}" for name in sizes), fix=fix)


def check_whole_nodes(run: Run, title: str) -> Iterator[Finding]:
    """Refuse GPUs that are set apart from training and split one of several nodes."""
    nodes, per_node = run.hardware.nodes, run.hardware.gpus_per_node
    apart = run.hardware.gpus - run.training_gpus
    if nodes > 1 and apart % per_node:
        key = "rollout.separate_gpus" if run.rollout.separate_gpus % per_node else "hardware.reserved_gpus"
        whole = min(math.ceil(apart / per_node), nodes - 1) * per_node - (apart - run.value(key))
        message = (
            f"{key}={run.value(key)} splits a node of {per_node} GPUs, but on several nodes {title} needs whole ones."
        )
        yield error("layout-not-divisible", message, key, "hardware.gpus_per_node", fix=[f"{key}={max(whole, 0)}"])


def check_batch(
    run: Run, title: str, micro: int, *, whole_groups: bool = False, step_unit: int = 1, prompts_unit: int = 1
) -> Iterator[Finding]:
    """Refuse a batch that does not give each replica whole micro-batches of `micro` samples.

    `whole_groups` is for a framework that counts a mini-batch in prompts. A step's samples must be a multiple of
    `step_unit`, and the fix's prompts one of `prompts_unit`.
    """
    algorithm, replicas = run.algorithm, data_parallel(run)
    if replicas is None or algorithm.samples_per_step % algorithm.minibatches:
        return  # Other checks report these.
    if whole_groups and algorithm.prompts_per_step % algorithm.minibatches:
        problem = (
            f"{title} counts a mini-batch in prompts, and {algorithm.prompts_per_step} cannot be cut into "
            f"{algorithm.minibatches} equal ones."
        )
    elif algorithm.samples_per_update % (replicas * micro):
        problem = (
            f"An update's {count(algorithm.samples_per_update, 'sample')} cannot be split over {replicas} "
            f"data-parallel replicas in micro-batches of {micro}."
        )
    elif algorithm.samples_per_step % step_unit:
        problem = (
            f"{title} refuses a step of {algorithm.samples_per_step} samples, which {step_unit} GPUs do not divide."
        )
    else:
        return
    prompts_unit = algorithm.minibatches if whole_groups else prompts_unit
    prompts = next_fitting_prompts(run, math.lcm(replicas * micro, step_unit), prompts_unit)
    keys = ("algorithm.prompts_per_step", "algorithm.group_size", "algorithm.minibatches", "optim.micro_batch_size")
    yield error("batch-not-divisible", problem, *keys, fix=[f"algorithm.prompts_per_step={prompts}"])


def next_fitting_prompts(run: Run, samples_unit: int, prompts_unit: int = 1) -> int:
    """Return the least `prompts_per_step` from the run's up, whose mini-batches hold whole units of both."""
    algorithm = run.algorithm
    samples = samples_unit * algorithm.minibatches
    step = math.lcm(samples // math.gcd(samples, algorithm.group_size), prompts_unit)
    return -(-algorithm.prompts_per_step // step) * step


def check_cuda(run: Run, title: str, hardware: str = "1x8h100") -> Iterator[Finding]:
    if run.hardware.device != "cuda":
        message = f"{title} needs CUDA GPUs, and hardware={run.hardware.name} has none."
        yield error("needs-cuda", message, "hardware.gpus_per_node", fix=[f"hardware={hardware}"])


def check_one_kl(run: Run, title: str) -> Iterator[Finding]:
    if run.algorithm.kl_beta and run.algorithm.kl_reward_beta:
        message = f"{title} has the KL in the loss or in the reward, not both."
        fix = ["algorithm.kl_reward_beta=0"]
        yield error("conflict", message, "algorithm.kl_beta", "algorithm.kl_reward_beta", fix=fix)


def check_native_graders(run: Run, keys: Iterable[str], graders: str) -> Iterator[Finding]:
    """Refuse settings that only rlrun's adapter applies, in a run that a framework's own `graders` grade."""
    for key in keys:
        if run.value(key) != DEFAULTS[key]:
            message = f"{graders} cannot apply {assignment(key, run.value(key))}."
            otherwise = "let rlrun grade: env.reward=math, or env.reward=FILE.py:FUNCTION"
            yield error("unsupported", message, key, fix=[assignment(key, DEFAULTS[key])], otherwise=otherwise)


def check_step_hook(run: Run, key: str, cause: str | None = None) -> Iterator[Finding]:
    """Report a native key that takes the hook through which an adapter sees a whole step's rewards."""
    if not run.env.is_portable:
        return
    problem = (
        f"With {cause or key}, rlrun cannot see a step's rewards together, so the run stops only once a step's "
        "worth of calls have failed in a row"
    )
    is_built_in = all(reward in envs.REWARDS for reward, _ in run.env.rewards)  # Those score no lower than a failure.
    if run.env.failed_reward is None and not is_built_in:
        message = f"{problem}, and a failed sample may rank above a graded one. Set env.failed_reward below any score."
        yield error("unsupported", message, key, "env.failed_reward")
    else:
        yield note("failures-differ", f"{problem}.", key, "env.max_failure_rate")


def note_schedule_by_update(run: Run, title: str) -> Iterator[Finding]:
    """Note a learning rate that moves after each update, where the embedded trainer's moves after each rollout."""
    if run.algorithm.updates_per_step > 1 and rate_changes(run):
        message = (
            f"{title} moves the learning rate after each of a rollout's {run.algorithm.updates_per_step} updates, so "
            "it is less than one rollout ahead of the embedded trainer's, and ends at the same place."
        )
        yield difference("schedule-differs", message, "optim.schedule", "optim.warmup_steps")


def note_group_of_one(run: Run, title: str) -> Iterator[Finding]:
    if run.algorithm.group_size == 1 and run.algorithm.compares_within_groups:
        message = f"{title} gives a group of one no baseline: the advantage is the reward, and not 0."
        yield difference("advantage-differs", message, "algorithm.group_size")
