"""Reading the run that `train --from` names."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, Field, ValidationError

from rlrun.config import keys
from rlrun.config.catalog import Catalog
from rlrun.config.layers import REMOVED, Layer, Rank, is_preset_for_lora
from rlrun.config.overrides import Override, literal, parse_axis
from rlrun.config.replay import Replay, is_foreign, is_site_key, portable
from rlrun.envs.layout import ENV_FOLDER
from rlrun.envs.reward_code import find_reward
from rlrun.findings import RlrunError
from rlrun.store import base_model
from rlrun.store.folder import Record, damaged, read_record
from rlrun.store.launch_spec import DATA_KEYS
from rlrun.store.layout import CODE_FOLDER, RECORD_FILE
from rlrun.store.select import select_run

_INPUTS = base_model.KEYS + DATA_KEYS


class _File(BaseModel):
    """One config file, as `run.json` records it."""

    group: str
    is_packaged: bool
    values: dict[str, Any]


class _Composition(BaseModel):
    """The config files and groups that a run was composed from."""

    files: Annotated[list[_File], Field(min_length=1)]
    groups: list[str]
    from_site: list[str]


class _Saved(BaseModel):
    """The fields of `run.json` that a replay needs."""

    overrides: list[str]
    composition: _Composition


def read_original(reference: str | None, catalog: Catalog, root: Callable[[], Path]) -> Replay | None:
    """Read the run to replay. `reference` is a record under any file name, or whatever names a run."""
    if reference is None:
        return None
    file = Path(os.path.expanduser(reference)).absolute()
    if not os.path.isfile(file):
        file = select_run(os.path.expanduser(reference), root).path / RECORD_FILE
    record, where = read_record(file), f"in {file}"
    try:
        saved = _Saved.model_validate(record.saved)
    except ValidationError as problem:
        raise damaged(file, problem) from problem
    # Whoever wrote the record may have left its site in.
    files = [
        Layer(Rank.PACKAGED if one.is_packaged else Rank.USER, where, portable(one.values), one.group)
        for one in saved.composition.files
    ]
    overrides = {one.key: one for one in _overrides(saved, record, catalog, where)}
    written = {key: value for layer in files for key, value in layer.values.items()}
    written |= {key: override.value for key, override in overrides.items() if not override.is_group}
    pins = dict(_pins(record, written, saved.composition.from_site)) | _reward(record, file.parent)
    if record.run.run.init_from:
        pins["run.init_from"] = record.run.run.init_from
    # A record may be from before the rate followed the rank.
    rates = {layer.values.get("optim.lr") for layer in files if is_preset_for_lora(layer)}
    if not record.run.model.lora.rank and record.run.optim.lr in rates:
        pins["optim.lr"] = record.run.optim.lr
    overrides |= {key: Override(key, literal(value), where=where) for key, value in pins.items()}
    return Replay(
        record.id,
        record.name,
        record.run,
        record.steps,
        record.digests,
        file.parent,
        where,
        list(overrides.values()),
        files,
        saved.composition.from_site,
        _unfamiliar(written | pins, overrides.values(), record, catalog),
    )


def _overrides(saved: _Saved, record: Record, catalog: Catalog, where: str) -> Iterator[Override]:
    for text in saved.overrides:
        (override,) = parse_axis(text, catalog, where=where)
        for key, value in keys.flatten(override.value, override.key):
            is_group = override.is_group or (key in saved.composition.groups and isinstance(value, str))
            is_unknown_launcher = key == "launcher" and value not in catalog.options(key)
            if not (is_site_key(key) or is_foreign(key, record.run) or is_unknown_launcher):
                yield replace(override, key=key, value=value, is_group=is_group)


def _unfamiliar(
    written: Mapping[str, Any], overrides: Iterable[Override], record: Record, catalog: Catalog
) -> dict[str, Any]:
    """Return the values that no file here sets. A record's claim that a file is packaged is not trusted."""
    choices = {one.key: one.value for one in overrides if one.is_group and one.value in catalog.options(one.key)}
    try:
        layers = catalog.layers(choices | {"backend": record.run.backend.name})
    except RlrunError:
        layers = []
    return {
        key: value
        for key, value in written.items()
        if value not in (None, REMOVED) and not any(layer.values.get(key) == value for layer in layers)
    }


def _pins(record: Record, written: Mapping[str, Any], from_site: Sequence[str]) -> Iterator[tuple[str, Any]]:
    """Yield the values that were worked out from the author's shell and working folder."""
    resolved = dict(keys.flatten(record.run.model_dump()))
    for key, value in written.items():
        if key in from_site or key not in resolved or is_site_key(key) or key.startswith("backend.variables."):
            continue
        is_relative = key in _INPUTS and value != resolved[key] and os.path.isabs(resolved[key] or "")
        if (is_relative and os.path.exists(resolved[key])) or re.search(r"\$\{\s*oc\.env", str(value)):
            yield key, resolved[key]


def _reward(record: Record, run_dir: Path) -> dict[str, Any]:
    """Return the reward's keys: the file that the run named while that is unchanged, or else the run's copy."""
    env, copies = record.run.env, run_dir / ENV_FOLDER / CODE_FOLDER
    if env.reward is None or "env.reward" not in record.digests:
        return {}
    copy = str(copies / Path(env.reward).name)
    for reward, include in ((env.reward, env.include), (copy, []), (copy, [str(copies)])):
        with contextlib.suppress(RlrunError):
            if find_reward(reward, include, record.run.run.root).digest == record.digests["env.reward"]:
                return {"env.reward": reward, **({"env.include": include} if include or env.include else {})}
    return {}
