"""What SkyRL's own W&B logger needs."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import dataclass

from rlrun import findings
from rlrun.backends.skyrl.conditions import NATIVE, override
from rlrun.config.schema import Run
from rlrun.probe.needs import Need

_KEY, _VARIABLE = "trainer.logger", "WANDB_API_KEY"


def needs(run: Run) -> Iterator[Need]:
    is_provided = _VARIABLE in run.run.secrets or any(_VARIABLE in line for line in run.launcher.setup)
    if run.native_args.get(_KEY) == "wandb" and not is_provided:
        yield _ApiKey()


@dataclass(frozen=True)
class _ApiKey:
    def check(self, *, use_network: bool) -> findings.Finding | None:
        if os.environ.get(_VARIABLE):
            return None
        message = (
            f"SkyRL refuses {_KEY}=wandb without ${_VARIABLE}, even offline or after `wandb login`. Export it, or let "
            f"rlrun send the metrics. Use {override(_KEY, 'console')} wandb.project=skyrl."
        )
        return findings.needs("missing-secret", message, NATIVE + _KEY)
