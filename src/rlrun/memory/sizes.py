"""What a model holds, counted from its shape, in numbers and not yet in bytes."""

from __future__ import annotations

from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from rlrun.config.architecture import Architecture

EXACT_FAMILIES = ("llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe", "qwen3_5", "nemotron_h")
"""Any other is counted as a Llama of its sizes."""
USUAL_VOCABULARY = 131_072
"""For a shape that leaves its vocabulary to the tokenizer."""

_UNGATED = ("nemotron_h", "nemotron", "gpt2", "gpt_neox", "gptj", "gpt_bigcode", "opt", "bloom", "phi", "starcoder2")
_NORMED_HEADS = ("qwen3", "qwen3_moe", "qwen3_5")
_CONVOLUTION_WIDTH = 4
_MAMBA_HEAD, _MAMBA_GROUPS, _MAMBA_STATE = 64, 8, 128
_DELTA_HEAD, _DELTA_KEY_HEADS, _DELTA_PERIOD = 128, 16, 4


class Block(NamedTuple):
    """The sizes of a part of a layer, of a layer, or of several."""

    weights: int = 0
    """Outside the experts."""
    expert_weights: int = 0
    adapter_weights: int = 0
    """What LoRA on its linear layers adds for each unit of rank."""
    activations: int = 0
    """What fused kernels keep of each token for the backward pass."""
    cached: int = 0
    """Keys and values of one token."""
    state: int = 0
    """The recurrent state of one sample."""

    @property
    def all_weights(self) -> int:
        return self.weights + self.expert_weights


class Sizes(NamedTuple):
    """The sizes of a whole model."""

    layers: tuple[Block, ...]
    vocabulary: int
    embedding: int
    outer_weights: int
    """The embedding, the last norm and the output layer."""
    body: Block
    """All layers together."""

    @property
    def parameters(self) -> int:
        return self.body.all_weights + self.outer_weights


def together(blocks: Iterable[Block]) -> Block:
    return Block(*map(sum, zip(*blocks, strict=True)))


@lru_cache(maxsize=64)
def sizes_of(shape: Architecture) -> Sizes:
    layers, vocabulary = _layers(shape), shape.vocab_size or USUAL_VOCABULARY
    embedding = vocabulary * shape.hidden_size
    outer = embedding * (1 if shape.tied_embeddings else 2) + shape.hidden_size
    if shape.parameters and shape.family not in EXACT_FAMILIES:
        scale = max(shape.parameters - outer, 0) / together(layers).all_weights
        layers = tuple(
            one._replace(weights=round(one.weights * scale), expert_weights=round(one.expert_weights * scale))
            for one in layers
        )
    return Sizes(layers, vocabulary, embedding, outer, together(layers))


def _layers(shape: Architecture) -> tuple[Block, ...]:
    attention, feed_forward = _attention(shape), _experts(shape) if shape.experts else _feed_forward(shape)
    if symbols := (shape.layer_pattern or "").replace("|", ""):
        kinds = {"M": _mamba(shape), "*": attention, "-": _feed_forward(shape)}
        return tuple(kinds.get(symbol, feed_forward) for symbol in symbols)
    usual = together([attention, feed_forward])
    other = together([_gated_delta_net(shape), feed_forward]) if shape.family == "qwen3_5" else usual
    return tuple(other if number % _DELTA_PERIOD else usual for number in range(1, shape.layers + 1))


def _block(shape: Architecture, linears: list[tuple[int, int]], activations: int, more_weights: int = 0) -> Block:
    """Count a norm, whose input and output are both kept, followed by these linear layers."""
    return Block(
        weights=shape.hidden_size + sum(rows * columns for rows, columns in linears) + more_weights,
        adapter_weights=sum(rows + columns for rows, columns in linears),
        activations=2 * shape.hidden_size + activations,
    )


def _attention(shape: Architecture) -> Block:
    width, queries, keys = shape.hidden_size, shape.attention_heads * shape.head_dim, shape.kv_heads * shape.head_dim
    gates = queries if shape.family == "qwen3_5" else 0
    biases = queries + 2 * keys if shape.family == "qwen2" else 0
    is_normed = shape.family in _NORMED_HEADS
    linears = [(width, queries + gates), (width, keys), (width, keys), (queries, width)]
    activations = 2 * (queries + keys + gates) + is_normed * (queries + keys)
    return _block(shape, linears, activations, biases + is_normed * 2 * shape.head_dim)._replace(cached=2 * keys)


def _matrices(shape: Architecture) -> int:
    return 2 if shape.family in _UNGATED else 3


def _feed_forward(shape: Architecture) -> Block:
    inner = shape.ffn_hidden_size
    return _block(shape, [(shape.hidden_size, inner)] * _matrices(shape), _matrices(shape) * inner)


def _experts(shape: Architecture) -> Block:
    width, experts = shape.hidden_size, shape.experts or 1
    inner = _matrices(shape) * (shape.expert_ffn_hidden_size or shape.ffn_hidden_size)
    routed = _block(shape, [], (shape.experts_per_token or 1) * (2 * width + inner), more_weights=experts * width)
    adapters = experts * (_matrices(shape) * width + inner)
    return routed._replace(expert_weights=experts * width * inner, adapter_weights=adapters)


def _mamba(shape: Architecture) -> Block:
    width, inner, state = shape.hidden_size, 2 * shape.hidden_size, shape.mamba_state_dim or _MAMBA_STATE
    heads, convolved = inner // _MAMBA_HEAD, inner + 2 * _MAMBA_GROUPS * state
    projected = inner + convolved + heads
    # The convolution and its bias; each head's step, decay and skip; the gated norm.
    small = (_CONVOLUTION_WIDTH + 1) * convolved + 3 * heads + inner
    block = _block(shape, [(width, projected), (inner, width)], projected + 2 * inner, small)
    return block._replace(state=inner * state)


def _gated_delta_net(shape: Architecture) -> Block:
    """Count a Gated DeltaNet layer, whose values are as wide as the attention layers' queries."""
    width, values = shape.hidden_size, shape.attention_heads * shape.head_dim
    heads, convolved = values // _DELTA_HEAD, values + 2 * _DELTA_KEY_HEADS * _DELTA_HEAD
    linears = [(width, convolved), (width, values), (width, heads), (width, heads), (values, width)]
    small = _CONVOLUTION_WIDTH * convolved + 2 * heads + _DELTA_HEAD
    return _block(shape, linears, 2 * convolved + 3 * values, small)._replace(state=values * _DELTA_HEAD)
