"""How each version of SkyRL names its keys and reads its command line."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from importlib.resources import files

from rlrun.backends.base import Argument
from rlrun.backends.mapping import Setting
from rlrun.config.overrides import literal, spell
from rlrun.config.schema import Run

_YAML_WORDS = {"true", "false", "null", "yes", "no", "on", "off"}


@dataclass(frozen=True)
class Dialect:
    version: str
    entrypoint: str
    is_legacy: bool = False
    """Whether this is skyrl-train, which Hydra configures. Its successor reads each value as YAML."""
    names: Mapping[str, str] = field(default_factory=dict)
    """Its own name for each key that the newest version names otherwise."""
    preamble: tuple[str, ...] = ()
    """Arguments for its parser, and not for SkyRL."""

    @cached_property
    def keys(self) -> frozenset[str]:
        """Every key of its config. `SECTION.*` stands for a section that takes any name."""
        return frozenset((files(__package__) / "known_keys" / f"{self.version}.txt").read_text().split())

    def knows(self, key: str) -> bool:
        sections = (key[: dot.start()] for dot in re.finditer(r"\.", key))
        return key in self.keys or any(f"{section}.*" in self.keys for section in sections)

    def arguments(self, settings: Iterable[Setting]) -> list[Argument]:
        given = [setting for setting in settings if setting.value is not None]
        return [
            *(Argument((word,), ("backend.version",)) for word in self.preamble),
            *(Argument((self._assignment(name, literal(value)),), keys) for name, value, keys in given),
        ]

    def _assignment(self, name: str, value: object) -> str:
        if not self.is_legacy:
            return f"{name}={_as_yaml(value)}"
        # `++` adds a key to Hydra's config, and also overrides one that a fork has added.
        prefix = "" if name in self.keys else "++"
        return f"{prefix}{name}={spell(value)}"


CURRENT = Dialect("0.4.0", "skyrl.train.entrypoints.main_base")
LEGACY = Dialect(
    "0.3.1",
    "skyrl_train.entrypoints.main_base",
    is_legacy=True,
    names={
        "generator.inference_engine.backend": "generator.backend",
        "generator.inference_engine.num_engines": "generator.num_inference_engines",
        "generator.inference_engine.tensor_parallel_size": "generator.inference_engine_tensor_parallel_size",
        "generator.inference_engine.gpu_memory_utilization": "generator.gpu_memory_utilization",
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
