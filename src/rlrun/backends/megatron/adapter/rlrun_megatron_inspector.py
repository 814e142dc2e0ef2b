"""Asks an installed Megatron for its flags, and puts commands before its validators, on a machine without a GPU.

`validate_args` alone accepts much that fails later, so the model's config, the config container, the micro-batch
calculator and the process groups are built too. No socket is opened and no weights are read.
"""

from __future__ import annotations

import argparse
import enum
import functools
import importlib
import inspect
import os
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import rlrun_megatron_agents_file
import rlrun_megatron_hooks
import rlrun_megatron_without_gpu
from rlrun_argparse import MEGATRON_ARGUMENTS, Entries, fingerprint, read_flags
from rlrun_source_tree import SourceTree

ENTRYPOINT = "train_rl.py"
RECORDED_VERSION, RECORDED_FLAGS = "0.21.0", "fa0a9cd6d6fe1bf4"
"""The commit that has trained is from before that release, and still has the number of the one before."""
VOCABULARY = 131_072  # The tokenizer would supply it.

_ENTRY_FLAGS = "megatron.inference.utils"
_KINDS: Mapping[object, str] = {int: "int", float: "float"}
_GPU_PACKAGES = re.compile(r"\bTE\b|transformer.?engine[ >,]|flashinfer|torch_memory_saver|nvidia.resiliency", re.I)


def read(install: dict[str, Any]) -> dict[str, Any]:
    tree, entrypoint = SourceTree.of(install, "megatron.rl"), install.get("entrypoint") or ENTRYPOINT
    own, added = read_flags(tree, MEGATRON_ARGUMENTS), read_flags(tree, entrypoint)
    if "perform-rl-step" not in own:
        raise FileNotFoundError("megatron/training/arguments.py does not declare the flags of RL")
    info = tree.read(tree.file("megatron.core.package_info"))
    number = ".".join(re.findall(r"(?m)^(?:MAJOR|MINOR|PATCH) = (\d+)", info))
    return {
        "version": None if _release(own) else number or None,
        "keys_version": _release(own),
        "tables": {"any": own | added},
        "entrypoint": entrypoint if added and entrypoint != ENTRYPOINT else None,
        "sources": sorted(map(str, tree.sources)),
    }


def _release(own: Entries) -> str | None:
    return RECORDED_VERSION if fingerprint(own) == RECORDED_FLAGS else None


def describe(install: Mapping[str, Any]) -> dict[str, Any]:
    arguments = load(install["checkout"])
    # Training swallows this import's failure, and later says only that megatron.rl is missing.
    if _optional("megatron.rl"):
        import rlrun_megatron

        rlrun_megatron.add_agent_hooks()
        rlrun_megatron_hooks.check()
    parser = _with_entry_flags(arguments.add_megatron_arguments(argparse.ArgumentParser(add_help=False)))
    flags = parser._option_string_actions
    declaring = ("megatron.training.arguments", "megatron.training.config", _ENTRY_FLAGS, "_config")
    modules = [module for name, module in list(sys.modules.items()) if name.startswith("megatron.")]
    return {
        "version": importlib.import_module("megatron.core").__version__.partition("+")[0],
        "keys_version": _release(read_flags(SourceTree([Path(arguments.__file__).parents[2]]), MEGATRON_ARGUMENTS)),
        "tables": {"any": {flag[2:]: _entry(action) for flag, action in flags.items() if flag.startswith("--")}},
        "sources": [module.__file__ for module in modules if any(part in module.__name__ for part in declaring)],
    }


