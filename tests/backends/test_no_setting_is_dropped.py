"""On every backend and dialect, a changed setting changes the command, or a finding names it."""

from typing import get_args

import pytest

from rlrun import backends
from rlrun.config import keys
from rlrun.config.overrides import format_value
from tests.helpers import HEADLINE, job, plan

pytestmark = pytest.mark.usefixtures("presets_are_read_once")

DIALECTS = [
    (name, version) for name in backends.names() if name != "embedded" for version in backends.get(name).support
]
ARCHITECTURE = {key for key in keys.FIELDS if key.startswith("model.architecture.")}
SECTIONS = ("algorithm.", "rollout.", "optim.", "model.", "run.", "env.shuffle", "backend.engine")
LABELS = {"algorithm.name", "model.name", "run.name"}
OF_RLRUN = {"run.secrets", "run.silence", "run.init_from", "run.keep_best"}
SETTINGS = {key for key in keys.FIELDS if key.startswith(SECTIONS)} - ARCHITECTURE - LABELS - OF_RLRUN
# slime keeps every checkpoint. Its penalty is in the frozen reward: see test_slime_adapter.py.
MET_ANYWAY = {"slime": {"run.keep_every", "algorithm.overlong_fraction", "algorithm.overlong_penalty"}}
SWITCHED_ON_BY = {
    "algorithm.kl_estimator": "algorithm.kl_beta=0.01",
    "algorithm.overlong_penalty": "algorithm.overlong_fraction=0.25",
    "rollout.eval_top_p": "rollout.eval_temperature=1",
    "rollout.eval_samples": "rollout.eval_temperature=1",
}
IN_PLACE_OF_NULL = {
    "rollout.engine_memory_fraction": 0.55,
    "rollout.max_total_tokens": 1280,
    "model.architecture.rope_fraction": 0.5,
}


def other_values(key, value):
    annotation = keys.FIELDS[key].annotation
    literals = [choice for kind in (annotation, *get_args(annotation)) for choice in get_args(kind)]
    if choices := [choice for choice in literals if isinstance(choice, str) and choice != value]:
        return choices
    if isinstance(value, bool):
        return [not value]
    if isinstance(value, int | float):
        return [value * 2 + 1 if isinstance(value, int) else value * 0.5 + 0.01]
    return [IN_PLACE_OF_NULL.get(key, 64)]


def pruning_keys(run):
    """Those that the supervisor applies."""
    layout = backends.get(run.backend.name).checkpoint_layout(run)
    return {"run.keep_checkpoints", "run.keep_every"} if layout and layout.pruned_by_rlrun else set()


def is_dropped(base, key):
    """A key with named values is dropped only if all are: one of them may be what null stands for."""
    base = [*base, *SWITCHED_ON_BY.get(key, "").split()]
    before = plan(*base).runs[0].job

    def command(planned):
        words = [*planned.command.argv, *planned.command.variables.values()]
        return [word.replace(planned.id, "") for word in words]

    def is_unnoticed(value):
        (after,) = plan(*base, f"{key}={format_value(value)}").runs
        return command(after.job) == command(before) and not any(key in finding.keys for finding in after.findings)

    return all(map(is_unnoticed, other_values(key, before.run.value(key))))


@pytest.mark.parametrize(("backend", "version"), DIALECTS)
def test_no_setting_is_dropped(backend, version):
    base = ["model=qwen3_4b", "hardware=2x8h100", f"backend={backend}", f"backend.version={format_value(version)}"]
    if backends.get(backend).support_for(version)["run.steps"].level == "unsupported":
        base.append("run.epochs=1")
    sources = {key for argument in job(*base).command.arguments for key in argument.keys}
    # Where the framework builds the model from its config.json, the description only serves the checks.
    described = ARCHITECTURE - {"model.architecture.parameters", "model.architecture.context_tokens"}
    settings = SETTINGS | described if sources & ARCHITECTURE else SETTINGS
    settings = settings - pruning_keys(job(*base).run)
    assert [key for key in sorted(settings - MET_ANYWAY.get(backend, set())) if is_dropped(base, key)] == []


def test_nor_on_the_headline():
    assert [key for key in sorted(SETTINGS - pruning_keys(job(*HEADLINE).run)) if is_dropped(HEADLINE, key)] == []
