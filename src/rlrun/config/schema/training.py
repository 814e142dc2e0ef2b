"""The `algorithm`, `rollout` and `optim` keys: the maths of a step."""

from __future__ import annotations

from typing import Annotated, Literal

from pydantic import Field

from rlrun.config.types import Count, CountOrZero, Mark, NativeValue, NonNegative, Positive, Section, Share, Text, Texts

_USUAL_PROMPT_TOKENS = 1024


class Algorithm(Section):
    """The loss, the advantages and the batch sizes."""

    name: Annotated[Text, Mark.BOOKKEEPING]
    """A label; it changes nothing."""
    policy_loss: Literal["ppo", "gspo", "cispo", "native"] = "ppo"
    """Clamp each token's ratio; clamp one length-normalised ratio a sample; weight by the clamped ratio; or leave
    the loss to native keys."""
    clamp_eps_lower: Annotated[float, Field(ge=0, le=1)] = 0.2
    """The probability ratio is held above 1 - this."""
    clamp_eps_upper: NonNegative = 0.2
    """The probability ratio is held below 1 + this."""
    dual_clip: Annotated[float, Field(gt=1)] | None = None
    """Caps the ratio of a sample with a negative advantage; null for no cap."""
    group_size: Count = 8
    """Samples drawn for each prompt."""
    prompts_per_step: Count = 8
    """Prompts in each rollout."""
    minibatches: Count = 1
    """Optimiser updates in each pass over a rollout."""
    passes: Count = 1
    """Passes over each rollout."""
    kl_beta: NonNegative = 0.0
    """Weight in the loss of the KL to the starting model; 0 turns it off."""
    kl_estimator: Literal["k1", "k2", "k3"] = "k3"
    """With d = log p - log p_ref: `k1` is d, `k2` is d²/2, `k3` is exp(-d) + d - 1."""
    kl_reward_beta: NonNegative = 0.0
    """A sample's summed log p - log p_ref, times this, is taken off its reward."""
    entropy_bonus: NonNegative = 0.0
    """Weight of the policy's entropy, which is taken off the loss."""
    tis_cap: Positive | None = None
    """Weight each token by trainer probability / sampler probability, capped here; null for no weights."""
    dynamic_sampling: bool = False
    """Replace groups whose rewards are all equal with new prompts."""
    overlong_fraction: Annotated[float, Field(ge=0, le=1)] = 0.0
    """Over this last part of `rollout.max_response_tokens`, a penalty grows from 0; 0 turns it off."""
    overlong_penalty: Positive = 1.0
    """What a response of the greatest length loses."""
    baseline: Literal["group_mean", "leave_one_out", "batch_mean", "critic", "native"] = "group_mean"
    """An advantage is a reward less the mean of its group, of the others in its group, or of all the rollout's
    tokens; or less the value of the framework's critic; or native keys decide."""
    normalize_by_std: bool = True
    """Divide advantages by the standard deviation of their group's rewards, or else of all the rollout's tokens."""
    loss_aggregation: Literal["token_mean", "sequence_mean", "constant"] = "token_mean"
    """Average a mini-batch over its tokens, over its samples' means, or over its samples' sums / divisor."""
    loss_divisor: Positive | None = None
    """What `constant` aggregation divides each sample's summed loss by."""

    @property
    def compares_within_groups(self) -> bool:
        return self.baseline in ("group_mean", "leave_one_out")

    @property
    def uses_reference(self) -> bool:
        return bool(self.kl_beta or self.kl_reward_beta)

    @property
    def samples_per_step(self) -> int:
        return self.prompts_per_step * self.group_size

    @property
    def samples_per_update(self) -> int:
        return self.samples_per_step // self.minibatches

    @property
    def updates_per_step(self) -> int:
        return self.minibatches * self.passes


