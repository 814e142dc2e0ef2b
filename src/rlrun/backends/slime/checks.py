"""What slime would refuse, round down, or fail on later."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace

from rlrun.backends import checks
from rlrun.backends.base import Facts
from rlrun.backends.checks import Part
from rlrun.backends.mapping import micro_batch_size, rate_changes
from rlrun.backends.mcore import checks as mcore_checks
from rlrun.backends.slime import translate
from rlrun.backends.slime.versions import (
    STEP_AHEAD_ENTRYPOINT,
    VERSIONS,
    entrypoint_of,
    is_recorded,
    key_of,
    version_of,
)
from rlrun.config.overrides import format_value, removal
from rlrun.config.schema import Run
from rlrun.findings import Finding, count, error, is_placeholder, needs, shell_words, warning
from rlrun.memory.usage import native_count

FAMILIES = ("llama", "qwen2", "qwen3", "qwen3_moe", "qwen3_5")
_LONG_NAMES = {"dp": "data", "pp": "pipeline", "ep": "expert"}


@dataclass(frozen=True)
class MegatronCheckout:
    """A need: the clone of Megatron-LM, with slime's patch, from which slime imports `megatron.training`."""

    search_path: str
    directory: str
    """Where the trainer starts."""
    key: str = "backend.variables.PYTHONPATH"

    def check(self, *, use_network: bool) -> Finding | None:
        folders = (os.path.join(self.directory, folder) for folder in self.search_path.split(os.pathsep))
        if is_placeholder(self.search_path) or any(os.path.isdir(f"{folder}/megatron/training") for folder in folders):
            return None
        message = (
            f"The trainer's PYTHONPATH is {self.search_path}, which has no clone of Megatron-LM. Set "
            "values.megatron_checkout in the site file (`rlrun init`), or add site.megatron_checkout=PATH."
        )
        return needs("missing-path", message, "backend.variables.PYTHONPATH", "site.megatron_checkout")


def check(run: Run, facts: Facts) -> Iterator[Finding]:
    yield from mcore_checks.check_model(run, FAMILIES, "slime")
    yield from checks.check_cuda(run, "slime")
    is_other = version_of(run).is_other_tree
    if run.hardware.device == "cuda" and run.training_gpus > 0:
        # ray/rollout.py takes an engine's node from its rank: https://github.com/THUDM/slime/pull/2373
        for found in checks.check_whole_nodes(run, f"slime {VERSIONS[0].name}" if is_other else "slime"):
            yield replace(found, level="warning") if is_other else found
        yield from _engine_size(run)
        yield from _inner_parallelism(run)
        yield from _offloading(run)
        yield from _allocator(run)
        yield from checks.check_batch(run, "slime", micro_batch_size(run))
    yield from _algorithm(run, facts)
    yield from _lengths(run)
    yield from _placeholder_lengths(run)
    yield from _asynchronous(run)
    yield from _schedule(run, facts)
    yield from _oversampling(run)
    yield from _evaluation_data(run)
    yield from _older_tree(run, facts)
    yield from _own_critic(run)


def _older_tree(run: Run, facts: Facts) -> Iterator[Finding]:
    version, every = version_of(run), run.run.save_every
    title = version.table().title
    if version.has("@only_megatron_weights") and not run.model.megatron_checkpoint:
        message = (
            f"Hugging Face weights are not supported by {title}. Convert model.path with its "
            "tools/convert_hf_to_torch_dist.py, and add model.megatron_checkpoint=FOLDER."
        )
        yield error("unsupported", message, "model.megatron_checkpoint", "model.path")
    if version.has("@no_last_save") and every and run.run.steps and run.run.steps % every:
        message = f"Steps after the last multiple of run.save_every={every} are not saved by {title}."
        yield warning("last-step-not-saved", message, "run.save_every", "run.steps")


def _own_critic(run: Run) -> Iterator[Finding]:
    if not translate.has_critic(run) or translate.keeps_critic(run):
        return
    # Its placement_group.py asks Ray for these too, and waits for ever.
    title, key = version_of(run).table().title, "hardware.reserved_gpus"
    nodes, width = (native_count(run, name) for name in (translate.CRITIC_NODES, "critic-num-gpus-per-node"))
    usual_nodes, usual_width = translate.training_pool(run)
    gpus = (nodes or usual_nodes) * (width or usual_width)
    if run.hardware.reserved_gpus < gpus:
        message = (
            f"The critic of {title} takes {count(gpus, 'GPU')} of its own, but {key}={run.hardware.reserved_gpus}."
        )
        yield error("conflict", message, key, "algorithm.baseline", fix=[f"{key}={(run.hardware.gpus + 1) // 2}"])
    message = (
        f"rlrun does not save or resume the critic of {title}. {key_of('critic-save')} and {key_of('critic-load')} "
        "give its folders."
    )
    yield warning("critic-not-resumed", message, "algorithm.baseline")


