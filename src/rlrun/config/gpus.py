"""The kinds of GPU that rlrun knows, and the options of `hardware=` that are spelt from them."""

from __future__ import annotations

import re
from typing import Any, NamedTuple

from rlrun.findings import did_you_mean


class Gpu(NamedTuple):
    """One kind of GPU."""

    memory_gib: int
    """What CUDA can use."""
    has_fp8: bool


GPUS = {
    "a10g": Gpu(22, has_fp8=False),
    "a40": Gpu(45, has_fp8=False),
    "a100": Gpu(80, has_fp8=False),
    "a100_40gb": Gpu(40, has_fp8=False),
    "a800": Gpu(80, has_fp8=False),
    "a6000": Gpu(48, has_fp8=False),
    "l4": Gpu(22, has_fp8=True),
    "l40": Gpu(45, has_fp8=True),
    "l40s": Gpu(45, has_fp8=True),
    "rtx3090": Gpu(24, has_fp8=False),
    "rtx4090": Gpu(24, has_fp8=True),
    "rtx5090": Gpu(31, has_fp8=True),
    "h20": Gpu(95, has_fp8=True),
    "h100": Gpu(80, has_fp8=True),
    "h200": Gpu(140, has_fp8=True),
    "h800": Gpu(80, has_fp8=True),
    "gh200": Gpu(95, has_fp8=True),
    "b200": Gpu(179, has_fp8=True),
    "gb200": Gpu(185, has_fp8=True),
}
ANY = "gpu"
_OPTION = re.compile(r"([1-9][0-9]{0,4})x([1-9][0-9]{0,2})([a-z]\w*)", re.ASCII | re.IGNORECASE)


def hardware_of(option: str) -> dict[str, Any] | None:
    """Return the keys that a name such as `3x8h200` stands for."""
    if not (found := _OPTION.fullmatch(option)) or (kind := found[3]) not in (*GPUS, ANY):
        return None
    return {"nodes": int(found[1]), "gpus_per_node": int(found[2])} | ({} if kind == ANY else {"gpu": kind})


def hint_for(option: str) -> str | None:
    """Advise on a name that has the form, but no known kind. Another count is never what was meant."""
    if not (found := _OPTION.fullmatch(option)):
        return None
    size = f"hardware={found[1]}x{found[2]}"
    otherwise = f"{size}{ANY} hardware.gpu={found[3]} hardware.gpu_memory_gib=N"
    return f"{did_you_mean(found[3].lower(), GPUS, size)} The GPUs are {', '.join(GPUS)}. For another: {otherwise}."
