"""What verl would refuse, or fail on after it has loaded the model."""

from __future__ import annotations

from collections.abc import Iterator

from rlrun.backends.base import Facts
from rlrun.backends.checks import needs_cuda
from rlrun.backends.verl import layout, splits
from rlrun.backends.verl.settings import ROLLOUT
from rlrun.config.schema import Run
from rlrun.findings import Finding, error, warning

MAX_VLLM_LORA_RANK = 512
_PARTNERS = (
    *("multi_turn.tool_config_path", "multi_turn.function_tool_path", "multi_turn.interaction_config_path"),
    *("agent.default_agent_loop", "agent.agent_loop_config_path"),
)
"""The keys that give the model something to take turns with."""


def check(run: Run, facts: Facts) -> Iterator[Finding]:
    if not run.env.is_portable:
        yield from _data(run)
    yield from _lengths(run)
    yield from _training(run, facts)
    yield from _lora(run)
    yield from _turns(run)
    yield from _asynchrony(run)
    yield from needs_cuda(run, "verl")
    if run.hardware.device == "cuda" and run.training_gpus > 0:
        yield from splits.check(run)


def _data(run: Run) -> Iterator[Finding]:
    suffixes = (".parquet",) if layout.is_legacy(run) else (".parquet", ".json", ".jsonl")
    for key in ("env.train_data", "env.eval_data"):
        if (path := run.value(key)) and "/" in path and not path.endswith(suffixes):
            message = f"{key} is {path}, but verl {run.backend.version} reads only {', '.join(suffixes)} files."
            yield warning("data-format", f"{message} Convert it to Parquet.", key)


def _lengths(run: Run) -> Iterator[Finding]:
    rollout, limits = run.rollout, layout.lengths(run)
    keys = ("rollout.max_prompt_tokens", "rollout.max_response_tokens", "rollout.max_total_tokens")
    if limits is None:
        prompt, response = rollout.max_prompt_tokens or 1024, rollout.max_response_tokens or 4096
        message = (
            "verl needs one limit for prompts and another for responses, and these do not follow from the run's. "
            f"Add {keys[0]}={prompt} {keys[1]}={response}{f' {keys[2]}=null' if rollout.max_total_tokens else ''}."
        )
        yield error("no-length-limit", message, *keys)
    elif run.optim.micro_batch_tokens and run.optim.micro_batch_tokens < layout.least_token_budget(run):
        message = (
            f"A sample may have {limits.total} tokens, which do not fit in optim.micro_batch_tokens="
            f"{run.optim.micro_batch_tokens}; verl would fail when a long one turns up. "
            f"Try optim.micro_batch_tokens={layout.least_token_budget(run)}."
        )
        # verl/utils/seqlen_balancing.py, rearrange_micro_batches.
        yield error("budget-too-small", message, "optim.micro_batch_tokens", *keys[:2])
    context = run.model.architecture and run.model.architecture.context_tokens
    if limits and context and limits.total > context:
        prompt = min(limits.prompt, context // 2)
        message = (
            f"A sample may have {limits.total} tokens, but the model was made for {context}, where the engine stops "
            f"or refuses to start. Try {keys[0]}={prompt} {keys[1]}={(context - prompt) // rollout.max_turns}."
        )
        yield warning("longer-than-context", message, *keys[:2])


def _training(run: Run, facts: Facts) -> Iterator[Finding]:
    algorithm, optim, limits = run.algorithm, run.optim, layout.lengths(run)
    if optim.schedule == "linear" and not layout.on_megatron(run) and not layout.is_legacy(run):
        message = "verl's FSDP engine has no linear schedule. Use optim.schedule=cosine, or backend.engine=megatron."
        yield error("unsupported", message, "optim.schedule", "backend.engine")
    if layout.on_megatron(run) and optim.warmup_steps >= facts.steps > 0:
        message = (
            f"optim.warmup_steps={optim.warmup_steps} must be less than the run's {facts.steps} steps, or Megatron's "
            f"scheduler fails at start-up. Try optim.warmup_steps={facts.steps // 10}."
        )
        # megatron/core/optimizer_param_scheduler.py, OptimizerParamScheduler.__init__.
        yield error("warmup-too-long", message, "optim.warmup_steps", "run.steps")
    divisor = algorithm.loss_divisor if algorithm.loss_aggregation == "constant" else None
    if layout.is_legacy(run) and limits and divisor not in (None, 1, limits.response):
        message = (
            f"verl {layout.LEGACY} divides a sample's loss by 1 or by the response limit, not by {divisor:g}. "
            f"Use algorithm.loss_divisor={limits.response}."
        )
        yield error("unsupported", message, "algorithm.loss_divisor")


def _lora(run: Run) -> Iterator[Finding]:
    rank, engine = run.model.lora.rank, layout.inference_engine(run)
    if engine == "vllm" and rank > MAX_VLLM_LORA_RANK:
        message = f"model.lora.rank={rank} is more than vLLM serves. Try model.lora.rank={MAX_VLLM_LORA_RANK}."
        # verl/workers/rollout/vllm_rollout/utils.py, get_vllm_max_lora_rank.
        yield error("bad-value", message, "model.lora.rank")
    elif engine == "sglang" and rank and layout.is_legacy(run):
        message = f"verl {layout.LEGACY} sends LoRA adapters to vLLM only. Use rollout.engine=vllm."
        yield error("unsupported", message, "model.lora.rank", "rollout.engine")


def _turns(run: Run) -> Iterator[Finding]:
    turns = run.rollout.max_turns
    if turns == 1:
        return
    if not run.backend.entrypoint and not any(f"{ROLLOUT}.{name}" in run.native_args for name in _PARTNERS):
        message = (
            f"rollout.max_turns={turns}, but nothing would answer the model's first turn. "
            f"Use rollout.max_turns=1, or name the tools' file in native.verl.{ROLLOUT}.{_PARTNERS[0]}."
        )
        yield error("no-tools", message, "rollout.max_turns")
    if layout.is_legacy(run) and (run.rollout.engine != "sglang" or run.algorithm.baseline != "group_mean"):
        message = (
            f"verl {layout.LEGACY} takes several turns only with SGLang and the group's mean. "
            "Use rollout.engine=sglang algorithm.baseline=group_mean."
        )
        yield error("unsupported", message, "rollout.max_turns", "rollout.engine", "algorithm.baseline")


def _asynchrony(run: Run) -> Iterator[Finding]:
    rollout = run.rollout
    wanted = rollout.asynchronous or rollout.partial or rollout.separate_gpus
    off = [key for key in ("rollout.asynchronous", "rollout.partial") if not run.value(key)]
    if wanted and off and not layout.is_legacy(run):
        message = (
            "On verl, asynchronous and partial rollouts come together, and separate GPUs need both. "
            f"Add {' '.join(f'{key}=true' for key in off)}."
        )
        yield error("unsupported", message, "rollout.asynchronous", "rollout.partial", "rollout.separate_gpus")
