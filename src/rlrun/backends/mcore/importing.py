"""Megatron-Core's flags as a Run's keys: the inverse of `settings`."""

from __future__ import annotations

from typing import Any

from rlrun.backends.importing import ImportState, NotSettledError, whole
from rlrun.backends.mcore.settings import FAMILIES, SHAPE_RENAMES, TRAINING_RENAMES
from rlrun.findings import note

DEFAULTS: dict[str, Any] = {
    "lr-decay-style": "linear",
    "lr-warmup-iters": 0,
    "min-lr": 0.0,
    "optimizer": "adam",
    "weight-decay": 0.01,
    "adam-beta1": 0.9,
    "adam-beta2": 0.999,
    "adam-eps": 1e-8,
    "clip-grad": 1.0,
    "seed": 1234,
    "micro-batch-size": 1,
    "tensor-model-parallel-size": 1,
    "pipeline-model-parallel-size": 1,
    "context-parallel-size": 1,
    "expert-model-parallel-size": 1,
    "sequence-parallel": False,
}
_SHAPE = "model.architecture"
_RECOMPUTE = {"recompute-granularity": "full", "recompute-method": "uniform", "recompute-num-layers": 1}
_OLD_ROPE = "use-rotary-position-embeddings"


def training(given: ImportState) -> None:
    given.rename(TRAINING_RENAMES)
    given.derive("optim.grad_clip", lambda: given.positive("clip-grad"))
    given.values["model.recompute"] = all(given.text(name) == value for name, value in _RECOMPUTE.items())
    per_token = "calculate-per-token-loss"
    given.derive("algorithm.loss_aggregation", lambda: "token_mean" if given[per_token] else "sequence_mean")
    override = "override-opt-param-scheduler"
    given.mark_equivalent(
        "under a constant schedule, it lets a run be continued", override, override.replace("t-p", "t_p")
    )


def in_rollouts(given: ImportState, name: str) -> int:
    """A flag's count of optimiser updates, rounded up to whole rollouts."""
    count = given[name]
    each = given.known("algorithm.minibatches") * given.known("algorithm.passes") if count else 1
    if count % each:
        given.mark_changed(f"rlrun counts whole rollouts, of {each} updates each", name)
    return int(-(-count // each))


def samples_per_step(given: ImportState) -> int:
    return int(given.known("algorithm.prompts_per_step") * given.known("algorithm.group_size"))


def warmup(given: ImportState) -> None:
    def rollouts() -> int:
        if "lr-warmup-fraction" in given:
            if given.known("run.steps") is None:
                raise NotSettledError(f"is {given['lr-warmup-fraction']} of the run's steps, which depend on the data")
            return round(float(given["lr-warmup-fraction"] * given.known("run.steps")))
        if given["lr-warmup-samples"]:
            return -(-int(given["lr-warmup-samples"]) // samples_per_step(given))
        return in_rollouts(given, "lr-warmup-iters")

    given.derive("optim.warmup_steps", rollouts)
    given.mark_equivalent("rlrun writes it as --lr-warmup-iters", "lr-warmup-samples", "lr-warmup-fraction")


def architecture(given: ImportState) -> None:
    """The family is the one with the most flags that are all there. Other flags of the model stay native."""
    flags = given.given | ({"position-embedding-type": "rope"} if _OLD_ROPE in given else {})
    fitting = [name for name, own in FAMILIES.items() if all(flags.get(flag) == value for flag, value in own.items())]
    if not (fitting and "hidden-size" in given):
        return
    family = max(fitting, key=lambda name: len(FAMILIES[name]))
    given.values[f"{_SHAPE}.family"] = family
    if "spec" in given and "spec" not in FAMILIES[family]:
        message = (
            f"--spec builds a model of its own. model.architecture.family={family} stands only for its other flags."
        )
        given.findings.append(note("family-is-nearest", message, f"{_SHAPE}.family"))
    if _OLD_ROPE in given:
        given.defaults["position-embedding-type"] = "rope"
        given.mark_equivalent("it is an older spelling of --position-embedding-type rope", _OLD_ROPE)
    unread = {"rope-scaling-factor"} if "use-rope-scaling" not in given else set()
    given.rename({name: f"{_SHAPE}.{field}" for name, field in SHAPE_RENAMES.items() if name not in unread})
    pattern = str(given.text("hybrid-layer-pattern") or "")
    given.derive(f"{_SHAPE}.layers", lambda: given["num-layers"] or len(pattern.replace("|", "")))
    given.derive(f"{_SHAPE}.tied_embeddings", lambda: not given["untie-embeddings-and-output-weights"])
    given.derive(f"{_SHAPE}.ffn_hidden_size", lambda: given["ffn-hidden-size"])
    heads = "num-attention-heads"
    given.derive(f"{_SHAPE}.head_dim", lambda: given["kv-channels"] or whole(given["hidden-size"], given[heads]))
    given.derive(f"{_SHAPE}.kv_heads", lambda: given["num-query-groups" if given["group-query-attention"] else heads])
    if "use-rope-scaling" in given:
        given.derive(f"{_SHAPE}.llama3_rope_factor", lambda: given["rope-scaling-factor"] or 8)
    for name, field in (
        ("kv-channels", "head_dim"),
        ("num-query-groups", "kv_heads"),
        ("rope-scaling-factor", "llama3_rope_factor"),
    ):
        given.defaults[name] = given.values.get(f"{_SHAPE}.{field}")
    given.defaults["group-query-attention"] = True  # With as many groups as heads, it changes nothing.
