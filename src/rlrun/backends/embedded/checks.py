"""What the embedded trainer would refuse."""

from __future__ import annotations

from collections.abc import Iterator

from pydantic import ValidationError

from rlrun.backends.base import Facts
from rlrun.backends.embedded.options import SCRATCH_FIELDS, Options
from rlrun.config import validation
from rlrun.config.schema import Run
from rlrun.findings import Finding, error, note

SCRATCH_FAMILIES = ("llama", "qwen2", "qwen3")


def check(run: Run, facts: Facts) -> Iterator[Finding]:
    yield from _check_options(run)
    yield from _check_scratch_model(run)
    if not run.env.is_portable:
        message = (
            f"env={run.env.name} names no data and reward that the embedded trainer can run: it is a "
            "framework's own env. Add env.train_data=FILE env.reward=FILE.py:FUNCTION, or use env=pick or that "
            "framework's backend."
        )
        yield error("env-not-portable", message, "env.train_data", "env.reward")
    elif run.rollout.max_response_tokens is None and run.rollout.max_total_tokens is None:
        message = "Nothing limits a response's length."
        fix = ["rollout.max_response_tokens=256"]
        yield error("no-length-limit", message, "rollout.max_response_tokens", "rollout.max_total_tokens", fix=fix)
    if run.run.epochs and facts.env and facts.too_long is None:
        message = f"run.epochs={run.run.epochs} is {facts.steps} steps, counted before long prompts are left out."
        yield note("epochs-before-filter", message, "run.epochs")


def _check_options(run: Run) -> list[Finding]:
    try:
        Options.model_validate(run.native_args)
    except ValidationError as problem:
        return validation.describe(
            problem,
            where=lambda _: "",
            siblings=lambda _: list(Options.model_fields),
            prefix="native.embedded.",
        )
    return []


def _check_scratch_model(run: Run) -> Iterator[Finding]:
    model, shape = run.model, run.model.architecture
    if not model.from_scratch:
        return
    if model.path or model.tokenizer:
        message = f"model={model.name} makes its own weights and tokenizer. To load some, use model=hf model.path=..."
        yield error("weights-given-twice", message, "model.from_scratch", "model.path", "model.tokenizer")
    fields = shape.model_dump(exclude_defaults=True) if shape else {}
    for name in sorted(fields.keys() - SCRATCH_FIELDS.keys() - {"family", "parameters"}):
        key = f"model.architecture.{name}"
        yield error("unsupported", f"model.from_scratch would ignore {key}.", key, fix=[f"{key}=null"])
    if shape and shape.attention_heads % shape.kv_heads:
        message = (
            f"model.architecture.kv_heads={shape.kv_heads} must divide the {shape.attention_heads} attention heads."
        )
        yield error("bad-value", message, "model.architecture.kv_heads")
    if shape is None or shape.family not in SCRATCH_FAMILIES:
        message = f"model.from_scratch needs a model.architecture of the family {', '.join(SCRATCH_FAMILIES)}."
        yield error("unknown-family", message, "model.from_scratch", "model.architecture.family")
