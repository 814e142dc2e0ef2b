"""The typed run object.

A field's default is its neutral value. Run ids leave neutral values out, so a default must never
change: a new preference belongs in a preset. Its other properties are its marks: see `types.Mark`.
"""

from __future__ import annotations

import math
from functools import cache
from operator import attrgetter
from typing import Annotated, Any, Literal, cast

from rlrun.config.installed import Installed
from rlrun.config.schema.env import Env
from rlrun.config.schema.lifetime import RunSettings, Wandb
from rlrun.config.schema.model import Lora, Model, Parallel
from rlrun.config.schema.placement import BackendSettings, Hardware, LauncherSettings
from rlrun.config.schema.training import Algorithm, Optim, Rollout
from rlrun.config.types import Mark, NativeValue, Section

__all__ = ["Algorithm", "Env", "Lora", "Optim", "Parallel", "Rollout", "Run", "RunSettings"]

_getter = cache(attrgetter)


class Run(Section):
    """One experiment, fully described."""

    model: Model
    algorithm: Algorithm
    rollout: Rollout = Rollout()
    optim: Optim = Optim()
    env: Env
    hardware: Hardware
    backend: BackendSettings
    launcher: Annotated[LauncherSettings, Mark.SITE]
    run: RunSettings = RunSettings()
    wandb: Annotated[Wandb, Mark.SITE] = Wandb()
    native: dict[str, dict[str, NativeValue]] = {}
    """`native.BACKEND.KEY`: any of a framework's own keys, or a flag without its dashes."""

    _installed: Installed | None = None

    @property
    def installed(self) -> Installed | None:
        """The framework's own keys, once planning has read them. They are no setting, and are not stored."""
        private: Any = self.__pydantic_private__  # Pydantic's own lookup is slow, and a sweep asks often.
        return cast(Installed | None, private["_installed"])

    def with_installed(self, installed: Installed | None) -> Run:
        run = self.model_copy()
        run._installed = installed
        return run

    @property
    def native_args(self) -> dict[str, NativeValue]:
        """The native keys of the backend that will run."""
        return self.native.get(self.backend.name, {})

    @property
    def evaluates_only(self) -> bool:
        return self.run.steps == 0

    @property
    def policy_gpus(self) -> int:
        """The GPUs that train or generate."""
        return self.hardware.gpus - self.hardware.reserved_gpus

    @property
    def training_gpus(self) -> int:
        return self.policy_gpus - self.rollout.separate_gpus

    @property
    def generating_gpus(self) -> int:
        return self.rollout.separate_gpus or self.policy_gpus

    @property
    def training_engine(self) -> Literal["fsdp", "megatron"]:
        parallel = self.model.parallel
        needs_megatron = parallel.tensor * parallel.pipeline * parallel.expert > 1
        return self.backend.engine or ("megatron" if needs_megatron else "fsdp")

    @property
    def overlong_buffer_tokens(self) -> int:
        """How many tokens before the response limit the overlong penalty starts; 0 if there is none."""
        return int(round(self.algorithm.overlong_fraction * (self.rollout.max_response_tokens or 0), 6))

    @property
    def variables(self) -> dict[str, str]:
        return self.backend.variables | self.env.variables

    @property
    def eval_sampling(self) -> dict[str, tuple[int, float]]:
        """The samples and the temperature of each set of `env.eval_data`."""
        samples, temperature = self.rollout.eval_samples, self.rollout.eval_temperature
        return {
            name: (one.samples or samples, temperature if one.temperature is None else one.temperature)
            for name, one in self.env.held_out_sets.items()
        }

    @property
    def has_several_eval_temperatures(self) -> bool:
        return len({temperature for _, temperature in self.eval_sampling.values()}) > 1

    def with_sets_merged(self) -> Run:
        """Return the run of a trainer that is given one file for each split: see `envs/order.py`."""
        values: dict[str, object] = {"env.shuffle": False} if self.env.is_mix else {}
        if isinstance(self.env.eval_data, dict):
            values["env.eval_data"] = {
                name: self.env.eval_data[name].with_values({"samples": samples, "temperature": temperature})
                for name, (samples, temperature) in self.eval_sampling.items()
            }
            samples, temperatures = zip(*self.eval_sampling.values(), strict=True)
            values |= {"rollout.eval_samples": math.gcd(*samples), "rollout.eval_temperature": max(temperatures)}
        return self.with_values(values)

    def with_episodes_merged(self) -> Run:
        """Return the run of a trainer that gets each episode as one response. The loop keeps the real limits."""
        rollout, total = self.rollout, self.rollout.episode_tokens
        if not (total and self.env.agents):
            return self
        turn = rollout.max_response_tokens or total
        prompt = rollout.max_prompt_tokens or max(total - rollout.max_turns * turn, total // 2)
        prompt = max(1, min(prompt, total - min(turn, total // 2)))
        limits = {"max_prompt_tokens": prompt, "max_response_tokens": max(1, total - prompt), "max_total_tokens": None}
        values = {f"rollout.{name}": value for name, value in limits.items()}
        return self.with_values({**values, "rollout.max_turns": 1, "algorithm.overlong_fraction": 0.0})

    def value(self, key: str) -> Any:
        """Return the value at a dotted key, such as `optim.lr`."""
        return _getter(key)(self)
