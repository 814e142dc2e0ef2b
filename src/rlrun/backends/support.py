"""How a backend treats each setting, and how that is known. The manual's support table is made from these."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

from rlrun.config import keys

Evidence = Literal["trained", "computed", "parsed", "read"]
"""Trained to the same weights; computed with the framework's function; parsed by it; or read in its source."""

VOCABULARY = (
    *(key for key in keys.FIELDS if key.startswith(("algorithm.", "rollout.", "optim.")) and key != "algorithm.name"),
    *(key for key in keys.FIELDS if key.startswith(("model.lora.", "model.parallel."))),
    *("model.recompute", "backend.engine", "env.shuffle", "run.seed", "run.steps", "run.epochs"),
)
"""The keys that every backend must account for."""
TRAINED = (
    *("algorithm.policy_loss", "algorithm.clamp_eps_lower", "algorithm.clamp_eps_upper", "algorithm.group_size"),
    *("algorithm.prompts_per_step", "algorithm.minibatches", "algorithm.kl_beta", "algorithm.kl_reward_beta"),
    *("algorithm.overlong_fraction", "algorithm.baseline", "algorithm.normalize_by_std"),
    *("algorithm.loss_aggregation", "algorithm.loss_divisor", "optim.lr"),
)
"""The keys that tests/training/test_same_weights.py sets."""


@dataclass(frozen=True)
class Support:
    level: Literal["exact", "differs", "unsupported"]
    evidence: Evidence
    note: str = ""
    only: tuple[object, ...] | None = None
    """The values that the backend has, if it does not have all."""

    def allowed(self, key: str) -> tuple[object, ...] | None:
        return (keys.DEFAULTS[key],) if self.level == "unsupported" else self.only


def exact(evidence: Evidence, note: str = "", *, only: tuple[object, ...] | None = None) -> Support:
    """It means what it means on the embedded trainer."""
    return Support("exact", evidence, note, only)


def differs(evidence: Evidence, note: str, *, only: tuple[object, ...] | None = None) -> Support:
    """It runs, but not quite so. The backend's `check` tells the runs that this touches."""
    return Support("differs", evidence, note, only)


def unsupported(note: str = "", evidence: Evidence = "read") -> Support:
    """Any value but the neutral one is an error."""
    return Support("unsupported", evidence, note)


def trained(cells: Mapping[str, Support]) -> dict[str, Support]:
    """For a version that has changed the weights as the embedded trainer does, on the same rollouts."""
    shown = (key for key in TRAINED if cells[key].level == "exact")
    return {**cells, **{key: replace(cells[key], evidence="trained") for key in shown}}