def parse(case: Mapping[str, Any]) -> list[str]:
    try:
        load(case["checkout"])
        _optional(_ENTRY_FLAGS)
    except Exception as problem:  # That is no verdict on the command.
        raise NotImplementedError(f"Megatron cannot be imported here: {problem!r}") from problem
    import torch

    is_fork = case["entrypoint"] != ENTRYPOINT
    try:
        args = resolve(case["args"], case["nodes"] * case["gpus_per_node"], ignore_unknown=is_fork)
    except (AssertionError, RuntimeError, ValueError) as problem:
        if _GPU_PACKAGES.search(str(problem)) and not rlrun_megatron_without_gpu.has("transformer_engine"):
            raise NotImplementedError(f"Transformer Engine is not installed here: {problem}") from problem
        raise
    finally:
        importlib.import_module("megatron.core.parallel_state").destroy_model_parallel()
        if torch.distributed.is_initialized():
            torch.distributed.destroy_process_group()
    return [] if is_fork else rlrun_megatron_agents_file.check(args, case["checkout"] or "")


@functools.cache
def load(checkout: str | None) -> Any:
    """Import Megatron's `arguments` module."""
    import rlrun_megatron_metrics  # It needs torch, which `read` does without.

    os.environ.update(NO_VCS_VERSION="1", WANDB_MODE="disabled", HF_HUB_OFFLINE="1")
    if checkout:
        sys.path.insert(0, checkout)
    rlrun_megatron_metrics.install()  # As in a run, it stands in for TensorBoard.
    rlrun_megatron_without_gpu.prepare()
    # Building a parser reads source files for its help; once is enough for a whole sweep.
    vars(inspect).update(getsource=functools.cache(inspect.getsource))
    return importlib.import_module("megatron.training.arguments")


def resolve(words: list[str], world_size: int, *, ignore_unknown: bool = False) -> Any:
    """Resolve the arguments as Megatron does. The process groups are left in place, on a fake backend."""
    import torch
    from megatron.core import num_microbatches_calculator, parallel_state
    from megatron.training import argument_utils, arguments
    from torch.testing._internal.distributed.fake_pg import FakeStore

    os.environ.update(RANK="0", WORLD_SIZE=str(world_size))
    sys.argv = [ENTRYPOINT, *words]
    args = arguments.parse_args(_with_entry_flags, ignore_unknown)
    arguments.validate_args(args, {})
    args.padded_vocab_size = args.padded_vocab_size or VOCABULARY
    build = argument_utils.hybrid_config_from_args if args.hybrid_layer_pattern else argument_utils.gpt_config_from_args
    container = argument_utils.pretrain_cfg_container_from_args(args, build(args))
    for stage in ("validate", "finalize"):
        getattr(container, stage, lambda: None)()  # Older versions check as they build it.
    num_microbatches_calculator.ConstantNumMicroBatchesCalculator(
        args.global_batch_size, args.micro_batch_size, args.data_parallel_size, False, 0
    )
    torch.distributed.init_process_group("fake", rank=0, world_size=world_size, store=FakeStore())
    parallel_state.initialize_model_parallel(
        args.tensor_model_parallel_size,
        args.pipeline_model_parallel_size,
        args.virtual_pipeline_model_parallel_size,
        context_parallel_size=args.context_parallel_size,
        expert_model_parallel_size=args.expert_model_parallel_size,
        expert_tensor_parallel_size=args.expert_tensor_parallel_size,
        create_gloo_process_groups=False,
    )
    return args


def _optional(name: str) -> ModuleType | None:
    """A module that only a checkout has. One of its own imports that fails is an error."""
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as problem:
        if not f"{name}.".startswith(f"{problem.name}."):
            raise
        return None


def _with_entry_flags(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    """Those that train_rl.py adds."""
    module = _optional(_ENTRY_FLAGS)
    return module.add_inference_args(parser) if module else parser


def _entry(action: argparse.Action) -> list[Any]:
    """Describe a flag as rlrun's key tables do."""
    kind = "bool" if action.nargs == 0 else _KINDS.get(action.type, "str")
    choices = [choice.name if isinstance(choice, enum.Enum) else str(choice) for choice in action.choices or ()]
    return [kind if action.nargs in (0, None, "?") else f"{kind}|list[{kind}]", None, choices]
