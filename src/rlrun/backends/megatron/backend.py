"""Plans `torchrun train_rl.py` in a Megatron-LM checkout."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from pathlib import Path

from rlrun.backends import framework
from rlrun.backends.base import Command, Facts
from rlrun.backends.mapping import interpreter_need, required
from rlrun.backends.mcore.trainer import FlagsBackend
from rlrun.backends.megatron import checkpoints, checks, env, memory, metrics, native, support, translate
from rlrun.backends.megatron.versions import ENV_CONFIG, VERSIONS, key_of, version_of
from rlrun.config.schema import Run
from rlrun.findings import Finding
from rlrun.probe.needs import File, Need, Pretrained, SitePath
from rlrun.runtime.launch_spec import FIRST_NODE
from rlrun.runtime.state import SaveMarker

RENDEZVOUS_PORT = 29500
"""For a start by hand. A job takes a free one."""
TRACKER = "latest_checkpointed_iteration.txt"
_ENV_CONFIG_KEY = key_of(ENV_CONFIG)


class Megatron(FlagsBackend):
    """Megatron-LM's own GRPO loop."""

    title = "Megatron-RL"
    has_temperature_for_each_set = True
    versions = VERSIONS
    cells = support.CELLS
    native = native.SPEC
    layout = env.LAYOUT
    starts_from = ("model.megatron_checkpoint", "model.path")
    saves_as = "model.megatron_checkpoint"
    inspector = env.ADAPTER_FOLDER / "rlrun_megatron_inspector.py"
    packages = ("megatron.rl",)

    version_of = staticmethod(version_of)
    managed_settings = staticmethod(translate.managed_settings)
    why_not_episodes = staticmethod(env.why_not_episodes)
    checkpoint_layout = staticmethod(checkpoints.layout)
    converter = staticmethod(checkpoints.converter)
    importer = staticmethod(checkpoints.importer)
    memory = staticmethod(memory.usage)

    def needs(self, run: Run) -> Iterator[Need]:
        backend, model = run.backend, run.model
        yield interpreter_need(run, "the interpreter that has Megatron's dependencies")
        yield framework.checkout_need(run, "a clone of Megatron-LM", self.entrypoint(run))
        key, is_converted = translate.tokenizer_key(run), translate.converts_weights(run)
        if is_converted:
            yield Pretrained("model.path", str(model.path), weights=True, tokenizer=True)
        else:
            what = "the weights in Megatron's format (Hugging Face's go in model.path)"
            site_key = f"models.{model.name}.megatron_checkpoint"
            yield SitePath("model.megatron_checkpoint", model.megatron_checkpoint, what, site_key, holding=TRACKER)
        if not (translate.has_hf_tokenizer(run) and run.value(key)):
            yield SitePath("model.tokenizer", model.tokenizer, "the tokenizer", f"models.{model.name}.tokenizer")
        elif not (is_converted and key == "model.path"):
            yield Pretrained(key, run.value(key), weights=False, tokenizer=True)
        env_config = _env_config(run)
        if env_config and (backend.checkout or os.path.isabs(env_config)):
            yield File(_ENV_CONFIG_KEY, os.path.join(backend.checkout or "", env_config), "the env's file")
        yield from env.data_needs(run)
        yield from checks.package_needs(run)

    def check_run(self, run: Run, facts: Facts) -> Iterator[Finding]:
        yield from env.check(run)
        yield from checks.check(run, facts)
        yield from support.differences(run)

    def translate(self, run: Run, facts: Facts, run_dir: Path) -> Command:
        nodes = run.hardware.nodes
        settings = [*self.settings(run, facts.steps, run_dir), *translate.native_flags(self.without_spare_flags(run))]
        arguments = version_of(run).arguments(run, settings)
        return Command(
            runner=[*_torchrun(run, run_dir), str(run_dir / env.ENTRY_SCRIPT)],
            entrypoint=self.entrypoint(run),
            arguments=arguments,
            variables=run.variables | env.adapter_variables(run),
            directory=required(run, "backend.checkout"),
            marker=SaveMarker(f"checkpoints/{TRACKER}", run.algorithm.updates_per_step),
            how_to_start=f"torchrun, on each of the {nodes} nodes" if nodes > 1 else "torchrun",
            starts="torchrun",
            saves_on_sigterm=any(argument.words == (f"--{translate.SIGNAL_HANDLER}",) for argument in arguments),
            metrics=tuple(metrics.feeds(run)),
            files=env.adapter_files(run, run_dir),
            logs_samples=True,
            closing_evaluation=(),  # At its last step already, it goes straight to that.
        )

    def ratio_moves_at_once(self, run: Run) -> bool:
        # rl_utils.py takes the old probabilities in eval mode. Both default to 0.1.
        rates = (run.native_args.get(f"{part}-dropout", False) for part in ("attention", "hidden"))
        return any(rate is False or rate for rate in rates)

    def input_files(self, run: Run) -> Mapping[str, str]:
        # A relative path is part of the checkout, which the id must not depend on.
        env_config = _env_config(run)
        return {_ENV_CONFIG_KEY: env_config} if os.path.isabs(env_config) else {}


def _env_config(run: Run) -> str:
    return str(run.native_args.get(ENV_CONFIG, ""))


def _torchrun(run: Run, run_dir: Path) -> list[str]:
    hardware = run.hardware
    words = [required(run, "backend.python"), str(run_dir / env.TORCHRUN_SCRIPT)]
    words += ["-m", "torch.distributed.run", f"--nnodes={hardware.nodes}", f"--nproc-per-node={hardware.gpus_per_node}"]
    if hardware.nodes == 1:
        return [*words, "--standalone"]
    endpoint = f"{FIRST_NODE}:{RENDEZVOUS_PORT}"
    return [*words, "--rdzv-backend=c10d", f"--rdzv-endpoint={endpoint}", f"--rdzv-id={run_dir.name}"]


BACKEND = Megatron()
