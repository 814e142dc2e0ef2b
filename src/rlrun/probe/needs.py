"""What a run needs of this machine. Backends and launchers declare needs; only the planner checks them."""

from __future__ import annotations

import importlib.util
import json
import os
import shlex
import shutil
from collections.abc import Hashable
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from rlrun.findings import Finding, count, is_placeholder, needs, note
from rlrun.probe import hub, machine


class Need(Hashable, Protocol):
    """Something that a run requires of this machine. It is hashable, so that a sweep checks each need once."""

    def check(self, *, use_network: bool) -> Finding | None: ...


def placeholder(key: str) -> str:
    """Return what stands in a command for a missing value."""
    return f"<{key}>"


@dataclass(frozen=True)
class SitePath:
    """A path that a Run key holds, and that usually comes from the site file."""

    key: str
    value: str | None
    what: str
    site_key: str
    holding: str | None = None
    """A file that must be inside it."""
    is_program: bool = False

    def check(self, *, use_network: bool) -> Finding | None:
        if is_placeholder(self.value):
            return None  # The site value that it is built from is reported instead.
        if self.value is None:
            problem = "is not set"
        elif self.is_program and shutil.which(self.value) is None:
            problem = f"is {self.value}, which cannot be run"
        elif not self.is_program and not os.path.exists(self.value):
            problem = f"is {self.value}, which does not exist"
        elif self.holding and not os.path.exists(os.path.join(self.value, self.holding)):
            problem = f"is {self.value}, which has no {self.holding}"
        else:
            return None
        fix = f"Set {self.site_key} in the site file (`rlrun init`), or add {self.key}=PATH."
        return needs("missing-path", f"{self.key}, {self.what}, {problem}. {fix}", self.key)


@dataclass(frozen=True)
class File:
    """A file that a Run key names."""

    key: str
    path: str
    what: str

    def check(self, *, use_network: bool) -> Finding | None:
        if os.path.isfile(self.path):
            return None
        return needs("missing-path", f"{self.key}, {self.what}, is {self.path}, which does not exist.", self.key)


@dataclass(frozen=True)
class Extra:
    """An optional part of rlrun, in this interpreter."""

    name: str
    modules: tuple[str, ...]

    def check(self, *, use_network: bool) -> Finding | None:
        missing = [module for module in self.modules if importlib.util.find_spec(module) is None]
        if not missing:
            return None
        command = shlex.join(["pip", "install", f".[{self.name}]"])
        return needs("missing-extra", f"{', '.join(missing)} must be installed. In a clone of rlrun, run: {command}")


@dataclass(frozen=True)
class Pretrained:
    """Hugging Face weights, a tokenizer or both: a folder, or a name on the hub."""

    key: str
    source: str
    weights: bool
    tokenizer: bool
    cache: hub.Cache | None = None
    endpoint: str | None = None
    """The launcher fills in the run's cache, and its mirror of the hub."""

    @property
    def is_on_the_hub(self) -> bool:
        return not os.path.isabs(self.source) and "<" not in self.source  # As in a placeholder.

    def is_in(self, cache: hub.Cache) -> bool:
        return cache.has_model(self.source, weights=self.weights, tokenizer=self.tokenizer)

    def check(self, *, use_network: bool) -> Finding | None:
        subject = f"{self.key} is {self.source}"
        if os.path.isabs(self.source):
            return self._check_folder(subject)
        if is_placeholder(self.source) or self.is_in(self.cache or hub.Cache.of()):
            return None
        if not use_network:
            message = f"{subject}, which is not in the download cache; a launch fetches it."
            return note("will-download", message, self.key)
        filename = "config.json" if self.weights else "tokenizer_config.json"
        obstacle = hub.download_obstacle(self.source, filename, self.endpoint)
        if obstacle is None:
            return note("will-download", f"{subject}, which is downloaded first.", self.key)
        fix = f"Give a copy with {self.key}=FOLDER, or try `train model=tiny env=copy`, which downloads nothing."
        message = f"{subject}, which is no folder and is not in the download cache, and {obstacle}. {fix}"
        return needs("missing-model", message, self.key)

    def _check_folder(self, subject: str) -> Finding | None:
        if self.weights and os.path.exists(f"{self.source}/adapter_config.json") and not hub.read_config(self.source):
            fix = "Merge it into its base with peft's `merge_and_unload`, and give the folder that you save that in."
            return needs("missing-model", f"{subject}, which holds a LoRA adapter and not a model. {fix}", self.key)
        if not os.path.isdir(self.source):
            problem = "is not a folder"
        elif parts := hub.missing_parts(Path(self.source), weights=self.weights, tokenizer=self.tokenizer):
            problem = f"has no {' and no '.join(parts)}"
        else:
            return None
        fix = "Give a folder that `save_pretrained` wrote, or a hub name."
        if os.path.isdir(f"{self.source}/.git"):
            fix += " In a clone, `git lfs pull` fetches the large files."
        return needs("missing-model", f"{subject}, which {problem}. {fix}", self.key)


