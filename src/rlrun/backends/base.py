"""What every backend provides."""

from __future__ import annotations

import contextlib
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from rlrun.backends.support import VOCABULARY, Support, unsupported
from rlrun.backends.weights import Converter, Export, WeightsKey
from rlrun.config.schema import Run
from rlrun.config.types import NativeValue
from rlrun.envs.contents import Contents
from rlrun.envs.layout import Layout
from rlrun.envs.sets import DataSet
from rlrun.findings import Finding, error
from rlrun.memory.usage import Usage
from rlrun.probe.needs import Need
from rlrun.runtime.checkpoints import CheckpointLayout
from rlrun.runtime.feed import Feed
from rlrun.runtime.launch_spec import Starts
from rlrun.runtime.state import SaveMarker

NO_SUPPORT = dict.fromkeys(VOCABULARY, unsupported())


class Argument(NamedTuple):
    """One argument of a trainer's command."""

    words: tuple[str, ...]
    """A flag with its values, or one `key=value`."""
    keys: tuple[str, ...] = ()
    """The Run keys that it came from."""


class Setting(NamedTuple):
    """One native key, and the Run keys that it came from, the chief one first."""

    name: str
    value: NativeValue | None
    """None leaves it out of the command, yet it still belongs to its keys."""
    keys: tuple[str, ...]


@dataclass(frozen=True)
class Command:
    """How to start a trainer, and where it leaves its checkpoints and metrics."""

    runner: Sequence[str]
    """The interpreter, and all else that precedes the entry point."""
    entrypoint: str
    arguments: Sequence[Argument]
    variables: Mapping[str, str]
    directory: str
    marker: SaveMarker
    how_to_start: str = ""
    """For whoever starts it by hand."""
    starts: Starts = "alone"
    saves_on_sigterm: bool = False
    """Whether the trainer answers SIGTERM by saving at the end of its step, and exiting."""
    metrics: Sequence[Feed] = ()
    """Where the framework reports the numbers that the runtime turns into `metrics.jsonl`."""
    files: Mapping[str, Path | str] = field(default_factory=dict)
    """More files for the run folder, such as adapters, by relative path: a file to copy, or text to write."""
    closing_evaluation: Sequence[str] | None = None
    """For a trainer that saves its last step before it evaluates it: the arguments that make only that evaluation."""
    marks_last_step: bool = True
    """Whether the marker of a finished run holds its last step. If not, only the exit status tells that it is done."""
    logs_samples: bool = False
    """Whether an adapter hands its samples to `rlrun_samples`, which is then copied into the run folder."""

    @property
    def args(self) -> list[str]:
        return [word for argument in self.arguments for word in argument.words]

    @property
    def argv(self) -> list[str]:
        return [*self.runner, self.entrypoint, *self.args]


class TooLong(NamedTuple):
    """The prompts of a portable env that are left out, each as its set's name and its index there."""

    train: frozenset[tuple[str, int]] = frozenset()
    eval: frozenset[tuple[str, int]] = frozenset()
    limit: int = 0
    longest: int = 0
    """In tokens."""

    def of(self, data: DataSet) -> int:
        return sum(name == data.name for name, _ in (self.train if data.split == "train" else self.eval))


@dataclass(frozen=True)
class Facts:
    """What the probe learnt about a run's inputs."""

    steps: int
    """The run's length in rollouts. It is 0 if the run only evaluates, and also if it is given in epochs of a file
    that only the framework reads: `Run.evaluates_only` tells them apart."""
    train_problems: int | None
    digests: Mapping[str, str | None]
    """Of the inputs' contents, by the key that names each."""
    env: Contents | None = None
    """A portable env's data and reward, if both could be read."""
    too_long: TooLong | None = None
    """None if they could not be counted."""
    id_covers_install: bool = False
    """Whether the version and the defaults that were read from the install went into the id."""

    @property
    def eval_problems(self) -> int | None:
        return self.env.data.eval_rows if self.env else None

    @property
    def eval_samples(self) -> int:
        """The responses of one evaluation, or 0 if only the framework knows."""
        return self.env.data.eval_samples if self.env else 0


