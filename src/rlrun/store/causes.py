"""The likely cause of a failure, from the end of its log."""

from __future__ import annotations

import re

from rlrun.runtime.feed import without_colour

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
_EXCEPTION = re.compile(
    r"^(?:\[rank\d+\]: ?)?((?:\w+\.)*\w*(?:Error|Exception)(?:\(\w+\))?: \S.*)"
    # One without a message, as from a bare `assert`, is known by the traceback's last line of code.
    r"|^(?P<rank>(?:\[rank\d+\]: )?) {4}(?P<code>[^\s^~].*)\n(?:(?P=rank) +[~^]+\r?\n)?"
    r"(?P=rank)(?P<bare>(?:\w+\.)*(?:\w*(?:Error|Exception)|StopIteration)):? *\r?$"
    r"|^(?:\[rank\d+\]: ?)?((?:\w+\.)*\w+Error):? *\r?$",
    re.MULTILINE,
)
_LONGEST = 160


def likely_cause(log_end: str) -> str | None:
    text = without_colour(log_end)
    for pattern, cause in _CAUSES.items():
        if match := re.search(pattern, text, re.MULTILINE):
            return cause.format(*match.groups())
    found = _EXCEPTION.findall(text)
    raised = [f"{bare} at `{code.strip()}`" if bare else whole or alone for whole, _, code, bare, alone in found]
    return next((line.strip()[:_LONGEST] for line in reversed(raised) if "ChildFailedError" not in line), None)
