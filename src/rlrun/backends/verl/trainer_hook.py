"""Points verl at the adapter that extends its trainer."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from rlrun.backends.mapping import Setting
from rlrun.backends.verl import layout
from rlrun.config.schema import Run
from rlrun.envs.layout import ENV_FOLDER

_ADAPTER = "rlrun_verl_trainer.py"
_SAMPLER = "trainer.v1.sampler.custom_sampler"


def is_used(run: Run) -> bool:
    """Only on verl's own trainer, and only while the user has no use for the hook."""
    is_taken = any(name.startswith(_SAMPLER) for name in run.own_native)
    return not (layout.is_legacy(run) or run.backend.entrypoint or is_taken)


def files(run: Run) -> dict[str, Path]:
    return {f"{ENV_FOLDER}/{_ADAPTER}": Path(__file__).parent / "adapter" / _ADAPTER} if is_used(run) else {}


def proposed(run: Run, run_dir: Path) -> Iterator[Setting]:
    if is_used(run):
        yield Setting(f"{_SAMPLER}.path", str(run_dir / ENV_FOLDER / _ADAPTER), ("backend.name",))
        yield Setting(f"{_SAMPLER}.name", "replay_buffer", ("backend.name",))
