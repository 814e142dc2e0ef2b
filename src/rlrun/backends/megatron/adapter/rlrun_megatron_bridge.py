"""Converts between Hugging Face's weights and Megatron's with Megatron Bridge, in one process and in host memory.

python rlrun_megatron_bridge.py import MODEL TARGET
python rlrun_megatron_bridge.py export MODEL CHECKPOINT TARGET
"""

from __future__ import annotations

import logging
import os
import sys
from typing import Any


def import_model(model: str, target: str) -> None:
    _start(may_use_nccl=True).import_ckpt(model, target)


def export_model(base: str, checkpoint: str, target: str) -> None:
    """Export into a model built from the base's config: `export_ckpt` takes only checkpoints that Bridge saved."""
    bridge = _start(may_use_nccl=False).from_hf_pretrained(base)
    import torch
    from megatron.bridge.training.model_load_save import build_and_load_model

    provider = bridge.to_megatron_provider(load_weights=False)
    provider.perform_initialization = False
    provider.initialize_model_parallel(seed=0 if torch.cuda.is_available() else None)
    model = build_and_load_model(checkpoint, provider, use_cpu_init=True, skip_temp_dist_context=True)
    bridge.save_hf_pretrained(model if isinstance(model, list) else [model], target, show_progress=False)


def _start(*, may_use_nccl: bool) -> Any:
    """Start a process group of one, and return AutoBridge. It is imported late, so a save's helper process skips it."""
    logging.disable(logging.INFO)  # It logs a traceback for each optional package that is absent.
    try:
        import torch
        from megatron.bridge import AutoBridge
    except ImportError as problem:
        sys.exit(f"Converting needs Megatron Bridge ({problem}). Run: {sys.executable} -m pip install megatron-bridge")
    # Left to itself, Bridge listens on every interface, and for an import on a fixed port.
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo", LOCAL_RANK="0")
    backend = "nccl" if may_use_nccl and torch.cuda.is_available() else "gloo"
    store = torch.distributed.HashStore()  # type: ignore[attr-defined]
    torch.distributed.init_process_group(backend, store=store, rank=0, world_size=1)
    return AutoBridge


if __name__ == "__main__":
    if sys.argv[1] == "import":
        import_model(*sys.argv[2:])
    else:
        export_model(*sys.argv[2:])
