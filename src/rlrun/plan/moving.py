"""What stays behind when an experiment changes backend."""

from __future__ import annotations

from collections.abc import Iterator

from rlrun import backends
from rlrun.config.compose import Composed
from rlrun.config.layers import Rank
from rlrun.config.overrides import spell
from rlrun.findings import Finding, error, note


def check(composed: Composed, *, allow_left_behind: bool) -> Iterator[Finding]:
    run, settings = composed.run, composed.settings
    backend_is_swept = any(override.key == "backend" and override.is_swept for override in composed.overrides)
    harmless = [key for key in settings.left_behind if key != "backend.entrypoint"]
    deciding = [key for key in settings.left_behind if key == "backend.entrypoint"]
    for other in sorted(run.native.keys() - {run.backend.name}):
        for name in run.native[other]:
            key = f"native.{other}.{name}"
            origin = settings.origins[key]
            if origin.rank == Rank.COMMAND_LINE and not backend_is_swept:
                message = (
                    f"{key} would be ignored, as the backend is {run.backend.name}. Remove it, or add backend={other}."
                )
                yield error("native-key-for-other-backend", message, key)
            elif origin.rank == Rank.COMMAND_LINE or backends.get(other).leaves_maths_alone(name):
                harmless.append(key)
            else:
                deciding.append(key)

    moved = f"backend={run.backend.name} leaves behind"
    if deciding:
        message = f"{moved} what may change the result: {_listing(deciding, composed)}."
        if allow_left_behind:
            yield note("left-behind-allowed", message, *deciding)
        else:
            yield error("left-behind", f"{message} Add --allow-left-behind to run without them.", *deciding)
    if harmless:
        yield note("left-behind", f"{moved}: {_listing(harmless, composed)}.", *harmless)


def _listing(keys: list[str], composed: Composed) -> str:
    entrypoint = composed.settings.left_behind.get("backend.entrypoint")
    names = {"backend.entrypoint": f"the entry point {spell(entrypoint)}"}
    return ", ".join(names.get(key) or (key.split(".", 2)[2] if key.startswith("native.") else key) for key in keys)
