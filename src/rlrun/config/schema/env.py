"""The `env` keys."""

from __future__ import annotations

import io
from collections.abc import Sequence
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, Discriminator, Field, Tag
from pydantic_core import PydanticCustomError

from rlrun.config.types import Count, CountOrZero, Mark, NonNegative, Positive, Section, Text, Texts, Variables

GYM_SOURCE, GYM_REWARD = "reasoning-gym:", "reasoning_gym"
INHERITED = (
    *("reward", "include", "prompt_column", "answer_column", "reward_columns"),
    *("prompt_template", "system_prompt", "encoding"),
)


def is_gym(data: object) -> bool:
    """Tell whether a source, or each of a list, is a task of reasoning-gym, which has its own reward."""
    return bool(data) and all(str(one).startswith(GYM_SOURCE) for one in (data if isinstance(data, list) else [data]))


def _known_encoding(name: str) -> str:
    try:
        io.TextIOWrapper(io.BytesIO(), name)
    except (LookupError, ValueError):
        raise PydanticCustomError("encoding", "an encoding, such as utf-8, utf-16, cp1252 or gbk") from None
    return name


def _shape(value: object) -> str:
    """Choose one member of a union, so that an error speaks of that one alone."""
    return "<named>" if isinstance(value, dict) else "<list>" if isinstance(value, list) else "<one>"


_Encoding = Annotated[Text, AfterValidator(_known_encoding)]
_One = Annotated[Text, Tag("<one>")]
_List = Annotated[list[Text], Field(min_length=1), Tag("<list>")]


class NamedSet(Section):
    """One entry of `env.train_data` or `env.eval_data`. Where it has null, the key of that name in `env` counts."""

    data: Annotated[_One | _List, Discriminator(_shape)]
    reward: Text | None = None
    include: Texts | None = None
    prompt_column: Text | None = None
    answer_column: Text | None = None
    reward_columns: Texts | None = None
    prompt_template: Text | None = None
    system_prompt: Text | None = None
    encoding: _Encoding | None = None

    @property
    def sources(self) -> list[str]:
        return [self.data] if isinstance(self.data, str) else self.data


class TrainingSet(NamedSet):
    """A part of a mix."""

    weight: Positive = 1.0


class HeldOutSet(NamedSet):
    """A set that is scored by itself."""

    samples: Count | None = None
    temperature: NonNegative | None = None


S = TypeVar("S", bound=NamedSet)
_TrainingSets = Annotated[dict[str, TrainingSet], Field(min_length=1), Tag("<named>")]
_HeldOutSets = Annotated[dict[str, HeldOutSet], Field(min_length=1), Tag("<named>")]
_DATA = Mark.BY_CONTENT | Mark.PATH_OR_NAME | Mark.MAPPING


class Env(Section):
    """The task: its data and its reward."""

    name: Annotated[Text, Mark.BOOKKEEPING]
    """A label; it changes nothing."""
    train_data: Annotated[Annotated[_One | _List | _TrainingSets, Discriminator(_shape)] | None, _DATA] = None
    """A file, glob, folder, hub name, `reasoning-gym:TASK` or built-in; a list of those; or a mix of them by name."""
    eval_data: Annotated[Annotated[_One | _List | _HeldOutSets, Discriminator(_shape)] | None, _DATA] = None
    """The same, and each name is scored by itself; null holds a part of the training data out."""
    reward: Annotated[Text | None, Mark.NO_CELL] = None
    """`FILE.py:FUNCTION` or a built-in's name; null where the env, and so the data's layout, is a framework's own."""
    include: Annotated[Texts, Mark.BY_CONTENT | Mark.PORTABLE] = []
    """Files and folders that the reward imports or reads, to be copied beside it."""
    prompt_column: Annotated[Text | None, Mark.BY_CONTENT | Mark.PORTABLE] = None
    """The column of prompts; null finds `prompt` or a synonym."""
    answer_column: Annotated[Text | None, Mark.BY_CONTENT | Mark.PORTABLE] = None
    """The column of answers, with dots for a nested one; null finds `answer` or a synonym."""
    reward_columns: Annotated[Texts, Mark.BY_CONTENT | Mark.PORTABLE] = []
    """Columns that only the reward sees, though their names, such as `context`, suggest a part of the prompt."""
    encoding: Annotated[_Encoding, Mark.BY_CONTENT | Mark.PORTABLE] = "utf-8"
    """That of the data's text files."""
    prompt_template: Annotated[Text | None, Mark.BY_CONTENT | Mark.PORTABLE | Mark.ALWAYS_MATHS] = None
    """Text around each prompt that is not already a chat; `{prompt}` marks its place, and `{NAME}` any column's."""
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
        return bool(self.reward or (isinstance(self.train_data, dict) and self.rewards))

    @property
    def is_mix(self) -> bool:
        return isinstance(self.train_data, dict) and len(self.train_data) > 1

    @property
    def training_sets(self) -> dict[str, TrainingSet]:
        """The sets by name, with nothing left to inherit. Data without names is one set, named ""."""
        return self._filled(self.train_data, TrainingSet, {})

    @property
    def held_out_sets(self) -> dict[str, HeldOutSet]:
        """The same. A set inherits first from the training set of its name."""
        return self._filled(self.eval_data, HeldOutSet, self.training_sets)

    @property
    def rewards(self) -> list[tuple[str, tuple[str, ...]]]:
        """Each distinct reward that grades a set, with what it includes."""
        sets: Sequence[NamedSet | Env] = [*self.training_sets.values(), *self.held_out_sets.values()] or [self]
        return list(dict.fromkeys((one.reward, tuple(one.include or ())) for one in sets if one.reward))

    def _filled(self, given: Any, kind: type[S], namesakes: dict[str, TrainingSet]) -> dict[str, S]:
        named = given if isinstance(given, dict) else {"": kind.model_construct(data=given)} if given else {}
        filled = {}
        for name, one in sorted(named.items()):
            parent = namesakes.get(name, self)
            values = {key: getattr(parent, key) for key in INHERITED if getattr(one, key) is None}
            if name or kind is HeldOutSet:  # `env.reward` was chosen for the training data that has no name.
                if one.reward is None and is_gym(one.data) and not is_gym(getattr(parent, "data", None)):
                    values["reward"] = GYM_REWARD
                if one.include is None and (one.reward or values["reward"] or "").isidentifier():
                    values["include"] = []  # A built-in reward has no use for the files of the others.
            filled[name] = one.model_copy(update=values)
        return filled