def _algorithm(run: Run, facts: Facts) -> Iterator[Finding]:
    algorithm, estimator = run.algorithm, translate.estimator(run)
    loss = estimator if estimator in ("gspo", "cispo") else "ppo"  # loss.py, policy_loss_function
    if algorithm.policy_loss not in (loss, "native"):
        message = (
            f"slime chooses the advantages and the loss with one flag, and --{translate.ESTIMATOR} {estimator} has the "
            f"loss {loss}, not {algorithm.policy_loss}."
        )
        keys = ("algorithm.policy_loss", "algorithm.baseline")
        yield error("unsupported", message, *keys, fix=[f"algorithm.policy_loss={loss}"])
    key = "algorithm.kl_reward_beta"
    if algorithm.kl_reward_beta and algorithm.compares_within_groups:  # ppo_utils.py, get_grpo_returns
        message = f"slime would ignore {key}={algorithm.kl_reward_beta:g} with algorithm.baseline={algorithm.baseline}."
        yield error("unsupported", message, key, "algorithm.baseline", fix=[f"{key}=0"])
    else:
        yield from checks.check_one_kl(run, "slime")
    warmup = native_count(run, "num-critic-only-steps") or 0
    if translate.has_critic(run) and 0 < facts.steps <= warmup:  # train.py saves the policy only once it trains.
        key = key_of("num-critic-only-steps")
        message = f"With {key}={warmup}, none of the run's {facts.steps} steps would train or save the policy."
        yield error("conflict", message, key, "run.steps", fix=[f"{key}={facts.steps - 1}"])


def _lengths(run: Run) -> Iterator[Finding]:
    prompt, context = run.rollout.max_prompt_tokens, translate.context_tokens(run)
    # sglang_rollout.py, generate
    if translate.response_tokens(run) is None and not translate.has_custom_generator(run):
        message = "slime's generator needs a response limit."
        yield error("no-length-limit", message, "rollout.max_response_tokens", fix=["rollout.max_response_tokens=2048"])
    if prompt and context and prompt >= context:
        message = (
            f"slime refuses rollout.max_prompt_tokens={prompt}, which leaves no response under "
            f"rollout.max_total_tokens={context}."
        )
        fix = ["rollout.max_prompt_tokens=null"]
        yield error("conflict", message, "rollout.max_prompt_tokens", "rollout.max_total_tokens", fix=fix)


def _placeholder_lengths(run: Run) -> Iterator[Finding]:
    # slime has no use for --seq-length, but Megatron's validator checks it.
    native, ways, key = run.native_args, run.model.parallel.context, key_of("seq-length")
    length = native.get("seq-length") or translate.placeholder_length(run)
    positions = native.get("max-position-embeddings")
    if not isinstance(length, int):
        return
    if ways > 1 and length % (2 * ways):
        message = (
            f"Megatron checks that 2 x model.parallel.context={ways} divides {key}={length}, which slime does not "
            "otherwise use."
        )
        yield error("length-not-divisible", message, "model.parallel.context", key, fix=[removal(key)])
    if isinstance(positions, int) and 0 < positions < length:
        limit = key_of("max-position-embeddings")
        message = f"Megatron checks that {limit}={positions} is at least --seq-length {length}."
        yield error("conflict", message, limit, key, fix=[removal(limit)])


def _asynchronous(run: Run) -> Iterator[Finding]:
    key, is_step_ahead = "rollout.asynchronous", entrypoint_of(run) == STEP_AHEAD_ENTRYPOINT
    if (translate.is_asynchronous(run) or is_step_ahead) and not run.rollout.separate_gpus:  # train_async.py, train
        cause = "backend.entrypoint" if is_step_ahead else key
        half = run.hardware.nodes // 2 * run.hardware.gpus_per_node or run.hardware.gpus // 2
        fix = [f"rollout.separate_gpus={half}"] if half else ["hardware=1x8h100", "rollout.separate_gpus=4"]
        message = f"{cause}={format_value(run.value(cause))} generates while it trains, so it needs its own GPUs."
        yield error("conflict", message, cause, "rollout.separate_gpus", fix=fix)
    if not translate.is_asynchronous(run):
        return
    # Both are from fully_async_rollout.py.
    if run.run.eval_every and not run.native_args.get("eval-function-path"):
        message = (
            f"slime's asynchronous rollout fails when asked to evaluate, and run.eval_every is {run.run.eval_every}."
        )
        yield error("conflict", message, key, "run.eval_every", fix=["run.eval_every=null"])
    if run.algorithm.dynamic_sampling and is_recorded(run):
        message = f"In slime {VERSIONS[0].name} the asynchronous rollout never calls the filter of dynamic sampling."
        fix = ["algorithm.dynamic_sampling=false"]
        yield error("conflict", message, key, "algorithm.dynamic_sampling", fix=fix, otherwise=f"{key}=false")


