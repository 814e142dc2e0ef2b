"""What the embedded trainer does with memory. benchmarks/memory.py holds this against its measured peak."""

from __future__ import annotations

from rlrun.backends.base import Facts
from rlrun.backends.embedded import options
from rlrun.config.schema import Run
from rlrun.memory.sizes import sizes_of
from rlrun.memory.usage import BF16, EAGER, FP32, GIB, Engine, Parallelism, Pass, State, Usage

_LIBRARIES = int(0.4 * GIB)
"""torch, transformers and peft, as measured with a model of no size."""
_HEAP_FRAGMENTATION = 0.6
"""glibc cannot reuse all that is freed between the tensors that are kept. Fitted to the benchmark."""
_CUDA_CONTEXT = GIB
_CHARACTERS_A_TOKEN, _TEMPLATE_TOKENS = 4, 32
_UNREAD_PROMPT_TOKENS = 256
_SAMPLER_TABLES = 3
"""Copies of a row's logits, in fp32, that transformers' decoding loop holds."""


def usage(run: Run, facts: Facts) -> Usage | None:
    layout, rollout = Parallelism.of(run), run.rollout
    total = rollout.max_total_tokens
    prompt = min(filter(None, [_prompt_tokens(run, facts), rollout.max_prompt_tokens, total]))
    limits = [limit for limit in (rollout.max_response_tokens, total and max(total - prompt, 1)) if limit]
    if layout is None or not limits:
        return None
    if run.env.agents:  # An episode has the room that its prompt leaves.
        limits = [limits[0] + (rollout.max_prompt_tokens or prompt) - prompt]
    response, has_adapters = min(limits), run.model.lora.rank > 0
    number_bytes = BF16 if options.uses_bf16(run, sizes_of(layout.shape).parameters) else FP32
    trains = run.run.steps != 0
    state = State(
        weights=number_bytes if has_adapters else FP32,
        gradients=FP32 * trains,
        optimizer=2 * FP32 * trains,
        reference=FP32 if run.algorithm.uses_reference and not has_adapters else 0,
        working_copies=BF16 if number_bytes == BF16 and not has_adapters else 0,  # Autocast's.
        loading=number_bytes if has_adapters else FP32,
        frees_gradients=True,
        saves_frozen_weights=False,
    )
    return Usage(
        layout=layout,
        state=state,
        largest_pass=_largest_pass(run, prompt, response, number_bytes) if trains else Pass(0, 0, 0),
        engine=_engine(run, layout, facts, prompt, response, number_bytes),
        sample_tokens=prompt + response,
        runtime_bytes=_CUDA_CONTEXT if run.hardware.device == "cuda" else _LIBRARIES,
    )


def _prompt_tokens(run: Run, facts: Facts) -> int:
    """Estimate the longest prompt. Planning loads no tokenizer, so it is known only in characters."""
    if facts.env is None:
        return run.rollout.max_prompt_tokens or _UNREAD_PROMPT_TOKENS
    return max(one.scan.longest_prompt for one in facts.env.data.train) // _CHARACTERS_A_TOKEN + _TEMPLATE_TOKENS


def _shares_prompts(run: Run) -> bool:
    return run.native_args.get("share_prefixes", True) is not False


def _pack_tokens(run: Run) -> int:
    return run.optim.micro_batch_tokens or options.PACK_TOKENS


def _largest_pass(run: Run, prompt: int, response: int, number_bytes: int) -> Pass:
    algorithm, room = run.algorithm, _pack_tokens(run)
    samples = max(min(algorithm.samples_per_update, run.optim.micro_batch_size or algorithm.samples_per_update), 1)
    fed = response - 1  # The last token is predicted, and never read.
    if _shares_prompts(run):
        groups, own = -(-samples // algorithm.group_size), max(prompt - _TEMPLATE_TOKENS, 1)
        whole = prompt + (groups - 1) * own + samples * fed
        tokens = min(whole, max(room, 2 * prompt, prompt + fed))
    else:
        whole = samples * (prompt + fed)
        tokens = min(samples, max(room // (prompt + fed), 1)) * (prompt + fed)
    return Pass(
        tokens=tokens,
        likely_tokens=tokens,
        # The logits and their gradient. An entropy needs the log-softmax, two more tables and three gradients.
        logit_bytes=6 * FP32 if algorithm.entropy_bonus else 2 * number_bytes,
        number_bytes=number_bytes,
        scored_share=min(samples * response / whole, 1),
        waste=_HEAP_FRAGMENTATION if run.hardware.device == "cpu" else 0,
    )


def _engine(run: Run, layout: Parallelism, facts: Facts, prompt: int, response: int, number_bytes: int) -> Engine:
    sizes = sizes_of(layout.shape)
    asked = max(run.algorithm.samples_per_step, facts.eval_samples)
    as_trie = _shares_prompts(run) and response <= options.MAX_TRIE_RESPONSE_TOKENS
    if as_trie:
        fitting = options.TRIE_DECODE_TOKENS // max(prompt, response)
    else:
        fitting = options.DECODE_TOKENS_PER_PACK_TOKEN * _pack_tokens(run) // (prompt + response)
    rows = max(min(asked, options.DECODE_ROWS, fitting), 1)
    reading_prompts = rows * prompt * max(layer.activations for layer in sizes.layers) * EAGER * number_bytes
    return Engine(
        cache_bytes=rows * ((prompt + response) * sizes.body.cached * number_bytes + sizes.body.state * FP32),
        workspace_bytes=int(max(reading_prompts, rows * sizes.vocabulary * _SAMPLER_TABLES * FP32)),
        number_bytes=number_bytes,
        has_own_weights=False,
    )
