"""The model being trained: loading it, its LoRA adapters (which peft makes, saves and loads), and its KL reference."""

from __future__ import annotations

import contextlib
import copy
import logging
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from rlrun.backends.embedded import options
from rlrun.backends.embedded.batches import Batches
from rlrun.backends.embedded.memory import batches_of
from rlrun.backends.embedded.options import FEW_WEIGHTS, Options
from rlrun.config.architecture import from_hf_config
from rlrun.config.schema import Lora, Run
from rlrun.embedded.decoding import Memory
from rlrun.embedded.layouts import PaddedLayout, TrieLayout, can_share_prefixes
from rlrun.embedded.packed import PackedWeights
from rlrun.embedded.samples import Sample, Sampler
from rlrun.findings import RlrunError, error
from rlrun.memory.usage import BF16, FP32
from rlrun.probe import hub

log = logging.getLogger(__name__)


class Policy:
    """The model being trained, with its adapters and its KL reference."""

    def __init__(self, run: Run, weights: str, native: Options) -> None:
        self.device = _device(run.hardware.device)
        self._temperature = run.rollout.temperature
        lora = run.model.lora
        self.model, self.low_precision = _load_model(run, weights, self.device)
        weight_count = self.model.num_parameters()
        if weight_count < FEW_WEIGHTS:
            torch.set_num_threads(1)
        _feed_head_contiguously(self.model)

        layout = TrieLayout if native.share_prefixes and can_share_prefixes(self.model) else PaddedLayout
        make_layout = partial(layout, batches=self._batches(run, is_padded=layout is PaddedLayout))
        self.layout = self._reference = make_layout(self.model)
        self._adapted = None
        if lora.rank:
            torch.manual_seed(run.run.seed)
            self._adapted = with_adapters(self.model, lora)
        elif run.algorithm.uses_reference and not run.evaluates_only:
            self._reference = make_layout(copy.deepcopy(self.model).requires_grad_(False))
        # Dropout stays off: it would make the ratio to the sampling policy noise.
        self.model.eval()
        if run.model.recompute:
            _recompute_layers(self.model)
        self._packed = PackedWeights(self.model) if options.packs_weights(run, weight_count) else None

        self.trainable = {name: weight for name, weight in self.model.named_parameters() if weight.requires_grad}
        precision = "bf16" if self.low_precision else "fp32"
        packing = "sharing prefixes" if layout is TrieLayout else "padded"
        size = f"{sum(weight.numel() for weight in self.trainable.values()):,}"
        name = type(self.model).__name__
        passes = f"{packing}, {self.layout.batches.pack_tokens:,} tokens a pass"
        log.info("%s on %s in %s, %s; training %s weights", name, self.device, precision, passes, size)

    @property
    def sampler_is_exact(self) -> bool:
        """Tell whether the sampler's log-probabilities can replace those of a training pass."""
        return isinstance(self.layout, TrieLayout) and not self.low_precision

    @torch.no_grad()
    def generate(self, samples: Sequence[Sample], sampler: Sampler, memories: Sequence[Memory] = ()) -> None:
        """Draw each sample's response. For the turns of episodes, `memories` hold what has been read before."""
        with self._precision(), self._packed.in_use() if self._packed else contextlib.nullcontext():
            self.layout.generate(samples, sampler, memories)

    def forward(self, pack: Sequence[Sample], *, with_entropies: bool) -> tuple[Tensor, Tensor | None]:
        with self._precision():
            return self.layout.score(pack, self._temperature, with_entropies=with_entropies)

    @torch.no_grad()
    def score(self, samples: Sequence[Sample], *, reference: bool = False) -> list[list[float]]:
        """Compute each sample's log-probabilities, under the policy or under the reference model."""
        layout = self._reference if reference else self.layout
        scores = []
        base_only = self._adapted.disable_adapter if reference and self._adapted is not None else contextlib.nullcontext
        with self._precision(), base_only():
            for pack in layout.packs(samples):
                lengths = [len(sample.response) for sample in pack]
                scores += [part.tolist() for part in layout.log_probs(pack, self._temperature).split(lengths)]
        return scores

    def save(self, folder: Path) -> None:
        """Write what `from_pretrained` of transformers, or of peft for adapters, loads."""
        if self._adapted is None:
            self.model.save_pretrained(folder)
        else:
            self._adapted.save_pretrained(folder, save_embedding_layers=False)

    def restore(self, folder: Path) -> None:
        if self._adapted is None:
            saved = type(self.model).from_pretrained(folder, dtype=self.model.dtype)
            self.model.load_state_dict(saved.state_dict())
        else:
            peft.set_peft_model_state_dict(self._adapted, peft.load_peft_weights(str(folder), device="cpu"))

    def _batches(self, run: Run, *, is_padded: bool) -> Batches:
        room = None
        if self.device.type == "cuda":  # What other programs hold is not ours to plan with.
            room = torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved()
        shape = from_hf_config(self.model.config.to_dict())
        return batches_of(run, shape, room, BF16 if self.low_precision else FP32, is_padded=is_padded)

    def _precision(self) -> contextlib.AbstractContextManager[object]:
        if self.low_precision:
            return torch.autocast(self.device.type, torch.bfloat16)
        return contextlib.nullcontext()


