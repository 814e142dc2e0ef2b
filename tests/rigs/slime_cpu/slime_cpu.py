"""Lets slime 0.3.1 train on a CPU: no CUDA, and stand-ins for Transformer Engine and SGLang's server.

Ray still hands out GPUs, which are only a count to it. Nothing is imported here before slime imports it.
"""

import functools
import importlib
import importlib.machinery
import os
import sys
from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest import mock

from patching import after, giving

# SGLang's flags and its bucket of weights are its own. The rest of it needs CUDA, and is absent.
REAL_SGLANG = tuple(
    f"sglang.{name}"
    for name in (
        *("srt.server_args", "srt.arg_groups.arg_utils", "srt.arg_groups.argparse_actions", "srt.constants"),
        *("srt.environ", "srt.model_executor.cuda_graph_config", "srt.weight_sync.tensor_bucket"),
    )
)
ABSENT = (
    *("sglang", "wandb", "torch_memory_saver", "slime.backends.megatron_utils.kernels.fp8_kernel"),
    "megatron.core.transformer.custom_layers.batch_invariant_kernels",
)


@after("torch")
def treat_cuda_as_cpu(torch: Any) -> None:
    importlib.import_module("torch._dynamo")  # It lists torch's functions once, and refuses one with two names.

    def on_cpu(function: Callable[..., Any]) -> Callable[..., Any]:
        def is_cuda(value: object) -> bool:
            return isinstance(value, str | torch.device) and str(value).startswith("cuda")

        @functools.wraps(function)
        def call(*args: Any, pin_memory: bool = False, **options: Any) -> Any:
            options = {name: "cpu" if is_cuda(value) else value for name, value in options.items()}
            return function(*("cpu" if is_cuda(value) else value for value in args), **options)

        return call

    for name in ("tensor", "empty", "zeros", "ones", "full", "arange", "empty_like", "zeros_like"):
        setattr(torch, name, on_cpu(getattr(torch, name)))
    kind, cuda, random = torch.Tensor.type, torch.cuda, torch.Generator()
    torch.Tensor.to, torch.Tensor.cuda = on_cpu(torch.Tensor.to), lambda tensor, *_, **__: tensor
    # Megatron's optimiser sorts parameters by names such as "torch.cuda.FloatTensor".
    torch.Tensor.type = lambda self, *to: kind(self, *to) if to else kind(self).replace("torch.", "torch.cuda.")
    torch._C._host_emptyCache = cuda.set_device = cuda.synchronize = cuda.ipc_collect = giving(None)
    cuda.current_device, cuda.mem_get_info = giving("cpu"), giving((2**40, 2**40))
    cuda.get_device_properties, cuda.get_device_capability = giving(SimpleNamespace(major=9, minor=0)), giving((9, 0))
    cuda.Stream, cuda.current_stream, cuda.stream = torch.cpu.Stream, torch.cpu.current_stream, torch.cpu.stream
    # Megatron saves and restores the GPU's generator. Nothing draws from this one, so dropout would not repeat.
    cuda.manual_seed, cuda.set_rng_state = random.manual_seed, lambda state, *_, **__: random.set_state(state)
    cuda.get_rng_state = cuda.random.get_rng_state = lambda *_, **__: random.get_state()


@after("slime.utils.accelerator")
def choose_the_cpu(module: Any) -> None:
    class Cpu(module.CUDAAccelerator):
        name, device_type, communication_backend_name = "cpu", "cpu", "gloo"
        is_available, supports = giving(True), giving(False)
        current_device = device_name = giving("cpu")
        device_count = giving(1)

    module.set_accelerator(Cpu())


@after("slime.ray.actor_group")
def preload_nothing(module: Any) -> None:
    """slime looks for torch_memory_saver's library, to put it in LD_PRELOAD."""
    path = SimpleNamespace(dirname=giving(""), join=giving(""), exists=giving(True))
    module.os = SimpleNamespace(environ=os.environ, path=path)


@after("slime.utils.reloadable_process_group")
def forward_newer_collectives(module: Any) -> None:
    """torch 2.13 renamed some, and slime's wrapper of a process group forwards only the old names."""
    wrapper = module.ReloadableProcessGroup
    for name in (name for name in dir(module.dist.ProcessGroup) if "_single" in name):
        setattr(wrapper, name, functools.partialmethod(wrapper._fwd, name))


@after("megatron.core.tensor_parallel.random")
def restore_the_generator(module: Any) -> None:
    module._set_cuda_rng_state = module.torch.cuda.set_rng_state


@after("megatron.core.transformer.transformer_config")
def fuse_nothing(module: Any) -> None:
    check = module.TransformerConfig.__post_init__

    def unfuse_and_check(config: Any) -> None:
        config.apply_rope_fusion = config.gradient_accumulation_fusion = False
        check(config)

    module.TransformerConfig.__post_init__ = unfuse_and_check


@after("megatron.core.models.gpt.gpt_layer_specs")
def replace_transformer_engine(module: Any) -> None:
    layers = importlib.import_module("slime_cpu_layers")
    module.TESpecProvider, module.TENorm = layers.Provider, layers.Norm
    sys.modules["megatron.core.transformer.transformer_block"].LayerNormImpl = layers.Norm


@after("megatron.core.optimizer")
def replace_fused_adam(module: Any) -> None:
    """Megatron falls back on torch's Adam, but then cannot load a checkpoint."""
    sharded = module.distrib_optimizer
    module.Adam = sharded.Adam = importlib.import_module("slime_cpu_adam").Adam
    module.USING_PYTORCH_OPTIMIZER, sharded.HAVE_APEX_OR_TE, sharded.USING_TE_OPTIMIZER = False, True, True


@after("sglang.srt.server_args")
def leave_arguments_unchecked(module: Any) -> None:
    """SGLang's own validation asks the GPU, and much of SGLang."""
    module.ServerArgs.__post_init__ = giving(None)
    module.ServerArgs.url = lambda args: f"http://{args.host}:{args.port}"


class Absent(ModuleType):
    """Has every name. Those that slime's training calls come from slime_cpu_server."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if name in ("launch_server", "kill_process_tree", "MultiprocessingSerializer"):
            return getattr(importlib.import_module("slime_cpu_server"), name)
        return vars(self).setdefault(name, mock.MagicMock(name=name))


class Finder:
    def find_spec(self, name: str, path: Any, target: object = None) -> Any:
        if name not in REAL_SGLANG and any(name == top or name.startswith(f"{top}.") for top in ABSENT):
            real = importlib.machinery.PathFinder.find_spec(name, path)
            spec: Any = importlib.machinery.ModuleSpec(name, self, origin=__file__, is_package=True)  # type: ignore
            spec.submodule_search_locations += (real and real.submodule_search_locations) or []
            spec.has_location = True
            return spec
        return None

    def create_module(self, spec: Any) -> ModuleType:
        return Absent(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        pass


sys.meta_path.insert(0, Finder())
