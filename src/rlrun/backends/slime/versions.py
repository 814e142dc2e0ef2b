"""The versions of slime whose flags rlrun writes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from rlrun.backends.mcore.versions import FlagsVersion
from rlrun.backends.native.syntax import Flags
from rlrun.backends.native.table import Entries, KeyTable, parse_entries
from rlrun.backends.native.version import ANY_ENGINE, Implied, choose, table_file
from rlrun.backends.support import Support, exact, unsupported
from rlrun.config.installed import Installed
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
_RECORDED = "0.3.1"
_NODE_GPUS = "num-gpus-per-node"
_OF_SGLANG = ("sglang-", "router-")
_WITHOUT_KEY: Mapping[str, Implied] = {
    # It placed its engines as on nodes of eight, which is right on any one node that is no larger.
    _NODE_GPUS: lambda run: None if run.hardware.nodes == 1 and run.hardware.gpus_per_node <= 8 else 8,
    "num-steps-per-rollout": None,  # --global-batch-size says the same.
    "kl-coef": 0.0,
    "kl-loss-coef": 0.0,
    "entropy-coef": 0.0,
    "eps-clip-high": lambda run: run.algorithm.clamp_eps_lower,
    "rollout-top-p": 1.0,
    # Evaluations were sampled, and their prompts limited, as in training.
    "eval-temperature": lambda run: run.rollout.temperature,
    "eval-top-p": lambda run: run.rollout.top_p,
    "n-samples-per-eval-prompt": 1,
    "eval-max-prompt-len": None,
    "rollout-all-samples-process-path": None,  # `env.py` has the note.
}


@dataclass(frozen=True, kw_only=True, eq=False)
class SlimeVersion(FlagsVersion):
    """A tree of slime. `has` tells of its flags, and of these features, which the inspector finds in its code:

    `@only_megatron_weights`: it cannot start from a Hugging Face folder.
    `@plain_top_p`: top-p acts only on sampling.
    `@prints_metrics`: it prints its metrics, with no logger's prefix.
    `@no_last_save`: it saves only at its interval.
    `@always_trains`: it cannot only evaluate.
    `@no_asynchronous_rollout`: its package lacks the fully asynchronous rollout.
    `@graders`: its choices are the values of --rm-type.
    `@sglang_unread`, `@megatron_unread`: the recorded flags stand in for that library's.
    """

    def fitted(self, installed: Installed) -> SlimeVersion:
        tree, older = replace(self, installed=installed), f"rollout-{_NODE_GPUS}"
        names = {_NODE_GPUS: older} if tree.has(older) and not tree.has(_NODE_GPUS) else {}
        return replace(tree, key_names=names, support=dict(tree._cells()))

    def borrowed(self, own: KeyTable) -> Entries:
        text = table_file(self.keys_folder, _RECORDED, ANY_ENGINE).read_text(encoding="utf-8")
        libraries = parse_entries(text[text.index("# Megatron's") :])
        unread = {name: entry for name, entry in libraries.items() if own.has(_unread(name))}
        # Another slime comes with other versions of them, which have other choices.
        return {name: entry[:1] for name, entry in unread.items()} if self.is_other_tree else unread

    def unread_library(self, name: str) -> str | None:
        """Name the code that may have a flag which the table lacks."""
        if not self.is_other_tree:
            return None
        if self.has("@computed_flags"):
            return "your slime"
        is_slimes = self.recorded_table().has(name) and not name.startswith(_OF_SGLANG)
        if is_slimes or not self.has(_unread(name)):
            return None
        return "your SGLang" if name.startswith(_OF_SGLANG) else "your Megatron"

    def _cells(self) -> Iterator[tuple[str, Support]]:
        if self.has("@plain_top_p"):
            yield "rollout.top_p", exact("read")
        if self.has("@no_asynchronous_rollout"):
            yield "rollout.asynchronous", unsupported("It has no slime/rollout/fully_async_rollout.py")


def _unread(name: str) -> str:
    return "@sglang_unread" if name.startswith(_OF_SGLANG) else "@megatron_unread"


V0_3_1 = SlimeVersion(
    framework="slime",
    name=_RECORDED,
    entrypoint=ENTRYPOINT,
    other_entrypoints=(ENTRYPOINT, STEP_AHEAD_ENTRYPOINT),
    syntax=Flags(),
    keys_folder=Path(__file__).with_name("keys"),
    moved_keys=list(_MOVES.items()),
    without_key=_WITHOUT_KEY,
    preset_flags={"rollout-top-k": -1, "attention-backend": None},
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
"""Any other slime. Shared flags are taken to mean the same, and the known ones are those seen in scripts."""

VERSIONS = (V0_3_1, UNVERIFIED)


def version_of(run: Run) -> SlimeVersion:
    return choose(VERSIONS, run.backend.version, run.installed)


def is_recorded(run: Run) -> bool:
    return version_of(run).nearest_recorded is None


def entrypoint_of(run: Run) -> str:
    return run.backend.entrypoint or version_of(run).entrypoint


def key_of(name: str) -> str:
    return f"native.slime.{name}"
