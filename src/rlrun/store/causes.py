"""The likely cause of a failure, from the end of its log."""

from __future__ import annotations

import re

# Roots come before their consequences: when one rank runs out of memory, the others time out.
_CAUSES = {
    r"No space left on device|Disk quota exceeded": "the disk is full",
    r"(?:ModuleNotFoundError|python[\d.]*): No module named '?([\w.]+)": "missing module {0}; check backend.python",
    r"(?:CUDA|HIP|MPS backend|CUDA error:|Cuda failure \d+) '?out of memory|torch\.(?:cuda\.)?OutOfMemoryError"
    r"|No available memory for the cache blocks": "out of GPU memory",
    r"oom[-_]kill|node (?:was )?running low on memory|DefaultCPUAllocator: can't allocate|^MemoryError"
    r"|Cannot allocate memory": "out of host memory",
    r"uncorrectable (?:ECC|NVLink) error|fallen off the bus": "a GPU has failed",
    r"Watchdog caught collective operation timeout|(?:NCCL|Nccl).*(?:[Tt]imed out|[Tt]imeout\b)": "NCCL time-out",
    r"NCCL error|nccl(?:System|Internal|Remote|UnhandledCuda)Error": "NCCL error; NCCL_DEBUG=INFO says more",
}
_EXCEPTION = re.compile(r"^(?:\[rank\d+\]: ?)?((?:\w+\.)*\w*(?:Error|Exception)(?:\(\w+\))?: .+)", re.MULTILINE)
_LONGEST = 160


def likely_cause(log_end: str) -> str | None:
    text = re.sub(r"\x1b\[[0-9;]*m", "", log_end)
    for pattern, cause in _CAUSES.items():
        if match := re.search(pattern, text, re.MULTILINE):
            return cause.format(*match.groups())
    raised: list[str] = [line for line in _EXCEPTION.findall(text) if "ChildFailedError" not in line]
    return raised[-1].strip()[:_LONGEST] if raised else None
