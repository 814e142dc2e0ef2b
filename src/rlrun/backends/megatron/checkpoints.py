"""Megatron's checkpoints: which are whole, and how they are converted from and to a Hugging Face model."""

from __future__ import annotations

from pathlib import Path

from rlrun.backends import framework
from rlrun.backends.mcore.translate import DISTRIBUTED, checkpoint_format
from rlrun.backends.megatron import translate
from rlrun.backends.weights import Converter, Export
from rlrun.config.schema import Run
from rlrun.findings import Finding, error
from rlrun.runtime.checkpoints import CheckpointLayout

_BRIDGE = Path(__file__).with_name("adapter") / "rlrun_megatron_bridge.py"
_WRITTEN_LAST = {DISTRIBUTED: (".metadata", "metadata.json"), "torch": ("mp_rank_*/model_optim_rng.pt",)}


def layout(run: Run) -> CheckpointLayout:
    """Describe a whole checkpoint. The optimiser's state lies in the same files as the weights."""
    holding = _WRITTEN_LAST.get(checkpoint_format(run), (".metadata",))
    return CheckpointLayout("iter_", holding, pruned_by_rlrun=not translate.prunes_itself(run))


def converter(run: Run, export: Export) -> Converter | Finding:
    """Export through NVIDIA's Megatron Bridge, as Megatron-LM has no converter for language models."""
    if (saved_as := checkpoint_format(run)) != DISTRIBUTED:
        message = (
            f"Megatron Bridge, which converts Megatron's checkpoints, is given only those in the format {DISTRIBUTED}, "
            f"and this run saved as {saved_as}. Megatron's --ckpt-convert-format {DISTRIBUTED} converts them."
        )
        return error("cannot-export", message, "native.megatron.ckpt-format")
    if run.model.path is None:
        message = (
            f"Megatron Bridge converts a checkpoint into the shape of a Hugging Face model, and model={run.model.name} "
            "was trained without one in model.path. With such a model at hand, "
            f"`python {_BRIDGE} export MODEL {export.checkpoint} DIR` in Megatron's environment does it."
        )
        return error("cannot-export", message, "model.path")
    return framework.script_converter(
        run, _BRIDGE, "export", run.model.path, str(export.checkpoint), str(export.target)
    )


def importer(run: Run, target: Path) -> Converter | None:
    if not translate.converts_weights(run):
        return None
    return framework.script_converter(run, _BRIDGE, "import", str(run.model.path), str(target))
