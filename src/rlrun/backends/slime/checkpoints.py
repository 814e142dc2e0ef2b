"""slime's checkpoints, which are Megatron's, and its tool that makes a Hugging Face model of one."""

from __future__ import annotations

import os
import shlex

from rlrun.backends import framework
from rlrun.backends.mapping import required
from rlrun.backends.mcore.translate import DISTRIBUTED, checkpoint_format
from rlrun.backends.slime.translate import CHECKPOINTS, keeps_critic
from rlrun.backends.weights import Converter, Export
from rlrun.config.schema import Run
from rlrun.findings import Finding, error
from rlrun.runtime.checkpoints import CheckpointLayout
from rlrun.runtime.state import SaveMarker

MARKER = SaveMarker(f"{CHECKPOINTS}/latest_checkpointed_iteration.txt", offset=1)
"""slime numbers a checkpoint by its rollout, from 0."""
DATA_POSITION = "rollout/global_dataset_state_dict_{}.pt"
"""It is written after the marker. Without it, slime would start its data again."""
TOOL = "tools/convert_torch_dist_to_hf.py"
PARTLY_TRAINED_FAMILIES = ("qwen3_5",)
"""Their models have more than slime trains: a vision tower, and a head that drafts tokens."""


def layout(run: Run) -> CheckpointLayout:
    """Describe a whole checkpoint. The optimiser shares its files with the weights."""
    written_last = "mp_rank_*/model_optim_rng.pt" if checkpoint_format(run) == "torch" else ".metadata"
    has_other_data = any(run.native_args.get(flag) for flag in ("disable-rollout-global-dataset", "data-source-path"))
    position = None if has_other_data else DATA_POSITION
    holding = (written_last, f"critic/iter_*/{written_last}") if keeps_critic(run) else (written_last,)
    return CheckpointLayout("iter_", holding, pruned_by_rlrun=True, data_position=position)


def converter(run: Run, export: Export) -> Converter | Finding:
    base, checkout, shape = required(run, "model.path"), required(run, "backend.checkout"), run.model.architecture
    if (saved_as := checkpoint_format(run)) != DISTRIBUTED:
        message = (
            f"slime's converter reads only {DISTRIBUTED} checkpoints, and this run saves them as {saved_as}. "
            "With native.slime.save-hf, slime writes a Hugging Face model beside each."
        )
        return error("cannot-export", message, "native.slime.ckpt-format")
    if not os.path.isabs(base):
        by_hand = shlex.join([TOOL, "--input-dir", str(export.checkpoint), "--output-dir", "DIR"])
        message = (
            f"slime's converter copies the config and the tokenizer from a folder, but model.path is the name {base}. "
            f"Download it, and run in {checkout}: python {by_hand} --origin-hf-dir FOLDER"
        )
        return error("cannot-export", message, "model.path")
    args = ["--input-dir", str(export.checkpoint), "--output-dir", str(export.target), "--origin-hf-dir", base]
    if shape and shape.family in PARTLY_TRAINED_FAMILIES:
        args.append("--add-missing-from-origin-hf")
    variables = framework.variables_with_checkout(run, checkout)
    return Converter(framework.runner(run, TOOL), TOOL, args, variables, checkout)
