from typing import get_args

import pytest

from rlrun.config import keys
from rlrun.config.overrides import spell
from tests.helpers import HEADLINE, job, plan

SETTINGS = [key for key in keys.FIELDS if key.startswith(("algorithm.", "rollout.", "optim.", "model.", "run."))]
NOT_FOR_THE_TRAINER = {"algorithm.name", "model.name", "run.name", "model.architecture.parameters"}
IN_ANOTHER_FORM = {"model.path": "model.megatron_checkpoint", "model.architecture.layers": "layer_pattern"}


def another_value(key, value):
    if isinstance(value, bool):
        return not value
    if isinstance(value, int | float):
        return value * 2 + 1 if isinstance(value, int) else value * 0.5 + 0.01
    return next(
        (choice for choice in get_args(keys.FIELDS[key].annotation) if isinstance(choice, str) and choice != value), 64
    )


@pytest.mark.parametrize("key", sorted({*SETTINGS} - NOT_FOR_THE_TRAINER - IN_ANOTHER_FORM.keys()))
def test_on_megatron_a_changed_setting_changes_the_command_or_is_reported(key):
    before = job(*HEADLINE)
    after = plan(*HEADLINE, f"{key}={spell(another_value(key, before.run.value(key)))}").runs[0]
    args = [word.replace(after.job.id, before.id) for word in after.job.command.args]
    assert args != before.command.args or any(key in finding.keys for finding in after.findings)
