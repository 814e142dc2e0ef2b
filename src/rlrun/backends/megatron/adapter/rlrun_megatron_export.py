"""Writes one of Megatron's checkpoints as a Hugging Face model, with Megatron Bridge, in host memory.

python rlrun_megatron_export.py BASE_MODEL CHECKPOINT TARGET

Bridge's own `export_ckpt` takes only checkpoints that Bridge saved, so the model is built from the base's config.
"""

from __future__ import annotations

import sys


def main(base: str, checkpoint: str, target: str) -> None:
    try:
        from megatron.bridge import AutoBridge
        from megatron.bridge.training.model_load_save import build_and_load_model, temporary_distributed_context
    except ImportError as problem:
        sys.exit(f"Exporting needs Megatron Bridge ({problem}). Run: {sys.executable} -m pip install megatron-bridge")
    bridge = AutoBridge.from_hf_pretrained(base)
    with temporary_distributed_context(backend="gloo"):
        provider = bridge.to_megatron_provider(load_weights=False)
        provider.perform_initialization = False
        model = build_and_load_model(checkpoint, provider, use_cpu_init=True, skip_temp_dist_context=True)
        bridge.save_hf_pretrained(model if isinstance(model, list) else [model], target, show_progress=False)


if __name__ == "__main__":
    main(*sys.argv[1:])
