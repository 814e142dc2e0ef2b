"""The overrides that verl's tests start from, and reading the commands that they give."""

from hydra.core.override_parser.overrides_parser import OverridesParser

from tests.helpers import job

QWEN = ("model=qwen3_8b", "backend=verl")
OLD = "backend.version=0.4.1"
OWN_ENV = (*QWEN, "env.reward=null")
ASYNC = ("rollout.asynchronous=true", "rollout.partial=true")
ACTOR, ROLLOUT = "actor_rollout_ref.actor", "actor_rollout_ref.rollout"


def parsed(args):
    """Each key's value. A key that is given twice is a fault."""
    values = {override.key_or_group: override.value() for override in OverridesParser.create().parse_overrides(args)}
    assert len(values) == len(args)
    return values


def values_of(*overrides):
    return parsed(job(*QWEN, *overrides).command.args)
