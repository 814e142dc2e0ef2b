"""The flags, groups, options, keys and runs that can be completed, cached on disk because they are slow to import."""

from __future__ import annotations

import argparse
import contextlib
import hashlib
import importlib
import json
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args, get_origin

import rlrun
from rlrun.runtime.files import write_atomically
from rlrun.store.layout import RECORD_FILE, is_set_aside
from rlrun.store.sweeps import sweeps_of


class Parameter(NamedTuple):
    """A flag or a positional argument, in a form that can be cached as JSON."""

    name: str
    flags: list[str]
    """Empty for a positional argument."""
    takes_value: bool
    metavar: str
    choices: list[str]


class Vocabulary(NamedTuple):
    """The names and values that an override can use."""

    groups: list[str]
    values: dict[str, list[str]]
    """For each group and key, the values that can be listed."""
    text_keys: list[str]
    """The keys that may hold a path."""
    open_sections: list[str]


def parameters_of(command: str) -> list[Parameter]:
    return [Parameter(*saved) for saved in _cached(f"command-{command}", [], lambda: (_parameters(command), []))]


def vocabulary(config_dirs: Sequence[str]) -> Vocabulary:
    return Vocabulary(*_cached("vocabulary", list(config_dirs), lambda: _read(config_dirs)))


def run_references(root: str | None, config_dirs: Sequence[str]) -> Iterator[str]:
    """Yield the id and the name of each run and each sweep."""
    if not root:
        # The root may be built from any variable. Only their hash is saved.
        variables = hashlib.sha256(repr(sorted(os.environ.items())).encode()).hexdigest()
        root = str(_cached("root", [os.getcwd(), variables, *config_dirs], lambda: _default_root(config_dirs)))
    for record in Path(os.path.expanduser(root)).glob(f"*/{RECORD_FILE}"):
        yield record.parent.name
        if not is_set_aside(record.parent):  # A run that --fresh set aside has only its folder's name.
            with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
                yield str(json.loads(record.read_bytes())["name"])
            yield from (word for sweep in sweeps_of(record.parent) for word in (sweep.name, sweep.id))


def _parameters(command: str) -> list[Parameter]:
    parser = importlib.import_module(f"rlrun.cli.commands.{command}").parser()
    return [
        Parameter(
            action.dest,
            list(action.option_strings),
            action.nargs != 0,
            str(action.metavar or ""),
            [str(choice) for choice in action.choices or ()],
        )
        for action in parser._actions
        if action.help != argparse.SUPPRESS
    ]


def _default_root(config_dirs: Sequence[str]) -> tuple[str, list[Path]]:
    from rlrun.config.site import site_path
    from rlrun.plan.planner import run_root

    roots = _config_roots(config_dirs)
    files = [file for root in roots for pattern in ("*", "*/*") for file in root.glob(pattern)]
    return str(run_root(None, config_dirs)), [site_path(), *roots, *files]


def _config_roots(config_dirs: Sequence[str]) -> list[Path]:
    from rlrun import backends
    from rlrun.config.catalog import presets_root

    roots = [base / name for base in (Path(), presets_root()) for name in ("conf", "launchers", "sweeps")]
    return [*roots, *(Path(os.path.expanduser(name)) for name in config_dirs), *backends.preset_folders()]


def _read(config_dirs: Sequence[str]) -> tuple[Vocabulary, list[Path]]:
    from rlrun import backends, envs
    from rlrun.config import keys
    from rlrun.config.catalog import GROUPS, OVERLAYS
    from rlrun.config.sweep import expand
    from rlrun.plan.planner import open_catalog

    catalog = open_catalog(config_dirs)
    roots = _config_roots(config_dirs)
    folders = [folder for root in roots for folder in root.glob("*/")]
    names = dict.fromkeys([*GROUPS, *(folder.name for folder in folders)])
    groups = [name for name in names if catalog.is_group(name) and name not in OVERLAYS and catalog.options(name)]

    values = {key: list(_listed_values(field.annotation)) for key, field in keys.FIELDS.items()}
    values |= {key: [] for key in expand.SETTINGS}
    for key, built_in in (("train_data", envs.DATA_SETS), ("eval_data", envs.DATA_SETS), ("reward", envs.REWARDS)):
        values[f"env.{key}"] += built_in
    values |= {group: catalog.options(group) for group in groups}
    sections = [section for section in keys.OPEN_SECTIONS if section not in ("native", "from_env")]
    sections += [f"native.{name}" for name in backends.names()]
    return Vocabulary(groups, values, list(filter(keys.takes_text, keys.FIELDS)), sections), [*roots, *folders]


def _listed_values(annotation: Any) -> Iterator[str]:
    if annotation is bool:
        yield from ("true", "false")
    elif annotation is type(None):
        yield "null"
    elif get_origin(annotation) is Literal:
        yield from map(str, get_args(annotation))
    else:
        for member in get_args(annotation):
            yield from _listed_values(member)


def _cached(name: str, question: list[str], compute: Callable[[], tuple[Any, Iterable[Path]]]) -> Any:
    """Return what `compute` gave, until one of the paths that it returned with its JSON data changes."""
    file = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "rlrun", "completion", f"{name}.json").expanduser()
    question = [sys.executable, rlrun.__file__, *question]
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        saved = json.loads(file.read_bytes())
        if saved["question"] == question and all(_stamp(path) == stamp for path, stamp in saved["stamps"]):
            return saved["answer"]
    answer, inputs = compute()
    # A new package on the path may be a backend.
    paths = [*map(str, inputs), *_own_sources(), *sys.path]
    with contextlib.suppress(OSError):
        file.parent.mkdir(parents=True, exist_ok=True)
        stamps = [(path, _stamp(path)) for path in paths]
        write_atomically(file, json.dumps({"question": question, "stamps": stamps, "answer": answer}))
    return answer


def _own_sources() -> list[str]:
    return [module.__file__ for name, module in sys.modules.items() if name.startswith("rlrun") and module.__file__]


def _stamp(path: str) -> list[str] | int | None:
    try:
        return sorted(os.listdir(path)) if os.path.isdir(path) else os.stat(path).st_mtime_ns
    except OSError:
        return None
