"""A Run as Megatron's flags. Megatron counts samples and optimiser updates; a Run, prompts and rollouts."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from rlrun.backends.base import Setting
from rlrun.backends.mapping import UPDATE_KEYS, micro_batch_size, native_settings, renamed, required
from rlrun.backends.mcore import translate as mcore_translate
from rlrun.backends.mcore.checks import MAMBA_GROUPS
from rlrun.backends.megatron.versions import ENV_CONFIG
from rlrun.config.schema import Run
from rlrun.config.types import NativeValue
from rlrun.envs.layout import ENV_FOLDER
from rlrun.memory.usage import BF16, FP32, GIB, native_count
from rlrun.runtime.inheritance import IMPORTED

SIGNAL_HANDLER = "exit-signal-handler"
EVAL_PROMPTS = "rl-prompts-per-eval"
PACKING = "rl-use-sequence-packing"
HF_TOKENIZER = "HuggingFaceTokenizer"
AGENTS_FILE = f"{ENV_FOLDER}/agents.yaml"
PROMPT_ALLOWANCE = 256
"""Tokens, for an env that limits only its responses, as the built-in ones with short prompts do."""

CACHE_SIZE = "inference-dynamic-batching-buffer-size-gb"
CACHE_REQUESTS = "inference-dynamic-batching-max-requests"
_RATIO = "inference-dynamic-batching-mamba-memory-ratio"
_USUAL_GIB, _USUAL_BLOCK_TOKENS, _USUAL_STEP_TOKENS, _USUAL_STATE_DIM = 40, 256, 16_384, 128
_REQUEST_UNIT, _CONVOLUTION_WIDTH = 4, 4

RENAMES = {
    "grpo-group-size": "algorithm.group_size",
    "grpo-prompts-per-step": "algorithm.prompts_per_step",
    "grpo-iterations": "algorithm.passes",
    "grpo-clamp-eps-lower": "algorithm.clamp_eps_lower",
    "grpo-clamp-eps-upper": "algorithm.clamp_eps_upper",
    "grpo-kl-beta": "algorithm.kl_beta",
    "grpo-filter-groups-with-same-reward": "algorithm.dynamic_sampling",
    "rl-importance-sampling-truncation-coef": "algorithm.tis_cap",
    "rl-default-temperature": "rollout.temperature",
}

CONFLICTING = {
    "train-samples": "run.steps",
    "lr-warmup-samples": "optim.warmup_steps",
    "lr-warmup-fraction": "optim.warmup_steps",
    "lr-decay-samples": "optim.schedule",
    "skip-train": "run.steps",
    "step-batch-size-schedule": "algorithm.minibatches",
    "persistent-save-interval": "run.save_every",
    "finetune": "model.megatron_checkpoint",
    "ckpt-step": "run.init_from",
    "hybrid-override-pattern": "model.architecture.layer_pattern",
    "encoder-num-layers": "model.architecture.layers",
    "encoder-seq-length": "rollout.max_total_tokens",
    "model-parallel-size": "model.parallel.tensor",
    "batch-size": "optim.micro_batch_size",
    "warmup": "optim.warmup_steps",
    "checkpoint-activations": "model.recompute",
    "activations-checkpoint-method": "model.recompute",
    "activations-checkpoint-num-layers": "model.recompute",
    "no-rl-partial-rollouts": "rollout.partial",
    "no-rl-inference-logprobs-is-correction": "algorithm.tis_cap",
    "model-temperature": "rollout.temperature",
    "temperature": "rollout.temperature",
    "top_p": "rollout.top_p",
}
"""Flags that are never written: another spelling of a Run key's setting, or one that would undo it."""


def prompt_allowance(run: Run) -> int:
    rollout = run.rollout
    limits_only_responses = rollout.max_response_tokens and not (rollout.max_prompt_tokens or rollout.max_total_tokens)
    return PROMPT_ALLOWANCE if run.env.is_portable and limits_only_responses else 0


def length_keys(run: Run) -> tuple[str, ...]:
    """List the keys whose sum is Megatron's one limit."""
    rollout = run.rollout
    has_prompt_limit = rollout.max_prompt_tokens or prompt_allowance(run)
    if rollout.max_total_tokens is None and has_prompt_limit and rollout.max_response_tokens:
        return ("rollout.max_response_tokens", "rollout.max_prompt_tokens")
    return ("rollout.max_total_tokens",)


