"""Finding and reading a portable env's data and rewards, once for all the points of a sweep."""

from __future__ import annotations

import os
import shlex
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from rlrun import envs
from rlrun.config.overrides import assignment
from rlrun.config.schema import Run
from rlrun.config.schema.env import GYM_SOURCE, NamedSet
from rlrun.envs import gym, hub_data
from rlrun.envs.agent_code import AgentCode, find_agent
from rlrun.envs.columns import Columns
from rlrun.envs.contents import Contents
from rlrun.envs.files import ARROW_SUFFIXES, BadDataError, suffix_of
from rlrun.envs.layout import Split
from rlrun.envs.reward_code import RewardCode, find_reward, takes_answer
from rlrun.envs.scans import Scan, scan
from rlrun.envs.sets import Data, DataSet, hold_out
from rlrun.envs.shards import find_files
from rlrun.envs.sources import Source, UnusedColumnsFoundError
from rlrun.findings import Finding, RlrunError, call_once, did_you_mean, error, is_placeholder, needs, note, shell_words
from rlrun.probe.needs import Extra

T = TypeVar("T")


class EnvProbe:
    """A cache of data and rewards. `data` and `rewards` raise `RlrunError` for what cannot be read."""

    def __init__(self, *, launching: bool, is_offline: bool = False) -> None:
        self.is_launching, self._is_offline = launching, is_offline
        self.unfetched: dict[str, str] = {}
        """Hub data sets that are not on this machine, each with the key that names it."""
        self._results: dict[Hashable, Any] = {}
        self.missing_extra = cache(lambda module, extra="data": Extra(extra, (module,)).check(use_network=launching))

    def contents(self, run: Run) -> Contents | None:
        try:
            rewards, agents = tuple(self.rewards(run)), tuple(self.agents(run))
            return Contents(self.data(run), rewards, agents)
        except RlrunError:
            return None

    def rewards(self, run: Run) -> list[RewardCode]:
        return self._once(self._rewards, run)

    def agents(self, run: Run) -> list[AgentCode]:
        return _each(self.cached, [(find_agent, *keys, run.run.root) for keys in run.env.agents])

    def data(self, run: Run) -> Data:
        return self._once(self._data, run)

    def cached(self, function: Callable[..., T], *arguments: Any) -> T:
        return call_once(self._results, function, *arguments)

    def _once(self, read: Callable[[Run], T], run: Run) -> T:
        """Share a result among the points that have the same env. What is counted of it is cached by its identity."""
        key = (read, run.env.model_dump_json(), run.run.root, run.rollout.eval_samples, run.rollout.eval_temperature)
        if key not in self._results:
            self._results[key] = read(run)
        result: T = self._results[key]
        return result

    def _rewards(self, run: Run) -> list[RewardCode]:
        return _each(self.cached, [(find_reward, *reward, run.run.root) for reward in run.env.rewards])

    def _data(self, run: Run) -> Data:
        env, usual = run.env, (run.rollout.eval_samples, run.rollout.eval_temperature)
        training, held_out, sampling = env.training_sets, env.held_out_sets, run.eval_sampling
        if not training:
            message = f"env.reward={env.reward} has no data to grade. Add env.train_data=FILE."
            if env.agents:
                message = "The env has no rows. Add env.train_data=FILE, or env.train_data=seeds."
            raise RlrunError(error("missing-value", message, "env.train_data"))
        entries: list[tuple[Split, str, NamedSet]] = [("train", name, one) for name, one in training.items()]
        entries += [("eval", name, one) for name, one in held_out.items()]
        # All are located before any is refused, so that one refusal names every file and one round fetches all.
        sources = _each(self._source, [(run, *entry) for entry in entries])
        is_split = [not held_out and bool(source.files) for source in sources]
        seeds = [env.split_seed if own else None for own in is_split]
        scans = _each(self._scan, zip(sources, seeds, strict=True))
        split = tuple(one for one, own in zip(scans, is_split, strict=True) if own)
        keys, counts = self.cached(hold_out, split, env.held_out)
        lost = dict(zip(split, counts, strict=True))

        train, evaluated, weight = [], [], sum(one.weight for one in training.values())
        for (kind, name, entry), own in zip(entries, scans, strict=True):
            reward = env.rewards.index(entry.grader) if entry.grader else None
            agent = env.agents.index(entry.agent) if entry.agent else None
            if kind == "train":
                share = round(training[name].weight / weight, 12) or 1e-12  # 3:1 and 0.3:0.1 are one run.
                train.append(DataSet(kind, own, own.rows - lost.get(own, 0), reward, share, agent=agent))
                if held_out:
                    continue
                own = own if own in lost else self._scan(replace(own.source, split="eval"), None)
            samples, temperature = sampling.get(name, usual)
            evaluated.append(DataSet("eval", own, lost.get(own, own.rows), reward, 0, samples, temperature, agent))
        return Data(tuple(train), tuple(evaluated), keys)

    def _source(self, run: Run, split: Split, name: str, entry: NamedSet) -> Source:
        source = Source(split, (), Columns(), entry.system_prompt, entry.encoding or "utf-8", name)
        if entry.interaction and entry.tools:
            section = source.key if name else "env"
            message = f"{section}.interaction answers every turn, so {section}.tools would never be called."
            raise RlrunError(error("conflict", message, "env.tools", "env.interaction", fix=[f"{section}.tools=[]"]))
        if not (entry.reward or entry.agent):
            key = f"{source.key}.reward" if name else "env.reward"
            message = f"{source.key} has no reward. Add {key}=FILE.py:FUNCTION, or a built-in such as {key}=math."
            raise RlrunError(error("missing-value", message, key))
        located = _each(self.cached, [(self._locate, split, text, source.key) for text in entry.sources])
        origins = [origin for part in located for origin in part]
        if len(set(origins)) < len(origins):
            twice = next(origin for origin in origins if origins.count(origin) > 1)
            message = f"{source.key} names {twice} twice. To train on it more, make it a named set with a weight."
            raise RlrunError(error("bad-value", message, source.key))
        try:
            code = None if entry.interaction else entry.grader and self.cached(find_reward, *entry.grader, run.run.root)
            needs_answer = bool(code and self.cached(takes_answer, code))
        except RlrunError:  # The reward's own check says why.
            needs_answer = True
        for_reward = tuple(entry.reward_columns or ())
        columns = Columns(entry.prompt_column, entry.answer_column, entry.prompt_template, for_reward, needs_answer)
        columns = replace(columns, are_the_envs=bool(entry.interaction or not entry.reward))
        return replace(source, origins=tuple(origins), columns=columns)

    def _scan(self, source: Source, split_seed: int | None) -> Scan:
        return self.cached(_scan_or_advise, source, split_seed)

    def _locate(self, split: Split, name: str, key: str) -> Sequence[Path | str]:
        if name in envs.DATA_SETS:
            return [name]
        if is_placeholder(name):
            raise RlrunError  # The site value that it is built from is reported instead.
        if name.startswith(GYM_SOURCE):
            file = gym.cached_file(name, split, key)
            if not os.path.exists(file):
                self._require("reasoning_gym", "gym")
                gym.generate(name, split, key)
            return [file]
        if name.isidentifier():
            hint = did_you_mean(name, envs.DATA_SETS) or " A file needs its suffix, and a hub name its owner."
            hint = f" For the folder, write ./{name}." if os.path.isdir(name) else hint
            message = f"{key} is {name}, which is not built in; rlrun has {', '.join(envs.DATA_SETS)}.{hint}"
            raise RlrunError(error("bad-value", message, key))
        path = Path(name) if os.path.isabs(name) else self._from_hub(name, key)
        try:
            files = find_files(path, split)
        except BadDataError as bad:
            raise RlrunError(error("bad-data", f"{path}{bad}.", key)) from bad
        if not files:
            problem = "matches no file" if "*" in name else "does not exist"
            # A pipe could not be read twice.
            problem = "holds no data file" if path.is_dir() else "is not a file" if os.path.exists(path) else problem
            raise RlrunError(needs("missing-path", f"{key} is {path}, which {problem}. Add {key}=FILE.", key))
        if any(suffix_of(file) in ARROW_SUFFIXES for file in files):
            self._require("pyarrow")
        return files

    def _from_hub(self, given: str, key: str) -> Path:
        name = hub_data.with_split(given, key)
        path = hub_data.cached_file(name)
        if os.path.exists(path):
            return path
        self._require("datasets")
        if self._is_offline:
            message = (
                f"{key} is {given}, which is not in the download cache, and the site is offline. "
                f"Where there is a network, fill {path} with: {shlex.join(['rlrun', 'fetch', name])}"
            )
            raise RlrunError(needs("missing-data", message, key))
        self.unfetched[name] = key
        message = f"{key} is {name}, which a launch fetches from the hub. Its rows will decide the run's id."
        raise RlrunError(note("will-download", message, key))

    def _require(self, module: str, extra: str = "data") -> None:
        if missing := self.missing_extra(module, extra):
            raise RlrunError(missing)


def _scan_or_advise(source: Source, split_seed: int | None) -> Scan:
    try:
        return scan(source, split_seed)
    except UnusedColumnsFoundError as found:
        section, columns = source.key if source.name else "env", source.columns
        keep = assignment(f"{section}.reward_columns", [*columns.for_reward, *found.columns])
        otherwise = f"{shell_words([keep])} if that is no part of the prompt"
        fix = [] if found.are_media else [assignment(f"{section}.prompt_template", found.template(columns.template))]
        raise RlrunError(error("unused-column", str(found), source.key, fix=fix, otherwise=otherwise)) from found


def _each(function: Callable[..., T], calls: Iterable[tuple[Any, ...]]) -> list[T]:
    """Make every call, and then raise the findings of all that failed."""
    results, findings, has_failed = [], list[Finding](), False
    for arguments in calls:
        try:
            results.append(function(*arguments))
        except RlrunError as problem:
            findings, has_failed = [*findings, *problem.findings], True
    if has_failed:
        raise RlrunError(*findings)
    return results
