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
from rlrun.config.schema.env import AgentKeys, NamedSet
from rlrun.envs.agent_code import find_agent
from rlrun.envs.files import BadDataError
from rlrun.envs.layout import ENV_FOLDER, Split
from rlrun.envs.reward_code import file_digest, find_reward
from rlrun.envs.shards import find_files
from rlrun.findings import RlrunError
from rlrun.store import base_model
from rlrun.store.folder import Record, damaged, read_record
from rlrun.store.layout import RECORD_FILE, agent_folder, code_folder, rows_folder
from rlrun.store.select import select_run

_INPUTS = base_model.KEYS + keys.DATA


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


def read_original(reference: str, catalog: Catalog, root: Callable[[], Path]) -> Replay:
    """Read the run to replay. `reference` is a record under any file name, or whatever names a run."""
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
    pins = dict(_pins(record, written, saved.composition.from_site))
    pins |= dict(_sets(record, file.parent / ENV_FOLDER))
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
        paths = resolved[key] if isinstance(resolved[key], list) else [resolved[key]]
        is_relative = keys.like(key) in _INPUTS and value != resolved[key]
        if (is_relative and any(map(_is_here, paths))) or re.search(r"\$\{\s*oc\.env", str(value)):
            yield key, resolved[key]


def _is_here(path: str | None) -> bool:
    if not (path and os.path.isabs(path)):
        return False
    try:
        return os.path.exists(path) or bool(find_files(Path(path), "train"))
    except BadDataError:
        return True


def _sets(record: Record, copies: Path) -> Iterator[tuple[str, Any]]:
    """Yield the keys of the rewards, and of the data whose files are not here but whose rows the run has."""
    env = record.run.env
    named: dict[Split, Mapping[str, NamedSet]] = {"train": env.training_sets, "eval": env.held_out_sets}
    sets = [(split, name, one) for split, own in named.items() for name, one in own.items()]
    is_gone = any(os.path.isabs(path) and not _is_here(path) for *_, one in sets for path in one.sources)
    for split, name, one in sets if env.is_portable else ():
        key, rows = f"env.{split}_data", copies / rows_folder(split, name)
        section = f"{key}.{name}" if name else "env"
        if is_gone and os.path.isdir(rows):
            yield f"{section}.data" if name else key, str(rows)
            if one.encoding != "utf-8":
                yield f"{section}.encoding", "utf-8"
        code: dict[str, Any] = {}
        if one.grader and not one.grader[0].isidentifier():
            code = _reward(record, one, copies / code_folder(env.rewards.index(one.grader)))
        if one.agent:
            code |= _agent(record, one.agent, copies / agent_folder(env.agents.index(one.agent)))
        yield from ((f"{section}.{field}", value) for field, value in code.items())


def _agent(record: Record, own: AgentKeys, copies: Path) -> dict[str, Any]:
    """Return an env's keys: the files that the run named while they are as its copies, or else those."""
    files = sorted(file for file in copies.rglob("*") if file.is_file())
    with contextlib.suppress(RlrunError):
        found = find_agent(*own, record.run.run.root).files
        if sorted(copies / one.name for one in found) == files and all(
            file_digest(copies / one.name) == one.digest for one in found
        ):
            files = []

    def copied(text: str) -> str:
        path, _, name = text.rpartition(":")
        endings = (file for file in files if path.endswith(f"/{file.relative_to(copies)}"))
        return f"{copy}:{name}" if (copy := max(endings, key=lambda file: len(file.parts), default=None)) else text

    keys = {"interaction": copied(own.interaction)} if own.interaction else {"tools": list(map(copied, own.tools))}
    return keys | ({"include": [str(copies)] if files else list(own.include)} if own.include else {})


def _reward(record: Record, own: NamedSet, copies: Path) -> dict[str, Any]:
    """Return a reward's keys: the file that the run named while that is unchanged, or else the run's copy."""
    root, copy = record.run.run.root, str(copies / Path(str(own.reward)).name)
    digest = record.digests.get("env.reward")
    for reward, include in ((own.reward, own.include or []), (copy, []), (copy, [str(copies)])):
        with contextlib.suppress(RlrunError):
            if len(record.run.env.rewards) > 1:  # The record has one digest for all.
                digest = find_reward(copy, [str(copies)], root).digest
            if find_reward(str(reward), include, root).digest == digest:
                return {"reward": reward, **({"include": include} if include or own.include else {})}
    return {}