@dataclass(frozen=True)
class HubDataset:
    """A data set that a framework reads by `datasets.load_dataset(name, config)`. A launch downloads it first."""

    key: str
    """The Run key that leads to it."""
    name: str
    config: str | None = None
    cache: hub.Cache | None = None
    """The launcher fills in the run's cache."""

    def is_in(self, cache: hub.Cache) -> bool:
        return cache.has_dataset(self.name, self.config)

    def by_hand(self) -> str:
        arguments = ", ".join(json.dumps(word) for word in (self.name, self.config) if word)
        return shlex.join(["python", "-c", f"import datasets; datasets.load_dataset({arguments})"])

    def check(self, *, use_network: bool) -> Finding | None:
        if self.is_in(self.cache or hub.Cache.of()):
            return None
        message = f"{self.key} loads the data set {self.name}, which is not in the download cache; a launch fetches it."
        return note("will-download", message, self.key)


@dataclass(frozen=True)
class LocalHardware:
    """All of a run's hardware, on this machine."""

    nodes: int
    gpus_per_node: int
    device: str

    def check(self, *, use_network: bool) -> Finding | None:
        found = machine.cuda_gpus() if self.device == "cuda" else int(self.device == "mps" and machine.has_mps())
        here = f"this machine has {count(found, 'Apple GPU' if self.device == 'mps' else 'CUDA GPU')}"
        if self.nodes > 1:
            message = (
                f"The run takes {self.nodes} nodes x {count(self.gpus_per_node, 'GPU')}, but launcher=local uses one "
                f"machine, and {here}."
            )
            keys, otherwise = ("hardware.nodes", "launcher.name"), "launcher=ray, or hardware with one node"
            return needs("missing-nodes", message, *keys, fix=["launcher=slurm"], otherwise=otherwise)
        if found < self.gpus_per_node:
            message = f"The run takes {count(self.gpus_per_node, 'GPU')}, but {here}."
            otherwise = "other hardware (`rlrun list hardware`), or run it where the GPUs are"
            return needs("missing-gpus", message, "hardware.gpus_per_node", fix=["launcher=slurm"], otherwise=otherwise)
        return None


@dataclass(frozen=True)
class Program:
    """An executable on the PATH."""

    name: str
    key: str
    fix: str

    def check(self, *, use_network: bool) -> Finding | None:
        if shutil.which(self.name):
            return None
        return needs("missing-program", f"{self.name} is not on this machine. {self.fix}", self.key)


@dataclass(frozen=True)
class Secret:
    """An environment variable that `run.secrets` names."""

    name: str

    def check(self, *, use_network: bool) -> Finding | None:
        if os.environ.get(self.name):
            return None
        message = f"run.secrets names {self.name}, which is not set. Export it in the shell that you launch from."
        return needs("missing-secret", message, "run.secrets")


@dataclass(frozen=True)
class RayAddress:
    """The URL of a Ray cluster's dashboard."""

    given: str | None

    def url(self) -> str | None:
        """Return the dashboard's URL. $RAY_ADDRESS counts only as a URL: it more often names the head's own port."""
        inherited = os.environ.get("RAY_ADDRESS", "")
        address = self.given or os.environ.get("RAY_API_SERVER_ADDRESS")
        address = address or (inherited if inherited.startswith(("http://", "https://")) else None)
        return address and (address if "://" in address else f"http://{address}").rstrip("/")

    def check(self, *, use_network: bool) -> Finding | None:
        url = self.url()
        if url and url.startswith(("http://", "https://")):
            return None
        problem = f"is {url}, which is not the dashboard's URL" if url else "is not set"
        fix = "Set launchers.ray.address in the site file (`rlrun init`), or add launcher.address=http://HOST:8265."
        return needs("missing-address", f"launcher.address {problem}. {fix}", "launcher.address")


@dataclass(frozen=True)
class WritableRoot:
    """A `run.root` in which run folders can be made."""

    root: str

    def check(self, *, use_network: bool) -> Finding | None:
        nearest = next(path for path in (Path(self.root), *Path(self.root).parents) if os.path.lexists(path))
        if nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK):
            return None
        message = f"run.root is {self.root}, but {nearest} is not a folder that you can write to. Add run.root=PATH."
        return needs("unwritable-root", message, "run.root")