class Rollout(Section):
    """Sampling, and the inference engine."""

    temperature: Positive = 1.0
    """Sampling temperature."""
    top_p: Share = 1.0
    """Sample from the likeliest tokens that together have this probability."""
    top_k: Count | None = None
    """Sample from this many of the likeliest tokens, in evaluations too; null for all."""
    stop: Texts = []
    """A response ends with the first of these texts."""
    thinking: bool | None = None
    """The chat template's `enable_thinking`; null leaves it at the template's default."""
    chat_template_kwargs: Annotated[dict[str, NativeValue], Mark.MAPPING] = {}
    """Other variables of the chat template, such as `reasoning_effort`."""
    max_prompt_tokens: Count | None = None
    """Longer prompts are left out."""
    max_response_tokens: Count | None = None
    """One turn of a response is cut off here."""
    max_total_tokens: Count | None = None
    """A response is cut off when it and its prompt reach this. For an episode, null is a prompt and all its turns."""
    max_turns: Count = 1
    """Most turns of the model in one sample. An env with an interaction or tools has 8, unless it is given."""
    eval_temperature: NonNegative = 0.0
    """Sampling temperature of evaluations; 0 is greedy."""
    eval_top_p: Share = 1.0
    """Top-p of evaluations."""
    eval_samples: Count = 1
    """Samples for each evaluation prompt."""
    engine: Annotated[Literal["vllm", "sglang"] | None, Mark.NO_MATHS] = None
    """The inference engine; null for the backend's usual one."""
    engine_gpus: Annotated[Count, Mark.NO_MATHS] = 1
    """GPUs that share one engine, by tensor parallelism."""
    engine_memory_fraction: Annotated[Share | None, Mark.MEMORY_ONLY] = None
    """The part of a GPU's memory that the engine takes; null for the backend's default."""
    separate_gpus: Annotated[CountOrZero, Mark.NO_MATHS] = 0
    """How many of the hardware's GPUs only generate; with 0, all of them train and generate in turn."""
    asynchronous: bool = False
    """Generate while training, with weights that may be some updates old."""
    partial: bool = False
    """Let an unfinished sample continue under newer weights."""

    @property
    def template_kwargs(self) -> dict[str, NativeValue]:
        return self.chat_template_kwargs | ({} if self.thinking is None else {"enable_thinking": self.thinking})

    @property
    def episode_tokens(self) -> int | None:
        """The most tokens of an episode, with its prompt and its observations."""
        turns = self.max_response_tokens and self.max_turns * self.max_response_tokens
        return self.max_total_tokens or (turns and (self.max_prompt_tokens or _USUAL_PROMPT_TOKENS) + turns)


class Optim(Section):
    """The optimiser, its schedule and its micro-batches."""

    lr: Positive = 1e-6
    """AdamW's peak learning rate."""
    schedule: Literal["constant", "cosine", "linear"] = "constant"
    """After the warm-up the rate stays, or falls to 0 at the run's end."""
    warmup_steps: CountOrZero = 0
    """Rollouts over which the rate rises from 0."""
    weight_decay: NonNegative = 0.0
    """Decoupled weight decay."""
    grad_clip: Positive | None = 1.0
    """Largest gradient norm; null for no clipping."""
    adam_beta1: Annotated[float, Field(ge=0, lt=1)] = 0.9
    """Decay of the gradient's running mean."""
    adam_beta2: Annotated[float, Field(ge=0, lt=1)] = 0.999
    """Decay of the squared gradient's running mean."""
    adam_eps: Positive = 1e-8
    """Added to Adam's denominator."""
    micro_batch_size: Annotated[Count | None, Mark.NO_MATHS] = None
    """Samples in one forward pass on one device; null lets the backend choose."""
    micro_batch_tokens: Annotated[Count | None, Mark.MEMORY_ONLY] = None
    """Fill each forward pass with up to this many tokens instead."""
    offload: Annotated[bool, Mark.NO_MATHS] = False
    """Keep the optimiser's state in host memory."""
