"""Whether Megatron-Core can build a model from flags."""

from __future__ import annotations

from collections.abc import Collection, Iterator

from rlrun.backends.mcore.layout import check_layout
from rlrun.config.architecture import Architecture
from rlrun.config.schema import Run
from rlrun.findings import Finding, difference, error

BUILT_ROPE_FACTOR = 8


def check_model(run: Run, families: Collection[str], title: str, *, has_rope_factor: bool = False) -> Iterator[Finding]:
    """Whether the framework `title`, which has these families, can build the model and split it over the GPUs."""
    yield from _buildable(run, families, title)
    yield from check_layout(run)
    if (shape := run.model.architecture) and not has_rope_factor:
        yield from _rope_scaling(shape, title)


def _buildable(run: Run, families: Collection[str], title: str) -> Iterator[Finding]:
    shape = run.model.architecture
    fix = "Use backend=verl, backend=skyrl or backend=embedded, which build it from its config.json."
    if shape is None or shape.family not in families:
        has = (
            f"is of the family {shape.family}"
            if shape
            else "has no model.architecture, and no config.json on this machine gives one"
        )
        message = (
            f"{title} builds a model from flags, which rlrun knows for the families {', '.join(families)}; "
            f"model={run.model.name} {has}."
        )
        fix = fix if run.model.path else "Use a model of one of them, such as model=qwen3_8b."
        yield error("unknown-family", f"{message} {fix}", "model.architecture.family")
    elif shape.undescribed:
        message = f"{title} builds a model from flags, and rlrun has none for this one's {shape.undescribed}. {fix}"
        yield error("unknown-architecture", message, "model.architecture.undescribed")


def _rope_scaling(shape: Architecture, title: str) -> Iterator[Finding]:
    if shape.llama3_rope_factor not in (None, BUILT_ROPE_FACTOR):
        message = (
            f"The model's rope scaling has a factor of {shape.llama3_rope_factor:g}. {title} parses "
            f"--rope-scaling-factor, but the source that was read builds the model with {BUILT_ROPE_FACTOR}, so "
            "distant positions are encoded differently. Check that yours passes it to GPTModel."
        )
        yield difference("rope-scaling-differs", message, "model.architecture.llama3_rope_factor")
