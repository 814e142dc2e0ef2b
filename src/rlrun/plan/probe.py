"""What planning reads from this machine, cached for all the points of a sweep, and what an offline site lacks."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import json
import os
import shlex
from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from rlrun import envs
from rlrun.backends.base import Backend, Facts, TooLong
from rlrun.config import keys
from rlrun.config.architecture import Architecture, from_hf_config
from rlrun.config.compose import Composed
from rlrun.config.overrides import format_value
from rlrun.config.schema import Env, Run
from rlrun.config.types import Mark
from rlrun.envs import hub_data
from rlrun.envs.columns import Columns
from rlrun.envs.contents import Contents
from rlrun.envs.layout import Split
from rlrun.envs.reward_code import RewardCode, find_reward
from rlrun.envs.sources import PROMPT_PLACE, Data, Source, hold_out, scan
from rlrun.findings import Finding, RlrunError, call_once, did_you_mean, error, is_placeholder, needs, note
from rlrun.plan.branching import Origin, find_origin
from rlrun.plan.install import InstallProbe
from rlrun.probe import digests, downloads, hub, tokenizer
from rlrun.probe.hub import Cache
from rlrun.probe.needs import Extra, HubDataset, Need, Pretrained
from rlrun.store.base_model import cache_of

T = TypeVar("T")
_NOT_IN_THE_DIGEST = {"name", "variables", *(key.removeprefix("env.") for key in keys.marked(Mark.REWARD_LIMIT))}
_TEMPLATE_TOKENS = 400
"""More than a chat template adds. Beyond that, a token is at least a byte, so short prompts need no tokenizer."""
_BATCH = 1024


class Probe:
    """A cache of what planning reads from this machine: inputs, models, prompt lengths, installs and parent runs."""

    def __init__(self, *, use_network: bool, is_offline: bool = False) -> None:
        self._use_network, self.is_offline = use_network and not is_offline, is_offline
        self.envs = EnvProbe(launching=use_network)
        self._count, self._download = cache(_count), cache(_download)
        self._checked = cache(self._check)
        self.installs = InstallProbe()
        self._origin = cache(find_origin)
        self._digest = cache(digests.digest)
        self._shape = cache(lambda source, downloads: from_hf_config(hub.read_config(source, downloads)))

    def unmet(self, needs: Iterable[Need]) -> list[Finding]:
        """Return the finding of each need that this machine does not meet."""
        return list(filter(None, map(self._checked, needs)))

    def _check(self, need: Need) -> Finding | None:
        finding = need.check(use_network=self._use_network)
        return _missing_dataset(need) if finding and self.is_offline and isinstance(need, HubDataset) else finding

    def origin(self, run: Run) -> Origin | None:
        """Find what `run.init_from` names, once, so that a sweep branches from one checkpoint as more are saved."""
        return self._origin(run.run.init_from, run.run.root) if run.run.init_from else None

    def shape(self, run: Run) -> Architecture | None:
        """Read the model's shape from its config.json, if that is on this machine."""
        return self._shape(run.model.path, Cache.of(run.backend.variables)) if run.model.path else None

    def with_shape(self, run: Run) -> Run:
        """Fill in the model's shape from its config.json, where no preset gives it."""
        if run.model.architecture or not run.model.path:
            return run
        return run.with_values({"model.architecture": self.shape(run)})

    def facts(self, composed: Composed, backend: Backend) -> Facts:
        run = composed.run
        found = {key: self._digest(Path(path)) for key, path in _input_files(composed, backend).items()}
        contents = self.envs.contents(run) if run.env.is_portable else None
        problems, too_long = None, None
        if contents:
            found |= contents.digests
            too_long = self._too_long(self.with_shape(run), backend, contents.data)
            problems = contents.data.train_rows - (too_long.train if too_long else 0)
        elif run.env.is_portable:
            found |= _placeholder_digests(run.env)
        elif backend.reads_data_files:
            for key in ("env.train_data", "env.eval_data"):
                path = run.value(key)
                # While a file is missing, its typed path or else the env's name keeps a sweep's points apart.
                placeholder = path if path and key not in composed.before_site else run.env.name
                found[key] = (path and self._digest(Path(path))) or placeholder
        steps = run.run.steps or (run.run.epochs or 0) * ((problems or 0) // run.algorithm.prompts_per_step)
        return Facts(steps, problems, found, contents, too_long)

    def _too_long(self, run: Run, backend: Backend, data: Data) -> TooLong | None:
        """Count the prompts that the trainer would leave out, or return None if the tokenizer is not available."""
        context = run.model.architecture and run.model.architecture.context_tokens
        limit = min(filter(None, [backend.prompt_limit(run), context - 1 if context else None]), default=None)
        longest = max(scan.longest_prompt_bytes for scan in (data.train, data.eval) if scan)
        if limit is None or longest + _TEMPLATE_TOKENS <= limit:
            return TooLong(0, 0, limit or 0, 0)
        found = self.tokenizer(run, backend)
        return self._count(data, found, limit) if found else None

    def tokenizer(self, run: Run, backend: Backend) -> tokenizer.Tokenizer | None:
        if run.model.from_scratch:
            return tokenizer.WORDS
        source, variables = run.model.tokenizer or run.model.path, run.backend.variables
        shared = cache_of(run) if source and self._use_network else None
        if source and shared:
            self._download(source, shared, variables.get("HF_ENDPOINT"))
        return tokenizer.find(source, Cache.of(variables), backend.template_kwargs(run))


class EnvProbe:
    """A cache of data and rewards. `data` and `reward` raise `RlrunError` for what cannot be read."""

    def __init__(self, *, launching: bool) -> None:
        self.is_launching = launching
        self.unfetched: dict[str, str] = {}
        """Hub data sets that are not on this machine, each with the key that names it."""
        self._results: dict[Hashable, Any] = {}
        self.missing_extra = cache(lambda module: Extra("data", (module,)).check(use_network=launching))

    def contents(self, run: Run) -> Contents | None:
        try:
            return Contents(self.data(run.env), self.reward(run))
        except RlrunError:
            return None

    def reward(self, run: Run) -> RewardCode:
        return self.cached(find_reward, run.env.reward, tuple(run.env.include), run.run.root)

    def data(self, env: Env) -> Data:
        if env.prompt_template and PROMPT_PLACE not in env.prompt_template:
            template = format_value(env.prompt_template)
            message = f"env.prompt_template is {template}, which has no {PROMPT_PLACE}. Add it."
            raise RlrunError(error("bad-value", message, "env.prompt_template"))
        if env.train_data is None:
            message = f"env.reward={env.reward} has no data to grade. Add env.train_data=FILE."
            raise RlrunError(error("missing-value", message, "env.train_data"))
        columns = Columns(env.prompt_column, env.answer_column)
        self._locate_both(env.train_data, env.eval_data)
        train = Source("train", self._origin("train", env.train_data), columns, env.prompt_template, env.system_prompt)
        if env.eval_data is None and isinstance(train.origin, Path):
            return self.cached(hold_out, train, env.held_out, env.split_seed)
        held_out = replace(train, split="eval", origin=self._origin("eval", env.eval_data or env.train_data))
        scanned = self.cached(scan, held_out)
        return Data(self.cached(scan, train, scanned.prompts), scanned)

    def cached(self, function: Callable[..., T], *arguments: Any) -> T:
        return call_once(self._results, function, *arguments)

    def _locate_both(self, train: str, held_out: str | None) -> None:
        """Locate both splits before raising, so that one refusal names both files and one round fetches both."""
        names: dict[Split, str] = {"train": train, "eval": held_out} if held_out else {"train": train}
        problems = []
        for split, name in names.items():
            try:
                self._origin(split, name)
            except RlrunError as problem:
                problems.append(problem)
        if problems:
            raise RlrunError(*(finding for problem in problems for finding in problem.findings))

    def _origin(self, split: Split, name: str) -> Path | str:
        return name if name in envs.DATA_SETS else self.cached(self._file, split, name)

    def _file(self, split: Split, name: str) -> Path:
        key = f"env.{split}_data"
        if is_placeholder(name):
            raise RlrunError  # The site value that it is built from is reported instead.
        if name.isidentifier():
            message = (
                f"{key} is {name}, which is not built in; rlrun has {', '.join(envs.DATA_SETS)}."
                f"{did_you_mean(name, envs.DATA_SETS) or ' A file needs its suffix, and a hub name its owner.'}"
            )
            raise RlrunError(error("bad-value", message, key))
        path = Path(name) if os.path.isabs(name) else self._from_hub(hub_data.with_split(name, key), key)
        if not os.path.isfile(path):  # A pipe could not be read twice.
            problem = "is not a file" if os.path.exists(path) else "does not exist"
            raise RlrunError(needs("missing-path", f"{key} is {path}, which {problem}. Add {key}=FILE.", key))
        if path.suffix.lower() in (".parquet", ".pq"):
            self._require("pyarrow")
        return path

    def _from_hub(self, name: str, key: str) -> Path:
        path = hub_data.cached_file(name)
        if not os.path.exists(path):
            self._require("datasets")
            self.unfetched[name] = key
            message = f"{key} is {name}, which a launch fetches from the hub. Its rows will decide the run's id."
            raise RlrunError(note("will-download", message, key))
        return path

    def _require(self, module: str) -> None:
        if missing := self.missing_extra(module):
            raise RlrunError(missing)


def without_downloads(found: Finding, run: Run) -> Finding:
    """Turn the note of a download into a need, for a site that is offline."""
    if found.code != "will-download":
        return found
    (key,) = found.keys
    name = run.value(key)
    problem = f"{key} is {name}, which is not in the download cache, and the site is offline."
    if key.startswith("env."):
        name = hub_data.with_split(name, key)
        command, place = shlex.join(["rlrun", "fetch", name]), hub_data.cached_file(name)
        return needs("missing-data", f"{problem} Where there is a network, fill {place} with: {command}", key)
    only_tokenizer = ["--exclude", "*.safetensors"] if key == "model.tokenizer" else []
    command = shlex.join(["hf", "download", name, *only_tokenizer])
    place = hub.Cache.of(run.backend.variables).models
    return needs("missing-model", f"{problem} Where there is a network, fill {place} with: {command}", key)


def _input_files(composed: Composed, backend: Backend) -> dict[str, str]:
    files = dict(backend.input_files(composed.run))
    # The site's copy of a model is that model; any other folder is known only by what is in it.
    for key in ("model.path", "model.tokenizer", "model.megatron_checkpoint"):
        path = composed.run.value(key)
        if path and Path(path).is_absolute() and key not in composed.before_site:
            files[key] = path
    return files


def _placeholder_digests(env: Env) -> dict[str, str]:
    """Return digests for an env that cannot be read yet, which keep a sweep's points apart."""
    settings = env.model_dump(exclude_defaults=True, exclude=_NOT_IN_THE_DIGEST)
    return {"env.train_data": f"unread/{hashlib.sha256(json.dumps(settings).encode()).hexdigest()[:12]}"}


def _count(data: Data, found: tokenizer.Tokenizer, limit: int) -> TooLong | None:
    over, longest = Counter[str](), 0
    candidates = (
        example
        for example in data.examples()
        if sum(len(message["content"].encode()) for message in example.messages) + _TEMPLATE_TOKENS > limit
    )
    try:
        while batch := list(itertools.islice(candidates, _BATCH)):
            lengths = found.lengths([example.messages for example in batch])
            over.update(example.split for example, length in zip(batch, lengths, strict=True) if length > limit)
            longest = max(longest, *lengths)
    except tokenizer.UnreadableError:
        return None
    return TooLong(over["train"], over["eval"], limit, longest)


def _download(source: str, shared: Cache, endpoint: str | None) -> None:
    need = Pretrained("model.tokenizer", source, weights=False, tokenizer=True)
    if need.is_on_the_hub and not need.is_in(shared):
        with contextlib.suppress(RlrunError):  # The check of the model itself says why.
            downloads.download_model(need, shared, endpoint)


def _missing_dataset(need: HubDataset) -> Finding:
    place = (need.cache or hub.Cache.of()).datasets
    problem = f"{need.key} loads the data set {need.name}, which is not in the download cache, and the site is offline."
    return needs("missing-data", f"{problem} Where there is a network, fill {place} with: {need.by_hand()}", need.key)
