"""How a backend treats each setting, and how that is known. The manual's support table is made from these."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache
from typing import Literal, get_args, get_origin

from rlrun.config import keys

Evidence = Literal["trained", "computed", "parsed", "read"]
"""Trained to the same weights; computed with the framework's function; parsed by it; or read in its source."""

VOCABULARY = keys.VOCABULARY
"""The keys that every backend must account for."""

TRAINED = (
    *("algorithm.policy_loss", "algorithm.clamp_eps_lower", "algorithm.clamp_eps_upper", "algorithm.group_size"),
    *("algorithm.prompts_per_step", "algorithm.minibatches", "algorithm.kl_beta", "algorithm.kl_reward_beta"),
    *("algorithm.overlong_fraction", "algorithm.baseline", "algorithm.normalize_by_std"),
    *("algorithm.loss_aggregation", "algorithm.loss_divisor", "optim.lr"),
)
"""The keys that tests/training/test_same_weights.py sets."""

_BASIC_VALUES: Mapping[str, tuple[object, ...]] = {
    "algorithm.policy_loss": ("ppo", "gspo", "cispo"),
    "algorithm.kl_estimator": ("k1", "k2", "k3"),
    "algorithm.baseline": ("group_mean", "leave_one_out"),
    "algorithm.loss_aggregation": ("token_mean", "sequence_mean", "constant"),
    "rollout.engine": (None, "vllm", "sglang"),
    "optim.schedule": ("constant", "cosine", "linear"),
    "backend.engine": (None, "fsdp", "megatron"),
}
"""The named values that a cell covers if it lists none. Never add to these: a backend has a new value only by listing
it, and of any other key with named values it has only the default."""


@dataclass(frozen=True)
class Support:
    """One cell of a support table: how a backend treats one key."""

    level: Literal["exact", "differs", "unsupported"]
    evidence: Evidence
    note: str = ""
    only: tuple[object, ...] | None = None
    """The values that the backend has."""

    def allowed(self, key: str) -> tuple[object, ...] | None:
        """List the values that a run may have, or return None if it may have any."""
        if self.level == "unsupported":
            return (keys.DEFAULTS.get(key),)
        if self.only is None and named_values(key):
            return _BASIC_VALUES.get(key, (keys.DEFAULTS.get(key),))
        return self.only

    def covers(self, key: str, value: object) -> bool:
        allowed = self.allowed(key)
        return allowed is None or value in allowed


@cache
def named_values(key: str) -> tuple[object, ...]:
    """List the values of a key whose type is a Literal. For any other key there are none."""
    annotation = keys.FIELDS[key].annotation if key in keys.FIELDS else None
    literals = (kind for kind in (annotation, *get_args(annotation)) if get_origin(kind) is Literal)
    return tuple(value for kind in literals for value in get_args(kind))


def exact(evidence: Evidence, note: str = "", *, only: tuple[object, ...] | None = None) -> Support:
    """Mark a key that means what it means on the embedded trainer."""
    return Support("exact", evidence, note, only)


def differs(evidence: Evidence, note: str, *, only: tuple[object, ...] | None = None) -> Support:
    """Mark a key that works, but means something a little different. The backend's `check` must note that."""
    return Support("differs", evidence, note, only)


def unsupported(note: str = "", evidence: Evidence = "read") -> Support:
    """Mark a key of which any value but the default is an error."""
    return Support("unsupported", evidence, note)


def with_evidence(cells: Mapping[str, Support], strongest: Evidence) -> dict[str, Support]:
    """Adjust a table's evidence to a version's. If that has trained, the exact cells of `TRAINED` say so."""
    adjusted = {}
    for key, cell in cells.items():
        evidence = max(cell.evidence, strongest, key=get_args(Evidence).index)
        is_shown = strongest == "trained" and key in TRAINED and cell.level == "exact"
        adjusted[key] = replace(cell, evidence="trained" if is_shown else evidence)
    return adjusted
