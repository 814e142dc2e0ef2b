"""Which of SkyRL's checkpoints are whole, and how one becomes a Hugging Face model."""

from __future__ import annotations

from rlrun.backends import entry
from rlrun.backends.mapping import required
from rlrun.backends.skyrl import env, settings
from rlrun.backends.skyrl.conditions import override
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
        optimizer=("optim_world_size_*", "extra_state_world_size_*"),
        # SkyRL's own pruning counts a torn checkpoint among those to keep, and so may remove the last whole one.
        pruned_by_rlrun=True,
    )


def converter(run: Run, export: Export) -> Converter | Finding:
    if run.training_engine == "megatron":
        message = (
            "SkyRL converts its Megatron engine's weights only on the GPUs, while it trains. With "
            f"{override('trainer.hf_save_interval', settings.RARELY)}, which keeps a run's id, it writes them to "
            f"{export.run_dir / settings.EXPORTS}/global_step_N/policy after each epoch and at the end. "
            "model.path takes that folder."
        )
        return error("cannot-export", message, "backend.engine")
    return Converter(
        runner=[required(run, "backend.python")],
        entrypoint=env.SOURCES / "rlrun_skyrl_export.py",
        args=[str(export.checkpoint / "policy"), str(export.target), *["--adapters-only"] * (not export.merge_lora)],
        variables=entry.variables(run, run.backend.checkout),
    )
