"""The groups, options, keys and runs that can be completed."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args, get_origin

from rlrun.cli.completion.cache import cached
from rlrun.store.layout import RECORD_FILE, is_set_aside
from rlrun.store.sweeps import sweeps_of


class Vocabulary(NamedTuple):
    """The names and values that an override can use."""

    groups: list[str]
    values: dict[str, list[str]]
    """For each group and key, the values that can be listed."""
    text_keys: list[str]
    """The keys that may hold a path."""
    open_sections: list[str]


def vocabulary(config_dirs: Sequence[str]) -> Vocabulary:
    return Vocabulary(*cached("vocabulary", list(config_dirs), lambda: _read(config_dirs)))


def run_references(root: str | None, config_dirs: Sequence[str]) -> Iterator[str]:
    """Yield the id and the name of each run and each sweep."""
    if not root:
        # The root may be built from any variable. Only their hash is saved.
        variables = hashlib.sha256(repr(sorted(os.environ.items())).encode()).hexdigest()
        root = str(cached("root", [os.getcwd(), variables, *config_dirs], lambda: _default_root(config_dirs)))
    for record in Path(os.path.expanduser(root)).glob(f"*/{RECORD_FILE}"):
        yield record.parent.name
        if not is_set_aside(record.parent):  # A run that --fresh set aside has only its folder's name.
            with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
                yield str(json.loads(record.read_bytes())["name"])
            yield from (word for sweep in sweeps_of(record.parent) for word in (sweep.name, sweep.id))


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
