"""How Megatron-RL treats each setting, and the notes for runs on which it differs from the embedded trainer."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping

from rlrun.backends.checks import data_parallel, note_schedule_by_update
from rlrun.backends.mapping import EVALUATION_KEYS
from rlrun.backends.mcore.checks import note_weight_decay
from rlrun.backends.megatron import translate
from rlrun.backends.support import Support, differs, exact, unsupported
from rlrun.config.schema import Run
from rlrun.findings import Finding, difference, note

_COMPUTED = ("algorithm.clamp_eps_lower", "algorithm.clamp_eps_upper", "algorithm.kl_beta", "algorithm.tis_cap")
_PARSED = (
    *("algorithm.group_size", "algorithm.prompts_per_step", "algorithm.passes"),
    *("rollout.top_p", "rollout.max_total_tokens"),
    *("optim.lr", "optim.grad_clip", "optim.adam_beta1", "optim.adam_beta2", "optim.adam_eps", "optim.offload"),
    *("model.parallel.tensor", "model.parallel.pipeline", "model.parallel.context", "model.parallel.expert"),
    *("model.recompute", "run.steps"),
)
CELLS: Mapping[str, Support] = {
    **dict.fromkeys(_COMPUTED, exact("computed")),
    **dict.fromkeys(_PARSED, exact("parsed")),
    "algorithm.policy_loss": exact("computed", "It has no other loss", only=("ppo",)),
    "algorithm.dual_clip": unsupported(),
    "algorithm.minibatches": differs("read", "On several replicas, a group can span two mini-batches"),
    "algorithm.kl_estimator": differs("read", "Not capped at 10", only=("k3",)),
    "algorithm.kl_reward_beta": unsupported("Its KL is in the loss"),
    "algorithm.entropy_bonus": differs("parsed", "Of the sampled token only"),
    "algorithm.dynamic_sampling": exact("parsed", "No limit on retries"),
    "algorithm.overlong_fraction": exact("read", "Needs `env.reward`"),
    "algorithm.overlong_penalty": exact("read", "Needs `env.reward`"),
    "algorithm.baseline": exact("read", "It has no other advantages, and no critic", only=("group_mean",)),
    "algorithm.normalize_by_std": differs("read", "Population std", only=(True,)),
    "algorithm.loss_aggregation": exact("parsed", only=("token_mean", "sequence_mean")),
    "algorithm.loss_divisor": unsupported(),
    "rollout.temperature": differs("parsed", "Applied in sampling, not in training"),
    "rollout.max_prompt_tokens": differs("parsed", "Only the sum is limited, without `env.reward`"),
    "rollout.max_response_tokens": differs("parsed", "Only the sum is limited, without `env.reward`"),
    "rollout.top_k": exact("read", "By rlrun's adapter; not with a top-p"),
    **dict.fromkeys(("rollout.thinking", "rollout.chat_template_kwargs"), exact("read", "By rlrun's adapter")),
    "rollout.stop": unsupported("A sample must end in its end token, or at its limit"),
    "rollout.max_turns": unsupported("Only in episodes. Its own agents take it as an argument"),
    "rollout.eval_temperature": differs("read", "Training's, without `env.reward`"),
    "rollout.eval_top_p": differs("read", "Training's, without `env.reward`"),
    "rollout.eval_samples": differs("read", "Always 32, and one more, without `env.reward`"),
    "rollout.engine": unsupported("Its own engine"),
    "rollout.engine_gpus": differs("parsed", "With 1, it generates in the training layout"),
    "rollout.engine_memory_fraction": unsupported("Sized in GB, by a native flag"),
    "rollout.separate_gpus": unsupported(),
    "hardware.reserved_gpus": unsupported("Each GPU has a rank of the one trainer"),
    "rollout.asynchronous": differs("parsed", "Also turns on partial rollouts"),
    "rollout.partial": differs("parsed", "Also turns on asynchronous rollouts"),
    "optim.schedule": differs("parsed", "The rate moves after each update"),
    "optim.warmup_steps": differs("parsed", "The rate moves after each update"),
    "optim.weight_decay": differs("parsed", "Not on norms or biases"),
    "optim.micro_batch_size": exact("read", "Its loop takes a micro-batch for one row", only=(1, None)),
    "optim.micro_batch_tokens": unsupported("Its packing has no budget, and repeats samples"),
    "model.lora.rank": unsupported(),
    "model.lora.alpha": unsupported(),
    "model.from_scratch": unsupported(),
    "backend.engine": exact("read", only=(None, "megatron")),
    "env.shuffle": differs("read", "Drawn with replacement; `false` needs `env.reward`"),
    "run.seed": exact("parsed", "Not 0"),
    "run.epochs": unsupported("Prompts are drawn with replacement"),
}


def differences(run: Run) -> Iterator[Finding]:
    yield from _loss(run)
    yield from _sampling(run)
    yield from _engine(run)
    yield from note_schedule_by_update(run, "Megatron")
    yield from note_weight_decay(run)
    yield from _files(run)


def _loss(run: Run) -> Iterator[Finding]:
    size = run.algorithm.group_size
    if size > 1:
        message = (
            "Megatron divides by the population standard deviation, not the sample one, so at a group size of "
            f"{size} its advantages are {math.sqrt(size / (size - 1)) - 1:.1%} larger than the embedded trainer's."
        )
        yield difference("advantage-differs", message, "algorithm.normalize_by_std")
    replicas = data_parallel(run) or 1
    if run.algorithm.minibatches > 1 and replicas > 1 and run.algorithm.samples_per_update % (replicas * size):
        message = (
            f"Megatron deals the samples to its {replicas} replicas before it cuts mini-batches, so a group can span "
            "two."
        )
        yield difference("update-differs", message, "algorithm.minibatches")
    if run.algorithm.kl_beta:
        message = "Megatron does not cap a token's k3 estimate of the KL; the embedded trainer caps it at 10."
        yield difference("kl-differs", message, "algorithm.kl_estimator")
    if run.algorithm.entropy_bonus:
        message = (
            "Megatron's entropy is -p log p of the sampled token alone, at most 0.37, and not the sum over the "
            "vocabulary. A weight that was tuned elsewhere does not carry over."
        )
        yield difference("entropy-differs", message, "algorithm.entropy_bonus")


def _sampling(run: Run) -> Iterator[Finding]:
    message = "Megatron's agents draw prompts with replacement, not epoch by epoch."
    if run.env.shuffle:
        yield difference("order-differs", message, "env.shuffle")
    if run.rollout.temperature != 1:
        message = f"Megatron samples at temperature {run.rollout.temperature:g}, but trains on the probabilities at 1."
        yield difference("temperature-differs", message, "rollout.temperature")
    keys, length = translate.length_keys(run), translate.sequence_length(run)
    if len(keys) > 1 and not run.env.is_portable:
        message = (
            f"Megatron limits only the sum, {length} tokens, so a short prompt's response may run longer, "
            "and a long prompt is kept."
        )
        yield difference("length-differs", message, *keys)
    elif allowance := translate.prompt_allowance(run):
        message = (
            f"Megatron limits a prompt and its response together, to {length} tokens. That allows {allowance} for a "
            "prompt; rollout.max_prompt_tokens gives another number."
        )
        yield difference("length-differs", message, *keys)
    if (run.run.eval_every or run.evaluates_only) and not run.env.is_portable:
        message = (
            "Megatron's own agents evaluate with 32 samples a prompt, drawn as in training. eval_reward is the share "
            "of those that earn exactly 1."
        )
        yield difference("evaluation-differs", message, *EVALUATION_KEYS)


def _engine(run: Run) -> Iterator[Finding]:
    rollout, tensor = run.rollout, run.model.parallel.tensor
    if rollout.engine_gpus == 1 and tensor > 1:
        message = f"Megatron generates with the training model, so an engine spans {tensor} GPUs, not 1."
        yield difference("engine-differs", message, "rollout.engine_gpus")
    if rollout.partial or rollout.asynchronous:
        message = (
            "Megatron has one switch for both: it generates ahead of training, and unfinished samples continue under "
            "newer weights. It runs as far ahead as the engine has room for, unless "
            "native.megatron.rl-generation-lag gives a number of rollouts."
        )
        yield difference("staleness-differs", message, "rollout.asynchronous", "rollout.partial")


def _files(run: Run) -> Iterator[Finding]:
    if translate.converts_weights(run):
        message = (
            f"Megatron cannot load Hugging Face weights, so the first job has Megatron Bridge convert "
            f"{run.model.path}, once for all runs under this root."
        )
        yield note("will-convert", message, "model.path")
    elif run.model.path:
        use = "gives only the tokenizer" if translate.tokenizer_key(run) == "model.path" else "is not read"
        message = (
            f"The run starts from model.megatron_checkpoint, so model.path={run.model.path} {use}. They have to be "
            "the same weights."
        )
        yield note("weights-not-read", message, "model.path", "model.megatron_checkpoint")
    if translate.has_published_tokenizer(run):
        message = "Without model.tokenizer, a file for TikTokenizer, the tokenizer is that of model.path."
        yield note("own-tokenizer", message, "native.megatron.tokenizer-type", "model.tokenizer")
