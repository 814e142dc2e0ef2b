"""What every backend provides."""

from __future__ import annotations

import contextlib
import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from rlrun.backends.support import Support
from rlrun.backends.weights import Converter, Export, WeightsKey
from rlrun.config.schema import Run
from rlrun.config.types import NativeValue
from rlrun.envs.contents import Contents
from rlrun.envs.layout import Layout
from rlrun.findings import Finding, error
from rlrun.memory.usage import Usage
from rlrun.probe.installs import Installed
from rlrun.probe.needs import Need
from rlrun.runtime.checkpoints import CheckpointLayout
from rlrun.runtime.feed import Feed
from rlrun.runtime.launch_spec import Starts
from rlrun.runtime.state import SaveMarker


class Argument(NamedTuple):
    words: tuple[str, ...]
    """A flag with its values, or one `key=value`."""
    keys: tuple[str, ...] = ()
    """The Run keys that it came from."""


@dataclass(frozen=True)
class Command:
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

    @property
    def args(self) -> list[str]:
        return [word for argument in self.arguments for word in argument.words]

    @property
    def argv(self) -> list[str]:
        return [*self.runner, self.entrypoint, *self.args]


class TooLong(NamedTuple):
    """How many of a portable env's prompts are left out."""

    train: int
    eval: int
    limit: int
    longest: int
    """In tokens, if any is left out."""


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
    installed: Installed | None = None
    """The framework's own keys, if `rlrun doctor` has read them from this very install."""
    too_long: TooLong | None = None
    """None if they could not be counted."""

    @property
    def eval_problems(self) -> int | None:
        return self.env.data.eval_rows if self.env else None


class Backend(ABC):
    """Its methods are pure: they touch no file, start no process and import no framework."""

    title: str
    support: Mapping[str | None, Mapping[str, Support]]
    """For each `backend.version`, the default one first: how it treats each key of the vocabulary."""
    reads_data_files: bool = False
    """Whether an env of the framework's own takes `env.train_data` and `env.eval_data`, as files in its layout."""
    layout: Layout | None = None
    """How it wants a portable env's data written."""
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

    @abstractmethod
    def needs(self, run: Run) -> Iterable[Need]:
        """What must be on this machine."""

    @abstractmethod
    def check(self, run: Run, facts: Facts) -> Iterable[Finding]:
        """What would fail here, and what means something else: a note whose code ends in `-differs`."""

    @abstractmethod
    def translate(self, run: Run, facts: Facts, run_dir: Path) -> Command:
        """The command. A refused plan is shown too, so this also serves a run that `check` refuses."""

    def layout_for(self, run: Run) -> Layout | None:
        """For a framework whose versions read different formats."""
        return self.layout

    def input_files(self, run: Run) -> Mapping[str, str]:
        """Files that native keys name and whose contents decide the result, by key."""
        return {}

    def deciding_native(self, run: Run) -> Mapping[str, NativeValue]:
        """The native keys that belong in the run's id: all but those for logging."""
        return run.native_args

    def prompt_limit(self, run: Run) -> int | None:
        """The most tokens of a prompt that is not left out."""
        total = run.rollout.max_total_tokens
        return min(filter(None, [run.rollout.max_prompt_tokens, total and total - 1]), default=None)

    def template_kwargs(self, run: Run) -> Mapping[str, Any]:
        """What native keys hand to the chat template, such as `enable_thinking`."""
        found: dict[str, Any] = {}
        for name, value in run.native_args.items():
            _, is_one, variable = name.replace("-", "_").partition("chat_template_kwargs")
            if is_one and variable:
                found[variable.removeprefix(".")] = value
            elif is_one:
                with contextlib.suppress(ValueError, TypeError):  # A flag takes them all as JSON.
                    found |= json.loads(str(value))
        return found

    def leaves_maths_alone(self, native_key: str) -> bool:
        """Whether a native key is known to affect only memory, speed or logging, so that a move may drop it."""
        return False

    def averages_by_micro_batch(self, run: Run) -> bool:
        """Whether the size of a forward pass changes the loss."""
        return self.support_for(run.backend.version)["algorithm.loss_aggregation"].level == "differs"

    def ratio_moves_at_once(self, run: Run) -> bool:
        """Whether the ratio is to an older policy than a rollout's first update has, so that one update can clamp."""
        return False

    def memory(self, run: Run, facts: Facts) -> Usage | None:
        """What it does with memory. Without this a plan has no estimate."""
        return None

    def checkpoint_layout(self, run: Run) -> CheckpointLayout | None:
        """Without one, a run cannot be exported or branched from, and its checkpoints are never removed."""
        return None

    def converter(self, run: Run, export: Export) -> Converter | Finding:
        """The command that writes a checkpoint as a Hugging Face model, or an error that says why there is none."""
        return error("cannot-export", f"rlrun knows no converter for the checkpoints of {self.title}.")

    def importer(self, run: Run, target: Path) -> Converter | None:
        """For a trainer that cannot read this run's `model.path`: the command that writes it to the new folder
        `target` as checkpoints, marker and all. The trainer finds them at `inheritance.IMPORTED` in the run folder."""
        return None

    def why_not_extend(self, run: Run) -> str | None:
        """Why a longer run cannot go on from a shorter one, as a clause. The length is then part of the id."""
        return None

    def why_not_evaluate(self, run: Run) -> str | None:
        """Why it cannot do `run.steps=0`, as a clause. If it can, it reports step 0, saves nothing and exits."""
        return "it cannot evaluate without training"

    def support_for(self, version: str | None) -> Mapping[str, Support]:
        return self.support.get(version) or next(iter(self.support.values()))
