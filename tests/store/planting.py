"""Real run folders with made-up checkpoints."""

import re
import zipfile

from rlrun import backends
from rlrun.runtime.state import State, write_state
from rlrun.store.freeze import freeze
from tests.helpers import HEADLINE, TINY, job, write

BYTES = 1000
ON_EACH_BACKEND = {
    "embedded": TINY,
    "megatron": HEADLINE,
    **{name: ("model=qwen3_8b", f"backend={name}") for name in ("verl", "skyrl", "slime")},
}


def checkpoint(planned, step):
    """A folder in the backend's layout, with BYTES in it."""
    marker, layout = planned.command.marker, backends.get(planned.run.backend.name).checkpoint_layout(planned.run)
    number = step * marker.units_per_step - marker.offset
    folder = (planned.directory / marker.file).parent / f"{layout.prefix}{number}"
    for pattern in layout.holding:
        write(folder / re.sub(r"[*?]+|\[(.).*?\]", lambda match: match[1] or "0", pattern), "")
    write(folder / "shards" / "weights", "x" * BYTES)
    write(planned.directory / marker.file, str(number))
    if layout.data_position:
        zipfile.ZipFile(write(folder.parent / layout.data_position.format(number), ""), "w").close()
    return folder


def trained(*overrides, steps=(2, 4, 6), state="done", base=TINY):
    planned = job(*base, *overrides)
    freeze(planned, fresh=False)
    write(planned.directory / "logs/attempt-001.log", "hello")
    write(planned.directory / "metrics.jsonl", '{"step": 6}\n')
    write_state(planned.directory, State(state, 1))
    return planned, [checkpoint(planned, step) for step in steps]
