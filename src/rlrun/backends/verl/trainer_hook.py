"""Points verl at the adapters that extend its trainer and settle its failed rewards. They share one hook."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from rlrun.backends.checks import hides_the_step
from rlrun.backends.mapping import Setting
from rlrun.backends.verl import layout
from rlrun.config.schema import Run
from rlrun.envs.layout import ENV_FOLDER
from rlrun.findings import Finding

_TRAINER, _BUFFER = "rlrun_verl_trainer.py", "rlrun_verl_buffer.py"
_SAMPLER = "trainer.v1.sampler.custom_sampler"


def is_used(run: Run) -> bool:
    """Whether the trainer is extended: only verl's own is."""
    return _is_free(run) and not run.backend.entrypoint


def files(run: Run) -> dict[str, Path]:
    return {f"{ENV_FOLDER}/{name}": Path(__file__).parent / "adapter" / name for name in _adapters(run)}


def proposed(run: Run, run_dir: Path) -> Iterator[Setting]:
    if adapters := _adapters(run):
        name = "extended_replay_buffer" if len(adapters) > 1 else "replay_buffer"
        yield Setting(f"{_SAMPLER}.path", str(run_dir / ENV_FOLDER / adapters[-1]), ("backend.name",))
        yield Setting(f"{_SAMPLER}.name", name, ("backend.name",))


def check(run: Run) -> Iterator[Finding]:
    for name, value in run.native_args.items() if not layout.is_legacy(run) else ():
        if name == f"{_SAMPLER}.path" or (name == "trainer.use_v1" and not value):
            yield from hides_the_step(run, f"native.verl.{name}")


def _adapters(run: Run) -> list[str]:
    return [_TRAINER] * is_used(run) + [_BUFFER] * (_is_free(run) and run.env.is_portable)


def _is_free(run: Run) -> bool:
    return not (layout.is_legacy(run) or any(name.startswith(_SAMPLER) for name in run.native_args))
