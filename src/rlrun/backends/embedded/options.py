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

FEW_WEIGHTS = 5_000_000
"""Below this, a CPU spends longer converting numbers, or waiting for its threads, than computing."""
MAX_PACKED_WEIGHTS = 1_000_000_000
"""Above this, a second copy of the weights costs more memory than its tenth of the sampling time is worth."""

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


def packs_weights(run: Run, weight_count: int) -> bool:
    """Tell whether sampling has a copy of the weights, laid out for the CPU's bf16 matmuls."""
    is_native = run.hardware.device == "cpu" and machine.has_bf16()
    return is_native and uses_bf16(run, weight_count) and weight_count <= MAX_PACKED_WEIGHTS