def load_pretrained(loader: Any, source: str, **options: Any) -> Any:
    """Call `from_pretrained`, offline if the download cache has the files, and turn failures into findings."""
    is_tokenizer = loader is transformers.AutoTokenizer
    if hub.is_cached(source, weights=not is_tokenizer, tokenizer=is_tokenizer):
        # A cached download may still have been cut short.
        with contextlib.suppress(OSError):
            return loader.from_pretrained(source, local_files_only=True, trust_remote_code=False, **options)
    try:
        return loader.from_pretrained(source, trust_remote_code=False, **options)
    except Exception as problem:  # Each file format's reader has exceptions of its own.
        what = "a tokenizer" if is_tokenizer else "a causal language model"
        cause = str(problem).strip().partition("\n")[0]
        raise RlrunError(error("model-not-loadable", f"{source} cannot be loaded as {what}: {cause}")) from problem


def with_adapters(model: torch.nn.Module, lora: Lora) -> Any:
    """Add adapters to every linear layer in place, and return peft's wrapper of the model."""
    # A Mamba layer hands its output projection's weights straight to a kernel, past any adapter.
    bypassed = [f"{name}.out_proj" for name, module in model.named_modules() if hasattr(module, "conv1d")]
    config = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=lora.rank,
        lora_alpha=lora.alpha,
        target_modules="all-linear",
        exclude_modules=bypassed or None,
    )
    try:
        adapted = peft.get_peft_model(model, config)
    except ValueError as problem:
        message = f"peft cannot adapt {type(model).__name__}: {problem}"
        raise RlrunError(error("unsupported", message, "model.lora.rank", fix=["model.lora.rank=0"])) from problem
    layers: list[Any] = [layer for layer in model.modules() if type(layer) is peft.tuners.lora.Linear]
    for layer in layers:
        down, up = layer.lora_A.default.weight, layer.lora_B.default.weight
        layer.forward = partial(_lora_forward, layer, down, up, layer.scaling["default"])
    return adapted


def _device(kind: str) -> torch.device:
    if not torch.get_device_module(kind).is_available():
        message, advice = f"torch {torch.__version__} finds no {kind} device.", "install a build that does"
        raise RlrunError(error("no-device", message, "hardware.gpus_per_node", fix=["hardware=cpu"], otherwise=advice))
    # On an H100, torch prefers cuDNN's attention, which makes a plan for each new shape. Here most shapes are new.
    torch.backends.cuda.enable_cudnn_sdp(False)
    return torch.device(kind)


def _load_model(run: Run, source: str, device: torch.device) -> tuple[Any, bool]:
    """Load the model, and decide on bf16 from its real size, which a plan may not have known."""
    gpu_has_it = device.type == "cuda" and torch.cuda.is_bf16_supported(False)
    uses_bf16 = partial(options.uses_bf16, run, gpu_has_it=gpu_has_it)
    load = partial(load_pretrained, transformers.AutoModelForCausalLM, source)
    # Weights that are trained stay in fp32: an update of 1e-6 is lost in bf16's rounding.
    model = load(dtype=torch.bfloat16 if run.model.lora.rank and uses_bf16() else torch.float32)
    low_precision = uses_bf16(model.num_parameters())
    if model.dtype == torch.bfloat16 and not low_precision:
        model = load(dtype=torch.float32)
    return model.to(device), low_precision


def _feed_head_contiguously(model: Any) -> None:
    """Make the head's input contiguous: for slices, as in `generate`, torch copies a frozen bf16 head once a row."""
    if (head := model.get_output_embeddings()) is not None:
        head.register_forward_pre_hook(lambda _, inputs: inputs[0].contiguous())


def _recompute_layers(model: torch.nn.Module) -> None:
    """Checkpoint each layer's activations. transformers' own switch needs training mode, which turns dropout on."""

    def recomputing(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if torch.is_grad_enabled():
            return checkpoint(forward, *args, use_reentrant=False, **kwargs)
        return forward(*args, **kwargs)

    layers = [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
    if not layers:
        message = f"{type(model).__name__} cannot recompute its layers."
        raise RlrunError(error("unsupported", message, "model.recompute", fix=["model.recompute=false"]))
    for layer in layers:
        layer.forward = partial(recomputing, layer.forward)


def _lora_forward(layer: Any, down: Tensor, up: Tensor, scaling: float, inputs: Tensor) -> Tensor:
    """Run a LoRA layer. peft's own forward copies the input to fp32, and makes three more output-sized tensors."""
    rows = inputs.flatten(0, -2)
    outputs: Tensor = layer.base_layer(rows)
    if not layer.disable_adapters:
        outputs.addmm_(torch.nn.functional.linear(rows, down), up.to(outputs.dtype).T, alpha=scaling)
    return outputs.view(*inputs.shape[:-1], -1)
