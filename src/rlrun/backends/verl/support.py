"""How verl treats each setting, and the notes for runs on which it differs from the embedded trainer."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from rlrun.backends.checks import note_group_of_one
from rlrun.backends.mcore.checks import note_weight_decay
from rlrun.backends.support import Support, differs, exact, unsupported
from rlrun.backends.verl import env, translate
from rlrun.backends.verl.lengths import lengths
from rlrun.backends.verl.versions import MEGATRON_SPLITS, ROLLOUT, inference_engine, on_megatron, version_of
from rlrun.config.schema import Run
from rlrun.findings import Finding, difference, note, warning

_PARSED = (
    *("algorithm.prompts_per_step", "algorithm.passes", "rollout.temperature", "rollout.top_p"),
    *("rollout.max_prompt_tokens", "rollout.eval_temperature", "rollout.eval_top_p", "rollout.eval_samples"),
    *("rollout.top_k", "rollout.thinking", "rollout.chat_template_kwargs"),
    *("rollout.engine", "rollout.engine_gpus", "rollout.engine_memory_fraction"),
    *("optim.lr", "optim.warmup_steps", "optim.grad_clip", "optim.adam_beta1", "optim.adam_beta2"),
    *("optim.micro_batch_size", "optim.micro_batch_tokens"),
    *("model.lora.rank", "model.lora.alpha", "model.recompute", "env.shuffle", "run.steps", "run.epochs"),
)
_COMPUTED = (
    *("algorithm.clamp_eps_lower", "algorithm.clamp_eps_upper", "algorithm.dual_clip", "algorithm.entropy_bonus"),
    *("algorithm.kl_beta", "algorithm.kl_reward_beta", "algorithm.normalize_by_std", "algorithm.loss_divisor"),
    *("algorithm.overlong_fraction", "algorithm.overlong_penalty"),
)
CELLS: Mapping[str, Support] = {
    **dict.fromkeys(_PARSED, exact("parsed")),
    **dict.fromkeys(_COMPUTED, exact("computed")),
    **dict.fromkeys(MEGATRON_SPLITS, exact("parsed", "Megatron engine")),
    **dict.fromkeys(("optim.adam_eps", "model.tokenizer", "backend.engine"), exact("parsed")),
    "algorithm.policy_loss": exact("computed", only=(*translate.LOSSES, "native")),
    "algorithm.baseline": exact("computed", only=(*translate.ESTIMATORS, "native")),
    "algorithm.kl_estimator": exact("computed", only=tuple(translate.KL_TYPES)),
    "algorithm.loss_aggregation": exact("computed", only=tuple(translate.AGGREGATIONS)),
    "algorithm.group_size": differs("parsed", "A group of one has no baseline"),
    "algorithm.minibatches": exact("parsed", "Of whole groups, by rlrun's adapter"),
    "algorithm.tis_cap": exact("computed", "At a top-p of 1"),
    "algorithm.dynamic_sampling": differs("parsed", "No limit on redraws"),
    "rollout.max_response_tokens": exact("parsed", "With one turn"),
    "rollout.max_total_tokens": differs("parsed", "Split into a prompt limit and a response limit"),
    "rollout.max_turns": differs("parsed", "In its own agent loops, turns share one token limit"),
    "rollout.stop": unsupported("Its agent loop sends none to the engine"),
    "rollout.separate_gpus": differs("parsed", "Asynchronous; mini-batches as they arrive"),
    "rollout.asynchronous": exact("parsed", "With partial rollouts"),
    "rollout.partial": exact("parsed", "Asynchronous only"),
    "optim.schedule": exact("parsed", "Linear on Megatron only"),
    "optim.weight_decay": differs("parsed", "Megatron does not decay biases or norms"),
    "optim.offload": exact("parsed", "Between updates"),
    "model.parallel.context": exact("parsed", "Ulysses on FSDP"),
    "hardware.reserved_gpus": exact("parsed", "For a reward model or a teacher"),
    "model.from_scratch": unsupported(),
    "run.seed": differs("parsed", "Offset for each vLLM engine; SGLang is not seeded"),
    "run.keep_every": exact("read", "Pruned by rlrun"),
    "run.exit_every": differs("read", "Never exits early"),
}


def differences(run: Run) -> Iterator[Finding]:
    yield from _lengths(run)
    version = version_of(run)
    if version.has_v1_trainer:
        yield from _v1_trainer(run)
    elif run.algorithm.dynamic_sampling and version.has("algorithm.filter_groups.enable"):
        message = "The entry point redraws by its own rule, and its native keys set the limit."
        yield difference("dynamic-sampling-differs", message, "algorithm.dynamic_sampling")
    if on_megatron(run):
        yield from note_weight_decay(run)
    if not version.has_model_engine:
        yield from _micro_batch_loss(run)
    yield from _seeds(run)
    yield from _minibatches(run)
    if run.run.exit_every:
        message = f"verl cannot exit every {run.run.exit_every} steps: it trains to the end in one go."
        yield difference("exit-differs", message, "run.exit_every")
    yield from note_group_of_one(run, "verl")


def _minibatches(run: Run) -> Iterator[Finding]:
    if run.algorithm.minibatches == 1 or run.rollout.separate_gpus or env.extends_trainer(run):
        return
    if version_of(run).has_v1_trainer:
        message = (
            "verl fills mini-batches with samples as they finish, so the first has the short ones. rlrun sorts them "
            "into whole groups only on verl's own entry point and sampler."
        )
        yield difference("update-differs", message, "algorithm.minibatches")
    elif run.training_gpus > 1:
        message = "verl deals the samples to the GPUs before it cuts mini-batches, so a group can span two."
        yield difference("update-differs", message, "algorithm.minibatches")


def _lengths(run: Run) -> Iterator[Finding]:
    rollout, limits = run.rollout, lengths(run)
    if limits is None:
        return
    penalty_start = (rollout.max_response_tokens or 0) * rollout.max_turns - run.overlong_buffer_tokens
    if run.overlong_buffer_tokens and penalty_start >= limits.response:
        message = (
            f"The overlong penalty starts after {penalty_start} tokens, but responses are cut off at {limits.response}."
        )
        keys = ("algorithm.overlong_fraction", "rollout.max_total_tokens")
        fix = ["rollout.max_total_tokens=null"]
        yield warning("no-effect", message, *keys, fix=fix, otherwise="algorithm.overlong_fraction=0")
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


def _v1_trainer(run: Run) -> Iterator[Finding]:
    algorithm = run.algorithm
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
        keys = ("rollout.separate_gpus", "algorithm.minibatches", "algorithm.passes")
        yield difference("update-differs", message, *keys)


def _micro_batch_loss(run: Run) -> Iterator[Finding]:
    algorithm, verl = run.algorithm, version_of(run).title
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


def _seeds(run: Run) -> Iterator[Finding]:
    verl, engine = version_of(run).title, inference_engine(run)
    if version_of(run).has(f"{ROLLOUT}.seed") and version_of(run).has_agent_loop:
        if engine == "sglang":
            message = "verl does not pass run.seed to SGLang, so sampling is not seeded."
            yield difference("seed-differs", message, "run.seed")
        elif run.run.seed and run.policy_gpus > run.rollout.engine_gpus:
            message = (
                "verl gives each vLLM engine run.seed + its number, so runs with nearby seeds share random streams."
            )
            yield difference("seed-differs", message, "run.seed")
    elif not version_of(run).has("data.seed"):
        if run.run.seed:
            yield note("no-effect", f"{verl} takes no seed.", "run.seed")
    elif not run.env.shuffle and engine == "vllm":
        message = f"On {verl}, run.seed only orders the data, which is not shuffled."
        yield note("no-effect", message, "run.seed", "env.shuffle", fix=["env.shuffle=true"])
    elif run.run.seed:
        message = f"{verl} does not take a seed for its sampling; run.seed only orders the data, under env.shuffle."
        yield difference("seed-differs", message, "run.seed")
