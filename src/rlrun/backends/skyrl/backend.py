"""Plans SkyRL's `main_base`, or an entry point that takes the same keys, inside rlrun's adapter."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from rlrun.backends import entry
from rlrun.backends.base import Backend, Command, Facts
from rlrun.backends.data import ChatRows
from rlrun.backends.mapping import (
    data_need,
    eval_interval,
    interpreter_need,
    listed_data,
    native_settings,
    several_files,
    weights_need,
)
from rlrun.backends.skyrl import checkpoints, differences, env, logger, metrics, rules, settings
from rlrun.backends.skyrl.dialects import dialect_of
from rlrun.backends.skyrl.memory import usage
from rlrun.backends.weights import Converter, Export
from rlrun.config.schema import Run
from rlrun.config.types import NativeValue
from rlrun.findings import Finding
from rlrun.memory.usage import Usage
from rlrun.probe.needs import File, Need
from rlrun.runtime.checkpoints import CheckpointLayout
from rlrun.runtime.state import SaveMarker

_LOGGING = re.compile(
    r"trainer\.(logger|project_name|run_name|tags|hf_save_interval|enable_ray_gpu_monitor|dump_\w+|num_logger_\w+"
    r"|(print|log)_example_interval|.*\.record_memory|.*\.torch_profiler_config\..+)"
    r"|generator\.inference_engine\.enable_ray_prometheus_stats"
)
_MEMORY_AND_SPEED = re.compile(
    r"data\.dataloader\..+|environment\.skyrl_gym\.max_env_workers"
    r"|trainer\.(eval_batch_size|micro_forward_batch_size_per_gpu|flash_attn|remove_microbatch_padding"
    r"|use_sample_packing|use_expandable_segments|gradient_checkpointing_use_reentrant|logprobs_chunk_size"
    r"|placement\.colocate_policy_ref)"
    r"|trainer\..+\.(cpu_offload|offload_after_step|reshard_after_forward|fsdp_size|use_torch_compile"
    r"|empty_cuda_cache|overlap_\w+|recompute_(granularity|method|modules|num_layers))"
    r"|generator\.(inference_engine\.)?(batched|async_engine|run_engines_locally|weight_sync_backend|enforce_eager"
    r"|enable_prefix_caching|enable_chunked_prefill|max_num_seqs|max_num_batched_tokens|distributed_executor_backend)"
)


class SkyRL(Backend):
    title = "SkyRL"
    usual_engine = "vllm"
    support = differences.SUPPORT
    reads_data_files = True
    writes_metrics = True
    layout = env.LAYOUT
    inspector = env.SOURCES / "rlrun_skyrl_inspector.py"

    def needs(self, run: Run) -> Iterator[Need]:
        yield interpreter_need(run, "the interpreter that has SkyRL")
        yield from entry.source_needs(run, _entrypoint(run))
        yield weights_need(run)
        yield from logger.needs(run)
        if run.env.is_portable:
            return
        if not several_files(run, "data.train_data", "env.train_data"):
            yield data_need(run, "env.train_data", "rows in SkyRL's layout")
        if eval_interval(run) and not several_files(run, "data.val_data", "env.eval_data"):
            yield data_need(run, "env.eval_data", "held-out rows in SkyRL's layout")
        yield from (File(key, path, "rows in SkyRL's layout") for key, path in self.input_files(run).items())
        # main_base.py, get_train_dataset, wants a step's prompts; dataset.py gives each to the chat template.
        if not run.backend.entrypoint and os.path.isfile(path := run.env.train_data or ""):
            yield ChatRows(self.title, "env.train_data", path, run.algorithm.prompts_per_step)

    def input_files(self, run: Run) -> Mapping[str, str]:
        return {key: path for key, path in listed_data(run, settings.DATA).items() if os.path.isabs(path)}

    def check(self, run: Run, facts: Facts) -> Iterator[Finding]:
        yield from rules.check(run, facts)
        yield from differences.notes(run)

    def translate(self, run: Run, facts: Facts, run_dir: Path) -> Command:
        dialect, entrypoint = dialect_of(run), _entrypoint(run)
        every = [*settings.decided(run, run_dir, facts.steps), *settings.proposed(run, run_dir), *native_settings(run)]
        python, *options = entry.runner(run, entrypoint)
        return Command(
            runner=[python, str(run_dir / env.STARTER), *options],
            entrypoint=entrypoint,
            arguments=dialect.arguments(every),
            variables={**_variables(run), **env.adapter_variables(run, facts.steps)},
            directory=run.backend.checkout or str(run_dir),
            marker=SaveMarker(f"{settings.CHECKPOINTS}/latest_ckpt_global_step.txt"),
            starts="ray",
            metrics=metrics.feeds(run),
            files=env.adapter_files(run),
            closing_evaluation=("trainer.epochs=0", "trainer.ckpt_interval=0"),  # With -1 it would not resume.
        )

    def ratio_moves_at_once(self, run: Run) -> bool:
        native = run.native_args
        # ppo_utils.py, compute_policy_loss_cispo
        is_to_sampler = native.get(f"{settings.ALGORITHM}.cispo.cispo_anchor") == "rollout"
        # worker.py takes the old probabilities in eval mode, and the new ones in training mode.
        drops_out = run.model.lora.rank and native.get("trainer.policy.model.lora.dropout")
        return bool((is_to_sampler and run.algorithm.policy_loss == "cispo") or drops_out)

    def checkpoint_layout(self, run: Run) -> CheckpointLayout:
        return checkpoints.layout(run)

    def converter(self, run: Run, export: Export) -> Converter | Finding:
        return checkpoints.converter(run, export)

    def why_not_evaluate(self, run: Run) -> None:
        return None

    def deciding_native(self, run: Run) -> Mapping[str, NativeValue]:
        return {name: value for name, value in run.native_args.items() if not _LOGGING.fullmatch(name)}

    def memory(self, run: Run, facts: Facts) -> Usage | None:
        return usage(run)

    def leaves_maths_alone(self, native_key: str) -> bool:
        return bool(_LOGGING.fullmatch(native_key) or _MEMORY_AND_SPEED.fullmatch(native_key))


def _entrypoint(run: Run) -> str:
    return run.backend.entrypoint or dialect_of(run).entrypoint


def _variables(run: Run) -> Mapping[str, str]:
    """SkyRL passes PYTHONPATH on to Ray's workers only when told to."""
    variables = entry.variables(run, run.backend.checkout)
    return {"SKYRL_PYTHONPATH_EXPORT": "1", **variables} if variables.get("PYTHONPATH") else variables


BACKEND = SkyRL()
