"""Plans `torchrun train_rl.py` in a Megatron-LM checkout."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path

from rlrun.backends.base import Backend, Command, Facts
from rlrun.backends.mapping import as_flags, interpreter_need
from rlrun.backends.megatron import checkpoints, flags, metrics, own_agents, portable, rules, support
from rlrun.backends.megatron.memory import usage
from rlrun.backends.megatron.packages import package_needs
from rlrun.backends.weights import Converter, Export
from rlrun.config.schema import Run
from rlrun.config.types import NativeValue
from rlrun.findings import Finding
from rlrun.memory.usage import Usage
from rlrun.probe.needs import File, Need, Pretrained, SitePath, placeholder
from rlrun.runtime.checkpoints import CheckpointLayout
from rlrun.runtime.launch_spec import FIRST_NODE
from rlrun.runtime.state import SaveMarker

ENTRYPOINT = "train_rl.py"
RENDEZVOUS_PORT = 29500
"""For a start by hand. A job takes a free one."""
TRACKER = "latest_checkpointed_iteration.txt"
_ENV_CONFIG_KEY = f"native.megatron.{flags.ENV_CONFIG}"
_LOGGING_AND_TIME_LIMITS = re.compile(r"^(no-)?(log|wandb|tensorboard|timing|exit)-|straggler|-timeout-")
_MEMORY_AND_SPEED = re.compile(
    r"^(no-)?(overlap|ckpt|dist-ckpt|recompute|inference-dynamic-batching|rl-offload|rl-profile)\b|cuda-graph|-fusion$"
    r"|^(async-save|use-persistent-ckpt-worker|use-distributed-optimizer|sequence-parallel|attention-backend"
    r"|empty-unused-memory-level|inference-max-requests|decoder-(first|last)-pipeline-num-layers)$"
)


class Megatron(Backend):
    title = "Megatron-RL"
    support = {"0.21.0": support.TABLE}
    layout = portable.LAYOUT
    writes_metrics = True
    starts_from = ("model.megatron_checkpoint", "model.path")
    saves_as = "model.megatron_checkpoint"
    inspector = Path(__file__).with_name("adapter") / "rlrun_megatron_inspector.py"

    def needs(self, run: Run) -> Iterator[Need]:
        backend, model = run.backend, run.model
        yield interpreter_need(run, "the interpreter that has Megatron's dependencies")
        yield SitePath(
            "backend.checkout",
            backend.checkout,
            "a clone of Megatron-LM",
            "backends.megatron.checkout",
            holding=backend.entrypoint or ENTRYPOINT,
        )
        key = flags.tokenizer_key(run)
        if is_converted := flags.converts_weights(run):
            yield Pretrained("model.path", str(model.path), weights=True, tokenizer=True)
        else:
            what = "the weights in Megatron's format (Hugging Face's go in model.path)"
            site_key = f"models.{model.name}.megatron_checkpoint"
            yield SitePath("model.megatron_checkpoint", model.megatron_checkpoint, what, site_key, holding=TRACKER)
        if not (flags.has_hf_tokenizer(run) and run.value(key)):
            yield SitePath("model.tokenizer", model.tokenizer, "the tokenizer", f"models.{model.name}.tokenizer")
        elif not (is_converted and key == "model.path"):
            yield Pretrained(key, run.value(key), weights=False, tokenizer=True)
        if (env_config := _env_config(run)) and (backend.checkout or os.path.isabs(env_config)):
            yield File(_ENV_CONFIG_KEY, os.path.join(backend.checkout or "", env_config), "the env's file")
        yield from own_agents.data_needs(run)
        yield from package_needs(run)

    def check(self, run: Run, facts: Facts) -> Iterator[Finding]:
        yield from rules.check(run, facts)
        yield from support.differences(run)

    def translate(self, run: Run, facts: Facts, run_dir: Path) -> Command:
        nodes = run.hardware.nodes
        arguments = as_flags([*flags.run_flags(run, facts.steps, run_dir), *flags.native_flags(run)])
        return Command(
            runner=[*_torchrun(run, run_dir), str(run_dir / portable.ENTRY_SCRIPT)],
            entrypoint=run.backend.entrypoint or ENTRYPOINT,
            arguments=arguments,
            variables=run.variables,
            directory=run.backend.checkout or placeholder("backend.checkout"),
            marker=SaveMarker(f"checkpoints/{TRACKER}", run.algorithm.updates_per_step),
            how_to_start=f"torchrun, on each of the {nodes} nodes" if nodes > 1 else "torchrun",
            starts="torchrun",
            saves_on_sigterm=any(argument.words == (f"--{flags.SIGNAL_HANDLER}",) for argument in arguments),
            metrics=tuple(metrics.feeds(run)),
            files=portable.files(run, run_dir),
            closing_evaluation=(),  # At its last step already, it goes straight to that.
        )

    def ratio_moves_at_once(self, run: Run) -> bool:
        # rl_utils.py takes the old probabilities in eval mode. Both default to 0.1.
        rates = (run.native_args.get(f"{part}-dropout", False) for part in ("attention", "hidden"))
        return any(rate is False or rate for rate in rates)

    def checkpoint_layout(self, run: Run) -> CheckpointLayout:
        return checkpoints.layout(run)

    def converter(self, run: Run, export: Export) -> Converter | Finding:
        return checkpoints.converter(run, export)

    def importer(self, run: Run, target: Path) -> Converter | None:
        return checkpoints.importer(run, target)

    def why_not_evaluate(self, run: Run) -> None:
        return None

    def input_files(self, run: Run) -> Mapping[str, str]:
        # A relative path is part of the checkout, which the id must not depend on.
        env_config = _env_config(run)
        return {_ENV_CONFIG_KEY: env_config} if os.path.isabs(env_config) else {}

    def deciding_native(self, run: Run) -> Mapping[str, NativeValue]:
        present = ((name, value) for name, value in run.native_args.items() if value is not False)
        return {name: value for name, value in present if not _is_logging_or_time_limit(name)}

    def memory(self, run: Run, facts: Facts) -> Usage | None:
        return usage(run)

    def leaves_maths_alone(self, native_key: str) -> bool:
        return _is_logging_or_time_limit(native_key) or bool(_MEMORY_AND_SPEED.search(native_key))


@cache
def _is_logging_or_time_limit(name: str) -> bool:
    return bool(_LOGGING_AND_TIME_LIMITS.search(name))


def _env_config(run: Run) -> str:
    return str(run.native_args.get(flags.ENV_CONFIG, ""))


def _torchrun(run: Run, run_dir: Path) -> list[str]:
    hardware = run.hardware
    words = [run.backend.python or placeholder("backend.python"), str(run_dir / portable.TORCHRUN_SCRIPT)]
    words += ["-m", "torch.distributed.run", f"--nnodes={hardware.nodes}", f"--nproc-per-node={hardware.gpus_per_node}"]
    if hardware.nodes == 1:
        return [*words, "--standalone"]
    endpoint = f"{FIRST_NODE}:{RENDEZVOUS_PORT}"
    return [*words, "--rdzv-backend=c10d", f"--rdzv-endpoint={endpoint}", f"--rdzv-id={run_dir.name}"]


BACKEND = Megatron()