def _schedule(run: Run, facts: Facts) -> Iterator[Finding]:
    yield from mcore_checks.check_warmup(run, facts.steps)
    if run.native_args.get("no-load-optim") and rate_changes(run):
        message = "With --no-load-optim, a restart begins the learning rate's schedule again."
        keys = ("optim.schedule", "optim.warmup_steps", key_of("no-load-optim"))
        yield warning("schedule-restarts", message, *keys, fix=["optim.schedule=constant", "optim.warmup_steps=0"])


def _oversampling(run: Run) -> Iterator[Finding]:
    key, prompts = key_of("over-sampling-batch-size"), run.algorithm.prompts_per_step
    size = run.native_args.get("over-sampling-batch-size", False)
    drawn = prompts if size is False else size
    if isinstance(drawn, int) and drawn < prompts:
        message = f"{key}={drawn} must be at least algorithm.prompts_per_step={prompts}."
        yield error("conflict", message, key, "algorithm.prompts_per_step", fix=[f"{key}={2 * prompts}"])
    has_filter = run.algorithm.dynamic_sampling or "dynamic-sampling-filter-path" in run.native_args
    has_other_rollout = run.rollout.asynchronous or translate.ROLLOUT_FUNCTION in run.native_args
    interrupts = drawn != prompts or has_filter or has_other_rollout
    if run.rollout.partial and not interrupts:  # sglang_rollout.py, generate_rollout_async
        message = (
            f"slime waits for all {prompts} prompts of a rollout, so rollout.partial=true has no unfinished sample to "
            "carry over."
        )
        yield warning("no-effect", message, "rollout.partial", key, fix=[f"{key}={2 * prompts}"])


def _evaluation_data(run: Run) -> Iterator[Finding]:
    words, key = run.native_args.get("eval-prompt-data"), key_of("eval-prompt-data")
    if isinstance(words, list) and len(words) > 1 and len(words) % 2:
        message = f"{key} takes a name before each path, but has {len(words)} items. Write {key}=[NAME,PATH]."
        yield error("bad-value", message, key)


def _engine_size(run: Run) -> Iterator[Finding]:
    # ray/rollout.py rounds the number of engines down.
    parts = []
    if run.hardware.nodes > 1:
        parts.append(Part(run.hardware.gpus_per_node, "GPUs of a node", may_repeat=True))
    # SGLang's own data or pipeline parallelism changes how an engine's GPUs share the heads.
    if all(_size(run, kind)[1] == 1 for kind in ("dp", "pp")):
        parts += checks.heads(run)
    return checks.check_engine_size(run, parts)


def _allocator(run: Run) -> Iterator[Finding]:
    key = f"backend.variables.{translate.ALLOCATOR}"
    if translate.offloads_trainer(run) and "expandable_segments:True" in run.variables.get(translate.ALLOCATOR, ""):
        message = (
            f"{key} turns expandable segments on, and slime then fails to hand the GPUs between training and "
            "generation."
        )
        yield error("conflict", message, key, fix=[f"{key}=expandable_segments:False"])


def _size(run: Run, kind: str) -> tuple[str, int]:
    """Return one of SGLang's own parallel sizes, and the key that gives it under either of its names."""
    for name in (f"sglang-{kind}-size", f"sglang-{_LONG_NAMES[kind]}-parallel-size"):
        size = native_count(run, name) or 1
        if size > 1:
            return key_of(name), size
    return key_of(f"sglang-{kind}-size"), 1


def _inner_parallelism(run: Run) -> Iterator[Finding]:
    # validate_args in slime's sglang_utils/arguments.py, and SGLang's ServerArgs.
    room = run.rollout.engine_gpus
    for kind in ("pp", "dp", "ep"):
        key, size = _size(run, kind)
        if room % size:
            message = (
                f"{key}={size} must divide the {count(room, 'GPU')} that rollout.engine_gpus={run.rollout.engine_gpus} "
                "gives each stage of an engine."
            )
            fix = [f"{key}={math.gcd(room, size)}"]
            yield error("layout-not-divisible", message, key, "rollout.engine_gpus", fix=fix)
        elif kind == "pp":
            room //= size
        elif kind == "dp" and size > 1 and not run.native_args.get("sglang-enable-dp-attention"):
            switch = key_of("sglang-enable-dp-attention")
            message = f"slime allows {key}={size} only for attention."
            yield error("conflict", message, key, switch, fix=[f"{switch}=true"], otherwise=shell_words([removal(key)]))


def _offloading(run: Run) -> Iterator[Finding]:
    for name in ("offload-train", "offload-rollout"):
        is_turned_off = run.native_args.get(f"no-{name}")
        if run.native_args.get(name) is False and not run.rollout.separate_gpus and not is_turned_off:
            message = (
                f"{key_of(name)}=false only leaves the flag out, and slime turns it on where the same GPUs train and "
                "generate."
            )
            yield warning("no-effect", message, key_of(name), fix=[f"{key_of(f'no-{name}')}=true"])
