"""What planning reads from this machine, cached for all the points of a sweep, and what an offline site lacks."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import json
import shlex
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path

from rlrun.backends.base import Backend, Facts, TooLong
from rlrun.config import keys
from rlrun.config.architecture import Architecture, from_hf_config
from rlrun.config.compose import Composed
from rlrun.config.schema import Env, Run
from rlrun.config.types import Mark
from rlrun.envs.remembered import remembered
from rlrun.envs.sets import Data
from rlrun.findings import Finding, RlrunError, needs
from rlrun.plan.branching import Origin, find_origin
from rlrun.plan.env_probe import EnvProbe
from rlrun.plan.install import InstallProbe
from rlrun.probe import digests, downloads, hub, tokenizer
from rlrun.probe.hub import Cache
from rlrun.probe.needs import HubDataset, Need, Pretrained
from rlrun.store.base_model import cache_of

_NOT_IN_THE_DIGEST = {"name", "variables", *(key.removeprefix("env.") for key in keys.marked(Mark.REWARD_LIMIT))}
_TEMPLATE_TOKENS = 400
"""More than a chat template adds. Beyond that, a token is at least a byte, so short prompts need no tokenizer."""
_BATCH = 1024


class Probe:
    """A cache of what planning reads from this machine: inputs, models, prompt lengths, installs and parent runs."""

    def __init__(self, *, use_network: bool, is_offline: bool = False) -> None:
        self._use_network, self.is_offline = use_network and not is_offline, is_offline
        self.envs = EnvProbe(launching=use_network, is_offline=is_offline)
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
            too_long = self._too_long(self.with_shape(run).with_episodes_merged(), backend, contents.data)
            problems = contents.data.train_rows - (len(too_long.train) if too_long else 0)
        elif run.env.is_portable:
            found |= _placeholder_digests(run.env)
        elif backend.reads_data_files:
            for key in keys.DATA:
                path = run.value(key)
                # While a file is missing, its typed path or else the env's name keeps a sweep's points apart.
                placeholder = path if path and key not in composed.before_site else run.env.name
                found[key] = (path and self._digest(Path(path))) or placeholder
        steps = run.run.steps or (run.run.epochs or 0) * ((problems or 0) // run.algorithm.prompts_per_step)
        return Facts(steps, problems, found, contents, too_long)

    def _too_long(self, run: Run, backend: Backend, data: Data) -> TooLong | None:
        """Find the prompts that the trainer would leave out, or return None if the tokenizer is not available."""
        context = run.model.architecture and run.model.architecture.context_tokens
        limit = min(filter(None, [backend.prompt_limit(run), context - 1 if context else None]), default=None)
        if limit is None or max(one.scan.longest_prompt_bytes for one in data.sets) + _TEMPLATE_TOKENS <= limit:
            return TooLong()
        found = self.tokenizer(run, backend)
        return self._count(data, found, limit) if found else None

    def tokenizer(self, run: Run, backend: Backend, *, may_download: bool = True) -> tokenizer.Tokenizer | None:
        if run.model.from_scratch:
            return tokenizer.WORDS
        source, variables = run.model.tokenizer or run.model.path, run.backend.variables
        shared = cache_of(run) if source and self._use_network and may_download else None
        if source and shared:
            self._download(source, shared, variables.get("HF_ENDPOINT"))
        return tokenizer.find(source, Cache.of(variables), backend.template_kwargs(run))


def without_downloads(found: Finding, run: Run) -> Finding:
    """Turn the note of a download into a need, for a site that is offline."""
    if found.code != "will-download":
        return found
    (key,) = found.keys
    name = run.value(key)
    problem = f"{key} is {name}, which is not in the download cache, and the site is offline."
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
    files = [*(file for one in data.sets for file in one.scan.source.files), *found.files]
    question = [data.digests(), found.template_kwargs, limit]
    try:
        over = remembered(files, question, lambda: list(_over(data, found, limit)))
    except tokenizer.UnreadableError:
        return None
    train, held_out = (
        frozenset((name, at) for own, name, at, _ in over if own == split) for split in ("train", "eval")
    )
    return TooLong(train, held_out, limit, max((length for *_, length in over), default=0))


def _over(data: Data, found: tokenizer.Tokenizer, limit: int) -> Iterator[tuple[str, str, int, int]]:
    """Yield the split, the set, the index and the length of each prompt that is over the limit."""
    candidates = (
        (one.name, example)
        for one, example in data.examples()
        if sum(len(message["content"].encode()) for message in example.messages) + _TEMPLATE_TOKENS > limit
    )
    while batch := list(itertools.islice(candidates, _BATCH)):
        for (name, example), length in zip(batch, found.lengths([one.messages for _, one in batch]), strict=True):
            if length > limit:
                yield example.split, name, example.index, length


def _download(source: str, shared: Cache, endpoint: str | None) -> None:
    need = Pretrained("model.tokenizer", source, weights=False, tokenizer=True)
    if need.is_on_the_hub and not need.is_in(shared):
        with contextlib.suppress(RlrunError):  # The check of the model itself says why.
            downloads.download_model(need, shared, endpoint)


def _missing_dataset(need: HubDataset) -> Finding:
    place = (need.cache or hub.Cache.of()).datasets
    problem = f"{need.key} loads the data set {need.name}, which is not in the download cache, and the site is offline."
    return needs("missing-data", f"{problem} Where there is a network, fill {place} with: {need.by_hand()}", need.key)