def sequence_length(run: Run) -> int | None:
    return sum(run.value(key) or 0 for key in length_keys(run)) + prompt_allowance(run) or None


def engine_tensor(run: Run) -> int | None:
    """Return an engine's tensor size, or None for training's: any value makes Megatron copy the weights."""
    gpus = run.rollout.engine_gpus
    return None if gpus in (1, run.model.parallel.tensor) else gpus


def engine_cache(run: Run) -> EngineCache | None:
    return EngineCache.of(run, engine_tensor(run) or run.model.parallel.tensor, sequence_length(run))


def converts_weights(run: Run) -> bool:
    return bool(run.model.path) and not run.model.megatron_checkpoint


def prunes_itself(run: Run) -> bool:
    """Tell whether Megatron removes old checkpoints. It can keep the newest, or all; otherwise rlrun prunes."""
    return run.run.keep_checkpoints == 1


def has_published_tokenizer(run: Run) -> bool:
    """Tell whether Nemotron-H's published tokenizer stands in for the tiktoken file that it was trained with."""
    model = run.model
    is_nemotron = model.architecture is not None and model.architecture.family == "nemotron_h"
    has_only_weights = bool(model.path) and not model.tokenizer
    return is_nemotron and has_only_weights and run.native_args.get("tokenizer-type") == "TikTokenizer"


def has_hf_tokenizer(run: Run) -> bool:
    return run.native_args.get("tokenizer-type", HF_TOKENIZER) == HF_TOKENIZER or has_published_tokenizer(run)


def tokenizer_key(run: Run) -> str:
    """Choose the key that names the tokenizer. Hugging Face weights come with theirs."""
    model = run.model
    return "model.path" if model.path and not model.tokenizer and has_hf_tokenizer(run) else "model.tokenizer"


def managed_settings(run: Run, steps: int, run_dir: Path) -> Iterator[Setting]:
    yield Setting("perform-rl-step", True, ("backend.name",))
    yield from renamed(run, RENAMES)
    yield from _batch_and_loss(run)
    yield from _generation(run)
    yield from _evaluation_only(run) if run.evaluates_only else _intervals(run, steps)
    yield from mcore_translate.training_settings(run)
    yield from _model(run)
    yield from _paths(run, run_dir)
    if run.env.is_portable:
        yield Setting(ENV_CONFIG, str(run_dir / AGENTS_FILE), ("env.reward",))


def native_flags(run: Run) -> Iterator[Setting]:
    # rlrun's agent evaluates on every held-out row, whatever the preset's number.
    left_out = [EVAL_PROMPTS] if run.env.is_portable else []
    if has_published_tokenizer(run):
        left_out += ["tokenizer-type", "tiktoken-pattern"]
        yield Setting("tokenizer-type", HF_TOKENIZER, ("model.path",))
    yield from (setting for setting in native_settings(run) if setting.name not in left_out)


def _batch_and_loss(run: Run) -> Iterator[Setting]:
    batch_keys = ("algorithm.minibatches", "algorithm.prompts_per_step", "algorithm.group_size")
    yield Setting("global-batch-size", run.algorithm.samples_per_update, batch_keys)
    yield Setting("micro-batch-size", micro_batch_size(run), ("optim.micro_batch_size",))
    per_token = run.algorithm.loss_aggregation == "token_mean"
    yield Setting("calculate-per-token-loss", per_token, ("algorithm.loss_aggregation",))
    yield Setting("grpo-entropy-term-weight", run.algorithm.entropy_bonus or None, ("algorithm.entropy_bonus",))
    # Without this switch the cap is ignored.
    yield Setting("rl-inference-logprobs-is-correction", run.algorithm.tis_cap is not None, ("algorithm.tis_cap",))
    yield Setting("clip-grad", run.optim.grad_clip or 0.0, ("optim.grad_clip",))  # 0 is off.


