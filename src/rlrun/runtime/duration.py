"""Lengths of time, as SLURM writes them or with units."""

from __future__ import annotations

import re

_DAY, HOUR, _MINUTE = 86_400, 3_600, 60
_UNITS = {"d": _DAY, "h": HOUR, "m": _MINUTE, "min": _MINUTE, "s": 1}
_WITH_UNIT = r"(\d+(?:\.\d+)?) *(d|h|min|m|s) *"
_WITHOUT_DAYS = {1: (_MINUTE,), 2: (_MINUTE, 1), 3: (HOUR, _MINUTE, 1)}


def seconds_in(text: str) -> int | None:
    """Parse a time as sbatch does: a bare number is minutes, and `30:00` is half an hour. Return None if invalid."""
    text = text.strip().lower()
    if re.fullmatch(f"(?:{_WITH_UNIT})+", text, re.ASCII):
        return round(sum(float(number) * _UNITS[unit] for number, unit in re.findall(_WITH_UNIT, text)))
    if not (match := re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", text, re.ASCII)):
        return None
    parts = [int(part) for part in match[2].split(":")]
    units = _WITHOUT_DAYS[len(parts) if match[1] is None else 3]
    return int(match[1] or 0) * _DAY + sum(part * unit for part, unit in zip(parts, units, strict=False))


def as_slurm_time(seconds: int) -> str:
    days, rest = divmod(seconds, _DAY)
    clock = f"{rest // HOUR:02}:{rest % HOUR // _MINUTE:02}:{rest % _MINUTE:02}"
    return f"{days}-{clock}" if days else clock
