"""What the embedded backend and its trainer agree on."""

from __future__ import annotations

from typing import Literal

from rlrun.config.schema import Run
from rlrun.config.types import Section
from rlrun.envs.layout import Layout
from rlrun.probe import machine
from rlrun.runtime.checkpoints import CheckpointLayout
from rlrun.runtime.state import SaveMarker

MARKER = SaveMarker("checkpoints/latest")
TRAINER_STATE = "trainer.pt"
CHECKPOINTS = CheckpointLayout("step_", holding=("*.safetensors",), optimizer=(TRAINER_STATE,), pruned_by_rlrun=True)
LAYOUT = Layout("jsonl", lambda example: {"prompt": example.messages, "problem": example.problem})
PRECISION_FILE = "precision"
MODEL_LINK = "model"
SCRATCH_MODEL = "base_model"
"""The folder of the random weights that `model.from_scratch` starts from."""
MAX_SAMPLING_ROUNDS = 10
"""Dynamic sampling would never end once a task is solved."""

PACK_TOKENS = 1024
DECODE_ROWS = 128
"""Most samples decoded at once: each holds a row of logits."""
DECODE_TOKENS_PER_PACK_TOKEN = 32
"""Decoding keeps only keys and values, so it has room for many more tokens than a training pass."""
TRIE_DECODE_TOKENS = 4096
"""A trie that is being decoded has room for this many tokens of prompts, and as many of responses."""
MAX_TRIE_RESPONSE_TOKENS = 128
"""A trie's one cache holds every sample, so it has room for few long responses."""
FEW_WEIGHTS = 5_000_000
"""Below this, a CPU spends longer converting numbers, or waiting for its threads, than computing."""

SCRATCH_FIELDS = {
    "layers": "num_hidden_layers",
    "hidden_size": "hidden_size",
    "ffn_hidden_size": "intermediate_size",
    "attention_heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "head_dim": "head_dim",
    "tied_embeddings": "tie_word_embeddings",
}
"""What `model.from_scratch` takes from `model.architecture`, with transformers' name for each."""


class Options(Section):
    """The `native.embedded` keys."""

    precision: Literal["auto", "fp32", "bf16"] = "auto"
    """Of the forward pass; `auto` is bf16 on a CUDA GPU or a CPU that has it, and else fp32, for the whole run."""
    share_prefixes: bool = True
    """Compute each distinct prefix once, on models that allow it."""


def uses_bf16(run: Run, weight_count: int = FEW_WEIGHTS, *, gpu_has_it: bool = True) -> bool:
    """Tell whether to compute in bf16. The defaults are for the memory estimate: no tiny model, and a recent GPU."""
    precision = run.native_args.get("precision", "auto")
    if precision != "auto":
        return bool(precision == "bf16")
    if run.hardware.device == "cuda":
        return gpu_has_it
    # Emulated, bf16 is several times slower than fp32.
    return run.hardware.device == "cpu" and weight_count >= FEW_WEIGHTS and machine.has_bf16()
