"""The `run` and `wandb` keys: how long a run lasts, and what it leaves behind."""

from __future__ import annotations

from typing import Annotated, Literal

from pydantic import Field

from rlrun.config.types import Count, CountOrZero, Section, Text, Texts


class RunSettings(Section):
    steps: CountOrZero | None = None
    """The run's length in rollouts; 0 only evaluates. Setting it clears an earlier `run.epochs`."""
    epochs: Count | None = None
    """The run's length in passes over the data. Setting it clears an earlier `run.steps`."""
    init_from: Text | None = None
    """`RUN`, `RUN@STEP` or `RUN@best`: start from its weights, with a new optimiser. They are the KL reference too."""
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    """Seeds the data order, the sampling and new weights."""
    name: Text | None = None
    """A label; null builds one from the model, the env and what a sweep varies."""
    root: Text = "outputs"
    """Where run folders go."""
    eval_every: Count | None = None
    """Rollouts between evaluations on held-out data."""
    save_every: Count | None = None
    """Rollouts between checkpoints; null saves only at the end."""
    exit_every: Count | None = None
    """Rollouts after which the trainer saves and exits, to be started again."""
    keep_checkpoints: Count | None = 2
    """How many of the newest checkpoints stay; null keeps all."""
    keep_every: Count | None = None
    """Checkpoints at multiples of this many rollouts stay too."""
    keep_best: bool = True
    """The checkpoint with the best `eval_reward` stays too, as `RUN@best`."""
    secrets: Texts = []
    """Names of environment variables that the trainer needs, and whose values are written nowhere."""
    silence: Texts = []
    """Codes of warnings and notes that are not to be shown."""


class Wandb(Section):
    project: Text | None = None
    """The Weights & Biases project to log to; null logs nothing there."""
    entity: Text | None = None
    """Its team or user; null for your default."""
    mode: Literal["online", "offline"] | None = None
    """`offline` only writes files, for `wandb sync`; null follows `$WANDB_MODE`."""
    tags: Texts = []
    """Tags for the W&B run."""
