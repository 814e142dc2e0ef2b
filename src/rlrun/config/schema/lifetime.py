"""The `run` and `wandb` keys: how long a run lasts, and what it leaves behind."""

from __future__ import annotations

from typing import Annotated, Literal

from pydantic import Field

from rlrun.config.types import Count, CountOrAll, CountOrZero, Mark, Section, Text, Texts


class RunSettings(Section):
    """A run's length, seed, checkpoints and folder."""

    steps: Annotated[CountOrZero | None, Mark.NO_ID] = None
    """The run's length in rollouts; 0 only evaluates. Setting it clears an earlier `run.epochs`."""
    epochs: Annotated[Count | None, Mark.NO_ID] = None
    """The run's length in passes over the data. Setting it clears an earlier `run.steps`."""
    init_from: Annotated[Text | None, Mark.NO_CELL] = None
    """`RUN`, `RUN@STEP` or `RUN@best`: start from its weights, with a new optimiser. They are the KL reference too."""
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    """Seeds the data order, the sampling and new weights."""
    name: Annotated[Text | None, Mark.BOOKKEEPING] = None
    """A label; null builds one from the model, the env and what a sweep varies."""
    root: Annotated[Text, Mark.SITE | Mark.PATH] = "outputs"
    """Where run folders go."""
    eval_every: Annotated[Count | None, Mark.BOOKKEEPING] = None
    """Rollouts between evaluations on held-out data."""
    save_every: Annotated[Count | None, Mark.BOOKKEEPING] = None
    """Rollouts between checkpoints; null saves only at the end."""
    exit_every: Annotated[Count | None, Mark.BOOKKEEPING] = None
    """Rollouts after which the trainer saves and exits, to be started again."""
    stop_if: Annotated[Texts, Mark.BOOKKEEPING] = []
    """Rules such as `entropy < 0.05 for 5`. A run that meets one is stopped, and keeps its last checkpoint."""
    keep_checkpoints: Annotated[Count | None, Mark.BOOKKEEPING] = 2
    """How many of the newest checkpoints stay; null keeps all."""
    keep_every: Annotated[Count | None, Mark.BOOKKEEPING] = None
    """Checkpoints at multiples of this many rollouts stay too."""
    keep_best: Annotated[bool, Mark.BOOKKEEPING] = True
    """The checkpoint with the best `eval_reward` stays too, as `RUN@best`."""
    save_samples: Annotated[CountOrAll, Mark.BOOKKEEPING] = 8
    """Groups that the sample log keeps from each training step, or `all`; 0 keeps no samples, held-out ones either."""
    secrets: Annotated[Texts, Mark.BOOKKEEPING] = []
    """Names of environment variables that the trainer needs, and whose values are written nowhere."""
    silence: Annotated[Texts, Mark.SITE] = []
    """Codes of warnings and notes that are not to be shown."""


class Wandb(Section):
    """Logging to Weights & Biases."""

    project: Text | None = None
    """The Weights & Biases project to log to; null logs nothing there."""
    entity: Text | None = None
    """Its team or user; null for your default."""
    mode: Literal["online", "offline"] | None = None
    """`offline` only writes files, for `wandb sync`; null follows `$WANDB_MODE`."""
    tags: Texts = []
    """Tags for the W&B run."""
