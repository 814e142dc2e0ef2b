"""The versions of slime whose flags rlrun writes."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from rlrun.backends.native.syntax import Flags
from rlrun.backends.native.version import Version, choose
from rlrun.config.schema import Run

ENTRYPOINT, STEP_AHEAD_ENTRYPOINT = "train.py", "train_async.py"
_MOVES = {
    "agent-rollout-buffer-url": "rollout-buffer-url",
    "critic-config-path": "megatron-config-path",
    "custom-delta-pre-push-path": "custom-update-weight-post-write-path",
    "diversity-sampling-filter-path": "dynamic-sampling-filter-path",
    "enable-off-policy-correction": "use-tis",
    "off-policy-correction-clip-threshold": "tis-clip",
    "rollout-num-gpus-per-node": "num-gpus-per-node",
    "sampling-batch-size": "over-sampling-batch-size",
    "sglang-router-policy": "router-policy",
    "update-rollout-weights-interval": "update-weights-interval",
    "update-weight-delta-dir": "update-weight-disk-dir",
    "update-weight-delta-keep-files": "update-weight-disk-keep-files",
}
"""Flags of an earlier slime, by the history of its utils/arguments.py, and their names today."""

V0_3_1 = Version(
    framework="slime",
    name="0.3.1",
    entrypoint=ENTRYPOINT,
    other_entrypoints=(ENTRYPOINT, STEP_AHEAD_ENTRYPOINT),
    syntax=Flags(),
    keys_folder=Path(__file__).with_name("keys"),
    moved_keys=list(_MOVES.items()),
    evidence="trained",
    metrics={
        "loss": "train/loss",
        "kl": "train/kl_loss",  # `train/ppo_kl` is to the sampling policy.
        "entropy": "train/entropy_loss",
        "clip_fraction": "train/pg_clipfrac",
        "grad_norm": "train/grad_norm",
        "lr": "train/lr-pg_0",
        "logprob_gap": "train/train_rollout_logprob_abs_diff",
    },
)
UNVERIFIED = replace(
    V0_3_1,
    name="unverified",
    nearest_recorded=V0_3_1.name,
    known_keys={
        *("use-score-centering", "qwen-gdn-implementation"),
        *("fully-async-group-prefetch-factor", "flush-cache-interval"),
        *("rollout-data-dir", "rollout-queue-online-gc", "rollout-storage-profile", "rollout-storage-declaration"),
        *("pg-loss-type", "score-centering-top-k"),
    },
    evidence="read",
)
"""Any newer slime. Shared flags are taken to mean the same, and the known ones are those seen in scripts."""

VERSIONS = (V0_3_1, UNVERIFIED)


def version_of(run: Run) -> Version:
    return choose(VERSIONS, run.backend.version)


def is_recorded(run: Run) -> bool:
    return version_of(run).nearest_recorded is None


def entrypoint_of(run: Run) -> str:
    return run.backend.entrypoint or version_of(run).entrypoint


def key_of(name: str) -> str:
    return f"native.slime.{name}"
