"""The `env` keys."""

from __future__ import annotations

from typing import Annotated

from pydantic import Field

from rlrun.config.types import Count, CountOrZero, Mark, Section, Text, Texts, Variables


class Env(Section):
    """The task: its data and its reward."""

    name: Annotated[Text, Mark.BOOKKEEPING]
    """A label; it changes nothing."""
    train_data: Annotated[Text | None, Mark.BY_CONTENT | Mark.PATH_OR_NAME] = None
    """A JSON Lines, JSON, CSV or Parquet file; a hub name, as `OWNER/NAME[:CONFIG][:SPLIT]`; or a built-in's name."""
    eval_data: Annotated[Text | None, Mark.BY_CONTENT | Mark.PATH_OR_NAME] = None
    """The same; null holds a part of the training data out."""
    reward: Annotated[Text | None, Mark.NO_CELL] = None
    """`FILE.py:FUNCTION` or a built-in's name; null where the env, and so the data's layout, is a framework's own."""
    include: Annotated[Texts, Mark.BY_CONTENT | Mark.PORTABLE] = []
    """Files and folders that the reward imports or reads, to be copied beside it."""
    prompt_column: Annotated[Text | None, Mark.BY_CONTENT | Mark.PORTABLE] = None
    """The column of prompts; null finds `prompt` or a synonym."""
    answer_column: Annotated[Text | None, Mark.BY_CONTENT | Mark.PORTABLE] = None
    """The column of answers, with dots for a nested one; null finds `answer` or a synonym."""
    prompt_template: Annotated[Text | None, Mark.BY_CONTENT | Mark.PORTABLE | Mark.ALWAYS_MATHS] = None
    """Text around each prompt that is not already a chat; `{prompt}` marks its place."""
    system_prompt: Annotated[Text | None, Mark.BY_CONTENT | Mark.PORTABLE | Mark.ALWAYS_MATHS] = None
    """The system turn of each prompt that has none."""
    held_out: Annotated[Count | None, Mark.BY_CONTENT | Mark.PORTABLE | Mark.ALWAYS_MATHS] = None
    """Prompts held out where there is no `eval_data`; null is a tenth of them, and at most 500."""
    split_seed: Annotated[CountOrZero, Mark.BY_CONTENT | Mark.PORTABLE | Mark.ALWAYS_MATHS] = 0
    """Chooses the held-out prompts. It is not `run.seed`, so that all seeds are evaluated on the same ones."""
    reward_timeout: Annotated[float, Field(gt=0, le=86_400), Mark.REWARD_LIMIT] = 60.0
    """Seconds that one call of the reward may take."""
    failed_reward: Annotated[float | None, Mark.NO_CELL | Mark.PORTABLE] = None
    """What a sample gets if the reward raises, times out or gives no finite number; null is the lowest reward of
    its step or evaluation, and at most 0."""
    max_failure_rate: Annotated[float, Field(ge=0, le=1), Mark.REWARD_LIMIT] = 0.5
    """The share of a step's or an evaluation's reward calls that may fail. Beyond it, after retries, the run fails."""
    reward_workers: Annotated[Count, Mark.REWARD_LIMIT] = 8
    """Most processes that run a plain reward function at once, for each process of the trainer that calls it."""
    shuffle: bool = True
    """Shuffle the prompts in each epoch."""
    variables: Variables = {}
    """Environment variables that define the env, and so are part of the run's id."""

    @property
    def is_portable(self) -> bool:
        """Whether rlrun reads the data and runs the reward, rather than the framework."""
        return self.reward is not None
