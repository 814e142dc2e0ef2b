"""What the embedded trainer does with memory. benchmarks/memory.py holds this against its measured peak."""

from __future__ import annotations

from rlrun.backends.base import Facts
from rlrun.backends.embedded import options
from rlrun.backends.embedded.batches import CACHE_TOKENS_PER_PACK_TOKEN, MAX_PACK_TOKENS, PACK_TOKENS, ROWS, Batches
from rlrun.config.architecture import Architecture
from rlrun.config.schema import Run
from rlrun.memory.sizes import Sizes, sizes_of
from rlrun.memory.usage import BF16, EAGER, FP32, GIB, Engine, Parallelism, Pass, State, Usage

_LIBRARIES = int(0.4 * GIB)
"""torch, transformers and peft, as measured with a model of no size."""
_HEAP_FRAGMENTATION = 0.6
"""glibc cannot reuse all that is freed between the tensors that are kept. Fitted to the benchmark."""
_CUDA_CONTEXT = GIB
_CHARACTERS_A_TOKEN, _TEMPLATE_TOKENS = 4, 32
_UNREAD_PROMPT_TOKENS = 256
_SAMPLER_TABLES = 3
"""Copies of a row's logits, in fp32, that sampling holds."""


def usage(run: Run, facts: Facts) -> Usage | None:
    layout, rollout = Parallelism.of(run), run.rollout
    total = rollout.max_total_tokens
    prompt = min(filter(None, [_prompt_tokens(run, facts), rollout.max_prompt_tokens, total]))
    limits = [limit for limit in (rollout.max_response_tokens, total and max(total - prompt, 1)) if limit]
    if layout is None or not limits:
        return None
    if run.env.agents:  # An episode has the room that its prompt leaves.
        limits = [limits[0] + (rollout.max_prompt_tokens or prompt) - prompt]
    response, parameters = min(limits), sizes_of(layout.shape).parameters
    number_bytes = BF16 if options.uses_bf16(run, parameters) else FP32
    batches = batches_of(run, layout.shape, layout.capacity, number_bytes, is_padded=_is_padded(run, layout))
    trains = run.run.steps != 0
    return Usage(
        layout=layout,
        state=_state(run, parameters, number_bytes),
        largest_pass=_largest_pass(run, batches, layout, prompt, response, number_bytes) if trains else Pass(0, 0, 0),
        engine=_engine(run, batches, layout, facts, prompt, response, number_bytes),
        sample_tokens=prompt + response,
        runtime_bytes=_CUDA_CONTEXT if run.hardware.device == "cuda" else _LIBRARIES,
    )


def batches_of(
    run: Run, shape: Architecture | None, gpu_bytes: int | None, number_bytes: int, *, is_padded: bool
) -> Batches:
    """Size the batches. On a GPU they may take up to half of what the weights and the optimiser leave."""
    tokens = PACK_TOKENS
    if shape and gpu_bytes:
        sizes = sizes_of(shape)
        state = _state(run, sizes.parameters, number_bytes)
        trained = 0 if run.model.lora.rank else state.gradients + state.optimizer
        held = sizes.parameters * (state.weights + state.reference + state.working_copies + trained)
        training = sizes.body.activations * EAGER * number_bytes + sizes.vocabulary * _logit_bytes(run, number_bytes)
        decoding = CACHE_TOKENS_PER_PACK_TOKEN * sizes.body.cached * number_bytes
        if is_padded:  # All its prompts are read in one pass, and each row may have a recurrent state.
            decoding += int(CACHE_TOKENS_PER_PACK_TOKEN * _reading_bytes(sizes, number_bytes))
            decoding += ROWS * sizes.body.state * FP32 // PACK_TOKENS
        fitting = (gpu_bytes - _CUDA_CONTEXT - held) / 2 / max(training, decoding)
        # By doubling, so that a little more or less free memory gives the same batches.
        while 2 * tokens <= min(fitting, MAX_PACK_TOKENS):
            tokens *= 2
    return Batches(run.optim.micro_batch_tokens or tokens, run.optim.micro_batch_size)


