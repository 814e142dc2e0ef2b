"""What follows from a Run in verl's terms: its dialect, its lengths and its pools of GPUs."""

from __future__ import annotations

from typing import NamedTuple

from rlrun.config.schema import Run

CURRENT, LEGACY = "0.9.1", "0.4.1"
MEGATRON_SPLITS = ("model.parallel.tensor", "model.parallel.pipeline", "model.parallel.expert")
USUAL_TOKEN_BUDGET = 16384


class Lengths(NamedTuple):
    prompt: int
    response: int
    """All turns together, and the tools' output."""

    @property
    def total(self) -> int:
        return self.prompt + self.response


class Pool(NamedTuple):
    nodes: int
    gpus_per_node: int


def is_legacy(run: Run) -> bool:
    return run.backend.version == LEGACY


def on_megatron(run: Run) -> bool:
    """rlrun drives 0.4.1 with FSDP only."""
    return run.training_engine == "megatron" and not is_legacy(run)


def evaluates(run: Run) -> bool:
    return bool(run.run.eval_every or run.evaluates_only)


def inference_engine(run: Run) -> str:
    return run.rollout.engine or "vllm"


def lengths(run: Run) -> Lengths | None:
    """verl's two limits, or None if the Run's do not determine them."""
    rollout, total = run.rollout, run.rollout.max_total_tokens
    prompt, turn = rollout.max_prompt_tokens, rollout.max_response_tokens
    response = turn and turn * rollout.max_turns
    if total and prompt:
        response = min(response or total, total - prompt)
    elif total and response:
        prompt = total - response
    return Lengths(prompt, response) if prompt and response and min(prompt, response) > 0 else None


def least_token_budget(run: Run) -> int:
    """The longest sample must fit in one forward pass of the GPUs that share it."""
    limits = lengths(run)
    return -(-limits.total // run.model.parallel.context) if limits else 0


def token_budget(run: Run) -> int | None:
    """Tokens in a forward pass, or None where it is sized in samples."""
    if run.optim.micro_batch_size:
        return None
    return run.optim.micro_batch_tokens or max(USUAL_TOKEN_BUDGET, least_token_budget(run))


def pools(run: Run) -> tuple[Pool, Pool]:
    """The GPUs that train, and those that only generate: whole nodes, or the two parts of a single one."""
    nodes, width, separate = run.hardware.nodes, run.hardware.gpus_per_node, run.rollout.separate_gpus
    if nodes == 1 or not width:
        return Pool(nodes, width - separate), Pool(1, separate)
    return Pool(nodes - separate // width, width), Pool(separate // width, width)


def fetches_prompts_singly(run: Run) -> bool:
    """verl then sets `data.gen_batch_size` to 1, to refill a batch exactly."""
    refills = run.native_args.get("trainer.v1.sampler.sync_refill_failed_groups")
    return bool(run.algorithm.dynamic_sampling or run.rollout.asynchronous or refills)
