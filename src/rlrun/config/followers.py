"""Defaults that belong to another setting, and change with it."""

from __future__ import annotations

from rlrun.config.layers import Layer, Rank, Settings

GPU_MEMORY_GIB = {"h100": 80, "h800": 80, "h200": 140, "h20": 95, "b200": 179, "l40s": 45, "l4": 22, "a10g": 22}
"""What CUDA can use. Kinds that come in several sizes, such as the A100, are left out."""
_OF_LORA = ("optim.lr", "model.lora.alpha")


def follow(settings: Settings) -> None:
    if str(settings.get("model.lora.rank")) == "0":
        for key in _OF_LORA:
            if key in settings.origins and is_preset_for_lora(settings.origins[key]):
                settings.remove(key)
    gpu, key = settings.get("hardware.gpu"), "hardware.gpu_memory_gib"
    origin = settings.origins.get(key)
    if gpu and (origin is None or origin.values.get("hardware.gpu", gpu) != gpu):
        settings.remove(key)
        if gib := GPU_MEMORY_GIB.get(str(gpu).lower()):
            settings.values[key], settings.origins[key] = gib, settings.origins["hardware.gpu"]


def is_preset_for_lora(layer: Layer) -> bool:
    return layer.rank == Rank.PACKAGED and bool(layer.values.get("model.lora.rank"))
