"""verl's checkpoints, and the command that turns one into a Hugging Face model."""

from __future__ import annotations

from rlrun.backends import framework
from rlrun.backends.verl.env import ADAPTER_FOLDER
from rlrun.backends.verl.translate import has_critic
from rlrun.backends.verl.versions import ACTOR, MODEL, native_keys, on_megatron, version_of
from rlrun.backends.weights import Converter, Export
from rlrun.config.schema import Run
from rlrun.findings import Finding, error
from rlrun.runtime.checkpoints import CheckpointLayout

_SCRIPT = ADAPTER_FOLDER / "rlrun_verl_export.py"


def layout(run: Run) -> CheckpointLayout | None:
    """Describe a whole checkpoint. verl counts only those that it saved since it last started, so rlrun prunes too."""
    version, roles = version_of(run), ("actor", "critic") if has_critic(run) else ("actor",)
    if not version.has("@marks_checkpoints") or version.has("@megatron_config"):
        return None
    weights, optimizer = ("model", "optimizer") if on_megatron(run) else ("model_world_size_*.pt", "optim_world_size_*")
    holding = (*(f"{role}/{weights}" for role in roles), "data.pt")
    return CheckpointLayout("global_step_", holding, (optimizer,), pruned_by_rlrun=True)


def converter(run: Run, export: Export) -> Converter | Finding:
    actor, lora, native = export.checkpoint / "actor", run.model.lora, native_keys(run)
    if obstacle := _obstacle(run):
        return error("cannot-export", f"{obstacle} The checkpoint is {actor}.")
    args = [f"--checkpoint={actor}", f"--target={export.target}"]
    args.append(f"--engine={'megatron' if on_megatron(run) else 'fsdp'}")
    if lora.rank:
        args += [f"--lora-alpha={lora.alpha}", f"--lora-base={run.model.path}"]
    if not export.merge_lora:
        args.append("--only-adapters")
    if native.get(f"{MODEL}.trust_remote_code") and version_of(run).has_model_engine:
        args.append("--trust-remote-code")
    return framework.script_converter(run, _SCRIPT, *args)


def _obstacle(run: Run) -> str | None:
    native = native_keys(run)
    if not version_of(run).has("@model_merger"):
        return "This verl has no converter in its package. Run scripts/model_merger.py of its repository."
    if native.get(f"{ACTOR}.checkpoint.save_lora_only"):
        return "verl's converter needs the whole model, and this run saved only its adapters. Load them with torch."
    if not on_megatron(run):
        return None
    if run.model.lora.rank:
        return "verl has no converter for the adapters of its Megatron engine. Merge them with Megatron-Bridge."
    contents = native.get(f"{ACTOR}.checkpoint.save_contents")
    if native.get(f"{ACTOR}.megatron.use_dist_checkpointing") and "hf_model" not in str(contents):
        return (
            "This run saved only Megatron's shards, which are converted on GPUs. "
            "Run `python -m verl.model_merger merge --backend megatron` on a node that has them."
        )
    return None