def _generation(run: Run) -> Iterator[Setting]:
    rollout = run.rollout
    yield Setting("rl-default-top-p", 0.0 if rollout.top_p == 1 else rollout.top_p, ("rollout.top_p",))  # 0 is off.
    # A rollout that is longer than the training length, or cut off below it, fails after it was generated.
    length, keys = sequence_length(run), length_keys(run)
    for name in ("seq-length", "inference-max-seq-length", "max-position-embeddings"):
        yield Setting(name, length, keys)
    runs_ahead = rollout.partial or rollout.asynchronous
    yield Setting("rl-partial-rollouts", runs_ahead, ("rollout.partial", "rollout.asynchronous"))
    yield Setting("rl-inference-tensor-model-parallel-size", engine_tensor(run), ("rollout.engine_gpus",))
    cache = None if CACHE_REQUESTS in run.native_args else engine_cache(run)
    most = cache.default_requests() if cache else None
    if most:
        yield Setting(CACHE_REQUESTS, most, keys)


def _model(run: Run) -> Iterator[Setting]:
    for setting in mcore_translate.shape_settings(run):
        if setting.name != "vocab-size" or not has_hf_tokenizer(run):
            yield setting
        elif isinstance(setting.value, int):
            # Beside this tokenizer --vocab-size is ignored, and the embedding would lose the weights' spare rows.
            unit = math.lcm(run.model.parallel.tensor, run.rollout.engine_gpus)
            yield Setting("padded-vocab-size", math.ceil(setting.value / unit) * unit, setting.keys)
    if "tokenizer-type" not in run.native_args:
        yield Setting("tokenizer-type", HF_TOKENIZER, (tokenizer_key(run),))
    # The inference engine insists on it, once the model is built.
    if run.model.parallel.expert > 1 and run.native_args.get("cuda-graph-impl") == "local":
        yield Setting("moe-pad-experts-for-cuda-graph-inference", True, ("model.parallel.expert",))


