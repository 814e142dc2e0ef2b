"""Each value of a run: where it came from, and what it became."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from rlrun import backends
from rlrun.config import keys
from rlrun.config.schema import Run
from rlrun.plan.types import PlannedRun


class Explanation(NamedTuple):
    """One line of `rlrun explain`."""

    key: str
    value: Any
    source: str
    arguments: list[tuple[str, ...]]
    """The native arguments that it became, or had a part in."""
    support: str | None
    """How the backend treats it, unless it is exact."""


def flat_values(run: Run) -> dict[str, Any]:
    """Return every value by its key, without the native keys of backends that will not run."""
    own = run.model_copy(update={"native": {run.backend.name: run.native_args}})
    return {key: value for key, value in keys.flatten(own.model_dump()) if keys.is_known(key)}


def explain(planned: PlannedRun) -> Iterator[Explanation]:
    run, origins = planned.job.run, planned.composed.settings.origins
    table = backends.get(run.backend.name).support_of(run)
    shape_was_read = planned.composed.run.model.architecture is None
    for key, value in flat_values(run).items():
        if key in origins:
            source = origins[key].where
        elif shape_was_read and key.startswith("model.architecture."):
            source = "from config.json"
        else:
            source = "by default"
        own = keys.mapping_of(key) or key
        arguments = [argument.words for argument in planned.job.command.arguments if own in argument.keys]
        cell = table.get(own)
        support = ": ".join(filter(None, [cell.level, cell.note])) if cell and cell.level != "exact" else None
        yield Explanation(key, value, source, arguments, support)
