"""Which of SkyRL's checkpoints are whole, and how one becomes a Hugging Face model."""

from __future__ import annotations

from rlrun.backends import framework
from rlrun.backends.skyrl import env, translate
from rlrun.backends.skyrl.versions import native_keys
from rlrun.backends.weights import Converter, Export
from rlrun.config.schema import Run
from rlrun.findings import Finding, error
from rlrun.runtime.checkpoints import CheckpointLayout


def layout(run: Run) -> CheckpointLayout:
    # Megatron may still be writing in the background when SkyRL moves its marker. It writes .metadata last.
    weights = "policy/.metadata" if run.training_engine == "megatron" else "policy/fsdp_config.json"
    return CheckpointLayout(
        prefix="global_step_",
        holding=("trainer_state.pt", weights),
        # The critic is saved before trainer_state.pt, and only a resumed run reads it.
        optimizer=("optim_world_size_*", "extra_state_world_size_*", *["critic"] * translate.has_critic(run)),
        # SkyRL's own pruning counts a torn checkpoint among those to keep, and so may remove the last whole one.
        pruned_by_rlrun=True,
    )


def converter(run: Run, export: Export) -> Converter | Finding:
    if run.training_engine == "megatron":
        message = (
            "SkyRL converts its Megatron engine's weights only on the GPUs, while it trains. With "
            f"{native_keys(run).assignment('trainer.hf_save_interval', translate.RARELY)}, which keeps a run's id, it "
            f"writes them to {export.run_dir / translate.EXPORTS}/global_step_N/policy after each epoch and at the "
            "end. model.path takes that folder."
        )
        return error("cannot-export", message, "backend.engine")
    args = [str(export.checkpoint / "policy"), str(export.target)]
    if not export.merge_lora:
        args.append("--adapters-only")
    return framework.script_converter(run, env.ADAPTER_FOLDER / "rlrun_skyrl_export.py", *args)