def _intervals(run: Run, steps: int) -> Iterator[Setting]:
    settings = run.run

    def in_updates(name: str, rollouts: int | None, key: str) -> Setting:
        updates = None if rollouts is None else rollouts * run.algorithm.updates_per_step
        return Setting(name, updates, (key, *UPDATE_KEYS))

    save_every = settings.save_every or steps
    yield in_updates("train-iters", steps, "run.steps")
    yield in_updates("lr-warmup-iters", run.optim.warmup_steps, "optim.warmup_steps")
    yield in_updates("save-interval", save_every, "run.save_every")
    yield in_updates("exit-interval", settings.exit_every, "run.exit_every")
    # With several updates a rollout it would save in the middle of one, whose samples are then lost.
    can_save_on_signal = run.launcher.properties.signals_before_limit and run.algorithm.updates_per_step == 1
    if can_save_on_signal and SIGNAL_HANDLER not in run.native_args:
        yield Setting(SIGNAL_HANDLER, True, ("launcher.name",))
    yield in_updates("eval-interval", settings.eval_every or steps, "run.eval_every")
    yield Setting("eval-iters", None if settings.eval_every else 0, ("run.eval_every",))
    # Megatron deletes the previous checkpoint unless its step is a multiple of this interval.
    never = (steps // max(save_every, 1) + 1) * save_every
    retained = math.lcm(settings.keep_every, save_every) if settings.keep_every else never
    yield in_updates("save-retain-interval", retained if prunes_itself(run) else None, "run.keep_every")
    # Raising run.steps continues a run, but Megatron refuses a checkpoint made for another length.
    yield Setting("override-opt-param-scheduler", run.optim.schedule == "constant", ("optim.schedule",))


def _evaluation_only(run: Run) -> Iterator[Setting]:
    # Without --no-load-optim the RL loop builds an optimiser. It wants a length, and refuses any but 0.
    values: dict[str, NativeValue | None] = {"skip-train": True, "no-load-optim": True, "train-samples": 0}
    # Required, and in whole rollouts, though neither comes round.
    values |= dict.fromkeys(("save-interval", "eval-interval"), run.algorithm.updates_per_step)
    values |= dict.fromkeys(("train-iters", "lr-warmup-iters", "exit-interval", "eval-iters", "save-retain-interval"))
    return (Setting(name, value, ("run.steps",)) for name, value in values.items())


def _paths(run: Run, run_dir: Path) -> Iterator[Setting]:
    if converts_weights(run):
        yield Setting("pretrained-checkpoint", os.path.join(run_dir, IMPORTED), ("model.path",))
    else:
        key = "model.megatron_checkpoint"
        yield Setting("pretrained-checkpoint", required(run, key), (key,))
    yield Setting("tokenizer-model", required(run, tokenizer_key(run)), (tokenizer_key(run),))
    # With an empty --load, Megatron starts from the pretrained checkpoint; --finetune would restart each time.
    folders = {
        "save": "checkpoints",
        "load": "checkpoints",
        "tensorboard-dir": "tensorboard",
        "data-cache-path": "data_cache",
    }
    yield from (Setting(name, os.path.join(run_dir, folder), ("run.root",)) for name, folder in folders.items())


def buffer_bytes(run: Run) -> int:
    size = run.native_args.get(CACHE_SIZE)
    return int(GIB * (size if isinstance(size, int | float) and 0 < size < GIB else _USUAL_GIB))


@dataclass(frozen=True)
class EngineCache:
    """How the engine divides its buffer on each GPU, as DynamicInferenceContext does. Sizes are in bytes."""

    buffer: int
    block: int
    state: int
    """The Mamba state of one request."""
    sample_blocks: int
    tensor: int
    step_tokens: int
    """Of one forward pass. The engine refuses more requests than this."""
    mamba_ratio: float | None

    @classmethod
    def of(cls, run: Run, tensor: int, length: int | None) -> EngineCache | None:
        """Size the buffer of an engine whose layers are split over `tensor` GPUs, for samples of `length` tokens."""
        shape, native = run.model.architecture, run.native_args
        if shape is None or length is None:
            return None
        stages = native_count(run, "rl-inference-pipeline-model-parallel-size") or run.model.parallel.pipeline
        pattern = shape.layer_pattern or ""
        attention = math.ceil((pattern.count("*") if pattern else shape.layers) / stages)
        if not attention:
            return None
        tokens = native_count(run, "inference-dynamic-batching-block-size") or _USUAL_BLOCK_TOKENS
        inner, width = 2 * shape.hidden_size, shape.mamba_state_dim or _USUAL_STATE_DIM
        numbers = {"conv": (inner + 2 * MAMBA_GROUPS * width) * _CONVOLUTION_WIDTH, "ssm": inner * width}
        layer = sum(
            count * (FP32 if native.get(f"mamba-inference-{kind}-states-dtype") == "fp32" else BF16)
            for kind, count in numbers.items()
        )
        ratio = native.get(_RATIO)
        return cls(
            buffer=buffer_bytes(run),
            block=BF16 * 2 * attention * tokens * max(shape.kv_heads // tensor, 1) * shape.head_dim,
            state=math.ceil(pattern.count("M") / stages) * layer // tensor,
            sample_blocks=math.ceil(length / tokens),
            tensor=tensor,
            step_tokens=native_count(run, "inference-dynamic-batching-max-tokens") or _USUAL_STEP_TOKENS,
            mamba_ratio=ratio if isinstance(ratio, float) and 0 < ratio < 1 else None,
        )

    @property
    def unit(self) -> int:
        return math.lcm(self.tensor, _REQUEST_UNIT)

    def blocks(self, requests: int | None) -> int:
        """Count the blocks, less the engine's dummy. Without a number of requests, each has a Mamba state."""
        if self.mamba_ratio:
            return int(self.buffer * (1 - self.mamba_ratio)) // self.block - 1
        if requests:
            return (self.buffer - requests * self.state) // self.block - 1
        return self.buffer // (self.block + self.state) - 1

    def fitting_requests(self) -> int:
        """Count the requests that fit at full length or, for a model without states, with a block each."""
        each = self.state + self.sample_blocks * self.block if self.state else self.block
        return max(min((self.buffer - self.block) // each, self.step_tokens) // self.unit, 1) * self.unit

    def default_requests(self) -> int | None:
        """Choose the number of requests, or None where the engine's own choice will do."""
        is_right = self.mamba_ratio or (not self.state and self.unit <= self.blocks(None) <= self.step_tokens)
        return None if is_right else self.fitting_requests()
