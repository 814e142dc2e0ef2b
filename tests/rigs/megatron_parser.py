"""Puts argument lists before megatron-core's own parser and validators, on a CPU.

    python megatron_parser.py MEGATRON_FOLDER < cases.json

A case is {"args", "variables", "world_size"}. Each gets one JSON line: {"resolved": {...}} or {"refused": why}.
`validate_args` alone accepts much that fails later, so the model config, the config container, the
micro-batch calculator and the process groups are built too. No socket is opened and no weights are read.
"""

import argparse
import contextlib
import functools
import importlib.abc
import importlib.machinery
import importlib.util
import inspect
import io
import json
import os
import sys
import types
import typing
import warnings
from unittest import mock

VOCABULARY = 131_072  # The tokenizer would supply it.
HOPPER = 9


class AbsentTriton(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Megatron imports triton without declaring it, and only runs its decorators here."""

    def find_spec(self, name, path, target=None):
        if name.partition(".")[0] == "triton" and not name.startswith("triton.backends"):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        module = mock.MagicMock(name=spec.name)
        module.__name__, module.__path__, module.__spec__, module.__version__ = spec.name, [], spec, "3.9.0"
        return module

    def exec_module(self, module):
        pass


def import_megatron(folder):
    os.environ.update(NO_VCS_VERSION="1", WANDB_MODE="disabled", HF_HUB_OFFLINE="1")
    sys.path.insert(0, folder)
    warnings.warn = lambda *_, **__: None  # Megatron passes it an argument that Python 3.11 lacks.
    typing.override = getattr(typing, "override", lambda method: method)
    import torch
    import torch._dynamo  # It has to see the truth about triton first.

    torch.compile = lambda function=None, **_: function or (lambda later: later)
    if importlib.util.find_spec("triton") is None:
        sys.meta_path.append(AbsentTriton())
    from megatron.core.models.common.embeddings import rope_utils
    from megatron.training import arguments

    # Without Transformer Engine's kernels, every model with rotary positions would be refused.
    rope_utils.fused_apply_rotary_pos_emb = rope_utils.fused_apply_rotary_pos_emb_thd = mock.Mock()
    torch.cuda.get_device_properties = lambda *_, **__: types.SimpleNamespace(major=HOPPER, minor=0)
    torch.cuda.get_device_capability = lambda *_, **__: (HOPPER, 0)
    # Building the parser reads source files for its help text; once is enough.
    inspect.getsource = functools.cache(inspect.getsource)
    arguments.add_megatron_arguments(argparse.ArgumentParser())


def resolve(case):
    import torch
    from megatron.core import num_microbatches_calculator, parallel_state
    from megatron.training import argument_utils, arguments
    from torch.testing._internal.distributed.fake_pg import FakeStore

    os.environ.pop("CUDA_DEVICE_MAX_CONNECTIONS", None)
    os.environ.update(case["variables"], RANK="0", WORLD_SIZE=str(case["world_size"]))
    sys.argv = ["train_rl.py", *case["args"]]
    args = arguments.parse_args(None)
    arguments.validate_args(args, {})
    args.padded_vocab_size = args.padded_vocab_size or VOCABULARY
    build = argument_utils.hybrid_config_from_args if args.hybrid_layer_pattern else argument_utils.gpt_config_from_args
    container = argument_utils.pretrain_cfg_container_from_args(args, build(args))
    container.validate()
    container.finalize()
    num_microbatches_calculator.ConstantNumMicroBatchesCalculator(
        args.global_batch_size, args.micro_batch_size, args.data_parallel_size, False, 0
    )
    torch.distributed.init_process_group("fake", rank=0, world_size=case["world_size"], store=FakeStore())
    parallel_state.initialize_model_parallel(
        args.tensor_model_parallel_size,
        args.pipeline_model_parallel_size,
        args.virtual_pipeline_model_parallel_size,
        context_parallel_size=args.context_parallel_size,
        expert_model_parallel_size=args.expert_model_parallel_size,
        expert_tensor_parallel_size=args.expert_tensor_parallel_size,
        create_gloo_process_groups=False,
    )
    return vars(args)


def verdict(answer, case):
    output = io.StringIO()
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
        try:
            return answer(case)
        except SystemExit:
            return {"refused": output.getvalue().strip().splitlines()[-1]}
        except Exception as problem:
            return {"refused": f"{type(problem).__name__}: {problem}"}


def answer_each_case(answer):
    with contextlib.redirect_stdout(io.StringIO()):
        import_megatron(sys.argv[1])
    for case in json.load(sys.stdin):
        # Megatron keeps global state, so each case gets a process of its own.
        if (child := os.fork()) == 0:
            print(json.dumps(verdict(answer, case), default=str), flush=True)
            os._exit(0)
        os.waitpid(child, 0)


if __name__ == "__main__":
    answer_each_case(lambda case: {"resolved": resolve(case)})
