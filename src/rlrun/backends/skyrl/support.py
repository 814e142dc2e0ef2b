"""How SkyRL treats each setting, and the notes for runs on which it differs from the embedded trainer."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from rlrun.backends.checks import note_group_of_one, note_schedule_by_update
from rlrun.backends.mapping import micro_batch_size
from rlrun.backends.skyrl import translate
from rlrun.backends.skyrl.versions import version_of
from rlrun.backends.support import Support, differs, exact, unsupported
from rlrun.config.schema import Run
from rlrun.findings import Finding, difference

_COMPUTED = (
    *("algorithm.clamp_eps_lower", "algorithm.clamp_eps_upper", "algorithm.dual_clip"),
    *("algorithm.normalize_by_std", "algorithm.loss_divisor"),
    *("algorithm.kl_estimator", "algorithm.kl_reward_beta", "algorithm.tis_cap"),
)
_PARSED = (
    *("algorithm.prompts_per_step", "algorithm.passes"),
    *("rollout.top_p", "rollout.max_prompt_tokens", "rollout.max_response_tokens"),
    *("rollout.top_k", "rollout.stop", "rollout.thinking", "rollout.chat_template_kwargs"),
    *("rollout.eval_temperature", "rollout.eval_top_p", "rollout.eval_samples"),
    *("rollout.engine_gpus", "rollout.engine_memory_fraction", "rollout.separate_gpus", "hardware.reserved_gpus"),
    *("optim.lr", "optim.weight_decay", "optim.grad_clip", "optim.adam_beta1", "optim.adam_beta2"),
    *("optim.micro_batch_size", "optim.micro_batch_tokens"),
    *("model.lora.rank", "model.lora.alpha", "model.recompute", "backend.engine"),
    *("run.seed", "run.epochs"),
)
_MEGATRON_ONLY = ("model.parallel.tensor", "model.parallel.pipeline", "model.parallel.expert", "optim.adam_eps")

CELLS: Mapping[str, Support] = {
    **dict.fromkeys(_COMPUTED, exact("computed")),
    **dict.fromkeys(_PARSED, exact("parsed")),
    **dict.fromkeys(_MEGATRON_ONLY, exact("parsed", "Megatron engine only")),
    "algorithm.policy_loss": exact("computed", only=(*translate.LOSSES, "native")),
    "algorithm.baseline": exact("computed", "A critic on FSDP only", only=(*translate.ESTIMATORS, "native")),
    "algorithm.loss_aggregation": exact("computed", only=tuple(translate.REDUCTIONS)),
    "algorithm.group_size": differs("computed", "A group of one has no baseline"),
    "algorithm.minibatches": exact("parsed", "Of whole groups"),
    "algorithm.kl_beta": differs("computed", "Always a sequence mean"),
    "algorithm.entropy_bonus": differs("computed", "A token mean in each micro-batch"),
    "algorithm.dynamic_sampling": differs("parsed", "Redraws whole batches"),
    "algorithm.overlong_fraction": exact("computed", "By rlrun's adapter; one turn only"),
    "algorithm.overlong_penalty": exact("computed", "By rlrun's adapter; one turn only"),
    "rollout.temperature": differs("parsed", "Not applied to FSDP's reference, or to TIS"),
    "rollout.max_total_tokens": differs("parsed", "Checked before a turn"),
    "rollout.max_turns": differs("parsed", "Left to its own envs"),
    "rollout.engine": exact("parsed", only=("vllm", None)),
    "rollout.asynchronous": unsupported("Needs another entry point"),
    "rollout.partial": unsupported("Needs another entry point"),
    "optim.schedule": differs(
        "parsed", "The rate moves after each update; constant on Megatron", only=tuple(translate.SCHEDULERS)
    ),
    "optim.warmup_steps": differs("parsed", "The rate moves after each update"),
    "optim.offload": exact("parsed", "FSDP offloads the weights too"),
    "model.parallel.context": exact("parsed", "Ulysses on FSDP"),
    "model.from_scratch": unsupported(),
    "model.tokenizer": unsupported("Comes with the weights"),
    "env.shuffle": exact("computed", "Turned off by rlrun's adapter"),
    "run.steps": exact("computed"),
    "run.exit_every": unsupported(),
    "run.keep_every": exact("computed", "By rlrun"),
}


def differences(run: Run) -> Iterator[Finding]:
    yield from _loss(run)
    yield from _sampling(run)
    yield from _lengths(run)
    yield from _aggregation(run)
    yield from note_schedule_by_update(run, "SkyRL")


def _loss(run: Run) -> Iterator[Finding]:
    algorithm, aggregation = run.algorithm, run.algorithm.loss_aggregation
    yield from note_group_of_one(run, "SkyRL")
    if algorithm.baseline == "batch_mean" and run.rollout.max_turns > 1:  # trainer.py, compute_advantages_and_returns
        message = "SkyRL counts the env's replies among the tokens whose mean and standard deviation it takes."
        yield difference("advantage-differs", message, "algorithm.baseline", "rollout.max_turns")
    divisor = "the mean length" if aggregation == "token_mean" else "algorithm.loss_divisor"
    reweighted = f"Against {aggregation}, a sample's term is multiplied by {divisor} / its own length."
    if algorithm.kl_beta and aggregation != "sequence_mean":
        message = f"SkyRL averages the KL over each sample, then over the samples. {reweighted}"
        yield difference("kl-differs", message, "algorithm.kl_beta", "algorithm.loss_aggregation")
    is_one_by_one = micro_batch_size(run) == 1 and not run.optim.micro_batch_tokens
    if algorithm.entropy_bonus and not (is_one_by_one and aggregation == "sequence_mean"):
        shared = "A token's weight depends on the lengths of the samples that share its micro-batch."
        effect = reweighted if is_one_by_one else shared
        message = f"SkyRL averages the entropy over each micro-batch's tokens. {effect}"
        yield difference("entropy-differs", message, "algorithm.entropy_bonus", "algorithm.loss_aggregation")


def _aggregation(run: Run) -> Iterator[Finding]:
    algorithm, lengths, version = run.algorithm, translate.lengths(run), version_of(run)
    if algorithm.loss_aggregation == "token_mean" and not version.has("@minibatch_loss"):
        message = (
            f"{version.subject} takes the token mean in each micro-batch of {micro_batch_size(run)}, and "
            "weights those equally. With one sample each, that is sequence_mean."
        )
        yield difference("aggregation-differs", message, "algorithm.loss_aggregation", "optim.micro_batch_size")
    elif algorithm.loss_aggregation == "constant" and algorithm.loss_divisor and lengths.context and lengths.response:
        divisor = lengths.context + lengths.response
        if divisor != algorithm.loss_divisor and not version.has_divisor:
            message = (
                f"{version.subject} divides by its input + response limits, {divisor}, and not by "
                f"{algorithm.loss_divisor:g}, which multiplies the loss by {algorithm.loss_divisor / divisor:.3g}."
            )
            yield difference("divisor-differs", message, "algorithm.loss_divisor")


def _sampling(run: Run) -> Iterator[Finding]:
    algorithm, temperature = run.algorithm, run.rollout.temperature
    if temperature != 1 and algorithm.uses_reference and run.training_engine == "fsdp":
        message = (
            f"SkyRL's FSDP engine scores the policy at temperature {temperature:g} and the reference at 1, so the KL "
            "is above 0 from the first step, and pulls the policy towards the reference at 1."
        )
        yield difference("temperature-differs", message, "rollout.temperature")
    if temperature != 1 and algorithm.tis_cap:
        message = (
            f"SkyRL's importance weights divide the trainer's probability at temperature {temperature:g} by the "
            "sampler's at 1, so they are not 1 even where the two agree."
        )
        yield difference("temperature-differs", message, "rollout.temperature", "algorithm.tis_cap")
    if algorithm.dynamic_sampling:
        message = (
            f"SkyRL refills a step with whole batches of {algorithm.prompts_per_step} prompts and drops the surplus, "
            "so an epoch has fewer steps. It fails if 30 batches do not fill one."
        )
        yield difference("dynamic-sampling-differs", message, "algorithm.dynamic_sampling")


def _lengths(run: Run) -> Iterator[Finding]:
    rollout, (prompt, response, context) = run.rollout, translate.lengths(run)
    if not (prompt and response and context):
        return
    if rollout.max_prompt_tokens is None or rollout.max_response_tokens is None:
        message = (
            f"SkyRL has no joint limit, so rollout.max_total_tokens={rollout.max_total_tokens} is split: prompts "
            f"over {prompt} tokens are left out, and a response stops at {response} however short its prompt is."
        )
        yield difference("length-differs", message, "rollout.max_total_tokens")
    if rollout.max_turns > 1:
        message = (
            f"SkyRL hands rollout.max_turns={rollout.max_turns} to the env, which must end the episode. It starts no "
            f"turn after {context} tokens, so an episode can end up to {response} short of rollout.max_total_tokens."
        )
        yield difference("turn-limit-differs", message, "rollout.max_turns", "rollout.max_total_tokens")
