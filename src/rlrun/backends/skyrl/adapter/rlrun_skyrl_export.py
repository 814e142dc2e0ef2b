"""Writes a checkpoint of SkyRL's FSDP engine as a Hugging Face model, on a CPU.

    python rlrun_skyrl_export.py POLICY_FOLDER TARGET [--adapters-only]

SkyRL has no converter outside its GPU workers. This does what their `save_hf_model` does, from the ranks' files.
"""

from __future__ import annotations

import json
import shutil
import sys
from pathlib import Path
from typing import Any

import torch
import transformers
from torch.distributed.tensor import DTensor, Shard

ADAPTERS_ONLY = "--adapters-only"


def main(policy: Path, target: Path, *, adapters_only: bool) -> None:
    described, adapters = policy / "huggingface", policy / "lora_adapter"
    model = _without_weights(described, adapters)
    model.load_state_dict(_gathered(policy), assign=True)
    if adapters.exists() and adapters_only:
        model.save_pretrained(target, save_embedding_layers=False)
    else:
        model = model.merge_and_unload() if adapters.exists() else model
        _tie_if_equal(model)
        model.save_pretrained(target)
    shutil.copytree(described, target, ignore=shutil.ignore_patterns("config.json"), dirs_exist_ok=True)


def _tie_if_equal(model: Any) -> None:
    """Tie the head to the embedding only if they are equal, whatever the config says, so no trained head is dropped."""
    if torch.equal(model.get_input_embeddings().weight, model.get_output_embeddings().weight):
        model.tie_weights()
    else:
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False


def _without_weights(described: Path, adapters: Path) -> Any:
    # SkyRL trusts a model's own code too.
    config = transformers.AutoConfig.from_pretrained(described, trust_remote_code=True)
    has_vision = getattr(config, "vision_config", None) is not None and _has_vision_weights(described.parent)
    kind: Any = transformers.AutoModelForImageTextToText if has_vision else transformers.AutoModelForCausalLM
    with torch.device("meta"):
        model = kind.from_config(config, trust_remote_code=True)
        if not adapters.exists():
            return model
        import peft

        lora = peft.LoraConfig.from_pretrained(str(adapters))
        # The checkpoint has the frozen weights too, as an initialisation such as PiSSA left them.
        method, lora.init_lora_weights = lora.init_lora_weights, True
        model = peft.get_peft_model(model, lora)
        lora.init_lora_weights = method
        return model


def _has_vision_weights(policy: Path) -> bool:
    """Tell whether vision weights were saved. Under `language_model_only`, SkyRL trains the text part alone."""
    return any("visual" in name or "vision" in name for name in _rank(policy, 0))


def _rank(policy: Path, rank: int) -> dict[str, Any]:
    size = json.loads((policy / "fsdp_config.json").read_text())["world_size"]
    file = policy / f"model_world_size_{size}_rank_{rank}.pt"
    return dict(torch.load(file, map_location="cpu", weights_only=False, mmap=True))


def _gathered(policy: Path) -> dict[str, torch.Tensor]:
    """Gather the full state dict from the first ranks. The mesh's last axis holds shards, and any before it copies."""
    first = _rank(policy, 0)
    count = max((part.device_mesh.shape[-1] for part in first.values() if isinstance(part, DTensor)), default=1)
    ranks = [first, *(_rank(policy, rank) for rank in range(1, count))]
    return {name: _joined(name, [rank[name] for rank in ranks]) for name in first}


def _joined(name: str, parts: list[Any]) -> torch.Tensor:
    if not isinstance(parts[0], DTensor):
        return torch.as_tensor(parts[0])
    placement, shards = parts[0].placements[-1], [part._local_tensor for part in parts]
    whole = torch.cat(shards, placement.dim) if isinstance(placement, Shard) else shards[0]
    if whole.shape != parts[0].shape:
        raise SystemExit(f"The shards of {name} make {list(whole.shape)}, and not {list(parts[0].shape)}.")
    return whole


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), adapters_only=ADAPTERS_ONLY in sys.argv[3:])
