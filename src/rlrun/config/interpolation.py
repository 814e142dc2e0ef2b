"""`${...}` in values. OmegaConf resolves it, but slowly, so it is shown only the keys that matter, and those once."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from rlrun.config import keys
from rlrun.config.layers import Settings
from rlrun.findings import RlrunError, error

MOST_CHARACTERS = 100_000
_NAMED_KEY = re.compile(r"\$\{\s*(?:oc\.select:\s*)?(\.*)([\w-]+(?:\.[\w-]+)*)")
_SHELL_LINES = "launcher.setup"
"""Its `${` is the shell's."""
_REFERENCE = re.compile(r"\$\{(?!oc\.env:|rlrun\.percent:)([^{}]*)")
"""What follows each `${`, but for the resolvers that read no key by themselves."""

OmegaConf.register_new_resolver("rlrun.percent", lambda percent, whole: int(whole) * int(percent) // 100, replace=True)


class Interpolator:
    """One for a plan, within which the environment's variables stay as they are."""

    def __init__(self) -> None:
        self._resolved: dict[str, dict[str, Any]] = {}

    def resolve(self, values: Mapping[str, Any], settings: Settings, run_dir: str) -> Mapping[str, Any]:
        """What each value with an interpolation comes to."""
        pending = [key for key in keys.holding("${", values) if key != _SHELL_LINES]
        if not pending:
            return {}
        whole = {**keys.DEFAULTS, **values, _SHELL_LINES: keys.DEFAULTS[_SHELL_LINES], "run.dir": run_dir}
        named = [name for key in pending for name in _REFERENCE.findall(str(values[key]))]
        if not all(name in whole for name in named):  # A section, a relative or computed key, or another resolver.
            return _resolved(pending, whole, settings)
        needed = {key: whole[key] for key in (*pending, *named)}
        if (spelling := repr(needed)) not in self._resolved:  # As text, 1 is not 1.0 or true.
            self._resolved[spelling] = _resolved(pending, needed, settings)
        return self._resolved[spelling]


def _expanded_size(key: str, values: Mapping[str, Any], sizes: dict[str, int]) -> int:
    """Of all the text that resolving it reads. OmegaConf resolves a key anew each time that it is named."""
    if key not in sizes:
        text = str(values[key])
        sizes[key] = size = len(text)  # For a key that names itself, which OmegaConf reports.
        for dots, name in _NAMED_KEY.findall(text):
            name = ".".join([*key.split(".")[: -len(dots)], name]) if dots else name
            named = [name] if name in values else [one for one in values if one.startswith(f"{name}.")]
            size += sum(_expanded_size(one, values, sizes) for one in named)
        sizes[key] = size
    return sizes[key]


def _resolved(pending: Sequence[str], values: Mapping[str, Any], settings: Settings) -> dict[str, Any]:
    key, sizes = pending[0], dict[str, int]()
    try:
        for key in pending:
            if _expanded_size(key, values, sizes) > MOST_CHARACTERS:
                message = f"{key}{settings.where(key)} would expand to over {MOST_CHARACTERS:,} characters. Nest less."
                raise RlrunError(error("bad-interpolation", message, key))
        tree = OmegaConf.create(keys.nest(values))
        resolved = {}
        for key in pending:
            node: Any = tree
            for name in keys.path(key):
                node = node[name]
            resolved[key] = OmegaConf.to_container(node, resolve=True) if OmegaConf.is_config(node) else node
    except (OmegaConfBaseException, RecursionError) as problem:
        cause = str(problem).partition("\n")[0].rstrip(".")
        message = (
            f"{key} is {values[key]}{settings.where(key)}, which does not resolve: {cause}. "
            r"Write ${KEY} for another key, ${oc.env:NAME} for a variable, and \${ for the two characters."
        )
        raise RlrunError(error("bad-interpolation", message, key)) from problem
    return resolved
