"""The `env` keys."""

from __future__ import annotations

import io
from typing import Annotated, Any, NamedTuple, TypeVar

from pydantic import AfterValidator, Discriminator, Field, Tag
from pydantic_core import PydanticCustomError

from rlrun.config.types import Count, CountOrZero, Mark, NonNegative, Positive, Section, Text, Texts, Variables

GYM_SOURCE, GYM_REWARD = "reasoning-gym:", "reasoning_gym"
INHERITED = (
    *("reward", "interaction", "tools", "include", "prompt_column", "answer_column", "reward_columns"),
    *("prompt_template", "system_prompt", "encoding"),
)


def is_gym(data: object) -> bool:
    """Tell whether a source, or each of a list, is a task of reasoning-gym, which has its own reward."""
    return bool(data) and all(str(one).startswith(GYM_SOURCE) for one in (data if isinstance(data, list) else [data]))


def is_url(interaction: str) -> bool:
    return interaction.startswith(("http://", "https://", "ws://", "wss://"))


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


class AgentKeys(NamedTuple):
    """What answers the model's turns: an interaction, or else tools."""

    interaction: str | None
    url: str
    """The interaction, if that is one."""
    tools: tuple[str, ...]
    include: tuple[str, ...]

    @property
    def key(self) -> str:
        return "env.interaction" if self.interaction else "env.tools"


class NamedSet(Section):
    """One entry of `env.train_data` or `env.eval_data`. Where it has null, the key of that name in `env` counts."""

    data: Annotated[_One | _List, Discriminator(_shape)]
    reward: Text | None = None
    interaction: Text | None = None
    tools: Texts | None = None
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

    @property
    def agent(self) -> AgentKeys | None:
        url = self.interaction if self.interaction and is_url(self.interaction) else ""
        keys = AgentKeys(self.interaction, url, tuple(self.tools or ()), tuple(self.include or ()))
        return keys if self.interaction or self.tools else None

    @property
    def grader(self) -> tuple[str, tuple[str, ...]] | None:
        """Its reward, and what that includes."""
        is_for_the_agent = self.agent and (self.reward or "").isidentifier()
        return (self.reward, () if is_for_the_agent else tuple(self.include or ())) if self.reward else None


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
    interaction: Annotated[Text | None, Mark.BY_CONTENT] = None
    """`FILE.py:CLASS` with `reset` and `step`, an OpenEnv server's URL, or a built-in. It gives its own rewards."""
    tools: Annotated[Texts, Mark.BY_CONTENT] = []
    """What the model may call: typed functions or a class of them, each as `FILE.py:NAME`, or a built-in's name."""
    include: Annotated[Texts, Mark.BY_CONTENT | Mark.PORTABLE] = []
    """Files and folders that the reward, the interaction or the tools import or read, to be copied beside them."""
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
    episode_timeout: Annotated[float, Field(gt=0, le=86_400), Mark.REWARD_LIMIT] = 300.0
    """Seconds that an interaction or the tools may take in one episode, in all. The model's time does not count."""
    max_episodes: Annotated[Count, Mark.REWARD_LIMIT] = 1024
    """Most episodes under way at once. Each has a process."""
    shuffle: bool = True
    """Shuffle the prompts in each epoch."""
    variables: Variables = {}
    """Environment variables that define the env, and so are part of the run's id."""

    @property
    def is_portable(self) -> bool:
        """Whether rlrun reads the data and runs the reward, rather than the framework."""
        return bool(self.reward or self.agents or (isinstance(self.train_data, dict) and self.rewards))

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
        return list(dict.fromkeys(one.grader for one in self.sets if one.grader))

    @property
    def agents(self) -> list[AgentKeys]:
        """Each distinct interaction, and each distinct set of tools."""
        if not (self.interaction or self.tools or self._named_sets_have_agents()):  # A sweep asks often.
            return []
        return list(dict.fromkeys(one.agent for one in self.sets if one.agent))

    @property
    def sets(self) -> list[NamedSet]:
        """All sets. Without data there is one, that has only the code."""
        sets: list[NamedSet] = [*self.training_sets.values(), *self.held_out_sets.values()]
        return sets or [*self._filled("none", TrainingSet, {}).values()]

    def _named_sets_have_agents(self) -> bool:
        for data in (self.train_data, self.eval_data):
            if isinstance(data, dict) and any(one.interaction or one.tools for one in data.values()):
                return True
        return False

    def _filled(self, given: Any, kind: type[S], namesakes: dict[str, TrainingSet]) -> dict[str, S]:
        named = given if isinstance(given, dict) else {"": kind.model_construct(data=given)} if given else {}
        filled = {}
        for name, one in sorted(named.items()):
            parent = namesakes.get(name, self)
            values = {key: getattr(parent, key) for key in INHERITED if getattr(one, key) is None}
            # An interaction takes the place of both a reward and tools, so a set's own choice sets the other aside.
            for key in ("reward", "tools") if one.interaction else ("interaction",) if one.reward or one.tools else ():
                values.pop(key, None)
            own = one.model_copy(update=values)
            if name or kind is HeldOutSet:  # `env.reward` was chosen for the training data that has no name.
                has_no_choice = not (one.reward or one.interaction)
                if has_no_choice and is_gym(one.data) and not is_gym(getattr(parent, "data", None)):
                    own = own.model_copy(update={"reward": GYM_REWARD, "interaction": None})
                if one.include is None and not own.agent and (own.reward or "").isidentifier():
                    own = own.model_copy(update={"include": []})  # A built-in has no use for the others' files.
            filled[name] = own
        return filled