def _state(run: Run, parameters: int, number_bytes: int) -> State:
    has_adapters, trains = run.model.lora.rank > 0, run.run.steps != 0
    # Autocast's copy of trained weights, or the packed copy of frozen ones.
    has_copies = options.packs_weights(run, parameters) if has_adapters else number_bytes == BF16
    return State(
        weights=number_bytes if has_adapters else FP32,
        gradients=FP32 * trains,
        optimizer=2 * FP32 * trains,
        reference=FP32 if run.algorithm.uses_reference and not has_adapters else 0,
        working_copies=BF16 * has_copies,
        loading=number_bytes if has_adapters else FP32,
        frees_gradients=True,
        saves_frozen_weights=False,
    )


def _prompt_tokens(run: Run, facts: Facts) -> int:
    """Estimate the longest prompt. Planning loads no tokenizer, so it is known only in characters."""
    if facts.env is None:
        return run.rollout.max_prompt_tokens or _UNREAD_PROMPT_TOKENS
    return max(one.scan.longest_prompt for one in facts.env.data.train) // _CHARACTERS_A_TOKEN + _TEMPLATE_TOKENS


def _is_padded(run: Run, layout: Parallelism) -> bool:
    return run.native_args.get("share_prefixes") is False or sizes_of(layout.shape).body.state > 0


def _reading_bytes(sizes: Sizes, number_bytes: int) -> float:
    """Return what a token needs in a pass without gradients: one layer's activations."""
    return max(layer.activations for layer in sizes.layers) * EAGER * number_bytes


def _logit_bytes(run: Run, number_bytes: int) -> int:
    """The logits and their gradient. An entropy needs the log-softmax, two more tables and three gradients."""
    return 6 * FP32 if run.algorithm.entropy_bonus else 2 * number_bytes


def _largest_pass(
    run: Run, batches: Batches, layout: Parallelism, prompt: int, response: int, number_bytes: int
) -> Pass:
    algorithm, room = run.algorithm, batches.pack_tokens
    samples = max(min(algorithm.samples_per_update, run.optim.micro_batch_size or algorithm.samples_per_update), 1)
    fed = response - 1  # The last token is predicted, and never read.
    if not _is_padded(run, layout):
        groups, own = -(-samples // algorithm.group_size), max(prompt - _TEMPLATE_TOKENS, 1)
        whole = prompt + (groups - 1) * own + samples * fed
        tokens = min(whole, max(batches.trie_tokens(prompt), prompt + fed))
    else:
        whole = samples * (prompt + fed)
        tokens = min(samples, max(room // (prompt + fed), 1)) * (prompt + fed)
    return Pass(
        tokens=tokens,
        likely_tokens=tokens,
        logit_bytes=_logit_bytes(run, number_bytes),
        number_bytes=number_bytes,
        scored_share=min(samples * response / whole, 1),
        waste=_HEAP_FRAGMENTATION if run.hardware.device == "cpu" else 0,
    )


def _engine(
    run: Run, batches: Batches, layout: Parallelism, facts: Facts, prompt: int, response: int, number_bytes: int
) -> Engine:
    sizes, algorithm = sizes_of(layout.shape), run.algorithm

    def demand(prompts: int, samples: int) -> tuple[int, int, int]:
        """Return the tokens that are cached, the rows, and the tokens of prompts that are read at once."""
        if not _is_padded(run, layout):
            prompts, rows = batches.slots(prompts, samples, prompt, response)
            copies = 2 if run.env.agents else 1  # Episodes keep their states between turns.
            return (
                copies * (prompts * prompt + rows * response),
                rows,
                min(prompts * prompt, batches.trie_tokens(prompt)),
            )
        rows = max(min(samples, batches.rows, batches.cache_tokens // (prompt + response)), 1)
        return rows * (prompt + response), rows, rows * prompt

    held_out = max(facts.eval_samples // run.rollout.eval_samples, 1)
    cached, rows, read = max(
        demand(algorithm.prompts_per_step, algorithm.samples_per_step), demand(held_out, max(facts.eval_samples, 1))
    )
    return Engine(
        cache_bytes=cached * sizes.body.cached * number_bytes + rows * sizes.body.state * FP32,
        workspace_bytes=int(
            max(read * _reading_bytes(sizes, number_bytes), rows * sizes.vocabulary * _SAMPLER_TABLES * FP32)
        ),
        number_bytes=number_bytes,
        has_own_weights=False,
    )
