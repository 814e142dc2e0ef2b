"""The keys of one of verl's configs, and the type of each."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import resources

from rlrun.backends.verl import layout
from rlrun.config.schema import Run
from rlrun.probe.installs import Installed

_HYDRAS_OWN = {"hydra.run.dir": "str", "model_engine": "str"}
_FREE_FORM = re.compile(r"(.+?)\.((?!val_)\w+_kwargs|ray_init|override_\w+|\w+_nsight_options)\.")
"""Sections that are passed on to another library, whatever they hold."""
_READ_IF_GIVEN = re.compile(
    r"^data\.(cache_dir|chat_template_func|filter_prompts|need_tools_kwargs|dataloader_num_workers|gen_batch_size)$"
    r"|^algorithm\.gdpo_reward_|\.rollout\.(seed|limit_images)$|\.fsdp_config\.(model_dtype$|mixed_precision\.)"
)
"""Keys that one of the versions leaves out of its config, and yet looks up."""


@dataclass(frozen=True)
class KeyTable:
    kinds: Mapping[str, str]
    """As adapter/rlrun_verl_inspector.py gives them."""
    title: str
    is_installed: bool = False

    @functools.cached_property
    def names(self) -> list[str]:
        return [name for name, kind in self.kinds.items() if kind != "closed"]

    def kind(self, name: str) -> str:
        return self.kinds.get(name, "any").removeprefix("+")

    def is_in_yaml(self, name: str) -> bool:
        return not self.kinds.get(name, "+").startswith("+")

    def is_section(self, name: str) -> bool:
        return any(other.startswith(f"{name}.") for other in self.kinds)

    def has(self, name: str) -> bool:
        if name in self.kinds:
            return self.kinds[name] != "closed"
        holder = self._holder(name)
        if holder == "open":
            is_passed_on = (free := _FREE_FORM.match(name)) and self.is_section(free[1])
            return bool(is_passed_on or name.startswith("hydra.") or _READ_IF_GIVEN.search(name))
        return holder in ("dict", "any")

    def refuses(self, name: str) -> bool:
        """Whether verl fails on this unknown key, rather than ignoring it."""
        return self._holder(name) != "open" or self.is_section(name)

    def _holder(self, name: str) -> str:
        """The kind of the innermost key or section that verl has on the way to `name`."""
        while name := name.rpartition(".")[0]:
            if name in self.kinds:
                return self.kind(name)
            if self.is_section(name):
                break
        return "open"


@functools.cache
def shipped(version: str, engine: str) -> KeyTable:
    """Each line of the file is a section, whether it is open or closed, and then its keys as NAME:TYPE."""
    kinds = dict(_HYDRAS_OWN)
    for line in resources.files(__package__).joinpath("keys", f"{version}-{engine}.txt").read_text().splitlines()[1:]:
        section, state, *entries = line.split()
        if state == "closed":
            kinds[section] = state
        kinds.update((f"{section}.{name}", kind) for name, _, kind in (entry.partition(":") for entry in entries))
    return KeyTable(kinds, f"verl {version}")


def of(run: Run, installed: Installed | None = None) -> KeyTable:
    """The user's own table if there is one, and otherwise that of the declared version."""
    engine = "megatron" if layout.on_megatron(run) else "fsdp"
    if installed and engine in installed.tables:
        return _of_the_install(installed, engine)
    return shipped(layout.LEGACY if layout.is_legacy(run) else layout.CURRENT, engine)


@functools.cache
def _of_the_install(installed: Installed, engine: str) -> KeyTable:
    return KeyTable(_HYDRAS_OWN | installed.tables[engine], f"your verl {installed.version}", is_installed=True)
