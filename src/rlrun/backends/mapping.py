"""The parts that every backend's key mapping is built from."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping

from rlrun.backends.base import Argument
from rlrun.backends.base import Setting as Setting
from rlrun.backends.native.fixes import ManagedKeys
from rlrun.backends.native.syntax import Flags
from rlrun.backends.native.table import KeyTable
from rlrun.backends.native.version import NativeKeys
from rlrun.config.schema import Run
from rlrun.config.types import NativeScalar
from rlrun.findings import Finding
from rlrun.probe.needs import Need, Pretrained, SitePath, placeholder

UPDATE_KEYS = ("algorithm.minibatches", "algorithm.passes")
EVALUATION_KEYS = ("rollout.eval_temperature", "rollout.eval_top_p", "rollout.eval_samples")
LENGTH_KEYS = ("rollout.max_prompt_tokens", "rollout.max_response_tokens", "rollout.max_total_tokens")


def renamed(run: Run, table: Mapping[str, str]) -> Iterator[Setting]:
    """Copy the Run's values, by a table of native key to Run key."""
    return (Setting(name, run.value(key), (key,)) for name, key in table.items())


def if_set(run: Run, table: Mapping[str, str]) -> Iterator[Setting]:
    """The same for keys that have a value. While one has none, its native key is the user's to set."""
    return (setting for setting in renamed(run, table) if setting.value)


def template_settings(run: Run, section: str) -> Iterator[Setting]:
    """Write the chat template's variables as the keys of a section."""
    for name, value in run.rollout.template_kwargs.items():
        yield Setting(f"{section}.{name}", value, (template_key(run, name),))


def template_key(run: Run, name: str) -> str:
    return "rollout.chat_template_kwargs" if name in run.rollout.chat_template_kwargs else "rollout.thinking"


def native_settings(run: Run) -> Iterator[Setting]:
    section = f"native.{run.backend.name}."
    return (Setting(name, value, (section + name,)) for name, value in run.native_args.items())


def required(run: Run, key: str) -> str:
    """Return a path, or a placeholder while it is missing."""
    return run.value(key) or placeholder(key)


def micro_batch_size(run: Run) -> int:
    return run.optim.micro_batch_size or 1


def within_context(run: Run, tokens: int) -> int | None:
    """Choose vLLM's `max_model_len`. Left unset it is the model's whole context, which the cache must then hold."""
    context = run.model.architecture and run.model.architecture.context_tokens
    return None if context and tokens > context else tokens


def rate_changes(run: Run) -> bool:
    return bool(run.optim.warmup_steps) or run.optim.schedule != "constant"


def eval_interval(run: Run) -> int | None:
    """Choose the interval, for a framework that evaluates before training only if it has one."""
    return run.run.eval_every or (1 if run.evaluates_only else None)


def several_files(native: NativeKeys, name: str, key: str) -> list[NativeScalar]:
    """Return the data files that the native key `name` lists. It may do so only where the Run's `key` names none."""
    run, files = native.run, native.get(name)
    is_free = not (run.env.is_portable or run.value(key))
    return files if is_free and isinstance(files, list) else []


def listed_data(native: NativeKeys, names: Mapping[str, str]) -> dict[str, str]:
    """Return each data file that a native key lists, under a key of its own. `names` maps Run keys to native ones."""
    lists = {native.key(name): several_files(native, name, key) for key, name in names.items()}
    return {f"{key}[{at}]": str(file) for key, files in lists.items() for at, file in enumerate(files)}


def as_flags(settings: Iterable[Setting]) -> list[Argument]:
    """Write settings for argparse: true is a bare flag, false is none, and a list is several words."""
    return Flags().write(settings, KeyTable("", {}))


def taken_native_keys(run: Run, settings: Iterable[Setting], rivals: Mapping[str, str]) -> Iterator[Finding]:
    """Refuse native keys that the Run decides. `rivals` are never written, but would restate or undo a Run key."""
    written = list(settings)
    managed = ManagedKeys(run, lambda one: written if one is run else (), rivals)
    return filter(None, map(managed.check, run.native_args))


def only_if(is_read: object, *settings: Setting) -> Iterable[Setting]:
    """Leave settings out of the command unless the framework reads them. They still belong to their Run keys."""
    return settings if is_read else [setting._replace(value=None) for setting in settings]


def interpreter_need(run: Run, what: str) -> Need:
    site_key = f"backends.{run.backend.name}.python"
    return SitePath("backend.python", run.backend.python, what, site_key, is_program=True)


def weights_need(run: Run) -> Need:
    model = run.model
    if model.path is None:
        return SitePath("model.path", None, "the Hugging Face weights", f"models.{model.name}.path")
    return Pretrained("model.path", model.path, weights=True, tokenizer=model.tokenizer is None)


def data_need(run: Run, key: str, layout: str) -> Need:
    """Require a data file. `layout` describes the rows, as in "rows in verl's layout"."""
    site_key = f"backends.{run.backend.name}.data.{run.env.name}.{key.removeprefix('env.')}"
    return SitePath(key, run.value(key), layout, site_key)
