"""How each version of SkyRL names its keys and reads its command line."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from rlrun.backends.base import Argument
from rlrun.backends.mapping import Setting, shared_argument
from rlrun.backends.skyrl.key_table import table_for
from rlrun.config.overrides import format_value, literal
from rlrun.config.schema import Run

ENGINE = "generator.inference_engine"
NULL = "\0null"
"""The value of a setting that writes null, where None would leave it out. No argument can hold this text."""

_YAML_WORDS = {"true", "false", "null", "yes", "no", "on", "off"}


@dataclass(frozen=True)
class Dialect:
    version: str
    entrypoint: str
    is_legacy: bool = False
    """Whether this is skyrl-train, which Hydra configures. Its successor reads each value as YAML."""
    names: Mapping[str, str] = field(default_factory=dict)
    """Its own name for each key that the newest version names otherwise, and did not just move into ENGINE."""
    preamble: tuple[str, ...] = ()
    """Arguments for its parser, and not for SkyRL."""

    def name_of(self, key: str) -> str:
        """Its own name for a key of the newest version."""
        return self.names.get(key, key.replace(f"{ENGINE}.", "generator.") if self.is_legacy else key)

    def arguments(self, settings: Iterable[Setting]) -> list[Argument]:
        given = [setting for setting in settings if setting.value is not None]
        return [
            *(Argument((word,), ("backend.version",)) for word in self.preamble),
            *(shared_argument((self._assignment(name, literal(value)),), keys) for name, value, keys in given),
        ]

    def _assignment(self, name: str, value: object) -> str:
        value = None if value == NULL else value
        if not self.is_legacy:
            return f"{name}={_as_yaml(value)}"
        # `++` adds a key to Hydra's config, and also overrides one that a fork has added.
        prefix = "" if name in table_for(self.version).keys else "++"
        return f"{prefix}{name}={format_value(value)}"


CURRENT = Dialect("0.4.0", "skyrl.train.entrypoints.main_base")
LEGACY = Dialect(
    "0.3.1",
    "skyrl_train.entrypoints.main_base",
    is_legacy=True,
    names={
        f"{ENGINE}.num_engines": "generator.num_inference_engines",
        **{
            f"{ENGINE}.{kind}_parallel_size": f"{ENGINE}_{kind}_parallel_size"
            for kind in ("tensor", "pipeline", "data", "expert")
        },
        "trainer.remove_microbatch_padding": "trainer.use_sample_packing",
    },
    # Hydra would write its own files where the run starts, and fail on a `${` in that folder's name.
    preamble=("hydra.run.dir=.", "hydra.output_subdir=null", "hydra/job_logging=stdout"),
)


def dialect_of(run: Run) -> Dialect:
    return LEGACY if run.backend.version == LEGACY.version else CURRENT


def _as_yaml(value: object) -> str:
    if isinstance(value, list):
        return f"[{','.join(map(_as_yaml, value))}]"
    if not isinstance(value, str):
        return json.dumps(value)
    if re.fullmatch(r"[A-Za-z/][\w/.-]*", value, re.ASCII) and value.lower() not in _YAML_WORDS:
        return value
    # JSON is YAML, but for its surrogate pairs and for some characters that YAML refuses or takes for line ends.
    quoted = json.dumps(value, ensure_ascii=False)
    return "".join(char if char.isprintable() else f"\\U{ord(char):08x}" for char in quoted)