class Backend(ABC):
    """Turns a Run into one trainer's command.

    Its methods are pure: they touch no file, start no process and import no framework.
    """

    title: str
    support: Mapping[str | None, Mapping[str, Support]]
    """For each `backend.version`, the default one first: how it treats each key of the vocabulary.
    A key without a cell is unsupported."""
    reads_data_files: bool = False
    """Whether an env of the framework's own takes `env.train_data` and `env.eval_data`, as files in its layout."""
    layout: Layout | None = None
    """How it wants a portable env's data written."""
    has_temperature_for_each_set: bool = False
    """Whether it samples a held-out row at the temperature in the row's tag."""
    usual_engine: str | None = None
    """What `rollout.engine=null` means."""
    writes_metrics: bool = False
    """Whether its runs have a `metrics.jsonl`."""
    starts_from: Sequence[WeightsKey] = ("model.path",)
    """The formats of weights that a branch can start from."""
    saves_as: WeightsKey | None = None
    """The key under which its folder of checkpoints, marker and all, can be given to another run as it is."""
    inspector: Path | None = None
    """A file that `rlrun doctor` and `--deep` run in the framework's interpreter: see `runtime/inspection.py`."""
    packages: Sequence[str] = ()
    """The framework's top-level packages. Planning has the inspector `read` the source of the first that it finds."""
    libraries: Sequence[str] = ()
    """Packages that add keys to the framework's. The inspector also gets the folders on PYTHONPATH that hold one."""

    @abstractmethod
    def needs(self, run: Run) -> Iterable[Need]:
        """List what must be on this machine."""

    @abstractmethod
    def check(self, run: Run, facts: Facts) -> Iterable[Finding]:
        """Report what would fail here, and what means something else, which is a `findings.difference`."""

    @abstractmethod
    def translate(self, run: Run, facts: Facts, run_dir: Path) -> Command:
        """Build the command. A refused plan is shown too, so this also serves a run that `check` refuses."""

    def layout_for(self, run: Run) -> Layout | None:
        """Choose the data's layout, for a framework whose versions read different formats."""
        return self.layout

    def input_files(self, run: Run) -> Mapping[str, str]:
        """Return the files that native keys name and whose contents decide the result, by key."""
        return {}

    def packages_of(self, version: str | None) -> Sequence[str]:
        """Return those of `packages` that a version is, for an interpreter that has several."""
        return self.packages

    def config_choice(self, run: Run) -> tuple[str | None, ...]:
        """Return the native keys that decide which keys an install has: see `Syntax.config_choice`."""
        return None, None

    def install_digest(self, run: Run) -> str | None:
        """Hash what in `run.installed` decides the result, unless that is just the release that the run names."""
        return None

    def deciding_native(self, run: Run) -> Mapping[str, NativeValue]:
        """Return the native keys that belong in the run's id: all but those for logging."""
        return run.native_args

    def prompt_limit(self, run: Run) -> int | None:
        """Return the most tokens of a prompt that is not left out."""
        total = run.rollout.max_total_tokens
        return min(filter(None, [run.rollout.max_prompt_tokens, total and total - 1]), default=None)

    def template_kwargs(self, run: Run) -> Mapping[str, Any]:
        """Return what the Run and its native keys hand to the chat template, such as `enable_thinking`."""
        found: dict[str, Any] = run.rollout.template_kwargs
        for name, value in run.native_args.items():
            _, is_one, variable = name.replace("-", "_").partition("chat_template_kwargs")
            if is_one and variable:
                found[variable.removeprefix(".")] = value
            elif is_one:
                with contextlib.suppress(ValueError, TypeError):  # A flag takes them all as JSON.
                    found |= json.loads(str(value))
        return found

    def leaves_template_to_native_keys(self, run: Run) -> bool:
        """Tell whether native keys decide the chat template's variables, or rule them out."""
        return any(re.search("chat[_-]template[_.-]", name) for name in run.native_args)

    def native_algorithm(self, run: Run, key: str) -> Mapping[str, NativeValue]:
        """Return the native keys that decide `algorithm.baseline` or `algorithm.policy_loss`, if that is `native`."""
        return {}

    def leaves_maths_alone(self, native_key: str) -> bool:
        """Tell whether a native key is known to affect only memory, speed or logging, so that a move may drop it."""
        return False

    def averages_by_micro_batch(self, run: Run) -> bool:
        """Tell whether the size of a forward pass changes the loss."""
        return self.support_of(run)["algorithm.loss_aggregation"].level == "differs"

    def ratio_moves_at_once(self, run: Run) -> bool:
        """Tell whether the ratio can differ from 1 in a rollout's first update, so that one update can clamp."""
        return False

    def memory(self, run: Run, facts: Facts) -> Usage | None:
        """Describe what the trainer does with memory. Without this a plan has no estimate."""
        return None

    def checkpoint_layout(self, run: Run) -> CheckpointLayout | None:
        """Describe a whole checkpoint. Without this, a run is never exported, branched from or pruned."""
        return None

    def converter(self, run: Run, export: Export) -> Converter | Finding:
        """Return the command that writes a checkpoint as a Hugging Face model, or why there is none."""
        return error("cannot-export", f"rlrun knows no converter for the checkpoints of {self.title}.")

    def importer(self, run: Run, target: Path) -> Converter | None:
        """Return the command that converts `model.path`, if the trainer cannot read it.

        It writes checkpoints and their marker to the new folder `target`. The trainer finds them at
        `inheritance.IMPORTED` in the run folder.
        """
        return None

    def why_not_extend(self, run: Run) -> str | None:
        """Say, as a clause, why a longer run cannot resume a shorter one. The length is then part of the id."""
        return None

    def why_not_evaluate(self, run: Run) -> str | None:
        """Say, as a clause, why it cannot do `run.steps=0`. If it can, it reports step 0, saves nothing and exits."""
        return "it cannot evaluate without training"

    def why_not_episodes(self, run: Run) -> str | None:
        """Say, as a clause, why it cannot play `env.interaction` or `env.tools`: see `runtime/player.py`."""
        return "it has no hook for them"

    def support_for(self, version: str | None) -> Mapping[str, Support]:
        """Return a version's support table, with a cell for every key of the vocabulary."""
        table = self.support.get(version) or next(iter(self.support.values()))
        return {**NO_SUPPORT, **table}

    def support_of(self, run: Run) -> Mapping[str, Support]:
        """Return the support table of a run's install, or else of its version."""
        return self.support_for(run.backend.version)
