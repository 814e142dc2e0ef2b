"""The parts that every backend's key mapping is built from."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from typing import NamedTuple

from rlrun.backends.base import Argument
from rlrun.backends.owners import Owners
from rlrun.config.schema import Run
from rlrun.config.types import NativeScalar, NativeValue
from rlrun.findings import Finding
from rlrun.probe.needs import Need, Pretrained, SitePath, placeholder

UPDATE_KEYS = ("algorithm.minibatches", "algorithm.passes")
LENGTH_KEYS = ("rollout.max_prompt_tokens", "rollout.max_response_tokens", "rollout.max_total_tokens")

shared_argument = lru_cache(maxsize=4096)(Argument)
"""The points of a sweep have most of their arguments in common. Copies would be half of its memory."""


class Setting(NamedTuple):
    """One native key, and the Run keys that it came from, the chief one first."""

    name: str
    value: NativeValue | None
    """None leaves it out of the command, yet it still belongs to its keys."""
    keys: tuple[str, ...]


def renamed(run: Run, table: Mapping[str, str]) -> Iterator[Setting]:
    """The settings of a table of native key to Run key."""
    return (Setting(name, run.value(key), (key,)) for name, key in table.items())


def native_settings(run: Run) -> Iterator[Setting]:
    section = f"native.{run.backend.name}."
    return (Setting(name, value, (section + name,)) for name, value in run.native_args.items())


def required(run: Run, key: str) -> str:
    """A path, or what stands for it while it is missing."""
    return run.value(key) or placeholder(key)


def micro_batch_size(run: Run) -> int:
    return run.optim.micro_batch_size or 1


def within_context(run: Run, tokens: int) -> int | None:
    """For vLLM's `max_model_len`. Left unset it is the model's whole context, which the cache must then hold."""
    context = run.model.architecture and run.model.architecture.context_tokens
    return None if context and tokens > context else tokens


def eval_interval(run: Run) -> int | None:
    """For a framework that evaluates before training only if it has an interval."""
    return run.run.eval_every or (1 if run.evaluates_only else None)


def several_files(run: Run, name: str, key: str) -> list[NativeScalar]:
    """A Run names one data file. Where it names none, the native key may list several in the framework's layout."""
    files = run.native_args.get(name)
    is_free = not (run.env.is_portable or run.value(key))
    return files if is_free and isinstance(files, list) else []


def listed_data(run: Run, names: Mapping[str, str]) -> dict[str, str]:
    """Each of those files under a key of its own. `names` has the native key for each of the Run's."""
    lists = {name: several_files(run, name, key) for key, name in names.items()}
    prefix = f"native.{run.backend.name}"
    return {f"{prefix}.{name}[{at}]": str(file) for name, files in lists.items() for at, file in enumerate(files)}


def as_flags(settings: Iterable[Setting]) -> list[Argument]:
    """For argparse: true is a bare flag, false is none, and a list is several words."""
    return [
        shared_argument(_flag(name, value), keys) if isinstance(value, list) else _scalar_flag(name, value, keys)
        for name, value, keys in settings
        if value is not None and value is not False
    ]


@lru_cache(maxsize=4096, typed=True)  # 1, 1.0 and True are equal, and are spelt apart.
def _scalar_flag(name: str, value: NativeValue, keys: tuple[str, ...]) -> Argument:
    return Argument(_flag(name, value), keys)


def _flag(name: str, value: NativeValue) -> tuple[str, ...]:
    if value is True:
        return (f"--{name}",)
    if isinstance(value, list) and len(value) != 1:
        return f"--{name}", *map(str, value)
    word = str(value[0] if isinstance(value, list) else value)
    # argparse would take a value that starts with a dash for another flag.
    return (f"--{name}={word}",) if word.startswith("-") else (f"--{name}", word)


def taken_native_keys(run: Run, settings: Iterable[Setting], rivals: Mapping[str, str]) -> Iterator[Finding]:
    """Native keys that the Run decides. `rivals` are never emitted, but would restate or undo a Run key."""
    given = list(settings)
    owners = Owners(run, lambda one: given if one is run else (), rivals)
    for name in run.native_args:
        if finding := owners.taken(name) or owners.taken(name, name.replace("_", "-")):
            yield finding


def next_fitting_prompts(run: Run, samples_unit: int, prompts_unit: int = 1) -> int:
    """The least `prompts_per_step` from the run's up, whose mini-batches hold whole units of both."""
    algorithm = run.algorithm
    samples = samples_unit * algorithm.minibatches
    step = math.lcm(samples // math.gcd(samples, algorithm.group_size), prompts_unit)
    return -(-algorithm.prompts_per_step // step) * step


def interpreter_need(run: Run, what: str) -> Need:
    site_key = f"backends.{run.backend.name}.python"
    return SitePath("backend.python", run.backend.python, what, site_key, is_program=True)


def weights_need(run: Run) -> Need:
    model = run.model
    if model.path is None:
        return SitePath("model.path", None, "the Hugging Face weights", f"models.{model.name}.path")
    return Pretrained("model.path", model.path, weights=True, tokenizer=model.tokenizer is None)


def data_need(run: Run, key: str, layout: str) -> Need:
    """`layout` describes the rows, as in "rows in verl's layout"."""
    site_key = f"backends.{run.backend.name}.data.{run.env.name}.{key.removeprefix('env.')}"
    return SitePath(key, run.value(key), layout, site_key)
